"""What the state files say of a device, beyond what sysfs shows just now.

`bind` and `prepare` write a note before they change a device. It has the way back, and tells their
own work from anyone else's.
"""

from msgspec import Struct

from deviceplugin.core.devices.drivetraits import DriveTraits


class Note(Struct, frozen=True, rename="camel"):
    """Something stored about one device, which holds until a reboot or a hot-swap."""

    instance: str
    """The boot and the device's sysfs inode at the time. The note ends when either changes."""


class Binding(Note, frozen=True):
    """What a device showed before it was bound to VFIO, and how that bind has gone."""

    driver: str | None
    override: str | None
    serial: str | None
    kernel_chooses: bool = False
    """Whether the way back is to let the kernel pick a driver.

    That is so if the device was never offered to the host's drivers, or we do not know which one
    had it.
    """
    by_prepare: bool = False
    """Whether `prepare` has bound the device, so that `prepare --restore` may give it back."""
    unfinished: bool = False
    """Whether a change of the device's driver has begun, and has not been seen to end."""
    link: int | None = None
    """The inode of the `driver` link that we left. Any later bind makes another."""


class VfCount(Note, frozen=True):
    """How many VFs a PF had before `prepare` changed that."""

    before: int
    unprobed: bool = False
    """Whether we have turned autoprobe off, and still owe the host's drivers their turn."""
    made: int | None = None
    """The inode of the first VF that we left, or 0 for none. VFs that others make have another."""
    kept_off: tuple[int, ...] = ()
    """The indexes of a drive's VFs that the host did not have, and so must not get."""
    unreachable: tuple[int, str, str] | None = None
    """A count that was tried in vain, with the problem and its remedy."""
    unfinished: bool = False
    """Whether we had begun to change the count, so that whatever VFs the PF has now are ours."""


class Profile(Note, frozen=True):
    """The vGPU profile that `prepare` has given a VF."""

    number: int | None = None


class Serial(Note, frozen=True):
    """A serial that was once read. A drive hides its own on VFIO, and a card while it sleeps."""

    serial: str


class Inspection(Note, frozen=True):
    """What an NVMe drive said of itself when we last had it open."""

    traits: DriveTraits
