"""Opens what earlier releases have stored, after an upgrade or on the way back from a rollback.

When 0.3.0 has written its list of tenancies, we import each entry that differs from what `export`
gave it: its version wins. Consent that 0.3.0 kept after it had lapsed is not imported.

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
    """What else the release before us has left."""

    owners: Sequence[Owner] = ()
    config: Config = Config()
    """The last one that it accepted."""
    knew_no_retention: bool = False


def imported(
    ours: NodeRecords, theirs: Sequence[ExportedRecord], host: Inventory, predecessor: Predecessor
) -> NodeRecords:
    """Our records, with all that 0.3.0 has stored or changed."""
    by_id = export.exported_by_id(ours)
    as_exported = {each for tenancies in by_id.values() for each in tenancies}
    news = [each for each in theirs if each not in as_exported]
    outdated = [
        record
        for record in ours.records
        if not set(by_id[record.id]).issubset(theirs) or any(_is_about(t, record) for t in news)
    ]
    news += (each for record in outdated for each in by_id[record.id] if each in theirs)
    node = ours
    for record in outdated:
        if record.is_here:  # 0.3.0 may have let pods onto a drive that we had only guessed
            node = guessing.settle(node, record.address)
    node = node.without(record.id for record in outdated)

    is_same_boot = node.boot_id == host.boot_id
    node = node if is_same_boot else matching.after_reboot(node, host.boot_id)
    for tenancy in sorted(news, key=lambda each: each.identity.is_vf):
        node = _with_tenancy(node, tenancy, host, predecessor)

    # 0.3.0 kept no record of new drives, so one without a record may have come under its eyes.
    saw_changes = is_same_boot or any(t.left or _is_of_this_boot(t, host) for t in theirs)
    expected = {r.identity.place for r in node.records if r.whereabouts is Whereabouts.UNSEEN}
    for device in host.storage:
        is_drive = DeviceKind.of(device) is DeviceKind.DRIVE and card_of(device) == device.id
        if is_drive and device.id not in node.by_address:
            has_arrived = saw_changes and device.path not in expected
            record = matching.first_record(node, device, host, has_arrived=has_arrived)
            node = node.with_records([record])
    return node


def _card_identity(tenancy: ExportedRecord) -> Identity:
    """A VF's tenancy tells the place and the serial of its PF, but not its model."""
    known = tenancy.identity
    return Identity(known.place.rpartition("/")[0], None, known.serial) if known.is_vf else known


def _is_about(tenancy: ExportedRecord, record: Record) -> bool:
    likeness = identity.compare(record.identity, _card_identity(tenancy))
    is_same_instance = likeness is Likeness.SAME_PLACE and tenancy.instance == record.instance
    return likeness is Likeness.SAME_SERIAL or is_same_instance


def _is_of_this_boot(tenancy: ExportedRecord, host: Inventory) -> bool:
    return tenancy.instance.startswith(f"{host.boot_id}/")


def _with_tenancy(
    node: NodeRecords, tenancy: ExportedRecord, host: Inventory, predecessor: Predecessor
) -> NodeRecords:
    card, vf, record = _card_identity(tenancy), None, None
    if tenancy.identity.is_vf:
        vf = int(tenancy.identity.place.removeprefix(f"{card.place}/virtfn"))
        cards = (r for r in node.records if identity.passes_for(r.identity, card))
        record = next((r for r in cards if r.is_here or not _is_of_this_boot(tenancy, host)), None)
    record = record or _record_for(node, tenancy, host)
    device = host.devices.get(record.address) if record.is_here else None
    retention = _retention_of(tenancy, device, host, predecessor)
    if record.whereabouts is Whereabouts.ABSENT:
        retention = states.after(retention, Happening(Trigger.LEFT))
    elif tenancy.left:  # a VF of the PF that was in this place before
        retention = states.after(retention, Happening(Trigger.DOUBTED, doubt=Doubt.LOOKALIKES))
    record = record.with_part(vf, retention)
    if vf is not None:
        record = replace(record, vf_model=tenancy.identity.model)
    return node.with_records([record])


def _record_for(node: NodeRecords, tenancy: ExportedRecord, host: Inventory) -> Record:
    card = _card_identity(tenancy)
    there = host.by_place.get(card.place)
    if card.model is None:
        pf = next(iter(host.showing(card.serial)), there)
        card = replace(card, model=pf.model if pf else tenancy.identity.model)
    alike = [device for device in host.devices.values() if device.model == card.model]
    # 0.3.0 stored no class. Without a like device to ask, a drive is the strictest reading.
    kind = DeviceKind.of(alike[0]) if alike else DeviceKind.DRIVE
    if tenancy.until_reboot:
        kind = DeviceKind.CARD

    whereabouts = Whereabouts.ABSENT
    if there and host.instance(there) == tenancy.instance and there.id not in node.by_address:
        whereabouts = Whereabouts.PRESENT
    elif not (tenancy.left or _is_of_this_boot(tenancy, host)):
        whereabouts = Whereabouts.UNSEEN
    record_id = matching.unused_id(node, f"{tenancy.instance} {card.place}")
    address = there.id if there else card.place
    return Record(record_id, kind, card, address, tenancy.instance, whereabouts)


def as_shown_by_snapshot(tenancy: ExportedRecord) -> Standing:
    """A snapshot of 0.3.0 has only the consent that was in force, so none of it has lapsed."""
    retention = _without_erasure(tenancy)
    if erasure := tenancy.erasure:
        state = DataState.ERASING if erasure.due else DataState.LENT
        retention = replace(retention, state=DataState.FAILED if erasure.failure else state)
    return Standing(retention, record="")


def _without_erasure(tenancy: ExportedRecord) -> Retention:
    retained = Retention(
        DataState.RETAINED if tenancy.namespace else DataState.FREE,
        tenancy.namespace,
        tenancy.namespace_uid,
        pod=tenancy.pod,
        accounted=tenancy.accounted,
        by=tenancy.by,
        since=tenancy.since,
        until_reboot=tenancy.until_reboot,
    )
    if tenancy.doubt:
        if tenancy.namespace and tenancy.doubt == retentionreasons.orphaned(tenancy.namespace):
            return states.after(retained, Happening(Trigger.NAMESPACE_DELETED, tenancy.changed))
        doubted = Happening(
            Trigger.DOUBTED, tenancy.changed, pod=tenancy.pod, doubt=Doubt.OLDER_RELEASE
        )
        unknown = states.after(retained, doubted)
        return replace(unknown, detail=tenancy.doubt, until_reboot=tenancy.until_reboot)
    return retained


def _retention_of(
    tenancy: ExportedRecord, device: Device | None, host: Inventory, predecessor: Predecessor
) -> Retention:
    """What a tenancy says. `device` is set if that has stayed on the bus since."""
    retained, erasure = _without_erasure(tenancy), tenancy.erasure
    if tenancy.doubt or not erasure:
        return retained

    is_current = device is not None and erasure.binding == f"{host.boot_id}/{device.link}"
    if erasure.by or erasure.progress or erasure.failure:
        ordered = Happening(Trigger.ORDERED_ERASED, tenancy.changed, by=erasure.by)
        erasing = states.after(retained, ordered)
        if erasure.failure:
            failed = Happening(Trigger.ERASE_FAILED, tenancy.changed, detail=erasure.failure)
            return states.after(erasing, failed)
        if not is_current:
            return states.after(erasing, Happening(Trigger.LEFT, tenancy.changed))
        return states.with_progress(erasing, erasure.progress) if erasure.progress else erasing

    # The rest is a pod's consent. Once that pod had ended, nothing shows whether an edit had
    # withdrawn the consent meanwhile. So only the loan of a pod that still runs carries over.
    owner = next((each for each in predecessor.owners if each.pod == tenancy.pod), None)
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

    Where its ledger does prove who had a drive, `evidence` takes that owner in like any other.
    """
    ledger = None
    if predecessor.knew_no_retention:
        ledger = names.digest(repr([(o.pod, o.members) for o in predecessor.owners]).encode())
    if ledger is not None and ledger != node.older_ledger:
        accounted = {pod for retention in node.retentions() for pod in retention.accounted}
        for device in host.storage:
            before = node.retention_of(device)
            if before.state is not DataState.NEW and _may_have_had_a_stranger(
                device, before, host, [config, predecessor.config], predecessor.owners, accounted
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
    resources = [resource for each in configs if (resource := each.resource_for(device))]
    is_claimed = any(device.id in owner.members for owner in owners)
    if any(resource.api is Api.DRA for resource in resources) and not is_claimed:
        return True  # it keeps no record of a claim that has ended
    for owner in owners:
        # After a reboot, the addresses of an owner may be other drives' than they were.
        is_of_this_boot = owner.admission and owner.admission.boot_id == host.boot_id
        had_such_a_drive = device.id in owner.members or any(
            resource.name in owner.given.values() for resource in resources
        )
        is_stranger = owner.pod not in accounted and owner.namespace != retention.namespace
        if had_such_a_drive and is_stranger and not is_of_this_boot:
            return True
    return False
