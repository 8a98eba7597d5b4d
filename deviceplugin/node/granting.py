"""Answers Allocate: checks one container's devices, and returns its grant.

Kubelet calls Allocate while it admits a pod. It admits no other pod meanwhile, and a refusal fails
the pod for good. So `Granting` answers from the last published state, and leaves the fresh look and
the wait for a holder to the gate.

`Allocations` remembers those calls. Nothing of it ever enters a grant. It is how the gate, which is
told no more than the devices, knows whether kubelet has moved on to another pod.
"""

import logging
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set

from msgspec import Struct

from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.fabric import fabricreasons
from deviceplugin.core.offers import grantreasons, grants, pools
from deviceplugin.core.offers.grants import Grant
from deviceplugin.core.pods.owners import OpenGrant, Owner
from deviceplugin.core.pods.scans import Assignment
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.state import partitions
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.core.state.partitions import partitions_of
from deviceplugin.host.devices import inventory
from deviceplugin.host.io.failures import CannotLook
from deviceplugin.host.io.threads import in_thread_once
from deviceplugin.host.machine import Machine
from deviceplugin.node.hardware import HardwareWatch
from deviceplugin.tasks import Latest

log = logging.getLogger(__name__)

_SAME_POD_SECONDS = 5
"""Kubelet asks for all the resources of one pod within this time."""
_UNRECORDED_SECONDS = 60
"""After this long, kubelet's checkpoint speaks for an allocation, or its pod has failed."""


class _Allocation(Struct):
    """One call of Allocate."""

    at: float
    resource: str
    ids: frozenset[str]
    """The IDs that kubelet has asked for."""
    earlier_pods: Set[str] | None
    """Pods that existed before the call, and so are not the one that it was for."""
    is_gated: bool
    """Whether kubelet is sure to call the gate before it starts the pod."""


class Allocations:
    """What this process has answered in Allocate. Each mapping is by device ID."""

    def __init__(self) -> None:
        self._before_gate: dict[str, _Allocation] = {}
        """The last allocation of each device, until a pod passes the gate with it."""
        self._passed: dict[str, float] = {}
        """The devices with which a pod has passed since, each with the time of that allocation."""
        self._unrecorded: dict[str, OpenGrant] = {}
        """The grants that kubelet's checkpoint and our ledger may not have yet."""
        self._last_by_resource: dict[str, _Allocation] = {}
        self._no_partition: dict[str, tuple[Reason, Collection[str]]] = {}
        """The devices last granted in a set that is no partition, with the pods from before."""

    def record(
        self,
        resource: str,
        their_ids: Collection[str],
        granted: Mapping[str, OpenGrant],
        earlier_pods: Set[str] | None,
        *,
        is_gated: bool,
    ) -> None:
        """Notes a call for `their_ids`. `granted` has the devices behind them, by our own IDs."""
        allocation = _Allocation(
            time.monotonic(), resource, frozenset(their_ids), earlier_pods, is_gated
        )
        self._before_gate.update(dict.fromkeys((*their_ids, *granted), allocation))
        self._unrecorded.update(granted)
        self._last_by_resource[resource] = allocation

    def passed(self, device_ids: Collection[str]) -> None:
        """Notes that a pod is through the gate with these devices."""
        self.mark_recorded(device_ids)
        for device_id in device_ids:
            self._passed[device_id] = self._allocated_at(device_id)
            self._before_gate.pop(device_id, None)

    def mark_recorded(self, device_ids: Iterable[str]) -> None:
        """Notes that both kubelet and the ledger know of these devices' grants by now."""
        for device_id in device_ids:
            self._unrecorded.pop(device_id, None)

    def registering(self, resource: str) -> None:
        """Notes that we were not registered. Kubelet skips the gate then, so any pod may run."""
        for allocation in self._before_gate.values():
            if allocation.resource == resource:
                allocation.is_gated = False

    def have_all_passed(self, device_ids: Iterable[str]) -> bool:
        """Whether we have let a pod pass with these devices, and allocated none of them since."""
        return all(i in self._passed and i not in self._before_gate for i in device_ids)

    def earlier_pods(self, device_id: str) -> Set[str] | None:
        """Pods that cannot be the one for which the device is allocated. None if we cannot tell."""
        allocation = self._before_gate.get(device_id)
        return allocation.earlier_pods if allocation else None

    def predates(self, pod: str, device_ids: Iterable[str]) -> bool:
        """Whether the pod is older than a device's last allocation, and so did not get it."""
        for device_id in device_ids:
            if device_id in self._before_gate and pod in (self.earlier_pods(device_id) or ()):
                return True
        return False

    def awaits_gate(self, assignment: Assignment) -> bool:
        """Whether the assignment's pod cannot have started, since it has yet to meet the gate."""
        allocations = (self._before_gate[i] for i in assignment.ids if i in self._before_gate)
        return any(each.is_gated and each.resource == assignment.resource for each in allocations)

    def allocated_since(self, moment: float, device_ids: Iterable[str]) -> list[str]:
        """Those of the devices that have been allocated after that moment."""
        return [device_id for device_id in device_ids if self._allocated_at(device_id) > moment]

    def _allocated_at(self, device_id: str) -> float:
        """When the device was last allocated, or 0 if that was not by this process."""
        allocation = self._before_gate.get(device_id)
        return allocation.at if allocation else self._passed.get(device_id, 0)

    def just_granted(self) -> dict[str, OpenGrant]:
        """The recent grants that kubelet's checkpoint and our ledger may not have yet."""
        recent = self.allocated_since(time.monotonic() - _UNRECORDED_SECONDS, self._unrecorded)
        return {device_id: self._unrecorded[device_id] for device_id in recent}

    def before(self, resource: str) -> dict[str, frozenset[str]]:
        """The recent allocations that may be for the pod that now asks for this resource.

        Kubelet admits one pod at a time, so a resource that comes round again is a new pod's. So is
        one whose pod has passed the gate. The result has each allocation's IDs, by its resource.
        """
        since = time.monotonic() - _SAME_POD_SECONDS
        if previous := self._last_by_resource.get(resource):
            since = max(since, previous.at)
        return {
            name: last.ids
            for name, last in self._last_by_resource.items()
            if last.at > since and all(self._before_gate.get(i) is last for i in last.ids)
        }

    def note_partition(self, device_ids: Collection[str], reason: Reason | None) -> None:
        """Notes why one container's devices are no partition, or with None, that all is well."""
        for device_id in device_ids:
            self._no_partition.pop(device_id, None)
            if reason:
                self._no_partition[device_id] = reason, self.earlier_pods(device_id) or ()

    def why_no_partition(self, owner: Owner) -> set[Reason]:
        """A reason for each of the owner's containers that was granted no partition."""
        noted = (self._no_partition[i] for i in owner.given if i in self._no_partition)
        return {reason for reason, earlier_pods in noted if owner.pod not in earlier_pods}


class Granting:
    """Allocate, for every resource of the node."""

    def __init__(
        self,
        machine: Machine,
        states: Latest[NodeState],
        hardware: HardwareWatch,
        allocations: Allocations,
        existing_pods: Callable[[], Set[str] | None],
        on_change: Callable[[], None],
    ) -> None:
        self._machine = machine
        self._states = states
        self._hardware = hardware
        self._allocations = allocations
        self._existing_pods = existing_pods
        self._on_change = on_change

    async def allocate(self, resource: str, batch: Sequence[Sequence[str]]) -> list[Grant]:
        """The grant for each container's IDs in the batch. Raises Refused if one can have none."""
        asked = [their_id for their_ids in batch for their_id in their_ids]
        fresh = (
            await self._look_again(resource, asked) if self._needs_look(resource, asked) else None
        )

        state = self._states.value
        granted = [self._grant(state, resource, their_ids, fresh) for their_ids in batch]
        self._allocations.record(
            resource,
            asked,
            {i: state.pools[resource].open_grant(i) for grant in granted for i in grant.ids},
            self._existing_pods(),
            is_gated=state.is_gated(resource),
        )
        for grant in granted:
            reason = partitions.why_no_partition(state, resource, grant.ids)
            self._allocations.note_partition(grant.ids, reason)
            if reason:
                log.warning("%s", reason, extra={"resource": resource})
        if not state.inventory.in_shared_groups.isdisjoint(asked):
            self._on_change()  # only in a shared group can a grant change what is advertised
        return granted

    def _needs_look(self, resource: str, their_ids: Sequence[str]) -> bool:
        """Whether the state will not do: no gate will look, or it would refuse, or it is behind."""
        state = self._states.value
        would_grant = pools.are_sound(their_ids, state.offers_of(resource))
        return not (would_grant and state.is_gated(resource)) or self._hardware.may_be_behind

    async def _look_again(self, resource: str, their_ids: Sequence[str]) -> Inventory | None:
        """The units as they are now. None if the host cannot be read, which must fail no pod."""
        state = self._states.value
        ids = state.devices_behind(resource, their_ids)
        try:
            return await in_thread_once(inventory.look_again, self._machine, state.inventory, ids)
        except CannotLook:
            return None

    def _grant(
        self, state: NodeState, resource: str, their_ids: Sequence[str], fresh: Inventory | None
    ) -> Grant:
        """One container's grant. It sees no other's request, so nothing can carry over."""
        if not (offers := state.offers_of(resource)):
            raise Refused(grantreasons.unknown_id(",".join(their_ids), resource))
        device_ids = state.devices_behind(resource, their_ids)
        host = fresh or state.inventory
        if fresh or not pools.are_sound(device_ids, offers):
            if state.is_gated(resource):
                host = host.as_last_read()  # the pod waits at the gate until its device can be read
            self._check_usable(state, resource, device_ids, host)
        for device_id in sorted(device_ids):
            reason = state.withheld.get(device_id)
            if reason and reason.refuses_allocate:
                raise Refused(reason)
        declared = state.pools[resource].resource
        if declared.fabric and state.board:  # until there is a list, the gate has to judge
            _check_is_partition(state, resource, device_ids)
        return grants.grant(declared, device_ids, host)

    def _check_usable(
        self, state: NodeState, resource: str, device_ids: Sequence[str], host: Inventory
    ) -> None:
        reason = pools.why_not_grantable(resource, device_ids, state.pools, state.config, host)
        if not reason:
            return
        if reason.cause is not Cause.BAD_REQUEST:
            self._hardware.changed.set()  # or kubelet would go on picking that device
        raise Refused(reason)


def _check_is_partition(state: NodeState, resource: str, gpus: Sequence[str]) -> None:
    """Refuses GPUs that Fabric Manager could not link, going by its last list."""
    partitions = partitions_of(state, resource)
    if set(gpus) not in partitions:
        taken = {*state.busy(state.usage), *state.usage.given}
        sizes = sorted({len(each) for each in partitions if each.isdisjoint(taken)})
        raise Refused(fabricreasons.no_partition(gpus, sizes))
