"""How commands print: paragraphs and tables for people, JSON for programs, and files.

Text is the same on a terminal and in a pipe, but for its width, which is 80 columns by default.
Paragraphs and cells go through `printable`, since they quote names that others have chosen.
"""

import json
import shutil
import sys
from collections.abc import Iterable, Sequence

import click
import msgspec

from deviceplugin.cli.tables import EMPTY_CELL, Cells, TableLayout, TableLine
from deviceplugin.core.names import printable
from deviceplugin.core.prose import wrapped
from deviceplugin.core.reasons import Reason, Refused, exists

_MIN_WIDTH = 60


def set_variant(context: click.Context, name: str) -> None:
    """Has this command print its tables "wide", or its JSON as "yaml"."""
    context.meta[__name__] = name


def _variant() -> str | None:
    context = click.get_current_context(silent=True)
    return context.meta.get(__name__) if context else None


def is_wide() -> bool:
    """Whether `-o wide` was given."""
    return _variant() == "wide"


def width() -> int:
    """How many columns a line may take."""
    return max(shutil.get_terminal_size().columns, _MIN_WIDTH)


def paragraph(text: object, indent: str = "", *, err: bool = False) -> None:
    """Prints wrapped text. `indent` begins the first line, and may be a label such as "Note: ".

    A `command` in backquotes is never broken, so that it can be copied.
    """
    lines = wrapped(printable(str(text)), width(), indent, " " * len(indent))
    click.echo("\n".join(map(_outdented, lines)), err=err)


def _outdented(line: str) -> str:
    """The line with less indent, if a long name or command would fit only then."""
    excess = len(line) - width()
    can_fit = excess > 0 and line.startswith(" " * excess)
    return line[excess:] if can_fit else line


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
    notes: Sequence[Sequence[Reason]] = (),
    *,
    headings: Sequence[str] = (),
    cut: bool = False,
) -> None:
    """Prints a table, with "-" for a cell that is None. `tables.py` says how it is made to fit.

    `notes` has the reasons to print under each row. `headings` names the columns that may go above
    their rows. `cut` lets the last column be shortened, which is only for text that nobody has to
    type. With `-o wide`, a row is one line of any length.
    """
    texts: list[Cells] = [dict(zip(headers, map(_cell_text, row), strict=True)) for row in rows]
    room = sys.maxsize if is_wide() else width()
    layout = TableLayout(headers, texts, room, headings=headings, cut=cut)
    by_heading: dict[tuple[str, ...], list[tuple[Cells, Sequence[Reason]]]] = {}
    for row, reasons in zip(texts, notes or [()] * len(texts), strict=True):
        by_heading.setdefault(layout.heading(row), []).append((row, reasons))

    print(layout.header_line())
    earlier: tuple[str, ...] = ()
    for heading, section in by_heading.items():
        # An outer heading, such as a node's above its resources, is not said again.
        for depth, line in enumerate(heading, start=1):
            if heading[:depth] != earlier[:depth]:
                print(line)
        earlier = heading
        for row, reasons in section:
            _print_row(layout.lines(row), reasons)


def _print_row(lines: Iterable[TableLine], reasons: Sequence[Reason]) -> None:
    for line in lines:
        if line.label is None:
            print(line.text)
        else:
            paragraph(line.text, line.label)
    for reason in reasons:
        paragraph(reason.problem, "    why: ")
        paragraph(reason.remedy, "    fix: ")


def _cell_text(cell: object) -> str:
    return EMPTY_CELL if cell is None else printable(str(cell))


def save(file: str, data: bytes, *, force: bool) -> None:
    """Writes a file, or standard output for "-". Raises Refused if it exists, unless forced."""
    mode = "wb" if force or file == "-" else "xb"
    try:
        with click.open_file(file, mode) as target:
            target.write(data)
    except FileExistsError:
        raise Refused(exists(file)) from None


def as_json(value: object) -> None:
    """Prints a value as indented JSON, or with `-o yaml` as the same data in YAML."""
    if _variant() == "yaml":
        from deviceplugin.config import document  # YAML costs start-up time

        # By way of JSON, since YAML's dumper takes no enums.
        click.echo(document.dump(json.loads(json.dumps(value))), nl=False)
    else:
        click.echo(_indented_json(value))


def as_json_list(key: str, items: Iterable[object], **rest: object) -> int:
    """Prints the JSON object `{key: items, **rest}`, and returns how many items there were.

    The items are printed one at a time, since all of them together might not fit in memory.
    """
    if _variant() == "yaml":
        listed = list(items)
        as_json({key: listed, **rest})
        return len(listed)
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
