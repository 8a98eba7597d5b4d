"""`status`: shows each device's holder, the records of retention, and what `prepare` has to do."""

from collections.abc import Mapping, Sequence
from typing import Any

import click
import msgspec

from deviceplugin.cli import cards, listing, options, output, retention
from deviceplugin.core.state.nodestate import DeviceStatus
from deviceplugin.doctor import cardstatus, describe, fabricchecks, losses, remedies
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
    host = options.look(settings)
    statuses = remedies.with_absent(host)
    described = {
        shown.device.id: describe.device(shown, host.models) | describe.holders(shown)
        for shown in statuses
    }
    records = describe.records(host.state, described)
    lost = list(losses.examine(host))
    partitions = describe.partitions(host.state)
    on_demand = cardstatus.of_all(host)
    pending = host.state.usage.pending

    if output_format == "json":
        devices = list(described.values())
        output.as_json(
            {
                "devices": devices,
                "records": records,
                "partitions": partitions,
                "cards": msgspec.to_builtins(on_demand),
                "trials": msgspec.to_builtins(cardstatus.trials(host)),
                "pending": msgspec.to_builtins(pending),
                "lost": [
                    {"device": loss.device, "problem": loss.problem, "remedy": loss.remedy}
                    for loss in lost
                ],
            }
        )
    else:
        listing.print_sections(statuses, lambda section: _print_table(section, described))
        for loss in lost:
            output.paragraph(f"{loss.problem}; {loss.remedy}", "Lost: ")
        cards.print_table(on_demand)
        _print_partitions(partitions)
        for finding in fabricchecks.examine(host):
            output.paragraph(f"{finding.problem}; {finding.remedy}", "NVLink: ")
        retention.print_records(records)
        for change in pending:
            label = "`prepare` waits: " if change.waiting else "`prepare`: "
            output.paragraph(f"{change.problem}; {change.remedy}", label)

    if not statuses:
        output.paragraph(f"No devices: {remedies.why_empty(host)}.", err=output_format == "json")
    for reason in (*host.scan.unseen, *host.scan.unguarded):
        output.paragraph(reason, "This may be incomplete: ", err=True)


def _print_table(
    section: Sequence[DeviceStatus], described: Mapping[str, Mapping[str, Any]]
) -> None:
    """Prints one section. `described` has each device's JSON fields, by its ID."""
    field_by_header = {"DEVICE": "id", "GROUP": "iommuGroup", "STATE": "state"}
    if section[0].device.usb:
        del field_by_header["GROUP"]
    if any(member.standing for member in section):
        field_by_header["DATA"] = "dataState"
    rows = []
    for member in section:
        fields = described[member.device.id]
        cells = [fields[name] for name in field_by_header.values()]
        rows.append([*cells, describe.who(fields)])
    output.table([*field_by_header, "BY"], rows, [member.reasons for member in section])


def _print_partitions(partitions: Sequence[Mapping[str, Any]]) -> None:
    rows = []
    for each in partitions:
        state = "active" if each["active"] else "inactive"
        if not each["served"]:
            state += ", not ours"
        rows.append([each["id"], state, ", ".join(each["pods"]) or None, " ".join(each["gpus"])])
    if rows:
        click.echo("\nNVLink partitions")
        output.table(["ID", "STATE", "FOR", "GPUS"], rows)
