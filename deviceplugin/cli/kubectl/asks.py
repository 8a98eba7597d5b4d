"""`kubectl vfio quarantine`, `retain` and `release`."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click

from deviceplugin.cli import output
from deviceplugin.cli import quarantine as quarantining
from deviceplugin.cli import retention as retaining
from deviceplugin.cli.kubectl import flags
from deviceplugin.core import names
from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.core.retention.orders import Action, Order
from deviceplugin.fleet import asking, reports, targets
from deviceplugin.fleet.nodereport import AsOf
from deviceplugin.fleet.requests import EVERY_DEVICE, NodeRequest
from deviceplugin.kube.client import ApiClient


@click.command()
@click.argument("node")
@quarantining.arguments
@flags.timeout
@flags.with_api
async def quarantine(
    api: ApiClient,
    node: str,
    addresses: Sequence[str],
    everything: bool,
    reason: str | None,
    clear: bool,
    seconds: int,
) -> None:
    """Take devices out of service, or put them back. A VM that has one keeps it."""
    text = quarantining.checked(addresses, everything, reason, clear)
    there, by = asking.only(await reports.read(api, node), node), await asking.author(api)
    known = {each["id"]: each for each in there.devices()}
    as_of, asked = there.report.as_of or AsOf(), {}
    for i in addresses or [EVERY_DEVICE]:
        version = None if as_of.versions is None else as_of.versions.get(i, "")
        asked[i] = asking.request(
            known.get(i, {}), by=by, seen=as_of.holds, version=version, reason=text, clear=clear
        )
    await _ask(api, "quarantine", {node: asked}, seconds, f"is {'no longer ' * clear}quarantined")


def _targets(command: Callable[..., Any]) -> Callable[..., Any]:
    for decorate in (
        flags.timeout,
        retaining.yes,
        click.option(
            "--retained-for",
            type=names.parse_namespace,
            metavar="NAMESPACE",
            help="All that this namespace has, on any node or on NODE.",
        ),
        click.argument("addresses", metavar="[ADDRESS]...", nargs=-1),
        click.argument("node", required=False),
    ):
        command = decorate(command)
    return command


@click.command()
@_targets
@retaining.for_namespace
@flags.with_api
async def retain(api: ApiClient, tenant: str, **rest: Any) -> None:
    """Give devices, with what is on them, to a namespace."""
    await _order(api, Order(Action.RETAIN, "", tenant), f"is retained for {tenant}", **rest)


@click.command()
@_targets
@retaining.how
@flags.with_api
async def release(api: ApiClient, erase: bool, keep_data: bool, forget: bool, **rest: Any) -> None:
    """Free retained devices for any namespace. To erase takes a right of its own.

    With --forget, give the serial of a drive that is gone for good, or the ID of its record. NODE
    can then be left out.
    """
    action = retaining.release_action(erase, keep_data, forget)
    outcome = {
        Action.ERASE: "is being erased, which `kubectl vfio list` follows",
        Action.KEEP_DATA: "is free",
        Action.FORGET: "is forgotten",
    }[action]
    await _order(api, Order(action, ""), outcome, **rest)


async def _order(
    api: ApiClient,
    order: Order,
    outcome: str,
    node: str | None,
    addresses: Sequence[str],
    retained_for: str | None,
    yes: bool,
    seconds: int,
) -> None:
    chosen = await _choose(api, order, node, addresses, retained_for)
    for target in chosen.targets:
        output.paragraph(retaining.plan(order, target.described), f"  {target.node}: ")
    if not chosen.targets:
        if chosen.left_out:
            raise Refused(*chosen.left_out)
        click.echo(f"No reported device is retained for {retained_for}.")
        return
    if not yes:
        click.confirm("Go ahead?", abort=True, err=True)
    by, asked = await asking.author(api), dict[str, dict[str, NodeRequest]]()
    for target in chosen.targets:
        asked.setdefault(target.node, {})[target.key] = asking.request(
            target.described,
            by=by,
            version=target.version,
            retain_for=order.namespace,
            keep_data=order.action is Action.KEEP_DATA,
            forget=order.action is Action.FORGET,
        )
    kind = "erase" if order.action is Action.ERASE else "retention"
    await _ask(api, kind, asked, seconds, outcome, chosen.left_out)


async def _choose(
    api: ApiClient,
    order: Order,
    node: str | None,
    addresses: Sequence[str],
    retained_for: str | None,
) -> targets.Choice:
    is_forgetting = order.action is Action.FORGET
    if is_forgetting and node and not (addresses or retained_for):
        addresses, node = [node], None  # a serial is enough to find its node
    if bool(addresses) == bool(retained_for):
        raise click.UsageError("give either NODE and ADDRESS, or --retained-for NAMESPACE")
    if not is_forgetting:
        addresses = list(dict.fromkeys(map(retaining.parse_address, addresses)))
    fleet = await reports.read(api, node)
    if retained_for:
        return targets.of_namespace(fleet, retained_for, order.action)
    if is_forgetting:
        return targets.absent(fleet, addresses)
    return targets.at_addresses(asking.only(fleet, node or ""), addresses, order.action)


async def _ask(
    api: ApiClient,
    kind: str,
    asked: Mapping[str, Mapping[str, NodeRequest]],
    seconds: int,
    outcome: str,
    left_out: Sequence[Reason] = (),
) -> None:
    answers = await asyncio.gather(
        *(asking.ask(api, n, kind, r, seconds) for n, r in asked.items())
    )
    problems = []
    for node, by_device in zip(asked, answers, strict=True):
        for device, problem in by_device.items():
            if problem:
                problems.append(problem)
            else:
                output.paragraph(
                    f"{'each device' if device == EVERY_DEVICE else device} on {node} {outcome}"
                )
    if problems or left_out:
        raise Refused(*dict.fromkeys(problems), *left_out)
