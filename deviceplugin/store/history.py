"""The history: one line for each entry, in two files that take turns. Nothing else rests on it."""

import fcntl
import logging
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress

import msgspec

from deviceplugin.core import reasons
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.reasons import Refused
from deviceplugin.core.state import history
from deviceplugin.core.state.history import Entry
from deviceplugin.host.io.deadlines import FILES
from deviceplugin.host.io.failures import CannotLook, check_shortage
from deviceplugin.store.directory import UNREADABLE, Store, writing

log = logging.getLogger(__name__)

FILE, _OLDER = "history.jsonl", "history.jsonl.1"
MAX_BYTES = 2 << 20
_MAX_DETAIL = 500


def append(store: Store, entries: Sequence[Entry]) -> bool:
    """Appends the entries, or raises Refused. Returns whether the next ones go into a new file."""
    with writing(path := f"{store.directory}/{FILE}"):
        return FILES.one(path, lambda: _append(store, path, entries))


def _append(store: Store, path: str, entries: Sequence[Entry]) -> bool:
    # The line break comes first, so that a line which was cut short spoils no other.
    data = b"".join(b"\n" + msgspec.json.encode(each) for each in entries)
    os.makedirs(store.directory, exist_ok=True)
    with open(path, "ab") as file:
        file.write(data)
        if file.tell() < MAX_BYTES:
            return False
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
) -> None:
    """Writes down what a command has done to these devices. See `note_entries`."""
    note_entries(store, [entry(host, event, i, by, detail, namespace) for i in device_ids])


def entry(
    host: Inventory, event: str, device_id: str, by: str, detail: str, namespace: str | None
) -> Entry:
    """The entry for something that has been done to a device just now."""
    fields = {"by": by, "detail": detail[:_MAX_DETAIL], "namespace": namespace or ""}
    return history.about(event, device_id, host, time.time(), **fields)


def note_entries(store: Store, entries: Sequence[Entry]) -> None:
    """Appends the entries, and only logs a failure: what they tell of has been done already."""
    try:
        append(store, entries)
    except (Refused, CannotLook) as error:
        log.warning("this is missing from the history: %s", error)


def read(store: Store, last_bytes: int = 4 * MAX_BYTES) -> tuple[list[Entry], bool]:
    """The latest entries, oldest first, and whether they are all that there ever were."""
    data, is_whole = b"", not os.path.exists(f"{store.directory}/{_OLDER}")
    for path in (f"{store.directory}/{name}" for name in (FILE, _OLDER)):
        try:
            with open(path, "rb") as file:
                skipped = max(os.fstat(file.fileno()).st_size - last_bytes + len(data), 0)
                file.seek(skipped)
                data, is_whole = file.read() + data, is_whole and not skipped
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            check_shortage(error)
            raise Refused(reasons.unreadable_state(path, error.strerror)) from error
    entries = []
    for line in data.split(b"\n"):
        with suppress(*UNREADABLE):
            entries.append(msgspec.json.decode(line, type=Entry))
    return history.folded(entries), is_whole
