"""`history`: shows the node's history. `kubectl vfio history` shares its options and its table."""

import time
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

import click

from deviceplugin.cli import options, output
from deviceplugin.core import names
from deviceplugin.core.devices import identity
from deviceplugin.core.state.history import Entry, Filter, parse_since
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
    )
    entries, is_whole = stored_history.read(settings.store)
    print_entries(
        [describe.entry(entry) for entry in entries if wanted.keeps(entry)], output_format
    )
    if not is_whole and (gap := note_on_missing_past(entries, wanted)):
        output.note(f"{gap}.")


def note_on_missing_past(entries: Sequence[Entry], wanted: Filter) -> str | None:
    """A note on how far back a history goes whose oldest part is missing.

    None if it goes back as far as the filter asks.
    """
    # A span that is still open may have begun in the missing part, so its start proves nothing.
    ended = (entry for entry in entries if entry.until or not entry.lasts)
    oldest = min((entry.until or entry.since for entry in ended), default=time.time())
    if wanted.since >= oldest:
        return None
    return f"nothing is shown from before {names.timestamp(oldest)}"


def print_entries(rows: Sequence[Mapping[str, Any]], output_format: str) -> None:
    """Prints rows from `describe.entry`. Those of a whole cluster also have the key `node`."""
    if output_format == "json":
        output.as_json({"history": rows})
        return
    if not rows:
        click.echo("Nothing in the history matches.", err=True)
        return
    cells = [_wide_cells(row) if output.is_wide() else _narrow_cells(row) for row in rows]
    output.table(list(cells[0]), [list(by_header.values()) for by_header in cells])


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
