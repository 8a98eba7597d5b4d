"""Keeps `served.json` true, so that `doctor` knows what `serve` knows."""

from collections.abc import Callable, Collection
from contextlib import suppress

from deviceplugin.core.nodestate import NodeState
from deviceplugin.core.reasons import Refused
from deviceplugin.host import state
from deviceplugin.node.settings import Settings
from deviceplugin.node.tasks import Latest, in_thread


async def keep(
    settings: Settings, states: Latest[NodeState], just_granted: Callable[[], Collection[str]]
) -> None:
    while True:
        await in_thread(_store, settings, now := states.value, just_granted())
        if states.value is now:
            await states.changed(within=settings.rescan_interval)  # the file may have been lost


def _store(settings: Settings, now: NodeState, just_granted: Collection[str]) -> None:
    paths, devices = settings.paths, now.inventory.devices
    with suppress(Refused):  # trouble with the state directory is reported with the ledger
        stored = state.load(paths, state.Served)
        learnt = {d.vgpu_type: d.vgpu_name for d in devices.values() if d.vgpu_type and d.vgpu_name}
        served = state.Served(
            now.vanished(),
            tuple(wait for wait in now.usage.waits if wait.refused),
            {**stored.vgpu_names, **learnt},
            now.usage.not_extended,
            # Kubelet may not show a grant yet that we have just made.
            tuple(i for i in now.usage.draining if i not in just_granted),
        )
        if served != stored or not state.exists(paths, state.Served):
            state.save(paths, served)
