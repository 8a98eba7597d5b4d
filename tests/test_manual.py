"""The manual is whole, and its examples are what the product really reads and prints."""

import re
import shlex
import subprocess

import pytest
import yaml
from msgspec import structs

from deviceplugin.config import scalars, schema
from deviceplugin.doctor.cardstatus import CardState, CardStatus
from deviceplugin.sim.rig import COMMAND
from tests import homelab, kubectl
from tests.homelab import AUDIO, GPU, SATA, ZIGBEE, uncommented
from tests.installed import follower, set_resources
from tests.lab.releases import blocks
from tests.support import CHART, TOP, flat, render, report

PAGES = sorted([*TOP.glob("*.md"), *TOP.glob("docs/*.md"), TOP / "lab/README.md"])
HOMELAB = TOP / "examples/homelab.yaml"


def text_of(page):
    return (TOP / page).read_text()


def anchors(page):
    """The fragments that lead to a page's headings, as GitHub makes them."""
    headings = re.findall("^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(TOP)))
def test_no_link_is_dead(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*\]\((docs/.*)\)", text_of("README.md"), re.MULTILINE)
    assert sorted(listed) == sorted(f"docs/{page.name}" for page in TOP.glob("docs/*.md"))


def test_every_key_and_alerted_metric_is_there():
    keys = (*schema.RESOURCE_KEYS, *schema.PREPARE_KEYS, *scalars.SELECTOR_VALUES)
    assert [key for key in keys if f"`{key}`" not in text_of("docs/configuration.md")] == []
    alerted = set(re.findall(r"vfio_dp_\w+", (CHART / "files/alerts.yaml").read_text()))
    assert alerted <= set(re.findall(r"vfio_dp_\w+", text_of("docs/monitoring.md")))


def test_the_tutorial_has_the_five_commands_that_the_lab_runs_from_the_readme():
    five = [line.partition("#")[0].strip() for line in blocks("README.md")[1].splitlines()]
    assert len(five) == 5
    assert [block.strip() for block in blocks("docs/tutorial.md")[2:7]] == five


def test_the_readmes_allocate_is_the_demos():
    (shown,) = blocks("README.md", "text")
    assert shown in subprocess.check_output([*COMMAND, "demo"], text=True)


def test_the_tutorials_entry_is_what_init_writes(rig, stepped):
    rig.host.write("usr/share/misc/pci.ids", "10de  NVIDIA\n\t2236  GA102GL [A10]")
    rig.host.add(GPU, group=1, driver="nouveau", under=["00:01.0"])
    (shown,) = blocks("docs/tutorial.md", "yaml")
    assert shown in rig.run("init", "--values").stdout


def test_the_page_on_demand_has_the_example_and_every_field_and_state():
    page = text_of("docs/on-demand.md")
    assert blocks("docs/on-demand.md", "yaml") == [text_of("examples/on-demand.yaml")]
    words = [*CardState, *(field.encode_name for field in structs.fields(CardStatus))]
    assert [word for word in words if f"`{word}`" not in page] == []


def test_the_homelabs_values_are_those_of_init_under_other_names(fleet):
    assert blocks("docs/homelab.md", "yaml") == [HOMELAB.read_text()]
    set_resources(fleet)
    follower(fleet, "box", homelab.build)
    written = yaml.safe_load(uncommented(kubectl.invoke(fleet, "init", "--for=default").stdout))
    example = yaml.safe_load(HOMELAB.read_text())
    for entry, renamed in zip(written["resources"], example["resources"], strict=True):
        entry["name"] = renamed["name"]
    assert written == example


def test_the_homelabs_values_offer_its_devices(rig, stepped):
    homelab.build(rig.host)
    rig.kubelet.start()
    (config_map,) = [each for each in render(HOMELAB.read_text()) if each["kind"] == "ConfigMap"]
    rig.configure(config_map["data"]["config.yaml"])
    assert rig.run("prepare", "--node-name=box").returncode == 0
    devices = report(rig, "list", "--node-name=box")
    assert {each["id"]: each["resource"] for each in devices.values() if each["healthy"]} == {
        GPU: "home.local/gpu",
        AUDIO: "home.local/gpu-audio",
        SATA: "home.local/nas",
        ZIGBEE: "home.local/zigbee",
    }


def test_the_homelabs_commands_print_its_three_vms(fleet):
    set_resources(fleet, *yaml.safe_load(HOMELAB.read_text())["resources"])
    follower(fleet, "box", homelab.build)
    asked = {}
    for command in blocks("docs/homelab.md")[0].splitlines():
        result = kubectl.invoke(fleet, *shlex.split(command)[2:])
        assert "Pending" not in flat(result.stderr)
        vm = yaml.safe_load(result.stdout)
        devices = vm["spec"]["template"]["spec"]["domain"]["devices"]["hostDevices"]
        asked[vm["metadata"]["name"]] = [device["deviceName"] for device in devices]
    assert asked == {
        "desktop": ["home.local/gpu", "home.local/gpu-audio"],
        "nas": ["home.local/nas"],
        "home-assistant": ["home.local/zigbee"],
    }
