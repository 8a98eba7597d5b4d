"""`bind` and `unbind`."""

from collections.abc import Callable, Sequence
from functools import partial

import click

from deviceplugin.cli import options, output
from deviceplugin.core import names, reasons
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.look.settings import Settings
from deviceplugin.plans import drivers
from deviceplugin.plans.steps import Move
from deviceplugin.provision.prepare.drivers import carry_out


def _arguments(command: Callable[..., None]) -> Callable[..., None]:
    for decorate in (
        options.host(snapshots=False),
        options.option("--dry-run", is_flag=True, help="Show the plan, and stop."),
        options.consent("-y", "--yes", help="Do not ask."),
        click.argument(
            "addresses",
            metavar="ADDRESS...",
            nargs=-1,
            required=True,
            callback=options.device_id,
            shell_complete=options.complete_address,
        ),
    ):
        command = decorate(command)
    return command


@click.command()
@options.consent("--force", help="Also take what the host uses, but never from a pod or process.")
@options.option(
    "--driver",
    type=names.parse_vfio_driver,
    metavar="NAME",
    help="vfio-pci, or a variant.  [default: the model's variant; for a NIC, vfio-pci]",
)
@_arguments
def bind(
    settings: Settings,
    addresses: Sequence[str],
    yes: bool,
    dry_run: bool,
    force: bool,
    driver: str | None,
) -> None:
    """Move devices, with their cards' other functions, to VFIO.

    It lasts until the next boot; `prepare` brings it back.

    \b
    Example:
      vfio-device-plugin bind 0000:3b:00.0 --dry-run
    """
    chosen = dict.fromkeys(addresses, driver) if driver else {}
    plan = partial(drivers.plan_bind, addresses, force=force, chosen=chosen)
    if _change(settings, plan, yes, dry_run):
        output.paragraph(
            f"Next, {reasons.run('doctor')}, and {reasons.run('init')} for a configuration.",
            err=True,
        )


@click.command()
@_arguments
def unbind(settings: Settings, addresses: Sequence[str], yes: bool, dry_run: bool) -> None:
    """Give devices back to the drivers that they had.

    \b
    Example:
      vfio-device-plugin unbind 0000:3b:00.0 --yes
    """
    _change(settings, lambda now: drivers.plan_unbind(addresses, now), yes, dry_run)


def _change(
    settings: Settings, plan: Callable[[HostFacts], Sequence[Move]], yes: bool, dry_run: bool
) -> bool:
    def agreed(moves: Sequence[Move]) -> bool:
        click.echo("Plan:" if moves else "Nothing to do.")
        for move in moves:
            output.paragraph(move, "  ")
        return (
            bool(moves)
            and not dry_run
            and (yes or click.confirm("Go ahead?", abort=True, err=True))
        )

    if done := carry_out(settings, click.get_current_context().info_name or "", plan, agreed):
        click.echo("Done.")
    return done
