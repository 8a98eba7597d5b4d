"""`prepare`."""

import sys
from contextlib import suppress

import click
from msgspec.structs import replace

from deviceplugin.cli import logs, options, output
from deviceplugin.config.errors import ConfigError
from deviceplugin.core.reasons import Cause, Refused
from deviceplugin.node.settings import Settings
from deviceplugin.provision import rebind, writes
from deviceplugin.provision.prepare import Round
from deviceplugin.provision.steps import Change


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
@options.host(snapshots=False)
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
    writes.interruptible()
    if watch:
        from deviceplugin.provision.watch import run

        logs.start(log_format)
        with suppress(KeyboardInterrupt, rebind.Interrupted):
            run(replace(settings, rescan_interval=rescan_interval), restore=restore)
        return
    try:
        refused = _once(settings, restore, dry_run)
    except KeyboardInterrupt:
        raise rebind.Interrupted from None
    except (ConfigError, Refused) as error:
        if not exit_zero or isinstance(error, rebind.Interrupted):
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

    work = Round(settings, restore=restore, tell=tell)
    work.dry_run() if dry_run else work.run()
    obstacles = dict.fromkeys(reason for step in work.left for reason in step.obstacles)
    for reason in obstacles:
        output.paragraph(
            reason, "Note: " if reason.cause is Cause.NOT_SELECTED else "Refused: ", err=True
        )
    if not (told or obstacles):
        click.echo("Nothing to do.")
    return any(reason.cause is not Cause.NOT_SELECTED for reason in obstacles)
