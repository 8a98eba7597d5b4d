"""`kubectl vfio quarantine`, `retain` and `release`: the commands that send nodes requests."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click

from deviceplugin.cli import output
from deviceplugin.cli import quarantine as quarantining
from deviceplugin.cli import retention as retaining
from deviceplugin.cli.kubectl import flags
from deviceplugin.core import names
from deviceplugin.core.holds import HoldKind
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.retention.orders import Action, Order
from deviceplugin.doctor import clearing
from deviceplugin.fleet import advice, asking, reports, targets
from deviceplugin.fleet.nodereport import AsOf
from deviceplugin.fleet.reported import Described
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
    """Take devices out of service, or put them back.

    A VM that has one keeps it. ADDRESS is a PCI address, a mediated device's UUID or a USB port.
    """
    text = quarantining.checked_reason(addresses, everything, reason, clear)
    reported = asking.only_node(await reports.read(api, node), node)
    author = await asking.author(api)
    devices = {device["id"]: device for device in reported.devices()}
    as_of = reported.report.as_of or AsOf()
    requests = {}
    for address in addresses or [EVERY_DEVICE]:
        # A device with no hold has the empty version. A report may also give no versions at all.
        version = None if as_of.versions is None else as_of.versions.get(address, "")
        requests[address] = asking.request(
            devices.get(address, {}),
            by=author,
            seen=as_of.holds,
            version=version,
            reason=text,
            clear=clear,
        )
    done, problems = await _send(api, "quarantine", {node: requests}, seconds)
    if clear:
        await _print_cleared(api, node, done[node], devices)
    else:
        for address in done[node]:
            is_absent = address in devices and devices[address]["cause"] == Cause.GONE
            later = quarantining.ABSENT if is_absent else ""
            output.paragraph(f"{_subject(address)} on {node} is quarantined{later}")
    if problems:
        raise Refused(*problems)


async def _print_cleared(
    api: ApiClient, node: str, addresses: Sequence[str], before: Mapping[str, Described]
) -> None:
    """Says what has come of each clear. `before` has the devices as they were reported earlier."""
    reported = asking.only_node(await reports.read(api, node), node)
    after = {device["id"]: device for device in reported.devices()}
    for address in addresses:
        had = [HoldKind.QUARANTINE]  # taken on trust, where the report does not show the device
        if address in before:
            had = [hold["kind"] for hold in before[address]["holds"] if hold["device"] == address]
        outcome = advice.with_kubectl(clearing.outcome(had, after.get(address)), node)
        output.paragraph(f"{_subject(address)} on {node} {outcome}")
    if EVERY_DEVICE in addresses:
        for device in after.values():
            if device["resource"] and (why := clearing.why_still_out(device)):
                reason = advice.with_kubectl(why, node)
                output.note(f"{device['id']} stays out of service: {reason}.")


def _subject(device: str) -> str:
    return "each device" if device == EVERY_DEVICE else device


def _order_parameters(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the parameters that `retain` and `release` share, and pass on to `_give_order`."""
    # As with stacked decorators, the one that is applied last comes first on the command line.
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
@_order_parameters
@retaining.for_namespace
@flags.with_api
async def retain(api: ApiClient, tenant: str, **shared: Any) -> None:
    """Give devices, with what is on them, to a namespace."""
    order = Order(Action.RETAIN, by="", namespace=tenant)
    await _give_order(api, order, f"is retained for {tenant}", **shared)


@click.command()
@_order_parameters
@retaining.release_flags
@flags.with_api
async def release(
    api: ApiClient, erase: bool, keep_data: bool, forget: bool, **shared: Any
) -> None:
    """Free retained devices for any namespace.

    To erase takes a right of its own. With --forget, give the serial of a drive that is gone for
    good, or the ID of its record. NODE can then be left out.
    """
    action = retaining.release_action(erase, keep_data, forget)
    outcome = {
        Action.ERASE: "is being erased, which `kubectl vfio list` follows",
        Action.KEEP_DATA: "is free",
        Action.FORGET: "is forgotten",
    }[action]
    await _give_order(api, Order(action, by=""), outcome, **shared)


async def _give_order(
    api: ApiClient,
    order: Order,
    outcome: str,
    node: str | None,
    addresses: Sequence[str],
    retained_for: str | None,
    yes: bool,
    seconds: int,
) -> None:
    """Shows what the order would do, has the user confirm it, and sends it to the nodes.

    `outcome` is what to say of each device once it is done. The order's `by` is not used, since a
    request's author is whoever the API server says that we are.
    """
    chosen = await _choose_targets(api, order, node, addresses, retained_for)
    for target in chosen.targets:
        output.paragraph(retaining.plan_in_words(order, target.described), f"  {target.node}: ")
    if not chosen.targets:
        if chosen.left_out:
            raise Refused(*chosen.left_out)
        click.echo(f"No reported device is retained for {retained_for}.")
        return
    if not yes:
        flags.confirm("Go ahead?")

    author = await asking.author(api)
    requests: dict[str, dict[str, NodeRequest]] = {}
    for target in chosen.targets:
        requests.setdefault(target.node, {})[target.key] = asking.request(
            target.described,
            by=author,
            version=target.version,
            retain_for=order.namespace,
            keep_data=order.action is Action.KEEP_DATA,
            forget=order.action is Action.FORGET,
        )
    kind = "erase" if order.action is Action.ERASE else "retention"
    done, problems = await _send(api, kind, requests, seconds)
    for node_name, devices in done.items():
        for device in devices:
            output.paragraph(f"{device} on {node_name} {outcome}")
    if problems or chosen.left_out:
        raise Refused(*problems, *chosen.left_out)


async def _choose_targets(
    api: ApiClient,
    order: Order,
    node: str | None,
    addresses: Sequence[str],
    retained_for: str | None,
) -> targets.Choice:
    """The devices or records that the command line means."""
    is_forgetting = order.action is Action.FORGET
    if is_forgetting and node and not (addresses or retained_for):
        # The one argument is a serial or a record's ID, which is enough to find its node.
        addresses = [node]
        node = None
    if bool(addresses) == bool(retained_for):
        raise click.UsageError("give either NODE and ADDRESS, or --retained-for NAMESPACE")
    if not is_forgetting:
        addresses = list(dict.fromkeys(map(retaining.parse_address, addresses)))
    fleet = await reports.read(api, node)
    if node:
        asking.only_node(fleet, node)  # or a misspelt node would seem to have nothing retained
    if retained_for:
        return targets.of_namespace(fleet, retained_for, order.action)
    if is_forgetting:
        return targets.absent(fleet, addresses)
    (reported,) = fleet.nodes
    if not reported.report.version:  # an order has to name the state that the report shows
        raise asking.unusable_report(reported)
    return targets.at_addresses(reported, addresses, order.action)


async def _send(
    api: ApiClient, kind: str, requests: Mapping[str, Mapping[str, NodeRequest]], seconds: int
) -> tuple[dict[str, list[str]], list[Reason]]:
    """Sends the requests, which are by node and then by device, and waits for the answers.

    Returns each node's devices whose requests are done, and why the others are not.
    """
    answers = await asyncio.gather(
        *(asking.ask(api, node, kind, of_node, seconds) for node, of_node in requests.items())
    )
    done = {}
    problems: list[Reason] = []
    for node, by_device in zip(requests, answers, strict=True):
        done[node] = [device for device, problem in by_device.items() if not problem]
        problems += filter(None, by_device.values())
        if any(advice.quotes_node_command(why.problem) for why in by_device.values() if why):
            output.note(advice.how_to_run(asking.only_node(await reports.read(api, node), node)))
    return done, list(dict.fromkeys(problems))  # a silent node gives the same one for each device
