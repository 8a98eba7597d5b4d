"""Row 3 of `matching`: what holds for a drive that might be any of several records.

A guessed drive gets a *stand-in* record, with what its candidates agree on. The candidates stay as
they are, so that the drive's serial can still find the true one once it has been read.

A guess is *settled* when nothing more can be learnt, or when its candidates would no longer cover
the truth: once the serials have been read, when the drive's state changes, or when it leaves. The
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
    """The records that any of these drives might be."""
    counted_as: Mapping[str, Record]
    """The candidate that each stand-in uses up, by the stand-in's ID."""
    may_be_new: bool
    """Whether such a drive may be none of the candidates, but a drive never seen before."""

    @property
    def identity(self) -> Identity:
        return self.stand_ins[0].identity

    def possible(self, vf: int | None) -> list[Retention]:
        """Each retention that such a drive, or that VF of it, might have."""
        found = [candidate.part(vf) for candidate in self.candidates]
        return [*found, NEW] if self.may_be_new else found


def guesses(node: NodeRecords) -> list[Lookalikes]:
    """The node's guesses: each group of like drives that have stand-ins, with its candidates."""
    unclaimed = node.unclaimed()
    found = []
    taken: set[str] = set()
    for stand_ins in _stand_ins_by_likeness(node):
        candidates = [
            record
            for record in unclaimed
            if identity.compare(record.identity, stand_ins[0].identity) is not Likeness.DIFFERENT
        ]
        available = [record for record in candidates if record.id not in taken]
        counted = {} if stand_ins[0].has_arrived else _count_off(stand_ins, available)
        taken |= _ids(counted.values())
        may_be_new = len(counted) < len(stand_ins)
        found.append(Lookalikes(stand_ins, candidates, counted, may_be_new))

    # Where there are more drives than records, any drive that shares those may be the new one.
    short = (guess for guess in found if guess.may_be_new and not guess.stand_ins[0].has_arrived)
    too_few = {record.id for guess in short for record in guess.candidates}
    return [
        replace(guess, may_be_new=True) if too_few & _ids(guess.candidates) else guess
        for guess in found
    ]


def _stand_ins_by_likeness(node: NodeRecords) -> list[list[Record]]:
    """The stand-ins in groups that nothing tells apart, in the order in which they pick records."""
    groups: dict[object, list[Record]] = {}
    for record in node.records:
        if record.whereabouts is GUESSED:
            likeness = record.identity.model, record.identity.serial, record.has_arrived
            groups.setdefault(likeness, []).append(record)
    # A drive with an unread serial can take any record, so it gets its turn last.
    return sorted(groups.values(), key=lambda drives: _is_unread(drives[0]))


def guess_about(node: NodeRecords, address: str) -> Lookalikes | None:
    """The guess that the drive at this address is part of, unless it has a record of its own."""
    return by_address(guesses(node)).get(address)


def by_address(current: Iterable[Lookalikes]) -> dict[str, Lookalikes]:
    """The guess that each guessed drive is part of, by the drive's address."""
    return {stand_in.address: guess for guess in current for stand_in in guess.stand_ins}


def _count_off(stand_ins: Sequence[Record], available: Iterable[Record]) -> dict[str, Record]:
    """Pairs as many of these drives as possible with a record each, by the stand-in's ID.

    A record with no serial can go to any drive, so it is taken last. Where that does not decide,
    the record of an absent drive is taken last.
    """
    best_first = sorted(
        available, key=lambda record: (_is_unread(record), record.whereabouts is ABSENT)
    )
    chosen = best_first[: len(stand_ins)]
    return {stand_ins[turn].id: record for turn, record in enumerate(chosen)}


def _ids(records: Iterable[Record]) -> set[str]:
    return {record.id for record in records}


def _is_unread(record: Record) -> bool:
    return record.identity.serial is None


def _parts(records: Iterable[Record]) -> list[int | None]:
    """None for the drive itself, and then the index of each VF that any of these records has."""
    return [None, *sorted({index for record in records for index in record.vfs})]


def _agreed(possible: Sequence[Retention]) -> Retention:
    """The retention of a drive that might have any of these."""
    return states.merged(possible, Doubt.LOOKALIKES)


def revise_guesses(node: NodeRecords, now: float) -> NodeRecords:
    """Gives each stand-in what its candidates now agree on, after a look or a change to them.

    A guess is settled if a pod has used the drive on an answer that no longer holds, or if all
    guessed drives of the model have had their serials read. A drive that turns out to have no
    serial shows an empty one, which counts as read. A failed read leaves the guess open.
    """
    current = guesses(node)
    unread_models = {guess.identity.model for guess in current if guess.identity.serial is None}
    revised, due = [], []
    for guess in current:
        records = *guess.stand_ins, *guess.candidates
        answers = {vf: _agreed(guess.possible(vf)) for vf in _parts(records)}
        vf_model = next((record.vf_model for record in records if record.vf_model), None)
        # A drive that no record fits is simply new, and has its own record at once.
        stand_ins = guess.stand_ins if guess.candidates else _own_records(guess)
        for stand_in in stand_ins:
            outdated = {
                vf: answer
                for vf, answer in answers.items()
                if states.gist(answer) != states.gist(stand_in.part(vf))
            }
            revised.append(_revised(replace(stand_in, vf_model=vf_model), outdated, now))
            is_disproved = any(stand_in.part(vf).accounted for vf in outdated)
            can_learn_more = guess.identity.model in unread_models
            if is_disproved or not can_learn_more:
                due.append(stand_in.address)
    node = node.with_records(revised)
    for address in due:
        node = settle(node, address)
    return node


def _revised(stand_in: Record, answers: Mapping[int | None, Retention], now: float) -> Record:
    """The stand-in with a new retention for each part in `answers`."""
    for vf, answer in answers.items():
        before = stand_in.part(vf)
        if before.accounted:  # a pod has used the drive on a guess that no longer holds
            answer = disproved(before, answer, now)
        stand_in = stand_in.with_part(vf, replace(answer, changes=before.changes + 1))
    return stand_in


def disproved(guessed: Retention, found: Retention, now: float) -> Retention:
    """The retention of a drive that was wrongly treated as `guessed`. It is always unknown.

    The drive may hold the data of `guessed.namespace` as well as that of `found`, and the pod that
    has it may still restart. A caller that knows only that the guess was wrong passes it as both.
    """
    doubted = Happening(
        Trigger.DOUBTED,
        now,
        namespace=guessed.namespace,
        pod=guessed.pod,
        accounts_for=guessed.accounted,
        doubt=Doubt.LOOKALIKES,
    )
    return states.after(found, doubted)


def settle(node: NodeRecords, address: str) -> NodeRecords:
    """Ends the guess about the drive at this address, and about all drives of its model.

    Each stand-in becomes its drive's own record, and each candidate is used up or left over.
    """
    if node.by_address[address].whereabouts is not GUESSED:
        return node
    model = node.by_address[address].identity.model
    group = [guess for guess in guesses(node) if guess.identity.model == model]
    used_up = _used_up(group)
    candidates = {record.id: record for guess in group for record in guess.candidates}
    leftovers = [
        _left_over(record, group, node)
        for record in candidates.values()
        if record.id not in used_up
    ]
    settled = [record for guess in group for record in _own_records(guess)]
    return node.without(used_up).with_records([*settled, *leftovers])


def _own_records(guess: Lookalikes) -> list[Record]:
    """The stand-ins as their drives' own records, with the serials that those may yet show."""
    serials = [candidate.identity.serial for candidate in guess.candidates]
    expected: tuple[str, ...] = ()
    if guess.identity.serial is None and not guess.may_be_new and None not in serials:
        expected = tuple(serial for serial in serials if serial is not None)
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
        uncounted = [record for record in guess.candidates if record.id not in counted]
        serials_left = {record.identity.serial for record in uncounted}
        for record in guess.counted_as.values():
            if serials_left <= {record.identity.serial}:
                used_up.add(record.id)
    return used_up


def _left_over(record: Record, group: Sequence[Lookalikes], node: NodeRecords) -> Record:
    """A candidate that stays as the record of an absent drive, though it may be a present one's."""
    suspects = [guess for guess in group if record.id in _ids(guess.candidates)]
    rivals = [rival for guess in suspects for rival in guess.candidates]
    serials_differ = any(rival.identity.serial != record.identity.serial for rival in rivals)
    # Row 2 would trust this record, though the drive may since have been used under its own.
    may_mislead = node.has_telling_serial(record) or serials_differ
    for vf in _parts(rivals):
        agreed = _agreed([retention for guess in suspects for retention in guess.possible(vf)])
        if may_mislead or agreed.state not in (DataState.RETAINED, DataState.NEW):
            agreed = states.after(agreed, Happening(Trigger.DOUBTED, doubt=Doubt.LOOKALIKES))
        record = record.with_part(vf, replace(agreed, changes=record.part(vf).changes + 1))
    may_be = tuple(stand_in.id for guess in suspects for stand_in in guess.stand_ins)
    return replace(record, whereabouts=ABSENT, may_be=may_be)
