"""Tells without any right that a device is open, though not by whom."""

from collections.abc import Iterable

from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.pods.processes import UNSEEN, Processes
from deviceplugin.host.io import deadlines
from deviceplugin.host.io.files import attribute, entries, integer, link_name
from deviceplugin.host.io.paths import PCI_DEVICES, USB_DEVICES, Paths

_NEVER_SLEEPS = "/sys/module/vfio_pci/parameters/disable_idle_d3"


def scan(paths: Paths, host: Inventory, device_ids: Iterable[str]) -> Processes:
    """The units of these devices that are open. One that cannot be read counts as open."""

    def is_open(device_id: str) -> bool:
        return (_is_claimed if host.devices[device_id].usb else _is_open)(paths, device_id)

    members = filter(
        None, map(host.devices.get, {m for i in device_ids for m in host.member_ids(i)})
    )
    # The vendor's driver keeps a vGPU's VF enabled, in use or not.
    telling = {d.id: host.card_of(d.id) for d in members if d.usb or (d.vfio and not d.vgpu_type)}
    answers = deadlines.KERNEL.each(is_open, telling)
    opened = (i for i in telling if answers.get(i, True))
    return {member: (UNSEEN,) for i in opened for member in host.member_ids(i)}


def _is_claimed(paths: Paths, port: str) -> bool:
    directory = paths.host(f"{USB_DEVICES}/{port}")
    interfaces = (name for name in entries(directory) if name.startswith(f"{port}:"))
    return any(link_name(f"{directory}/{name}/driver") == "usbfs" for name in interfaces)


def _is_open(paths: Paths, address: str) -> bool:
    """`enable` is a count, in which a 1 can be left from before the bind. A free device sleeps."""
    directory = paths.host(f"{PCI_DEVICES}/{address}")
    if (count := integer(attribute(f"{directory}/enable")) or 0) != 1:
        return count > 1
    return (
        attribute(f"{directory}/power/runtime_status") == "active"
        and attribute(f"{directory}/power/control") == "auto"
        and attribute(paths.host(_NEVER_SLEEPS)) != "Y"
    )
