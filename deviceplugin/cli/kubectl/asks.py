"""`kubectl vfio quarantine`, and the sending of requests, which `retain` and `release` share."""

import asyncio
from collections.abc import Mapping, Sequence

import click

from deviceplugin.cli import output
from deviceplugin.cli import quarantine as quarantining
from deviceplugin.cli.kubectl import flags
from deviceplugin.core.holds import HoldKind
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.doctor import clearing
from deviceplugin.fleet import advice, asking, reports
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
    done, problems = await send(api, "quarantine", {node: requests}, seconds)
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


async def send(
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
