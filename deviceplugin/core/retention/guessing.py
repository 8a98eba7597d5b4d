"""Row 3 of `matching`: what holds for a drive that might be any of several records.

A guessed drive gets a *stand-in* record, with what its candidates agree on. The candidates stay as
they are, so that the drive's serial can still find the true one once it has been read.

A guess is *settled* when nothing more can be learnt, or when its candidates would no longer cover
the truth: once the serials have been tried, when the drive's state changes, or when it leaves. The
stand-in then becomes the drive's own record, and so for all guessed drives of that model. Each of
them uses up one candidate. Those that are *left over* stay, as the records of absent drives.
"""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core.devices import identity
from deviceplugin.core.devices.identity import Identity, Likeness
from deviceplugin.core.retention import states
from deviceplugin.core.retention.records import (
    NEW,
    DataState,
    Doubt,
    NodeRecords,
    Record,
    Retention,
    Whereabouts,
)
from deviceplugin.core.retention.states import Happening, Trigger

PRESENT, GUESSED, ABSENT = Whereabouts.PRESENT, Whereabouts.GUESSED, Whereabouts.ABSENT


class Lookalikes(Struct, frozen=True):
    """Guessed drives that nothing tells apart: they have one model, and show one serial or none.

    They share their candidates, so a node with hundreds of like drives weighs those only once.
    """

    stand_ins: Sequence[Record]
    candidates: Sequence[Record]
    counted_as: Mapping[str, Record]
    """The candidate that each stand-in uses up, when drives are counted against records."""
    may_be_new: bool

    @property
    def identity(self) -> Identity:
        return self.stand_ins[0].identity

    def possible(self, vf: int | None) -> list[Retention]:
        """Each retention that such a drive, or that VF of it, might have."""
        found = [candidate.part(vf) for candidate in self.candidates]
        return [*found, NEW] if self.may_be_new else found


def guesses(node: NodeRecords) -> list[Lookalikes]:
    """Row 3, for all the drives that have a stand-in."""
    by_look: dict[object, list[Record]] = {}
    for record in (each for each in node.records if each.whereabouts is GUESSED):
        look = record.identity.model, record.identity.serial, record.has_arrived
        by_look.setdefault(look, []).append(record)

    # A drive with an unread serial can take any record, so it gets its turn last.
    in_turn = sorted(by_look.values(), key=lambda drives: _is_unread(drives[0]))
    found, unclaimed, taken = [], node.unclaimed(), set[str]()
    for stand_ins in in_turn:
        candidates = [
            record
            for record in unclaimed
            if identity.compare(record.identity, stand_ins[0].identity) is not Likeness.DIFFERENT
        ]
        left = [record for record in candidates if record.id not in taken]
        counted = {} if stand_ins[0].has_arrived else _count_off(stand_ins, left)
        taken |= _ids(counted.values())
        found.append(Lookalikes(stand_ins, candidates, counted, len(counted) < len(stand_ins)))

    # Where the records do not go round, any of the drives that share them may be the stranger.
    short = (each for each in found if each.may_be_new and not each.stand_ins[0].has_arrived)
    too_few = {record.id for each in short for record in each.candidates}
    return [
        replace(each, may_be_new=True) if too_few & _ids(each.candidates) else each
        for each in found
    ]


def guess_about(node: NodeRecords, address: str) -> Lookalikes | None:
    """The guess that the drive at this address is part of, unless it has a record of its own."""
    return by_address(guesses(node)).get(address)


def by_address(current: Iterable[Lookalikes]) -> dict[str, Lookalikes]:
    return {stand_in.address: guess for guess in current for stand_in in guess.stand_ins}


def _count_off(stand_ins: Sequence[Record], left: Iterable[Record]) -> dict[str, Record]:
    """Gives as many of these drives as possible a record of their own.

    A record with no serial can go to any drive, so it is taken last. So is that of an absent one.
    """
    best_first = sorted(left, key=lambda each: (_is_unread(each), each.whereabouts is ABSENT))
    return {stand_ins[i].id: record for i, record in enumerate(best_first[: len(stand_ins)])}


def _ids(records: Iterable[Record]) -> set[str]:
    return {record.id for record in records}


def _is_unread(record: Record) -> bool:
    return record.identity.serial is None


def _parts(records: Iterable[Record]) -> list[int | None]:
    """None for the drive itself, and then the index of each VF that any of these records has."""
    return [None, *sorted({index for record in records for index in record.vfs})]


def _agreed(possible: Sequence[Retention]) -> Retention:
    return states.merged(possible, Doubt.LOOKALIKES)


def revise_guesses(node: NodeRecords, now: float) -> NodeRecords:
    """Brings each stand-in up to date, and settles the guesses that cannot wait."""
    current = guesses(node)
    unread_models = {guess.identity.model for guess in current if guess.identity.serial is None}
    revised, due = [], []
    for guess in current:
        records = *guess.stand_ins, *guess.candidates
        answers = {vf: _agreed(guess.possible(vf)) for vf in _parts(records)}
        vf_model = next(filter(None, (record.vf_model for record in records)), None)
        # A drive that no record fits is simply new, and has its own record at once.
        for stand_in in guess.stand_ins if guess.candidates else _own_records(guess):
            outdated = {
                vf: answer
                for vf, answer in answers.items()
                if states.gist(answer) != states.gist(stand_in.part(vf))
            }
            revised.append(_revised(replace(stand_in, vf_model=vf_model), outdated, now))
            is_disproved = any(stand_in.part(vf).accounted for vf in outdated)
            if is_disproved or guess.identity.model not in unread_models:
                due.append(stand_in.address)
    node = node.with_records(revised)
    for address in due:
        node = settle(node, address)
    return node


def _revised(stand_in: Record, answers: Mapping[int | None, Retention], now: float) -> Record:
    for vf, answer in answers.items():
        before = stand_in.part(vf)
        if before.accounted:  # a pod has used the drive on a guess that no longer holds
            answer = disproved(before, answer, now)
        stand_in = stand_in.with_part(vf, replace(answer, changes=before.changes + 1))
    return stand_in


def disproved(guessed: Retention, found: Retention, now: float) -> Retention:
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


def settle(node: NodeRecords, address: str) -> NodeRecords:
    """Makes the stand-in at that address the drive's own record, and so for the drives like it."""
    if node.by_address[address].whereabouts is not GUESSED:
        return node
    model = node.by_address[address].identity.model
    group = [guess for guess in guesses(node) if guess.identity.model == model]
    used_up = _used_up(group)
    candidates = {record.id: record for guess in group for record in guess.candidates}
    leftovers = [_left_over(r, group, node) for r in candidates.values() if r.id not in used_up]
    settled = [record for guess in group for record in _own_records(guess)]
    return node.without(used_up).with_records([*settled, *leftovers])


def _own_records(guess: Lookalikes) -> list[Record]:
    serials = [each.identity.serial for each in guess.candidates]
    expected: tuple[str, ...] = ()
    if guess.identity.serial is None and not guess.may_be_new and None not in serials:
        expected = tuple(each for each in serials if each is not None)
    return [
        replace(stand_in, whereabouts=PRESENT, has_arrived=False, expected_serials=expected)
        for stand_in in guess.stand_ins
    ]


def _used_up(group: Sequence[Lookalikes]) -> set[str]:
    """The IDs of the candidates that the drives' own records replace.

    A record must stay while its drive may be the absent one, unless a leftover can stand for it.
    Otherwise that drive would pass for a new one when it returns and shows its serial.
    """
    counted = _ids(record for guess in group for record in guess.counted_as.values())
    used_up: set[str] = set()
    for guess in group:
        serials_left = {r.identity.serial for r in guess.candidates if r.id not in counted}
        used_up |= _ids(r for r in guess.counted_as.values() if serials_left <= {r.identity.serial})
    return used_up


def _left_over(record: Record, group: Sequence[Lookalikes], node: NodeRecords) -> Record:
    """A candidate that stays as the record of an absent drive, though it may be a present one's."""
    suspects = [guess for guess in group if record.id in _ids(guess.candidates)]
    rivals = [each for guess in suspects for each in guess.candidates]
    # Row 2 would trust this record, though the drive may since have been used under its own.
    may_mislead = node.has_telling_serial(record) or any(
        each.identity.serial != record.identity.serial for each in rivals
    )
    for vf in _parts(rivals):
        agreed = _agreed([each for guess in suspects for each in guess.possible(vf)])
        if may_mislead or agreed.state not in (DataState.RETAINED, DataState.NEW):
            agreed = states.after(agreed, Happening(Trigger.DOUBTED, doubt=Doubt.LOOKALIKES))
        record = record.with_part(vf, replace(agreed, changes=record.part(vf).changes + 1))
    may_be = tuple(stand_in.id for guess in suspects for stand_in in guess.stand_ins)
    return replace(record, whereabouts=ABSENT, may_be=may_be)
