"""The table of remedies, and what its rows are made of.

A row is a function that builds a host with some trouble. It takes pytest's fixtures by name, and
returns how a user sees that trouble and how they follow the remedy:

    @row(
        "core.devices.devicereasons.not_bound",
        problem="0000:01:00.0 is on driver nouveau",
        remedy="run `vfio-device-plugin bind 0000:01:00.0`",
    )
    def card_on_its_host_driver(rig, stepped):
        rig.host.add("0000:01:00.0", group=1, driver="nouveau")
        rig.configure(config(resource("a.io/gpu", {"id": "10de:2236"})))
        return Trouble(look=doctor(rig), follow=commands_in_remedy(rig))
"""

import json
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass

from click.testing import CliRunner

from deviceplugin.cli import commands
from deviceplugin.config.errors import ConfigError
from deviceplugin.core.reasons import Refused


@dataclass(frozen=True)
class Trouble:
    """A trouble that a row has brought about."""

    look: Callable[[], str]
    """Does what a user would do to see it, and returns what they read."""
    follow: Callable[[str], object]
    """Does what the remedy says, and nothing else. It is given the row's remedy."""


@dataclass(frozen=True)
class Row:
    sources: tuple[str, ...]
    """The functions that word the remedy, by their names under `deviceplugin`."""
    problem: str
    """Words that `look` shows before the remedy is followed, and not afterwards."""
    remedy: str
    """The remedy as `look` shows it. A `...` stands for what differs between runs."""
    build: Callable[..., Trouble]

    @property
    def name(self):
        return self.build.__name__


ROWS: list[Row] = []


def row(*sources, problem, remedy):
    """Adds the decorated function to the table."""

    def add(build):
        ROWS.append(Row(sources, problem, remedy, build))
        return build

    return add


def command(rig, *arguments):
    """Runs a command on the rig's node, says yes to its question, and returns its result.

    It runs in this process, since the table would take minutes longer with a process for each.
    """
    result = CliRunner().invoke(commands, arguments, env=rig.environment, input="y\n")
    if not isinstance(result.exception, Refused | ConfigError | OSError | SystemExit | None):
        raise result.exception
    return result


def output_of(rig, *arguments):
    """A `look` that runs a command, and reads all that it prints or refuses with."""

    def look():
        result = command(rig, *arguments)
        return f"{result.output} {result.exception or ''}"

    return look


def doctor(rig, *options):
    """A `look` that reads the findings of `doctor`."""

    def look():
        found = json.loads(command(rig, "doctor", "-o", "json", *options).stdout)["findings"]
        return "\n".join(f"{each['problem']}; {each['remedy']}" for each in found)

    return look


def commands_in_remedy(rig):
    """A `follow` that runs each command of ours that the remedy quotes, as it is printed."""

    def follow(remedy):
        quoted = re.findall(r"`vfio-device-plugin ([^`]*)`", remedy)
        assert quoted, "the remedy has no command"
        for arguments in quoted:
            result = command(rig, *shlex.split(arguments))
            assert result.exit_code == 0, (arguments, result.output, result.exception)

    return follow
