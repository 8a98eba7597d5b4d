"""`prepare`."""

import os
import sys
from contextlib import suppress

import click
from msgspec.structs import replace

from deviceplugin import logs
from deviceplugin.cli import options, output
from deviceplugin.config.errors import ConfigError
from deviceplugin.core.reasons import Refused
from deviceplugin.look.settings import Settings
from deviceplugin.plans import phases
from deviceplugin.plans.steps import Change
from deviceplugin.provision.prepare import drivers
from deviceplugin.provision.prepare.rounds import once


@click.command()
@options.option("--watch", is_flag=True, help="Keep running, and follow edits and hardware events.")
@options.option(
    "--restore",
    is_flag=True,
    help="Give back what `prepare` bound or made, once no resource selects it.",
)
@options.option("--dry-run", is_flag=True, help="Show what would change, and stop.")
@options.option(
    "--exit-zero", is_flag=True, help="Exit with 0 after a refusal too, as an init container must."
)
@options.rescan_interval
@options.log_format
@options.host(snapshots=True)
def prepare(
    settings: Settings,
    watch: bool,
    restore: bool,
    dry_run: bool,
    exit_zero: bool,
    rescan_interval: float,
    log_format: str,
) -> None:
    """Bind and make the devices that the `prepare` keys declare.

    It writes nothing when all is right, and goes on past a device that it must refuse.

    \b
    Example:
      vfio-device-plugin prepare --config /etc/vfio-device-plugin/config.yaml
      vfio-device-plugin prepare --config config.yaml --watch --restore
    """
    if settings.config_file is None:
        raise click.UsageError("give --config: the `prepare` keys in that file say what to do")
    if watch and dry_run:
        raise click.UsageError("--dry-run stops after one look, so it cannot go with --watch")
    if not (dry_run or os.path.isdir(settings.machine.host_root)):
        raise click.UsageError("a snapshot cannot be changed, so it needs --dry-run")
    if watch:
        from deviceplugin.provision.prepare.watch import run

        logs.start(log_format)
        with suppress(KeyboardInterrupt, drivers.Interrupted):
            run(replace(settings, rescan_interval=rescan_interval), restore=restore)
        return
    try:
        refused = _once(settings, restore, dry_run)
    except KeyboardInterrupt:
        raise drivers.Interrupted from None
    except (ConfigError, Refused) as error:
        if not exit_zero or isinstance(error, drivers.Interrupted):
            raise
        for problem in str(error).split("\n"):  # `serve` may have a last good one to go on with
            output.paragraph(problem, "Refused: ", err=True)
        return
    sys.exit(1 if refused and not exit_zero else 0)


def _once(settings: Settings, restore: bool, dry_run: bool) -> bool:
    """Returns whether anything was refused."""
    told = []

    def tell(change: Change) -> None:
        told.append(change)
        for line in str(change).split("\n"):
            output.paragraph(line)

    if dry_run:
        left = phases.outlook(options.look(settings), restore)
        for change in (step.change for step in left if step.change and not step.obstacles):
            tell(change)
    else:
        left = once(settings, tell, restore=restore)
    for reason, failed in {why: step.failed for step in left for why in step.obstacles}.items():
        output.paragraph(reason, "Refused: " if failed else "Note: ", err=True)
    if not (told or left):
        click.echo("Nothing to do.")
    return any(step.failed for step in left)
