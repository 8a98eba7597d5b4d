"""All that is known of one device beyond what sysfs shows just now."""

from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core.assignments.records import CardAssignment
from deviceplugin.core.devices.drivetraits import DriveTraits
from deviceplugin.core.devices.notes import Binding, Profile, VfCount
from deviceplugin.core.holds import Hold
from deviceplugin.core.retention.records import Standing


class DeviceNotes(Struct, frozen=True, rename="camel", omit_defaults=True):
    """What the state files say of one device. `store/notes.py` puts it together."""

    holds: tuple[Hold, ...] = ()
    cleared: float | None = None
    """When an operator last declared the device sound, which ends the faults seen before."""
    binding: Binding | None = None
    vf_count: VfCount | None = None
    profile: Profile | None = None
    host_use: str | None = None
    """What the host was once seen to do with the device. Only `bind` ends that."""
    traits: DriveTraits | None = None
    """What an NVMe drive has said of itself in this boot, if we have had it open."""
    standing: Standing | None = None
    """Which namespace's data the device holds. None for a device that keeps no data."""
    assignment: CardAssignment | None = None


Notes = Mapping[str, DeviceNotes]
"""The notes of each device that has any, by its ID."""
NO_NOTES = DeviceNotes()


def with_holds(notes: Notes, holds: Iterable[Hold]) -> dict[str, DeviceNotes]:
    """The notes, with each of these holds added to its device's."""
    merged = dict(notes)
    for hold in holds:
        known = merged.get(hold.device, NO_NOTES)
        merged[hold.device] = replace(known, holds=(*known.holds, hold))
    return merged
