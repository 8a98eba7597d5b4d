"""`kubectl vfio kubevirt --permit` applies the patch, unless that would do harm or not last."""

import json

import pytest
import yaml

from tests import kubectl, usb
from tests.permitting import FLUX, HCO, HCO_BETA, OWNED, Cluster, built_in
from tests.support import config, flat, resource
from tests.test_kubevirt import GPU, VGPU, external
from tests.virtcontroller import REVISIONS, devices, instance_spec

ZIGBEE = resource("a.io/zigbee", {"usbId": usb.DONGLE})
USB_ENTRY = {"resourceName": "a.io/zigbee", "externalResourceProvider": True}
GPU_ENTRY = external("10de:2236", "a.io/gpu", "pciVendorSelector")
NIC_ENTRY = built_in("8086:1521", "b.io/nic")
KUBEVIRTS = "kubevirt.io", "kubevirts"


@pytest.fixture
def cluster(fleet, tmp_path):
    return Cluster(fleet, tmp_path)


def permit(cluster, *resources, flags=()):
    return cluster.said("--permit", cluster.write_values(*resources), *flags)


def test_it_shows_the_patch_asks_applies_it_and_then_has_nothing_to_do(cluster):
    gates = {"developerConfiguration": {"featureGates": ["Snapshot"]}, "network": {"a": "b"}}
    cluster.set_kubevirt({"pciHostDevices": [NIC_ENTRY]}, gates)
    before = cluster.stored()
    command = "kubevirt", "--permit", cluster.write_values(GPU, ZIGBEE)
    settings = {
        "permittedHostDevices": {"pciHostDevices": [NIC_ENTRY, GPU_ENTRY], "usb": [USB_ENTRY]},
        "developerConfiguration": {"featureGates": ["Snapshot", "HostDevices"]},
    }

    for typed in "n\n", "":
        declined = cluster.fleet.kubectl(*command, typed=typed)
        assert declined.returncode == 1 and "Apply it?" in declined.stderr
        assert yaml.safe_load(declined.stdout) == {"spec": {"configuration": settings}}
        assert cluster.stored() == before

    assert cluster.fleet.kubectl(*command, typed="y\n").returncode == 0
    after = cluster.stored()
    assert after["spec"] == {"configuration": {**settings, "network": {"a": "b"}}}

    again = cluster.fleet.kubectl(*command)
    assert (again.returncode, again.stdout) == (0, "") and "Nothing to change" in again.stderr
    assert cluster.stored() == after


def test_one_ctrl_c_at_the_question_ends_it(cluster):
    before = cluster.stored()
    values = cluster.write_values(GPU)
    assert kubectl.status_after_ctrl_c(cluster.fleet, "kubevirt", "--permit", values) == 1
    assert cluster.stored() == before


def test_a_dry_run_and_the_plain_command_print_the_same_patch_and_change_nothing(cluster):
    before = cluster.stored()
    values = cluster.write_values(GPU)
    patch = cluster.printed(values)
    assert cluster.printed("--permit", "--dry-run", "-ojson", values) == patch
    assert cluster.stored() == before
    assert "Apply it?" not in cluster.said("--permit", "--yes", values)
    assert cluster.stored()["spec"] == patch["spec"]


def test_the_values_may_come_from_a_pipe(cluster):
    command = "kubevirt", "--permit", "--config=-"
    assert "--yes" in cluster.fleet.kubectl(*command, typed=config(GPU)).stderr
    assert cluster.fleet.kubectl(*command, "-y", typed=config(GPU)).returncode == 0
    assert cluster.permitted_names() == {"a.io/gpu"}


def test_with_no_file_it_permits_what_is_installed_for_any_node(cluster):
    cluster.install(GPU, {**ZIGBEE, "nodes": "far-*"})
    cluster.node("one")
    assert "Patched" in cluster.said("--permit")
    assert cluster.permitted() == {"pciHostDevices": [GPU_ENTRY], "usb": [USB_ENTRY]}


def test_under_serve_all_it_permits_the_bound_devices(cluster):
    cluster.node("one", lambda host: host.add("01:00.0", group=1), serves_all=True)
    assert "only the devices that are bound now" in cluster.said("--permit")
    entry = external("10de:2236", "vfio.local/10de_2236", "pciVendorSelector")
    assert cluster.permitted() == {"pciHostDevices": [entry]}


@pytest.mark.parametrize("version", [HCO_BETA, HCO])
def test_a_hyperconverged_is_patched_in_the_place_of_its_kubevirt(cluster, version):
    other = external("10de:2236", "b.io/theirs", "pciDeviceSelector")
    cluster.set_hyperconverged(version, {"pciHostDevices": [other]})
    owned = cluster.controller.get("KubeVirt")
    ours = GPU, ZIGBEE, VGPU, resource("a.io/here", {"address": "01:00.0"})

    assert "Patched the HyperConverged" in permit(cluster, *ours, flags=["--also=c.io/x"])

    assert cluster.permitted()["pciHostDevices"][0] == other
    assert cluster.permitted()["usbHostDevices"] == [USB_ENTRY]
    assert cluster.permitted_names() == {"b.io/theirs", "c.io/x", *(r["name"] for r in ours)}
    assert cluster.controller.get("KubeVirt") == owned
    assert "Nothing to change" in permit(cluster, *ours)


def test_a_reader_who_cannot_see_the_hyperconverged_is_not_sent_to_patch_its_kubevirt(cluster):
    cluster.set_kubevirt(None, metadata=OWNED)
    before = cluster.stored()
    flags = cluster.write_values(GPU), cluster.allow("hco-blind", ["list"], KUBEVIRTS)
    for answer in cluster.said(*flags), cluster.said("--permit", *flags):
        assert "ask for the right to list and patch hyperconvergeds" in answer
    assert cluster.run(*flags).stdout == ""
    assert cluster.stored() == before


@pytest.mark.parametrize(
    ("metadata", "tool"),
    [
        (FLUX, "Flux"),
        (OWNED, "HyperConverged"),
        ({"annotations": {"argocd.argoproj.io/tracking-id": "x"}}, "Argo CD"),
        ({"labels": {"app.kubernetes.io/managed-by": "an-operator"}}, "an-operator"),
    ],
)
def test_what_a_tool_would_undo_is_printed_to_be_committed(cluster, metadata, tool):
    cluster.set_kubevirt({"pciHostDevices": [NIC_ENTRY]}, metadata=metadata)
    before = cluster.stored()
    values = cluster.write_values(GPU)

    result = cluster.run("--permit", "--yes", values)

    assert f"{tool} manages the KubeVirt default/it" in str(result.exception)
    assert cluster.stored() == before
    assert "--permit" not in cluster.said(values), "that would be refused"
    cluster.plane.apply(yaml.safe_load(result.stdout))
    assert cluster.permitted() == {"pciHostDevices": [NIC_ENTRY, GPU_ENTRY]}
    assert cluster.run("--permit", values).exit_code == 0


def _stopped(controller):
    controller.stopped_vm("b.io/theirs")


def _instance_with_gpus(controller):
    controller.make("VirtualMachineInstance", instance_spec("b.io/theirs", key="gpus"))


def _by_instancetype(controller):
    controller.make("VirtualMachineClusterInstancetype", devices("b.io/theirs", key="gpus"))
    controller.stopped_vm(instancetype={"name": "it"})


def _by_inferred_instancetype(controller):
    controller.make("VirtualMachineInstancetype", devices("b.io/theirs"))
    named = {"instancetypeRef": {"name": "it", "kind": "VirtualMachineInstancetype"}}
    controller.stopped_vm(instancetype={"inferFromVolume": "root"}, status=named)


@pytest.mark.parametrize(
    "make_vm", [_stopped, _instance_with_gpus, _by_instancetype, _by_inferred_instancetype]
)
def test_turning_on_the_check_of_names_must_not_stop_another_plugins_vm(cluster, make_vm):
    make_vm(cluster.controller)
    answer = permit(cluster, GPU)
    assert "would keep the VM default/it from starting" in answer and "--also=b.io/theirs" in answer
    assert "Apply it?" not in answer and cluster.permitted() is None


def test_a_hyperconverged_must_not_stop_another_plugins_vm_either(cluster):
    cluster.set_hyperconverged(HCO_BETA, None)
    cluster.controller.stopped_vm("b.io/theirs")
    assert "--also=b.io/theirs" in permit(cluster, GPU)
    assert cluster.permitted() is None


def test_a_vm_goes_by_its_copy_of_an_instancetype(cluster):
    copy = {"metadata": {"name": "copy"}, "revision": 1, "data": {"spec": devices("b.io/theirs")}}
    cluster.plane.api("POST", REVISIONS, copy)
    cluster.controller.stopped_vm(instancetype={"name": "gone", "revisionName": "copy"})
    assert "--also=b.io/theirs" in permit(cluster, GPU)


def test_a_vm_that_asks_for_our_name_or_is_refused_already_is_no_obstacle(cluster):
    cluster.controller.stopped_vm("a.io/gpu")
    assert "Patched" in permit(cluster, GPU)
    cluster.controller.stopped_vm("b.io/theirs")
    assert "Patched" in permit(cluster, GPU, ZIGBEE)


@pytest.mark.parametrize(
    ("resources", "is_harmless"),
    [
        ([GPU], True),
        ([{**GPU, "selectors": [{"id": "1002:744c"}]}], False),
        ([{**GPU, "nodes": "other-*"}], False),
        ([{**GPU, "api": "dra"}], False),
        ([{**GPU, "name": "a.io/first"}, GPU], False),
    ],
)
def test_taking_a_name_from_kubevirts_own_plugin(cluster, resources, is_harmless):
    cluster.set_kubevirt({"pciHostDevices": [built_in("10DE:2236", "a.io/gpu")]})
    cluster.running_vm("a.io/gpu", node="one")
    answer = permit(cluster, *resources)
    assert "stops KubeVirt's own plugin for a.io/gpu" in answer
    assert ("Patched" in answer) == is_harmless, answer


def test_usb_devices_that_kubevirt_passes_as_one_cannot_be_taken_over(cluster):
    both = [{"vendor": "0529", "product": "0001"}, {"vendor": "0781", "product": "5567"}]
    cluster.set_kubevirt({"usb": [{"resourceName": "a.io/zigbee", "selectors": both}]})
    cluster.running_vm("a.io/zigbee", node="one")
    answer = permit(cluster, resource("a.io/zigbee", {"usbId": [usb.DONGLE, usb.STICK]}))
    assert answer.endswith("in its place; give our resource another name")


def test_a_name_is_taken_over_if_the_vms_node_shows_that_we_would_serve_it(cluster):
    cluster.install()
    cluster.node("one", lambda host: host.add("01:00.0", group=1))
    cluster.fleet.shows("one", devices=1)
    cluster.set_kubevirt({"pciHostDevices": [built_in("10de:2236", "a.io/gpu")]})
    by_address = resource("a.io/gpu", {"address": "01:00.0"})
    cluster.running_vm("a.io/gpu", node="two")
    assert "would keep the VM" in permit(cluster, by_address)
    cluster.running_vm("a.io/gpu", node="one")
    assert "Patched" in permit(cluster, by_address)


def test_kubevirts_own_entry_for_our_hardware_is_named_before_any_node_reports_it(cluster):
    vendor, product = usb.DONGLE.split(":")
    stick = {"resourceName": "b.io/stick", "selectors": [{"vendor": vendor, "product": product}]}
    cluster.set_kubevirt({"usb": [stick], "pciHostDevices": [built_in("10DE:2236", "b.io/gpu")]})
    answer = permit(cluster, GPU, ZIGBEE)
    assert f"serves {usb.DONGLE} as b.io/stick, and this plugin as a.io/zigbee" in answer
    assert "serves 10DE:2236 as b.io/gpu, and this plugin as a.io/gpu" in answer


def test_an_edit_by_somebody_else_is_kept_and_asked_about_only_if_it_changes_the_patch(cluster):
    lists = {"permittedHostDevices": {"pciHostDevices": [NIC_ENTRY]}}
    rival = cluster.with_rival([{"status": {"phase": "Deployed"}}])
    assert permit(cluster, GPU, flags=[rival]).count("Apply it?") == 1
    assert cluster.permitted_names() == {"a.io/gpu"}

    cluster.set_kubevirt(None)
    rival = cluster.with_rival([{"spec": {"configuration": lists}}])
    assert "so the patch is new" in permit(cluster, GPU, flags=[rival, "--yes"])
    assert cluster.permitted() == {"pciHostDevices": [NIC_ENTRY, GPU_ENTRY]}


def test_only_a_patch_that_could_stop_a_vm_needs_the_right_to_list_them(cluster):
    user = cluster.allow("patcher", ["list", "patch"], KUBEVIRTS)
    assert "the right to read the VMs" in permit(cluster, GPU, flags=[user])
    assert cluster.permitted() is None
    cluster.set_kubevirt({})
    assert "Patched" in permit(cluster, GPU, flags=[user])


@pytest.mark.parametrize(
    "flags",
    [
        ["--permit", "--vm=a.io/gpu"],
        ["--yes"],
        ["--also=b.io/x"],
        ["--permit", "--also= "],
        ["--disk=fedora"],
        ["--serial=S1"],
        ["--vm=a.io/gpu", "--pod=a.io/gpu"],
        ["--vm=a.io/gpu", "--disk=https://example.com/disk.img"],
        ["--vm=a.io/gpu", "--name=My VM"],
    ],
    ids=" ".join,
)
def test_flags_that_make_no_sense(cluster, flags):
    assert cluster.run(cluster.write_values(GPU), *flags).exit_code == 2
    assert cluster.permitted() is None


@pytest.mark.parametrize("content", [None, "", "resources: [", json.dumps({"resources": [{}]})])
def test_a_bad_file_is_named(cluster, content):
    if content is not None:
        cluster.values.write_text(content)
    result = cluster.run("--permit", f"--config={cluster.values}")
    assert str(cluster.values) in flat(str(result.exception))
    assert cluster.permitted() is None
