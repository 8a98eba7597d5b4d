"""`kubectl vfio init` writes Helm values from what real nodes answer, through an API server."""

import pytest
import yaml

from deviceplugin.sim.rig import until
from tests import homelab, kubectl
from tests.fleet import GPU, VFIONODES
from tests.homelab import uncommented
from tests.installed import follower, set_resources
from tests.support import background, flat, resource

pytestmark = pytest.mark.usefixtures("no_resources")


@pytest.fixture
def no_resources(fleet):
    set_resources(fleet)


def init(fleet, *arguments):
    result = kubectl.invoke(fleet, "init", *arguments)
    assert result.exit_code == 0, (result.output, result.exception)
    return result


def nodes_by_name(text):
    """The `nodes` of each entry, once all are uncommented."""
    entries = yaml.safe_load(uncommented(text))["resources"]
    return [(entry["name"].partition("/")[2], entry.get("nodes")) for entry in entries]


def test_one_node_gets_the_same_entries_as_from_init_on_that_node(fleet):
    rig = follower(fleet, "one", homelab.build)
    text = init(fleet, "--for=default").stdout
    assert yaml.safe_load(text) == {
        "cluster": {"enabled": True},
        "prepare": {"watch": True},
        "resources": None,
    }
    entries = yaml.safe_load(uncommented(text))["resources"]
    assert entries[2].pop("nodes") == ["one"]  # a later node may have other disks in that place
    on_node = rig.run("init", "--for=default").stdout
    assert entries == yaml.safe_load(uncommented(on_node))["resources"]
    assert [list(entry)[:2] for entry in entries] == [["name", "selectors"]] * 4
    assert list(entries[3]["selectors"][0]) == ["usbId", "serial"]
    assert not fleet.plane.api("GET", f"{VFIONODES}/one")["spec"].get("init")


def test_like_nodes_share_their_entries_but_never_a_drives_name(fleet):
    for name in "one", "two":
        follower(fleet, name, homelab.build)
    shared = ["gpu-geforce-rtx-3060", "gpu-geforce-rtx-3060-audio", "usb-zigbee-dongle"]
    drives = [("sata-asm1166", ["one"]), ("sata-asm1166-2", ["two"])]
    assert sorted(nodes_by_name(init(fleet).stdout)) == sorted([(n, None) for n in shared] + drives)

    follower(fleet, "three", lambda host: None)
    on_both = [(name, ["one", "two"]) for name in shared]
    assert sorted(nodes_by_name(init(fleet).stdout)) == sorted(on_both + drives)
    assert all(nodes == ["two"] for _, nodes in nodes_by_name(init(fleet, "node/two").stdout))


def test_a_bound_device_is_not_taken_unasked(fleet):
    follower(fleet, "one", lambda host: host.add("01:00.0", group=1))
    text = init(fleet).stdout
    assert yaml.safe_load(text)["resources"] is None
    assert nodes_by_name(text) == [("gpu-10de-2236", None)]


def test_running_it_again_loses_no_resource_even_of_other_nodes(fleet):
    elsewhere = resource("example.com/far", {"id": "10de:26b9"}, nodes=["gpu-*"])
    rig = follower(fleet, "one", homelab.build)
    chosen = yaml.safe_load(uncommented(init(fleet, "--for=default").stdout))["resources"]
    rig.configure(set_resources(fleet, *chosen, elsewhere))
    again = init(fleet).stdout
    assert yaml.safe_load(uncommented(again))["resources"] == [*chosen, elsewhere]
    assert again == uncommented(again)


def test_it_waits_for_a_first_report_and_for_an_edit_to_reach_the_node(fleet):
    command = background(fleet.kubectl, "init")
    rig = follower(fleet, "one", homelab.build)
    assert "sata-asm1166" in command.result().stdout

    edited = set_resources(fleet, resource("example.com/nas", {"id": "1b21:1166"}))
    late = init(fleet, "--timeout=1s")
    assert "Waiting up to 1 s for one to report" in late.stderr
    assert "one did not report on the current configuration within 1 s" in flat(late.stderr)

    command = background(fleet.kubectl, "init")
    rig.configure(edited)
    text = command.result().stdout
    assert "example.com/nas" in text and "sata-asm1166" not in text


def test_a_node_that_is_down_is_named_and_gets_no_entry(fleet):
    for name in "one", "two":
        follower(fleet, name, homelab.build)
    fleet.set_ready("two", False)
    result = init(fleet)
    assert "the devices of two are unknown" in flat(result.stderr)
    assert all(nodes == ["one"] for _, nodes in nodes_by_name(result.stdout))


def test_under_serve_all_the_served_names_stay_in_force(fleet):
    follower(fleet, "one", lambda host: host.add("01:00.0", group=1), config_map=None)
    values = yaml.safe_load(init(fleet).stdout)
    assert (values["serveAll"], values["resources"]) == (False, [GPU])


def test_an_edit_that_changes_no_device_is_reported_before_the_next_rescan(fleet):
    rig = follower(fleet, "one", lambda host: None)

    def is_reported(edit):
        before = fleet.status("one")
        rig.configure(edit)
        return until(lambda: fleet.status("one") != before, 15, 0.1)

    assert all(map(is_reported, ["resources: 1", "resources: []  # a comment", "resources: 2"]))
