"""A person's `retain` and `release`, given on the node or through the cluster."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from deviceplugin.core import datareasons, reasons, retention, tenancies, units
from deviceplugin.core.devices import Device
from deviceplugin.core.hostfacts import HostFacts
from deviceplugin.core.nodestate import NodeState
from deviceplugin.core.reasons import Refused
from deviceplugin.core.records import HoldKind, Tenancy
from deviceplugin.core.retention import Action, Order
from deviceplugin.node import facts
from deviceplugin.node.settings import Settings
from deviceplugin.store import history, locks
from deviceplugin.store.documents import Tenancies

_LOCK_SECONDS = 5
_EVENTS = {
    Action.RETAIN: ("retain", "for {}"),
    Action.KEEP_DATA: ("release", "with its data"),
    Action.ERASE: ("release", "to be erased"),
}


def targets(now: HostFacts, address: str, order: Order) -> list[Device]:
    """The devices that it would change. Raises Refused if it cannot be carried out."""
    host, state = now.state.inventory, now.state
    if not (device := host.devices.get(address)):
        raise Refused(reasons.no_such_device(address))
    keeping = [m for m in host.members(device) if m.id in state.rules or now.record(m.id).tenancy]
    found = [device] if order.action is Action.ERASE or device.is_storage else keeping or [device]
    problems = list(now.why_in_use(device)) if device.is_passed else []
    for each in found:
        own = replace(order, serial=order.serial if each is device else None)
        problems += filter(
            None, [retention.why_not_ordered(own, each, now.record(each.id).tenancy)]
        )
    if problems:
        raise Refused(*problems)
    return found


@contextmanager
def locked(settings: Settings, address: str) -> Iterator[HostFacts]:
    """It changes no hardware, so the unit's lock will do: the gate reads the record under that."""
    host = facts.look(settings, as_served=True).state.inventory
    lock = locks.Lock(settings.store, locks.of_units(units.of_all([address], host)))
    with lock.take(reasons.being_changed([address]), _LOCK_SECONDS):
        yield facts.look(settings, as_served=True)


def record(settings: Settings, now: HostFacts, address: str, order: Order) -> None:
    """Under the unit's lock."""
    host, moment, devices = now.state.inventory, time.time(), targets(now, address, order)
    owners = settings.store.ledger()[0].owners
    updates = {
        device.id: retention.ordered(
            order,
            device,
            host,
            now.record(device.id).tenancy,
            (owner.pod for owner in owners if device.id in owner.members),
            moment,
        )
        for device in devices
    }

    def changed(stored: Tenancies) -> Tenancies:
        past = tenancies.Past(stored.records, now=moment)
        found = tenancies.assess(past, host, now.state.rules, now.state.usage)
        aside = [t for t in found.aside if not tenancies.is_of_a_former_vf(t, devices[0], host)]
        return Tenancies(replace(found, aside=aside).records(updates))

    settings.store.edit(Tenancies, changed)
    for device in devices:
        before = now.record(device.id).tenancy
        whose = order.namespace or (before.namespace if before else None)
        event, detail = _EVENTS[order.action]
        history.note(
            settings.store, host, event, [device.id], order.by, detail.format(whose), whose
        )


def every_device(state: NodeState, *, clear: bool) -> list[str]:
    """Those that a quarantine of the whole node is about."""
    if clear:
        holds = (hold for each in state.usage.holds.values() for hold in each)
        return [hold.device for hold in holds if hold.kind is HoldKind.QUARANTINE]
    return [device.id for device in state.inventory.devices.values() if state.concerns(device)]


def doubt_free(settings: Settings, records: Iterable[Tenancy | None]) -> None:
    """For drives that go back to the host, which may write to them. A retention stays."""
    if free := {record.identity for record in records if record and record.is_free}:

        def changed(stored: Tenancies) -> Tenancies:
            doubt, now = datareasons.HOST_HAD_IT, time.time()
            return Tenancies(
                tuple(
                    replace(t, doubt=doubt, changed=now) if t.identity in free else t
                    for t in stored.records
                )
            )

        settings.store.edit(Tenancies, changed)


def retained_vfs(settings: Settings, pf: Device) -> list[int]:
    """The indexes of those that hold a tenant's data, whether or not they exist just now."""
    places = (t.identity.place for t in settings.store.load(Tenancies).records if not t.is_free)
    split = (place.rpartition("/virtfn") for place in places)
    return [int(index) for above, _, index in split if pf.is_storage and above == pf.path]
