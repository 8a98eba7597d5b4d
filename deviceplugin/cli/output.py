"""Text for people: the same on a terminal and in a pipe, and within 80 columns by default."""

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


def finding(severity: str, problem: str, remedy: str, nodes: str = "") -> None:
    paragraph(problem, f"{severity.upper() + ':':9}")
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
    """The last column is cut to fit. Each row's note goes under it."""
    cells = [
        ["-" if cell is None else printable(str(cell)) for cell in row] for row in (headers, *rows)
    ]
    widths = [max(map(len, column)) + 2 for column in list(zip(*cells, strict=True))[:-1]]
    room = max(width() - 2 - sum(widths), _MIN_LAST_COLUMN)
    for (*row, last), why in zip_longest(cells, (None, *notes)):
        last = last if len(last) <= room or not cut else last[: room - 3] + "..."
        print(f"  {''.join(map(str.ljust, row, widths))}{last}".rstrip())
        if why:
            paragraph(why.problem, "    why: ")
            paragraph(why.remedy, "    fix: ")


def save(file: str, data: bytes, *, force: bool) -> None:
    try:
        with click.open_file(file, "wb" if force or file == "-" else "xb") as target:
            target.write(data)
    except FileExistsError:
        raise Refused(exists(file)) from None


def as_json_list(key: str, items: Iterable[object], **rest: object) -> int:
    """One item at a time, for a list that would not fit in memory. Returns how many."""
    count = 0
    print(f'{{\n  "{key}": [', end="")
    for count, item in enumerate(items, 1):
        text = msgspec.json.format(json.dumps(item), indent=2).replace("\n", "\n    ")
        print(f"{',' * (count > 1)}\n    {text}", end="")
    others = "".join(f',\n  "{name}": {json.dumps(value)}' for name, value in rest.items())
    print(f"\n  ]{others}\n}}")
    return count


def as_json(value: object) -> None:
    click.echo(msgspec.json.format(json.dumps(value), indent=2))  # `indent` there is far slower
