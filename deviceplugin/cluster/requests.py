"""What comes in from the cluster: the node's labels, and people's requests.

The node's own records stay the one authority. A request is applied once, and its absence means
nothing. One that cannot be applied just now stays open, and is tried again.
"""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from deviceplugin.config.errors import ConfigError
from deviceplugin.core import names, reasons
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.handoff import holderreasons
from deviceplugin.core.holds import HoldKind
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.retention.orders import Action, Order
from deviceplugin.fleet.nodereport import Acknowledgement, AsOf, Progress
from deviceplugin.fleet.requests import EVERY_DEVICE, KINDS, NodeRequest, NodeSpec, holds_version
from deviceplugin.kube.client import Json, translated
from deviceplugin.node import facts, orders
from deviceplugin.node.reconciler import Node
from deviceplugin.node.tasks import in_thread
from deviceplugin.store import locks, quarantine
from deviceplugin.store.documents import FromCluster

log = logging.getLogger(__name__)

_REMEMBERED = 1024
_PASSING = Cause.UNWRITABLE, Cause.UNREADABLE
_NO_ERASER = Reason(
    Cause.UNREADABLE, "`prepare --watch`, which erases, is not running", "set `prepare.watch: true`"
)


class Requests:
    def __init__(self, node: Node) -> None:
        self._node, self._store = node, node.settings.store
        self._lock = asyncio.Lock()
        self._known = self._store.peek(FromCluster)
        self.progress = Progress()

    @property
    def is_open(self) -> bool:
        return any(each.open for kind in KINDS for each in getattr(self.progress, kind).values())

    async def relabel(self, labels: Mapping[str, str]) -> None:
        self._node.relabel(labels)
        await self._remember(labels=labels)

    async def apply(self, body: Json) -> None:
        with translated():
            spec, status = (
                msgspec.convert(body.get("spec") or {}, NodeSpec),
                body.get("status") or {},
            )
        stored, as_of = Progress(), AsOf()
        with suppress(msgspec.ValidationError):  # it is another release's, and will be replaced
            stored = msgspec.convert(status, Progress)
            as_of = msgspec.convert(status.get("asOf", {}), AsOf)
        answers: dict[str, dict[str, Acknowledgement]] = {kind: {} for kind in KINDS}
        applied = self._known.applied
        for kind in KINDS:
            earlier = {**getattr(stored, kind), **getattr(self.progress, kind)}
            for device, request in getattr(spec, kind).items():
                answer = earlier.get(device)
                if not answer or answer.id != request.id:
                    # A quarantine that names no state was asked for while this report stood.
                    answer = Acknowledgement(request.id, open=True, seen=as_of.holds)
                if answer.open:
                    request = (
                        replace(request, seen=answer.seen) if request.seen is None else request
                    )
                    answer = await self._try(kind, device, request)
                answers[kind][device] = answer
        if self._known.applied is not applied:
            await self._node.refresh()  # so that the report which confirms it also shows it
        self.progress = Progress(**answers)

    async def _try(self, kind: str, device: str, request: NodeRequest) -> Acknowledgement:
        key, error = f"{device} {request.id}", ""
        if f"{key} refused" in self._known.applied:
            return Acknowledgement(request.id, "it was refused when it first came")
        if key in self._known.applied:
            return Acknowledgement(request.id)
        try:
            await in_thread(self._change, kind, device, request)
        except (Refused, ValueError, ConfigError, OSError) as refusal:
            error = names.printable(str(refusal))
            if isinstance(refusal, Refused) and _will_pass(refusal.reasons[0], device):
                return Acknowledgement(request.id, error, open=True, seen=request.seen or 0)
        log.info("%s of %s, asked for by %s: %s", kind, device, _author(request), error or "done")
        await self._remember(
            applied=(*self._known.applied, key + " refused" * bool(error))[-_REMEMBERED:]
        )
        return Acknowledgement(request.id, error)

    def _change(self, kind: str, device: str, request: NodeRequest) -> None:
        if kind == "quarantine":
            self._quarantine(device, request)
            return
        order, settings = _order(kind, request), self._node.settings
        if order.action is Action.ERASE and not locks.is_taken(self._store, locks.PREPARE):
            raise Refused(_NO_ERASER)
        if order.action is Action.FORGET:
            now = facts.look(settings, as_served=True)
            absent = [each for each in now.state.usage.absent if each.standing.record == device]
            if not absent:
                raise Refused(reasons.changed_since(f"the record {device}"))
            orders.forget(settings, now, absent[0], order)
            return
        address = _address(device, request, self._node.state.inventory)
        with orders.locked(settings, address) as now:
            orders.record(settings, now, address, order)

    def _quarantine(self, device: str, request: NodeRequest) -> None:
        if request.clear == bool(request.reason):
            raise ValueError("expected either a reason or `clear: true`")
        state, by = self._node.state, _author(request)
        host = state.inventory
        every = orders.every_device(state, clear=request.clear) if device == EVERY_DEVICE else None
        addresses = [_address(device, request, host)] if every is None else every
        if request.reason:
            quarantine.impose(self._store, host, addresses, request.reason, by)
            return
        held = state.usage.holds if device == EVERY_DEVICE else addresses
        holds = [hold for i in held for hold in state.usage.holds.get(i, ())]
        if request.version not in (None, holds_version(holds)):
            raise Refused(reasons.changed_since(device))
        for hold in (hold for hold in holds if hold.device in addresses):
            if hold.kind is HoldKind.FAULT and (hold.since or 0) > (request.seen or 0):
                raise Refused(reasons.changed_since(hold.device))
        quarantine.lift(self._store, host, addresses, by, request.seen)

    async def _remember(self, **changes: object) -> None:
        async with self._lock:
            self._known = replace(self._known, **changes)
            await in_thread(self._store.offer, self._known)


def _order(kind: str, request: NodeRequest) -> Order:
    if request.version is None:
        raise ValueError("it names no `version`; ask anew with the `kubectl vfio` of this release")
    given = {
        Action.RETAIN: bool(request.retain_for),
        Action.KEEP_DATA: request.keep_data,
        Action.FORGET: request.forget,
    }
    actions = [Action.ERASE] if kind == "erase" else [a for a, is_set in given.items() if is_set]
    if len(actions) != 1:
        raise ValueError("expected either `retainFor`, `keepData: true` or `forget: true`")
    is_retain = actions[0] is Action.RETAIN
    namespace = names.parse_namespace(request.retain_for or "") if is_retain else None
    versions = frozenset(request.version.split(","))
    return Order(actions[0], _author(request), namespace, versions, request.serial)


def _author(request: NodeRequest) -> str:
    return names.printable(request.by or "somebody, through the cluster")


def _will_pass(reason: Reason, device: str) -> bool:
    return reason.cause in _PASSING or reason == holderreasons.being_changed([device])


def _address(device: str, request: NodeRequest, host: Inventory) -> str:
    """A request can outlast a reboot, after which its device may have another address."""
    address = names.parse_device_id(device)
    if moved := host.by_place.get(request.path or ""):
        return moved.id
    if request.path and address in host.devices:
        raise Refused(reasons.changed_since(address))
    return address
