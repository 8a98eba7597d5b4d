"""`kubectl vfio list` and `history`: the commands that show what the reports have."""

from collections.abc import Iterable, Mapping, Sequence

import click
import msgspec

from deviceplugin.cli import cards, options, output, retention
from deviceplugin.cli import history as node_history
from deviceplugin.cli.kubectl import flags
from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.reasons import Cause
from deviceplugin.core.state.history import Entry, Filter
from deviceplugin.core.state.nodestate import State
from deviceplugin.doctor import describe
from deviceplugin.doctor.cardstatus import CardStatus
from deviceplugin.fleet import advice, asking, overview, questions, reports
from deviceplugin.fleet.overview import TOTALS_COLUMNS, UNAVAILABLE, Wanted
from deviceplugin.fleet.questions import NodeHistory
from deviceplugin.fleet.reported import Described, Fleet, Reported
from deviceplugin.kube.client import ApiClient

_WIDE_COLUMNS = {
    "PCI ID": "pciId",
    "USB ID": "usbId",
    "NUMA": "numaNode",
    "SERIAL": "serial",
    "PATH": "path",
    "DATA": "dataState",
}
"""The columns that `-o wide` adds: each header, with the JSON field that it shows."""


@click.command("list")
@flags.node
@flags.selector
@flags.namespace
@click.option("--resource", help="Only this resource's.")
@click.option("--state", type=click.Choice([*map(str, State), UNAVAILABLE]), help="Only these.")
@click.option("--pod", metavar="[NAMESPACE/]NAME", help="Only this pod's, or this VM's.")
@click.option("--by", type=click.Choice(["resource", "node", "namespace"]), help="Show totals.")
@options.output()
@flags.with_api
async def list_devices(
    api: ApiClient,
    node: str | None,
    selector: str | None,
    by: str | None,
    output_format: str,
    **filters: str | None,
) -> None:
    """Show every node's devices, and who has them."""
    fleet = await reports.read(api, node, selector)
    wanted = Wanted(**filters)
    # A generator, so that only one node's devices are decoded at a time.
    devices = (device for reported in fleet.nodes for device in wanted.devices(reported))
    records = [record for reported in fleet.nodes for record in wanted.records(reported)]
    on_demand = [
        (reported.node, card) for reported in fleet.nodes for card in wanted.cards(reported)
    ]
    if by:
        count = _print_totals(fleet, by, wanted, output_format)
    elif output_format == "json":
        described = [{"node": name, **msgspec.to_builtins(card)} for name, card in on_demand]
        count = output.as_json_list(
            "devices", devices, records=records, cards=described, unchecked=fleet.gaps()
        )
    else:
        count = _print_devices(devices, _WIDE_COLUMNS if output.is_wide() else {})
        _print_cards(on_demand)
        retention.print_records(records, ["node"])

    if not fleet.nodes:
        no_node = "No node that matches" if node or selector else "No node"
        click.echo(f"{no_node} reports its devices.", err=True)
    elif not (count or records or on_demand):
        output.paragraph(_why_no_devices(filters), err=True)
    for gap in fleet.gaps():
        output.note(f"{gap}.")


def _why_no_devices(filters: Mapping[str, str | None]) -> str:
    given = " ".join(f"--{name} {value}" for name, value in filters.items() if value)
    return f"No reported device matches {given}." if given else "No devices are reported."


def _print_devices(devices: Iterable[Described], more_columns: Mapping[str, str]) -> int:
    """Prints the table of devices, and returns how many it has."""
    headers = "NODE", "DEVICE", "RESOURCE", *more_columns, "STATE", "BY, OR WHY"
    fields = "id", "resource", *more_columns.values(), "state"
    rows = []
    for device in devices:
        cells = [device[field] for field in fields]
        rows.append((_node_cell(device), *cells, _by_or_why_cell(device)))
    if rows:
        output.table(headers, rows, headings=("NODE", "RESOURCE"))
    return len(rows)


def _print_cards(on_demand: Sequence[tuple[str, CardStatus]]) -> None:
    """Prints the cards that are on demand or are the host's. Each comes with its node's name."""
    if on_demand:
        click.echo("\nCards")
        rows = [
            [node, *cards.row(card), advice.with_kubectl(card.reason or "", node) or None]
            for node, card in on_demand
        ]
        output.table(["NODE", *cards.HEADERS, "WHY"], rows, headings=("NODE",))


def _node_cell(device: Described) -> str:
    cell: str = device["node"]
    if device["stale"]:
        cell += " (stale)"
    if device["cordoned"]:
        cell += " (cordoned)"
    return cell


def _by_or_why_cell(device: Described) -> str | None:
    """Who has the device, and why it is withheld. A reason that only names a holder is left out."""
    who = describe.who(device)
    is_repeat = who and device["cause"] in (Cause.OWNED, Cause.HELD)
    reasons = filter(None, [None if is_repeat else device["reason"], *device["otherReasons"]])
    why = advice.with_kubectl("; also, ".join(reasons), device["node"])
    return "; ".join(filter(None, (who, why))) or None


def _print_totals(fleet: Fleet, by: str, wanted: Wanted, output_format: str) -> int:
    """Prints a row of totals for each resource, node or namespace, and returns how many."""
    rows = [
        {by: key, **{column: counts[column] for column in TOTALS_COLUMNS}}
        for key, counts in overview.totals(fleet.nodes, by, wanted).items()
    ]
    if output_format == "json":
        output.as_json({"totals": rows, "unchecked": fleet.gaps()})
    elif rows:
        headers = [key.upper() for key in rows[0]]
        output.table(headers, [list(row.values()) for row in rows], headings=headers[:1])
    return len(rows)


@click.command()
@click.argument("node", required=False, type=flags.parse_node)
@click.argument("address", required=False, type=node_history.parse_device)
@node_history.filter_options
@flags.namespace
@flags.selector
@flags.timeout
@options.output()
@flags.with_api
async def history(
    api: ApiClient,
    node: str | None,
    address: str | None,
    pod: str | None,
    since: float | None,
    serial: str | None,
    namespace: str | None,
    selector: str | None,
    seconds: int,
    output_format: str,
) -> None:
    """Show who had each device, and each hold, loss, erase and change.

    A node's report has only its latest entries. With --serial, the nodes are asked for all.
    """
    identity = None
    if node:
        # This takes a read of its own, since the one for the history drops the devices.
        devices = asking.only_node(await reports.read(api, node), node).devices()
        identity = _identity_at(address, devices)
    wanted = Filter(identity or address, pod, namespace, since or 0, serial)

    fleet = await reports.read(api, node, selector, history=True)
    gaps = fleet.gaps(of_devices=False)
    rows: list[Described] = []
    asked = await questions.histories(api, fleet.nodes, serial, seconds) if serial else {}
    for reported in fleet.nodes:
        answer = asked.get(reported.node) or NodeHistory(reported.history())
        rows += (_row(entry, reported) for entry in answer.past.entries if wanted.keeps(entry))
        gap = answer.past.note_on_gap(wanted)
        if gap and not reported.stale:  # a stale one has its gap already
            gaps.append(f"{reported.node}: {gap}{_where_more_is(reported, answer, serial)}")
    node_history.print_entries(sorted(rows, key=lambda row: row["since"]), wanted, output_format)
    for gap in gaps:
        output.note(f"{gap}.")


def _row(entry: Entry, node: Reported) -> Described:
    row = {**describe.entry(entry), "node": node.node}
    if row["receipt"]:
        row["receipt"] = {"node": node.node, **row["receipt"]}
    return row


def _where_more_is(node: Reported, answer: NodeHistory, serial: str | None) -> str:
    """What to add to a note on missing entries. Nothing, if the node has given all that it has."""
    if answer.error:
        return f", since only its report was read: {answer.error}"
    if serial:
        return ""
    return (
        f"; `--serial` gets all of one drive, and {advice.on_node(node, 'history')} may have more"
    )


def _identity_at(address: str | None, devices: Sequence[Described]) -> Identity | None:
    """The identity of the device now at the address, which finds it under earlier ones too."""
    for device in devices:
        if device["id"] == address and (device["pciId"] or device["usbId"]):
            return Identity(
                place=device["path"] or device["id"],
                model=device["pciId"] or device["usbId"],
                serial=device["serial"],
            )
    return None
