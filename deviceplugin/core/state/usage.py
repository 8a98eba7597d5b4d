"""Who has what. All of it is keyed by device ID, since group numbers change."""

from collections.abc import Mapping
from functools import cached_property

from msgspec import Struct

from deviceplugin.core.holds import Hold, PendingChange
from deviceplugin.core.pods.owners import GateWait, OpenGrant, Owner
from deviceplugin.core.pods.processes import Processes
from deviceplugin.core.pods.scans import RivalClaim
from deviceplugin.core.retention.records import AbsentDevice
from deviceplugin.core.state.devicenotes import Notes


class Usage(Struct, frozen=True, rename="camel", dict=True):
    owners: tuple[Owner, ...] = ()
    """Those that have not been seen to be gone."""
    processes: Processes = {}
    given: Mapping[str, str] = {}
    """IDs that kubelet gave to some pod, whether or not it has passed the gate, by resource."""
    rival_offers: Mapping[str, str] = {}
    """IDs that another plugin advertises, with its resource."""
    rival_grants: Mapping[str, str] = {}
    """IDs that a pod has under a resource that is not ours."""
    records: Notes = {}
    rival_claims: Mapping[str, RivalClaim] = {}
    waits: tuple[GateWait, ...] = ()
    waiting: tuple[str, ...] = ()
    """Pods that have a grant of ours, and have yet to pass the gate."""
    grants: Mapping[str, OpenGrant] = {}
    granted_to: Mapping[str, str] = {}
    """For those of the grants that kubelet lists, the pod's name."""
    changes: tuple[str, ...] = ()
    """The changes of hardware whose holds are among `records`."""
    pending: tuple[PendingChange, ...] = ()
    not_extended: tuple[str, ...] = ()
    """Resources with `extendedResource: true` whose DeviceClass does not say so."""
    absent: tuple[AbsentDevice, ...] = ()
    """The devices that have a record of retention, and are not there."""

    def is_taken(self, device_id: str) -> bool:
        """Whether a pod has the device, or kubelet has given it to one."""
        return device_id in self.given or device_id in self.owners_by_device

    @cached_property
    def holds(self) -> Mapping[str, tuple[Hold, ...]]:
        return {i: record.holds for i, record in self.records.items() if record.holds}

    @cached_property
    def owners_by_device(self) -> Mapping[str, list[Owner]]:
        reached: dict[str, list[Owner]] = {}
        for owner in self.owners:
            for device_id in owner.members:
                reached.setdefault(device_id, []).append(owner)
        return reached
