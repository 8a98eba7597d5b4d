"""`status`."""

import click
import msgspec

from deviceplugin.cli import listing, options, output
from deviceplugin.core.nodestate import DeviceStatus
from deviceplugin.node.settings import Settings
from deviceplugin.report import remedies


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
    if output_format == "json":
        models = seen.models
        output.as_json(
            {
                "devices": [listing.describe(s, models) | _holders(s) for s in statuses],
                "pending": msgspec.to_builtins(pending),
            }
        )
    else:
        for index, (title, members) in enumerate(listing.sections(statuses)):
            click.echo("\n" * bool(index) + title)
            rows = [(s.device.id, s.device.group, s.state, _who(s)) for s in members]
            output.table(("DEVICE", "GROUP", "STATE", "BY"), rows, [s.reason for s in members])
        for each in pending:
            output.paragraph(
                f"{each.problem}; {each.remedy}",
                "`prepare` waits: " if each.waiting else "`prepare`: ",
            )
    if not statuses:
        output.paragraph(f"No devices: {remedies.why_empty(seen)}.", err=output_format == "json")
    for reason in seen.scan.unseen:
        output.paragraph(reason, "This may be incomplete: ", err=True)


def _who(status: DeviceStatus) -> str | None:
    if owner := status.owner:
        if owner.claim and owner.claim.consumers:
            return f"{', '.join(owner.claim.consumers)}, claim {owner.claim.name}"
        return f"pod {owner.name or owner.pod}" + (
            f", claim {owner.claim.name}" if owner.claim else ""
        )
    return ", ".join(map(str, status.processes)) or None


def _holders(status: DeviceStatus) -> dict[str, object]:
    owner = status.owner
    return {
        "state": status.state,
        "pod": owner and {"uid": owner.pod, "name": owner.name},
        "processes": [
            {"pid": p.pid, "command": p.command, "podUid": p.pod} for p in status.processes
        ],
    }
