"""The command line. Errors become exit codes here: 1 for a refusal, 2 for bad usage or config."""

import importlib
import os
import sys

import click

from deviceplugin import __version__
from deviceplugin.config.errors import ConfigError
from deviceplugin.core.names import PROGRAM, printable
from deviceplugin.core.reasons import Refused
from deviceplugin.host.io.failures import CannotLook

# Each command's module, imported only when it runs: `serve` should not pay for the others.
_COMMANDS = {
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
    "selftest": "selftest",
    "demo": "demo",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f"{__name__}.{_COMMANDS[cmd_name]}")
        found = (each for each in vars(module).values() if isinstance(each, click.Command))
        return next(command for command in found if command.name == cmd_name)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name=PROGRAM)
def commands() -> None:
    """Hand VFIO devices to Kubernetes pods, one owner at a time.

    Options follow the command. VFIO_DP_<OPTION> sets any but those that consent, such as --yes.

    \b
    Example:
      vfio-device-plugin doctor
    """


def main() -> None:
    # Its C core would write lines of its own into our log, as when kubelet goes away.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    run(commands, PROGRAM)


def run(group: click.Group, name: str) -> None:
    try:
        group(prog_name=name)
    except ConfigError as error:
        _fail(2, *str(error).split("\n"))
    except Refused as refusal:
        _fail(1, *refusal.reasons)
    except (OSError, CannotLook) as error:
        _fail(1, error)


def _fail(status: int, *problems: object) -> None:
    for problem in problems:
        click.echo(f"Error: {printable(str(problem))}", err=True)
    sys.exit(status)
