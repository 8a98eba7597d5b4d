"""The records as 0.3.0 reads them, so that a rollback keeps both promises.

0.3.0 knows one list of records. It takes one with no namespace and no doubt for free, and
it erases on weaker evidence than we do. So we keep our own records elsewhere, and export to that
list what 0.3.0 needs in order to withhold all that we withhold, and to erase nothing. A loan is
exported as a plain retention, and a new drive not at all. All else that we withhold gets a doubt.
"""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.retention import retentionreasons, states
from deviceplugin.core.retention.records import (
    Caution,
    DataState,
    DeviceKind,
    Doubt,
    NodeRecords,
    Record,
    Retention,
    Standing,
)
from deviceplugin.core.retention.standing import Standings


class Erasure(Struct, frozen=True, omit_defaults=True):
    """0.3.0's consent to an erase. It stays in the file after it has lapsed."""

    serial: str
    binding: str
    """The boot and the binding to VFIO for which the consent is valid."""
    by: str | None = None
    due: bool = False
    progress: str | None = None
    failure: str | None = None


class ExportedRecord(Struct, frozen=True, rename="camel", omit_defaults=True):
    """0.3.0's record of one device or VF, which that release calls a tenancy."""

    identity: Identity
    instance: str
    namespace: str | None = None
    namespace_uid: str | None = None
    doubt: str | None = None
    erasure: Erasure | None = None
    pod: str | None = None
    accounted: tuple[str, ...] = ()
    left: bool = False
    """The device is no longer on the bus."""
    until_reboot: bool = False
    served: bool = False
    by: str | None = None
    since: float = 0
    changed: float = 0


def with_cautions(node: NodeRecords, host: Inventory, standings: Standings) -> NodeRecords:
    """Notes the devices that 0.3.0 would hand out if it saw only their own records."""
    cautions = []
    for device_id, standing in standings.items():
        device = host.devices[device_id]
        if why := _caution_about(device, standing, node, host):
            place = Identity(device.path or device.id, device.model)
            cautions.append(Caution(place, host.instance(device), why))
    return replace(node, cautions=tuple(cautions))


def _caution_about(
    device: Device, standing: Standing, node: NodeRecords, host: Inventory
) -> str | None:
    """Why we withhold a device that 0.3.0 would hand out. None if 0.3.0 needs no caution."""
    if standing.needs_serial:
        return standing.needs_serial
    own, effective = node.retention_of(device), standing.retention
    if effective.holds_data and states.gist(effective) != states.gist(own):
        return retentionreasons.why_unknown(Retention(doubt=Doubt.CHILDREN))
    if effective.state is not DataState.NEW or standing.is_open or standing.kept_for:
        return None
    # 0.3.0 withholds a drive with no record too, unless one of these three misleads it.
    has_neighbours_policy = device.id in host.in_shared_groups
    has_shared_serial = device.serial in node.shared_serials
    has_former_owner = bool(own.accounted)
    if has_neighbours_policy or has_shared_serial or has_former_owner:
        return retentionreasons.why_unknown(effective)
    return None


def exported(node: NodeRecords) -> tuple[ExportedRecord, ...]:
    """The whole list that 0.3.0 reads."""
    return tuple(entry for entries in exported_by_id(node).values() for entry in entries)


def exported_by_id(node: NodeRecords) -> dict[str | None, list[ExportedRecord]]:
    """The entries of 0.3.0's list, by the ID of the record that each comes from.

    Under None are the cautions about devices that have no entry of their own.
    """
    cautions = {(caution.identity.place, caution.instance): caution for caution in node.cautions}
    found: dict[str | None, list[ExportedRecord]] = {}
    for record in node.records:
        found[record.id] = []
        for entry in _entries_of(record, node):
            key = entry.identity.place, entry.instance
            if not entry.left and (caution := cautions.pop(key, None)):
                entry = replace(entry, doubt=entry.doubt or caution.why)
            found[record.id].append(entry)
    found[None] = [
        ExportedRecord(caution.identity, caution.instance, doubt=caution.why, served=True)
        for caution in cautions.values()
    ]
    return found


def _entries_of(record: Record, node: NodeRecords) -> Iterator[ExportedRecord]:
    """The entries for one record: the device's own and one for each VF, unless that is new."""
    # 0.3.0 follows any serial, so it gets only those that we would follow.
    is_followed = node.has_telling_serial(record) and record.kind is not DeviceKind.CONTROLLER
    card = replace(record.identity, serial=record.identity.serial if is_followed else None)
    for vf, retention in record.parts():
        if retention.state is DataState.NEW:
            continue
        known = card
        if vf is not None:
            known = Identity(f"{card.place}/virtfn{vf}", record.vf_model, card.serial)
        is_plain = retention.state in (DataState.FREE, DataState.RETAINED, DataState.LENT)
        yield ExportedRecord(
            known,
            record.instance,
            namespace=retention.namespace,
            namespace_uid=retention.namespace_uid,
            doubt=None if is_plain else retentionreasons.why_unknown(retention),
            pod=retention.pod,
            accounted=retention.accounted,
            left=not record.is_here,
            until_reboot=retention.until_reboot,
            served=True,
            by=retention.by,
            since=retention.since,
            changed=retention.since,
        )
