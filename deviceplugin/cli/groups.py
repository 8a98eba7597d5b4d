"""The group of commands that both programs build on."""

import sys

import click


class CommandGroup(click.Group):
    """A group whose `--help` wraps a command's summary, where click would cut it short."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(self.summaries(ctx).items())

    def summaries(self, context: click.Context) -> dict[str, str]:
        """The first sentence of each command's help, by the command's name."""
        commands = {name: self.get_command(context, name) for name in self.list_commands(context)}
        return {
            name: command.get_short_help_str(limit=sys.maxsize)
            for name, command in commands.items()
            if command and not command.hidden
        }
