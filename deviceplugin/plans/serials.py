"""Steps for the devices whose serial shows only to whoever opens them."""

from collections.abc import Iterator

from deviceplugin.core.offers import vfio
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.plans.steps import Identification, Step


def identifications(now: HostFacts, restore: bool) -> Iterator[Step]:
    """Opening a device resets it, so a card is opened only where a selector hangs on its serial."""
    inventory, config = now.state.inventory, now.state.config
    for device in inventory.devices.values():
        if not device.vfio or device.serial is not None or device.parent:
            continue
        doubt = config.doubt_about(device)
        is_offered = any(map(now.state.pool_of, inventory.member_ids(device.id)))
        if not ((doubt and doubt[1] == "serial") or (device.is_nvme and is_offered)):
            continue
        if any(map(vfio.blocks_group, inventory.members(device))):
            continue
        if not (held := tuple(now.why_in_use(device))) or doubt:
            yield Step(device.id, Identification(device), held)
