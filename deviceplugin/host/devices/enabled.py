"""Tells from sysfs that a device is open, though not by whom. That takes no privilege.

`handoffGuard: pods` goes by this, since it does without the right to read processes' open files.
"""

from collections.abc import Iterable

from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.pods.processes import UNSEEN, Processes
from deviceplugin.host.io import deadlines
from deviceplugin.host.io.files import attribute, entries, integer, link_name
from deviceplugin.host.io.paths import PCI_DEVICES, USB_DEVICES, Paths

_DISABLE_IDLE_D3 = "/sys/module/vfio_pci/parameters/disable_idle_d3"


def scan(paths: Paths, host: Inventory, device_ids: Iterable[str]) -> Processes:
    """The members of these devices' units that are open, each with `UNSEEN` for its holder.

    A unit is open if any member is. A member that cannot be read counts as open. A vGPU's VF
    or a mediated device shows no sign of being open, and so counts as free.
    """

    def is_open(device_id: str) -> bool:
        if host.devices[device_id].usb:
            return _is_usb_claimed(paths, device_id)
        return _is_function_open(paths, device_id)

    member_ids = {member for device_id in device_ids for member in host.member_ids(device_id)}
    cards = {
        member.id: host.card_of(member.id)
        for member in host.present(member_ids)
        # The vendor's driver keeps a vGPU's VF enabled, in use or not.
        if member.usb or (member.vfio and not member.vgpu_type)
    }
    answers = deadlines.KERNEL.each(is_open, cards)
    opened = (device_id for device_id in cards if answers.get(device_id, True))
    return {member: (UNSEEN,) for device_id in opened for member in host.member_ids(device_id)}


def _is_usb_claimed(paths: Paths, port: str) -> bool:
    """Whether a program has claimed an interface of the device, which puts it on `usbfs`."""
    directory = paths.host(f"{USB_DEVICES}/{port}")
    interfaces = (name for name in entries(directory) if name.startswith(f"{port}:"))
    return any(link_name(f"{directory}/{name}/driver") == "usbfs" for name in interfaces)


def _is_function_open(paths: Paths, address: str) -> bool:
    """Whether a PCI function on VFIO is open, going by its `enable` count and its power state."""
    directory = paths.host(f"{PCI_DEVICES}/{address}")
    count = integer(attribute(f"{directory}/enable")) or 0
    if count != 1:
        return count > 1
    # A count of 1 can be left from before the bind. But a free device sleeps if it may, so one that
    # may sleep and is awake is open. One that may not sleep counts as free, though it may be open.
    return (
        attribute(f"{directory}/power/runtime_status") == "active"
        and attribute(f"{directory}/power/control") == "auto"
        and attribute(paths.host(_DISABLE_IDLE_D3)) != "Y"
    )
