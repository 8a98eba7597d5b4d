"""USB devices that can type, that are blocked, or that leave the bus and return."""

import json
import signal

import pytest

from deviceplugin.sim.rig import until
from tests import usb
from tests.support import (
    admit,
    cdi_specs,
    config,
    findings,
    flat,
    health_becomes,
    refusal,
    report,
    resource,
    run_pod,
    start,
)
from tests.usb import CONTROLLER, CORAL, CORAL_BEFORE_FIRMWARE, DONGLE, SECURITY_KEY

NAME = "example.com/dongle"
DONGLES = resource(NAME, {"usbId": DONGLE})
CONTROLLERS = resource("example.com/controller", {"id": "8086:a36d"}, prepare=True)
PATH = "pci0000:00/14.0/usb0-2"


def plug_keyboard(host, port, number, serial=None, more_files=()):
    files = usb.keyboard_files(port) | dict(more_files)
    usb.plug(host, port, number, SECURITY_KEY, serial=serial, files=files)


@pytest.mark.parametrize(
    "selector",
    [
        {"usbPort": "1-2"},
        {"usbId": SECURITY_KEY, "path": PATH},
        {"usbId": SECURITY_KEY, "serial": "K1"},
    ],
    ids=["port", "path", "serial"],
)
def test_a_keyboard_that_is_named_singly_is_offered(rig, host, holders, selector):
    plug_keyboard(host, "1-2", 8, "K1")
    host.write("dev/event5", "")
    holders.hold(host.root / "dev/event5")  # as systemd-logind does, for the power key
    rig.configure(config(resource(NAME, selector)))
    assert start(rig, NAME).health == {"1-2": True}
    run_pod(rig, "vm", {NAME: ["1-2"]})


def test_a_serial_that_two_keyboards_show_names_neither(rig, host):
    plug_keyboard(host, "1-2", 8, "0001")
    plug_keyboard(host, "1-3", 9, "0001")
    rig.configure(config(resource(NAME, {"usbId": SECURITY_KEY, "serial": "0001"})))
    devices = report(rig)
    assert [device["healthy"] for device in devices.values()] == [False, False]
    assert f'path: "{PATH}"' in devices["1-2"]["reason"]


def test_naming_a_keyboard_lifts_no_other_use(rig, host, stepped):
    plug_keyboard(host, "1-2", 8, more_files=usb.disk_files("1-2"))
    host.write("proc/1/mountinfo", "1 0 8:0 / /mnt rw - ext4 /dev/sda rw")
    rig.configure(config(resource(NAME, {"usbPort": "1-2"})))
    assert "is mounted at /mnt" in report(rig)["1-2"]["reason"]


def test_an_owner_restarts_with_a_keyboard_that_is_no_longer_named(rig, host):
    plug_keyboard(host, "1-2", 8)
    rig.configure(config(resource(NAME, {"usbPort": "1-2"})))
    plugin = start(rig, NAME)
    run_pod(rig, "vm", {NAME: ["1-2"]})
    rig.configure(config(resource(NAME, {"usbId": SECURITY_KEY})))
    health_becomes(rig, NAME, {"1-2": False})
    plugin.pre_start(["1-2"])
    (spec,) = cdi_specs(host)
    assert len(spec["devices"]) == 1


@pytest.mark.parametrize(
    ("returns_as", "said"),
    [
        (("1-2", CORAL_BEFORE_FIRMWARE), f"is back ({CORAL_BEFORE_FIRMWARE}); the VM needs a"),
        (("1-2", CORAL), f"is now a {CORAL}, which {NAME} does not select"),
        (("1-3", CORAL_BEFORE_FIRMWARE), f"is gone from its port, and {NAME} now offers 1-3"),
        (None, "is gone from its port; plug it in again"),
    ],
    ids=["as it was", "with another ID", "in another port", "never"],
)
def test_status_and_doctor_say_what_a_lost_device_has_become(rig, host, returns_as, said):
    usb.plug(host, "1-2", 8, CORAL_BEFORE_FIRMWARE)
    rig.configure(config(resource(NAME, {"usbId": CORAL_BEFORE_FIRMWARE})))
    start(rig, NAME)
    run_pod(rig, "vm", {NAME: ["1-2"]})
    assert report(rig, "status")["1-2"]["lost"] is None
    usb.unplug(host, "1-2")
    if returns_as:
        port, model = returns_as
        usb.plug(host, port, 9, model)

    (finding,) = findings(rig, "lost")
    assert finding.startswith("fault: pod default/name-of-vm: the VM has lost 1-2")
    assert said in finding and said in flat(rig.run("status").stdout)
    (lost,) = json.loads(rig.run("status", "-o", "json").stdout)["lost"]
    assert lost["device"] == "1-2"
    if returns_as and port == "1-2":
        assert said in report(rig, "status")["1-2"]["lost"]


def test_a_snapshot_shows_a_loss_on_another_machine_too(rig, host):
    host.reboot()  # so that its boot ID is not that of the machine that reads the snapshot
    usb.plug(host, "1-2", 8)
    rig.configure(config(DONGLES))
    start(rig, NAME)
    run_pod(rig, "vm", {NAME: ["1-2"]})
    usb.unplug(host, "1-2")
    usb.plug(host, "1-2", 9)
    rig.run("snapshot", archive := f"{rig.directory}/node.tar.gz")
    assert "was replugged" in report(rig, "status", f"--host-root={archive}")["1-2"]["lost"]


def test_a_pci_device_that_was_swapped_under_its_pod_is_lost_too(rig, host):
    card = host.add("01:00.0", group=1)
    rig.configure(config(resource(NAME, {"id": "10de:2236"})))
    start(rig, NAME)
    run_pod(rig, "vm", {NAME: [card]})
    host.remove(card)
    host.add(card, group=1)
    assert "its pod has lost it" in report(rig, "status")[card]["lost"]
    assert "needs a restart" in findings(rig, "lost")[0]


def test_a_device_that_shows_its_serial_in_another_port_is_not_missed(rig, host):
    usb.plug(host, "1-2", 8, serial="ONE")
    rig.configure(config(DONGLES))
    start(rig, NAME)
    usb.unplug(host, "1-2")
    usb.plug(host, "1-3", 9, serial="ONE")
    health_becomes(rig, NAME, {"1-2": False, "1-3": True})
    assert not findings(rig, "gone")


@pytest.mark.parametrize("arrive", [run_pod, admit], ids=["running", "granted"])
def test_a_controller_stays_while_a_pods_device_is_off_the_bus(rig, host, stepped, arrive):
    usb.plug(host, "1-2", 8)
    rig.configure(config(DONGLES, CONTROLLERS))
    start(rig, NAME)
    arrive(rig, "vm", {NAME: ["1-2"]})
    until(lambda: report(rig, "status")["1-2"]["state"] == "owned")
    rig.kill()  # so that only the pod is left to speak for the device
    usb.unplug(host, "1-2")
    for command in ["prepare"], ["bind", "--yes", "--force", CONTROLLER]:
        assert "pod default/name-of-vm" in flat(rig.run(*command).stderr)
    assert host.driver(CONTROLLER) == "xhci_hcd"


def test_a_controller_stays_for_an_advertised_device_before_serve_has_noticed(rig, host, stepped):
    usb.plug(host, "1-2", 8)
    other = host.add("05:00.0", "8086:a36d", group=5, driver="xhci_hcd", pci_class="0c0330")
    (host.directory(other) / "usb2").mkdir()
    rig.configure(config(DONGLES, CONTROLLERS))
    start(rig, NAME)
    until(lambda: "1-2" in (rig.state_dir / "served.json").read_text())
    rig.process.send_signal(signal.SIGSTOP)
    usb.unplug(host, "1-2")
    plan = rig.run("prepare", "--dry-run")  # a stopped `serve` would confirm no change
    assert "once that is back on the bus" in flat(plan.stderr)
    assert other in plan.stdout and CONTROLLER not in plan.stdout


@pytest.mark.parametrize("selector", [{"serial": "ONE"}, {"path": PATH}], ids=["serial", "path"])
def test_a_selector_without_a_usb_key_is_named_as_the_cause(rig, host, selector):
    usb.plug(host, "1-2", 8, serial="ONE")
    rig.configure(config(resource(NAME, selector)))
    cause = "has neither `usbId` nor `usbPort`"
    (finding,) = (each for each in findings(rig) if NAME in each)
    assert cause in finding and cause in report(rig, "list", "--all")["1-2"]["reason"]
    assert cause in flat(rig.run("list").stdout)


@pytest.mark.parametrize(
    ("file", "blocked"), [("authorized", "1-2"), ("1-2:1.0/authorized", "1-2:1.0")]
)
def test_a_device_that_the_kernel_blocks_is_unhealthy(rig, host, file, blocked):
    directory = usb.plug(host, "1-2", 8, files={file: 1})
    rig.configure(config(DONGLES))
    plugin = start(rig, NAME)
    admit(rig, "vm", {NAME: ["1-2"]})
    host.write(directory / file, 0)
    assert f"has not authorized {blocked}," in refusal(plugin.pre_start, ["1-2"], 2)
    health_becomes(rig, NAME, {"1-2": False})
    assert f"/sys/bus/usb/devices/{blocked}/authorized" in report(rig)["1-2"]["reason"]
