"""Makes the host what the `prepare` keys declare, going on past whatever it must refuse."""

from collections.abc import Iterator

from deviceplugin.core.plans import Move
from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.node import oneshot
from deviceplugin.node.settings import Settings
from deviceplugin.provision import preparation, rebind
from deviceplugin.provision.preparation import VfChange


def run(settings: Settings, *, dry_run: bool) -> Iterator[VfChange | Move | Reason]:
    """Yields each change before it is made, and each refusal."""
    paths, now = settings.paths, oneshot.look(settings)
    try:
        if not dry_run and any(resource.prepare for resource in now.state.config.resources):
            rebind.load_driver(paths, "vfio-pci")
    except Refused as refusal:
        yield from refusal.reasons

    unprobed: list[str] = []
    for parent, count in preparation.vf_counts(now.state.config).items():
        try:
            if change := preparation.plan_vfs(parent, count, now):
                yield change
                if not dry_run:
                    unprobed += rebind.set_vfs(paths, change)
                    now = oneshot.look(settings)
        except Refused as refusal:
            yield from refusal.reasons

    for addresses in preparation.groups_to_bind(now.state):
        try:
            yield from (moves := preparation.plan_binding(addresses, now))
            if moves and not dry_run:
                rebind.apply(paths, moves)
        except Refused as refusal:
            yield from refusal.reasons
    try:
        rebind.probe_unbound(paths, unprobed)
    except Refused as refusal:
        yield from refusal.reasons
