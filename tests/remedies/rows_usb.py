"""The remedies for a USB device that is not offered or is lost, and for its controller."""

import re
import subprocess

from deviceplugin.sim.rig import until
from tests import usb
from tests.remedies import pci, pods
from tests.remedies.pci import declare, mended_by, refusal_of_prepare
from tests.remedies.table import Trouble, commands_in_remedy, doctor, output_of, row
from tests.support import health_becomes, resource, run_pod, start
from tests.usb import CONTROLLER, CORAL, CORAL_BEFORE_FIRMWARE, DONGLE, SECURITY_KEY

REASONS = "core.devices.usbreasons"
NAME, PORT = "a.io/usb", "1-2"
OFTEN = "--rescan-interval=0.2"
DONGLES = resource(NAME, {"usbId": DONGLE})
CONTROLLERS = resource("a.io/controller", {"address": CONTROLLER}, prepare=True)
NIC_FLAGS = f"{PORT}:1.0/net/eth7/flags"
IS_UP, IS_DOWN = "0x1003", "0x1002"
MOUNTED = "1 0 8:0 / /mnt rw - ext4 /dev/sda rw"


def _withheld_until(rig, step):
    """A running `serve` withholds the device, and has to offer it after `step`, with no restart."""
    assert not start(rig, NAME, OFTEN).health.get(PORT)

    def follow(remedy):
        step(remedy)
        until(lambda: (rig.kubelet.health(NAME) or {}).get(PORT))
        run_pod(rig, "vm", {NAME: [PORT]})

    return Trouble(doctor(rig), follow)


@row(
    f"{REASONS}.hub",
    problem="1-1 is a USB hub",
    remedy="select the devices that are plugged into it instead: "
    "run `vfio-device-plugin list --all`",
)
def selected_hub(rig):
    usb.plug(rig.host, "1-1", 6, "05e3:0610", kind=9)
    usb.plug(rig.host, "1-1.4", 7)
    declare(rig, resource(NAME, {"usbPort": "1-1"}))

    def select_its_devices(_):
        behind_it = [port for port in pci.listed(rig) if port.startswith("1-1.")]
        declare(rig, resource(NAME, {"usbPort": behind_it}))

    return mended_by(rig, doctor(rig), select_its_devices, offers=1)


@row(
    f"{REASONS}.keyboard",
    problem="it is a keyboard, and a.io/usb does not name it singly",
    remedy="if the host can do without it, add the selector `...` there",
)
def security_key_that_can_type(rig):
    usb.plug(rig.host, PORT, 8, SECURITY_KEY, files=usb.keyboard_files(PORT))
    by_model = {"usbId": SECURITY_KEY}
    declare(rig, resource(NAME, by_model))
    return _withheld_until(
        rig, lambda remedy: declare(rig, resource(NAME, by_model, pci.pasted(remedy, "usbId")))
    )


@row(
    f"{REASONS}.lacks_usb_key",
    problem="it has neither `usbId` nor `usbPort`",
    remedy="write `...` in its place, in a resource that is only for USB devices",
)
def usb_serial_alone(rig):
    serial = 'No. "1": #7'  # a device may choose one that means something in YAML
    usb.plug(rig.host, PORT, 8, serial=serial)
    declare(rig, resource(NAME, {"serial": serial}))
    return _withheld_until(
        rig, lambda remedy: declare(rig, resource(NAME, pci.pasted(remedy, "usbId")))
    )


@row(
    f"{REASONS}.unauthorized",
    problem="the kernel has not authorized 1-2,",
    remedy="allow it in USBGuard if the host runs that, or else run "
    "`echo 1 > /sys/bus/usb/devices/1-2/authorized` on the node, or in our pod's container "
    "`prepare`, which `prepare.watch: true` in the chart adds",
)
def unauthorized_usb_device(rig):
    usb.plug(rig.host, PORT, 8, files={"authorized": 0})
    declare(rig, DONGLES)

    def authorize(remedy):
        before, path = re.search(r"`(echo 1 > )/(\S+)`", remedy).groups()
        subprocess.run(["sh", "-c", before + path], cwd=rig.host.root, check=True)

    return _withheld_until(rig, authorize)


@row(
    f"{REASONS}.used_by_host",
    problem="the host uses 1-2: the interface eth7 is up",
    remedy="end that on the host; the plugin notices by itself",
)
def usb_nic_that_is_up(rig, stepped):
    directory = usb.plug(rig.host, PORT, 8, files={NIC_FLAGS: IS_UP})
    declare(rig, DONGLES)
    return _withheld_until(rig, lambda _: rig.host.write(directory / NIC_FLAGS, IS_DOWN))


@row(
    f"{REASONS}.used_by_host",
    problem="its mounts and routes cannot be checked",
    remedy="let the plugin read the node's /proc/1, as the chart's `handoffGuard: true` does",
)
def usb_nic_whose_routes_are_hidden(rig):
    usb.plug(rig.host, PORT, 8, files={NIC_FLAGS: IS_DOWN})
    (rig.host.root / "proc/1").mkdir(parents=True)
    declare(rig, DONGLES)
    return _withheld_until(rig, lambda _: rig.host.write("proc/1/net/route", ""))


# A VM has lost its device.

RESTART = (
    "the VM needs a restart, which gives it a new pod; if the host can spare the whole controller "
    "0000:00:14.0, passing that instead avoids such losses"
)
CORAL_IN_ITS_PORT = {"usbId": CORAL_BEFORE_FIRMWARE, "usbPort": PORT}


def _vm_loses_its_device(rig, model, *resources):
    usb.plug(rig.host, PORT, 8, model)
    declare(rig, *resources)
    start(rig, NAME)
    run_pod(rig, "vm", {NAME: [PORT]})
    usb.unplug(rig.host, PORT)
    health_becomes(rig, NAME, {PORT: False})


def _restart_vm(rig, port=PORT):
    until(lambda: (rig.kubelet.health(NAME) or {}).get(port))
    pods.recreate(rig, "vm", port, NAME)


@row(
    f"{REASONS}.lost_and_gone",
    problem="the VM has lost 1-2",
    remedy="plug it in again; the VM then needs a restart",
)
def usb_device_unplugged_under_a_vm(rig):
    _vm_loses_its_device(rig, DONGLE, DONGLES)

    def plug_and_restart(_):
        usb.plug(rig.host, PORT, 9)
        _restart_vm(rig)

    return Trouble(doctor(rig), plug_and_restart)


@row(
    f"{REASONS}.lost_and_gone",
    problem="is gone from its port, and a.io/usb now offers 1-3",
    remedy="the VM needs a restart to get one of those",
)
def usb_device_moved_under_a_vm(rig):
    _vm_loses_its_device(rig, DONGLE, DONGLES)
    usb.plug(rig.host, "1-3", 9)
    return Trouble(doctor(rig), lambda _: _restart_vm(rig, "1-3"))


@row(f"{REASONS}.lost_and_back", problem="the VM has lost 1-2", remedy=RESTART)
def usb_device_replugged_under_a_vm(rig):
    _vm_loses_its_device(rig, DONGLE, DONGLES)
    usb.plug(rig.host, PORT, 9)
    return Trouble(output_of(rig, "status"), lambda _: _restart_vm(rig))


@row(f"{REASONS}.lost_and_back", problem="the VM has lost 1-2", remedy=RESTART)
def controller_passed_after_a_replug(rig, stepped):
    _vm_loses_its_device(rig, DONGLE, DONGLES)
    usb.plug(rig.host, PORT, 9)

    def pass_the_controller(_):
        pods.delete(rig, "vm")
        declare(rig, CONTROLLERS)
        pci.succeed(rig, "prepare")
        health_becomes(rig, CONTROLLERS["name"], {CONTROLLER: True})

    return Trouble(doctor(rig), pass_the_controller)


@row(
    f"{REASONS}.lost_and_back",
    problem=f"is now a {CORAL}, which a.io/usb does not select",
    remedy="if that is the same device, add the selector `...` to a.io/usb; then " + RESTART,
)
def coral_with_its_firmware(rig):
    _vm_loses_its_device(rig, CORAL_BEFORE_FIRMWARE, resource(NAME, CORAL_IN_ITS_PORT))
    usb.plug(rig.host, PORT, 9, CORAL)
    usb.plug(rig.host, "1-3", 10, CORAL)

    def select_and_restart(remedy):
        declare(rig, resource(NAME, CORAL_IN_ITS_PORT, pci.pasted(remedy, "usbId")))
        _restart_vm(rig)
        assert pci.offered(rig) == [PORT]  # and not the other Coral, which nobody has chosen
        assert doctor(rig)() == ""  # though one of the two selectors never matches

    return Trouble(doctor(rig), select_and_restart)


@row(
    f"{REASONS}.lost_and_back",
    problem=f"is now a {CORAL}, which goes to a.io/first",
    remedy="if that is the same device, add the selector `...` to a.io/usb, "
    "and to the `exclude` of a.io/first; then " + RESTART,
)
def coral_that_another_resource_takes(rig):
    first = resource("a.io/first", {"usbId": CORAL})
    _vm_loses_its_device(rig, CORAL_BEFORE_FIRMWARE, first, resource(NAME, CORAL_IN_ITS_PORT))
    usb.plug(rig.host, PORT, 9, CORAL)

    def move_and_restart(remedy):
        selector = pci.pasted(remedy, "usbId")
        declare(rig, first | {"exclude": [selector]}, resource(NAME, CORAL_IN_ITS_PORT, selector))
        _restart_vm(rig)

    return Trouble(doctor(rig), move_and_restart)


# A controller stays on the host's driver.

ONE_OR_FORCE = (
    "select only one of the two; or if that device has left for good, "
    "run `vfio-device-plugin bind --force 0000:00:14.0`"
)
MOVE_OR_FORCE = (
    "stop using that device, and then move it to a port of another controller if the host needs "
    "it; to take it from the host as it is, run `vfio-device-plugin bind --force 0000:00:14.0`"
)


@row(
    f"{REASONS}.selected_behind",
    problem="would take the USB device 1-2 from a.io/usb",
    remedy="select only one of the two",
)
def controller_and_its_device_selected(rig, stepped):
    usb.plug(rig.host, PORT, 8)
    declare(rig, DONGLES, CONTROLLERS)
    return refusal_of_prepare(rig, lambda _: declare(rig, CONTROLLERS), offers=1)


def _advertised_device_leaves(rig):
    usb.plug(rig.host, PORT, 8)
    declare(rig, DONGLES, CONTROLLERS)
    start(rig, NAME)
    usb.unplug(rig.host, PORT)
    health_becomes(rig, NAME, {PORT: False})


@row(f"{REASONS}.expected_behind", problem="once that is back on the bus", remedy=ONE_OR_FORCE)
def controller_of_a_device_that_is_away(rig, stepped):
    _advertised_device_leaves(rig)

    def select_only_the_controller(_):
        declare(rig, resource(NAME, {"usbId": CORAL}), CONTROLLERS)  # the resource itself stays
        until(lambda: "Refused" not in output_of(rig, "prepare", "--dry-run")(), pause=0.1)

    return refusal_of_prepare(rig, select_only_the_controller, offers=1)


@row(f"{REASONS}.expected_behind", problem="once that is back on the bus", remedy=ONE_OR_FORCE)
def controller_of_a_device_that_has_left(rig, stepped):
    _advertised_device_leaves(rig)
    return refusal_of_prepare(rig, commands_in_remedy(rig), offers=1)


def _keyboard_on_the_controller(rig):
    usb.plug(rig.host, PORT, 8, files=usb.keyboard_files(PORT))
    declare(rig, CONTROLLERS)


@row(f"{REASONS}.used_behind", problem="it is a keyboard", remedy=MOVE_OR_FORCE)
def controller_of_the_hosts_keyboard(rig, stepped):
    _keyboard_on_the_controller(rig)
    return refusal_of_prepare(rig, lambda _: usb.unplug(rig.host, PORT), offers=1)


@row(f"{REASONS}.used_behind", problem="it is a keyboard", remedy=MOVE_OR_FORCE)
def controller_taken_with_its_keyboard(rig, stepped):
    _keyboard_on_the_controller(rig)
    return refusal_of_prepare(rig, commands_in_remedy(rig), offers=1)


@row(
    f"{REASONS}.used_behind",
    problem="behind 0000:00:14.0: /dev/sda is mounted at /mnt",
    remedy=MOVE_OR_FORCE,
)
def controller_of_a_mounted_stick(rig, stepped):
    usb.plug(rig.host, PORT, 8, usb.STICK, files=usb.disk_files(PORT))
    rig.host.write("proc/1/mountinfo", MOUNTED)
    declare(rig, CONTROLLERS)
    return refusal_of_prepare(rig, lambda _: rig.host.write("proc/1/mountinfo", ""), offers=1)
