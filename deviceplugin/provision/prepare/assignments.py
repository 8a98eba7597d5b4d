"""Keeps the record of each assigned card up with what a round of `prepare` has done to it."""

import time
from collections.abc import Mapping

from msgspec.structs import replace

from deviceplugin.core.assignments import assignmentreasons, progress
from deviceplugin.core.assignments.goals import Records
from deviceplugin.core.assignments.progress import CardProgress
from deviceplugin.core.assignments.records import CardAssignment, Stage
from deviceplugin.core.holds import BY_PREPARE
from deviceplugin.core.reasons import Reason
from deviceplugin.core.state.history import ASSIGN, TRIAL
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.plans import assignedcards, phases
from deviceplugin.plans.steps import Step
from deviceplugin.store import assignments, history
from deviceplugin.store.directory import Store


class ChangingCards:
    """The cards that had yet to reach their goals when one pass through the phases began."""

    def __init__(self, store: Store, first_look: HostFacts) -> None:
        self._store = store
        records = {i: notes.assignment for i, notes in first_look.state.usage.notes.items()}
        self._versions = {
            card: record.version
            for card, record in records.items()
            if record and record.stage is not Stage.DONE
        }
        """Each card's version then. What the pass has found says nothing about a later goal."""
        self._written: set[str] = set()
        self._failures: dict[str, Reason] = {}

    def before_write(self, step: Step, now: HostFacts) -> None:
        """Stores that the step's card is being changed, so that a crash of the node will show."""
        card = assignedcards.card_of_step(step, now)
        if not card or card.id not in self._versions or card.id in self._written:
            return
        boot_id = now.state.inventory.boot_id

        def marked(records: Records) -> Records:
            record = self._unchanged(records).get(card.id)
            return {card.id: replace(record, writing_in=boot_id)} if record else {}

        assignments.edit(self._store, now.state.inventory, marked)
        self._written.add(card.id)

    def failed(self, step: Step, failure: Reason, now: HostFacts) -> None:
        """Takes note of a step that was tried in vain."""
        if card := assignedcards.card_of_step(step, now):
            self._failures.setdefault(card.id, failure)

    def may_still_settle(self, now: HostFacts) -> bool:
        """Whether a card that has just been written to seems to have failed, though no write has.

        Its driver may only need a moment, as to list the types of new VFs.
        """
        found = self._progress(now)
        return any(found[i].failure for i in found.keys() & self._written - self._failures.keys())

    def advance(self, now: HostFacts) -> bool:
        """Moves each record on. Returns whether any card has a new goal."""
        if not (found := self._progress(now)):
            return False
        moment = time.time()
        moved: list[tuple[CardAssignment, CardAssignment]] = []

        def advanced(records: Records) -> Records:
            for card, record in self._unchanged(records).items():
                if card in found:
                    moved.append((record, progress.advanced(record, found[card], moment)))
            return {before.card: after for before, after in moved}

        assignments.edit(self._store, now.state.inventory, advanced)
        for before, after in moved:
            self._note_in_history(before, after, now)
        return any(before.version != after.version for before, after in moved)

    def _unchanged(self, records: Records) -> Records:
        return {i: each for i, each in records.items() if each.version == self._versions.get(i)}

    def _progress(self, now: HostFacts) -> Mapping[str, CardProgress]:
        notes = ((card, now.notes(card).assignment) for card in self._versions)
        records = self._unchanged({card: record for card, record in notes if record})
        planned = phases.changes_to_cards(now) if records else []
        found = {}
        for card, record in records.items():
            found[card] = assignedcards.progress_of(record, planned, now)
            if failure := self._failures.get(card):
                found[card] = replace(found[card], is_reached=False, failure=failure)
        return found

    def _note_in_history(
        self, before: CardAssignment, after: CardAssignment, now: HostFacts
    ) -> None:
        def note(event: str, detail: str) -> None:
            history.note(self._store, now.state.inventory, event, [after.card], BY_PREPARE, detail)

        for result in after.tried:
            if result not in before.tried:
                note(TRIAL, f"{result.use}: {result.problem or f'{result.devices} devices'}")
        if after.failure and after.failure != before.failure:
            back_to = assignmentreasons.in_words(after.choice.resource)
            note(ASSIGN, f"back to {back_to}, since {after.failure.problem}")
