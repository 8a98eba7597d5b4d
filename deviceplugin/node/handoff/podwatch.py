"""Keeps track of what kubelet has given to which pod, and of which pods are gone.

The gate looks at a pod's holders for itself. These loops are for everything between two calls: the
devices' health, the reports, the pods that never meet the gate, and waking a pod that waits.

No event tells that a pod has ended or that another plugin has left, so much of this is polling.
"""

import asyncio
import time
from collections.abc import Callable, Set

from msgspec.structs import replace

from deviceplugin.core.handoff import adoption
from deviceplugin.core.pods.owners import OpenGrant, Owner
from deviceplugin.core.pods.scans import Assignment, PodScan, Presence
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.host.io.threads import in_thread
from deviceplugin.host.pods import cgroups
from deviceplugin.look import kubeletfacts
from deviceplugin.look.kubeletfacts import KubeletFacts
from deviceplugin.look.settings import Settings
from deviceplugin.node.granting import Allocations
from deviceplugin.node.handoff.waits import GateWaits
from deviceplugin.node.hardware import HardwareWatch
from deviceplugin.node.ledger import LiveLedger
from deviceplugin.tasks import SETTLE_SECONDS, Latest, Wakeup, first_of

_POD_POLL_SECONDS = 0.5
_AWAITED_POLL_SECONDS = 0.2
_KUBELET_POLL_SECONDS = 2
_OWNERS_PER_SECOND = 25
"""How many cgroups are polled each second, so that a full node idles as cheaply as a quiet one."""
_LEAVING_SECONDS = 1
"""How long kubelet may go on listing a resource that we have stopped serving."""
_STARTUP_SECONDS = 30
"""How long a pod that kubelet has named may take to show in its cgroup."""


class PodWatch:
    """The loops that read kubelet and the pods' cgroups. `kubelet` has what kubelet last said."""

    def __init__(
        self,
        settings: Settings,
        states: Latest[NodeState],
        hardware: HardwareWatch,
        ledger: LiveLedger,
        allocations: Allocations,
        waits: GateWaits,
        on_change: Callable[[], None],
    ) -> None:
        self._settings, self._states = settings, states
        self._hardware, self._ledger = hardware, ledger
        self._allocations, self._waits = allocations, waits
        self._on_change = on_change
        self.kubelet = KubeletFacts()
        self.changed = Wakeup()
        """Set this to have kubelet read again."""
        self.listing = Latest(self.kubelet.listed)
        """Follows kubelet's list of pods on a node with cards on demand, which it keeps busy."""

        self._kubelet_read_at = 0.0
        self._starting_until = 0.0
        """Until when a pod may be starting, so that its cgroup is worth polling."""
        self._with_cgroup: frozenset[str] | None = None
        self._served: set[str] = set()
        self._left_at: dict[str, float] = {}
        """When we stopped serving each resource, for as long as kubelet may not have noticed."""

    def existing_pods(self) -> frozenset[str] | None:
        """Pods that are known to exist already. None while the cgroups cannot be listed."""
        if self._with_cgroup is None:
            return None
        return self._with_cgroup.union(owner.pod for owner in self._ledger.current.owners)

    def open_grants(self) -> dict[str, OpenGrant]:
        """The ledger's open grants, with those that Allocate has made since it was written."""
        return {**self._ledger.current.grants, **self._allocations.just_granted()}

    def expect_start(self) -> None:
        """Says that a pod has passed the gate, and is about to get its first process."""
        self._starting_until = time.monotonic() + _STARTUP_SECONDS
        self.changed.set()

    async def run(self) -> None:
        await first_of(self._follow_kubelet(), self._follow_owners(), self._follow_awaited())

    async def _follow_kubelet(self) -> None:
        read_at = time.monotonic()
        while True:
            interval = self._kubelet_interval()
            is_starting = time.monotonic() < self._starting_until and bool(self._unsettled())
            pause = _POD_POLL_SECONDS if is_starting else _KUBELET_POLL_SECONDS
            was_prompted = await self.changed.wait(pause, SETTLE_SECONDS)
            if was_prompted or time.monotonic() > read_at + interval:
                read_at = time.monotonic()
                await self.read(all_owners=not was_prompted)
            elif is_starting:
                await self._look_at_cgroups(self._unsettled() - self._ledger.gone)

    def _kubelet_interval(self) -> float:
        """The time between two unprompted reads. It is short while something may end unheard."""
        usage, interval = self._states.value.usage, self._settings.rescan_interval
        has_rival = usage.rival_offers or usage.rival_grants or usage.rival_claims
        has_waiting_pod = usage.grants or self._waits.pods()
        if has_rival or has_waiting_pod or self._left_at or self.kubelet.unknown:
            return min(interval, _KUBELET_POLL_SECONDS)
        return min(interval, _KUBELET_POLL_SECONDS) if self._keeps_card_busy() else interval

    def _keeps_card_busy(self) -> bool:
        """Whether kubelet still lists a device of a card on demand, although no pod owns that."""
        state = self._states.value
        if not state.config.cards:
            return False
        listed = state.inventory.present(device_id for _, device_id in self.kubelet.listed or ())
        owned = state.usage.holders.owners_by_device
        return any(state.config.card_goal(device) and device.id not in owned for device in listed)

    async def _follow_owners(self) -> None:
        """Polls every owner, slowly. Only health and the reports depend on this."""
        while True:
            pods = {owner.pod for owner in self._states.value.usage.owners} - self._ledger.gone
            if pods:
                await self._ledger.look_at(pods=pods)
            await asyncio.sleep(max(_POD_POLL_SECONDS, len(pods) / _OWNERS_PER_SECOND))

    async def _follow_awaited(self) -> None:
        """Polls the owners for which a pod is waiting at the gate, quickly."""
        while True:
            await self._waits.began.wait()
            await asyncio.sleep(_AWAITED_POLL_SECONDS)
            if devices := self._waits.awaited_devices():
                self._waits.began.set()  # for the next turn
                await self._ledger.look_at(devices)

    async def read(self, *, all_owners: bool = True) -> None:
        """Reads kubelet, and the cgroups of the pods of which it has news, or of `all_owners`."""
        waiting = self._waits.pods()
        before = {each.pod for each in self.kubelet.assignments}
        await self.read_kubelet()
        # On some runtimes a pod's end shows in the checkpoint, and not in its cgroup.
        dropped = before - {each.pod for each in self.kubelet.assignments}
        pods = self._unsettled() | dropped
        if all_owners:
            pods.update(owner.pod for owner in self._ledger.current.owners)
        await self._look_at_cgroups(pods)

        owners = {owner.pod for owner in self._ledger.current.owners}
        self._with_cgroup = await in_thread(cgroups.pods, self._settings.machine, owners)
        if self._with_cgroup is not None:
            self._waits.end(waiting - self._with_cgroup)

    async def read_kubelet(self) -> KubeletFacts:
        """Returns just what this read has found. In `kubelet`, earlier reads fill its gaps."""
        began = time.monotonic()
        facts = await in_thread(kubeletfacts.read, self._settings.machine, self._ours(began))
        facts = self._without_doubtful_names(facts)
        if began > self._kubelet_read_at:  # or a read that began later has overtaken this one
            self._kubelet_read_at = began
            self._accept(facts.completed_by(self.kubelet))
        return facts

    def _ours(self, now: float) -> set[str]:
        """The resources that we serve or have only just left, and that are therefore no rival's."""
        served = {*self._hardware.latest.resources, *self._states.value.pools}
        left_at = dict.fromkeys(self._served, now) | self._left_at
        self._left_at = {
            name: at
            for name, at in left_at.items()
            if name not in served and at > now - _LEAVING_SECONDS
        }
        self._served = served
        return served | self._left_at.keys()

    def _without_doubtful_names(self, facts: KubeletFacts) -> KubeletFacts:
        """Drops the name of a pod whose devices were allocated again: it may be the successor's."""
        behind = {a.pod for a in facts.assignments if self._allocations.predates(a.pod, a.ids)}
        if not behind:
            return facts
        certain = {pod: name for pod, name in facts.pod_names.items() if pod not in behind}
        return replace(facts, pod_names=certain)

    def _accept(self, facts: KubeletFacts) -> None:
        if facts.assignments != self.kubelet.assignments:
            self._starting_until = time.monotonic() + _STARTUP_SECONDS
        if facts != self.kubelet:
            self._on_change()
        self.kubelet = facts
        if self._states.value.config.cards and facts.listed != self.listing.value:
            self.listing.set(facts.listed)

    def _our_assignments(self) -> list[Assignment]:
        """Kubelet's assignments that are of our resources, or of devices that this host has.

        The latter may be from a plugin that we have replaced, whose pods have to be adopted too.
        """
        host, ours = self._hardware.latest.inventory, self._hardware.latest.resources
        return [
            each
            for each in self.kubelet.assignments
            if each.resource in ours or adoption.devices_of(each, host, ours)
        ]

    def _unsettled(self) -> set[str]:
        """The pods with devices of which the ledger has yet to learn something."""
        owners = self._ledger.current.owners
        pods = {each.pod for each in self._our_assignments()} | {owner.pod for owner in owners}
        return pods - {owner.pod for owner in owners if _is_settled(owner)}

    async def _look_at_cgroups(self, pods: Set[str]) -> None:
        """Sees which of these pods are gone, and adopts those that run and never met the gate.

        To *adopt* a pod is to store it as an owner, so that the next pod waits for it. A pod that
        is sure to meet the gate is stored as waiting instead. An owner that is gone is forgotten
        here only if its devices have left the host too, since no next pod will then replace it.
        """
        host, ours = self._hardware.latest.inventory, self._hardware.latest.resources
        assignments = self._our_assignments()
        async with self._ledger.locked(pods=pods) as known:
            looked_at = [each for each in assignments if each.pod in known.seen.cgroups]
            gated = [each for each in looked_at if self._allocations.awaits_gate(each)]
            ungated = [each for each in looked_at if not self._allocations.awaits_gate(each)]

            owners = adoption.adopt(ungated, known, host, ours)
            owners = adoption.forget(owners, known.gone, host)
            # This only completes the entries that release 0.2.0 or earlier has stored.
            owners = adoption.with_instances_of_older_owners(owners, known.gone, host)
            await self._ledger.update(
                owners=self.kubelet.with_names(owners),
                waiting=adoption.still_waiting(gated, known),
                grants=adoption.still_open(self.open_grants(), known),
            )
            # Kubelet and the ledger both have these grants, so Allocate's copy can be dropped.
            recorded = _given_to_existing_pods(known.seen) & self._ledger.current.grants.keys()
            self._allocations.mark_recorded(recorded)


def _is_settled(owner: Owner) -> bool:
    """Whether the owner's entry is complete and certain, and its pod has been seen running."""
    if owner.presumed or not owner.settings or not owner.admission:
        return False
    return owner.admission.ran or not owner.admission.was_empty


def _given_to_existing_pods(seen: PodScan) -> set[str]:
    """The IDs that kubelet's checkpoint gives to the pods whose cgroups this scan has found."""
    found = {pod for pod, cgroup in seen.cgroups.items() if cgroup.presence is not Presence.MISSING}
    return {i for each in seen.checkpoint or () if each.pod in found for i in each.ids}
