"""What the ledger stores about a pod: its open grants at first, and then its ownership.

Devices are named by their IDs throughout, since the numbers of IOMMU groups change.
"""

from collections.abc import Mapping

from msgspec import Struct, field

from deviceplugin.core.selection.resources import GrantSettings, Policy


class OpenGrant(Struct, frozen=True, rename="camel"):
    """The grant of one device, from Allocate until its pod has passed the gate or is gone.

    It keeps the resource's settings, so that an edit in between does not change the pod's terms.
    """

    resource: str
    settings: GrantSettings
    model: str | None = field(name="pciId")
    """The device's vendor and product, by which a swapped device is noticed."""
    reclaim_policy: Policy | None = None
    retain_for: str | None = None


class GateWait(Struct, frozen=True, rename="camel"):
    """A pod that the gate keeps from starting, and why."""

    pod: str
    name: str | None
    devices: tuple[str, ...]
    problem: str
    remedy: str
    refused: bool = False
    """Whether a call for this pod has ended in a refusal, which a short wait never does."""
    told: str = ""
    """The problem and the remedy, as the pod's own namespace may read them."""
    granted: Mapping[str, str] = {}
    """All the devices that kubelet keeps for the pod meanwhile, each with its resource."""


class Claim(Struct, frozen=True, rename="camel"):
    """The ResourceClaim through which a pod has its devices under DRA."""

    uid: str
    namespace: str
    name: str
    requests: Mapping[str, str] = {}
    """For each device, the name of the claim's request that it was allocated for."""
    pod_claim_name: str | None = None
    prepared: bool = True
    non_pods: tuple[str, ...] = field(default=(), name="consumers")
    """The entries of the claim's `reservedFor` that are not pods."""

    def __str__(self) -> str:
        return f"claim {self.namespace}/{self.name}"


class Admission(Struct, frozen=True, rename="camel"):
    """How a pod last passed the gate. That decides what it means when its cgroup is empty."""

    boot_id: str
    uptime: float
    cgroup: str | None
    was_empty: bool
    """Whether the pod has ever passed with no process, as on CRI-O, which runs no sandbox."""
    ran: bool = False
    """Whether such a pod has been seen with a process since it last passed."""


class Owner(Struct, frozen=True, rename="camel"):
    """A pod that has passed the gate, or that had its devices before this plugin came."""

    pod: str
    """The pod's UID. A StatefulSet's replacement has the same name, and is another pod."""
    given: Mapping[str, str]
    """Each device that the pod was given, with the resource that it asked for."""
    members: tuple[str, ...] = field(name="reach")
    """Every member of those devices' units."""
    name: str | None = None
    """`namespace/name`, once kubelet has told it. It decides whose data the pod's drives hold."""
    claim: Claim | None = None
    admission: Admission | None = field(default=None, name="passage")
    """None for an owner that release 0.1.0 has stored."""
    settings: Mapping[str, GrantSettings] = field(default={}, name="terms")
    """The settings that the pod was granted under, for each of its resources that is ours."""
    aliases: Mapping[str, str] = {}
    """For each device that kubelet knows by an earlier plugin's ID, that ID."""
    presumed: bool = False
    """Somebody passed while kubelet's checkpoint was unreadable, and it may have been this pod."""
    adopted: bool = False
    """The pod has not passed the gate, so it may never have started."""
    instances: Mapping[str, str] = {}
    """Each member's `Inventory.instance`, since an address can come to mean another device."""
    was_gone: bool = False
    """The pod has been seen to be gone since it passed, so its NVLink partition may be too."""

    def has_left(self, boot_id: str) -> bool:
        """Whether the pod has been away since it passed, so that a start of it is a new one."""
        return self.was_gone or (self.admission is not None and self.admission.boot_id != boot_id)

    @property
    def namespace(self) -> str | None:
        return self.name.partition("/")[0] if self.name else None

    def __str__(self) -> str:
        pod = f"pod {self.name} ({self.pod})" if self.name else f"pod {self.pod}"
        if self.claim is None:
            return f"(perhaps) {pod}" if self.presumed else pod
        if self.claim.non_pods:
            return f"{', '.join(self.claim.non_pods)} through {self.claim}"
        return f"{pod} through {self.claim}"


def by_value(labelled: Mapping[str, str]) -> dict[str, list[str]]:
    """Turns "each device's resource" into "each resource's devices", and likewise for any label."""
    grouped: dict[str, list[str]] = {}
    for device_id, label in labelled.items():
        grouped.setdefault(label, []).append(device_id)
    return grouped
