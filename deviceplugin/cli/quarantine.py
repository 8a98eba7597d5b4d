"""`quarantine`."""

import click

from deviceplugin.cli import options
from deviceplugin.core.resources import Config
from deviceplugin.node.settings import Settings
from deviceplugin.store import records
from deviceplugin.store.quarantine import impose, lift

_MAX_REASON = 500


@click.command()
@click.argument("address", callback=options.device_id, shell_complete=options.complete_address)
@options.option("--reason", help="Why it is taken out of service. It is shown beside the device.")
@options.option("--clear", is_flag=True, help="Put it back, and forget its hardware faults.")
@options.host(snapshots=False)
def quarantine(settings: Settings, address: str, reason: str | None, clear: bool) -> None:
    """Take a device out of service, or put it back.

    A VM that has the device keeps it. The quarantine lasts across restarts and reboots.

    \b
    Example:
      vfio-device-plugin quarantine 0000:3b:00.0 --reason "fan failing"
      vfio-device-plugin quarantine 0000:3b:00.0 --clear
    """
    text, host = reason_or_clear(reason, clear), records.read(settings.store, Config())[0]
    if text:
        impose(settings.store, host, address, text, options.user())
    else:
        lift(settings.store, host, address)
    click.echo(f"{address} is {'no longer ' if clear else ''}quarantined")


def reason_or_clear(reason: str | None, clear: bool) -> str | None:
    text = (reason or "").strip().encode(errors="replace").decode()
    if clear == bool(text):
        raise click.UsageError("give either --reason TEXT or --clear")
    if len(text) > _MAX_REASON:
        raise click.UsageError(f"--reason is longer than the limit of {_MAX_REASON} characters")
    return text or None
