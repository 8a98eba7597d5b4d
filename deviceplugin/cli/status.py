"""`status`."""

from collections.abc import Mapping, Sequence
from typing import Any

import click
import msgspec

from deviceplugin.cli import listing, options, output, retention
from deviceplugin.core.state.nodestate import DeviceStatus
from deviceplugin.doctor import describe, remedies
from deviceplugin.look.settings import Settings


@click.command()
@options.host(snapshots=True)
@options.output()
def status(settings: Settings, output_format: str) -> None:
    """Show who has each device.

    \b
    Example:
      vfio-device-plugin status -o json
    """
    seen = options.look(settings)
    statuses, pending = remedies.statuses(seen), seen.state.usage.pending
    described = {
        s.device.id: describe.device(s, seen.models) | describe.holders(s) for s in statuses
    }
    records = describe.records(seen.state, described)
    if output_format == "json":
        devices = list(described.values())
        output.as_json(
            {"devices": devices, "records": records, "pending": msgspec.to_builtins(pending)}
        )
    else:
        for index, (title, members) in enumerate(listing.sections(statuses)):
            click.echo("\n" * bool(index) + title)
            _devices(members, described)
        retention.print_records(records)
        for each in pending:
            output.paragraph(
                f"{each.problem}; {each.remedy}",
                "`prepare` waits: " if each.waiting else "`prepare`: ",
            )
    if not statuses:
        output.paragraph(f"No devices: {remedies.why_empty(seen)}.", err=output_format == "json")
    for reason in (*seen.scan.unseen, *seen.scan.unguarded):
        output.paragraph(reason, "This may be incomplete: ", err=True)


def _devices(members: Sequence[DeviceStatus], described: Mapping[str, Mapping[str, Any]]) -> None:
    columns = {"DEVICE": "id", "GROUP": "iommuGroup", "STATE": "state"}
    if any(each.standing for each in members):
        columns["DATA"] = "dataState"
    devices = [described[each.device.id] for each in members]
    rows = [(*(each[key] for key in columns.values()), describe.who(each)) for each in devices]
    output.table((*columns, "BY"), rows, [each.reason for each in members])
