"""`kubectl vfio retain` and `release`: the commands that give nodes orders about drives' data."""

import asyncio
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import click
from click.core import ParameterSource
from msgspec import Struct

from deviceplugin.cli import options, output, receipts
from deviceplugin.cli import retention as retaining
from deviceplugin.cli.kubectl import asks, flags
from deviceplugin.core import names
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.retention.orders import Action, Order
from deviceplugin.core.state.history import Entry
from deviceplugin.doctor import describe
from deviceplugin.fleet import advice, asking, bulk, erases, reports, targets
from deviceplugin.fleet.bulk import DriveFilter
from deviceplugin.fleet.requests import NodeRequest
from deviceplugin.fleet.targets import Target
from deviceplugin.kube.client import ApiClient

_OUTCOMES = {
    Action.ERASE: "is being erased, which `kubectl vfio list` follows",
    Action.KEEP_DATA: "is free",
    Action.FORGET: "is forgotten",
}


class _OrderFlags(Struct, frozen=True):
    """The parameters that `retain` and `release` share."""

    node: str | None
    addresses: Sequence[str]
    retained_for: str | None
    resource: str | None
    unknown: bool
    selector: str | None
    yes: bool
    seconds: int

    @property
    def drives(self) -> DriveFilter:
        return DriveFilter(self.retained_for, self.resource, self.unknown)

    @property
    def chooses_many(self) -> bool:
        return self.drives != DriveFilter() or bool(self.selector)


def _not_empty(_context: object, _parameter: object, text: str | None) -> str | None:
    """Refuses an empty filter, as from a variable that is not set. It would choose every drive."""
    if text is not None and not text.strip():
        raise click.BadParameter("it is empty")
    return text


_order_parameters = options.stacked(
    click.argument("node", required=False, type=flags.parse_node),
    click.argument("addresses", metavar="[ADDRESS]...", nargs=-1),
    click.option(
        "--retained-for",
        type=names.parse_namespace,
        metavar="NAMESPACE",
        help="All that this namespace has, on any node or on NODE.",
    ),
    click.option("--resource", metavar="NAME", callback=_not_empty, help="This resource's drives."),
    click.option("--unknown", is_flag=True, help="The selected drives that are new or unknown."),
    click.option(
        "-l", "--selector", callback=_not_empty, help="The drives of the nodes with these labels."
    ),
    retaining.yes,
    flags.timeout,
)


class _Sent(Struct, frozen=True):
    """What has come of an order."""

    done: Sequence[Target] = ()
    """The targets for which a node has taken the order."""
    problems: Sequence[Reason] = ()
    request: str = ""
    """The ID that all of its requests have."""


@click.command()
@_order_parameters
@retaining.for_namespace
@flags.with_api
async def retain(api: ApiClient, tenant: str, **shared: Any) -> None:
    """Give devices, with what is on them, to a namespace."""
    order = Order(Action.RETAIN, by="", namespace=tenant)
    _print_outcome(await _give(api, order, _OrderFlags(**shared)), f"is retained for {tenant}")


@click.command()
@_order_parameters
@retaining.release_flags
@click.option("--wait", is_flag=True, help="Wait for each erase, and print its receipt.")
@options.output()
@flags.with_api
async def release(
    api: ApiClient,
    erase: bool,
    keep_data: bool,
    forget: bool,
    method: str | None,
    wait: bool,
    output_format: str,
    **shared: Any,
) -> None:
    """Free retained devices for any namespace.

    --retained-for, --resource, --unknown and -l choose many drives, and narrow each other. With
    --forget, give the serial of a drive that is gone for good, or the ID of its record. NODE can
    then be left out. --wait takes as long as the erases do, unless you give --timeout.
    """
    order = retaining.release_order("", erase, keep_data, forget, method)
    if wait and not erase:
        raise click.UsageError("--wait goes only with --erase")
    # The variable that sets the format is meant for all commands, so only the flag is refused.
    if output_format == "json" and not wait and _is_typed("output_format"):
        raise click.UsageError("only receipts can be printed as data; add --erase --wait")
    given = _OrderFlags(**shared)
    is_for_program = wait and output_format == "json"
    sent = await _give(api, order, given, plan_on_stderr=is_for_program)
    if wait:
        await _await_receipts(api, sent, _deadline(given.seconds), as_json=is_for_program)
    else:
        _print_outcome(sent, _OUTCOMES[order.action])


def _is_typed(parameter: str) -> bool:
    source = click.get_current_context().get_parameter_source(parameter)
    return source is ParameterSource.COMMANDLINE


def _print_outcome(sent: _Sent, outcome: str) -> None:
    for target in sent.done:
        output.paragraph(f"{target.key} on {target.node} {outcome}")
    if sent.problems:
        raise Refused(*sent.problems)


async def _give(
    api: ApiClient, order: Order, given: _OrderFlags, *, plan_on_stderr: bool = False
) -> _Sent:
    """Shows what the order would do, has the user confirm it, and sends it to the nodes.

    The order's `by` is not used, since a request's author is whoever the API server says that we
    are.
    """
    chosen = await _choose_targets(api, order, given)
    for target in chosen.targets:
        plan = retaining.plan_in_words(order, target.described)
        output.paragraph(plan, f"  {target.node}: ", err=plan_on_stderr)
    if chosen.remark:
        output.note(f"{chosen.remark}.")
    if not chosen.targets:
        if not chosen.left_out:
            output.paragraph(f"No reported device {given.drives}.", err=plan_on_stderr)
        return _Sent(problems=chosen.left_out)
    if not given.yes:
        count = len(chosen.targets)
        flags.confirm(f"Go ahead with these {count}?" if count > 1 else "Go ahead?")

    author, request_id = await asking.author(api), asking.new_id()
    requests: dict[str, dict[str, NodeRequest]] = {}
    for target in chosen.targets:
        requests.setdefault(target.node, {})[target.key] = asking.request(
            target.described,
            id=request_id,
            by=author,
            version=target.version,
            retain_for=order.namespace,
            keep_data=order.action is Action.KEEP_DATA,
            forget=order.action is Action.FORGET,
            method=order.method,
        )
    kind = "erase" if order.action is Action.ERASE else "retention"
    done, problems = await asks.send(api, kind, requests, given.seconds)
    taken = [target for target in chosen.targets if target.key in done[target.node]]
    return _Sent(taken, [*problems, *chosen.left_out], request_id)


async def _choose_targets(api: ApiClient, order: Order, given: _OrderFlags) -> targets.Choice:
    """The devices or records that the command line means."""
    node, addresses = given.node, given.addresses
    is_forgetting = order.action is Action.FORGET
    if is_forgetting and node and not (addresses or given.chooses_many):
        # The one argument is a serial or a record's ID, which is enough to find its node.
        addresses = [node]
        node = None
    if bool(addresses) == given.chooses_many:
        raise click.UsageError(
            "give either NODE and ADDRESS, or some of --retained-for, --resource, --unknown and -l"
        )
    if is_forgetting and not addresses and given.drives != DriveFilter(given.retained_for or ""):
        raise click.UsageError("--forget takes a serial, a record's ID or --retained-for NAMESPACE")
    if not is_forgetting:
        addresses = list(dict.fromkeys(map(retaining.parse_address, addresses)))
    fleet = await reports.read(api, node, given.selector)
    if node:
        asking.only_node(fleet, node)  # or a misspelt node would seem to have nothing retained
    if given.selector and not fleet.nodes:
        problem = f"no node that reports its devices has the labels {given.selector}"
        raise Refused(Reason(Cause.GONE, problem, "see `kubectl get nodes --show-labels`"))
    if given.chooses_many:
        return bulk.choose(fleet, given.drives, order.action)
    if is_forgetting:
        return targets.absent(fleet, addresses)
    (reported,) = fleet.nodes
    if not reported.report.version:  # an order has to name the state that the report shows
        raise asking.unusable_report(reported)
    return targets.at_addresses(reported, addresses, order.action)


def _deadline(seconds: int) -> float:
    """When `--wait` gives up. An erase can take hours, so the default --timeout is not for it."""
    source = click.get_current_context().get_parameter_source("seconds")
    return math.inf if source is ParameterSource.DEFAULT else time.monotonic() + seconds


async def _await_receipts(api: ApiClient, sent: _Sent, deadline: float, *, as_json: bool) -> None:
    """Prints a receipt for each erase once all have ended. Raises Refused unless all succeeded."""
    by_node: dict[str, list[Target]] = {}
    for target in sent.done:
        by_node.setdefault(target.node, []).append(target)
    answers = await asyncio.gather(
        *(
            erases.outcomes(api, of_node, sent.request, deadline, _print_progress)
            for of_node in by_node.values()
        )
    )

    found: list[Mapping[str, Any]] = []
    problems = list(sent.problems)
    for node, outcomes in zip(by_node, answers, strict=True):
        for outcome in outcomes:
            if isinstance(outcome, Entry):
                found.append({"node": node, **describe.receipt(outcome)})
            else:
                problems.append(outcome)
    failed = [receipt for receipt in found if receipt["problem"]]
    if as_json:
        output.as_json({"receipts": found})
    elif found:
        receipts.print_all(found)
        click.echo(f"\nErased: {len(found) - len(failed)}. Failed: {len(failed)}.")
    if problems := [*map(_failure, failed), *problems]:
        raise Refused(*problems)


def _print_progress(node: str, progress: str) -> None:
    output.paragraph(advice.with_kubectl(progress, node), f"  {node}: ", err=True)


def _failure(receipt: Mapping[str, Any]) -> Reason:
    problem = f"{receipt['device']} ({receipt['serial']}) on {receipt['node']} has not been erased"
    return Reason(Cause.FAILED_ERASE, problem, "do what `kubectl vfio doctor` says of it")
