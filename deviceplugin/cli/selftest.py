"""`selftest`: tries out one device. `provision/vfio/selftest.py` has the steps."""

import click

from deviceplugin.cli import options, output
from deviceplugin.core import names
from deviceplugin.core.selection.resources import Interface
from deviceplugin.look.settings import Settings
from deviceplugin.provision.vfio.selftest import run


@click.command()
@click.argument("address", callback=options.device_id, shell_complete=options.complete_address)
@options.option(
    "--interface",
    type=click.Choice([interface.value for interface in Interface], case_sensitive=False),
    help="How to open it.  [default: that of its resource]",
)
@options.host(snapshots=False)
def selftest(settings: Settings, address: str, interface: str | None) -> None:
    """Open a free device as QEMU would, to see if a VM could.

    Opening a device resets it. A pod that arrives meanwhile waits.

    \b
    Example:
      vfio-device-plugin selftest 0000:3b:00.0
    """
    if not names.is_usb_port(address):  # which is refused, and never opened
        output.note("opening a device resets it, as the start of a VM does.")
    chosen = Interface(interface) if interface else None
    run(settings, address, chosen, lambda step: output.paragraph(step, "ok: "))
    click.echo(f"A VM could start with {address}.")
