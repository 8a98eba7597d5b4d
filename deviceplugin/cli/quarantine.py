"""`quarantine`."""

import time

import click

from deviceplugin.cli import options
from deviceplugin.core import reasons
from deviceplugin.core.reasons import Refused
from deviceplugin.core.resources import Config
from deviceplugin.host import inventory, state
from deviceplugin.node.settings import Settings

_MAX_REASON = 500


@click.command()
@click.argument("address", callback=options.device_id, shell_complete=options.complete_address)
@options.option("--reason", help="Shown wherever the device is.")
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
    text = (reason or "").strip().encode(errors="replace").decode()
    if clear == bool(text):
        raise click.UsageError("give either --reason TEXT or --clear")
    if len(text) > _MAX_REASON:
        raise click.UsageError(f"--reason is longer than the limit of {_MAX_REASON} characters")
    paths = settings.paths
    with state.editing(paths, state.Quarantine) as stored:
        devices, cleared = dict(stored.devices), dict(stored.cleared)
        if address not in devices and address not in inventory.read(paths, Config()).devices:
            raise Refused(reasons.no_such_device(address))
        if clear:
            devices.pop(address, None)
            cleared[address] = time.time()
        else:
            devices[address] = text
        state.save(paths, state.Quarantine(devices, cleared))
    click.echo(f"{address} is {'no longer ' if clear else ''}quarantined")
