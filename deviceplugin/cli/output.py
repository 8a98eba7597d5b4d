"""Text for people: the same on a terminal and in a pipe, and within 80 columns by default."""

import json
import re
import shutil
import textwrap
from collections.abc import Sequence

import click
from tabulate import tabulate

from deviceplugin.core.names import printable
from deviceplugin.core.reasons import Reason, Refused, exists

_MIN_LAST_COLUMN = 12


def width() -> int:
    return max(shutil.get_terminal_size().columns, 60)


def paragraph(text: object, indent: str = "", *, err: bool = False) -> None:
    """A `command` is never broken, so that it can be copied."""
    glued = re.sub("`[^`]*`", lambda found: found[0].replace(" ", "\0"), printable(str(text)))
    wrapped = textwrap.fill(
        glued,
        width(),
        initial_indent=indent,
        subsequent_indent=" " * len(indent),
        break_long_words=False,
        break_on_hyphens=False,
    )
    click.echo(wrapped.replace("\0", " "), err=err)


def note(text: object) -> None:
    paragraph(text, "Note: ", err=True)


def table(
    headers: Sequence[str], rows: Sequence[Sequence[object]], notes: Sequence[Reason | None]
) -> None:
    """The last column is cut to fit. Each row's note goes under it."""
    cells = [
        ["-" if cell is None else printable(str(cell)) for cell in row] for row in (headers, *rows)
    ]
    used = 2 + sum(max(map(len, column)) + 2 for column in list(zip(*cells, strict=True))[:-1])
    room = max(width() - used, _MIN_LAST_COLUMN)
    for row in cells:
        row[-1] = row[-1] if len(row[-1]) <= room else row[-1][: room - 3] + "..."
    lines = tabulate(cells, tablefmt="plain", disable_numparse=True).split("\n")
    for line, why in zip(lines, (None, *notes), strict=True):
        click.echo(f"  {line}")
        if why:
            paragraph(why.problem, "    why: ")
            paragraph(why.remedy, "    fix: ")


def save(file: str, data: bytes, *, force: bool) -> None:
    try:
        with click.open_file(file, "wb" if force or file == "-" else "xb") as target:
            target.write(data)
    except FileExistsError:
        raise Refused(exists(file)) from None


def as_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))
