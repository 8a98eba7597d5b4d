"""A node's answer to a question about its history, which comes a page at a time.

A report has room for some 200 entries, and a drive can have thousands. Entries are much alike, so
a page is compressed. It has the lines as they were written, and the reader assembles them. So the
node never has more than a page in memory.
"""

import zlib
from collections.abc import Iterable
from itertools import islice

import msgspec
from msgspec import Struct

from deviceplugin.core.state.history import Entry, Horizons

_MAX_LINES = 2000
_MAX_PACKED_BYTES = 48 * 1024
_MAX_UNPACKED_BYTES = 8 * 1024 * 1024


class HistoryPage(Struct, frozen=True, omit_defaults=True):
    """Some of the lines that a `HistoryQuestion` asks for."""

    packed: bytes = b""
    """The lines as a list in JSON, compressed with zlib."""
    more: bool = False
    """Whether further lines follow these."""
    horizons: Horizons = Horizons()
    error: str = ""

    def lines(self) -> list[Entry]:
        """Raises ValueError or zlib.error if the page is not what a node would make."""
        text = zlib.decompressobj().decompress(self.packed, _MAX_UNPACKED_BYTES)
        return msgspec.json.decode(text, type=list[Entry])


def first_page(lines: Iterable[Entry], horizons: Horizons) -> HistoryPage:
    """A page with as many of the first lines as fit."""
    count = _MAX_LINES
    first = list(islice(lines, count + 1))  # the extra one shows whether there are more
    while True:
        packed = zlib.compress(msgspec.json.encode(first[:count]))
        if len(packed) <= _MAX_PACKED_BYTES or count == 1:
            return HistoryPage(packed, more=len(first) > count, horizons=horizons)
        count //= 2
