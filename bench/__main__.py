"""Prints the benchmark's tables as Markdown."""

import click
from tabulate import tabulate

from bench import measures, subjects
from deviceplugin.sim.rig import Rig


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
def main(peer: str | None, sizes: tuple[int, ...], idle: float) -> None:
    """Measure the real `serve` on simulated hosts."""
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
    _table(
        ["Devices", *map(str, sizes)],
        [[m, *(reacted[size][m] for size in sizes)] for m in reacted[sizes[0]]],
    )
    if idle:
        busy = measures.busy_host(idle)
        _table(
            ["256 devices, 2,000 processes, 50,000 descriptors", ""],
            [list(row) for row in busy.items()],
        )


def _table(headers: list[str], rows: list[list[object]]) -> None:
    click.echo(tabulate(rows, headers, tablefmt="github", floatfmt=".2f") + "\n")


main()
