"""`snapshot`: saves a look at the host, which other commands can read with `--host-root`."""

import click

from deviceplugin.cli import options, output
from deviceplugin.look.settings import Settings
from deviceplugin.snapshot import archive, capture


@click.command()
@click.argument(
    "file", default="vfio-snapshot.tar.gz", type=click.Path(dir_okay=False, allow_dash=True)
)
@options.option("--identifiers", is_flag=True, help="Keep serial numbers and MAC addresses.")
@options.consent("--force", help="Overwrite FILE.")
@options.host(snapshots=False)
def snapshot(settings: Settings, file: str, identifiers: bool, force: bool) -> None:
    """Save what we read of this host, for a bug report.

    It names the pods, processes, interfaces and mounts that use devices. FILE may be `-`.

    \b
    Example:
      vfio-device-plugin snapshot node.tar.gz
      vfio-device-plugin doctor --host-root node.tar.gz
    """
    host = options.look(settings)
    tree = capture.tree(settings.machine, host, identifiers=identifiers)
    data = archive.pack(tree, capture.usage_scan(host, identifiers=identifiers))
    output.save(file, data, force=force)
    device_count = len(host.state.inventory.devices)
    output.paragraph(f"Saved {device_count} devices in {len(data)} bytes.", err=True)
    if settings.config_file:
        output.note("the configuration is not in it. Whoever reads it needs that too, as --config.")
    if host.state.config.selects_by("serial") and not identifiers:
        output.note("your `serial` selectors will match only with --identifiers.")
