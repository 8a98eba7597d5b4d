"""How commands print: paragraphs and tables for people, JSON for programs, and files.

Text is the same on a terminal and in a pipe, but for its width, which is 80 columns by default.
Paragraphs and cells go through `printable`, since they quote names that others have chosen.
"""

import json
import re
import shutil
import textwrap
from collections.abc import Iterable, Sequence
from itertools import zip_longest

import click
import msgspec

from deviceplugin.core.names import printable
from deviceplugin.core.reasons import Reason, Refused, exists

_MIN_WIDTH = 60
_MIN_LAST_COLUMN = 12
_TABLE_INDENT = "  "
_COLUMN_GAP = 2
_ELLIPSIS = "..."
_UNBREAKABLE_SPACE = "\0"
"""Stands in for a space while text is wrapped. No printable text has this character."""


def width() -> int:
    """How many columns a line may take."""
    return max(shutil.get_terminal_size().columns, _MIN_WIDTH)


def paragraph(text: object, indent: str = "", *, err: bool = False) -> None:
    """Prints wrapped text. `indent` begins the first line, and may be a label such as "Note: ".

    A `command` in backquotes is never broken, so that it can be copied.
    """

    def keep_together(command: re.Match[str]) -> str:
        return command[0].replace(" ", _UNBREAKABLE_SPACE)

    wrapped = textwrap.fill(
        re.sub("`[^`]*`", keep_together, printable(str(text))),
        width(),
        initial_indent=indent,
        subsequent_indent=" " * len(indent),
        break_long_words=False,
        break_on_hyphens=False,
    )
    click.echo(wrapped.replace(_UNBREAKABLE_SPACE, " "), err=err)


def note(text: object) -> None:
    """Prints a remark on standard error, where it does not mix with the command's result."""
    paragraph(text, "Note: ", err=True)


def finding(severity: str, problem: str, remedy: str, nodes: str = "") -> None:
    """Prints one of `doctor`'s findings. `nodes` says where in a cluster it was found."""
    paragraph(problem, f"{severity.upper()}:".ljust(len("WARNING: ")))
    if nodes:
        paragraph(nodes, "     on: ")
    paragraph(remedy, "    fix: ")
    click.echo()


def table(
    headers: Sequence[str],
    rows: Sequence[Sequence[object]],
    notes: Sequence[Reason | None] = (),
    *,
    cut: bool = True,
) -> None:
    """Prints a table, with "-" for a cell that is None.

    `notes` has a reason or None for each row, and a reason is printed under its row. `cut` shortens
    the last column to fit the line.
    """
    lines = [[_cell_text(cell) for cell in row] for row in (headers, *rows)]
    *padded_columns, _last_column = zip(*lines, strict=True)
    widths = [max(map(len, column)) + _COLUMN_GAP for column in padded_columns]
    room_for_last = max(width() - len(_TABLE_INDENT) - sum(widths), _MIN_LAST_COLUMN)

    reasons = (None, *notes)  # the headers have none
    for line, reason in zip_longest(lines, reasons):
        *cells, last = line
        if cut and len(last) > room_for_last:
            last = last[: room_for_last - len(_ELLIPSIS)] + _ELLIPSIS
        padded = "".join(map(str.ljust, cells, widths))
        print(f"{_TABLE_INDENT}{padded}{last}".rstrip())
        if reason:
            paragraph(reason.problem, "    why: ")
            paragraph(reason.remedy, "    fix: ")


def _cell_text(cell: object) -> str:
    return "-" if cell is None else printable(str(cell))


def save(file: str, data: bytes, *, force: bool) -> None:
    """Writes a file, or standard output for "-". Raises Refused if it exists, unless forced."""
    mode = "wb" if force or file == "-" else "xb"
    try:
        with click.open_file(file, mode) as target:
            target.write(data)
    except FileExistsError:
        raise Refused(exists(file)) from None


def as_json(value: object) -> None:
    """Prints a value as indented JSON."""
    click.echo(_indented_json(value))


def as_json_list(key: str, items: Iterable[object], **rest: object) -> int:
    """Prints the JSON object `{key: items, **rest}`, and returns how many items there were.

    The items are printed one at a time, since all of them together might not fit in memory.
    """
    print(f'{{\n  "{key}": [', end="")
    count = 0
    for item in items:
        comma = "," if count else ""
        text = _indented_json(item).replace("\n", "\n    ")
        print(f"{comma}\n    {text}", end="")
        count += 1
    others = "".join(f',\n  "{name}": {json.dumps(value)}' for name, value in rest.items())
    print(f"\n  ]{others}\n}}")
    return count


def _indented_json(value: object) -> str:
    # The `indent` of `json.dumps` is far slower.
    return msgspec.json.format(json.dumps(value), indent=2)
