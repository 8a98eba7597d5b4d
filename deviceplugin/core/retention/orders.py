"""What a person can order about a device's data: `retain`, `release`, and `release --forget`."""

from collections.abc import Iterable
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.reasons import Reason, changed_since
from deviceplugin.core.retention import guessing, retentionreasons, standing, states, updates
from deviceplugin.core.retention.records import (
    AbsentDevice,
    DataState,
    NodeRecords,
    Standing,
    card_of,
)
from deviceplugin.core.retention.states import Happening, Trigger
from deviceplugin.core.selection.resources import EraseMethod


class Action(StrEnum):
    """What an order asks for: `retain`, or `release` with one of its options."""

    RETAIN = "retain"
    KEEP_DATA = "keep-data"
    """Free the device without erasing it."""
    ERASE = "erase"
    FORGET = "forget"
    """Drop the record of an absent device."""


_TRIGGERS = {
    Action.RETAIN: Trigger.ORDERED_RETAINED,
    Action.KEEP_DATA: Trigger.ORDERED_FREE,
    Action.ERASE: Trigger.ORDERED_ERASED,
}


class Order(Struct, frozen=True):
    """A person's order about a device's data, with what that person saw when giving it."""

    action: Action
    by: str
    """The order's author."""
    namespace: str | None = None
    """The namespace to retain the device for."""
    versions: frozenset[str] | None = None
    """The versions of the records that the author saw. None until a person has been asked."""
    serial: str | None = None
    """The serial that the author saw."""
    method: EraseMethod | None = None
    """How to erase. None leaves that to the drive's resource."""
    request: str | None = None
    """The ID of the request, if the order has come through the cluster."""


def is_outdated(order: Order, before: Standing | None) -> bool:
    """Whether the record has changed since the author saw it, or is another one altogether."""
    if order.versions is None or before is None:
        return False
    return before.version not in order.versions


def why_not_ordered(order: Order, device: Device, before: Standing | None) -> Reason | None:
    """Why the order cannot be carried out on this device. None if it can."""
    if is_outdated(order, before) or order.serial not in (None, device.serial):
        return changed_since(device.id)
    return retentionreasons.why_not_erasable(device) if order.action is Action.ERASE else None


def carried_out(
    order: Order,
    node: NodeRecords,
    device: Device,
    host: Inventory,
    before: Standing,
    *,
    owners: Iterable[str] = (),
    host_writes: int = 0,
    now: float = 0,
) -> NodeRecords:
    """The records after an order about a present device.

    The person has taken into account what has happened so far: the pods in `owners` that have had
    the device, and the `host_writes` sectors that the host has written to it.
    """
    event = Happening(
        _TRIGGERS[order.action],
        now,
        namespace=order.namespace,
        accounts_for=list(owners),
        by=order.by,
        method=order.method,
        request=order.request,
        host_writes=host_writes,
    )
    if card_of(device) in node.by_address:
        node = guessing.settle(node, card_of(device))
    node = updates.with_retention(node, device, host, states.after(before.retention, event))
    if device.vf_index is None:  # the person speaks of this drive, whichever it turns out to be
        node = node.with_records([replace(node.by_address[device.id], expected_serials=())])
    if standing.is_passed_whole(device):
        node = _with_children_ordered(node, device, event)
    return _without_suspect(node.without(before.leftovers), before.record)


def _with_children_ordered(node: NodeRecords, parent: Device, event: Happening) -> NodeRecords:
    """Applies an order about a PF or a USB controller to its children too.

    Whoever gets the parent now can write to its children, so their records are no longer true.
    """
    changed = [replace(node.by_address[parent.id], vfs={})]
    for disk in standing.usb_children(node, parent):
        ordered = states.after(disk.retention, event)
        # It is off the bus while its controller is passed.
        changed.append(disk.with_part(None, states.after(ordered, Happening(Trigger.LEFT))))
    return node.with_records(changed)


def _without_suspect(node: NodeRecords, record_id: str) -> NodeRecords:
    """Takes a device out of the `may_be` of each leftover record, after an order about it.

    A leftover that several devices might be is thus dropped by the order for the last of them.
    """
    return node.with_records(
        replace(record, may_be=tuple(other for other in record.may_be if other != record_id))
        for record in node.records
        if record_id in record.may_be
    )


def may_change_with_host(before: Standing) -> bool:
    """Whether the host's use of a drive could change its record. A guess may hide a free one."""
    return before.retention.state is not DataState.NEW and before.record != ""


def absent_by_name(absent: Iterable[AbsentDevice], typed: str) -> list[AbsentDevice]:
    """The absent devices that have this serial, or whose record has this ID."""
    return [
        device
        for device in absent
        if matches_typed_name(typed, device.standing.record, device.identity.serial)
    ]


def matches_typed_name(typed: str, record_id: str, serial: str | None) -> bool:
    """Whether what a person has typed is this record's ID or this serial, in any letter case."""
    return typed.strip().lower() in {record_id, serial.lower() if serial else None}


def forgotten(node: NodeRecords, part_id: str) -> NodeRecords:
    """The records without that of an absent device, or of a VF that does not exist.

    `part_id` is as `standing.part_id` gives it: a record's ID, and for a VF a dot and its index.
    """
    record_id, _, vf = part_id.partition(".")
    for guess in guessing.guesses(node):
        # Without a serial, the person cannot know that the record is no present drive's.
        named = (record for record in guess.candidates if record.id == record_id)
        if any(not node.has_telling_serial(record) for record in named):
            node = guessing.settle(node, guess.stand_ins[0].address)
    if not vf:
        return node.without([record_id])
    return node.with_records(
        replace(record, vfs={index: part for index, part in record.vfs.items() if index != int(vf)})
        for record in node.records
        if record.id == record_id
    )
