"""Reads a command line as kubectl would, so that its users' habits work in `kubectl vfio`.

kubectl takes any flag before its command, and takes `-o=json` and `--switch=true`. click does none
of that. So `KubectlGroup` spells the line click's way first, and click then parses it as usual.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import click

from deviceplugin.cli import output
from deviceplugin.cli.groups import CommandGroup

_END_OF_FLAGS = "--"
_TRUE = "true", "t", "1"
_FALSE = "false", "f", "0"
_WORDS_FOR_FLAGS = {"help": "--help", "version": "--version"}
"""The commands of kubectl that are flags here."""


class TypedLine(NamedTuple):
    """The words of a command line, sorted into flags and the rest."""

    flags: list[list[str]]
    """Each flag as click would have it, followed by its value if that is a word of its own."""
    arguments: list[str]
    """The command's name, and then its arguments."""
    unfinished: click.Option | None
    """The option at the end of the line, if its value is missing."""


class KubectlGroup(CommandGroup):
    """A group whose commands take their flags anywhere on the line."""

    def add_command(self, cmd: click.Command, name: str | None = None) -> None:
        """Adds the command. If it is about no namespace, it takes `-n` and `-A` all the same.

        kubectl does so for what has no namespace, and many people have `-n` in an alias.
        """
        if "--namespace" not in _by_spelling([cmd]):
            _ignored_namespace(cmd)
            _ignored_all_namespaces(cmd)
        super().add_command(cmd, name)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        line = self.read(args)
        arguments = line.arguments
        flags = line.flags
        if arguments and arguments[0] in _WORDS_FOR_FLAGS:
            flags = [[_WORDS_FOR_FLAGS[arguments[0]]]]
            arguments = arguments[1:]
        elif line.unfinished:
            ctx.fail(f"Option '{flags[-1][0]}' requires an argument.")
        if arguments:
            command, *rest = arguments
            words = [word for flag in flags for word in flag]
            return super().parse_args(ctx, [command, *words, _END_OF_FLAGS, *rest])
        # With no command, the commands' flags mean nothing, and click is to say what is missing.
        of_commands = self.options_of(None)
        own = [flag[0] for flag in flags if flag[0] not in of_commands]
        return super().parse_args(ctx, own)

    def options_of(self, name: str | None) -> dict[str, click.Option]:
        """The options of that command by their spellings, or of all if there is no such command."""
        command = self.commands.get(name or "")
        return _by_spelling([command] if command else self.commands.values())

    def read(self, words: Sequence[str]) -> TypedLine:
        """Sorts the words. It refuses nothing, since it also reads lines that are half typed."""
        flags: list[list[str]] = []
        arguments: list[str] = []
        remaining = iter(words)
        for word in remaining:
            if word == _END_OF_FLAGS:
                arguments += remaining
            elif word == "-" or not word.startswith("-"):
                arguments.append(word)
            else:
                options = self.options_of(arguments[0] if arguments else None)
                if not (option := _awaiting_value(word, options)):
                    flags.append(_respelled(word, options))
                elif (value := next(remaining, None)) is not None:
                    flags.append([word, value])
                else:
                    return TypedLine([*flags, [word]], arguments, option)
        return TypedLine([flag for flag in flags if flag], arguments, None)


def _by_spelling(commands: Iterable[click.Command]) -> dict[str, click.Option]:
    return {
        spelling: parameter
        for command in commands
        for parameter in command.params
        if isinstance(parameter, click.Option)
        for spelling in parameter.opts
    }


def _awaiting_value(word: str, options: dict[str, click.Option]) -> click.Option | None:
    """The option whose value is the next word, if this word ends in such an option."""
    if not word.startswith("--"):
        # Short switches can run together with the next flag, as in `-Ao wide`.
        while len(word) > len("-A") and _is_switch(options.get(word[:2])):
            word = f"-{word[2:]}"
    option = options.get(word)
    return None if _is_switch(option) else option


def _is_switch(option: click.Option | None) -> bool:
    return option is not None and option.is_flag


def _respelled(word: str, options: dict[str, click.Option]) -> list[str]:
    """A flag that has its value after an equals sign, in the words that click expects."""
    spelling, equals, value = word.partition("=")
    option = options.get(spelling)
    if not (equals and option):
        return [word]
    if not option.is_flag:
        return [spelling, value]
    if value.lower() in _TRUE:
        return [spelling]
    return [] if value.lower() in _FALSE else [word]


def _note_ignored(context: click.Context, _option: click.Parameter, namespace: str | None) -> None:
    if namespace and not context.resilient_parsing:
        output.note(f"-n has no effect on `{context.info_name}`, which is about no one namespace.")


_ignored_namespace = click.option(
    "-n", "--namespace", hidden=True, expose_value=False, callback=_note_ignored
)
_ignored_all_namespaces = click.option(
    "-A", "--all-namespaces", is_flag=True, hidden=True, expose_value=False
)
