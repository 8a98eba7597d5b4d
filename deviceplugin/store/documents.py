"""The files of format 1. Earlier releases read them too, so a new field has to be optional."""

from collections.abc import Mapping
from typing import ClassVar, Self, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core.assignments.records import CardAssignment
from deviceplugin.core.devices.device import MdevType
from deviceplugin.core.devices.faults import ErrorCounts, Fault
from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.devices.notes import Binding, Inspection, Profile, Serial, VfCount
from deviceplugin.core.fabric.board import FabricReport, LinkedGpus
from deviceplugin.core.holds import Hold, PendingChange
from deviceplugin.core.pods.owners import GateWait, OpenGrant, Owner
from deviceplugin.core.retention.export import ExportedRecord
from deviceplugin.core.retention.records import NodeRecords

VERSION = 1
_V = TypeVar("_V")


class Document(Struct, frozen=True, kw_only=True, rename="camel"):
    """The content of one state file."""

    FILE: ClassVar[str]
    version: int = VERSION

    def with_lost(self, earlier: Self) -> Self:
        """This document, with what it must have lost since `earlier`, as by a deletion of its file.

        By default nothing counts as lost, since another process may have taken it out on purpose.
        """
        return self


class Ledger(Document, frozen=True):
    """Who has what, for both APIs. Only `serve` writes it."""

    FILE = "state.json"
    owners: tuple[Owner, ...] = ()
    faults: Mapping[str, Fault] = {}
    waiting: tuple[str, ...] = ()
    """Pods that have a grant of ours, and have yet to pass the gate."""
    grants: Mapping[str, OpenGrant] = {}
    heeds_retention: bool = False
    """False if the last writer was a release that knew nothing of retention, and dropped this."""
    error_counts: ErrorCounts = ErrorCounts()
    linked: LinkedGpus | None = None

    def linked_in(self, boot_id: str) -> LinkedGpus | None:
        """The GPUs that may be in an active NVLink partition. A reboot ends every partition."""
        return self.linked if self.linked and self.linked.boot_id == boot_id else None

    def with_lost(self, earlier: Self) -> Self:
        """No other process writes the ledger, so any difference is a loss."""
        return earlier

    def with_warnings_of(self, other: "Ledger") -> Self:
        """Adds all that withholds a device or holds a pod back in a ledger that may be newer."""
        passed = {owner.pod for owner in self.owners if not owner.adopted}
        waiting = tuple(sorted({*self.waiting, *(set(other.waiting) - passed)}))
        ours, theirs = self.error_counts, other.error_counts
        if ours.boot_id == theirs.boot_id:
            higher = {i: n for i, n in ours.by_device.items() if n > theirs.by_device.get(i, 0)}
            theirs = replace(theirs, by_device={**theirs.by_device, **higher})
        faults = {**self.faults, **other.faults}
        return replace(self, faults=faults, waiting=waiting, error_counts=theirs)


class RetentionRecords(Document, frozen=True):
    """The file with the node's records of retention. No release before 0.4.0 touches it."""

    FILE = "retained-data.json"
    node: NodeRecords = NodeRecords()


class RetentionExport(Document, frozen=True):
    """The records of retention, as 0.3.0 reads and writes them."""

    FILE = "retention.json"
    records: tuple[ExportedRecord, ...] | None = None
    """None where there is no such file."""
    is_export: bool = False
    """False if the last writer was 0.3.0, which drops this field."""


class Quarantine(Document, frozen=True):
    """The devices that an operator has taken out of service. Each mapping is by address."""

    FILE = "quarantine.json"
    devices: Mapping[str, str] = {}
    """The operator's reason for each quarantine."""
    cleared: Mapping[str, float] = {}
    """When each device was last put back into service."""
    authors: Mapping[str, tuple[str, float]] = {}
    """Who has set each quarantine, and when."""
    identities: Mapping[str, Identity] = {}
    """Which device each is about. The addresses follow it, since 0.2.0 goes by them alone."""
    moves: int = 0
    """How often an address has followed its device. That tells a move from a loss."""

    def with_lost(self, earlier: Self) -> Self:
        """Only `--clear` ends a quarantine, so one that is gone without that was lost."""
        if self.moves > earlier.moves:
            return self
        cleared = {**earlier.cleared, **self.cleared}
        uncleared = {i for i in earlier.devices if cleared.get(i) == earlier.cleared.get(i)}

        def with_uncleared(now: Mapping[str, _V], before: Mapping[str, _V]) -> dict[str, _V]:
            return {i: value for i, value in before.items() if i in uncleared} | dict(now)

        return replace(
            self,
            devices=with_uncleared(self.devices, earlier.devices),
            cleared=cleared,
            authors=with_uncleared(self.authors, earlier.authors),
            identities=with_uncleared(self.identities, earlier.identities),
            moves=earlier.moves,
        )


class Assignments(Document, frozen=True):
    """Which resource each card serves. No release before 0.4.0 touches the file."""

    FILE = "assignments.json"
    cards: tuple[CardAssignment, ...] = ()


class Sightings(Document, frozen=True):
    """What was once seen of the devices, and may not show again."""

    FILE = "devices.json"
    serials: Mapping[str, Serial] = {}
    excluded: Mapping[str, Identity] = {}
    """The device that each address or interface in an `exclude` meant."""
    host_uses: tuple[tuple[Identity, str], ...] = ()
    """Each device that the host was seen to use, and how."""
    excluded_by: Mapping[str, str] = {}
    """The resource whose `exclude` has each of those names."""
    forgotten: int = 0
    """How many of those names were dropped on purpose. That tells a drop from a loss."""
    inspections: Mapping[str, Inspection] = {}

    def with_lost(self, earlier: Self) -> Self:
        if self.forgotten > earlier.forgotten:
            return self
        excluded = {**earlier.excluded, **self.excluded}
        by = {**earlier.excluded_by, **self.excluded_by}
        return replace(self, excluded=excluded, excluded_by=by, forgotten=earlier.forgotten)


class SeenDevices(Document, frozen=True):
    """The devices that `serve` has seen, so that the commands can name an absent one."""

    FILE = "seen.json"
    devices: Mapping[str, Identity] = {}


class LastConfig(Document, frozen=True):
    """The last configuration that `serve` has accepted, and the options that go with it."""

    FILE = "last-config.json"
    path: str = ""
    """The file, as `serve` sees it. Empty if `serve` was started with none."""
    content: bytes = b""
    refusal: str = ""
    """What is wrong with the file, while `serve` goes on with this earlier content."""
    handoff_guard: str = ""
    node_name: str = ""
    node_labels: Mapping[str, str] | None = None
    """The labels that `serve` was given as an option, if any."""


class Served(Document, frozen=True):
    """What only a running `serve` can know, for the commands."""

    FILE = "served.json"
    vanished: Mapping[str, str] = {}
    """The advertised devices that are gone from the host, each with its resource."""
    waits: tuple[GateWait, ...] = ()
    vgpu_names: Mapping[int, str] = {}
    not_extended: tuple[str, ...] = ()
    without_class: tuple[str, ...] = ()
    """The resources among `not_extended` that have no DeviceClass at all."""
    confirmed: tuple[str, ...] = ()
    """The announced changes whose devices `serve` will grant to no further pod."""
    just_granted: tuple[str, ...] = ()
    """The devices that it had granted by then, and that kubelet may not show yet."""
    unresponsive: tuple[str, ...] = ()
    """The cards that do not answer, so that no command gets stuck on them as well."""
    usb_offers: Mapping[str, str] = {}
    """The USB devices that `serve` advertises, each with its resource."""
    fabric: FabricReport | None = None


class FromCluster(Document, frozen=True):
    """What `serve --cluster` last had from the API server."""

    FILE = "cluster.json"
    labels: Mapping[str, str] | None = None
    applied: tuple[str, ...] = ()
    """The latest requests, so that none is applied twice."""


class HistoryPosition(Struct, frozen=True):
    """A place in the history. The inode follows a file when that becomes the older one."""

    inode: int = 0
    offset: int = 0


class ToldReceipts(Document, frozen=True):
    """How far `serve` has passed the receipts of erases on: to its log, and as Events."""

    FILE = "told-receipts.json"
    positions: Mapping[str, HistoryPosition] = {}


class Prepared(Document, frozen=True):
    """The VFs and vGPUs that `prepare` has made, and the profiles that cards have listed."""

    FILE = "prepared.json"
    vf_counts: Mapping[str, VfCount] = {}
    profiles: Mapping[str, Profile] = {}
    vgpu_names: Mapping[int, str] = {}
    vgpu_types: Mapping[str, Mapping[int, str]] = {}
    mdev_types: Mapping[str, tuple[MdevType, ...]] = {}
    """The types that each model last listed, since a card on VFIO shows none."""


class Bindings(Document, frozen=True):
    """The way back for each device that `bind` or `prepare` has put on VFIO."""

    FILE = "bindings.json"
    devices: Mapping[str, Binding] = {}


class Announcement(Document, frozen=True):
    """What a running command is about to change. Each announcement has a file of its own."""

    holds: tuple[Hold, ...] = ()
    pending: tuple[PendingChange, ...] = ()
    restores: bool = False
    """Whether the command is `prepare --watch --restore`."""
