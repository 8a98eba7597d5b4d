"""`kubectl vfio quarantine`, `retain` and `release`."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click
from msgspec.structs import replace

from deviceplugin.cli import options, output
from deviceplugin.cli import quarantine as quarantining
from deviceplugin.cli import retention as retaining
from deviceplugin.cli.kubectl import flags
from deviceplugin.core import names
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.retention import Action, Order
from deviceplugin.fleet import asking, reports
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
    asked = {
        i: asking.request(there, "quarantine", known.get(i, {}), by=by, reason=text, clear=clear)
        for i in addresses or [EVERY_DEVICE]
    }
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
        click.argument("addresses", metavar="[ADDRESS]...", nargs=-1, callback=options.device_id),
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
async def release(api: ApiClient, erase: bool, keep_data: bool, **rest: Any) -> None:
    """Free retained devices for any namespace. To erase takes a right of its own."""
    outcome = "is being erased, which `kubectl vfio list` follows" if erase else "is free"
    await _order(api, Order(retaining.release_action(erase, keep_data), ""), outcome, **rest)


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
    if bool(addresses) == bool(retained_for):
        raise click.UsageError("give either NODE and ADDRESS, or --retained-for NAMESPACE")
    fleet, unsure = await reports.read(api, node), list[Reason]()
    if node and addresses:
        there = asking.only(fleet, node)
        known = {each["id"]: each for each in there.devices()}
        targets = [(there, known.get(i, {"id": i})) for i in addresses]
    else:
        targets = [(n, d) for n in fleet.nodes for d in n.devices() if d["dataOf"] == retained_for]
        gaps = [
            f"{n.node}: {n.stale or n.report.omitted}"
            for n in fleet.nodes
            if n.stale or n.hides_taken_devices
        ]
        for gap in filter(None, [*gaps, fleet.unchecked]):
            unsure.append(
                Reason(
                    Cause.UNREADABLE, f"{retained_for} may have more ({gap})", "run it again later"
                )
            )
    kind = "erase" if order.action is Action.ERASE else "retention"
    if unnamed := [d["id"] for _, d in targets if kind == "erase" and not d.get("serial")]:
        problem = f"the report shows no serial of {', '.join(unnamed)}, which an erase names"
        raise Refused(
            Reason(
                Cause.UNIDENTIFIED,
                problem,
                "only an NVMe drive can be erased; `prepare` reads its serial",
            )
        )
    for there, device in targets:
        output.paragraph(retaining.plan(order, device), f"  {there.node}: ")
    if not targets:
        click.echo(f"No reported device is retained for {retained_for}.")
    elif yes or click.confirm("Go ahead?", abort=True, err=True):
        fields = {"by": await asking.author(api), "retain_for": order.namespace}
        asked: dict[str, dict[str, NodeRequest]] = {}
        for there, device in targets:
            request = asking.request(there, kind, device, **fields)
            asked.setdefault(there.node, {})[device["id"]] = replace(
                request, keep_data=order.action is Action.KEEP_DATA
            )
        await _ask(api, kind, asked, seconds, outcome, unsure)
    if unsure:
        raise Refused(*unsure)


async def _ask(
    api: ApiClient,
    kind: str,
    asked: Mapping[str, Mapping[str, NodeRequest]],
    seconds: int,
    outcome: str,
    unsure: Sequence[Reason] = (),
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
    if problems:
        raise Refused(*dict.fromkeys(problems), *unsure)
