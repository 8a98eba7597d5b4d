"""Steps for the devices whose serial shows only to whoever opens them."""

from collections.abc import Iterator

from deviceplugin.core.devices.device import Device
from deviceplugin.core.offers import vfio
from deviceplugin.core.retention.records import DataState
from deviceplugin.core.selection.resources import Policy
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.plans.steps import Identification, Step


def identifications(now: HostFacts, restore: bool) -> Iterator[Step]:
    """The phase that reads the serials of devices on VFIO.

    Opening a device resets it. So a device is opened only if its serial is needed, or if we have
    yet to learn whether it can be erased as its policy says.
    """
    inventory = now.state.inventory
    for device in inventory.devices.values():
        if not device.vfio or device.parent:
            continue
        if not (_is_serial_needed(device, now) or _needs_inspection(device, now)):
            continue
        if any(map(vfio.blocks_group, inventory.members(device))):
            continue  # it cannot be opened
        obstacles = tuple(now.why_held_past_gate(device))
        # A drive that is in use is worth a report only while its selection is in doubt.
        if not obstacles or now.state.config.doubt_about(device):
            yield Step(device.id, Identification(device), obstacles)


def _needs_inspection(device: Device, now: HostFacts) -> bool:
    """Whether a drive under `erase` has not been open, since the host's driver gave its serial."""
    rule = now.state.rules.get(device.id)
    if not (rule and rule.policy is Policy.ERASE and device.is_nvme and device.serial):
        return False
    notes = now.notes(device.id)
    is_with_eraser = notes.standing and notes.standing.retention.state is DataState.ERASING
    return not (notes.traits or is_with_eraser)


def _is_serial_needed(device: Device, now: HostFacts) -> bool:
    """Whether a selector asks for the device's serial, or it is an NVMe drive that is offered."""
    if device.serial is not None:
        return False
    if doubt := now.state.config.doubt_about(device):
        _, unknown_key = doubt
        if unknown_key == "serial":
            return True
    is_offered = any(map(now.state.pool_of, now.state.inventory.member_ids(device.id)))
    return device.is_nvme and is_offered
