"""`kubevirt` prints a patch that does no harm, and a VM that fits the resources."""

import json

import pytest
import yaml

from tests.support import GPUS, TOP, config, flat, render, resource

UUID = "f715f63c-0d00-4007-9c5a-b07b0c6c05de"
TYPES = ["GRID T4-2Q", "NVIDIA A10-2Q"]
VGPU = resource("a.io/vgpu", {"mdevType": TYPES})
GPU = resource("a.io/gpu", {"id": "10de:2236"})
SHAPES = {
    "kubevirt.io/v1": ("KubeVirt", "configuration"),
    "hco.kubevirt.io/v1beta1": ("HyperConverged", None),
    "hco.kubevirt.io/v1": ("HyperConverged", "virtualization"),
}


def theirs(permitted, version="kubevirt.io/v1", settings=None, **more):
    kind, below = SHAPES[version]
    spec = {"permittedHostDevices": permitted} if permitted is not None else {}
    spec |= settings or {}
    body = {"apiVersion": version, "kind": kind, "metadata": {"name": "it"}}
    return {**body, "spec": {below: spec} if below else spec, **more}


def permitted_in(body, version="kubevirt.io/v1"):
    below = SHAPES[version][1]
    return (body["spec"][below] if below else body["spec"]).get("permittedHostDevices")


def external(selector, name, key="mdevNameSelector"):
    return {key: selector, "resourceName": name, "externalResourceProvider": True}


def patch(rig, existing, *options):
    result = rig.run("kubevirt", "-", *options, typed=json.dumps(existing))
    assert result.returncode == 0, result.stderr
    return list(yaml.safe_load_all(result.stdout))[-1], flat(result.stderr)


def faults(rig, existing):
    result = rig.run("doctor", "--kubevirt=-", "-o", "json", typed=json.dumps(existing))
    found = json.loads(result.stdout)["findings"]
    return [f["problem"] for f in found if (f["severity"], f["check"]) == ("fault", "kubevirt")]


def add_mdev(host, name="GRID T4-2Q"):
    host.add_mdev(UUID, host.add("02:00.0", group=2, driver="nvidia"), "nvidia-231", name, group=9)


def add_card(host):
    return [
        host.add("01:00.0", group=1),
        host.add("01:00.1", "10de:1aef", group=1, pci_class="040300"),
    ]


def test_the_patch_for_the_current_resources(rig, host):
    add_card(host)
    add_mdev(host)
    permitted = {
        "pciHostDevices": [external("10de:2236", GPUS, "pciVendorSelector")],
        "mediatedDevices": [external("GRID T4-2Q", "vfio.local/GRID_T4-2Q")],
    }
    expected = {"spec": {"configuration": {"permittedHostDevices": permitted}}}
    assert json.loads(rig.run("kubevirt", "-o", "json").stdout) == expected
    assert yaml.safe_load(rig.run("kubevirt").stdout) == expected


def test_the_patch_keeps_other_entries_and_adds_the_gate(rig, host):
    add_card(host)
    other = {"pciVendorSelector": "8086:1521", "resourceName": "a.io/nic"}
    stale = {"pciVendorSelector": "10DE:2236", "resourceName": GPUS}
    usb = [{"resourceName": "a.io/key", "selectors": [{"vendor": "0072", "product": "1e04"}]}]
    existing = theirs(
        {"pciHostDevices": [stale, other], "usb": usb},
        settings={"developerConfiguration": {"featureGates": ["Snapshot"]}},
    )
    (rig.directory / "theirs.json").write_text(json.dumps(existing))
    printed = rig.run("kubevirt", str(rig.directory / "theirs.json")).stdout
    ours = external("10de:2236", GPUS, "pciVendorSelector")
    assert yaml.safe_load(printed)["spec"] == {
        "configuration": {
            "permittedHostDevices": {"pciHostDevices": [other, ours], "usb": usb},
            "developerConfiguration": {"featureGates": ["Snapshot", "HostDevices"]},
        }
    }


@pytest.mark.parametrize("spelling", ["HostDevices", "hostDevices"])
def test_the_patch_takes_out_each_disabled_gate_that_doctor_finds_fault_with(rig, host, spelling):
    add_card(host)
    gates = {"featureGates": ["HostDevices"], "disabledFeatureGates": [spelling, "Snapshot"]}
    existing = theirs({}, settings={"developerConfiguration": gates})
    assert any("HostDevices is off" in problem for problem in faults(rig, existing))
    printed, notes = patch(rig, existing)
    patched = printed["spec"]["configuration"]["developerConfiguration"]
    assert patched["disabledFeatureGates"] == ["Snapshot"] and "is off" not in notes


def test_the_patch_for_hyperconverged_has_other_nodes_resources_too(rig, host):
    add_card(host)
    rig.configure(config(resource("a.io/far", {"id": "1002:744c"}, nodes="far-*")))
    printed, _ = patch(rig, {"kind": "HyperConverged", "spec": {}})
    entry = external("1002:744c", "a.io/far", "pciDeviceSelector")
    assert printed == {"spec": {"permittedHostDevices": {"pciHostDevices": [entry]}}}


def test_the_example_vm_is_what_the_command_prints_for_a_whole_card(rig, host):
    add_card(host)
    rig.configure((TOP / "examples/config-whole-card.yaml").read_text())
    printed = yaml.safe_load(rig.run("kubevirt", "--vm", "nvidia.com/A10").stdout)
    assert printed == yaml.safe_load((TOP / "examples/vm.yaml").read_text())
    assert rig.run("kubevirt", "--vm", "a.io/none").returncode == 2


def test_the_example_network_names_the_example_vfs():
    network, vfs = (
        yaml.safe_load((TOP / f"examples/{n}.yaml").read_text()) for n in ("network", "config-vfs")
    )
    assert list(network["metadata"]["annotations"].values()) == [vfs["resources"][0]["name"]]
    assert json.loads(network["spec"]["config"])["type"] == "sriov"


def test_a_vm_under_dra_has_a_request_for_each_function_and_the_charts_classes(rig, host):
    resources = [
        resource(f"a.io/Part_{n}", {"address": address}, unit="function", api="dra")
        for n, address in enumerate(add_card(host))
    ]
    rig.configure(config(*resources))
    template, vm = yaml.safe_load_all(rig.run("kubevirt", "--vm", "a.io/Part_0").stdout)
    devices = template["spec"]["spec"]["devices"]
    classes = [
        m["metadata"]["name"]
        for m in render({"resources": resources})
        if m["kind"] == "DeviceClass" and "unretained" not in m["metadata"]["name"]
    ]
    assert [request["exactly"]["deviceClassName"] for request in devices["requests"]] == classes
    assert devices["constraints"] == [{"matchAttribute": "vfio.local/iommuGroup"}]
    entries = vm["spec"]["template"]["spec"]["domain"]["devices"]["hostDevices"]
    assert [entry["requestName"] for entry in entries] == [
        request["name"] for request in devices["requests"]
    ]


@pytest.mark.parametrize("api", ["device-plugin", "dra"])
def test_each_type_is_protected_whatever_this_node_has(rig, host, api):
    rig.configure(config({**VGPU, "api": api}, resource("a.io/any", {"vendor": "10de"})))
    elsewhere, _ = patch(rig, theirs({}))
    assert permitted_in(elsewhere)["mediatedDevices"] == [external(t, "a.io/vgpu") for t in TYPES]
    add_mdev(host)
    host.add("01:00.0", group=1)
    assert patch(rig, theirs({}))[0] == elsewhere
    applied = {**theirs({}), **elsewhere}
    assert not [each for each in faults(rig, applied) if "deletes" in each]
    assert patch(rig, applied)[0] == elsewhere
    del permitted_in(applied)["mediatedDevices"][1]
    (fault,) = [each for each in faults(rig, applied) if "deletes" in each]
    assert "NVIDIA A10-2Q" in fault


@pytest.mark.parametrize(
    ("settings", "deleted"),
    [
        ({}, True),
        ({"mediatedDevicesConfiguration": {"enabled": False}}, False),
        ({"mediatedDevicesConfiguration": {"mediatedDeviceTypes": ["nvidia-231"]}}, False),
        ({"developerConfiguration": {"featureGates": ["DisableMDEVConfiguration"]}}, False),
        ({"permittedHostDevices": {"mediatedDevices": [external("nvidia-231", "b.io/x")]}}, False),
        ({"permittedHostDevices": {"mediatedDevices": [external("grid t4-2q", "b.io/x")]}}, True),
    ],
)
def test_doctor_knows_when_kubevirt_deletes(rig, host, settings, deleted):
    add_mdev(host)
    assert any("deletes" in f for f in faults(rig, theirs(None, settings=settings))) == deleted


def test_no_entry_that_protects_a_type_is_dropped(rig):
    rig.configure(config(VGPU, GPU))
    kept = [external("Other type", "a.io/vgpu"), external("x", "a.io/gpu"), external("y", "b.io/y")]
    entries = permitted_in(patch(rig, theirs({"mediatedDevices": kept}))[0])["mediatedDevices"]
    assert all(entry in entries for entry in kept)


@pytest.mark.parametrize("selector", [{"address": UUID}, {"mdevType": "single PORT serial"}])
def test_a_type_that_the_configuration_does_not_spell_out(rig, host, selector):
    add_mdev(host, "Single port serial")
    rig.configure(config(resource("a.io/tty", selector)))
    printed, notes = patch(rig, theirs({}))
    assert external("Single port serial", "a.io/tty") in permitted_in(printed)["mediatedDevices"]
    assert "give each selector its exact `mdevType`" in notes


def test_the_check_of_names_is_turned_on_only_with_need_and_with_a_word(rig):
    rig.configure(config(GPU))
    assert "turns KubeVirt's check of names on" in patch(rig, theirs(None))[1]
    assert patch(rig, theirs({}))[1] == ""
    rig.configure(config({**GPU, "api": "dra"}))
    assert permitted_in(patch(rig, theirs(None))[0]) is None


def test_a_resource_that_an_operator_owns(rig):
    rig.configure(config(GPU))
    owned = theirs({}, metadata={"ownerReferences": [{"kind": "HyperConverged"}]})
    assert "will undo the patch; run this on the output of" in patch(rig, owned)[1]
    both = {"kind": "List", "items": [owned, theirs({}, "hco.kubevirt.io/v1")]}
    assert "virtualization" in patch(rig, both)[0]["spec"]


@pytest.mark.parametrize(
    ("version", "status", "said"),
    [
        ("kubevirt.io/v1", {"observedKubeVirtVersion": "v1.7.1"}, "cannot find a device"),
        ("kubevirt.io/v1", {"observedKubeVirtVersion": "v1.8.2"}, "cannot find a device"),
        ("kubevirt.io/v1", {"observedKubeVirtVersion": "v1.8.4"}, "refuses a VM's `hostDevices`"),
        ("hco.kubevirt.io/v1", {"versions": [{"version": "4.22.1"}]}, "refuses a VM's"),
        ("hco.kubevirt.io/v1", {"versions": [{"version": "1.19.0"}]}, None),
    ],
)
def test_a_version_that_would_refuse_our_vm(rig, host, version, status, said):
    host.add("01:00.0", group=1)
    rig.configure(config({**GPU, "api": "dra"}))
    notes = patch(rig, theirs({}, version, status=status), "--vm=a.io/gpu")[1]
    assert said in notes if said else not notes


def definition(version):
    """The fields that we write, with the types and the unique keys that those projects demand."""
    kind, below = SHAPES[version]
    group, _, name = version.partition("/")
    text, is_hco = {"type": "string"}, kind == "HyperConverged"

    def thing(**properties):
        return {"type": "object", "properties": properties}

    def entries(key, **more):
        fields = {key: text, "resourceName": text, "externalResourceProvider": {"type": "boolean"}}
        unique = {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [key]}
        items = {**thing(**fields, **more), "required": [key]}
        return {"type": "array", "items": items, **(unique if is_hco else {})}

    usb = entries(
        "resourceName", selectors={"type": "array", "items": thing(vendor=text, product=text)}
    )
    settings = thing(
        permittedHostDevices=thing(
            pciHostDevices=entries("pciDeviceSelector" if is_hco else "pciVendorSelector"),
            mediatedDevices=entries("mdevNameSelector"),
            **{"usbHostDevices" if is_hco else "usb": usb},
        ),
        developerConfiguration=thing(featureGates={"type": "array", "items": text}),
    )
    schema = {"openAPIV3Schema": thing(spec=thing(**{below: settings}) if below else settings)}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{kind.lower()}s.{group}",
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": name, "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.mark.parametrize("version", SHAPES)
def test_through_a_real_kubectl_and_api_server(rig, control_plane, version):
    kind, _ = SHAPES[version]
    pci, usb = (
        ("pciVendorSelector", "usb")
        if kind == "KubeVirt"
        else ("pciDeviceSelector", "usbHostDevices")
    )
    odd = ["1e04", "0072", "0089", "0o17", "1_0", "y", "no", "null", "~", "12:30", "=", "<<"]
    before = {
        "pciHostDevices": [external("10de:2236", "b.io/theirs", pci)],
        "mediatedDevices": [external("GRID T4-2Q", "b.io/theirs-too")],
        usb: [{"resourceName": "b.io/key", "selectors": [{"product": each} for each in odd]}],
    }
    ours = [
        GPU,
        VGPU,
        {**VGPU, "name": "a.io/again"},
        resource("a.io/here", {"address": "01:00.0"}),
    ]
    rig.configure(config(*ours))
    control_plane.define(definition(version))
    try:
        control_plane.apply(theirs(before, version))
        printed = rig.run(
            "kubevirt", "-", typed=control_plane.kubectl("get", kind, "-oyaml")
        ).stdout
        (rig.directory / "patch").write_text(printed)
        stored = control_plane.kubectl(
            "patch", kind, "it", "--type=merge", f"--patch-file={rig.directory}/patch", "-ojson"
        )
    finally:
        control_plane.kubectl("delete", "crd", definition(version)["metadata"]["name"])
    after = permitted_in(json.loads(stored), version)
    assert all(after[key][: len(entries)] == entries for key, entries in before.items())
    named = {entry["resourceName"] for entries in after.values() for entry in entries}
    assert named >= {each["name"] for each in ours}
    assert faults(rig, json.loads(stored)) == []


@pytest.mark.parametrize(
    ("metadata", "tool"),
    [
        ({"labels": {"kustomize.toolkit.fluxcd.io/name": "infra"}}, "Flux"),
        ({"annotations": {"argocd.argoproj.io/tracking-id": "x"}}, "Argo CD"),
    ],
)
def test_a_tool_that_would_undo_the_patch_is_named(rig, metadata, tool):
    body = json.dumps({"kind": "KubeVirt", "metadata": metadata, "spec": {}})
    assert f"{tool} manages this resource" in flat(rig.run("kubevirt", "-", typed=body).stderr)
