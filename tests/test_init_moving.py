"""After several imports, and on nodes that differ, each device has the name that it has today."""

import json
from contextlib import ExitStack

import pytest
import yaml

from deviceplugin.api import deviceplugin_pb2 as api
from tests.lab.releases import blocks
from tests.sim.rig import Rig
from tests.support import config, flat, report, resource

A, B, AUDIO = "0000:01:00.0", "0000:02:00.0", "0000:01:00.1"
H100, RTX, SOUND = "10de:2330", "10de:2684", "10de:22ba"
NAME = "nvidia.com/GH100_H100_SXM5_80GB"


@pytest.fixture
def node():
    """Makes a node with this name."""
    with ExitStack() as stack:
        yield lambda name: stack.enter_context(Rig(name))


def offers(rig, others):
    rig.kubelet.others = others
    rig.kubelet.start()


def imported(rig, *options, into=None, typed=""):
    """The file that `init` writes, and its notes. `into` is the file from the last node."""
    if into:
        options, typed = (*options, "--config=-"), into
    result = rig.run("init", "--values", *options, typed=typed)
    assert result.returncode == 0, result.stderr
    return result.stdout, flat(result.stderr)


def served(rig, text):
    """The name of each device that a pod could get under that file, once other plugins stop."""
    rig.kubelet.others = {}
    rig.configure(text)
    return {i: d["resource"] for i, d in report(rig).items() if d["healthy"]}


def saved(rig, document):
    path = rig.directory / f"{document['kind']}.json"
    path.write_text(json.dumps(document))
    return str(path)


def kubevirt(built_in=None, external=None):
    entries = [{"resourceName": n, "pciVendorSelector": i} for n, i in (built_in or {}).items()]
    entries += (
        {"resourceName": n, "pciVendorSelector": i, "externalResourceProvider": True}
        for n, i in (external or {}).items()
    )
    permitted = {"permittedHostDevices": {"pciHostDevices": entries}}
    return {"kind": "KubeVirt", "spec": {"configuration": permitted}}


def add_rtx(host, audio_group=1):
    host.add(A, RTX, group=1)
    host.add(AUDIO, SOUND, group=audio_group, pci_class="040300")


def add_nic(host, bus, driver="vfio-pci"):
    """A card with the interface `ensBUS`. Returns its one VF."""
    interface = {f"net/ens{bus}/mtu": 1}
    pf = host.add(
        f"0{bus}:00.0",
        "8086:1572",
        group=bus,
        driver="i40e",
        pci_class="020000",
        attributes=interface,
    )
    return host.add_vf(pf, 0, f"0{bus}:01.0", group=10 * bus, driver=driver)


def pools(**interfaces):
    listed = [{"resourceName": n, "selectors": {"pfNames": [i]}} for n, i in interfaces.items()]
    return json.dumps({"resourceList": listed})


@pytest.mark.parametrize("has_socket", [True, False])
def test_a_group_number_gives_its_name_to_the_gpu_and_not_to_the_audio(rig, host, has_socket):
    add_rtx(host)
    offers(rig, {"nvidia.com/RTX": ["1"]})
    if has_socket:
        (rig.kubelet.checkpoint.parent / "kubevirt-RTX.sock").touch()
    text, notes = imported(rig, "--nvidia-names")
    assert yaml.safe_load(text)["resources"] == [resource("nvidia.com/RTX", {"id": RTX})]
    assert "pci.ids" not in notes and "check the selectors" not in notes


def test_a_snapshot_gives_the_same_names(rig, host):
    add_rtx(host)
    offers(rig, {"nvidia.com/RTX": ["1"]})
    (rig.kubelet.checkpoint.parent / "kubevirt-RTX.sock").touch()
    snapshot = str(rig.directory / "node.tar.gz")
    assert rig.run("snapshot", snapshot).returncode == 0
    live, _ = imported(rig, "--nvidia-names")
    assert imported(rig, "--nvidia-names", f"--host-root={snapshot}")[0] == live


@pytest.mark.parametrize(("their_ids", "count"), [(["1"], 1), ([A, B], 2)])
def test_switches_in_one_group_count_as_they_do_today(rig, host, their_ids, count):
    for address in A, B:
        host.add(address, "10de:22a3", group=1, pci_class="068000")
    host.add("03:00.0", H100, group=3)
    offers(rig, {"nvidia.com/SWITCH": their_ids, NAME: ["3"]})
    text, _ = imported(rig, "--nvidia-names")
    rig.configure(text)
    rig.kubelet.others = {}
    rig.serve()
    assert len(rig.plugin("nvidia.com/SWITCH").health) == count
    assert "go to a VM only if it gets the whole board" in flat(text.replace("##", ""))


def test_a_gpu_that_kubelet_does_not_offer_has_the_name_of_its_like(rig, host):
    host.add(A, H100, group=1)
    host.add(B, H100, group=2)
    offers(rig, {NAME: ["2"]})
    assert served(rig, imported(rig, "--nvidia-names")[0]) == {A: NAME, B: NAME}


def test_an_unhealthy_gpu_under_a_vm_keeps_its_name(rig, host):
    host.add(A, H100, group=1)
    offers(rig, {})
    rig.kubelet.record("uid", "vm", NAME, ["1"], api.ContainerAllocateResponse())
    assert f"name: {NAME}" in imported(rig, "--nvidia-names")[0]


def test_a_number_of_another_domain_is_no_group(rig, host):
    host.add(A, H100, group=1)
    offers(rig, {"a.io/tun": ["1"]})
    text, notes = imported(rig, "--nvidia-names")
    assert "name: nvidia.com/2330" in text and "kubelet has no name for 10de:2330" in notes


@pytest.mark.parametrize("by_kubevirt", [False, True])
def test_the_steps_stop_only_the_operators_plugin(rig, host, by_kubevirt):
    host.add(A, H100, group=1)
    theirs = f"--from-kubevirt={saved(rig, kubevirt(external={NAME: H100}))}"
    text, notes = imported(rig, theirs if by_kubevirt else "--nvidia-names")
    steps = ["--permit", "sandbox-device-plugin=false --overwrite", "vfio-manager", "helm upgrade"]
    assert sorted(steps, key=notes.index) == steps
    assert "prepare" not in yaml.safe_load(text)["resources"][0]


@pytest.mark.parametrize("guard", ["true", "false"])
def test_a_server_imports_the_workstations_gpu_and_audio(node, guard):
    server, workstation = node("server"), node("workstation")
    add_rtx(workstation.host)
    theirs = json.dumps(kubevirt({"a.io/rtx": RTX, "a.io/audio": SOUND}))
    text, _ = imported(server, "--from-kubevirt=-", f"--handoff-guard={guard}", typed=theirs)
    text += f"handoffGuard: {guard}\n"
    assert served(workstation, text) == {A: "a.io/rtx", AUDIO: "a.io/audio"}


def test_a_configured_gpu_makes_room_for_its_audio(rig, host):
    add_rtx(host)
    offers(rig, {"nvidia.com/RTX": [A], "nvidia.com/AUDIO": [AUDIO]})
    before = config(resource("nvidia.com/RTX", {"id": RTX}))
    text, _ = imported(rig, "--nvidia-names", into=before)
    assert served(rig, text) == {A: "nvidia.com/RTX", AUDIO: "nvidia.com/AUDIO"}

    offers(rig, {"nvidia.com/RTX": [A], "nvidia.com/AUDIO": [AUDIO]})
    chosen = config(resource("nvidia.com/RTX", {"id": RTX}, unit="group"))
    _, notes = imported(rig, "--nvidia-names", into=chosen)
    assert f"{AUDIO}, today nvidia.com/AUDIO, would not be offered" in notes


def test_three_imports_and_the_last_file_come_through_one_pipe(rig, host):
    add_rtx(host)
    host.add(B, H100, group=2)
    for_vms, other, on_kernel = add_nic(host, 3), add_nic(host, 4), add_nic(host, 5, "iavf")
    vf_id = report(rig, "list", "--all")[for_vms]["pciId"]
    today = {A: "a.io/rtx", AUDIO: "a.io/audio", B: NAME}
    today |= {for_vms: "intel.com/a", other: "intel.com/b"}
    offers(rig, {NAME: [B], "intel.com/kernel": [on_kernel]})
    external = {"nvidia.com/OLD": H100, NAME: H100}
    external |= dict.fromkeys(["intel.com/kernel", "intel.com/a", "intel.com/b"], vf_id)
    far = resource("a.io/far", {"id": "1002:740f"})
    documents = [
        {"kind": "ConfigMap", "data": {"config.yaml": config(far)}},
        kubevirt({"a.io/rtx": RTX, "a.io/audio": SOUND}, external),
        {"kind": "ConfigMap", "data": {"config.json": pools(a="ens3", b="ens4", kernel="ens5")}},
    ]
    options = "--config=-", "--from-kubevirt=-", "--from-sriov=-", "--nvidia-names"
    text, notes = imported(rig, *options, typed=yaml.dump_all(documents))
    assert served(rig, text) == today
    names = [entry["name"] for entry in yaml.safe_load(text)["resources"]]
    assert sorted(names) == sorted(["a.io/far", *today.values()])
    assert "check the selectors" not in notes


def test_a_gpu_of_another_plugin_gets_no_name_of_nvidias(rig, host):
    host.add(A, H100, group=1)
    offers(rig, {"a.io/gpu": [A]})
    text, notes = imported(rig, "--nvidia-names")
    assert yaml.safe_load(text)["resources"] == []
    assert f"{A}: another plugin offers it as a.io/gpu" in notes


def test_nodes_whose_models_and_names_differ(node):
    today = {
        "first": (H100, NAME),
        "same-name": ("10de:2331", NAME),
        "same-model": (H100, "nvidia.com/2330"),
        "same-model-too": (H100, "nvidia.com/2330"),
        "like-the-first": (H100, NAME),
    }
    text, rigs = None, {}
    for name, (model, resource_name) in today.items():
        rig = rigs[name] = node(name)
        rig.host.add(A, model, group=1)
        offers(rig, {resource_name: ["1"]})
        text, notes = imported(rig, "--nvidia-names", into=text)
        assert "check the selectors" not in notes
    assert len(yaml.safe_load(text)["resources"]) == 2 and "serveAll: false" in text
    for name, rig in rigs.items():
        again, _ = imported(rig, "--nvidia-names", into=text)
        assert yaml.safe_load(again) == yaml.safe_load(text)
        assert served(rig, text) == {A: today[name][1]}


def test_the_sriov_operators_pools_stay_on_their_nodes(node):
    data = {"one": pools(a="ens3", b="ens4"), "two": pools(a="ens4", b="ens3")}
    data |= {"like-one": data["one"], "like-two": data["two"], "none": pools()}
    rigs = {name: node(name) for name in data}
    for rig in rigs.values():
        first, second = add_nic(rig.host, 3), add_nic(rig.host, 4)
    theirs = f"--from-sriov={saved(rigs['one'], {'kind': 'ConfigMap', 'data': data})}"
    text, notes = imported(rigs["one"], theirs)
    assert "does not import openshift.io/a as like-two" in notes
    assert "stop the VMs that have openshift.io/a" in notes
    text, _ = imported(rigs["two"], theirs, into=text)
    a, b = "openshift.io/a", "openshift.io/b"
    assert served(rigs["like-one"], text) == {first: a, second: b}
    assert served(rigs["like-two"], text) == {first: b, second: a}
    assert served(rigs["none"], text) == {}


def test_a_vgpu_of_a_later_node_is_not_taken_for_a_whole_card(rig, host):
    card = host.add(B, H100, group=2, driver="nvidia")
    vfs = [host.add_vf(card, n, f"02:01.{n}", group=10 + n, driver="nvidia") for n in range(2)]
    for n, (vf, profile) in enumerate(zip(vfs, [1150, 0], strict=True)):
        host.set(vf, "nvidia/current_vgpu_type", profile)
        host.node(10 + n).touch()
    host.set(vfs[1], "nvidia/creatable_vgpu_types", "ID    : vGPU Name\n1150  : NVIDIA H100-4C")
    whole = resource(NAME, {"id": report(rig, "list", "--all")[vfs[0]]["pciId"]})
    text, _ = imported(rig, "--nvidia-names", into=config(whole))
    assert served(rig, text) == {vfs[0]: "nvidia.com/NVIDIA_H100-4C"}


def test_what_the_user_has_excluded_stays_out(rig, host):
    host.add(A, H100, group=1)
    offers(rig, {NAME: [A]})
    before = resource(NAME, {"id": H100}, exclude=[{"address": A}])
    text, notes = imported(rig, "--nvidia-names", into=config(before))
    assert yaml.safe_load(text)["resources"] == [before] and "would not be offered" in notes


def test_an_entry_that_binds_devices_gets_no_new_model(rig, host):
    host.add(A, "10de:2331", group=1)
    offers(rig, {NAME: [A]})
    before = resource(NAME, {"id": H100}, prepare=True)
    text, notes = imported(rig, "--nvidia-names", into=config(before))
    assert yaml.safe_load(text)["resources"] == [before] and f"not carried over: {A}" in notes


@pytest.mark.parametrize(("label", "binds"), [("true", False), ("false", True)])
def test_the_manuals_values_bind_only_where_vfio_manager_does_not(rig, host, label, binds):
    host.add(A, H100, group=1, driver=None)
    host.add(B, H100, group=2)
    (values,) = blocks("docs/migration.md", "yaml")
    rig.configure(values)
    option = f"--node-label=nvidia.com/gpu.deploy.vfio-manager={label}"
    assert report(rig, "list", option)[B]["resource"] == NAME
    assert (A in rig.run("prepare", "--dry-run", option).stdout) == binds
