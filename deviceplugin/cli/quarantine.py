"""`quarantine`: takes devices out of service. `kubectl vfio quarantine` shares its arguments."""

from collections.abc import Sequence
from typing import Any

import click

from deviceplugin.cli import options, output
from deviceplugin.config.errors import ConfigError
from deviceplugin.doctor import clearing, describe, remedies
from deviceplugin.host.io.failures import CannotLook
from deviceplugin.look import facts, orders
from deviceplugin.look.settings import Settings
from deviceplugin.store.quarantine import impose, lift

_MAX_REASON_LENGTH = 500
ABSENT = "; it is gone now, and stays out of service when it returns"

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

    A VM that has the device keeps it. The quarantine lasts across restarts and reboots. A device
    that has vanished can be named too, and is then kept out when it returns.

    \b
    Example:
      vfio-device-plugin quarantine 0000:3b:00.0 --reason "fan failing"
      vfio-device-plugin quarantine --all --clear
    """
    reason = checked_reason(addresses, everything, reason, clear)
    if everything:
        state = facts.look(settings, as_served=True).state
        inventory = state.inventory
        addresses = orders.every_device(settings.store, state, clear=clear)
    else:
        inventory = facts.devices(settings)

    if reason:
        impose(settings.store, inventory, addresses, reason, settings.user)
        for address in addresses:
            later = "" if address in inventory.devices else ABSENT
            output.paragraph(f"{address} is quarantined{later}")
    else:
        had = lift(settings.store, inventory, addresses, settings.user)
        described = _described(settings, addresses)
        for address in addresses:
            output.paragraph(f"{address} {clearing.outcome(had[address], described.get(address))}")
    if not addresses:
        click.echo("Nothing to do.")


def _described(settings: Settings, addresses: Sequence[str]) -> dict[str, dict[str, Any]]:
    """The JSON fields that `status` now has for these devices, by their IDs."""
    try:
        host = facts.look(settings, as_served=True)
    except (ConfigError, CannotLook) as error:  # the clear itself needs neither, and is done
        output.note(f"cannot tell whether something else keeps it out of service: {error}.")
        return {}
    return {
        status.device.id: describe.device(status, host.models) | describe.holders(status)
        for status in remedies.with_absent(host)
        if status.device.id in addresses
    }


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
