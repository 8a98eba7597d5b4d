"""`status`."""

import click

from deviceplugin.cli import listing, options, output, scene
from deviceplugin.core import diagnosis
from deviceplugin.core.picture import Standing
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
    seen = scene.look(settings)
    standings = seen.standings()
    if output_format == "json":
        models = seen.models()
        output.as_json({"devices": [listing.describe(s, models) | _holders(s) for s in standings]})
    else:
        for index, (title, members) in enumerate(listing.sections(standings)):
            click.echo("\n" * bool(index) + title)
            rows = [(s.device.id, s.device.group, s.state, _who(s)) for s in members]
            output.table(("DEVICE", "GROUP", "STATE", "BY"), rows, [s.reason for s in members])
    if not standings:
        output.paragraph(
            f"No devices: {diagnosis.why_empty(seen.picture)}.", err=output_format == "json"
        )
    for reason in seen.survey.unseen:
        output.paragraph(reason, "This may be incomplete: ", err=True)


def _who(standing: Standing) -> str | None:
    if owner := standing.owner:
        if owner.claim and owner.claim.consumers:
            return f"{', '.join(owner.claim.consumers)}, claim {owner.claim.name}"
        return f"pod {owner.name or owner.pod}" + (
            f", claim {owner.claim.name}" if owner.claim else ""
        )
    return ", ".join(map(str, standing.processes)) or None


def _holders(standing: Standing) -> dict[str, object]:
    owner = standing.owner
    return {
        "state": standing.state,
        "pod": owner and {"uid": owner.pod, "name": owner.name},
        "processes": [
            {"pid": p.pid, "command": p.command, "podUid": p.pod} for p in standing.processes
        ],
    }
