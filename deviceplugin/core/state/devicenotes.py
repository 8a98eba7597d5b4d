"""All that is known of one device beyond what sysfs shows just now."""

from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core.devices.notes import Binding, Profile, VfCount
from deviceplugin.core.holds import Hold
from deviceplugin.core.retention.records import Standing


class DeviceNotes(Struct, frozen=True, rename="camel", omit_defaults=True):
    holds: tuple[Hold, ...] = ()
    cleared: float | None = None
    """When an operator last declared it sound, which ends the faults seen before."""
    binding: Binding | None = None
    vf_count: VfCount | None = None
    profile: Profile | None = None
    """Set where we have given it a vGPU profile."""
    host_use: str | None = None
    """What the host was once seen to do with it. Only `bind` ends that."""
    standing: Standing | None = None
    """Which namespace's data the device holds. None for a device that keeps no data."""


Notes = Mapping[str, DeviceNotes]


NO_NOTES = DeviceNotes()


def with_holds(records: Notes, holds: Iterable[Hold]) -> dict[str, DeviceNotes]:
    merged = dict(records)
    for hold in holds:
        record = merged.get(hold.device, NO_NOTES)
        merged[hold.device] = replace(record, holds=(*record.holds, hold))
    return merged
