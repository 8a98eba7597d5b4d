"""`status`."""

import click
import msgspec

from deviceplugin.cli import listing, options, output
from deviceplugin.doctor import describe, remedies
from deviceplugin.node.settings import Settings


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
    if output_format == "json":
        output.as_json(
            {"devices": list(described.values()), "pending": msgspec.to_builtins(pending)}
        )
    else:
        for index, (title, members) in enumerate(listing.sections(statuses)):
            click.echo("\n" * bool(index) + title)
            rows = [
                (s.device.id, s.device.group, s.state, describe.who(described[s.device.id]))
                for s in members
            ]
            output.table(("DEVICE", "GROUP", "STATE", "BY"), rows, [s.reason for s in members])
        for each in pending:
            output.paragraph(
                f"{each.problem}; {each.remedy}",
                "`prepare` waits: " if each.waiting else "`prepare`: ",
            )
    if not statuses:
        output.paragraph(f"No devices: {remedies.why_empty(seen)}.", err=output_format == "json")
    for reason in (*seen.scan.unseen, *seen.scan.unguarded):
        output.paragraph(reason, "This may be incomplete: ", err=True)
