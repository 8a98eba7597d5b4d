"""What `bind` and `prepare` noted down: the facts that sysfs stops showing."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import TypeVar

from deviceplugin.core.reasons import Refused
from deviceplugin.core.records import Binding, Note, Notes
from deviceplugin.host import files, locks, state
from deviceplugin.host.paths import PCI_DEVICES, Paths

_N = TypeVar("_N", bound=Note)


def current(paths: Paths) -> dict[str, Binding]:
    with suppress(Refused):  # `bind` and `doctor` report an unreadable file
        return _still_true(paths, state.load(paths, state.Bindings).devices)
    return {}


def notes(paths: Paths) -> Notes:
    made = prepared(paths)
    return Notes(
        current(paths), _still_true(paths, made.vf_counts), _still_true(paths, made.profiles)
    )


def prepared(paths: Paths) -> state.Prepared:
    with suppress(Refused):
        return state.load(paths, state.Prepared)
    return state.Prepared()


def in_progress(paths: Paths) -> state.Prepared:
    """So a `prepare` that was killed withholds nothing."""
    return prepared(paths) if locks.is_taken(paths, locks.PREPARE) else state.Prepared()


def instance(paths: Paths, address: str) -> str:
    """Changes with a reboot or a hot-swap, as sysfs does not reuse inode numbers."""
    try:
        return f"{files.boot_id(paths)}/{os.stat(paths.host(f'{PCI_DEVICES}/{address}')).st_ino}"
    except (OSError, ValueError):
        return ""


def _still_true(paths: Paths, noted: Mapping[str, _N]) -> dict[str, _N]:
    return {a: note for a, note in noted.items() if note.instance == instance(paths, a)}
