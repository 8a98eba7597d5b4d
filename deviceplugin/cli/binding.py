"""`bind` and `unbind`."""

import signal
from collections.abc import Callable, Sequence

import click

from deviceplugin.cli import options, output, scene
from deviceplugin.core import binding, reasons
from deviceplugin.core.binding import Move, Situation
from deviceplugin.core.reasons import Refused
from deviceplugin.host import bindings, hostuse, modules, rebind, traits
from deviceplugin.node.settings import Settings


def _arguments(command: Callable[..., None]) -> Callable[..., None]:
    for decorate in (
        options.host(snapshots=False),
        options.option("--force", is_flag=True, help="Override the host checks; never a holder."),
        options.option("--dry-run", is_flag=True, help="Show the plan, and stop."),
        options.option("-y", "--yes", is_flag=True, help="Do not ask."),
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
@_arguments
def bind(
    settings: Settings, addresses: Sequence[str], yes: bool, dry_run: bool, force: bool
) -> None:
    """Move devices, with their cards' other functions, to VFIO.

    It lasts until the next boot; `prepare` brings it back.

    \b
    Example:
      vfio-device-plugin bind 0000:3b:00.0 --dry-run
    """
    if _change(settings, lambda now: binding.plan_bind(addresses, now, force=force), yes, dry_run):
        output.paragraph(
            f"Next, {reasons.run('doctor')}, and {reasons.run('init')} for a configuration.",
            err=True,
        )


@click.command()
@_arguments
def unbind(
    settings: Settings, addresses: Sequence[str], yes: bool, dry_run: bool, force: bool
) -> None:
    """Give devices back to the drivers that they had.

    \b
    Example:
      vfio-device-plugin unbind 0000:3b:00.0 --yes
    """
    _change(settings, lambda now: binding.plan_unbind(addresses, now), yes, dry_run)


def situation(settings: Settings) -> Situation:
    seen = scene.look(settings)
    paths, host = seen.paths, seen.picture.inventory
    return Situation(
        seen.picture,
        seen.survey,
        traits.read(paths, host).boot_displays,
        host_uses=lambda device: hostuse.uses(paths, device),
        vfio_driver=lambda device: modules.vfio_driver(paths, device),
        interfaces=lambda device: hostuse.interfaces(paths, device),
        earlier={i: (note.driver, note.override) for i, note in bindings.current(paths).items()},
    )


def show(moves: Sequence[Move]) -> None:
    for move in moves:
        output.paragraph(move, "  ")


def interruptible() -> None:
    """So that any polite way of stopping us rolls back, as Ctrl-C does."""
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) != signal.SIG_IGN:  # under `nohup` we are meant to go on
            signal.signal(number, signal.default_int_handler)


def _change(
    settings: Settings, plan: Callable[[Situation], Sequence[Move]], yes: bool, dry_run: bool
) -> bool:
    moves = plan(situation(settings))
    if not moves:
        click.echo("Nothing to do.")
        return False
    click.echo("Plan:")
    show(moves)
    if dry_run:
        return False
    if not yes:
        click.confirm("Go ahead?", abort=True, err=True)
        if plan(situation(settings)) != moves:
            raise Refused(
                reasons.Reason(
                    reasons.Cause.IN_USE, "the host has changed meanwhile", "run it again"
                )
            )
    interruptible()
    rebind.apply(settings.paths, moves)
    click.echo("Done.")
    return True
