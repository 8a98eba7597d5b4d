"""Finds the pods that wait at a device which is kept for another namespace.

Such a pod never starts. But kubelet has allocated it that device and all its others, so the
device's own VM cannot be scheduled until the stranger is stopped.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

from msgspec import Struct

from deviceplugin.core.pods.owners import GateWait
from deviceplugin.core.retention.records import DataState
from deviceplugin.core.state.devicenotes import NO_NOTES
from deviceplugin.core.state.nodestate import NodeState


class StrangerWait(Struct, frozen=True):
    """A pod that waits at the gate for a device which is kept for another namespace."""

    pod: str
    """The pod's `namespace/name`."""
    device: str
    resource: str
    kept_for: str
    """The namespace that the device is kept for."""
    others: Mapping[str, str]
    """The pod's other devices, each with its resource. No other pod gets them meanwhile."""

    @property
    def others_in_words(self) -> str:
        """How many other devices of each resource the pod has. Empty if it has none."""
        counts = Counter(self.others.values())
        return ", ".join(f"{count} of {resource}" for resource, count in sorted(counts.items()))


def waiting(state: NodeState) -> Iterator[StrangerWait]:
    """Each waiting stranger, at the first of its devices that is another namespace's."""
    for wait in state.usage.waits:
        if found := _as_stranger(wait, state):
            yield found


def _as_stranger(wait: GateWait, state: NodeState) -> StrangerWait | None:
    if not wait.name:
        return None
    namespace, _, _ = wait.name.partition("/")
    for device_id, resource in sorted(wait.granted.items()):
        if _is_its_own(device_id, wait.pod, state):
            continue  # it may restart on that, whatever has been configured since
        for kept_for in _kept_for(device_id, state):
            if kept_for != namespace:
                others = {i: name for i, name in wait.granted.items() if i != device_id}
                return StrangerWait(wait.name, device_id, resource, kept_for, others)
    return None


def _is_its_own(device_id: str, pod: str, state: NodeState) -> bool:
    owners = state.usage.holders.owners_by_device.get(device_id, ())
    return pod not in state.usage.waiting and any(owner.pod == pod for owner in owners)


def _kept_for(device_id: str, state: NodeState) -> Iterator[str]:
    """The namespaces for which the device or a member of its unit is retained, or is reserved."""
    for member in state.inventory.member_ids(device_id):
        standing = state.usage.notes.get(member, NO_NOTES).standing
        if standing and standing.retention.state is DataState.RETAINED and standing.data_of:
            yield standing.data_of
    if (pool := state.pool_of(device_id)) and pool.resource.retain_for:
        yield pool.resource.retain_for
