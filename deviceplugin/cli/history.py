"""`history`: shows the node's history. `kubectl vfio history` shares its options and its table."""

import time
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any

import click

from deviceplugin.cli import options, output, receipts
from deviceplugin.core import names
from deviceplugin.core.devices import identity
from deviceplugin.core.state.history import Filter, parse_since
from deviceplugin.doctor import describe
from deviceplugin.look import facts
from deviceplugin.look.settings import Settings
from deviceplugin.store import history as stored_history
from deviceplugin.store import seen


def _parse_moment(text: str) -> float:
    return parse_since(text, time.time())


filter_options = options.stacked(
    options.option("--since", type=_parse_moment, metavar="7d|DATE", help="Only from then on."),
    options.option("--pod", metavar="[NAMESPACE/]NAME", help="Only its own."),
    options.option("--serial", type=str.strip, metavar="SERIAL", help="One drive's whole story."),
)


def parse_device(text: str) -> str:
    """Parses the argument that names a device: an address, or else a serial or a path."""
    try:
        return names.parse_device_id(text)
    except ValueError:
        return text.strip().lower()


@click.command()
@click.argument(
    "address", required=False, type=parse_device, shell_complete=options.complete_address
)
@filter_options
@options.option("-n", "--namespace", help="Only this namespace's.")
@options.host(snapshots=False)
@options.output()
def history(
    settings: Settings,
    address: str | None,
    pod: str | None,
    since: float | None,
    serial: str | None,
    namespace: str | None,
    output_format: str,
) -> None:
    """Show who had each device, and each hold, loss, erase and change.

    ADDRESS means the device that is there now, or else was last, wherever it was before. A serial
    will do too.

    \b
    Example:
      vfio-device-plugin history 0000:3b:00.0 --since 7d
    """
    host = facts.devices(settings)
    present = host.devices.get(address or "")
    known = identity.of(present, host) if present else None
    if address and not known:
        known = seen.absent(settings.store, host).get(address)
    wanted = Filter(
        device=known or address,
        pod=pod,
        namespace=namespace,
        since=since or 0,
        serial=serial,
    )
    # A quarantine is ended by a later entry, which can be about another device in its place.
    past = stored_history.read(
        settings.store, lambda entry: wanted.is_about(entry) or not entry.lasts
    )
    rows = (describe.entry(entry) for entry in past.entries if wanted.keeps(entry))
    print_entries(rows, wanted, output_format)
    if gap := past.note_on_gap(wanted):
        output.note(f"{gap}.")


def print_entries(rows: Iterable[Mapping[str, Any]], wanted: Filter, output_format: str) -> None:
    """Prints rows from `describe.entry`. Those of a whole cluster also have the key `node`.

    The story of one drive ends with the receipts of its erases.
    """
    if output_format == "json":
        output.as_json_list("history", rows)
        return
    cells, erases = [], []
    for row in rows:
        cells.append(_wide_cells(row) if output.is_wide() else _narrow_cells(row))
        if row["receipt"] and wanted.is_of_one_device:
            erases.append(row["receipt"])
    if not cells:
        click.echo("Nothing in the history matches.", err=True)
        return
    output.table(list(cells[0]), [list(by_header.values()) for by_header in cells])
    receipts.print_all(erases)


def _wide_cells(row: Mapping[str, Any]) -> dict[str, object]:
    times = {"SINCE": row["since"], "UNTIL": row["until"]}
    return {**times, **_event_cells(row), "WHO": _who(row), "DETAIL": row["detail"]}


def _narrow_cells(row: Mapping[str, Any]) -> dict[str, object]:
    times = {"SINCE": row["since"], "FOR": row["until"] and _duration(row["since"], row["until"])}
    who_and_what = ": ".join(filter(None, (_who(row), row["detail"])))
    return {**times, **_event_cells(row), "WHO, WHAT": who_and_what or None}


def _event_cells(row: Mapping[str, Any]) -> dict[str, object]:
    return {key.upper(): row[key] for key in ("node", "device", "event") if key in row}


def _who(row: Mapping[str, Any]) -> str | None:
    who: str | None = row["pod"] or row["podUid"] or row["by"]
    return who


def _duration(since: str, until: str) -> str:
    """The time between two timestamps in its two largest units, such as `3h12m`."""
    span = max(datetime.fromisoformat(until) - datetime.fromisoformat(since), timedelta())
    minutes, seconds = divmod(span.seconds, 60)
    hours, minutes = divmod(minutes, 60)
    if span.days:
        return f"{span.days}d{hours}h"
    if hours:
        return f"{hours}h{minutes}m"
    return f"{minutes}m{seconds}s" if minutes else f"{seconds}s"
