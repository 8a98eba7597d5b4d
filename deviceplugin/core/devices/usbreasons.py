"""Each "no" that is about a USB device, or about the controller that it is plugged into."""

import json
from collections.abc import Mapping, Sequence

from deviceplugin.core.devices import volumereasons
from deviceplugin.core.devices.device import Device
from deviceplugin.core.reasons import Cause, Reason, run

KEYBOARD = "it is a keyboard"
"""The host's use of a keyboard, worded like `Usb.host_use`."""


def hub(device: Device) -> Reason:
    problem = f"{device.id} is a USB hub"
    remedy = f"select the devices that are plugged into it instead: {run('list --all')}"
    return Reason(Cause.UNSUPPORTED, problem, remedy)


def used_by_host(device: Device) -> Reason:
    """The host uses the device's disk or network interface, or we cannot tell that it does not."""
    assert device.usb
    if device.usb.is_use_in_doubt:
        # Not a resource's own `handoffGuard`, which gives the pod no rights.
        remedy = "let the plugin read the node's /proc/1, as the chart's `handoffGuard: true` does"
    elif device.usb.volumes:
        deactivate = volumereasons.remedy_for_volumes(device.usb.volumes)
        remedy = f"{deactivate}; {volumereasons.remedy_against_volumes(device)}"
    else:
        remedy = "end that on the host; the plugin notices by itself"
    return Reason(Cause.IN_USE, f"the host uses {device.id}: {device.usb.host_use}", remedy)


def keyboard(device: Device, resource: str, selector: Mapping[str, str]) -> Reason:
    """The resource selects a keyboard only by its model. `selector` would name it singly."""
    problem = f"the host uses {device.id}: {KEYBOARD}, and {resource} does not name it singly"
    remedy = f"if the host can do without it, add the selector `{_as_yaml(selector)}` there"
    return Reason(Cause.IN_USE, problem, remedy)


def unauthorized(device: Device, name: str) -> Reason:
    """The kernel blocks `name`, which is the device or one of its interfaces."""
    return Reason(
        Cause.IN_USE,  # the host keeps it; BLOCKED is for IOMMU groups, which a `bind` mends
        f"the kernel has not authorized {name}, so no VM could use {device.id}",
        "allow it in USBGuard if the host runs that, or else run "
        f"`echo 1 > /sys/bus/usb/devices/{name}/authorized` on the node, or in our pod's "
        "container `prepare`, which `prepare.watch: true` in the chart adds",
    )


def lacks_usb_key(device: Device, resource: str, selector: Mapping[str, str]) -> Reason:
    """A selector fits the device, but is not one for USB. `selector` would select it."""
    return Reason(
        Cause.NOT_SELECTED,
        f"a selector of {resource} fits the USB device {device.id}, but does not select it, "
        "since it has neither `usbId` nor `usbPort`",
        f"write `{_as_yaml(selector)}` in its place, in a resource that is only for USB devices",
    )


def _as_yaml(selector: Mapping[str, str]) -> str:
    """A selector that can be pasted. Each value is quoted, since a device chooses its serial."""
    return "{" + ", ".join(f"{key}: {json.dumps(value)}" for key, value in selector.items()) + "}"


# What a pod has lost. QEMU never looks for a device again, so each remedy needs a new pod.


def lost_and_gone(device_id: str, resource: str, free: Sequence[str]) -> Reason:
    """The port is empty. The device may have returned as one of the resource's `free` ones."""
    problem = f"the VM has lost {device_id}, which is gone from its port"
    if not free:
        return Reason(Cause.GONE, problem, "plug it in again; the VM then needs a restart")
    problem += f", and {resource} now offers {', '.join(free)}"
    return Reason(Cause.GONE, problem, "the VM needs a restart to get one of those")


def lost_and_back(
    now: Device, resource: str, selected_by: str | None, selector: Mapping[str, str]
) -> Reason:
    """The port has a device again, which is `selected_by` the pod's resource, another, or none.

    Some devices return with another USB ID once the guest has loaded their firmware. `selector`
    would select the device as it is now.
    """
    assert now.usb
    problem = f"the VM has lost {now.id}, which was replugged and "
    remedy = "the VM needs a restart, which gives it a new pod"
    if selected_by == resource:
        problem += f"is back ({now.usb.model})"
    else:
        problem += f"is now a {now.usb.model}"
        edit = f"add the selector `{_as_yaml(selector)}` to {resource}"
        if selected_by:
            problem += f", which goes to {selected_by}"
            edit += f", and to the `exclude` of {selected_by}"
        else:
            problem += f", which {resource} does not select"
        remedy = f"if that is the same device, {edit}; then {remedy}"
    if controller := now.usb.controller:
        remedy += (
            f"; if the host can spare the whole controller {controller}, "
            "passing that instead avoids such losses"
        )
    return Reason(Cause.GONE, problem, remedy)


# Why a controller stays on the host's driver.


def selected_behind(controller: Device, device_id: str, resource: str) -> Reason:
    problem = f"{controller.id} would take the USB device {device_id} from {resource}"
    return Reason(Cause.IN_USE, problem, "select only one of the two")


def expected_behind(controller: Device, device_id: str, resource: str) -> Reason:
    """A device that the resource advertises is off the bus, perhaps only for a moment."""
    return Reason(
        Cause.IN_USE,
        f"{controller.id} would take the USB device {device_id} from {resource}, "
        "once that is back on the bus",
        "select only one of the two; or if that device has left for good, "
        + run(f"bind --force {controller.id}"),
    )


def used_behind(controller: Device, device_id: str, use: str) -> Reason:
    problem = f"the host uses {device_id}, behind {controller.id}: {use}"
    # The use has to end before the move: to unplug a disk that is mounted would lose data.
    remedy = (
        "stop using that device, and then move it to a port of another controller if the host "
        f"needs it; to take it from the host as it is, {run(f'bind --force {controller.id}')}"
    )
    return Reason(Cause.IN_USE, problem, remedy)
