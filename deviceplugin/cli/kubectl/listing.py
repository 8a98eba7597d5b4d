"""`kubectl vfio list` and `history`."""

from collections.abc import Iterable, Sequence

import click

from deviceplugin.cli import history as on_node
from deviceplugin.cli import options, output, retention
from deviceplugin.cli.kubectl import flags
from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.state import history as entries
from deviceplugin.core.state.nodestate import State
from deviceplugin.doctor import describe
from deviceplugin.fleet import asking, reported, reports
from deviceplugin.fleet.reported import Described, Fleet, Wanted
from deviceplugin.kube.client import ApiClient

_WIDE = {
    "PCI ID": "pciId",
    "USB ID": "usbId",
    "NUMA": "numaNode",
    "SERIAL": "serial",
    "PATH": "path",
    "DATA": "dataState",
}


@click.command("list")
@flags.node
@flags.selector
@flags.namespace
@click.option("--resource", help="Only this resource's.")
@click.option("--state", type=click.Choice([*map(str, State), "unavailable"]), help="Only these.")
@click.option("--pod", metavar="[NAMESPACE/]NAME", help="Only this pod's, or this VM's.")
@click.option("--by", type=click.Choice(["resource", "node", "namespace"]), help="Show totals.")
@options.output("table", "wide", "json")
@flags.with_api
async def list_devices(
    api: ApiClient,
    node: str | None,
    selector: str | None,
    by: str | None,
    output_format: str,
    **filters: str | None,
) -> None:
    """Show every node's devices, who has them, and why one is withheld."""
    fleet, wanted = await reports.read(api, node, selector), Wanted(**filters)
    devices = (device for each in fleet.nodes for device in wanted.devices(each))
    records = [record for each in fleet.nodes for record in wanted.records(each)]
    if by:
        count = _totals(fleet, by, wanted, output_format)
    elif output_format == "json":
        count = output.as_json_list("devices", devices, records=records, unchecked=fleet.gaps())
    else:
        count = _table(devices, _WIDE if output_format == "wide" else {})
        retention.print_records(records, ["node"])
    if not fleet.nodes:
        click.echo(
            f"No node {'that matches ' * bool(node or selector)}reports its devices.", err=True
        )
    elif not count:
        asked = [f"--{name} {value}" for name, value in filters.items() if value]
        output.paragraph(
            f"No reported device matches {' '.join(asked)}."
            if asked
            else "No devices are reported.",
            err=True,
        )
    for gap in fleet.gaps():
        output.note(f"{gap}.")


def _table(devices: Iterable[Described], more: dict[str, str]) -> int:
    rows = [
        (
            d["node"] + " (stale)" * d["stale"] + " (cordoned)" * d["cordoned"],
            *(d[key] for key in ("id", "resource", *more.values(), "state")),
            _by_or_why(d),
        )
        for d in devices
    ]
    if rows:
        output.table(("NODE", "DEVICE", "RESOURCE", *more, "STATE", "BY, OR WHY"), rows, cut=False)
    return len(rows)


def _by_or_why(device: Described) -> str | None:
    who = describe.who(device)
    says_the_same = who and device["cause"] in ("owned", "held")
    return "; ".join(filter(None, (who, None if says_the_same else device["reason"]))) or None


def _totals(fleet: Fleet, by: str, wanted: Wanted, output_format: str) -> int:
    found = reported.totals(fleet.nodes, by, wanted).items()
    rows = [{by: key, **{each: counts[each] for each in reported.COLUMNS}} for key, counts in found]
    if output_format == "json":
        output.as_json({"totals": rows, "unchecked": fleet.gaps()})
    elif rows:
        output.table([key.upper() for key in rows[0]], [list(row.values()) for row in rows])
    return len(rows)


@click.command()
@click.argument("node", required=False)
@click.argument("address", required=False, type=on_node.device)
@on_node.filters
@flags.namespace
@flags.selector
@options.output()
@flags.with_api
async def history(
    api: ApiClient,
    node: str | None,
    address: str | None,
    pod: str | None,
    since: float | None,
    namespace: str | None,
    selector: str | None,
    output_format: str,
) -> None:
    """Show who had each device, and each hold, erase and change."""
    known = (
        _identity(asking.only(await reports.read(api, node), node).devices(), address)
        if node
        else None
    )
    wanted = entries.Filter(known or address, pod, namespace, since or 0)
    fleet, rows = await reports.read(api, node, selector, history=True), list[Described]()
    gaps = fleet.gaps(of_devices=False)
    for each in fleet.nodes:
        past = each.history()
        rows += ({**describe.entry(e), "node": each.node} for e in past if wanted.keeps(e))
        if not (each.report.history_is_whole or each.stale) and (
            gap := on_node.reach(past, wanted)
        ):
            gaps.append(f"{each.node}: {gap}; `history` on that node may have more")
    on_node.show(sorted(rows, key=lambda row: row["since"]), output_format)
    for gap in gaps:
        output.note(f"{gap}.")


def _identity(devices: Sequence[Described], address: str | None) -> Identity | None:
    there = (each for each in devices if each["id"] == address)
    return next(
        (Identity(d["path"] or d["id"], d["pciId"] or d["usbId"], d["serial"]) for d in there), None
    )
