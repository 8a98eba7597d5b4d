"""`quarantine`: takes devices out of service. `kubectl vfio quarantine` shares its arguments."""

from collections.abc import Sequence

import click

from deviceplugin.cli import options
from deviceplugin.look import facts, orders
from deviceplugin.look.settings import Settings
from deviceplugin.store.quarantine import impose, lift

_MAX_REASON_LENGTH = 500

arguments = options.stacked(
    click.argument(
        "addresses",
        metavar="[ADDRESS]...",
        nargs=-1,
        callback=options.device_id,
        shell_complete=options.complete_address,
    ),
    # No variable sets --all, as none sets an `options.consent`.
    click.option("--all", "everything", is_flag=True, help="Every device of the node."),
    options.option("--reason", help="Why it is out of service. It is shown beside the device."),
    options.option("--clear", is_flag=True, help="Put it back, and forget its hardware faults."),
)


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
    reason = checked_reason(addresses, everything, reason, clear)
    if everything:
        state = facts.look(settings, as_served=True).state
        inventory = state.inventory
        addresses = orders.every_device(state, clear=clear)
    else:
        inventory = facts.devices(settings)

    if reason:
        impose(settings.store, inventory, addresses, reason, settings.user)
    else:
        lift(settings.store, inventory, addresses, settings.user)
    outcome = "no longer quarantined" if clear else "quarantined"
    lines = [f"{address} is {outcome}" for address in addresses]
    click.echo("\n".join(lines) or "Nothing to do.")


def checked_reason(
    addresses: Sequence[str], everything: bool, reason: str | None, clear: bool
) -> str | None:
    """Checks that the `arguments` go together. Returns the reason to store, or None for --clear."""
    # Python keeps an argument's bytes that are not UTF-8 as surrogates. Each becomes a "?" here.
    text = (reason or "").strip().encode(errors="replace").decode()
    if everything == bool(addresses):
        raise click.UsageError("give either addresses or --all")
    if clear == bool(text):
        raise click.UsageError("give either --reason TEXT or --clear")
    if len(text) > _MAX_REASON_LENGTH:
        raise click.UsageError(
            f"--reason is longer than the limit of {_MAX_REASON_LENGTH} characters"
        )
    return text or None
