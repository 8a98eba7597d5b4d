"""Which record a device has. A record applies only on proof.

Every storage device gets a record when it is first seen. At each later look, `match` lists the
records that a drive might be, its *candidates*. The first row that fits gives them:

1. The drive has stayed on the bus, in this boot, since it got its record: that record alone.
2. Its serial has been read, a record has that serial, and no two drives have shown it at once:
   that record alone.
3. Anything else: every record of that model which rows 1 and 2 have not given away, whether its
   drive was present or absent. It may also be a new drive, if it was seen to arrive, or if there
   are more such drives than records for them.

A different serial rules a record out in every row. An address or a bay never identifies a drive.

Row 3 is a guess. `guessing` says what follows from one, and when it becomes final.

Devices that are no drives need no guess. `DeviceKind` says what identifies those.
"""

from collections import Counter

from msgspec.structs import replace

from deviceplugin.core import names
from deviceplugin.core.devices import identity
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.identity import Likeness
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.retention import guessing, states
from deviceplugin.core.retention.records import (
    DataState,
    DeviceKind,
    NodeRecords,
    Record,
    Whereabouts,
    card_of,
)
from deviceplugin.core.retention.states import Happening, Trigger

PRESENT, GUESSED = Whereabouts.PRESENT, Whereabouts.GUESSED
UNSEEN, ABSENT = Whereabouts.UNSEEN, Whereabouts.ABSENT

MAX_ABSENT_NEW = 32
"""How many records of absent drives that no pod has used are kept. Each USB stick leaves one."""


def match(stored: NodeRecords, host: Inventory, now: float) -> NodeRecords:
    """The stored records, brought up to date so that each of the host's storage devices has one."""
    is_same_boot = stored.boot_id == host.boot_id
    node = stored if is_same_boot else after_reboot(stored, host.boot_id)
    node = _with_shared_serials(node, host)
    node = _follow_present(node, host, now)
    node = _find_by_place(node, host, now)
    for device in host.storage:
        if device.id == card_of(device) and device.id not in node.by_address:
            node = node.with_records([first_record(node, device, host, has_arrived=is_same_boot)])
    node = _find_by_serial(node, now)
    node = guessing.revise_guesses(node, now)
    return _drop_oldest_unused(_mark_unseen_as_left(node, now))


def first_record(
    node: NodeRecords, device: Device, host: Inventory, *, has_arrived: bool = False
) -> Record:
    """A record for a device that has none. A drive's is a stand-in until `match` knows more."""
    kind, instance = DeviceKind.of(device), host.instance(device)
    record_id = unused_id(node, f"{instance} {device.id}")
    record = Record(record_id, kind, identity.as_shown(device), device.id, instance)
    if kind is not DeviceKind.DRIVE:
        return record
    return replace(record, whereabouts=GUESSED, has_arrived=has_arrived)


def unused_id(node: NodeRecords, seed: str) -> str:
    """An ID that no record has yet.

    The ID is not random, so that two looks at one host agree before either has stored anything.
    """
    taken = {record.id for record in node.records}
    while (record_id := names.digest(seed.encode())) in taken:  # pragma: no mutate
        seed += "+"  # pragma: no mutate
    return record_id


def after_reboot(node: NodeRecords, boot_id: str) -> NodeRecords:
    """The records as a new boot finds them: the devices that were present are now unseen.

    Row 1 ends with the boot. So do guesses, whose candidates are still as they were.
    """
    # A stand-in that is counted against a candidate can go, since the candidate stands for it.
    explained = [
        stand_in_id for guess in guessing.guesses(node) for stand_in_id in guess.counted_as
    ]
    records = []
    for record in node.without(explained).records:
        if record.whereabouts is GUESSED:
            # All that remains of it is that one more drive was here, which may be a new one.
            unread = replace(record.identity, serial=None)
            record = Record(record.id, record.kind, unread, record.address, record.instance)
        records.append(replace(record, whereabouts=UNSEEN) if record.is_here else record)
    return replace(node, boot_id=boot_id, records=tuple(records))


def _with_shared_serials(node: NodeRecords, host: Inventory) -> NodeRecords:
    """Notes each serial that two drives show at once. Such a serial stays noted for good."""
    cards = (identity.as_shown(device) for device in host.storage if device.id == card_of(device))
    shown = Counter((card.serial, card.function) for card in cards)
    shared = {serial for (serial, _), count in shown.items() if serial and count > 1}
    return replace(node, shared_serials=tuple(sorted(shared.union(node.shared_serials))))


def _follow_present(node: NodeRecords, host: Inventory, now: float) -> NodeRecords:
    """Row 1. A record stays with the device that has stayed, and learns its serial.

    The record of a device that has gone, or has been replaced, becomes absent or is dropped.
    """
    here = node.by_address.values()
    leaving = [record for record in here if not _has_stayed(record, host)]
    # A drive that leaves becomes a candidate, which must not cast doubt on a guess that is in use.
    models = {record.identity.model for record in leaving}
    in_use = [record for record in here if record.identity.model in models and _is_used(record)]
    for record in (*leaving, *in_use):
        node = guessing.settle(node, record.address)
    for record in leaving:
        node = _after_leaving(node, node.by_address[record.address], now)

    for record in list(node.by_address.values()):
        serial = host.devices[record.address].serial
        if record.identity.serial is None and serial is not None:
            node = _with_serial(node, record, serial, now)
    return node


def _is_used(record: Record) -> bool:
    """Whether a pod is known to have had the device, or one of its VFs."""
    return any(part.accounted for _, part in record.parts())


def _with_serial(node: NodeRecords, record: Record, serial: str, now: float) -> NodeRecords:
    """Notes a serial that is read for the first time. An unexpected one disproves the guess."""
    if record.expected_serials and serial not in record.expected_serials:
        record = record.map_parts(lambda part: guessing.disproved(part, part, now))
    record = replace(record, identity=replace(record.identity, serial=serial), expected_serials=())
    node = node.with_records([record])
    if record.whereabouts is GUESSED:
        return node
    # An absent record with this serial was left over from a guess about this very drive.
    return node.without(twin.id for twin in _unclaimed_with_same_serial(record, node))


def _has_stayed(record: Record, host: Inventory) -> bool:
    """Whether the device at the record's address is still the one that got the record."""
    device = host.devices.get(record.address)
    if not device:
        return False
    if device.problem and not device.inode:
        return True  # it cannot be read just now, and gets no pod meanwhile
    likeness = identity.compare(record.identity, identity.as_shown(device))
    return host.instance(device) == record.instance and likeness is not Likeness.DIFFERENT


def _after_leaving(node: NodeRecords, record: Record, now: float) -> NodeRecords:
    """The records once this device has left. Its record becomes absent, or is dropped."""
    if record.kind is DeviceKind.CARD and not _outlasts_a_reset(record):
        return node.without([record.id])
    return node.with_records([replace(_having_left(record, now), whereabouts=ABSENT)])


def _outlasts_a_reset(card: Record) -> bool:
    """Whether a card holds data that a reboot or a replug does not clear.

    A card starts as free, so its record is worth keeping only for such data.
    """
    return any(part.holds_data and not part.until_reboot for _, part in card.parts())


def _having_left(record: Record, now: float) -> Record:
    """The record after the event `LEFT`, for the device and for each of its VFs."""
    return record.map_parts(lambda part: states.after(part, Happening(Trigger.LEFT, now)))


def _find_by_place(node: NodeRecords, host: Inventory, now: float) -> NodeRecords:
    """Gives controllers and cards their records back, after a reboot or an absence."""
    found = [
        (record, _device_of(record, host))
        for record in node.records
        if record.kind is not DeviceKind.DRIVE and not record.is_here
    ]

    def is_weaker_claim(pair: tuple[Record, Device | None]) -> tuple[bool, bool]:
        """Sorts a match by serial first, and then a record whose device was not seen to leave."""
        record, device = pair
        by_serial = device and device.serial and device.serial == record.identity.serial
        return not by_serial, record.whereabouts is ABSENT

    for record, device in sorted(found, key=is_weaker_claim):
        if record.kind is DeviceKind.CARD and not _outlasts_a_reset(record):
            node = node.without([record.id])
        elif device and device.id not in node.by_address:
            was_swapped = not identity.passes_for(record.identity, identity.as_shown(device))
            if was_swapped:
                record = _having_left(record, now)
            node = node.with_records([_moved_to(record, device, host)])
    return node


def _device_of(record: Record, host: Inventory) -> Device | None:
    """The present device that the record of a card or a controller identifies, if there is one."""
    if record.kind is DeviceKind.CARD:
        return identity.find_itself(record.identity, host)
    device = host.by_place.get(record.identity.place)
    return device if device and DeviceKind.of(device) is DeviceKind.CONTROLLER else None


def _moved_to(record: Record, device: Device, host: Inventory) -> Record:
    """The record as that of this present device."""
    shown = identity.as_shown(device)
    if record.kind is DeviceKind.CARD:  # which hides its serial while it sleeps
        shown = replace(shown, serial=shown.serial or record.identity.serial)
    instance = host.instance(device)
    return replace(
        record, identity=shown, address=device.id, instance=instance, whereabouts=PRESENT
    )


def _find_by_serial(node: NodeRecords, now: float) -> NodeRecords:
    """Row 2. The record with the drive's serial takes the place of its stand-in."""
    stand_ins = [record for record in node.records if record.whereabouts is GUESSED]
    for stand_in in stand_ins:
        twins = _unclaimed_with_same_serial(stand_in, node)
        if len(twins) == 1:
            # A drive that has arrived was elsewhere for a while, though we had yet to notice.
            record = _having_left(twins[0], now) if stand_in.has_arrived else twins[0]
            record = replace(
                record,
                identity=stand_in.identity,
                address=stand_in.address,
                instance=stand_in.instance,
                whereabouts=PRESENT,
                may_be=(),
            )
            node = node.without([stand_in.id]).with_records([record])
    return node


def _unclaimed_with_same_serial(record: Record, node: NodeRecords) -> list[Record]:
    """The records that belong to no present drive, and that this record's serial identifies."""
    if not node.has_telling_serial(record):
        return []
    return [
        other
        for other in node.unclaimed()
        if identity.compare(other.identity, record.identity) is Likeness.SAME_SERIAL
    ]


def _mark_unseen_as_left(node: NodeRecords, now: float) -> NodeRecords:
    """Counts a record of an earlier boot as having left, once no present device might be it."""
    possible = {record.id for guess in guessing.guesses(node) for record in guess.candidates}
    for record in node.records:
        if record.whereabouts is UNSEEN and record.id not in possible:
            node = _after_leaving(node, record, now)
    return node


def _drop_oldest_unused(node: NodeRecords) -> NodeRecords:
    """Keeps only the latest `MAX_ABSENT_NEW` records of absent devices that are still new."""
    absent = (record for record in node.records if record.whereabouts is ABSENT)
    unused = [record.id for record in absent if _is_all_new(record)]
    return node.without(unused[:-MAX_ABSENT_NEW])


def _is_all_new(record: Record) -> bool:
    return all(part.state is DataState.NEW for _, part in record.parts())
