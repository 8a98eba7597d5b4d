"""The stored values of retention.

There are three levels. A `Retention` says whose data is on one device, and is changed only by
`states`. A `Record` ties a retention to a piece of hardware, and is tied to a present device only
by `matching`. `NodeRecords` is all that a node has stored.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import StrEnum
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import names
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.selection.resources import EraseMethod


class DataState(StrEnum):
    """The seven states of a device's data. `states.TABLE` says how one leads to another."""

    NEW = "new"
    """We have seen no pod use the device, and know nothing of its past."""
    UNKNOWN = "unknown"
    """Something has happened that leaves us unable to say whose data it holds."""
    FREE = "free"
    """Any pod may have the device, for instance because it was erased or released."""
    RETAINED = "retained"
    """The device holds one namespace's data, and only that namespace's pods may have it."""
    LENT = "lent"
    """A pod has taken the drive under `erase`, and so has agreed to lose the data when it ends."""
    ERASING = "erasing"
    """An erase is due or under way."""
    FAILED = "failed"
    """An erase has failed."""


class Doubt(StrEnum):
    """Why a device's data is unknown. `retentionreasons.why_unknown` puts each into words.

    A doubt is stored as plain text, so that a later release can add more.
    """

    LEFT = "left"
    HOST_USED = "host-used"
    GIVEN_BACK = "given-back"
    NAMESPACE_DELETED = "namespace-deleted"
    STRANGER = "stranger"
    UNNAMED_POD = "unnamed-pod"
    CUT_SHORT = "cut-short"
    LOOKALIKES = "lookalikes"
    CHILDREN = "children"
    UNREADABLE = "unreadable"
    OLDER_RELEASE = "older-release"


class _Stored(Struct, frozen=True, rename="camel", omit_defaults=True):
    """The base of the stored values, which sets how they are written as JSON."""


class Loan(_Stored, frozen=True):
    """What it takes to tell that the borrower of a lent drive has ended."""

    pod_name: str
    """`namespace/name`, by which kubelet lists the pod."""
    boot_id: str
    claim: str | None = None
    """Under DRA, the UID of the claim. The claim is then the borrower, and not its pod."""


class Retention(_Stored, frozen=True):
    """The state of one device's data: which namespace it belongs to, and how it came to that."""

    state: DataState = DataState.NEW
    namespace: str | None = None
    """The namespace whose data is on the device. Set only if the device holds no other's."""
    namespace_uid: str | None = None
    """The UID that tells this namespace from a later one of the same name."""
    mixed: tuple[str, ...] = ()
    """The namespaces whose data the device may hold, where `namespace` is not set."""
    doubt: str | None = None
    """The `Doubt` that has made the state unknown."""
    detail: str | None = None
    """An erase's progress or failure, or who or what has caused the doubt."""
    remedy: str | None = None
    """What to do about a failed erase, as the eraser has said it."""
    method: EraseMethod | None = None
    """The method that a person has ordered this erase with. None leaves that to the resource."""
    request: str | None = None
    """The ID of the request that has ordered this erase, by which its author finds the receipt."""
    pod: str | None = None
    """The UID of the pod that has the device by right, and so may restart on it."""
    accounted: tuple[str, ...] = ()
    """The latest pods whose use of the device this retention already takes into account."""
    loan: Loan | None = None
    has_begun: bool = False
    """Whether the eraser may have written to the drive."""
    by: str | None = None
    """The person whose order led to this state."""
    since: float = 0
    """When this state began. The time is only shown: no decision rests on a clock."""
    changes: int = 0
    """Counts the changes, so that a late request can be told from a current one."""
    until_reboot: bool = False
    """Whether the device is retained only since nothing but a reboot or a replug resets it."""
    host_writes: int = 0
    """How many sectors the host had written to the drive when a person last gave an order."""
    unless_named: "Retention | None" = None
    """The state from before a pod of an unknown namespace came. Kubelet may yet name the pod."""

    @property
    def namespaces(self) -> tuple[str, ...]:
        """All the namespaces whose data the device may hold."""
        return (self.namespace,) if self.namespace else self.mixed

    @property
    def holds_data(self) -> bool:
        """Whether the device is known to have been written to, as far as its parent is concerned.

        A free USB disk leaves the bus when its controller is bound to VFIO. That alone must not
        withhold the controller.
        """
        return self.state not in (DataState.NEW, DataState.FREE) and self.doubt != Doubt.LEFT


NEW = Retention()


class DeviceKind(StrEnum):
    """What identifies a device once it has been off the bus."""

    DRIVE = "drive"
    """An NVMe drive or a USB disk. Its data travels with it, so only a serial identifies it."""
    CONTROLLER = "controller"
    """Other storage. Its data is behind its cables, so its path identifies it."""
    CARD = "card"
    """Any device that is not storage. Its serial identifies it, or else its path."""

    @classmethod
    def of(cls, device: Device) -> "DeviceKind":
        if not device.is_storage:
            return cls.CARD
        return cls.DRIVE if device.is_nvme or device.usb else cls.CONTROLLER


class Whereabouts(StrEnum):
    """Where a record's device is, as far as `matching` can tell."""

    PRESENT = "present"
    """The record is that of the device at `address`."""
    GUESSED = "guessed"
    """The record only stands in for those that the device at `address` might be."""
    UNSEEN = "unseen"
    """The device was present in an earlier boot, and may be one of the guessed ones."""
    ABSENT = "absent"
    """The device has left."""


class Record(_Stored, frozen=True):
    """The stored entry for one device: its identity, where it was last seen, and its retention.

    A VF has no record of its own. It is known by its PF and its index, so the PF's record has it.
    """

    id: str
    kind: DeviceKind
    identity: Identity
    address: str
    instance: str
    """The device's `Inventory.instance` when last seen. A reboot or a replug changes that."""
    whereabouts: Whereabouts = Whereabouts.PRESENT
    retention: Retention = NEW
    vfs: Mapping[int, Retention] = {}
    """The retention of each VF, by its index. A VF that is not here is new."""
    vf_model: str | None = None
    """The model of the VFs, which is needed to describe one that does not exist just now."""
    has_arrived: bool = False
    """Whether a guessed drive was seen to come while the node was running."""
    expected_serials: tuple[str, ...] = ()
    """The candidates' serials, where a guess was settled before the drive's own was read."""
    may_be: tuple[str, ...] = ()
    """The IDs of the drives that might be this one, where a guess has left this record over."""

    @property
    def is_here(self) -> bool:
        """Whether a device is at `address` now, be this its own record or a stand-in."""
        return self.whereabouts in (Whereabouts.PRESENT, Whereabouts.GUESSED)

    def part(self, vf: int | None) -> Retention:
        """The retention of one *part*: the VF with this index, or for None, the device itself."""
        return self.retention if vf is None else self.vfs.get(vf, NEW)

    def parts(self) -> Iterator[tuple[int | None, Retention]]:
        """The retention of the device itself and of each VF, with the index that `part` takes."""
        yield None, self.retention
        yield from self.vfs.items()

    def with_part(self, vf: int | None, retention: Retention) -> "Record":
        if vf is None:
            return replace(self, retention=retention)
        return replace(self, vfs={**self.vfs, vf: retention})

    def map_parts(self, change: Callable[[Retention], Retention]) -> "Record":
        """The record with `change` applied to the retention of the device and of each VF."""
        vfs = {index: change(retention) for index, retention in self.vfs.items()}
        return replace(self, retention=change(self.retention), vfs=vfs)


class Caution(_Stored, frozen=True):
    """A device that we withhold for more than its own record says. 0.3.0 has to be told of it."""

    identity: Identity
    instance: str
    why: str
    """The reason, which 0.3.0 gets as the device's doubt."""


class NodeRecords(_Stored, frozen=True, dict=True):
    """All that one node has stored about retention."""

    boot_id: str | None = None
    """The boot in which the records were last matched to devices."""
    records: tuple[Record, ...] = ()
    shared_serials: tuple[str, ...] = ()
    """The serials that two drives have shown at once, and that therefore identify none."""
    cautions: tuple[Caution, ...] = ()
    older_ledger: str | None = None
    """A digest of the owners that 0.2.0 has left, once they have been taken into account."""

    @cached_property
    def by_address(self) -> Mapping[str, Record]:
        """The records of the devices that are present."""
        return {record.address: record for record in self.records if record.is_here}

    @cached_property
    def usb(self) -> list[Record]:
        """The records of USB devices, present or not."""
        return [record for record in self.records if record.identity.is_usb]

    def of(self, device: Device) -> Record | None:
        """The record that covers a present device. A VF is covered by its PF's."""
        return self.by_address.get(card_of(device))

    def retention_of(self, device: Device) -> Retention:
        """What the record of a present device says of that device itself."""
        record = self.of(device)
        return record.part(device.vf_index) if record else NEW

    def with_records(self, changed: Iterable[Record]) -> "NodeRecords":
        """The records after each changed one has replaced that with its ID, or has been added."""
        by_id = {record.id: record for record in (*self.records, *changed)}
        return replace(self, records=tuple(by_id.values()))

    def without(self, ids: Iterable[str]) -> "NodeRecords":
        dropped = set(ids)
        kept = tuple(record for record in self.records if record.id not in dropped)
        return replace(self, records=kept)

    def map_parts(self, change: Callable[[Retention], Retention]) -> "NodeRecords":
        """The records with `change` applied to the retention of every device and VF."""
        return replace(self, records=tuple(record.map_parts(change) for record in self.records))

    def retentions(self) -> Iterator[Retention]:
        return (retention for record in self.records for _, retention in record.parts())

    def unclaimed(self) -> list[Record]:
        """The records of drives that no present drive is known to have."""
        return [r for r in self.records if r.kind is DeviceKind.DRIVE and not r.is_here]

    def has_telling_serial(self, record: Record) -> bool:
        """Whether the record has a serial that identifies its drive: one that is not shared."""
        return bool(record.identity.serial) and record.identity.serial not in self.shared_serials


def card_of(device: Device) -> str:
    """The address of the device whose record covers this one: a VF's PF, or else itself."""
    return device.parent if device.parent and not device.mdev else device.id


class Standing(_Stored, frozen=True):
    """What applies to one present device, going by its record, its children and its policy."""

    retention: Retention
    record: str
    """The ID of the device's record, as `standing.part_id` gives it. Empty if that is not known."""
    is_open: bool = False
    """Any pod may have the device, and nothing is noted of that pod."""
    kept_for: str | None = None
    """The namespace of a `retainFor` that names this very drive, while the drive is new."""
    is_named_singly: bool = False
    """Whether a selector names this new drive singly, so that a `retainFor` would be enough."""
    retain_for: str | None = None
    """The `retainFor` of the device's resource, whether or not it applies. Only remedies use it."""
    is_unerasable: bool = False
    """Whether `release --erase` would refuse the device. Only remedies use it."""
    needs_serial: str | None = None
    """Why no new pod may have the drive before its serial has been read."""
    leftovers: Mapping[str, tuple[str, ...]] = {}
    """The records of absent drives that an order about this device drops, with their namespaces."""
    vfs_with_data: tuple[int, ...] = ()
    """The indexes of the device's VFs that hold data, whether or not they exist just now."""

    @property
    def is_unread(self) -> bool:
        """Whether the node's records cannot be read, so that nothing is known of the device."""
        return not self.record and self.retention.doubt == Doubt.UNREADABLE

    @property
    def data_of(self) -> str | None:
        """The one namespace whose data the device holds.

        The name stays once that namespace has been deleted, or an erase has failed.
        """
        return self.retention.namespace or self.kept_for

    @property
    def version(self) -> str:
        """Names this very state of this very record, for a request that may arrive late.

        The count of changes would be enough, but it starts anew if the records are ever lost.
        """
        retention = self.retention
        content = (
            retention.changes,
            retention.state.value,
            retention.namespaces,
            retention.pod,
            list(self.leftovers),
        )
        return f"{self.record}-{names.digest(repr(content).encode())}"


class AbsentDevice(_Stored, frozen=True):
    """A device that has a record, and is not on the bus."""

    identity: Identity
    standing: Standing
