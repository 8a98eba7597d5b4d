"""Carries out a person's `retain` and `release`, given on the node or through the cluster.

However many devices are ordered at once, they take one lock, one look at the host and one write.
Each order is still judged by itself, so one that is refused does not stop the others.
"""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from deviceplugin.core import names, reasons
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.handoff import holderreasons
from deviceplugin.core.handoff.holders import KnownHolders
from deviceplugin.core.offers import kinds
from deviceplugin.core.reasons import Refused
from deviceplugin.core.retention import orders, retentionreasons, standing, visits
from deviceplugin.core.retention.evidence import DiskUse
from deviceplugin.core.retention.orders import Action, Order
from deviceplugin.core.retention.records import AbsentDevice, NodeRecords, Standing
from deviceplugin.core.retention.standing import StandingReader
from deviceplugin.core.state.history import Entry
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.host.devices import diskuse
from deviceplugin.look import facts, retention
from deviceplugin.look.retention import OutdatedLook
from deviceplugin.look.settings import Settings
from deviceplugin.store import history, locks, seen
from deviceplugin.store.directory import Store

_LOCK_SECONDS = 5


def targets(now: HostFacts, address: str, order: Order) -> list[Device]:
    """The devices that an order for this address would change.

    Raises Refused if the device is missing, may be in use, has changed since the order's author saw
    it, or is to be erased and cannot be. A pod that still waits at the gate is no obstacle.
    """
    host = now.state.inventory
    if not (device := host.devices.get(address)):
        raise Refused(now.why_missing(address))
    found = [device]
    if order.action is not Action.ERASE and not device.is_storage:
        # The person means whatever is retained in that unit, such as the GPU of this audio device.
        found = [m for m in host.members(device) if m.id in now.state.under_retention] or found
    problems = list(now.why_held_past_gate(device)) if device.can_be_opened else []
    for each in found:
        its_order = order if each is device else replace(order, serial=None)
        if problem := orders.why_not_ordered(its_order, each, now.notes(each.id).standing):
            problems.append(problem)
    if problems:
        raise Refused(*problems)
    return found


@contextmanager
def locked(settings: Settings, addresses: Collection[str], host: Inventory) -> Iterator[HostFacts]:
    """Takes the locks of these devices' units, as `host` has them, and yields a fresh look.

    An order changes no hardware, so those locks are enough: the gate takes them too.
    """
    wanted = locks.of_units(kinds.units_of(addresses, host))
    busy = holderreasons.being_changed(addresses)
    with locks.Lock(settings.store, wanted).take(busy, _LOCK_SECONDS):
        now = facts.look(settings, as_served=True)
        for device in now.state.inventory.present(addresses):
            if not locks.of_units(kinds.units_of([device.id], now.state.inventory)) <= wanted:
                raise OutdatedLook(reasons.changed_since(device.id))
        yield now


def carry_out(settings: Settings, now: HostFacts, address: str, order: Order) -> None:
    """Carries out one order, or raises Refused. The caller has the unit's lock."""
    if refusals := carry_out_all(settings, now, {address: order}):
        raise refusals[address]


def carry_out_all(
    settings: Settings, now: HostFacts, ordered: Mapping[str, Order]
) -> dict[str, Refused]:
    """Carries out the order for each address, and returns those that were refused, with the cause.

    The caller has the units' locks. Raises Refused if the records cannot be written.
    """
    refusals: dict[str, Refused] = {}
    devices: dict[str, list[Device]] = {}
    for address, order in ordered.items():
        try:
            devices[address] = targets(now, address, order)
        except Refused as refusal:
            refusals[address] = refusal
    if not devices:
        return refusals

    def with_orders(node: NodeRecords) -> NodeRecords:
        on_host = [d for each in devices.values() for d in each if d.is_storage and not d.vfio]
        changing = _OrderedRecords(now, node, diskuse.of(settings.machine, on_host))
        for address, each in devices.items():
            try:
                changing.add(ordered[address], each)
            except Refused as refusal:
                refusals[address] = refusal
        return changing.records

    retention.edit(settings, now.situation, with_orders)
    done = [(d, ordered[i]) for i, each in devices.items() if i not in refusals for d in each]
    if done:
        history.note_entries(settings.store, [_entry(now, d.id, order) for d, order in done])
    return refusals


class _OrderedRecords:
    """The records of retention while one order after another is applied to them."""

    def __init__(
        self, now: HostFacts, records: NodeRecords, uses: Mapping[Device, DiskUse]
    ) -> None:
        self._now, self._host, self._uses = now, now.state.inventory, uses
        self._moment = time.time()
        self._owners = KnownHolders(tuple(now.users.owners)).owners_by_device
        self.records = records
        # A person sees the records with the owners taken in, but only `serve` may store them so.
        self._as_seen = visits.with_users(
            records, self._host, now.state.rules, now.users, self._moment
        )

    def add(self, order: Order, devices: Sequence[Device]) -> None:
        """Applies the order to all of these devices, or raises Refused and applies it to none."""
        reader = StandingReader(self._as_seen, self._host, self._now.state.rules)
        standings = {device: reader.of(device) for device in devices}
        for device, before in standings.items():
            self._check(order, device, before)
        for device, before in standings.items():
            is_seen_as_stored = self._as_seen is self.records
            self.records = self._applied(order, self.records, device, before)
            if is_seen_as_stored:
                self._as_seen = self.records
            else:
                self._as_seen = self._applied(order, self._as_seen, device, before)

    def _check(self, order: Order, device: Device, before: Standing) -> None:
        """Raises Refused unless the order still fits, now that the records are read under lock.

        A drive that the host uses cannot be released with its data, since it would not stay free.
        """
        # A device that had no standing to show has no version in the order.
        if self._now.notes(device.id).standing and orders.is_outdated(order, before):
            raise Refused(reasons.changed_since(device.id))
        if not before.record:  # only a VF that cannot be placed in its PF's record has no ID
            raise Refused(holderreasons.could_not_tell([device.id], "its PF cannot be read"))
        use = self._uses.get(device, DiskUse()).use
        if use and order.action is Action.KEEP_DATA:
            raise Refused(retentionreasons.used_by_the_host(device.id, use))

    def _applied(
        self, order: Order, node: NodeRecords, device: Device, before: Standing
    ) -> NodeRecords:
        return orders.carried_out(
            order,
            node,
            device,
            self._host,
            before,
            owners=[owner.pod for owner in self._owners.get(device.id, ())],
            host_writes=self._uses.get(device, DiskUse()).writes,
            now=self._moment,
        )


def _entry(now: HostFacts, device_id: str, order: Order) -> Entry:
    """The history's entry for an order that has been carried out."""
    before = now.notes(device_id).standing
    whose = order.namespace or (before.data_of if before else None)
    event, detail = {
        Action.RETAIN: ("retain", f"for {whose}"),
        Action.KEEP_DATA: ("release", "with its data"),
        Action.ERASE: ("release", "to be erased"),
    }[order.action]
    if before and before.leftovers:
        detail += f"; dropped the leftover records {', '.join(before.leftovers)}"
    return history.entry(now.state.inventory, event, device_id, order.by, detail, whose)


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
    entry = Entry(
        "forget",
        record_id,
        absent.identity,
        time.time(),
        by=order.by,
        detail=f"it was {data.state}",
        namespace=data.namespace or "",
        is_drive=True,
    )
    history.note_entries(settings.store, [entry])


def every_device(store: Store, state: NodeState, *, clear: bool) -> list[str]:
    """The devices that a quarantine of the whole node is about, or that its clearing is about.

    Absent devices count, since work on a node often brings one back. A lost mdev seldom returns.
    """
    if clear:
        return state.usage.quarantined()
    host = state.inventory
    present = [device.id for device in host.devices.values() if state.concerns(device)]
    return present + [i for i in seen.absent(store, host) if not names.UUID.fullmatch(i)]
