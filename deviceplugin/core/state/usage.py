"""Who has what on a node, and what is known of its devices beyond sysfs."""

from collections.abc import Mapping
from functools import cached_property

from msgspec import Struct, field
from msgspec.structs import replace

from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.fabric.board import FabricReport, LinkedGpus
from deviceplugin.core.handoff.holders import KnownHolders
from deviceplugin.core.holds import Hold, HoldKind, PendingChange
from deviceplugin.core.pods.owners import GateWait, OpenGrant, Owner
from deviceplugin.core.pods.processes import Processes
from deviceplugin.core.pods.scans import RivalClaim
from deviceplugin.core.retention.assessment import Assessment
from deviceplugin.core.retention.records import AbsentDevice
from deviceplugin.core.state.devicenotes import NO_NOTES, Notes


class Usage(Struct, frozen=True, rename="camel", dict=True):
    """The part of the node's state that is neither hardware nor configuration.

    Its mappings are by device ID. A snapshot stores it, so fields can only be added.
    """

    owners: tuple[Owner, ...] = ()
    """The owners that are still holders."""
    processes: Processes = {}
    given: Mapping[str, str] = {}
    """Each ID that kubelet has given to a pod, through the gate or not, with its resource."""
    rival_offers: Mapping[str, str] = {}
    """Each device that another plugin advertises, with that plugin's resource."""
    rival_grants: Mapping[str, str] = {}
    """Each device that a pod has from another plugin, with that plugin's resource."""
    notes: Notes = field(default={}, name="records")
    rival_claims: Mapping[str, RivalClaim] = {}
    waits: tuple[GateWait, ...] = ()
    """The pods that have come to the gate and were kept waiting, with the reasons."""
    waiting: tuple[str, ...] = ()
    """The pods that have a grant of ours, and have yet to pass the gate."""
    grants: Mapping[str, OpenGrant] = {}
    granted_to: Mapping[str, str] = {}
    """For each device with an open grant, the pod's name, if kubelet lists it."""
    changes: tuple[str, ...] = ()
    """The names of the announced changes of hardware whose holds are among the `notes`."""
    pending: tuple[PendingChange, ...] = ()
    not_extended: tuple[str, ...] = ()
    """The resources with `extendedResource: true` whose DeviceClass does not say so."""
    without_class: tuple[str, ...] = ()
    """The resources among `not_extended` that have no DeviceClass at all."""
    absent: tuple[AbsentDevice, ...] = ()
    """The devices that have a record of retention, and are not there."""
    fabric: FabricReport | None = None
    """None where Fabric Manager has not been asked."""
    linked: LinkedGpus | None = None

    @cached_property
    def holds(self) -> Mapping[str, tuple[Hold, ...]]:
        return {i: notes.holds for i, notes in self.notes.items() if notes.holds}

    @cached_property
    def holders(self) -> KnownHolders:
        return KnownHolders(self.owners, self.processes, self.rival_claims)

    def quarantined(self) -> list[str]:
        """The devices that have a quarantine of their own, present or not."""
        holds = (hold for each in self.holds.values() for hold in each)
        return [hold.device for hold in holds if hold.kind is HoldKind.QUARANTINE]

    def is_taken(self, device_id: str) -> bool:
        """Whether a pod has the device, or kubelet has given it to one."""
        return device_id in self.given or device_id in self.holders.owners_by_device

    def pinned(self, inventory: Inventory) -> frozenset[str]:
        """The devices that pods have, and for which another member of their group could stand."""
        if not ((self.given or self.owners) and inventory.in_shared_groups):
            return frozenset()
        return inventory.in_shared_groups & set(self.given).union(
            *(owner.given for owner in self.owners)
        )

    def with_retention(self, found: Assessment) -> "Usage":
        """This usage, with whose data each device holds, and the holds that follow from that."""
        if not (found.standings or found.absent):
            return self
        notes = dict(self.notes)
        for device_id, standing in found.standings.items():
            known, hold = notes.get(device_id, NO_NOTES), found.holds[device_id]
            holds = (*known.holds, hold) if hold else known.holds
            notes[device_id] = replace(known, standing=standing, holds=holds)
        return replace(self, notes=notes, absent=found.absent)
