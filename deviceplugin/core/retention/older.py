"""Opens what earlier releases have stored, after an upgrade or on the way back from a rollback.

0.3.0 keeps one list, whose entries are `ExportedRecord`s. When it has written that list, we import
each entry that differs from what `export` gave it: 0.3.0's version wins. Consent that 0.3.0 kept
after it had lapsed is not imported.

0.2.0 knows no retention at all. It leaves only the ledger's owners.
"""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import names
from deviceplugin.core.devices import identity
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.identity import Identity, Likeness
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.pods.owners import Owner
from deviceplugin.core.retention import (
    export,
    guessing,
    matching,
    policies,
    retentionreasons,
    states,
    updates,
)
from deviceplugin.core.retention.export import ExportedRecord
from deviceplugin.core.retention.records import (
    DataState,
    DeviceKind,
    Doubt,
    Loan,
    NodeRecords,
    Record,
    Retention,
    Standing,
    Whereabouts,
    card_of,
)
from deviceplugin.core.retention.states import Happening, Trigger
from deviceplugin.core.selection.resources import Api, Config, Policy


class Predecessor(Struct, frozen=True):
    """What the release before us has left, apart from its records of retention."""

    owners: Sequence[Owner] = ()
    config: Config = Config()
    """The last configuration that the release accepted."""
    knew_no_retention: bool = False
    """The release was one without retention, such as 0.2.0."""


def imported(
    ours: NodeRecords, theirs: Sequence[ExportedRecord], host: Inventory, predecessor: Predecessor
) -> NodeRecords:
    """Our records, with all that 0.3.0 has stored or changed. `theirs` is 0.3.0's list."""
    by_id = export.exported_by_id(ours)
    as_exported = {entry for entries in by_id.values() for entry in entries}
    to_import = [entry for entry in theirs if entry not in as_exported]

    def is_outdated(record: Record) -> bool:
        is_intact = set(by_id[record.id]).issubset(theirs)
        return not is_intact or any(_is_about(entry, record) for entry in to_import)

    outdated = [record for record in ours.records if is_outdated(record)]
    # An outdated record is built anew, so its unchanged entries have to be imported too.
    to_import += [entry for record in outdated for entry in by_id[record.id] if entry in theirs]
    node = ours
    for record in outdated:
        if record.is_here:  # 0.3.0 may have let pods onto a drive that we had only guessed
            node = guessing.settle(node, record.address)
    node = node.without(record.id for record in outdated)

    is_same_boot = node.boot_id == host.boot_id
    node = node if is_same_boot else matching.after_reboot(node, host.boot_id)
    # PFs come first, since a VF's entry goes into its PF's record.
    for entry in sorted(to_import, key=lambda entry: entry.identity.is_vf):
        node = _with_entry(node, entry, host, predecessor)

    # 0.3.0 kept no record of new drives, so one without a record may have come under its eyes.
    saw_changes = is_same_boot or any(
        entry.left or _is_of_this_boot(entry, host) for entry in theirs
    )
    return _with_unrecorded_drives(node, host, saw_changes)


def _with_unrecorded_drives(node: NodeRecords, host: Inventory, saw_changes: bool) -> NodeRecords:
    """Gives a stand-in to each drive that has no record.

    If 0.3.0 may have seen drives come and go, such a drive counts as having arrived, unless it is
    in the place of one from an earlier boot.
    """
    unseen = (record for record in node.records if record.whereabouts is Whereabouts.UNSEEN)
    expected = {record.identity.place for record in unseen}
    for device in host.storage:
        is_drive = DeviceKind.of(device) is DeviceKind.DRIVE and card_of(device) == device.id
        if is_drive and device.id not in node.by_address:
            has_arrived = saw_changes and device.path not in expected
            record = matching.first_record(node, device, host, has_arrived=has_arrived)
            node = node.with_records([record])
    return node


def _card_identity(entry: ExportedRecord) -> Identity:
    """The identity of the device whose record an entry belongs in: for a VF, that of its PF.

    A VF's entry tells the place and the serial of its PF, but not its model.
    """
    known = entry.identity
    return Identity(known.place.rpartition("/")[0], None, known.serial) if known.is_vf else known


def _is_about(entry: ExportedRecord, record: Record) -> bool:
    """Whether 0.3.0's entry is about the device of this record, or about one of its VFs."""
    likeness = identity.compare(record.identity, _card_identity(entry))
    is_same_instance = likeness is Likeness.SAME_PLACE and entry.instance == record.instance
    return likeness is Likeness.SAME_SERIAL or is_same_instance


def _is_of_this_boot(entry: ExportedRecord, host: Inventory) -> bool:
    return entry.instance.startswith(f"{host.boot_id}/")


def _with_entry(
    node: NodeRecords, entry: ExportedRecord, host: Inventory, predecessor: Predecessor
) -> NodeRecords:
    """The records with one of 0.3.0's entries imported."""
    card = _card_identity(entry)
    vf = record = None
    if entry.identity.is_vf:
        vf = int(entry.identity.place.removeprefix(f"{card.place}/virtfn"))
        record = _record_of_pf(node, entry, host)
    record = record or _record_for(node, entry, host)
    device = host.devices.get(record.address) if record.is_here else None
    retention = _retention_of(entry, device, host, predecessor)
    if record.whereabouts is Whereabouts.ABSENT:
        retention = states.after(retention, Happening(Trigger.LEFT))
    elif entry.left:  # a VF of the PF that was in this place before
        retention = states.after(retention, Happening(Trigger.DOUBTED, doubt=Doubt.LOOKALIKES))
    record = record.with_part(vf, retention)
    if vf is not None:
        record = replace(record, vf_model=entry.identity.model)
    return node.with_records([record])


def _record_of_pf(node: NodeRecords, entry: ExportedRecord, host: Inventory) -> Record | None:
    """The record that a VF's entry belongs in. An entry of this boot needs a PF that is here."""
    pf = _card_identity(entry)
    records = (record for record in node.records if identity.passes_for(record.identity, pf))
    if _is_of_this_boot(entry, host):
        records = (record for record in records if record.is_here)
    return next(records, None)


def _record_for(node: NodeRecords, entry: ExportedRecord, host: Inventory) -> Record:
    """A new record for the device that an entry is about, as yet without its retention."""
    card = _card_identity(entry)
    there = host.by_place.get(card.place)
    if card.model is None:
        pf = next(iter(host.with_serial(card.serial)), there)
        card = replace(card, model=pf.model if pf else entry.identity.model)
    alike = [device for device in host.devices.values() if device.model == card.model]
    # 0.3.0 stored no class. Without a like device to ask, a drive is the strictest reading.
    kind = DeviceKind.of(alike[0]) if alike else DeviceKind.DRIVE
    if entry.until_reboot:
        kind = DeviceKind.CARD

    whereabouts = Whereabouts.ABSENT
    if there and host.instance(there) == entry.instance and there.id not in node.by_address:
        whereabouts = Whereabouts.PRESENT
    elif not (entry.left or _is_of_this_boot(entry, host)):
        whereabouts = Whereabouts.UNSEEN
    record_id = matching.unused_id(node, f"{entry.instance} {card.place}")
    address = there.id if there else card.place
    return Record(record_id, kind, card, address, entry.instance, whereabouts)


def as_shown_by_snapshot(entry: ExportedRecord) -> Standing:
    """The standing that an entry in a snapshot of 0.3.0 shows.

    A snapshot has only the consent that was in force, so none of it has lapsed.
    """
    retention = _without_erasure(entry)
    if erasure := entry.erasure:
        state = DataState.ERASING if erasure.due else DataState.LENT
        retention = replace(retention, state=DataState.FAILED if erasure.failure else state)
    return Standing(retention, record="")


def _without_erasure(entry: ExportedRecord) -> Retention:
    """The retention that an entry gives, if any consent to an erase is left out."""
    retained = Retention(
        DataState.RETAINED if entry.namespace else DataState.FREE,
        namespace=entry.namespace,
        namespace_uid=entry.namespace_uid,
        pod=entry.pod,
        accounted=entry.accounted,
        by=entry.by,
        since=entry.since,
        until_reboot=entry.until_reboot,
    )
    if entry.doubt:
        # 0.3.0 stored a doubt only as a sentence, so there is no code to go by.
        if entry.namespace and entry.doubt == retentionreasons.orphaned(entry.namespace):
            return states.after(retained, Happening(Trigger.NAMESPACE_DELETED, entry.changed))
        doubted = Happening(
            Trigger.DOUBTED, entry.changed, pod=entry.pod, doubt=Doubt.OLDER_RELEASE
        )
        unknown = states.after(retained, doubted)
        return replace(unknown, detail=entry.doubt, until_reboot=entry.until_reboot)
    return retained


def _retention_of(
    entry: ExportedRecord, device: Device | None, host: Inventory, predecessor: Predecessor
) -> Retention:
    """The retention that an entry gives, with its consent to an erase if that still stands.

    `device` is None unless the device has stayed on the bus since the entry was written.
    """
    retained, erasure = _without_erasure(entry), entry.erasure
    if entry.doubt or not erasure:
        return retained

    is_current = device is not None and erasure.binding == f"{host.boot_id}/{device.link}"
    if erasure.by or erasure.progress or erasure.failure:
        ordered = Happening(Trigger.ORDERED_ERASED, entry.changed, by=erasure.by)
        erasing = states.after(retained, ordered)
        if erasure.failure:
            failed = Happening(Trigger.ERASE_FAILED, entry.changed, detail=erasure.failure)
            return states.after(erasing, failed)
        if not is_current:
            return states.after(erasing, Happening(Trigger.LEFT, entry.changed))
        return states.with_progress(erasing, erasure.progress) if erasure.progress else erasing

    # The rest is a pod's consent. Once that pod had ended, nothing shows whether an edit had
    # withdrawn the consent meanwhile. So only the loan of a pod that still runs carries over.
    owner = next((owner for owner in predecessor.owners if owner.pod == entry.pod), None)
    if not (device and is_current and not erasure.due and owner and owner.name):
        return retained
    if policies.declared_policy(device, predecessor.config) is not Policy.ERASE:
        return retained
    loan = Loan(owner.name, host.boot_id, owner.claim.uid if owner.claim else None)
    return replace(retained, state=DataState.LENT, loan=loan)


def after_release_without_retention(
    node: NodeRecords, host: Inventory, config: Config, predecessor: Predecessor, now: float
) -> NodeRecords:
    """Doubts the drives that 0.2.0 may have handed to a stranger without leaving proof of it.

    Where its ledger does prove who had a drive, `visits` takes that owner in like any other.
    """
    ledger = None
    if predecessor.knew_no_retention:
        owned = [(owner.pod, owner.members) for owner in predecessor.owners]
        ledger = names.digest(repr(owned).encode())
    if ledger is not None and ledger != node.older_ledger:
        accounted = {pod for retention in node.retentions() for pod in retention.accounted}
        configs = [config, predecessor.config]
        for device in host.storage:
            before = node.retention_of(device)
            if before.state is DataState.NEW:
                continue
            if _may_have_had_a_stranger(
                device, before, host, configs, predecessor.owners, accounted
            ):
                doubted = Happening(Trigger.DOUBTED, now, doubt=Doubt.OLDER_RELEASE)
                node = updates.with_retention(node, device, host, states.after(before, doubted))
    return replace(node, older_ledger=ledger)


def _may_have_had_a_stranger(
    device: Device,
    retention: Retention,
    host: Inventory,
    configs: Sequence[Config],
    owners: Sequence[Owner],
    accounted: set[str],
) -> bool:
    """Whether 0.2.0 may have given the drive to another namespace, where `visits` cannot tell."""
    selecting = (config.resource_for(device) for config in configs)
    resources = [resource for resource in selecting if resource]
    is_claimed = any(device.id in owner.members for owner in owners)
    if any(resource.api is Api.DRA for resource in resources) and not is_claimed:
        return True  # 0.2.0 keeps no record of a claim that has ended
    for owner in owners:
        # After a reboot, the addresses of an owner may be other drives' than they were.
        is_of_this_boot = owner.admission and owner.admission.boot_id == host.boot_id
        had_its_resource = any(resource.name in owner.given.values() for resource in resources)
        had_such_a_drive = device.id in owner.members or had_its_resource
        is_stranger = owner.pod not in accounted and owner.namespace != retention.namespace
        if had_such_a_drive and is_stranger and not is_of_this_boot:
            return True
    return False
