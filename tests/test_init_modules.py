"""`init --modules` writes each GPU's module ID from a saved `nvidia-smi -q`, and guesses none."""

import pytest
import yaml

from deviceplugin.config import schema
from deviceplugin.config.errors import ConfigError
from deviceplugin.importers import smi
from tests import kubectl
from tests.homelab import uncommented
from tests.installed import follower, set_resources
from tests.support import config, flat, render, resource

A, B, C = "0000:18:00.0", "0000:2a:00.0", "0000:3a:00.0"
H100, NAME = "10de:2330", "nvidia.com/H100"
IDS = {A: 2, B: 4}
GPU_SECTION = """\
GPU 0000{address}
    Product Name                          : NVIDIA H100 80GB HBM3
    GPU UUID                              : GPU-00000000-0000-0000-0000-000000000000
    Module ID                             : {module}
    PCI
        Bus Id                            : 0000{address}
    Module Power Readings
        Power Draw                        : N/A

"""


def output(ids=IDS):
    sections = (GPU_SECTION.format(address=a.upper(), module=m) for a, m in ids.items())
    return "\n==============NVSMI LOG==============\n\n" + "".join(sections)


def saved(tmp_path, text=None, encoding="utf-8"):
    path = tmp_path / "smi.txt"
    path.write_bytes((output() if text is None else text).encode(encoding))
    return str(path)


def board(host, addresses=(A, B), model=H100, driver="vfio-pci"):
    for group, address in enumerate(addresses, start=1):
        host.add(address, model, group=group, driver=driver)


def fabrics(text):
    """The `fabric` of each entry, once all are uncommented."""
    return [entry.get("fabric") for entry in yaml.safe_load(uncommented(text))["resources"]]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (output().replace("\n", "\r\n"), "utf-8-sig"),
        (output().replace("\n", "\r\n"), "utf-16"),
        (output().replace("    Module ID ", "    Platform Info\n        Module Id"), "utf-8"),
        ("r\xe9mi@node:~$ nvidia-smi -q" + output(), "latin-1"),
        (f"GPU 0000{A}\nModule ID: 2\nGPU 0000{B}\nModule ID: 4", "utf-8-sig"),
        (output() * 2, "utf-8"),
    ],
    ids=["BOM", "UTF-16", "newer driver", "prompt", "grep", "appended twice"],
)
def test_the_output_as_people_save_it(tmp_path, text, encoding):
    assert smi.module_ids(saved(tmp_path, text, encoding)) == IDS


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("", "has no line such as `GPU "),
        (output({A: 2, B: "N/A"}), f"line 13: {B} has the module ID 'N/A'"),
        (output({A: 0, B: 1}), f"{A} has the module ID '0'"),
        (output({A: 1, B: 1}), f"{B} has the module ID 1, as {A} has"),
        (output().replace("Module ID", "Board ID", 1), f"{A} has no line `Module ID`"),
        (output().replace(f"GPU 0000{B.upper()}", ""), f"{A} has 2 lines `Module ID`"),
        ("Module ID : 2\nModule ID : 4", "says whose module ID this is"),
        (output() + output({A: 3}), f"{A} had the module ID 2 above"),
        (output({"0000:18:00": 2}), "expected a PCI address"),
    ],
)
def test_a_file_that_leaves_a_doubt_is_refused(tmp_path, text, error):
    with pytest.raises(ConfigError, match=error):
        smi.module_ids(saved(tmp_path, text))


@pytest.mark.parametrize(
    ("driver", "options"),
    [("vfio-pci", []), (None, []), ("vfio-pci", ["--nvidia-names"])],
    ids=["taken", "suggested", "imported"],
)
def test_a_new_entry_gets_the_ids(rig, host, driver, options):
    board(host, driver=driver)
    host.add("05:00.0", "10de:22a3", group=9, driver=None, pci_class="068000")
    text = rig.run("init", "--values", "--modules=-", *options, typed=output()).stdout
    assert [fabric for fabric in fabrics(text) if fabric] == [{"modules": IDS}]
    assert "they stay with the host" in flat(text.replace("##", ""))
    (config_map,) = [each for each in render(uncommented(text)) if each["kind"] == "ConfigMap"]
    gpus = schema.parse(config_map["data"]["config.yaml"].encode(), "chart").resources[0]
    assert dict(gpus.fabric.modules) == IDS


def test_only_this_nodes_configured_entry_gets_them_and_keeps_its_socket(rig, host):
    board(host)
    elsewhere = resource(NAME, {"id": H100}, nodes=["far"])
    here = resource(NAME, {"id": H100}, nodes=["node-*"], fabric={"socket": "/run/fm/socket"})
    rig.configure(config(elsewhere, here))
    text = rig.run("init", "--modules=-", typed=output()).stdout
    assert fabrics(text) == [None, {"socket": "/run/fm/socket", "modules": IDS}]
    rig.configure(text)
    assert rig.run("init", "--modules=-", typed=output()).stdout == text


@pytest.mark.parametrize(
    ("ids", "settings", "error"),
    [
        ({A: 2}, {}, f"no module ID for {B}, which {NAME} has on node-1"),
        ({**IDS, C: 1}, {}, f"node-1 has no NVIDIA GPU at {C}"),
        (IDS, {"fabric": {"modules": {A: 4, B: 2}}}, "has other module IDs already"),
        (IDS, {"partitions": [[A, B]]}, "`fabric` cannot go with `partitions`"),
        (IDS, {"exclude": [{"id": H100}]}, f"no entry has {A}"),
    ],
)
def test_ids_that_do_not_fit_the_node_write_no_file(rig, host, ids, settings, error):
    board(host)
    rig.configure(config(resource(NAME, {"id": H100}, **settings)))
    file = rig.directory / "new.yaml"
    result = rig.run("init", str(file), "--modules=-", typed=output(ids))
    assert result.returncode == 2 and error in flat(result.stderr)
    assert not file.exists()


def test_in_a_fleet_only_the_nodes_of_that_model_get_them(fleet, tmp_path):
    set_resources(fleet)
    for name in "one", "two":
        follower(fleet, name, board)
    follower(fleet, "other", lambda host: board(host, (A, C)))
    text = kubectl.invoke(fleet, "init", "--modules", saved(tmp_path)).stdout
    entries = yaml.safe_load(uncommented(text))["resources"]
    assert [(entry["nodes"], entry.get("fabric")) for entry in entries] == [
        (["one", "two"], {"modules": IDS}),
        (["other"], None),
    ]


def test_a_configured_entry_gets_them_unless_it_has_another_model_of_server(fleet, tmp_path):
    by_label = resource(NAME, {"id": H100}, nodeSelector={"pool": "none"})
    set_resources(fleet, by_label, resource(NAME, {"id": H100}))
    follower(fleet, "one", board)
    option = f"--modules={saved(tmp_path)}"
    assert fabrics(kubectl.invoke(fleet, "init", option).stdout) == [None, {"modules": IDS}]
    follower(fleet, "other", lambda host: board(host, (A, C)))
    assert f"no module ID for {C}, which {NAME} has on other" in kubectl.said(fleet, "init", option)


def test_other_gpus_at_the_same_addresses_need_a_node_to_be_named(fleet, tmp_path):
    set_resources(fleet)
    follower(fleet, "one", board)
    follower(fleet, "other", lambda host: board(host, model="10de:20b2"))
    option = f"--modules={saved(tmp_path)}"
    assert "name the node that the file is from" in kubectl.said(fleet, "init", option)
    assert fabrics(kubectl.invoke(fleet, "init", "one", option).stdout) == [{"modules": IDS}]
