"""The ledger on disk: the state file, and one more copy that lasts until the next reboot.

Kubelet forgets a pod that is deleted by force, so the owners have to outlast the loss of the whole
state directory. The boot's copy is on another file system, so it also keeps the faults that a full
disk would lose.
"""

from contextlib import suppress

from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.host.io import files
from deviceplugin.store.directory import Store, encode, read_if_whole
from deviceplugin.store.documents import Ledger

_BOOT_COPY = f"/var/run/vfio-device-plugin/{Ledger.FILE}"


def read(store: Store) -> tuple[Ledger, Reason | None]:
    """The ledger from both places, and any damage to the state file. Raises Refused."""
    boot_copy = read_boot_copy(store)
    if boot_copy and not store.exists(Ledger):
        return boot_copy, None
    stored, damage = store.read(Ledger)
    if boot_copy:
        stored = stored.with_warnings_of(boot_copy)
    return stored, damage


def read_either(store: Store) -> Ledger | None:
    """The state file or the boot's copy, whichever can be read. It may be behind."""
    with suppress(Refused):
        return store.load(Ledger)
    with suppress(Refused):
        return read_boot_copy(store)
    return None


def read_boot_copy(store: Store) -> Ledger | None:
    """Raises Refused if there may be a copy, which cannot be read just now."""
    return read_if_whole(store.host.host(_BOOT_COPY), Ledger)


def save(store: Store, ledger: Ledger) -> None:
    """Raises Refused unless the ledger is in the state directory."""
    store.save(ledger)
    save_boot_copy(store, ledger)


def save_boot_copy(store: Store, ledger: Ledger) -> None:
    with suppress(OSError):
        files.replace(store.host.host(_BOOT_COPY), encode(ledger))
