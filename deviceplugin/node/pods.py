"""Keeps track of what kubelet has given to which pod, and of which pods are gone."""

import asyncio
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager

from msgspec.structs import replace

from deviceplugin.core.handoff import adoption
from deviceplugin.core.handoff.gatefacts import Request
from deviceplugin.core.pods.owners import GateWait, OpenGrant
from deviceplugin.core.pods.scans import Assignment, Presence
from deviceplugin.core.reasons import Reason
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.host.pods import cgroups
from deviceplugin.node import accounts
from deviceplugin.node.allocations import Allocations
from deviceplugin.node.hardware import Hardware
from deviceplugin.node.ownership import Ownership
from deviceplugin.node.tasks import SETTLE_SECONDS, Latest, Wakeup, first_of, in_thread

# A pod ends, and another plugin leaves, without any event that we could see.
_POD_POLL_SECONDS = 0.5
_AWAITED_POLL_SECONDS = 0.2
_RIVAL_POLL_SECONDS = 2
_OWNERS_PER_SECOND = 25
"""So that a full node idles as cheaply as one with a dozen pods."""
_LEAVING_SECONDS = 1
_STARTUP_SECONDS = 30
"""How long a pod that kubelet has named may take to show in its cgroup."""


class Pods:
    def __init__(
        self,
        hardware: Hardware,
        ownership: Ownership,
        states: Latest[NodeState],
        on_change: Callable[[], None],
    ) -> None:
        self._settings = hardware.settings
        self._hardware = hardware
        self._ownership = ownership
        self.allocations = Allocations()
        self._states = states
        self._on_change = on_change
        self._expected_until = 0.0
        self.changed = Wakeup()
        self.account = accounts.KubeletAccount()
        self._account_at = 0.0
        self._ours: dict[str, float] = {}
        """Until when each resource was ours."""
        self._existing: frozenset[str] | None = None
        self._awaited: list[Set[str]] = []
        self._has_waiters = Wakeup()
        self.waits: dict[str, GateWait] = {}
        """By pod. Kubelet asks again and again, so one lasts until the pod passes or is gone."""

    def kept_waiting(self, request: Request, why: Reason, *, refused: bool) -> None:
        if pod := request.pod:
            before = self.waits.get(pod)
            refused = refused or bool(before and before.refused)
            devices, told = tuple(request.starting), str(why.told_to(request.tenant.namespace))
            self.waits[pod] = GateWait(
                pod, request.name, devices, why.problem, why.remedy, refused, told
            )
            if self.waits[pod] != before:
                self._on_change()

    def _end_waits(self, pods: Iterable[str | None]) -> None:
        for pod in self.waits.keys() & pods:
            del self.waits[pod]
            self._on_change()

    def allocated(
        self, resource: str, grants: Mapping[str, OpenGrant], ids: Collection[str], *, gated: bool
    ) -> None:
        owners = (owner.pod for owner in self._ownership.ledger.owners)
        before = None if self._existing is None else self._existing.union(owners)
        self.allocations.record(resource, grants, ids, before, gated=gated)

    def open_grants(self) -> dict[str, OpenGrant]:
        return {**self._ownership.ledger.grants, **self.allocations.pending()}

    async def candidates(self, their_id: str) -> frozenset[str]:
        """Kubelet makes a pod's cgroup after its allocation, so the device is for one of these."""
        if (before := self.allocations.pods_before(their_id)) is None:
            return frozenset()
        return (await in_thread(cgroups.pods, self._settings.machine) or frozenset()) - before

    def passed(self, pod: str | None, device_ids: Collection[str]) -> None:
        self._end_waits([pod])
        self.allocations.passed(device_ids)
        self._expected_until = time.monotonic() + _STARTUP_SECONDS
        self.changed.set()

    @contextmanager
    def awaited(self, device_ids: Set[str]) -> Iterator[None]:
        """While a pod waits for these, the end of their owners has to be seen at once."""
        self._awaited.append(device_ids)
        self._has_waiters.set()
        try:
            yield
        finally:
            self._awaited.remove(device_ids)

    async def run(self) -> None:
        await first_of(self._follow_kubelet(), self._follow_owners(), self._follow_awaited())

    async def _follow_kubelet(self) -> None:
        read_at = time.monotonic()
        while True:
            usage, interval = self._states.value.usage, self._settings.rescan_interval
            leaving = min(self._ours.values(), default=math.inf) < math.inf
            if (
                leaving
                or self.account.unknown
                or self.waits
                or usage.grants
                or usage.rival_offers
                or usage.rival_grants
                or usage.rival_claims
            ):
                interval = min(interval, _RIVAL_POLL_SECONDS)
            starting = time.monotonic() < self._expected_until and bool(self._unsettled())
            prompted = await self.changed.wait(
                _POD_POLL_SECONDS if starting else _RIVAL_POLL_SECONDS, SETTLE_SECONDS
            )
            if prompted or time.monotonic() > read_at + interval:
                read_at = time.monotonic()
                await self.read(everyone=not prompted)
            elif starting:
                await self._look_at_cgroups(self._unsettled() - self._ownership.gone)

    async def _follow_owners(self) -> None:
        """Only health and the reports hang on this; the gate looks for itself."""
        ownership = self._ownership
        while True:
            if pods := {owner.pod for owner in self._states.value.usage.owners} - ownership.gone:
                async with ownership.checked(pods=pods):
                    pass
            await asyncio.sleep(max(_POD_POLL_SECONDS, len(pods) / _OWNERS_PER_SECOND))

    async def _follow_awaited(self) -> None:
        while True:
            await self._has_waiters.wait()
            await asyncio.sleep(_AWAITED_POLL_SECONDS)
            if devices := set().union(*self._awaited):
                self._has_waiters.set()
                async with self._ownership.checked(devices):
                    pass

    def _unsettled(self) -> set[str]:
        """The pods that kubelet has named but we have not on record, or not yet seen running."""
        owners = self._ownership.ledger.owners
        settled = {
            o.pod
            for o in owners
            if o.settings
            and not o.presumed
            and o.admission
            and o.admission.was_empty <= o.admission.ran
        }
        return ({a.pod for a in self._assigned()} | {owner.pod for owner in owners}) - settled

    def _assigned(self) -> list[Assignment]:
        scan = self._hardware.latest
        host, ours = scan.inventory, scan.resources
        return [
            a
            for a in self.account.assignments
            if a.resource in ours or adoption.devices_of(a, host, ours)
        ]

    async def read(self, *, everyone: bool = True) -> None:
        waiting, before = set(self.waits), {each.pod for each in self.account.assignments}
        await self.read_account()
        # On some runtimes a pod's end shows in the checkpoint, and not in its cgroup.
        pods = self._unsettled() | before - {each.pod for each in self.account.assignments}
        if everyone:
            pods.update(owner.pod for owner in self._ownership.ledger.owners)
        await self._look_at_cgroups(pods)
        known = {owner.pod for owner in self._ownership.ledger.owners}
        self._existing = await in_thread(cgroups.pods, self._settings.machine, known)
        if self._existing is not None:
            self._end_waits(waiting - self._existing)

    async def read_account(self) -> accounts.KubeletAccount:
        began = time.monotonic()
        ours = {*self._hardware.latest.resources, *self._states.value.pools}
        # Kubelet takes a moment to see that we have left a resource, which is no rival's meanwhile.
        left = {name: min(at, began) for name, at in self._ours.items() if name not in ours}
        self._ours = {name: at for name, at in left.items() if at > began - _LEAVING_SECONDS}
        self._ours |= dict.fromkeys(ours, math.inf)
        account = await in_thread(accounts.read_kubelet, self._settings.machine, set(self._ours))
        behind = {a.pod for a in account.assignments if self.allocations.predates(a.pod, a.ids)}
        if behind:  # the names may be their successors'
            account = replace(
                account, pod_names={p: n for p, n in account.pod_names.items() if p not in behind}
            )
        if began > self._account_at:
            self._account_at = began
            self._accept(_with_last_known(account, self.account))
        return account

    def _accept(self, account: accounts.KubeletAccount) -> None:
        if account.assignments != self.account.assignments:
            self._expected_until = time.monotonic() + _STARTUP_SECONDS
        if account != self.account:
            self._on_change()
        self.account = account

    async def _look_at_cgroups(self, pods: Set[str]) -> None:
        """See who is gone, and take in the pods that run without having met the gate."""
        scan, ownership = self._hardware.latest, self._ownership
        host, ours, is_gated = scan.inventory, scan.resources, self.allocations.is_gated
        assigned = self._assigned()
        async with ownership.checked(pods=pods) as known:
            ungated = [a for a in assigned if a.pod in known.seen.cgroups and not is_gated(a)]
            owners = adoption.forget(adoption.adopt(ungated, known, host, ours), known.gone, host)
            owners = adoption.with_instances(owners, known.gone, host)
            await ownership.note(
                owners=accounts.with_names(owners, self.account),
                waiting=adoption.still_waiting(filter(is_gated, assigned), known),
                grants=adoption.still_open(self.open_grants(), known),
            )
            made = {p for p, c in known.seen.cgroups.items() if c.presence is not Presence.MISSING}
            named = {
                i for each in known.seen.checkpoint or () if each.pod in made for i in each.ids
            }
            self.allocations.handed_over(named & ownership.ledger.grants.keys())


def _with_last_known(
    now: accounts.KubeletAccount, last: accounts.KubeletAccount
) -> accounts.KubeletAccount:
    """Kubelet's pods run on while it is away, so what could not be read frees nothing."""
    if now.listed is None or now.unknown:
        now = replace(now, claimed_nodes={**last.claimed_nodes, **now.claimed_nodes})
    if now.unknown:
        now = replace(now, rival_grants=last.rival_grants | now.rival_grants)
    return replace(now, assignments=last.assignments) if now.is_checkpoint_failing else now
