"""The history's files, with one line of JSON for each entry. No decision rests on them.

When the current file is full it replaces the older one, and a new one is begun.
`core/state/history.py` says what an entry is.
"""

import fcntl
import logging
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.core.state import history
from deviceplugin.core.state.history import Entry
from deviceplugin.host.io.deadlines import FILES
from deviceplugin.host.io.failures import CannotLook, ReadFailed, check_failure
from deviceplugin.store.directory import UNREADABLE, Store, why_unread, writing

log = logging.getLogger(__name__)

FILE = "history.jsonl"
_OLDER = "history.jsonl.1"
MAX_BYTES = 2 * 1024 * 1024
"""A file of this size is full."""
_MAX_DETAIL_LENGTH = 500


def append(store: Store, entries: Sequence[Entry]) -> bool:
    """Appends the entries, or raises Refused. Returns whether the next ones go into a new file."""
    path = f"{store.directory}/{FILE}"
    with writing(path):
        return FILES.one(path, lambda: _append(store, path, entries))


def _append(store: Store, path: str, entries: Sequence[Entry]) -> bool:
    # The line break comes first, so that a line which was cut short spoils no other.
    data = b"".join(b"\n" + msgspec.json.encode(entry) for entry in entries)
    os.makedirs(store.directory, exist_ok=True)
    with open(path, "ab") as file:
        file.write(data)
        if file.tell() < MAX_BYTES:
            return False
        # Another process may find the file full too. Only the first may move it, or the second
        # would put a new, nearly empty file in the older one's place.
        fcntl.flock(file, fcntl.LOCK_EX)
        if os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(file.fileno())):
            os.replace(path, f"{store.directory}/{_OLDER}")
    return True


def note(
    store: Store,
    host: Inventory,
    event: str,
    device_ids: Iterable[str],
    by: str,
    detail: str = "",
    namespace: str | None = None,
    absent: Mapping[str, Identity] = {},
) -> None:
    """Writes down what a command has done to these devices. See `note_entries`.

    `absent` has the identities of the devices that the host lacks.
    """
    entries = []
    for device_id in device_ids:
        made = entry(host, event, device_id, by, detail, namespace)
        entries.append(replace(made, identity=absent.get(device_id, made.identity)))
    if entries:
        note_entries(store, entries)


def entry(
    host: Inventory, event: str, device_id: str, by: str, detail: str, namespace: str | None
) -> Entry:
    """The entry for something that has been done to a device just now."""
    fields = {"by": by, "detail": detail[:_MAX_DETAIL_LENGTH], "namespace": namespace or ""}
    return history.entry_about(event, device_id, host, time.time(), **fields)


def note_entries(store: Store, entries: Sequence[Entry]) -> None:
    """Appends the entries, and only logs a failure: what they tell of has been done already."""
    try:
        append(store, entries)
    except (Refused, CannotLook) as error:
        log.warning("this is missing from the history: %s", error)


def read(store: Store, last_bytes: int = 4 * MAX_BYTES) -> tuple[list[Entry], bool]:
    """The latest entries, oldest first, and whether they are all that there ever were."""
    data, is_whole = _read_end(store, last_bytes)
    entries = []
    for line in data.split(b"\n"):
        with suppress(*UNREADABLE):  # such as a line that was cut short
            entries.append(msgspec.json.decode(line, type=Entry))
    return history.with_ends_of_quarantines(history.folded(entries)), is_whole


def _read_end(store: Store, last_bytes: int) -> tuple[bytes, bool]:
    """The last bytes of both files together, and whether nothing ever came before them."""
    data = b""
    # An older file may have replaced one that was older still.
    is_whole = not os.path.exists(f"{store.directory}/{_OLDER}")
    for name in FILE, _OLDER:
        path = f"{store.directory}/{name}"
        try:
            with open(path, "rb") as file:
                still_wanted = last_bytes - len(data)
                skipped = max(os.fstat(file.fileno()).st_size - still_wanted, 0)
                file.seek(skipped)
                data = file.read() + data
                if skipped:
                    is_whole = False
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            raise Refused(_why_unread(path, error)) from error
    return data, is_whole


def _why_unread(path: str, error: OSError) -> Reason:
    """The reason for a failed read of the history. Raises Shortage if we lack descriptors."""
    try:
        check_failure(error)
    except ReadFailed as failure:
        return why_unread(path, failure)
    return why_unread(path, error)
