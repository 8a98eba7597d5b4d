"""`history`."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click

from deviceplugin.cli import options, output
from deviceplugin.core import names
from deviceplugin.core.devices import identity
from deviceplugin.core.state.history import Entry, Filter, parse_since
from deviceplugin.doctor import describe
from deviceplugin.look import facts
from deviceplugin.look.settings import Settings
from deviceplugin.store import history as file


def filters(command: Callable[..., Any]) -> Callable[..., Any]:
    def moment(text: str) -> float:
        return parse_since(text, time.time())

    since = options.option("--since", type=moment, metavar="7d|DATE", help="Only from then on.")
    return since(options.option("--pod", metavar="[NAMESPACE/]NAME", help="Only its own.")(command))


def device(text: str) -> str:
    """An address, or else a serial or a path."""
    try:
        return names.parse_device_id(text)
    except ValueError:
        return text.strip().lower()


@click.command()
@click.argument("address", required=False, type=device, shell_complete=options.complete_address)
@filters
@options.option("-n", "--namespace", help="Only this namespace's.")
@options.host(snapshots=False)
@options.output()
def history(
    settings: Settings,
    address: str | None,
    pod: str | None,
    since: float | None,
    namespace: str | None,
    output_format: str,
) -> None:
    """Show who had each device, and each hold, erase and change.

    ADDRESS means the device that is there now, wherever it was before. A serial will do too.

    \b
    Example:
      vfio-device-plugin history 0000:3b:00.0 --since 7d
    """
    host = facts.devices(settings)
    present = host.devices.get(address or "")
    wanted = Filter(identity.of(present, host) if present else address, pod, namespace, since or 0)
    entries, is_whole = file.read(settings.store)
    show([describe.entry(each) for each in entries if wanted.keeps(each)], output_format)
    if gap := None if is_whole else reach(entries, wanted):
        output.note(f"{gap}.")


def reach(entries: Sequence[Entry], wanted: Filter) -> str | None:
    """For a history of which the oldest part is missing."""
    times = (e.until or e.since for e in entries if e.until or not e.lasts)
    first = min(times, default=time.time())
    return (
        f"nothing is shown from before {names.timestamp(first)}" if wanted.since < first else None
    )


def show(rows: Sequence[Mapping[str, Any]], output_format: str) -> None:
    if output_format == "json":
        output.as_json({"history": rows})
    elif not rows:
        click.echo("Nothing in the history matches.", err=True)
    else:
        keys = [key for key in ("since", "until", "node", "device", "event") if key in rows[0]]
        cells = [
            [*(row[key] for key in keys), row["pod"] or row["podUid"] or row["by"], row["detail"]]
            for row in rows
        ]
        output.table([*map(str.upper, keys), "WHO", "DETAIL"], cells, cut=False)
