"""Finds what GetPreferredAllocation has to know beyond the node's published state.

Kubelet admits no other pod during that call, and advice guards nothing. So the reads in here take
no lock and store nothing, and the advice does without any of them that fails or is slow.
"""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress

from msgspec.structs import replace

from deviceplugin.core.handoff import ownership
from deviceplugin.core.state.usage import Usage
from deviceplugin.host.io.failures import CannotLook
from deviceplugin.host.io.threads import in_thread_once
from deviceplugin.host.machine import Machine
from deviceplugin.host.pods import cgroups, kubelet, podscan
from deviceplugin.look.observations import Observations
from deviceplugin.node.granting import Allocations

_READ_SECONDS = 1


class AdviceFacts:
    """The latest news of pods, for the advice on every resource of the node."""

    def __init__(
        self, machine: Machine, allocations: Allocations, observe: Callable[[], Observations]
    ) -> None:
        self._machine = machine
        self._allocations = allocations
        self._observe = observe

    async def usage(self) -> Usage:
        """Who has what, after a fresh look at the owners' cgroups.

        The loops only poll for the end of a pod, and of its processes. Going by their last look
        would steer a VM's new pod away from the drive that its old pod has just left. That drive
        would stay retained, with no VM on it.
        """
        seen = self._observe()
        gone = seen.gone | await self._ended_since(seen)
        processes = {}
        for device_id, holders in seen.processes.items():
            if running := tuple(process for process in holders if process.pod not in gone):
                processes[device_id] = running
        return replace(seen, gone=gone, processes=processes).usage

    async def _ended_since(self, seen: Observations) -> frozenset[str]:
        """The owners' pods that have ended since they were last polled.

        Those of every resource count, since a NIC is chosen by whether the GPU beside it is free.
        """
        owners = seen.ledger.owners
        if pods := {owner.pod for owner in owners} - seen.gone:
            with suppress(TimeoutError, CannotLook):
                async with asyncio.timeout(_READ_SECONDS):
                    scan = await in_thread_once(podscan.scan, self._machine, pods, owners)
                return ownership.gone(owners, scan)
        return frozenset()

    async def of_the_same_pod(
        self, resource: str, available: Collection[str]
    ) -> dict[str, frozenset[str]]:
        """What the pod that now asks for this resource has probably just got, by resource.

        GetPreferredAllocation prefers devices near these, and kubelet does not name the pod there.
        In a burst of pods, the last allocation may be the previous pod's. Kubelet's checkpoint
        tells whose it is. A pod that has a cgroup, or has this resource already, asks no more.
        """
        recent = self._allocations.before(resource)
        if not recent:
            return {}
        try:
            async with asyncio.timeout(_READ_SECONDS):
                checkpoint = await in_thread_once(kubelet.read_checkpoint, self._machine)
                admitted = set(await in_thread_once(cgroups.pods, self._machine) or ())
        except (TimeoutError, CannotLook, kubelet.CheckpointError):
            return recent
        for each in checkpoint.assignments:
            if each.resource == resource and each.ids.isdisjoint(available):
                admitted.add(each.pod)
        for each in checkpoint.assignments:
            # The checkpoint may still have an earlier pod with the very same devices.
            is_recent = recent.get(each.resource) == each.ids
            is_stale = self._allocations.predates(each.pod, each.ids)
            if is_recent and each.pod in admitted and not is_stale:
                del recent[each.resource]
        return recent
