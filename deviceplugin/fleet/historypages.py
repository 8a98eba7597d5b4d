"""A node's answer to a question about its history, which comes a page at a time.

A report has room for some 200 entries, and a drive can have thousands. Entries are much alike, so
a page is compressed, and then has about a thousand.
"""

import zlib
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from deviceplugin.core.state.history import Entry, Horizons

_MAX_ENTRIES = 1000
_MAX_PACKED_BYTES = 32 * 1024
_MAX_UNPACKED_BYTES = 8 * 1024 * 1024


class HistoryPage(Struct, frozen=True, omit_defaults=True):
    """Some of the entries that a `HistoryQuestion` asks for, oldest first."""

    packed: bytes = b""
    """The entries as JSON, compressed with zlib."""
    more: bool = False
    """Whether further entries follow these."""
    horizons: Horizons = Horizons()
    error: str = ""

    def entries(self) -> list[Entry]:
        """Raises ValueError or zlib.error if the page is not what a node would make."""
        text = zlib.decompressobj().decompress(self.packed, _MAX_UNPACKED_BYTES)
        return msgspec.json.decode(text, type=list[Entry])


def first_page(entries: Sequence[Entry], horizons: Horizons) -> HistoryPage:
    """A page with as many of the first entries as fit."""
    count = _MAX_ENTRIES
    while True:
        packed = zlib.compress(msgspec.json.encode(entries[:count]))
        if len(packed) <= _MAX_PACKED_BYTES or count == 1:
            return HistoryPage(packed, more=len(entries) > count, horizons=horizons)
        count //= 2
