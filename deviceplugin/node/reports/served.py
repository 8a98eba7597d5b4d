"""Tells the commands what only `serve` knows, and confirms their changes."""

import asyncio
from collections.abc import Callable, Collection

from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.host.io.threads import in_thread
from deviceplugin.look.settings import Settings
from deviceplugin.store.directory import Store
from deviceplugin.store.documents import Served
from deviceplugin.tasks import Latest

_KUBELET_FIRST_SECONDS = 0.02
"""The thread that writes the file would otherwise compete with the message to kubelet."""


async def keep(
    settings: Settings, states: Latest[NodeState], just_granted: Callable[[], Collection[str]]
) -> None:
    while True:
        # Both in one step of the loop, so that no Allocate falls between them.
        await in_thread(_store, settings.store, now := states.value, just_granted())
        await states.replaced(now, within=settings.rescan_interval)  # the file may have been lost
        await asyncio.sleep(_KUBELET_FIRST_SECONDS)


def _store(store: Store, now: NodeState, just_granted: Collection[str]) -> None:
    devices, usage = now.inventory.devices.values(), now.usage
    learnt = {d.vgpu_type: d.vgpu_name for d in devices if d.vgpu_type and d.vgpu_name}
    served = Served(
        now.vanished(),
        tuple(wait for wait in usage.waits if wait.refused),
        {**store.load_or_empty(Served).vgpu_names, **learnt},
        usage.not_extended,
        usage.changes,
        tuple(just_granted) if usage.changes else (),
        tuple(sorted(now.inventory.unresponsive)),
    )
    store.save_if_changed(served)
