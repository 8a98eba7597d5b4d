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

from deviceplugin.core import identity
from deviceplugin.core.identity import Likeness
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


def guesses(node: NodeRecords) -> list[Guess]:
    """Row 3, for each drive that has a stand-in."""
    stand_ins = [record for record in node.records if record.whereabouts is GUESSED]
    unclaimed = node.unclaimed()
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
            answer = disproved(before, answer, now)
        stand_in = stand_in.with_part(vf, replace(answer, changes=before.changes + 1))
    vf_models = (record.vf_model for record in (stand_in, *guess.candidates))
    return replace(stand_in, vf_model=next(filter(None, vf_models), None))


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
