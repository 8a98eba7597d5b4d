"""`quarantine`."""

from collections.abc import Callable, Sequence
from typing import Any

import click

from deviceplugin.cli import options
from deviceplugin.look import facts, orders
from deviceplugin.look.settings import Settings
from deviceplugin.store.quarantine import impose, lift

_MAX_REASON = 500


def arguments(command: Callable[..., Any]) -> Callable[..., Any]:
    for decorate in (
        options.option(
            "--clear", is_flag=True, help="Put it back, and forget its hardware faults."
        ),
        options.option("--reason", help="Why it is out of service. It is shown beside the device."),
        click.option("--all", "everything", is_flag=True, help="Every device of the node."),
        click.argument(
            "addresses",
            metavar="[ADDRESS]...",
            nargs=-1,
            callback=options.device_id,
            shell_complete=options.complete_address,
        ),
    ):
        command = decorate(command)
    return command


@click.command()
@arguments
@options.host(snapshots=False)
def quarantine(
    settings: Settings, addresses: Sequence[str], everything: bool, reason: str | None, clear: bool
) -> None:
    """Take devices out of service, or put them back.

    A VM that has the device keeps it. The quarantine lasts across restarts and reboots.

    \b
    Example:
      vfio-device-plugin quarantine 0000:3b:00.0 --reason "fan failing"
      vfio-device-plugin quarantine --all --clear
    """
    text = checked(addresses, everything, reason, clear)
    if everything:
        state = facts.look(settings, as_served=True).state
        host, addresses = state.inventory, orders.every_device(state, clear=clear)
    else:
        host = facts.devices(settings)
    if text:
        impose(settings.store, host, addresses, text, settings.user)
    else:
        lift(settings.store, host, addresses, settings.user)
    said = [f"{address} is {'no longer ' if clear else ''}quarantined" for address in addresses]
    click.echo("\n".join(said) or "Nothing to do.")


def checked(
    addresses: Sequence[str], everything: bool, reason: str | None, clear: bool
) -> str | None:
    """The reason, or None to clear."""
    text = (reason or "").strip().encode(errors="replace").decode()
    if everything == bool(addresses):
        raise click.UsageError("give either addresses or --all")
    if clear == bool(text):
        raise click.UsageError("give either --reason TEXT or --clear")
    if len(text) > _MAX_REASON:
        raise click.UsageError(f"--reason is longer than the limit of {_MAX_REASON} characters")
    return text or None
