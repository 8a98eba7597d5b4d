"""`prepare`."""

import sys

import click

from deviceplugin.cli import options, output
from deviceplugin.config.errors import ConfigError
from deviceplugin.core.reasons import Reason
from deviceplugin.node.settings import Settings
from deviceplugin.provision import rebind
from deviceplugin.provision.prepare import run


@click.command()
@options.option("--dry-run", is_flag=True, help="Show what would change, and stop.")
@options.option(
    "--exit-zero", is_flag=True, help="Exit with 0 after a refusal too, as an init container must."
)
@options.host(snapshots=False)
def prepare(settings: Settings, dry_run: bool, exit_zero: bool) -> None:
    """Make the VFs and bindings that the `prepare` keys declare.

    It writes nothing when all is right, and goes on past a device that it must refuse.

    \b
    Example:
      vfio-device-plugin prepare --config /etc/vfio-device-plugin/config.yaml
    """
    if settings.config_file is None:
        raise click.UsageError("give --config: it is the `prepare` keys there that say what to do")
    rebind.interruptible()
    step, refused = None, False
    try:
        for step in run(settings, dry_run=dry_run):
            is_refusal = isinstance(step, Reason)
            output.paragraph(step, "Refused: " if is_refusal else "", err=is_refusal)
            refused |= is_refusal
    except ConfigError as error:
        if not exit_zero:
            raise
        for problem in str(error).split("\n"):  # `serve` may have a last good one to go on with
            output.paragraph(problem, "Refused: ", err=True)
        return
    if step is None:
        click.echo("Nothing to do.")
    sys.exit(1 if refused and not exit_zero else 0)
