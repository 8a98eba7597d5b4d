"""The command line of `vfio-device-plugin`. `kubectl/` has that of `kubectl vfio`.

A module here parses one command's options, calls the packages that do the work, and prints the
result. `status.py` is a typical one to begin with. `options.py` has the options that commands
share, and `output.py` the ways to print. A new command also needs a line in `_COMMAND_MODULES`.

A command reports a failure by raising it. `run` prints it, and exits with 1 for a refusal or an
I/O error, and with 2 for a bad configuration, as click does for bad usage.
"""

import importlib
import os
import sys

import click

from deviceplugin import __version__
from deviceplugin.cli import completion
from deviceplugin.cli.groups import CommandGroup
from deviceplugin.config.errors import ConfigError
from deviceplugin.core.names import PROGRAM, printable
from deviceplugin.core.reasons import Refused
from deviceplugin.host.io.failures import CannotLook

_EXIT_FAILED = 1
_EXIT_BAD_CONFIG = 2

# Each command's module, imported only when it runs: `serve` should not pay for the others.
_COMMAND_MODULES = {
    "serve": "serve",
    "list": "listing",
    "status": "status",
    "quarantine": "quarantine",
    "retain": "retention",
    "release": "retention",
    "history": "history",
    "doctor": "doctor",
    "kubevirt": "kubevirt",
    "init": "init",
    "validate": "validate",
    "snapshot": "snapshot",
    "bind": "binding",
    "unbind": "binding",
    "prepare": "prepare",
    "assign": "assign",
    "selftest": "selftest",
    "controller": "controller",
    "demo": "demo",
}


class _LazyCommands(CommandGroup):
    """A group that imports a command's module only when the command is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMAND_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMAND_MODULES:
            return None
        module = importlib.import_module(f"{__name__}.{_COMMAND_MODULES[cmd_name]}")
        by_name = {
            value.name: value for value in vars(module).values() if isinstance(value, click.Command)
        }
        return by_name[cmd_name]


@click.group(cls=_LazyCommands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name=PROGRAM)
def commands() -> None:
    """Hand VFIO devices to Kubernetes pods, one owner at a time.

    Options follow the command. VFIO_DP_<OPTION> sets any but those that consent, such as --yes.

    \b
    Example:
      vfio-device-plugin doctor

    \b
    For completion in bash (or with zsh_source or fish_source, in those):
      eval "$(_VFIO_DEVICE_PLUGIN_COMPLETE=bash_source vfio-device-plugin)"
    """


def main() -> None:
    # gRPC's C core would write lines of its own into our log, as when kubelet goes away.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    completion.mend_bash()
    run(commands, PROGRAM)


def run(group: click.Group, name: str) -> None:
    """Runs the command that was typed, and turns its errors into messages and exit codes."""
    try:
        group(prog_name=name)
    except ConfigError as error:
        _fail(_EXIT_BAD_CONFIG, *str(error).split("\n"))
    except Refused as refusal:
        _fail(_EXIT_FAILED, *refusal.reasons)
    except (OSError, CannotLook) as error:
        _fail(_EXIT_FAILED, error)


def _fail(exit_code: int, *problems: object) -> None:
    for problem in problems:
        click.echo(f"Error: {printable(str(problem))}", err=True)
    sys.exit(exit_code)
