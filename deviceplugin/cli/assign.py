"""`assign`: says which resource a card serves. `kubectl vfio assign` shares its arguments."""

import re
import sys
import time
from collections.abc import Sequence

import click

from deviceplugin.cli import cards, completion, options, output
from deviceplugin.core import names
from deviceplugin.core.assignments import assignmentreasons
from deviceplugin.core.assignments.records import CardAssignment
from deviceplugin.core.selection.resources import HOST
from deviceplugin.doctor import cardstatus
from deviceplugin.look import assigning, facts
from deviceplugin.look.retention import OutdatedLook
from deviceplugin.look.settings import Settings
from deviceplugin.plans.cardorders import CardAction, CardOrder
from deviceplugin.store import locks
from deviceplugin.store.documents import Assignments

_LOOKS = 5
"""How often to look again if `prepare` moves the card's record on just as it is being edited."""
_POLL_SECONDS = 0.2
_NAME_OFF_PCI = re.compile(r"[A-Za-z][-\w.]{0,62}", re.ASCII)
"""The name of a parent of mediated devices that is no PCI device, such as `mtty`."""


def _card_id(context: object, parameter: object, text: str) -> str:
    try:
        return names.parse_device_id(text)
    except ValueError:
        if _NAME_OFF_PCI.fullmatch(text.strip()):
            return text.strip()
    raise click.BadParameter(f"{text!r}: expected a card's PCI address, such as 0000:3b:00.0")


arguments = options.stacked(
    click.argument("card", callback=_card_id, shell_complete=completion.pci_addresses),
    click.argument("resource", required=False, type=names.parse_resource_name),
    # No variable sets these, since each is an order.
    click.option("--host", "to_host", is_flag=True, help="Keep the card from passthrough."),
    click.option("--clear", is_flag=True, help="Take a person's choice back."),
    click.option(
        "--try", "trial", is_flag=True, help="Take the idle card through each of its uses."
    ),
)


def checked_order(
    by: str, resource: str | None, to_host: bool, clear: bool, trial: bool
) -> CardOrder:
    """The order that the `arguments` mean. Raises UsageError unless they give exactly one."""
    if [bool(resource), to_host, clear, trial].count(True) != 1:
        raise click.UsageError("give either a resource, --host, --clear or --try")
    if clear or trial:
        return CardOrder(CardAction.CLEAR if clear else CardAction.TRY, by)
    return CardOrder(CardAction.ASSIGN, by, resource or HOST)


@click.command()
@arguments
@options.host(snapshots=False)
def assign(
    settings: Settings, card: str, resource: str | None, to_host: bool, clear: bool, trial: bool
) -> None:
    """Say which resource a card serves, or give it to the host.

    The choice is stored at once, and lasts across reboots. `prepare` changes the card when its last
    VM has ended. The resource needs `onDemand: true` under `prepare`.

    --try changes the card now, and leaves it as it was. The controller makes only the changes that
    have been tried on some card of that model.

    \b
    Example:
      vfio-device-plugin assign 0000:3b:00.0 --try
      vfio-device-plugin assign 0000:3b:00.0 nvidia.com/L40S-24Q
    """
    order = checked_order(settings.user, resource, to_host, clear, trial)
    options.note_configuration(settings)
    record = _store(settings, card, order)
    if trial:
        sys.exit(0 if _finish_trial(settings, record) else 1)
    host = facts.look(settings, as_served=True)
    status = next((each for each in cardstatus.of_all(host) if each.id == record.card), None)
    output.paragraph(cards.outcome(record.card, order, status))


def _store(settings: Settings, card: str, order: CardOrder) -> CardAssignment:
    """Carries the order out, and returns the card's new record."""
    for look in range(1, _LOOKS + 1):
        now = facts.look(settings, as_served=True)
        try:
            (record,) = assigning.carry_out(settings, now, {card: order}).values()
            break
        except OutdatedLook:
            if look == _LOOKS:
                raise
    return record


def _finish_trial(settings: Settings, begun: CardAssignment) -> bool:
    """Sees a trial to its end, and prints the results. Returns whether all has worked."""
    assert begun.trial
    output.paragraph(f"Trying {begun.card}. If you stop this, `prepare` finishes it.", err=True)
    record = begun
    while record.is_on_its_way and not record.is_stuck:
        if locks.is_taken(settings.store, locks.PREPARE):
            time.sleep(_POLL_SECONDS)
        else:
            _prepare_card(settings, begun.card)
        record = _stored(settings.store.load(Assignments).cards, begun)
    results = [result for result in record.tried if result.at >= begun.trial.since]
    failure = record.open_failure
    reason = assignmentreasons.failed_change(record, failure) if failure else None
    uses = {use.result.use for use in begun.trial.to_do}
    return cards.print_trial(begun.card, results, uses, str(reason) if reason else None)


def _stored(records: Sequence[CardAssignment], begun: CardAssignment) -> CardAssignment:
    """The card's record now. If that is lost, an empty one, so that the wait ends."""
    lost = CardAssignment(begun.card, begun.identity)
    return next((record for record in records if record.card == begun.card), lost)


def _prepare_card(settings: Settings, card: str) -> None:
    """Does the work of `prepare` for this card alone, where none is running."""
    from deviceplugin.provision.prepare import drivers, rounds

    try:
        rounds.once(settings, lambda change: None, restore=False, only_card=card)
    except KeyboardInterrupt:
        raise drivers.Interrupted from None
    time.sleep(_POLL_SECONDS)  # the card may be waiting for a holder
