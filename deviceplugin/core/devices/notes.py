"""What is known of a device beyond what sysfs shows just now."""

from msgspec import Struct


class Note(Struct, frozen=True, rename="camel"):
    """Written before `bind` or `prepare` changes a device: the way back, and what is ours."""

    instance: str
    """Of the device. It changes with a reboot or a hot-swap, which ends the note."""


class Binding(Note, frozen=True):
    """What a device showed before it was bound."""

    driver: str | None
    override: str | None
    serial: str | None
    kernel_chooses: bool = False
    """It was never offered to the host's drivers, or we do not know which one had it."""
    by_prepare: bool = False
    unfinished: bool = False
    link: int | None = None
    """The inode of the `driver` link that we left. Any later bind makes another."""


class VfCount(Note, frozen=True):
    """How many VFs a PF had before `prepare` changed that."""

    before: int
    unprobed: bool = False
    """We have turned autoprobe off, and still owe the host's drivers their turn."""
    made: int | None = None
    """The inode of the first VF that we left, or 0 for none. Anyone else's has another."""
    kept_off: tuple[int, ...] = ()
    """The indexes of a drive's VFs that were not the host's, and so must not become that."""
    unreachable: tuple[int, str, str] | None = None
    """A count that was tried in vain, with the problem and its remedy."""
    unfinished: bool = False
    """We had begun to change the count, so whatever VFs it has now are ours."""


class Profile(Note, frozen=True):
    number: int | None = None


class Serial(Note, frozen=True):
    """Kept, since a drive hides it on VFIO, and a card while it sleeps."""

    serial: str
