"""`bind` and `unbind`: move devices to VFIO and back, once the user has agreed to the plan.

`plans/drivers.py` decides what moves. Both commands take a card's other functions along, and refuse
a device that a pod or a process has. `bind` notes each device's driver for `unbind`, which lets the
kernel choose one if there is no note.
"""

from collections.abc import Callable, Sequence
from functools import partial

import click

from deviceplugin.cli import completion, options, output
from deviceplugin.core import names, reasons
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.look.settings import Settings
from deviceplugin.plans import drivers
from deviceplugin.plans.steps import Move
from deviceplugin.provision.prepare.drivers import carry_out

_shared_arguments = options.stacked(
    click.argument(
        "addresses",
        metavar="ADDRESS...",
        nargs=-1,
        required=True,
        callback=options.device_id,
        shell_complete=completion.pci_addresses,
    ),
    options.consent("-y", "--yes", help="Do not ask."),
    options.option("--dry-run", is_flag=True, help="Show the plan, and stop."),
    options.host(snapshots=False),
)


@click.command()
@options.consent("--force", help="Also take what the host uses, but never from a pod or process.")
@options.option(
    "--driver",
    type=names.parse_vfio_driver,
    metavar="NAME",
    help="vfio-pci, or a variant.  [default: the model's variant; for a NIC, vfio-pci]",
)
@_shared_arguments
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
    chosen_drivers = dict.fromkeys(addresses, driver) if driver else {}
    plan = partial(drivers.plan_bind, addresses, force=force, chosen=chosen_drivers)
    if _confirm_and_move(settings, "bind", plan, yes=yes, dry_run=dry_run):
        output.paragraph(
            f"Next, {reasons.run('doctor')}, and {reasons.run('init')} for a configuration.",
            err=True,
        )


@click.command()
@_shared_arguments
def unbind(settings: Settings, addresses: Sequence[str], yes: bool, dry_run: bool) -> None:
    """Give devices back to the drivers that they had.

    \b
    Example:
      vfio-device-plugin unbind 0000:3b:00.0 --yes
    """
    plan = partial(drivers.plan_unbind, addresses)
    _confirm_and_move(settings, "unbind", plan, yes=yes, dry_run=dry_run)


def _confirm_and_move(
    settings: Settings,
    command: str,
    plan: Callable[[HostFacts], Sequence[Move]],
    *,
    yes: bool,
    dry_run: bool,
) -> bool:
    """Shows the plan, and carries it out if the user agrees. Returns whether anything was moved.

    `plan` is called again under the locks, and a plan that has changed meanwhile is refused.
    """

    def show_and_ask(moves: Sequence[Move]) -> bool:
        click.echo("Plan:" if moves else "Nothing to do.")
        for move in moves:
            output.paragraph(move, "  ")
        if dry_run or not moves:
            return False
        return yes or click.confirm("Go ahead?", abort=True, err=True)

    options.note_configuration(settings)
    is_done = carry_out(settings, command, plan, show_and_ask)
    if is_done:
        click.echo("Done.")
    return is_done
