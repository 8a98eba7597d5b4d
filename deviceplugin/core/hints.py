"""What kubelet never says: which pod is asking. Recent Allocate calls are the only hint."""

from collections.abc import Mapping

from msgspec import Struct

from deviceplugin.core.nodestate import NodeState

HINT_SECONDS = 5


class Allocation(Struct, frozen=True):
    time: float
    ids: frozenset[str]


def just_given(resource: str, latest: Mapping[str, Allocation], now: float) -> set[str]:
    """Kubelet admits one pod at a time, so a resource that comes round again means a new pod."""
    since = max(now - HINT_SECONDS, latest[resource].time if resource in latest else 0)
    return {i for allocation in latest.values() if allocation.time > since for i in allocation.ids}


def busy(state: NodeState) -> set[str]:
    """Devices for which a new pod would have to wait, or that would split a group."""
    usage, members = state.usage, state.inventory.member_ids
    taken = {device_id for owner in usage.owners for device_id in owner.reach}
    return taken.union(usage.processes, (m for i in usage.given for m in members(i) if m != i))
