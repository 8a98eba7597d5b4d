"""Finds the holders of a device: the pods, claims and processes that have its unit."""

from collections.abc import Iterable, Mapping
from functools import cached_property

from msgspec import Struct

from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.handoff import holderreasons
from deviceplugin.core.pods.owners import Owner
from deviceplugin.core.pods.processes import Process, Processes
from deviceplugin.core.pods.scans import RivalClaim
from deviceplugin.core.reasons import Reason


class HolderScan(Struct, frozen=True):
    """One scan of the host's processes for open devices."""

    began: float
    inventory: Inventory
    """The devices that the scan was looking for."""
    processes: Processes


class Holders(Struct, frozen=True):
    """Everyone who has one device."""

    device_id: str
    owners: tuple[Owner, ...]
    processes: tuple[Process, ...]
    rival: RivalClaim | None

    @property
    def reason(self) -> Reason | None:
        """The reason that names the device's first holder. None if the device is free."""
        if self.owners:
            return holderreasons.owned(self.device_id, self.owners[0])
        if self.rival:
            return holderreasons.claimed_elsewhere(self.device_id, self.rival)
        if self.processes:
            return holderreasons.held_by_processes(self.device_id, self.processes)
        return None


class KnownHolders(Struct, frozen=True, dict=True):
    """The holders of a whole node, or those of them that matter to the caller."""

    owners: tuple[Owner, ...] = ()
    processes: Processes = {}
    rival_claims: Mapping[str, RivalClaim] = {}

    @cached_property
    def owners_by_device(self) -> Mapping[str, list[Owner]]:
        found: dict[str, list[Owner]] = {}
        for owner in self.owners:
            for device_id in owner.members:
                found.setdefault(device_id, []).append(owner)
        return found

    def of(self, device_id: str, inventory: Inventory) -> Holders:
        """The holders of this device, each named once."""
        owners: list[Owner] = []
        processes: list[Process] = []
        rivals: list[RivalClaim] = []
        for reached in sorted(scope([device_id], inventory)):
            owners += [o for o in self.owners_by_device.get(reached, ()) if o not in owners]
            processes += [p for p in self.processes.get(reached, ()) if p not in processes]
            if reached in self.rival_claims:
                rivals.append(self.rival_claims[reached])
        rival = rivals[0] if rivals else None
        return Holders(device_id, tuple(owners), tuple(processes), rival)

    def why_taken(self, device_ids: Iterable[str], inventory: Inventory) -> Reason | None:
        """The reason that names the first holder of any of these devices. None if all are free."""
        for device_id in sorted(device_ids):
            if reason := self.of(device_id, inventory).reason:
                return reason
        return None


def scope(device_ids: Iterable[str], inventory: Inventory) -> set[str]:
    """All the devices through which somebody could hold one of these.

    Those are the members of their units, and their parents: whoever has a PF controls its VFs.
    """
    found: set[str] = set()
    for device_id in device_ids:
        found.update(inventory.reach(device_id), inventory.parents(device_id))
    return found
