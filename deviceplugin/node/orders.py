"""A person's `retain` and `release`, given on the node or through the cluster."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from deviceplugin.core import reasons
from deviceplugin.core.devices import devicereasons
from deviceplugin.core.devices.device import Device
from deviceplugin.core.handoff import holderreasons
from deviceplugin.core.holds import HoldKind
from deviceplugin.core.offers import kinds
from deviceplugin.core.reasons import Refused
from deviceplugin.core.retention import orders, retentionreasons, standing, visits
from deviceplugin.core.retention.evidence import DiskUse
from deviceplugin.core.retention.orders import Action, Order
from deviceplugin.core.retention.records import AbsentDevice, NodeRecords
from deviceplugin.core.retention.standing import StandingReader
from deviceplugin.core.state.history import Entry
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.host.devices import diskuse
from deviceplugin.node import facts, retention
from deviceplugin.node.settings import Settings
from deviceplugin.store import history, locks

_LOCK_SECONDS = 5
_EVENTS = {
    Action.RETAIN: ("retain", "for {}"),
    Action.KEEP_DATA: ("release", "with its data"),
    Action.ERASE: ("release", "to be erased"),
}


def targets(now: HostFacts, address: str, order: Order) -> list[Device]:
    """The devices that the order would change. Raises Refused if it cannot be carried out."""
    host, state = now.state.inventory, now.state
    if not (device := host.devices.get(address)):
        raise Refused(devicereasons.no_such_device(address))
    keeping = [m for m in host.members(device) if m.id in state.under_retention]
    found = [device] if order.action is Action.ERASE or device.is_storage else keeping or [device]
    problems = list(now.why_in_use(device)) if device.is_passed else []
    for each in found:
        own = replace(order, serial=order.serial if each is device else None)
        problems += filter(None, [orders.why_not_ordered(own, each, now.notes(each.id).standing)])
    if problems:
        raise Refused(*problems)
    return found


@contextmanager
def locked(settings: Settings, address: str) -> Iterator[HostFacts]:
    """An order changes no hardware, so the unit's lock will do: the gate takes that too."""
    host = facts.look(settings, as_served=True).state.inventory
    lock = locks.Lock(settings.store, locks.of_units(kinds.units_of([address], host)))
    with lock.take(holderreasons.being_changed([address]), _LOCK_SECONDS):
        yield facts.look(settings, as_served=True)


def record(settings: Settings, now: HostFacts, address: str, order: Order) -> None:
    """Carries out `retain` or `release`. The caller has the unit's lock."""
    host, situation, devices = now.state.inventory, now.situation, targets(now, address, order)

    def ordered(node: NodeRecords) -> NodeRecords:
        moment = time.time()
        uses = diskuse.of(settings.machine, (d for d in devices if d.is_storage and not d.vfio))
        # The person has seen the records with the owners taken in, but only `serve` stores those.
        as_seen = visits.with_users(node, host, situation.rules, situation.users, moment)
        reader = StandingReader(as_seen, host, situation.rules)
        for device in devices:
            before, use = reader.of(device), uses.get(device, DiskUse())
            if now.notes(device.id).standing and orders.is_outdated(order, before):
                raise Refused(reasons.changed_since(device.id))
            if not before.record:
                raise Refused(holderreasons.could_not_tell([device.id], "its PF cannot be read"))
            if use.use and order.action is Action.KEEP_DATA:
                raise Refused(retentionreasons.used_by_the_host(device.id, use.use))
            owners = [o.pod for o in situation.users.owners if device.id in o.members]
            node = orders.carried_out(
                order, node, device, host, before, owners=owners, host_writes=use.writes, now=moment
            )
        return node

    retention.edit(settings, situation, ordered)
    for device in devices:
        before = now.notes(device.id).standing
        whose = order.namespace or (before.data_of if before else None)
        event, detail = _EVENTS[order.action]
        if before and before.leftovers:
            detail += f"; dropped the leftover records {', '.join(before.leftovers)}"
        history.note(
            settings.store, host, event, [device.id], order.by, detail.format(whose), whose
        )


def forget(settings: Settings, now: HostFacts, absent: AbsentDevice, order: Order) -> None:
    """Drops the record of a device that has been sent back or destroyed."""
    record_id = absent.standing.record

    def without_it(node: NodeRecords) -> NodeRecords:
        still_absent = standing.absent_devices(node, now.state.inventory)
        current = next((a.standing for a in still_absent if a.standing.record == record_id), None)
        if current is None or orders.is_outdated(order, current):
            raise Refused(reasons.changed_since(f"the record {record_id}"))
        return orders.forgotten(node, record_id)

    retention.edit(settings, now.situation, without_it)
    data = absent.standing.retention
    entry = Entry("forget", record_id, absent.identity, time.time(), by=order.by)
    entry = replace(entry, detail=f"it was {data.state}", namespace=data.namespace or "")
    history.note_entries(settings.store, [entry])


def every_device(state: NodeState, *, clear: bool) -> list[str]:
    """The devices that a quarantine of the whole node is about."""
    if clear:
        holds = (hold for each in state.usage.holds.values() for hold in each)
        return [hold.device for hold in holds if hold.kind is HoldKind.QUARANTINE]
    return [device.id for device in state.inventory.devices.values() if state.concerns(device)]
