"""`prepare`: makes the host as the configuration declares it, once or for as long as it runs."""

import gc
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
from deviceplugin.provision.prepare import drivers, rounds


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

    It writes nothing when all is right, and goes on past a device that it must refuse. With no
    --config it goes by that of a running `serve`, but not with --watch or --exit-zero.

    \b
    Example:
      vfio-device-plugin prepare --config /etc/vfio-device-plugin/config.yaml
      vfio-device-plugin prepare --config config.yaml --watch --restore
    """
    if settings.config_file is None:
        raise click.UsageError("give --config: the `prepare` keys in that file say what to do")
    if settings.follows_serve and not dry_run:
        _check_may_follow_serve(settings, is_unattended=watch or exit_zero)
    if watch and dry_run:
        raise click.UsageError("--dry-run stops after one look, so it cannot go with --watch")
    is_snapshot = not os.path.isdir(settings.machine.host_root)
    if is_snapshot and not dry_run:
        raise click.UsageError("a snapshot cannot be changed, so it needs --dry-run")
    if watch:
        _watch(replace(settings, rescan_interval=rescan_interval), log_format, restore=restore)
        return

    try:
        has_failed = _prepare_once(settings, restore=restore, dry_run=dry_run)
    except KeyboardInterrupt:
        raise drivers.Interrupted from None
    except (ConfigError, Refused) as error:
        if not exit_zero or isinstance(error, drivers.Interrupted):
            raise
        # Even a broken configuration must not fail the init container, since `serve` may have a
        # last good one to go on with.
        for problem in str(error).split("\n"):
            output.paragraph(problem, "Refused: ", err=True)
        return
    sys.exit(1 if has_failed and not exit_zero else 0)


def _check_may_follow_serve(settings: Settings, *, is_unattended: bool) -> None:
    """Lets `serve`'s copy of the configuration change the host only if it is surely up to date."""
    if is_unattended:
        why = "--watch and --exit-zero run unattended, and go only by a file that they are given"
    elif not settings.is_serving():
        why = "`serve` is not running, so the configuration that it last had may be out of date"
    elif broken := settings.refusal_by_serve():
        why = f"`serve` is {broken.problem}"
    else:
        return
    raise click.UsageError(f"give --config: {why}")


def _watch(settings: Settings, log_format: str, *, restore: bool) -> None:
    """Runs `prepare --watch` until it is interrupted, which is its normal end."""
    from deviceplugin.provision.prepare import watch

    logs.start(log_format)
    gc.enable()  # which `__main__` has turned off for the imports
    with suppress(KeyboardInterrupt, drivers.Interrupted):
        watch.run(settings, restore=restore)


def _prepare_once(settings: Settings, *, restore: bool, dry_run: bool) -> bool:
    """Prints each change, and each reason against one. Returns whether any step has failed."""
    printed: list[Change] = []

    def print_change(change: Change) -> None:
        printed.append(change)
        for line in str(change).split("\n"):
            output.paragraph(line)

    if dry_run:
        steps_left = phases.outlook(options.read_host(settings, as_served=False), restore)
        for step in steps_left:
            if step.change and not step.obstacles:
                print_change(step.change)
    else:
        options.note_configuration(settings)
        steps_left = rounds.once(settings, print_change, restore=restore)

    # Several steps can have the same obstacle, which is printed once.
    is_failure = {reason: step.failed for step in steps_left for reason in step.obstacles}
    for reason, failed in is_failure.items():
        output.paragraph(reason, "Refused: " if failed else "Note: ", err=True)
    if not printed and not steps_left:
        click.echo("Nothing to do.")
    return any(step.failed for step in steps_left)
