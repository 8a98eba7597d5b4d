"""What `bind` noted down: the facts that sysfs stops showing once a device is bound."""

import os
from contextlib import suppress

from deviceplugin.core.reasons import Refused
from deviceplugin.host import files, state
from deviceplugin.host.paths import PCI_DEVICES, Paths


def current(paths: Paths) -> dict[str, state.Binding]:
    """The notes that are still about the same piece of hardware."""
    with suppress(Refused):  # `bind` and `doctor` report an unreadable file
        noted = state.load(paths, state.Bindings).devices
        return {a: note for a, note in noted.items() if note.instance == instance(paths, a)}
    return {}


def instance(paths: Paths, address: str) -> str:
    """Changes with a reboot or a hot-swap, as sysfs does not reuse inode numbers."""
    try:
        return f"{files.boot_id(paths)}/{os.stat(paths.host(f'{PCI_DEVICES}/{address}')).st_ino}"
    except (OSError, ValueError):
        return ""
