"""VFs, variant drivers, mediated devices, vGPUs, iommufd, no-IOMMU and CDI."""

import itertools
import json
import uuid

import pytest

from deviceplugin.sim.rig import until
from tests.support import (
    GPUS,
    cdi_specs,
    config,
    health_becomes,
    nodes,
    refusal,
    report,
    resource,
    run_pod,
    start,
)

A, B = "0000:01:00.0", "0000:02:00.0"
UUID = "f715f63c-0d00-4007-9c5a-b07b0c6c05de"
CONTROL, CDEV = ["/dev/vfio/vfio", "/dev/vfio/1"], ["/dev/iommu", "/dev/vfio/devices/vfio0"]


def resources(rig):
    return {i: device["resource"] for i, device in report(rig).items() if device["resource"]}


@pytest.mark.parametrize("parent", ["01:00.0", "enP1s0"])
def test_vfs_by_parent_and_index_have_device_info_files(rig, host, parent):
    host.add(A, group=1, driver="ice", pci_class="020000", attributes={"net/enP1s0/flags": "0x1"})
    vfs = [host.add_vf(A, n, f"01:01.{n}", group=10 + n) for n in range(5)]
    directory = host.root / "var/run/k8s.cni.cncf.io/devinfo/dp"
    host.write(directory / "another-plugins.json", "{}")
    rig.configure(config(resource("a.io/vf", {"parent": parent, "vfIndex": [0, "2-3"]})))
    assert list(start(rig, "a.io/vf").health) == [vfs[0], vfs[2], vfs[3]]
    assert json.loads((directory / f"a.io-vf-{vfs[2]}-device.json").read_text()) == {
        "type": "pci",
        "version": "1.1.0",
        "pci": {"pci-address": vfs[2]},
    }
    rig.configure(config(resource("a.io/vf", {"parent": parent, "vfIndex": 4})))
    health_becomes(rig, "a.io/vf", {vfs[4]: True})
    assert {file.name for file in directory.iterdir()} == {
        "another-plugins.json",
        f"a.io-vf-{vfs[4]}-device.json",
    }


def test_a_pf_is_never_offered_together_with_its_vfs(rig, host):
    host.add(A, group=1)
    start(rig)
    run_pod(rig, "has-the-pf", {GPUS: [A]})
    vf = host.add_vf(A, 0, "01:00.1", group=2)
    health_becomes(rig, GPUS, {A: False, vf: False})
    host.end_pod("has-the-pf")
    health_becomes(rig, GPUS, {A: False, vf: True})


def test_a_vf_knows_its_parent_in_a_recording_that_lacks_it(rig, host):
    vf = host.add_vf(host.add(A, group=1, driver="ice"), 0, "01:00.1", group=2)
    host.remove(A)
    assert report(rig)[vf]["parent"] == A


def test_a_variant_driver_that_nobody_has_listed(rig, host):
    host.add("0009:01:00.0", group=1, driver=None)
    host.bind("0009:01:00.0", "made_tomorrow", vfio=True)
    assert report(rig)["0009:01:00.0"]["healthy"]


@pytest.mark.parametrize("kind", [None, "GRID T4-2Q", "GRID_T4-2Q", "nvidia-231"])
def test_a_mediated_device(rig, host, holders, kind):
    host.add(A, group=1, driver="nvidia", numa=1)
    host.add_mdev(UUID, A, "nvidia-231", "GRID T4-2Q", group=100)
    name = "vfio.local/GRID_T4-2Q"
    if kind:
        rig.configure(
            config(resource("a.io/pci", {"vendor": "10de"}), resource(name, {"mdevType": kind}))
        )
    plugin = start(rig, name)
    assert plugin.lists[0].devices[0].topology.nodes[0].ID == 1
    (grant,) = plugin.allocate([UUID])
    assert dict(grant.envs) == {"MDEV_PCI_RESOURCE_VFIO_LOCAL_GRID_T4-2Q": UUID}
    assert nodes(grant) == ["/dev/vfio/vfio", "/dev/vfio/100"]
    holders.hold(host.node(100))
    health_becomes(rig, name, {UUID: False})


def test_vgpu_vfs_have_a_pool_for_each_profile_and_follow_a_change(rig, host):
    host.add(A, "10de:26b9", group=1, driver="nvidia")
    vfs = [host.add_vf(A, n, f"01:00.{n + 4}", group=10 + n, driver="nvidia") for n in range(3)]
    for vf, profile in zip(vfs, (1150, 0, 1147), strict=True):
        host.set(vf, "nvidia/current_vgpu_type", profile)
        host.set(vf, "enable", 1)
        host.node(host.group(vf)).touch()
    assert resources(rig) == {
        vfs[0]: "vfio.local/10de_26b9_vgpu_1150",
        vfs[2]: "vfio.local/10de_26b9_vgpu_1147",
    }

    rig.configure(config(*(resource(f"a.io/p{n}", {"vgpuType": n}) for n in (1150, 1147))))
    start(rig, "a.io/p1150", "--rescan-interval=0.1")
    host.set(vfs[0], "nvidia/current_vgpu_type", 1147)
    health_becomes(rig, "a.io/p1147", {vfs[0]: True, vfs[2]: True})
    health_becomes(rig, "a.io/p1150", {})


@pytest.mark.parametrize(
    ("interface", "missing", "expected"),
    [
        ("auto", None, CONTROL + CDEV),
        ("group", None, CONTROL),
        ("cdev", None, CDEV),
        ("auto", "dev/vfio/1", CDEV),
        ("auto", "dev/vfio/devices/vfio0", CONTROL),
        ("auto", f"sys/bus/pci/devices/{A}/vfio-dev/vfio0/dev", CONTROL),
    ],
)
def test_a_grant_has_the_nodes_that_really_exist(rig, host, interface, missing, expected):
    host.cdevs = True
    host.add(A, group=1)
    host.add("01:00.1", group=1)
    if missing:
        (host.root / missing).unlink()
    rig.configure(config(resource(GPUS, {"address": A}, interface=interface)))
    assert nodes(start(rig).allocate([A])[0]) == expected


def test_a_holder_of_a_companions_cdev_holds_the_group(rig, host, holders):
    host.cdevs = True
    host.add(A, group=1)
    host.add("01:00.1", group=1)
    start(rig, GPUS, "--rescan-interval=3600")
    holders.hold(host.root / "dev/vfio/devices/vfio1")
    health_becomes(rig, GPUS, {A: False})


def test_no_iommu_has_to_be_allowed(rig, host):
    host.add(A, group=0)
    host.node(0).rename(host.root / "dev/vfio/noiommu-0")
    assert "allowNoIommu" in report(rig)[A]["reason"]
    rig.configure(config(resource(GPUS, {"address": A}, allowNoIommu=True)))
    assert nodes(start(rig).allocate([A])[0]) == ["/dev/vfio/vfio", "/dev/vfio/noiommu-0"]


@pytest.mark.parametrize("selector", [{"address": B}, {"slot": "7-1"}, {"serial": "s4ewnx0"}])
def test_one_of_two_identical_drives(rig, host, selector):
    host.add(A, group=1, attributes={"serial_number": "OTHER"})
    host.add(B, group=2, attributes={"serial_number": "S4EWNX0  "})
    host.write("sys/bus/pci/slots/7-1/address", "0000:02:00")
    rig.configure(config(resource("a.io/mine", selector)))
    assert resources(rig) == {B: "a.io/mine"}


def test_serve_reads_the_subsystem_where_a_selector_asks(rig, host):
    host.add(A, group=1)
    host.add(B, group=2, attributes={"subsystem_device": "0x1482"})
    rig.configure(config(resource(GPUS, {"subsystem": "10de:1482"})))
    assert start(rig).health == {B: True}


def test_cdi_specs_follow_renumbered_groups(rig, host):
    def spec(group):
        edits = {"deviceNodes": [{"path": "/dev/vfio/vfio"}, {"path": f"/dev/vfio/{group}"}]}
        return {
            "cdiVersion": "0.5.0",
            "kind": "a.io/gpu",
            "devices": [{"name": A, "containerEdits": edits}],
        }

    host.add(A, group=1)
    rig.configure(config(resource("a.io/gpu", {"address": A}, cdi=True)))
    plugin = start(rig, "a.io/gpu")
    (grant,) = rig.kubelet.admit("pod", "pod", {"a.io/gpu": [A]})
    assert ([d.name for d in grant.cdi_devices], nodes(grant), cdi_specs(host)) == (
        [f"a.io/gpu={A}"],
        [],
        [spec(1)],
    )
    host.renumber(1, 8)
    plugin.pre_start([A])
    assert cdi_specs(host) == [spec(8)]
    rig.configure("resources: []")
    until(lambda: not any((host.root / "var/run/cdi").iterdir()))


def test_a_cdi_spec_that_cannot_be_written_withholds_its_devices(rig, host):
    host.add(A, group=1)
    host.write("var/run/cdi", "a file where the directory should be")
    rig.configure(config(resource("a.io/gpu", {"address": A}, cdi=True)))
    assert "cannot write the CDI spec" in refusal(
        start(rig, "a.io/gpu", "--rescan-interval=0.1").allocate, [A]
    )
    (host.root / "var/run/cdi").unlink()
    health_becomes(rig, "a.io/gpu", {A: True})


def test_a_cdi_spec_that_cannot_follow_its_group_is_removed(rig, host):
    host.add(A, group=1)
    rig.configure(config(resource("a.io/gpu", {"address": A}, cdi=True)))
    start(rig, "a.io/gpu")
    (spec,) = (host.root / "var/run/cdi").glob("*.json")
    spec.with_name(f".{spec.name}.tmp").mkdir()  # where each write begins
    host.renumber(1, 8)
    until(lambda: not spec.exists())


def test_lost_mediated_devices_leave_the_list_once_nobody_owns_them(rig, host):
    name, groups = "vfio.local/T", itertools.count(10)
    host.add(A, group=1, driver="nvidia")

    def make():
        return host.add_mdev(str(uuid.uuid4()), A, "t", "T", group=next(groups))

    owned, spare = make(), make()
    start(rig, name)
    run_pod(rig, "vm", {name: [owned]})
    host.remove(owned)
    for _ in range(3):
        host.remove(spare)
        health_becomes(rig, name, {owned: False, (spare := make()): True})
    host.end_pod("vm")
    health_becomes(rig, name, {spare: True})
