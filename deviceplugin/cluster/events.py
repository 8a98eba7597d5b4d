"""Changes of health become Events on the Node, and a pod's troubles Events on it and its VM.

Those troubles are a long wait, a fault of its device, and a grant that is no partition.

Each round compares the node's state with what the last round has told of. A round that fails is
repeated as a whole, so an Event may be sent twice. A tenant can read these Events, so their words
name no other tenant.
"""

import asyncio
from collections.abc import Callable, Iterator, Mapping

from msgspec.structs import replace

from deviceplugin.cluster import launchers, sending
from deviceplugin.cluster.sending import KubernetesEvent
from deviceplugin.core.reasons import Reason
from deviceplugin.core.state import partitions
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.doctor.findings import short_list
from deviceplugin.fleet.nodereport import FAULT_EVENT, WAIT_EVENT
from deviceplugin.kube.client import ApiClient
from deviceplugin.node.node import Node

_NO_PARTITION_EVENT = "NoPartition"
_SETTLE_SECONDS = 0.5
_PAUSE_SECONDS = 5
"""The pause after a round with any Event, so that a device that flaps cannot flood the server."""


class Events:
    """Follows the node's state, and sends an Event for whatever is new in it."""

    def __init__(self, node: Node, api: ApiClient) -> None:
        self._node = node
        self._api = api
        self._told_troubles: Mapping[str, Reason] = {}
        """Why each unhealthy device is so, by its ID."""
        self._told_waits: set[tuple[str, str]] = set()
        """The UID of each waiting pod, with its problem."""
        self._told_faults: set[tuple[str, Reason]] = set()
        """The UID of each pod with whose devices something is wrong, with the reason."""

    async def run(self, worked: Callable[[], None]) -> None:
        """Runs until an Event cannot be sent. It calls `worked` whenever some have been."""
        async for _ in self._node.states.follow():
            await asyncio.sleep(_SETTLE_SECONDS)
            if await self._send_news(self._node.state):
                worked()
                await asyncio.sleep(_PAUSE_SECONDS)

    async def _send_news(self, state: NodeState) -> bool:
        """Sends the Events of one round, and says whether there were any."""
        troubles = _troubles(state)
        # A short wait is no news, and a pod whose name we do not know can get no Event.
        waits = [wait for wait in state.usage.waits if wait.refused and wait.name]
        faults = _faults_under_pods(state) | self._grants_of_no_partition(state)

        events = list(self._changes_of_health(troubles, state))
        for wait in waits:
            if (wait.pod, wait.problem) not in self._told_waits:
                pod = sending.pod_reference(wait.name, wait.pod)
                events.append(KubernetesEvent(pod, WAIT_EVENT, wait.told))
        events += [faults[key] for key in faults.keys() - self._told_faults]
        for event in events:
            await self._send(event)

        self._told_troubles = troubles
        self._told_waits = {(wait.pod, wait.problem) for wait in waits}
        self._told_faults = set(faults)
        return bool(events)

    def _grants_of_no_partition(
        self, state: NodeState
    ) -> dict[tuple[str, Reason], KubernetesEvent]:
        """An Event for each grant that is no partition, by the pod's UID and the reason."""
        events = {}
        for owner in state.usage.owners:
            if not owner.name:
                continue
            if owner.claim:
                reasons = set(partitions.why_claim_is_no_partition(state, owner))
            else:
                reasons = self._node.allocations.why_no_partition(owner)
            for reason in reasons:
                pod = sending.pod_reference(owner.name, owner.pod)
                events[owner.pod, reason] = KubernetesEvent(pod, _NO_PARTITION_EVENT, str(reason))
        return events

    def _changes_of_health(
        self, troubles: Mapping[str, Reason], state: NodeState
    ) -> Iterator[KubernetesEvent]:
        """The Events on the Node: one for each cause of new trouble, and one for all recoveries."""
        node = sending.node_reference(self._node.settings.node_name)

        by_cause: dict[str, list[str]] = {}
        for device_id, reason in troubles.items():
            if reason != self._told_troubles.get(device_id):
                by_cause.setdefault(reason.cause, []).append(device_id)
        for first, *others in by_cause.values():
            also = f" (the same holds for {short_list(others)})" if others else ""
            yield KubernetesEvent(node, "DeviceUnhealthy", f"{troubles[first]}{also}")

        recovered = [
            device_id
            for device_id in self._told_troubles
            if device_id not in troubles and state.pool_of(device_id)
        ]
        if recovered:
            message = f"healthy again: {short_list(recovered)}"
            yield KubernetesEvent(node, "DeviceHealthy", message, type="Normal")

    async def _send(self, event: KubernetesEvent) -> None:
        """Sends an Event. One about a VM's pod goes to that VM too, where its owner looks."""
        about, name = event.involved_object, self._node.settings.node_name
        await sending.send(self._api, name, event)
        if about["kind"] == "Pod":
            for reference in await launchers.vm_references(self._api, about):
                await sending.send(self._api, name, replace(event, involved_object=reference))


def _faults_under_pods(state: NodeState) -> dict[tuple[str, Reason], KubernetesEvent]:
    """An Event for what has gone wrong with each owned device, by the pod's UID and the reason."""
    events = {}
    for owner in state.usage.owners:
        if not owner.name:
            continue
        for device_id in owner.given:
            if reason := state.why_broken(device_id, owner):
                pod = sending.pod_reference(owner.name, owner.pod)
                message = str(reason.told_to(owner.namespace))
                events[owner.pod, reason] = KubernetesEvent(pod, FAULT_EVENT, message)
    return events


def _troubles(state: NodeState) -> dict[str, Reason]:
    """Why each offered device that is in trouble is so, in words that any tenant may read."""
    troubles = {}
    for pool in state.pools.values():
        for offer in pool.offers.values():
            reason = state.reason(offer)
            # A device that a pod or a process has, or that is retained or being erased between two
            # pods, is in ordinary use and not in trouble.
            if reason and not (reason.is_about_holder or reason.is_routine_hold):
                troubles[offer.device.id] = reason.told_to(None)
    return troubles
