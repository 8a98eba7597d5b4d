"""Which partitions to deactivate and to activate, given the board and who has its GPUs.

Two things have to hold at every moment:

1. No active partition has the GPUs of two pods. So before a pod starts, whatever is active on its
   GPUs is deactivated. That goes for its very own partition too, which the last tenant has used.
2. No partition is deactivated under a live pod. So one is deactivated only if it is ours, and each
   of its GPUs is seen to have no holder.

We keep no record of which partition is whose. Each decision starts from a fresh list, so a crash
between two steps leaves nothing that the next decision would not see.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec import Struct

from deviceplugin.core.fabric import fabricreasons
from deviceplugin.core.fabric.board import Board, Partition
from deviceplugin.core.reasons import Reason

GpuSet = frozenset[str]
"""The GPUs of one container and resource, or of one claim."""


class Changes(Struct, frozen=True):
    """What to ask of Fabric Manager, in this order."""

    deactivate: tuple[Partition, ...] = ()
    activate: tuple[Partition, ...] = ()


def outermost(sets: Iterable[GpuSet]) -> tuple[GpuSet, ...]:
    """The sets that lie in no other. An init container may have some of the main one's GPUs."""
    distinct = {gpus for gpus in sets if gpus}
    found = (gpus for gpus in distinct if not any(gpus < other for other in distinct))
    return tuple(sorted(found, key=sorted))


def when_idle(board: Board, held: Collection[str]) -> Changes:
    """The changes that no pod has asked for. `held` has the GPUs that have a holder."""
    active = (each for each in board.partitions if each.is_active and each.is_ours)
    return Changes(deactivate=tuple(each for each in active if each.gpus.isdisjoint(held)))


def for_start(board: Board, sets: Sequence[GpuSet], held: Mapping[str, Reason]) -> Changes | Reason:
    """The changes that a pod needs before it starts, or why it has to wait.

    `held` has the GPUs that have another holder, each with the reason that names it.
    """
    wanted: list[Partition] = []
    for gpus in sets:
        partition = board.of_exactly(gpus)
        overlaps_another = any(gpus & other.gpus for other in wanted)
        if partition is None or overlaps_another:
            return fabricreasons.no_partition_at_gate(gpus)
        wanted.append(partition)

    in_the_way = board.active_on(gpu for gpus in sets for gpu in gpus)
    for partition in in_the_way:
        if not partition.is_ours:
            return fabricreasons.active_with_others(partition)
        if still_used := sorted(partition.gpus & held.keys()):
            return fabricreasons.in_use(partition, held[still_used[0]])
    return Changes(tuple(in_the_way), tuple(wanted))
