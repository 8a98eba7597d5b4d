"""Prints the benchmark's tables as Markdown."""

from collections.abc import Mapping, Sequence

import click
from tabulate import tabulate

from bench import demand, erases, fleet, node, orders, owners, placement, subjects, week
from deviceplugin.sim.rig import COMMAND
from tests.sim.rig import Rig

_PARTS = ("node", "owners", "orders", "placement", "fleet", "week", "demand")
_FLEET_SIZES = (100, 1000)


@click.command()
@click.option(
    "--peer",
    type=click.Path(exists=True, resolve_path=True),
    help="Another plugin's binary, to run beside ours.",
)
@click.option(
    "--size",
    "sizes",
    type=click.IntRange(8, 8192),
    multiple=True,
    default=(8, 256, 4096),
    show_default=True,
)
@click.option(
    "--idle",
    default=150.0,
    show_default=True,
    help="Seconds to idle on a busy host; 0 leaves that out.",
)
@click.option(
    "--part",
    "parts",
    type=click.Choice(_PARTS),
    multiple=True,
    default=_PARTS,
    help="Measure only this.",
)
@click.option(
    "--checkout",
    type=click.Path(exists=True, file_okay=False, resolve_path=True),
    help="Another release's source, which the part `placement` runs in place of this one.",
)
def main(
    peer: str | None,
    sizes: tuple[int, ...],
    idle: float,
    parts: tuple[str, ...],
    checkout: str | None,
) -> None:
    """Measure the real `serve` on simulated hosts."""
    if "node" in parts:
        _measure_node(peer, sizes, idle)
    if "owners" in parts:
        _print_figures("CPU", owners.measure(idle))
    if "orders" in parts:
        _print_figures("CPU", orders.measure())
        _print_figures("Erasing", erases.measure())
    if "placement" in parts:
        # `python -m` looks in the working directory first.
        command = ("env", f"--chdir={checkout}", *COMMAND) if checkout else COMMAND
        _print_figures(placement.TITLE, placement.measure(command))
    if "fleet" in parts:
        _print_by_size("Nodes", fleet.measure(_FLEET_SIZES))
    if "week" in parts:
        _print_figures("A week of demand", week.measure())
    if "demand" in parts:
        _print_figures("The controller", {**demand.reaction(), **demand.at_scale()})


def _measure_node(peer: str | None, sizes: Sequence[int], idle: float) -> None:
    commands: dict[str, Sequence[str]] = {"ours": subjects.OURS, "floor": subjects.FLOOR}
    divided_by_peer = []
    if peer:
        commands["peer"] = subjects.peer(peer)
        divided_by_peer = ["ours", "floor"]

    rows: list[list[object]] = []
    reactions = {}
    for size in sizes:
        with Rig() as rig:
            ids = subjects.populate(rig.host, size)
            for label, by_plugin in node.compare(rig, ids, commands).items():
                ratios = [by_plugin[name] / by_plugin["peer"] for name in divided_by_peer]
                rows.append([label, size, *by_plugin.values(), *ratios])
            reactions[size] = node.reactions(rig, ids)

    rows.sort(key=lambda row: str(row[0]))  # so that the sizes of one measurement stand together
    ratio_headers = [f"{name} ÷ peer" for name in divided_by_peer]
    _print_table(["", "Devices", *commands, *ratio_headers], rows)
    _print_by_size("Devices", reactions)
    if idle:
        _print_figures(node.BUSY_HOST, node.busy_host(idle))


def _print_figures(title: str, figures: Mapping[str, float]) -> None:
    _print_table([title, ""], [[label, figure] for label, figure in figures.items()])


def _print_by_size(title: str, by_size: Mapping[int, Mapping[str, float]]) -> None:
    """Prints a table with a column for each size. Every size has the same labels."""
    columns = list(by_size.values())
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    _print_table([title, *map(str, by_size)], rows)


def _print_table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    click.echo(tabulate(rows, headers, tablefmt="github", floatfmt=".2f") + "\n")


main()
