"""Lays a table out to fit a line, without cutting a name or an ID.

A table that is too wide gives way in three steps, and takes only as many as it needs:

1. Columns that many rows share, such as a node's name, become headings above those rows.
2. The widest of the other columns move under their row, each as `header: value`.
3. A last cell that is still too long goes on the next line, where it can be wrapped.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

Cells = Mapping[str, str]
"""The texts of one row, by their headers."""

EMPTY_CELL = "-"
_INDENT = "  "
_INDENT_UNDER_ROW = "    "
_COLUMN_GAP = 2
_ELLIPSIS = "..."
_MIN_CUT_CELL = 12
"""A cell that was cut to fewer characters would say nothing, so it goes on the next line."""


class TableLine(NamedTuple):
    """One line of a table."""

    text: str
    label: str | None = None
    """What comes before the text, if that is to be wrapped as a paragraph."""


class TableLayout:
    """Where each column of one table goes."""

    def __init__(
        self,
        headers: Sequence[str],
        rows: Sequence[Cells],
        width: int,
        *,
        headings: Sequence[str],
        cut: bool,
    ) -> None:
        """`headings` names the columns that may become headings. `cut` may shorten the last one."""
        *others, self._last = headers
        self._width = width
        self._cut = cut
        # The columns that stay in the row, but for the last, each with its width.
        self._columns = {header: _widest(header, rows) + _COLUMN_GAP for header in others}

        self._headings = headings if self._room_for_last < len(self._last) else ()
        for header in self._headings:
            del self._columns[header]
        # The first column says what a row is about, so it always stays.
        while self._room_for_last < len(self._last) and len(self._columns) > 1:
            _first, *movable = self._columns
            del self._columns[max(movable, key=self._columns.__getitem__)]
        placed = {*self._columns, *self._headings}
        self._under_row = [header for header in others if header not in placed]

        # A header above a column that is blank in every row would only puzzle.
        texts = [row[self._last] for row in rows if row[self._last] != EMPTY_CELL]
        self._has_last_column = not texts or any(map(self._in_row, texts))

    @property
    def _room_for_last(self) -> int:
        return self._width - len(_INDENT) - sum(self._columns.values())

    def header_line(self) -> str:
        last = self._last if self._has_last_column else ""
        return self._row_line({header: header for header in self._columns}, last)

    def heading(self, row: Cells) -> tuple[str, ...]:
        """The lines that go above the row. There are none if the table is narrow enough."""
        lines = []
        for level, header in enumerate(self._headings):
            text = f"(no {header.lower()})" if row[header] == EMPTY_CELL else row[header]
            lines.append(" " * level + text)
        return tuple(lines)

    def lines(self, row: Cells) -> Iterator[TableLine]:
        """The row's own line, and whatever goes under it."""
        last = row[self._last]
        in_row = self._in_row(last) if self._has_last_column else ""
        yield TableLine(self._row_line(row, in_row))
        for header in self._under_row:
            if row[header] != EMPTY_CELL:
                yield TableLine(row[header], _label(header))
        if not in_row and last not in ("", EMPTY_CELL):
            yield TableLine(last, _label(self._last))

    def _in_row(self, last: str) -> str:
        """A last cell as its row's own line shows it. Empty if it has to go on the next line."""
        room = self._room_for_last
        if self._cut and room >= _MIN_CUT_CELL:
            return shortened(last, room)
        return last if len(last) <= room else ""

    def _row_line(self, row: Cells, last: str) -> str:
        padded = "".join(row[header].ljust(width) for header, width in self._columns.items())
        return f"{_INDENT}{padded}{last}".rstrip()


def _label(header: str) -> str:
    """What comes before a cell that is under its row. A phrase would only take the cell's room."""
    is_phrase = "," in header
    return _INDENT_UNDER_ROW if is_phrase else f"{_INDENT_UNDER_ROW}{header.lower()}: "


def _widest(header: str, rows: Sequence[Cells]) -> int:
    return max([len(header), *(len(row[header]) for row in rows)])


def shortened(text: str, room: int) -> str:
    """The text, or if it is longer than `room`, its beginning and an ellipsis."""
    if len(text) <= room:
        return text
    return text[: max(room - len(_ELLIPSIS), 0)] + _ELLIPSIS
