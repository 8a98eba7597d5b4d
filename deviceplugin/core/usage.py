"""Who has what. All of it is keyed by device ID, since group numbers change."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from functools import cached_property

from msgspec import Struct, field

from deviceplugin.core.records import Hold, HoldKind, Records
from deviceplugin.core.resources import GrantSettings, Policy
from deviceplugin.core.retention.records import AbsentDevice


class Claim(Struct, frozen=True, rename="camel"):
    uid: str
    namespace: str
    name: str
    requests: Mapping[str, str] = {}
    """For each device, the request that it was allocated for."""
    pod_claim_name: str | None = None
    prepared: bool = True
    consumers: tuple[str, ...] = ()
    """Entries of `reservedFor` that are not pods."""

    def __str__(self) -> str:
        return f"claim {self.namespace}/{self.name}"


class Presence(StrEnum):
    POPULATED = "populated"
    EMPTY = "empty"
    MISSING = "missing"
    UNREADABLE = "unreadable"


class Cgroup(Struct, frozen=True):
    """What the cgroups that carry one pod's UID show."""

    presence: Presence
    path: str | None = None
    """One of them, a populated one if there is any."""


class Admission(Struct, frozen=True, rename="camel"):
    """How a pod last passed the gate, which says what its empty cgroup means."""

    boot_id: str
    uptime: float
    cgroup: str | None
    was_empty: bool
    """Whether it has ever passed without a process."""
    ran: bool = False
    """Whether, after that, a process has been seen since its last pass."""


class OpenGrant(Struct, frozen=True, rename="camel"):
    """Of one device, from Allocate until its pod has passed the gate or is gone."""

    resource: str
    settings: GrantSettings
    pci_id: str | None
    reclaim_policy: Policy | None = None
    retain_for: str | None = None


class Owner(Struct, frozen=True, rename="camel"):
    """A pod that passed the gate, or that had its devices before we came."""

    pod: str
    """The UID. A StatefulSet's replacement has the same name and is another pod."""
    given: Mapping[str, str]
    """Each device that it was given, and under which resource."""
    members: tuple[str, ...] = field(name="reach")
    """Every member of those devices' units."""
    name: str | None = None
    """`namespace/name`, only ever for display."""
    claim: Claim | None = None
    admission: Admission | None = field(default=None, name="passage")
    """None in a record of release 0.1.0."""
    settings: Mapping[str, GrantSettings] = field(default={}, name="terms")
    """For each of its resources that is ours."""
    aliases: Mapping[str, str] = {}
    """For each device that kubelet knows by an earlier plugin's ID, that ID."""
    presumed: bool = False
    """It is one of the pods that may have passed while kubelet's checkpoint was unreadable."""
    adopted: bool = False
    """It has not passed the gate, so it may never have started."""
    instances: Mapping[str, str] = {}
    """Those of its members, since an address can come to mean another device."""

    @property
    def namespace(self) -> str | None:
        return self.name.partition("/")[0] if self.name else None

    def __str__(self) -> str:
        pod = f"pod {self.name} ({self.pod})" if self.name else f"pod {self.pod}"
        if self.claim is None:
            return f"(perhaps) {pod}" if self.presumed else pod
        if self.claim.consumers:
            return f"{', '.join(self.claim.consumers)} through {self.claim}"
        return f"{pod} through {self.claim}"


class Evidence(StrEnum):
    OPEN = "open"
    """It has the group's node, or a member's cdev, open."""
    DEVICE = "device"
    """It has a VFIO device descriptor or mapping, which does not say of which device."""
    UNREADABLE = "unreadable"
    ENABLED = "enabled"
    """Sysfs shows that the device is open."""


class Process(Struct, frozen=True):
    pid: int
    started: int
    """Clock ticks after boot; with the PID, it tells this process from a later one."""
    command: str
    pod: str | None = None
    evidence: Evidence = Evidence.OPEN

    def __str__(self) -> str:
        return f"PID {self.pid} ({self.command})" + (f" of pod {self.pod}" if self.pod else "")


UNSEEN = Process(0, 0, "a process that cannot be seen", evidence=Evidence.ENABLED)


class FaultKind(StrEnum):
    FATAL_ERROR = "fatal-error"
    FAILED_RECOVERY = "failed-recovery"
    OFF_THE_BUS = "off-the-bus"


class Fault(Struct, frozen=True, rename="camel"):
    kind: FaultKind
    boot_id: str
    seen_at: float
    fatal_errors: int = 0
    cleared: float | None = None
    """The device's last `quarantine --clear` before the fault. None in a record of 0.1.0."""

    def hold(self, device_id: str) -> Hold:
        what = {
            FaultKind.FATAL_ERROR: "had a fatal PCIe error (AER)",
            FaultKind.FAILED_RECOVERY: "failed to recover from a PCIe error",
            FaultKind.OFF_THE_BUS: "has fallen off the bus",
        }[self.kind]
        return Hold(HoldKind.FAULT, device_id, what, "serve", self.seen_at)


class ErrorCounts(Struct, frozen=True, rename="camel"):
    """The counts of fatal PCIe errors at the last look, so that none is missed over a restart."""

    boot_id: str = ""
    by_device: Mapping[str, int] = {}
    """The count of each device that has had an error."""


class Assignment(Struct, frozen=True):
    """One container's devices of one resource, as kubelet's checkpoint has them."""

    pod: str
    resource: str
    ids: frozenset[str]
    nodes: frozenset[str] = frozenset()
    """The host paths and CDI names in the grant that kubelet will replay."""


class RivalClaim(Struct, frozen=True):
    """A claim of another DRA driver."""

    pod: str
    """`namespace/name`: kubelet does not tell the UID."""
    driver: str


class GateWait(Struct, frozen=True, rename="camel"):
    """A pod that the gate keeps from starting."""

    pod: str
    name: str | None
    devices: tuple[str, ...]
    problem: str
    remedy: str
    refused: bool = False
    """Whether it has had a refusal, which a short wait never comes to."""
    told: str = ""
    """The same, as its own namespace may read it."""


class PendingChange(Struct, frozen=True):
    """What `prepare --watch` has yet to do."""

    subject: str
    problem: str
    remedy: str
    waiting: bool
    """It only waits for a holder."""
    failed: bool
    """It was refused, or went wrong. What is left to a person on purpose is neither."""


class PodScan(Struct, frozen=True):
    """One look at some pods."""

    cgroups: Mapping[str, Cgroup] = {}
    checkpoint: tuple[Assignment, ...] | None = None
    """None if it cannot be read."""
    boot_id: str = ""
    uptime: float = 0


Processes = Mapping[str, tuple[Process, ...]]
"""For each device, the processes that hold its unit."""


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
    records: Records = {}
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


def holders_among(
    openers: Sequence[Process], candidates: Sequence[Process], enabled: bool
) -> tuple[Process, ...]:
    """One group's holders. A candidate has a nameless device descriptor, or cannot be read.

    `enable` can be stale and a candidate can be innocent, so neither counts without the other.
    """
    if openers or not enabled:
        return tuple(openers)
    return tuple(sorted(candidates, key=lambda process: process.evidence is Evidence.UNREADABLE))


def by_value(labelled: Mapping[str, str]) -> dict[str, list[str]]:
    """From each device's resource, or request, to each one's devices."""
    grouped: dict[str, list[str]] = {}
    for device_id, label in labelled.items():
        grouped.setdefault(label, []).append(device_id)
    return grouped
