"""USB devices, under the same promise."""

import json
import os

import pytest
import yaml

from deviceplugin.api import deviceplugin_pb2
from deviceplugin.sim.rig import until
from tests import usb
from tests.support import (
    admit,
    cdi_specs,
    config,
    findings,
    flat,
    health_becomes,
    helm,
    refusal,
    report,
    resource,
    run_pod,
    start,
)
from tests.tenants import Tenants
from tests.usb import CONTROLLER, DONGLE, STICK

NAME, OTHER = "example.com/dongle", "example.com/other"
DONGLES = resource(NAME, {"usbId": DONGLE})
DISK = {"1-2:1.0/host0/block/sda/dev": "8:0", "1-2:1.0/host0/block/sda/size": 8}


@pytest.fixture
def plugin(rig, host):
    usb.plug(host, "1-2", 8, serial="ONE")
    rig.configure(config(DONGLES))
    return start(rig, NAME)


def cdi_nodes(host):
    return {
        f"{spec['kind']}={each['name']}": each["containerEdits"]["deviceNodes"]
        for spec in cdi_specs(host)
        for each in spec["devices"]
    }


def test_two_of_one_model_go_by_serial_and_by_port_each_with_its_own_node(rig, host):
    for port, number, serial in ("1-1", 8, "ONE"), ("1-2", 10, "TWO"), ("1-3", 11, None):
        usb.plug(host, port, number, serial=serial)
    by_serial = resource(NAME, {"usbId": DONGLE, "serial": "two"})
    rig.configure(config(by_serial, resource(OTHER, {"usbPort": "1-1"})))
    assert start(rig, NAME).health == {"1-2": True} and rig.plugin(OTHER).health == {"1-1": True}
    grant, empty = rig.plugin(OTHER).allocate(["1-1"], [])
    assert dict(grant.envs) == {"USB_RESOURCE_EXAMPLE_COM_OTHER": "1:8"} and not empty.envs
    (device,) = grant.cdi_devices
    assert cdi_nodes(host)[device.name] == [{"path": "/dev/bus/usb/001/008"}] and not grant.devices
    assert not findings(rig) and "USB ID" in rig.run("list", "--all").stdout
    assert "1-3  USB" in rig.run("list", "--all", "--tree").stdout


def test_nothing_is_offered_unless_a_usb_key_names_it(rig, host):
    usb.plug(host, "1-2", 8, serial="ONE")
    assert report(rig) == {}
    rig.configure(config(resource(NAME, {"serial": "ONE"})))
    assert report(rig) == {}


def test_a_successor_waits_for_a_force_deleted_pod_and_for_a_process(rig, host, plugin, holders):
    run_pod(rig, "old", {NAME: ["1-2"]})
    rig.kubelet.delete("old")
    admit(rig, "new", {NAME: ["1-2"]})
    assert "the USB device 1-2 belongs to pod" in refusal(plugin.pre_start, ["1-2"], 2)
    process = holders.hold(usb.node(host, 1, 8))
    host.end_pod("old")
    assert f"PID {process.pid}" in refusal(plugin.pre_start, ["1-2"], 2)
    holders.release(process)
    plugin.pre_start(["1-2"])


def test_after_a_replug_no_pod_gets_the_device_on_the_old_number(rig, host, plugin):
    (grant,) = rig.kubelet.admit("old", "old", {NAME: ["1-2"]})
    host.start_pod("old")
    plugin.pre_start(["1-2"])
    usb.unplug(host, "1-2")
    usb.plug(host, "1-2", 9, serial="ONE")
    usb.plug(host, "1-3", 8, serial="TWO")
    # The old container still has a node of that number.
    health_becomes(rig, NAME, {"1-2": True, "1-3": False})
    assert "the VM needs a restart" in refusal(plugin.pre_start, ["1-2"], 2)
    assert grant.cdi_devices[0].name not in cdi_nodes(host)
    rig.kubelet.delete("old")
    host.end_pod("old")
    health_becomes(rig, NAME, {"1-2": True, "1-3": True})
    assert set(plugin.allocate(["1-2"])[0].envs.values()) == {"1:9"}


def test_the_old_pod_is_told_of_a_replug(fleet):
    rig = fleet.node("one", 0, [DONGLES])
    usb.plug(rig.host, "1-2", 8)
    health_becomes(rig, NAME, {"1-2": True})
    run_pod(rig, "vm", {NAME: ["1-2"]})
    usb.unplug(rig.host, "1-2")
    usb.plug(rig.host, "1-2", 9)
    assert "needs a restart" in until(lambda: fleet.events().get(("name-of-vm", "DeviceFault")))
    fleet.shows("one", owned=1)
    assert fleet.kubectl("quarantine", "one", "1-2", "--reason=loose").returncode == 0
    assert [(each["usbId"], each["cause"]) for each in fleet.devices()] == [(DONGLE, "quarantined")]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"kind": 9}, "is a USB hub"),
        ({"files": DISK}, "is mounted at /mnt"),
        (
            {"files": {"1-2:1.0/hid/input/input5/capabilities/key": "7 fffffffffffffffe"}},
            "keyboard",
        ),
        ({"files": {"1-2:1.0/net/eth7/flags": "0x1003"}}, "eth7 is up"),
        ({"files": {"1-2:1.0/ttyUSB0/tty/ttyUSB0/dev": "188:0"}}, "is held by PID"),
    ],
)
def test_what_the_host_uses_is_not_offered(rig, host, holders, settings, said):
    usb.plug(host, "1-2", 8, **settings)
    for table, text in (
        ("1/mountinfo", "1 0 8:0 / /mnt rw - ext4 /dev/sda rw"),
        ("1/net/route", ""),
        ("swaps", ""),
    ):
        host.write(f"proc/{table}", text)
    host.write("dev/ttyUSB0", "")
    holders.hold(host.root / "dev/ttyUSB0")
    rig.configure(config(DONGLES))
    assert not start(rig, NAME).health.get("1-2") and said in report(rig)["1-2"]["reason"]


def test_a_disk_that_is_mounted_after_allocate_stops_the_pod_at_the_gate(rig, host, stepped):
    usb.plug(host, "1-2", 8, files=DISK)
    rig.configure(config(DONGLES))
    plugin = start(rig, NAME)
    admit(rig, "vm", {NAME: ["1-2"]})
    host.write("proc/1/mountinfo", "1 0 8:0 / /mnt rw - ext4 /dev/sda rw")
    assert "is mounted" in refusal(plugin.pre_start, ["1-2"], 2)


def test_a_controller_is_not_taken_from_under_its_devices(rig, host, stepped, plugin):
    rig.configure(config(DONGLES, resource(OTHER, {"address": CONTROLLER}, prepare=True)))
    assert "would take the USB device 1-2" in flat(rig.run("prepare").stderr)
    run_pod(rig, "vm", {NAME: ["1-2"]})
    assert "belongs to pod" in flat(rig.run("bind", "-y", "--force", CONTROLLER).stderr)
    assert host.driver(CONTROLLER) == "xhci_hcd"
    for command in "bind", "selftest":
        assert "is a USB device" in rig.run(command, "1-2").stderr


def test_a_string_that_blocks_holds_up_no_other_device_and_one_that_lies_stays_text(rig, host):
    os.mkfifo(usb.plug(host, "1-1", 7) / "serial")
    usb.plug(host, "1-2", 8, serial="a\x1b[2J\nb" + "x" * 4000)
    rig.configure(config(DONGLES))
    assert start(rig, NAME).health == {"1-2": True}
    devices = report(rig)
    assert "does not answer" in devices["1-1"]["reason"]
    assert (
        devices["1-2"]["serial"].startswith("a\\x1b[2J\\nb") and len(devices["1-2"]["serial"]) < 200
    )


def test_storage_is_retained_follows_its_serial_and_cannot_be_erased(rig, host):
    usb.plug(host, "1-2", 8, STICK, serial="S", kind=8)
    rig.configure(config(resource(NAME, {"usbId": STICK})))
    assert start(rig, NAME).health == {"1-2": False}
    rig.run("release", "1-2", "--keep-data", "-y")
    health_becomes(rig, NAME, {"1-2": True})
    Tenants(rig, NAME, "1-2").visit("team-a")
    usb.unplug(host, "1-2")
    usb.plug(host, "2-1", 3, STICK, serial="S", kind=8)
    health_becomes(rig, NAME, {"1-2": False, "2-1": True})
    assert "another namespace's data" in Tenants(rig, NAME, "2-1").is_barred("team-b")
    assert "is no NVMe drive" in flat(rig.run("release", "2-1", "--erase", "-y").stderr)
    assert "team-a/" in rig.run("history", "2-1").stdout


def test_a_quarantine_and_an_exclude_outlast_new_bus_numbers(rig, host):
    for port in 1, 2:
        usb.plug(host, f"1-{port}", port + 1)
    rig.configure(config({**DONGLES, "exclude": [{"usbPort": "1-2"}]}))
    start(rig, NAME)
    rig.run("quarantine", "1-1", "--reason=loose")
    rig.kill()
    for port in 1, 2:
        usb.unplug(host, f"1-{port}")
    (host.directory(CONTROLLER) / "usb1").rmdir()
    host.reboot()
    for port in 1, 2:
        usb.plug(host, f"3-{port}", port + 1)
    assert {i: each["cause"] for i, each in report(rig).items()} == {"3-1": "quarantined"}


def test_a_pod_of_kubevirts_own_plugin_keeps_its_device(rig, host):
    usb.plug(host, "1-2", 8)
    rig.configure(config(DONGLES))
    rig.kubelet.start()
    theirs = deviceplugin_pb2.ContainerAllocateResponse(
        devices=[{"host_path": "/dev/bus/usb/001/008"}]
    )
    rig.kubelet.record("vm", "vm", NAME, ["dongle-x7f2-0"], theirs)
    host.start_pod("vm")
    rig.serve()
    health_becomes(rig, NAME, {"1-2": False, "dongle-x7f2-0": True})


def test_a_snapshot_has_them_without_their_serials(rig, plugin):
    rig.run("snapshot", archive := f"{rig.directory}/node.tar.gz")
    (seen,) = report(rig, "list", f"--host-root={archive}").values()
    assert seen == {**report(rig)["1-2"], "serial": None}


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"api": "dra"}, "KubeVirt takes no USB device by a claim"),
        ({"cdi": False}, "cannot go with USB"),
        ({"selectors": [{"usbId": DONGLE}, {"id": "10de:2236"}]}, "mixes USB"),
        ({"selectors": [{"usbPort": "1:2"}]}, "such as 1-2.3"),
        ({"selectors": [{"address": "1-2"}]}, "goes under `usbPort`"),
    ],
)
def test_a_mistake_is_named(rig, settings, said):
    assert said in flat(rig.run("validate", typed=config({**DONGLES, **settings})).stderr)
    assert "api" not in settings or said in helm(config({**DONGLES, **settings})).stderr


@pytest.mark.parametrize(
    ("header", "place"),
    [
        ({"kind": "KubeVirt"}, "configuration permittedHostDevices usb"),
        (
            {"kind": "HyperConverged", "apiVersion": "hco.kubevirt.io/v1beta1"},
            "permittedHostDevices usbHostDevices",
        ),
        (
            {"kind": "HyperConverged", "apiVersion": "hco.kubevirt.io/v1"},
            "virtualization permittedHostDevices usbHostDevices",
        ),
    ],
)
def test_kubevirts_entries_are_written_imported_and_checked(rig, host, tmp_path, header, place):
    one, two = {"vendor": "529", "product": "0001"}, {"vendor": "0781", "product": "5567"}
    spec = [
        {"resourceName": NAME, "selectors": [one]},
        {"resourceName": OTHER, "selectors": [one, two]},
    ]
    for key in reversed(place.split()):
        spec = {key: spec}
    (file := tmp_path / "now.json").write_text(json.dumps({**header, "spec": spec}))
    usb.plug(host, "1-2", 8)
    imported = rig.run("init", f"--from-kubevirt={file}")
    assert yaml.safe_load(imported.stdout)["resources"] == [DONGLES]
    assert f"not carried over: {OTHER}: to KubeVirt it is {DONGLE} and {STICK} together" in flat(
        imported.stderr
    )
    rig.configure(imported.stdout)
    found = " ".join(findings(rig, None, f"--kubevirt={file}"))
    assert (
        f"{NAME} lacks `externalResourceProvider" in found
        and f"serves {DONGLE} as {OTHER}" in found
    )
    patched = yaml.safe_load(rig.run("kubevirt", file).stdout)["spec"]
    for key in place.split():
        patched = patched[key]
    assert patched[1:] == [{"resourceName": NAME, "externalResourceProvider": True}]
