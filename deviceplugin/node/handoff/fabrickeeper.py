"""Has Fabric Manager activate a pod's NVLink partitions, and deactivate them once it is gone.

`core/fabric/changes.py` decides. This module gathers the facts for it, and makes the calls.

`lock` covers the whole board. The gate has it from before an activation until the pod is stored as
the owner, and `run` has it for each of its rounds. So no round can take a new partition for an idle
one. The ledger's lock is taken inside it, and never kept during a call, so a Fabric Manager that
hangs costs no other pod any time.

Two notes in the ledger keep the pods that do not take `lock` out of the way of a deactivation:

- `Owner.was_gone` is set before a gone pod's partition is touched. If that pod returns, it needs an
  activation like a new one, and does not pass as a restart.
- `Ledger.linked` has each GPU that may be in an active partition. A pod that has no `fabric` waits
  for such a GPU.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Set
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from deviceplugin.core.fabric import changes, fabricreasons
from deviceplugin.core.fabric.board import Board, FabricReport, LinkedGpus, Partition, resolve
from deviceplugin.core.fabric.changes import Changes
from deviceplugin.core.handoff import holderreasons, holders, ownership
from deviceplugin.core.handoff.holders import KnownHolders
from deviceplugin.core.handoff.verdicts import Linking
from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.core.selection.resources import Fabric
from deviceplugin.core.state import nvlink
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.host.fabric import client
from deviceplugin.host.fabric.client import Answer, Verb
from deviceplugin.host.io.threads import in_thread
from deviceplugin.logs import ProblemLog
from deviceplugin.look.settings import Settings
from deviceplugin.node.handoff.podwatch import PodWatch
from deviceplugin.node.handoff.processwatch import SCAN_SECONDS, ProcessWatch
from deviceplugin.node.hardware import HardwareWatch
from deviceplugin.node.ledger import LiveLedger
from deviceplugin.tasks import Latest

log = logging.getLogger(__name__)

_POLL_SECONDS = 5
"""Fabric Manager tells nobody of its restart, so it is asked this often."""
_RETRY_SECONDS = 1
_STUCK_SECONDS = client.CHANGE_SECONDS + 2
"""By then a child has ended itself, unless it is stuck in the kernel."""


class FabricKeeper:
    """Keeps the board's active partitions in step with the GPUs' holders."""

    def __init__(
        self,
        settings: Settings,
        states: Latest[NodeState],
        *,
        ledger: LiveLedger,
        hardware: HardwareWatch,
        pods: PodWatch,
        processes: ProcessWatch,
        on_report: Callable[[FabricReport | None], None],
    ) -> None:
        self._settings, self._states = settings, states
        self._ledger, self._hardware = ledger, hardware
        self._pods, self._processes = pods, processes
        self._on_report = on_report
        self._report = FabricReport()
        self._problems = ProblemLog("all is well with Fabric Manager again")
        self._last_call: asyncio.Task[Answer | Reason] | None = None
        self.lock = asyncio.Lock()

    @property
    def unreachable(self) -> Reason | None:
        """Why the last call has failed, if it has. `run` keeps trying."""
        return self._report.unreachable

    async def read(self, fabric: Fabric) -> None:
        """Asks for the list, and changes nothing."""
        with suppress(Refused):
            await self._ask(partial(client.list_partitions, fabric, self._settings.fabric_root))

    async def run(self) -> None:
        """Deactivates the partitions that nobody has any more, for as long as there is a fabric."""
        while True:
            state = self._states.value
            async with self.lock:
                if not (fabric := self._fabric()):
                    self._publish(FabricReport())
                    self._on_report(None)
                    return
                with suppress(Refused):  # the report has the reason
                    await self._tidy(fabric)
            is_in_trouble = self._report.unreachable or self._report.failures
            pause = _RETRY_SECONDS if is_in_trouble else _POLL_SECONDS
            await self._await_news(state, min(pause, self._settings.rescan_interval))

    async def _await_news(self, before: NodeState, within: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(within):
                async for state in self._states.follow():
                    if _what_matters(state) != _what_matters(before):
                        return

    async def _tidy(self, fabric: Fabric) -> None:
        """One round. Raises Refused if Fabric Manager gives no list."""
        await self._mark_gone(self._our_gpus() & _of_newly_gone(self._ledger))
        board = await self._list(fabric)
        # The state tells where a fresh look is worth it. Only that look can say "no holder".
        in_use = _held_in(self._states.value)
        suspects = changes.when_idle(board, in_use).deactivate
        held = await self._held({gpu for each in suspects for gpu in each.gpus})

        failures = []
        for partition in changes.when_idle(board, {*in_use, *held}).deactivate:
            if failure := await self._change(fabric, Verb.DEACTIVATE, partition):
                failures.append(failure)
        self._publish(replace(self._report, failures=tuple(failures)))

    async def activate(self, linking: Linking) -> Reason | None:
        """Activates a pod's partitions, or returns why it has to wait. The caller has `lock`.

        The hand-off rule has just found that the pod's own GPUs have no other holder.
        """
        assert self.lock.locked()
        fabric = self._fabric() or linking.fabric
        own = {gpu for gpus in linking.sets for gpu in gpus}
        try:
            board = await self._list(fabric, also_ours=own)
            neighbours = {gpu for each in board.active_on(own) for gpu in each.gpus} - own
            decided = changes.for_start(board, linking.sets, await self._held(neighbours))
            if isinstance(decided, Reason):
                return decided
            await self._mark_gone(own)
            return await self._carry_out(fabric, decided)
        except Refused as refusal:
            return refusal.reasons[0]

    async def _carry_out(self, fabric: Fabric, decided: Changes) -> Reason | None:
        """Makes the changes until one fails, and returns why that one has."""
        for partition in decided.deactivate:
            if failure := await self._change(fabric, Verb.DEACTIVATE, partition):
                return failure
        for partition in decided.activate:
            # On disk first, so that no crash leaves an active partition of which we know nothing.
            async with self._ledger.locked():
                linked = self._as_linked(fabric, self._linked_gpus() | partition.gpus)
                await self._ledger.commit(linked=linked)
            if failure := await self._change(fabric, Verb.ACTIVATE, partition):
                return failure
        return None

    def _fabric(self) -> Fabric | None:
        state = self._states.value
        return nvlink.settings(state.config, replace(state.usage, linked=self._linked()))

    def _our_gpus(self) -> set[str]:
        state = self._states.value
        usage = replace(state.usage, linked=self._linked())
        return nvlink.our_gpus(state.inventory, state.pools, usage)

    def _linked(self) -> LinkedGpus | None:
        return self._ledger.current.linked_in(self._states.value.inventory.boot_id)

    def _linked_gpus(self) -> set[str]:
        linked = self._linked()
        return set(linked.gpus if linked else ())

    def _as_linked(self, fabric: Fabric, gpus: Set[str]) -> LinkedGpus | None:
        boot_id = self._states.value.inventory.boot_id
        return LinkedGpus(boot_id, fabric, tuple(sorted(gpus))) if gpus else None

    async def _held(self, gpus: Set[str]) -> dict[str, Reason]:
        """Those of the GPUs that have a holder, by a fresh look. One that may have, counts too."""
        if not gpus:
            return {}
        unreadable = await self._mark_gone(gpus)
        began = time.monotonic()  # the scan has to follow the owners' end, as they may have forked
        await self._processes.scan_since(began, within=SCAN_SECONDS)

        scan, kubelet = self._processes.latest.value, self._pods.kubelet
        host = self._states.value.inventory
        unknown = unreadable or self._hardware.unknown or kubelet.unknown
        if unknown or scan.began < began:
            return dict.fromkeys(gpus, unknown or holderreasons.unfinished_look(gpus))
        ledger, gone = self._ledger.current, self._ledger.gone
        started = nvlink.let_in(ledger.owners, ledger.waiting)
        owners = (owner for owner in started if ownership.is_holder(owner, gone))
        known = KnownHolders(tuple(owners), scan.processes, kubelet.rival_claims(host))
        reasons = {gpu: known.of(gpu, host).reason for gpu in gpus}
        return {gpu: reason for gpu, reason in reasons.items() if reason}

    async def _mark_gone(self, gpus: Set[str]) -> Reason | None:
        """Looks at these GPUs' owners, and marks those that are gone. Returns why it could not."""
        if not gpus:
            return None
        scope = holders.scope(gpus, self._states.value.inventory)
        async with self._ledger.locked(scope) as known:
            await self._ledger.update(owners=ownership.with_gone_marked(known, scope))
            return known.unreadable

    async def _list(self, fabric: Fabric, also_ours: Set[str] = frozenset()) -> Board:
        root = self._settings.fabric_root
        answer = await self._ask(partial(client.list_partitions, fabric, root))
        return await self._note_linked(fabric, answer, also_ours)

    async def _change(self, fabric: Fabric, verb: Verb, partition: Partition) -> Reason | None:
        """Returns why Fabric Manager has not made the change. Raises Refused if it is silent."""
        root = self._settings.fabric_root
        answer = await self._ask(partial(client.change, fabric, root, verb, partition.id))
        await self._note_linked(fabric, answer, partition.gpus)
        if answer.why_unchanged:
            return fabricreasons.change_failed(verb, partition, answer.why_unchanged)
        gpus = ", ".join(sorted(partition.gpus))
        log.info("%sd NVLink partition %d (%s)", verb, partition.id, gpus)
        return None

    async def _note_linked(self, fabric: Fabric, answer: Answer, also_ours: Set[str]) -> Board:
        """Brings the ledger's `linked` up to a fresh list, and returns that list's board."""
        board = resolve(answer.listed, fabric, self._our_gpus() | also_ours)
        async with self._ledger.locked():
            before = self._linked_gpus()
            gpus: set[str] = set()
            for partition in board.partitions:
                if partition.is_active:
                    gpus |= partition.gpus if partition.is_ours else partition.gpus & before
            await self._ledger.update(linked=self._as_linked(fabric, gpus))
        return board

    async def _ask(self, call: Callable[[], Answer]) -> Answer:
        """Makes a call after any earlier one, and raises Refused if it gives no list.

        A call goes on when its caller is cancelled, as the gate is at its deadline. It must not
        overtake a later one, or a late deactivation could land under a new pod.
        """
        try:
            async with asyncio.timeout(_STUCK_SECONDS):
                if self._last_call:
                    await asyncio.wait([self._last_call])
            self._last_call = asyncio.create_task(in_thread(_outcome_of, call))
            outcome = await asyncio.wait_for(asyncio.shield(self._last_call), _STUCK_SECONDS)
        except TimeoutError:
            outcome = fabricreasons.misbehaves("has not answered, and the call cannot be ended")
        if isinstance(outcome, Reason):
            self._publish(replace(self._report, unreachable=outcome))
            raise Refused(outcome)
        self._publish(replace(self._report, listed=outcome.listed, unreachable=None))
        return outcome

    def _publish(self, report: FabricReport) -> None:
        self._problems.report(report.unreachable or next(iter(report.failures), None))
        if report != self._report:
            self._report = report
            self._on_report(report)


def _outcome_of(call: Callable[[], Answer]) -> Answer | Reason:
    """The call's answer or refusal, as a value: nobody may be left to take an exception."""
    try:
        return call()
    except Refused as refusal:
        return refusal.reasons[0]


def _of_newly_gone(ledger: LiveLedger) -> set[str]:
    """The devices of the owners that were last seen to be gone, and are not marked so yet."""
    owners = (o for o in ledger.current.owners if not ownership.is_holder(o, ledger.gone))
    return {device_id for owner in owners if not owner.was_gone for device_id in owner.given}


def _held_in(state: NodeState) -> set[str]:
    usage = state.usage
    owned = (i for owner in nvlink.let_in(usage.owners, usage.waiting) for i in owner.members)
    return {*owned, *usage.processes, *usage.rival_claims}


def _what_matters(state: NodeState) -> object:
    """All of a state on which a round depends, so that other news costs no call."""
    ours = nvlink.our_gpus(state.inventory, state.pools, state.usage)
    return nvlink.settings(state.config, state.usage), ours, ours & _held_in(state)
