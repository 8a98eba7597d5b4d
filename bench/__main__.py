"""Prints the benchmark's tables as Markdown."""

import click
from tabulate import tabulate

from bench import fleet, measures, orders, owners, subjects
from tests.sim.rig import Rig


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
    type=click.Choice(["node", "owners", "orders", "fleet"]),
    multiple=True,
    default=("node", "owners", "orders", "fleet"),
    help="Measure only this.",
)
def main(peer: str | None, sizes: tuple[int, ...], idle: float, parts: tuple[str, ...]) -> None:
    """Measure the real `serve` on simulated hosts."""
    if "node" in parts:
        _node(peer, sizes, idle)
    if "owners" in parts:
        _table(["CPU", ""], [list(row) for row in owners.measure(idle).items()])
    if "orders" in parts:
        _table(["CPU", ""], [list(row) for row in orders.measure().items()])
    if "fleet" in parts:
        _by_size("Nodes", fleet.measure([100, 1000]))


def _node(peer: str | None, sizes: tuple[int, ...], idle: float) -> None:
    commands = {
        "ours": subjects.OURS,
        "floor": subjects.FLOOR,
        **({"peer": subjects.peer(peer)} if peer else {}),
    }
    compared, reacted = [], {}
    for size in sizes:
        with Rig() as rig:
            ids = subjects.populate(rig.host, size)
            for measure, values in measures.compare(rig, ids, commands).items():
                ratios = [values[name] / values["peer"] for name in ("ours", "floor") if peer]
                compared.append([measure, size, *values.values(), *ratios])
            reacted[size] = measures.reactions(rig, ids)

    ratio_names = ["ours ÷ peer", "floor ÷ peer"] if peer else []
    _table(["", "Devices", *commands, *ratio_names], sorted(compared, key=lambda row: str(row[0])))
    _by_size("Devices", reacted)
    if idle:
        busy = measures.busy_host(idle)
        _table(
            ["256 devices, 2,000 processes, 50,000 descriptors", ""],
            [list(row) for row in busy.items()],
        )


def _by_size(what: str, results: dict[int, dict[str, float]]) -> None:
    names = next(iter(results.values()))
    _table(
        [what, *map(str, results)], [[n, *(each[n] for each in results.values())] for n in names]
    )


def _table(headers: list[str], rows: list[list[object]]) -> None:
    click.echo(tabulate(rows, headers, tablefmt="github", floatfmt=".2f") + "\n")


main()
