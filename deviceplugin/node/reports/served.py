"""Writes the `Served` document, which tells the commands what only `serve` knows.

It is also how `serve` confirms a command's change: see `provision/change.py`.
"""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping

from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.host.io.threads import in_thread
from deviceplugin.look.settings import Settings
from deviceplugin.store.documents import Served
from deviceplugin.tasks import Latest

_KUBELET_FIRST_SECONDS = 0.02
"""The thread that writes the file would otherwise compete with the message to kubelet."""


async def keep(
    settings: Settings, states: Latest[NodeState], just_granted: Callable[[], Collection[str]]
) -> None:
    """Follows the node's states for ever."""
    store = settings.store
    served = await in_thread(store.load_or_empty, Served)
    check_due = 0.0
    while True:
        # Both in one step of the event loop, so that no Allocate falls between them.
        state, granted = states.value, just_granted()
        last, served = served, _served(state, granted, served.vgpu_names)
        # Now and then the file is checked anyway, since it may have been lost or left unwritten.
        if served != last or served.confirmed or time.monotonic() >= check_due:
            await in_thread(store.save_if_changed, served)
            check_due = time.monotonic() + settings.rescan_interval
        await states.replaced(state, within=check_due - time.monotonic())
        await asyncio.sleep(_KUBELET_FIRST_SECONDS)


def _served(state: NodeState, just_granted: Collection[str], names: Mapping[int, str]) -> Served:
    """The file's content. It keeps earlier `names` of vGPU profiles, which a full card hides."""
    devices, usage = state.inventory.devices.values(), state.usage
    learnt = {d.vgpu_type: d.vgpu_name for d in devices if d.vgpu_type and d.vgpu_name}
    return Served(
        vanished=state.vanished(),
        waits=tuple(wait for wait in usage.waits if wait.refused),
        vgpu_names={**names, **learnt},
        not_extended=usage.not_extended,
        without_class=usage.without_class,
        confirmed=usage.changes,
        just_granted=tuple(just_granted) if usage.changes else (),
        unresponsive=tuple(sorted(state.inventory.unresponsive)),
        usb_offers=_present_usb_offers(state),
        fabric=usage.fabric,
    )


def _present_usb_offers(state: NodeState) -> dict[str, str]:
    """Each advertised USB device that is on the bus, with its resource."""
    usb_pools = (pool for pool in state.pools.values() if pool.resource.is_usb)
    return {
        device.id: pool.resource.name
        for pool in usb_pools
        for device in state.inventory.present(pool.offers)
    }
