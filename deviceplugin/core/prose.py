"""Wraps sentences into lines, for a terminal or for a comment in a file."""

import re
import textwrap

_UNBREAKABLE_SPACE = "\0"
"""Stands in for a space while text is wrapped. No printable text has this character."""


def wrapped(text: str, width: int, first_indent: str, later_indent: str) -> list[str]:
    """The lines of a printable text. A `command` is never broken, so that it can be copied."""

    def keep_together(command: re.Match[str]) -> str:
        return command[0].replace(" ", _UNBREAKABLE_SPACE)

    lines = textwrap.wrap(
        re.sub("`[^`]*`", keep_together, text),
        width,
        initial_indent=first_indent,
        subsequent_indent=later_indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace(_UNBREAKABLE_SPACE, " ") for line in lines]
