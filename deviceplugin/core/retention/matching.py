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

Row 3 is a guess. A guessed drive gets a stand-in record with what its candidates agree on, and the
candidates stay as they are, so that row 2 can still find the true one once the serial is read. The
guess is *settled*, which makes the stand-in the drive's own record, when nothing more can be learnt
or when the candidates would no longer cover the truth: once the serials have been tried, when the
drive's state changes, or when it leaves. All guessed drives of that model are settled together.

Devices that are no drives need no guess. `DeviceKind` says what identifies those.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import identity, names
from deviceplugin.core.devices import Device, Inventory
from deviceplugin.core.identity import Likeness
from deviceplugin.core.retention import states
from deviceplugin.core.retention.records import (
    NEW,
    DataState,
    DeviceKind,
    Doubt,
    NodeRecords,
    Record,
    Retention,
    Whereabouts,
    card_of,
)
from deviceplugin.core.retention.states import Happening, Trigger

PRESENT, GUESSED = Whereabouts.PRESENT, Whereabouts.GUESSED
UNSEEN, ABSENT = Whereabouts.UNSEEN, Whereabouts.ABSENT

MAX_ABSENT_NEW = 32
"""How many records of absent drives that no pod has used are kept. Each stick leaves one."""


class Guess(Struct, frozen=True):
    """Row 3, for one drive."""

    stand_in: Record
    candidates: Sequence[Record]
    counted_as: Record | None
    """The candidate that this drive uses up, when drives are counted against records."""
    may_be_new: bool

    def possible(self, vf: int | None) -> list[Retention]:
        """Each retention that the drive, or that VF of it, might have."""
        found = [candidate.part(vf) for candidate in self.candidates]
        return [*found, NEW] if self.may_be_new else found


def match(stored: NodeRecords, host: Inventory, now: float) -> NodeRecords:
    """The records, with one for each storage device that this host has."""
    is_same_boot = stored.boot_id == host.boot_id
    node = stored if is_same_boot else after_reboot(stored, host.boot_id)
    node = _with_shared_serials(node, host)
    node = _follow_present(node, host, now)
    node = _find_by_place(node, host, now)
    for device in host.storage:
        if device.id == card_of(device) and device.id not in node.by_address:
            node = node.with_records([first_record(node, device, host, has_arrived=is_same_boot)])
    node = _find_by_serial(node, now)
    node = revise_guesses(node, now)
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
    """Not random, so that two looks at one host agree before either has stored anything."""
    taken = {record.id for record in node.records}
    while (record_id := names.digest(seed.encode())) in taken:  # pragma: no mutate
        seed += "+"  # pragma: no mutate
    return record_id


def after_reboot(node: NodeRecords, boot_id: str) -> NodeRecords:
    """Row 1 ends with the boot. So do guesses, whose candidates are still as they were."""
    explained = [each.stand_in.id for each in guesses(node) if each.counted_as]
    records = []
    for record in node.without(explained).records:
        if record.whereabouts is GUESSED:
            # All that remains of it is that one more drive was here, which may be a new one.
            unread = replace(record.identity, serial=None)
            record = Record(record.id, record.kind, unread, record.address, record.instance)
        records.append(replace(record, whereabouts=UNSEEN) if record.is_here else record)
    return replace(node, boot_id=boot_id, records=tuple(records))


def _with_shared_serials(node: NodeRecords, host: Inventory) -> NodeRecords:
    shown = Counter(d.serial for d in host.storage if d.serial and d.id == card_of(d))
    shared = {serial for serial, count in shown.items() if count > 1}
    return replace(node, shared_serials=tuple(sorted(shared.union(node.shared_serials))))


def _follow_present(node: NodeRecords, host: Inventory, now: float) -> NodeRecords:
    """Row 1. A record stays with the device that has stayed, and learns its serial."""
    leaving = [r for r in node.by_address.values() if not _has_stayed(r, host)]
    # A drive that leaves becomes a candidate, which must not cast doubt on a guess that is in use.
    models = {record.identity.model for record in leaving}
    in_use = [r for r in node.by_address.values() if r.identity.model in models and _is_used(r)]
    for record in (*leaving, *in_use):
        node = settle(node, record.address)
    for record in leaving:
        node = _after_leaving(node, node.by_address[record.address], now)

    for record in list(node.by_address.values()):
        serial = host.devices[record.address].serial
        if record.identity.serial is None and serial is not None:
            node = _with_serial(node, record, serial, now)
    return node


def _is_used(record: Record) -> bool:
    return any(each.accounted for _, each in record.parts())


def _with_serial(node: NodeRecords, record: Record, serial: str, now: float) -> NodeRecords:
    if record.expected_serials and serial not in record.expected_serials:
        record = record.map_parts(lambda each: _disproved(each, each, now))
    record = replace(record, identity=replace(record.identity, serial=serial), expected_serials=())
    node = node.with_records([record])
    if record.whereabouts is GUESSED:
        return node
    # An absent record with this serial was left over from a guess about this very drive.
    return node.without(twin.id for twin in _with_its_serial(record, node))


def _disproved(guessed: Retention, found: Retention, now: float) -> Retention:
    """The retention of a drive that was treated as `guessed`, and turns out to be `found`."""
    doubted = Happening(
        Trigger.DOUBTED,
        now,
        guessed.namespace,
        pod=guessed.pod,
        accounts_for=guessed.accounted,
        doubt=Doubt.LOOKALIKES,
    )
    return states.after(found, doubted)


def _has_stayed(record: Record, host: Inventory) -> bool:
    device = host.devices.get(record.address)
    if not device:
        return False
    if device.problem and not device.inode:
        return True  # it cannot be read just now, and gets no pod meanwhile
    likeness = identity.compare(record.identity, identity.as_shown(device))
    return host.instance(device) == record.instance and likeness is not Likeness.DIFFERENT


def _after_leaving(node: NodeRecords, record: Record, now: float) -> NodeRecords:
    if record.kind is DeviceKind.CARD and not _outlasts_a_reset(record):
        return node.without([record.id])
    return node.with_records([replace(_having_left(record, now), whereabouts=ABSENT)])


def _outlasts_a_reset(card: Record) -> bool:
    """A card starts as free, so its record is worth keeping only for somebody's lasting data."""
    return any(each.holds_data and not each.until_reboot for _, each in card.parts())


def _having_left(record: Record, now: float) -> Record:
    return record.map_parts(lambda each: states.after(each, Happening(Trigger.LEFT, now)))


def _find_by_place(node: NodeRecords, host: Inventory, now: float) -> NodeRecords:
    """Gives controllers and cards their records back."""
    away = [r for r in node.records if r.kind is not DeviceKind.DRIVE and not r.is_here]
    found = [(record, _device_of(record, host)) for record in away]

    def is_weaker_claim(pair: tuple[Record, Device | None]) -> tuple[bool, bool]:
        record, device = pair
        by_serial = device and device.serial and device.serial == record.identity.serial
        return not by_serial, record.whereabouts is ABSENT

    for record, device in sorted(found, key=is_weaker_claim):
        if record.kind is DeviceKind.CARD and not _outlasts_a_reset(record):
            node = node.without([record.id])
        elif device and device.id not in node.by_address:
            was_swapped = not identity.passes_for(record.identity, identity.as_shown(device))
            record = _having_left(record, now) if was_swapped else record
            node = node.with_records([_moved_to(record, device, host)])
    return node


def _device_of(record: Record, host: Inventory) -> Device | None:
    if record.kind is DeviceKind.CARD:
        return identity.find_itself(record.identity, host)
    device = host.by_place.get(record.identity.place)
    return device if device and DeviceKind.of(device) is DeviceKind.CONTROLLER else None


def _moved_to(record: Record, device: Device, host: Inventory) -> Record:
    shown = identity.as_shown(device)
    if record.kind is DeviceKind.CARD:  # which hides its serial while it sleeps
        shown = replace(shown, serial=shown.serial or record.identity.serial)
    instance = host.instance(device)
    return replace(
        record, identity=shown, address=device.id, instance=instance, whereabouts=PRESENT
    )


def _find_by_serial(node: NodeRecords, now: float) -> NodeRecords:
    """Row 2. The record with the drive's serial takes the place of its stand-in."""
    for stand_in in [r for r in node.records if r.whereabouts is GUESSED]:
        twins = _with_its_serial(stand_in, node)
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


def _with_its_serial(record: Record, node: NodeRecords) -> list[Record]:
    """The records that belong to no present drive, and that this one's serial identifies."""
    if not node.has_telling_serial(record):
        return []
    return [
        other
        for other in _unclaimed(node)
        if identity.compare(other.identity, record.identity) is Likeness.SAME_SERIAL
    ]


def _unclaimed(node: NodeRecords) -> list[Record]:
    return [r for r in node.records if r.kind is DeviceKind.DRIVE and not r.is_here]


def guesses(node: NodeRecords) -> list[Guess]:
    """Row 3, for each drive that has a stand-in."""
    stand_ins = [record for record in node.records if record.whereabouts is GUESSED]
    unclaimed = _unclaimed(node)
    candidates = {
        stand_in.id: [
            record
            for record in unclaimed
            if identity.compare(record.identity, stand_in.identity) is not Likeness.DIFFERENT
        ]
        for stand_in in stand_ins
    }
    from_boot = [stand_in for stand_in in stand_ins if not stand_in.has_arrived]
    counted = _count_off(from_boot, candidates)
    # Where the records do not go round, any of the drives that share them may be the stranger.
    too_few = {r.id for each in from_boot if each.id not in counted for r in candidates[each.id]}
    return [
        Guess(
            stand_in,
            candidates[stand_in.id],
            counted.get(stand_in.id),
            may_be_new=stand_in.id not in counted
            or any(record.id in too_few for record in candidates[stand_in.id]),
        )
        for stand_in in stand_ins
    ]


def _count_off(
    stand_ins: Iterable[Record], candidates: Mapping[str, Sequence[Record]]
) -> dict[str, Record]:
    """Gives as many drives as possible a candidate of their own.

    A drive with an unread serial can take any record, so it comes last. A record with none can go
    to any drive, so it is taken last. So is one whose drive has left.
    """
    counted: dict[str, Record] = {}
    taken: set[str] = set()
    for stand_in in sorted(stand_ins, key=lambda each: each.identity.serial is None):
        left = [record for record in candidates[stand_in.id] if record.id not in taken]
        if left:
            best = min(left, key=lambda r: (r.identity.serial is None, r.whereabouts is ABSENT))
            counted[stand_in.id] = best
            taken.add(best.id)
    return counted


def revise_guesses(node: NodeRecords, now: float) -> NodeRecords:
    """Brings each stand-in up to date, and settles the guesses that cannot wait."""
    current = guesses(node)
    unread_models = {g.stand_in.identity.model for g in current if _is_unread(g.stand_in)}
    revised, due = [], []
    for guess in current:
        stand_in = guess.stand_in
        revised.append(_revised(guess, now))
        is_disproved = any(
            each.accounted and states.gist(each) != states.gist(_answer(guess, vf))
            for vf, each in stand_in.parts()
        )
        if is_disproved or not guess.candidates or stand_in.identity.model not in unread_models:
            due.append(stand_in.address)
    node = node.with_records(revised)
    for address in due:
        node = settle(node, address)
    return node


def _is_unread(record: Record) -> bool:
    return record.identity.serial is None


def _answer(guess: Guess, vf: int | None) -> Retention:
    return _agreed(guess.possible(vf))


def _agreed(possible: Sequence[Retention]) -> Retention:
    return states.merged(possible, Doubt.LOOKALIKES)


def _revised(guess: Guess, now: float) -> Record:
    stand_in = guess.stand_in
    indexes = {index for record in (stand_in, *guess.candidates) for index in record.vfs}
    for vf in (None, *sorted(indexes)):
        before, answer = stand_in.part(vf), _answer(guess, vf)
        if states.gist(before) == states.gist(answer):
            continue
        if before.accounted:  # a pod has used the drive on a guess that no longer holds
            answer = _disproved(before, answer, now)
        stand_in = stand_in.with_part(vf, replace(answer, changes=before.changes + 1))
    vf_models = (record.vf_model for record in (stand_in, *guess.candidates))
    return replace(stand_in, vf_model=next(filter(None, vf_models), None))


def settle(node: NodeRecords, address: str) -> NodeRecords:
    """Makes the stand-in at that address the drive's own record, and so for the drives like it."""
    record = node.by_address[address]
    if record.whereabouts is not GUESSED:
        return node
    current = guesses(node)
    group = [guess for guess in current if guess.stand_in.id == record.id]
    if group[0].candidates:
        model = record.identity.model
        group = [g for g in current if g.candidates and g.stand_in.identity.model == model]
    used_up = _used_up(group)
    candidates = {record.id: record for guess in group for record in guess.candidates}
    leftovers = [_left_over(r, group, node) for r in candidates.values() if r.id not in used_up]
    return node.without(used_up).with_records([*map(_own_record, group), *leftovers])


def _own_record(guess: Guess) -> Record:
    own = replace(guess.stand_in, whereabouts=PRESENT, has_arrived=False)
    serials = [each.identity.serial for each in guess.candidates]
    if not _is_unread(own) or guess.may_be_new or None in serials:
        return own
    return replace(own, expected_serials=tuple(each for each in serials if each is not None))


def _used_up(group: Sequence[Guess]) -> set[str]:
    """The IDs of the candidates that the drives' own records replace.

    A record must stay while its drive may be the absent one, unless a leftover can stand for it.
    Otherwise that drive would pass for a new one when it returns and shows its serial.
    """
    counted = {guess.counted_as.id for guess in group if guess.counted_as}
    return {
        guess.counted_as.id
        for guess in group
        if guess.counted_as
        and all(
            other.id in counted or other.identity.serial == guess.counted_as.identity.serial
            for other in guess.candidates
        )
    }


def _left_over(record: Record, group: Sequence[Guess], node: NodeRecords) -> Record:
    """A candidate that stays as the record of an absent drive, though it may be a present one's."""
    suspects = [g for g in group if any(each.id == record.id for each in g.candidates)]
    rivals = [each for guess in suspects for each in guess.candidates]
    # Row 2 would trust this record, though the drive may since have been used under its own.
    may_mislead = node.has_telling_serial(record) or any(
        each.identity.serial != record.identity.serial for each in rivals
    )
    for vf in (None, *sorted({index for each in rivals for index in each.vfs})):
        possible = [each for guess in suspects for each in guess.possible(vf)]
        agreed = _agreed(possible)
        if may_mislead or agreed.state not in (DataState.RETAINED, DataState.NEW):
            agreed = states.after(agreed, Happening(Trigger.DOUBTED, doubt=Doubt.LOOKALIKES))
        record = record.with_part(vf, replace(agreed, changes=record.part(vf).changes + 1))
    may_be = tuple(guess.stand_in.id for guess in suspects)
    return replace(record, whereabouts=ABSENT, may_be=may_be)


def _mark_unseen_as_left(node: NodeRecords, now: float) -> NodeRecords:
    """A record that no present device might be counts as having left."""
    possible = {record.id for guess in guesses(node) for record in guess.candidates}
    for record in node.records:
        if record.whereabouts is UNSEEN and record.id not in possible:
            node = _after_leaving(node, record, now)
    return node


def _drop_oldest_unused(node: NodeRecords) -> NodeRecords:
    unused = [
        record.id
        for record in node.records
        if record.whereabouts is ABSENT
        and all(each.state is DataState.NEW for _, each in record.parts())
    ]
    return node.without(unused[:-MAX_ABSENT_NEW])


def with_retention(
    node: NodeRecords, device: Device, host: Inventory, retention: Retention
) -> NodeRecords:
    """The records once that present device has this retention."""
    vf, card = device.vf_index, host.devices[card_of(device)]
    if card.id not in node.by_address:
        node = node.with_records([first_record(node, card, host)])
    node = settle_unless_agreed(node, device, retention)
    if guess := _guess_about(node, device):
        # The candidates still tell the truth, but a request from before this is out of date.
        node = node.with_records(_with_new_version(each, vf) for each in guess.candidates)
    record = node.by_address[card.id].with_part(vf, retention)
    return node.with_records([record if vf is None else replace(record, vf_model=device.model)])


def settle_unless_agreed(node: NodeRecords, device: Device, retention: Retention) -> NodeRecords:
    """Settles the guess about a device, unless each record that it might be says as much."""
    guess = _guess_about(node, device)
    possible = guess.possible(device.vf_index) if guess else []
    is_agreed = all(states.gist(each) == states.gist(retention) for each in possible)
    return node if is_agreed else settle(node, card_of(device))


def _guess_about(node: NodeRecords, device: Device) -> Guess | None:
    return next((each for each in guesses(node) if each.stand_in.address == card_of(device)), None)


def _with_new_version(record: Record, vf: int | None) -> Record:
    return record.with_part(vf, replace(record.part(vf), changes=record.part(vf).changes + 1))


def with_event(node: NodeRecords, device: Device, event: Happening) -> NodeRecords:
    """The records once that has happened to the device: to each record that it might be."""
    if not (own := node.of(device)):
        return node
    guess = _guess_about(node, device)
    affected = guess.candidates if guess else [own]

    def changed(record: Record) -> Record:
        before = record.part(device.vf_index)
        after = states.after(before, event)
        return record if after == before else record.with_part(device.vf_index, after)

    return revise_guesses(node.with_records(map(changed, affected)), event.now)
