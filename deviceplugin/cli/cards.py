"""Prints the cards that are on demand, and the outcome of orders about them, for both commands."""

from collections.abc import Collection, Sequence

import click

from deviceplugin.cli import output
from deviceplugin.core.assignments import assignmentreasons
from deviceplugin.core.assignments.records import AssignedBy, Tried
from deviceplugin.doctor.cardstatus import CardState, CardStatus
from deviceplugin.plans.cardorders import CardAction, CardOrder

HEADERS = "CARD", "STATE", "IDLE", "CHOSEN BY", "RESOURCE"


def row(card: CardStatus) -> list[object]:
    """The card's cells under `HEADERS`."""
    assigned_by = None if card.assigned_by == AssignedBy.NOBODY else card.assigned_by
    return [card.id, card.state, "yes" if card.idle else "no", assigned_by, card.resource]


def print_table(cards: Sequence[CardStatus]) -> None:
    """Prints one node's cards, if it has any."""
    if cards:
        click.echo("\nCards")
        output.table(HEADERS, [row(card) for card in cards])


def outcome(card_id: str, order: CardOrder, status: CardStatus | None) -> str:
    """What has become of an assigned or cleared card. `status` is None if it has no goal."""
    if order.action is CardAction.CLEAR:
        if not status:
            return f"{card_id} follows the configuration again."
        serves = f"It serves {status.resource}" if status.resource else "It serves no resource"
        return f"{card_id} is nobody's choice now. {serves}, until it is assigned anew."
    assigned = f"{card_id} is assigned to {assignmentreasons.in_words(order.resource)}."
    if not status or status.state in (CardState.READY, CardState.HOST):
        return assigned
    if status.reason:
        return f"{assigned} It has yet to change: {status.reason}."
    return f"{assigned} `prepare` is changing it."


def print_trial(
    card_id: str, results: Sequence[Tried], uses: Collection[str], failure: str | None
) -> bool:
    """Prints what a trial of these uses has found. Returns whether all of it has worked.

    `failure` says why the card could not be emptied, or could not go back.
    """
    worked = [result for result in results if not result.problem]
    if worked:
        rows = [
            [each.use, each.devices, f"{each.seconds_in:.1f} s", f"{each.seconds_out:.1f} s"]
            for each in worked
        ]
        output.table(["USE", "DEVICES", "IN", "OUT"], rows)
    for result in results:
        if result.problem:
            output.paragraph(
                f"{result.use}: {result.problem}; {result.remedy}", "Failed: ", err=True
            )
    untried = sorted(set(uses) - {result.use for result in results})
    if failure:
        output.paragraph(failure, "Failed: ", err=True)
    elif untried:
        called_off = "since the card was taken, assigned or left out of the configuration meanwhile"
        output.paragraph(f"{', '.join(untried)}, {called_off}", "Not tried: ", err=True)
    if worked and not failure:
        output.paragraph(
            f"{card_id} is as it was. The controller may now make these changes on each "
            f"{worked[0].model}."
        )
    return not (failure or untried) and len(worked) == len(results)
