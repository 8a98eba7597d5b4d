"""Carries out people's requests on this node: quarantines, assignments, and orders about data."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from deviceplugin.cluster import cards
from deviceplugin.config.errors import ConfigError
from deviceplugin.core import names, reasons
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.handoff import holderreasons
from deviceplugin.core.holds import HoldKind
from deviceplugin.core.offers import kinds
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.retention.orders import Action, Order
from deviceplugin.core.selection.resources import EraseMethod
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.fleet.requests import EVERY_DEVICE, NodeRequest, holds_version
from deviceplugin.look import facts, orders
from deviceplugin.look.retention import OutdatedLook
from deviceplugin.look.settings import Settings
from deviceplugin.store import locks, quarantine
from deviceplugin.store.locks import Locked

Errors = dict[str, Exception]
"""Why each request has not been carried out, by the device that it names."""

_FAILURES = Refused, ValueError, ConfigError, OSError
_NO_ERASER = Reason(
    Cause.UNREADABLE,
    "`prepare --watch`, which erases, is not running",
    "set `prepare.watch: true` in the chart",
)


def apply(
    settings: Settings, state: NodeState, kind: str, requests: Mapping[str, NodeRequest]
) -> Errors:
    """Carries out requests of one kind, and returns the errors of those that it could not."""
    if kind == "assign":
        return _assign(settings, requests)
    errors: Errors = {}
    batch: dict[str, tuple[str, Order]] = {}
    for device, request in requests.items():
        with _noting_failure(errors, device):
            if kind == "quarantine":
                _quarantine(settings, state, device, request)
                continue
            order = _order(kind, request)
            if order.action is Action.FORGET:
                _forget(settings, device, order)
                continue
            address = _address(device, request, state.inventory)
            _check_can_begin(settings, state.inventory, address, order)
            if address in batch:
                raise Locked(holderreasons.being_changed([address]))  # its turn comes next time
            batch[address] = device, order
    if batch:
        errors |= _order_all(settings, state.inventory, batch)
    return errors


def is_transient(error: Exception, request: NodeRequest) -> bool:
    """Whether a request that has met this error is worth another try."""
    if request.pod:
        return False  # the controller had better choose another card
    if isinstance(error, Locked | OutdatedLook):
        return True
    passing = Cause.UNWRITABLE, Cause.UNREADABLE
    return isinstance(error, Refused) and error.reasons[0].cause in passing


def author(request: NodeRequest) -> str:
    return names.printable(request.by or "somebody, through the cluster")


@contextmanager
def _noting_failure(errors: Errors, *devices: str) -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        errors.update(dict.fromkeys(devices, error))


def _address(device: str, request: NodeRequest, host: Inventory) -> str:
    """Where the request's device is now. A request can outlast a reboot that has moved it."""
    address = names.parse_device_id(device)
    if moved := host.by_place.get(request.path or ""):
        return moved.id
    if request.path and address in host.devices:
        raise Refused(reasons.changed_since(address))
    return address


def _assign(settings: Settings, requests: Mapping[str, NodeRequest]) -> Errors:
    """Carries out requests about cards. Those with one ID are for one pod, which needs them all."""
    errors: Errors = {}
    by_id: dict[str, dict[str, NodeRequest]] = {}
    for card, request in requests.items():
        by_id.setdefault(request.id, {})[card] = request
    for together in by_id.values():
        with _noting_failure(errors, *together):
            cards.apply_together(settings, together, author(next(iter(together.values()))))
    return errors


def _quarantine(settings: Settings, state: NodeState, device: str, request: NodeRequest) -> None:
    if request.clear == bool(request.reason):
        raise ValueError("expected either a reason or `clear: true`")
    host = state.inventory
    if device == EVERY_DEVICE:
        addresses = orders.every_device(settings.store, state, clear=request.clear)
    else:
        addresses = [_address(device, request, host)]
    if request.reason:
        quarantine.impose(settings.store, host, addresses, request.reason, author(request))
        return

    # A request to clear must lift nothing that its author has not seen.
    seen_devices = state.usage.holds if device == EVERY_DEVICE else addresses
    holds = [hold for i in seen_devices for hold in state.usage.holds.get(i, ())]
    if request.version not in (None, holds_version(holds)):
        raise Refused(reasons.changed_since(device))
    for hold in holds:
        is_newer_fault = hold.kind is HoldKind.FAULT and (hold.since or 0) > (request.seen or 0)
        if is_newer_fault and hold.device in addresses:
            raise Refused(reasons.changed_since(hold.device))
    quarantine.lift(settings.store, host, addresses, author(request), request.seen)


def _order(kind: str, request: NodeRequest) -> Order:
    """The order that a `retention` or `erase` request means. Raises ValueError if it is malformed.

    `version` lists the versions of the records that the author saw. The order is later refused if
    the device's record has none of them, or if the device has another serial.
    """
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
    (action,) = actions
    namespace = names.parse_namespace(request.retain_for or "") if action is Action.RETAIN else None
    method = EraseMethod(request.method) if request.method else None
    versions = frozenset(request.version.split(","))
    return Order(action, author(request), namespace, versions, request.serial, method, request.id)


def _forget(settings: Settings, record_id: str, order: Order) -> None:
    now = facts.look(settings, as_served=True)
    for absent in now.state.usage.absent:
        if absent.standing.record == record_id:
            orders.forget(settings, now, absent, order)
            return
    raise Refused(reasons.changed_since(f"the record {record_id}"))


def _check_can_begin(settings: Settings, host: Inventory, address: str, order: Order) -> None:
    """Raises if the order would have to wait: for the eraser to start, or for its unit's lock.

    The batch takes all its locks together, so one drive's long erase would hold up every order.
    """
    if order.action is Action.ERASE and not locks.is_taken(settings.store, locks.PREPARE):
        raise Refused(_NO_ERASER)
    (unit_lock,) = locks.of_units([kinds.unit_of(address, host)])
    if locks.is_taken(settings.store, unit_lock):
        raise Locked(holderreasons.being_changed([address]))


def _order_all(
    settings: Settings, host: Inventory, batch: Mapping[str, tuple[str, Order]]
) -> Errors:
    """Carries out a batch of orders with one look at the host, and returns the errors.

    `batch` maps a device's present address to its name in the request, and to its order. A refusal
    of one order stops no other, but a failure to lock, look or write is the error of them all.
    An erase is only recorded as due here, and `prepare --watch` does it.
    """
    errors: Errors = {}
    named = {address: device for address, (device, _) in batch.items()}
    ordered = {address: order for address, (_, order) in batch.items()}
    with _noting_failure(errors, *named.values()), orders.locked(settings, batch, host) as now:
        for address, refusal in orders.carry_out_all(settings, now, ordered).items():
            errors[named[address]] = refusal
    return errors
