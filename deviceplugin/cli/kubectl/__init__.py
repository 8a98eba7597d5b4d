"""`kubectl vfio`: the whole cluster's devices, from the nodes' VFIONode objects.

This package has the commands' flags and output, and `fleet/` does their work. `listing` and
`answers` have the commands that show something, and `asks`, `cards` and `orders` those that change
something. Each command gets its connection to the API server from `flags.with_api`.
"""

import signal

import click

from deviceplugin import __version__, cli, signals
from deviceplugin.cli.kubectl import answers, asks, cards, init, kubevirt, listing, orders
from deviceplugin.cli.kubectl.commandline import KubectlGroup


@click.group(cls=KubectlGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="kubectl-vfio")
def commands() -> None:
    """See and manage the VFIO devices of a whole cluster.

    It needs `cluster.enabled: true` in the chart of vfio-device-plugin.
    """


commands.add_command(init.init)
commands.add_command(kubevirt.kubevirt)
commands.add_command(answers.why)
commands.add_command(answers.doctor)
commands.add_command(answers.diff)
commands.add_command(asks.quarantine)
commands.add_command(cards.assign)
commands.add_command(cards.count_fitting)
commands.add_command(orders.retain)
commands.add_command(orders.release)
commands.add_command(listing.list_devices)
commands.add_command(listing.history)


def main() -> None:
    # We exit by an exception, so that kubectl's proxy is ended with us.
    signals.raise_on([signal.SIGTERM, signal.SIGHUP], _exit_as_if_killed)
    cli.run(commands, "kubectl vfio")


def _exit_as_if_killed(number: int) -> SystemExit:
    """The exit with the status that a shell gives for death by that signal."""
    return SystemExit(128 + number)
