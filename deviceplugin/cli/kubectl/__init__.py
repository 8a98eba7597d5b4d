"""`kubectl vfio`: the whole cluster's devices, from the nodes' VFIONode objects."""

import signal
import sys

import click

from deviceplugin import __version__, cli
from deviceplugin.cli.kubectl import answers, asks, listing


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="kubectl-vfio")
def commands() -> None:
    """See and manage the VFIO devices of a whole cluster.

    It needs `cluster.enabled: true` in the chart of vfio-device-plugin.
    """


for _module in answers, asks, listing:
    for _command in vars(_module).values():
        if isinstance(_command, click.Command):
            commands.add_command(_command)


def main() -> None:
    for number in signal.SIGTERM, signal.SIGHUP:  # so that kubectl's proxy ends with us
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    cli.run(commands, "kubectl vfio")
