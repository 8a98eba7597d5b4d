"""`kubectl vfio assign` and `fit`: the commands about what cards serve, and could."""

import asyncio
import re
import sys
from collections import Counter
from collections.abc import Mapping, Sequence

import click

from deviceplugin.cli import assign as assigning
from deviceplugin.cli import cards, options, output
from deviceplugin.cli.kubectl import asks, flags
from deviceplugin.core import names
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.selection.resources import HOST
from deviceplugin.doctor.cardstatus import CardState, CardStatus
from deviceplugin.fleet import advice, asking, fit, reports, unscheduled
from deviceplugin.fleet.reported import Reported
from deviceplugin.fleet.requests import NodeRequest
from deviceplugin.kube.client import ApiClient
from deviceplugin.plans.cardorders import CardAction, CardOrder

_TRIAL_POLL_SECONDS = 0.5
_NEED = re.compile(r"(?P<name>[^=\s]+)(?:\s*=\s*(?P<count>[1-9][0-9]{0,5}))?")


@click.command()
@click.argument("node", type=flags.parse_node)
@assigning.arguments
@flags.timeout
@flags.with_api
async def assign(
    api: ApiClient,
    node: str,
    card: str,
    resource: str | None,
    to_host: bool,
    clear: bool,
    trial: bool,
    seconds: int,
) -> None:
    """Say which resource a card serves, or give it to the host.

    The card changes when its last VM has ended. --try takes an idle card through each of its uses,
    and leaves it as it was. The controller makes only the changes that were tried on that model.
    """
    order = assigning.checked_order("", resource, to_host, clear, trial)
    before = await _report_of(api, node)
    if before.report.version and before.report.cards is None:
        problem = f"the plugin on {node} is older than 0.4.0, and knows no assignments"
        raise Refused(Reason(Cause.UNSUPPORTED, problem, "upgrade it first"))
    request = _request(order, card, before, await asking.author(api))
    _, problems = await asks.send(api, "assign", {node: {card: request}}, seconds)
    if problems:
        raise Refused(*problems)

    if trial:
        sys.exit(0 if await _follow_trial(api, before, card) else 1)
    status = _card_in(await _report_of(api, node), card)
    outcome = cards.outcome(f"{status.id if status else card} on {node}", order, status)
    output.paragraph(advice.with_kubectl(outcome, node))


async def _report_of(api: ApiClient, node: str) -> Reported:
    return asking.only_node(await reports.read(api, node), node)


def _card_in(node: Reported, typed: str) -> CardStatus | None:
    """The card with this ID, or else the one of which it is another function."""
    same_slot = (
        c for c in node.cards if ":" in typed and names.slot_of(c.id) == names.slot_of(typed)
    )
    return next((card for card in node.cards if card.id == typed), None) or next(same_slot, None)


def _request(order: CardOrder, card: str, node: Reported, author: str) -> NodeRequest:
    reported = next((device for device in node.devices() if device["id"] == card), {})
    return asking.request(
        reported,
        by=author,
        serial=None,
        resource=order.resource if order.resource not in ("", HOST) else None,
        host=order.resource == HOST,
        clear=order.action is CardAction.CLEAR,
        trial=order.action is CardAction.TRY,
    )


async def _follow_trial(api: ApiClient, before: Reported, typed: str) -> bool:
    """Waits for the node to end a trial, and prints the results. Returns whether all has worked."""
    output.paragraph(f"Trying {typed} on {before.node}. If you stop this, it goes on.", err=True)
    while True:
        node = await _report_of(api, before.node)
        card = _card_in(node, typed)
        if node.stale:
            raise asking.unusable_report(node)
        if not card or card.state not in (CardState.TRYING, CardState.CHANGING):
            break
        await asyncio.sleep(_TRIAL_POLL_SECONDS)

    results = [result for result in node.report.trials if result not in before.report.trials]
    results = [result for result in results if not card or result.model == card.model]
    failure = None
    if card and card.failure and not card.failure.is_dismissed:
        failure = f"{card.failure.problem}; {card.failure.remedy}"
    elif card and card.state == CardState.FAILED:
        failure = card.reason
    uses = {use.use for use in card.uses} if card else {"its uses"}
    return cards.print_trial(f"{typed} on {node.node}", results, uses, failure)


def _needs(_context: object, _parameter: object, texts: Sequence[str]) -> Mapping[str, int]:
    needs: Counter[str] = Counter()
    for text in texts:
        if not (found := _NEED.fullmatch(text.strip())):
            raise click.BadParameter(f"{text!r}: expected NAME=COUNT, such as nvidia.com/H100=8")
        needs[found["name"]] += int(found["count"] or 1)
    return needs


@click.command("fit")
@click.argument("needs", metavar="NAME=COUNT...", nargs=-1, required=True, callback=_needs)
@flags.selector
@click.option("-n", "--namespace", help="Also count the drives that are retained for it.")
@options.output()
@flags.with_api
async def count_fitting(
    api: ApiClient,
    needs: Mapping[str, int],
    selector: str | None,
    namespace: str | None,
    output_format: str,
) -> None:
    """Count how many more VMs with these devices fit.

    It counts the free devices, and the idle cards that could be assigned. It does not count CPUs or
    memory. NAME is a resource or its DeviceClass.
    """
    fleet = await reports.read(api)
    if unknown := fit.unknown_names(fleet, needs):
        raise Refused(*(unscheduled.no_such_resource(name, fleet) for name in unknown))
    chosen = await reports.read(api, selector=selector) if selector else fleet
    answer = fit.count(chosen.nodes, fleet, needs, namespace)
    total = sum(answer.nodes.values())
    if output_format == "json":
        output.as_json({"fit": total, "nodes": answer.nodes})
    else:
        if answer.nodes:
            rows = [[name, n, answer.with_changes[name]] for name, n in answer.nodes.items()]
            output.table(["NODE", "FIT", "ONCE CARDS ARE ASSIGNED"], rows)
        click.echo(f"VMs that fit: {total}.")
    for note in *answer.notes, *chosen.gaps(of_devices=bool(namespace)):
        output.note(f"{note}.")
