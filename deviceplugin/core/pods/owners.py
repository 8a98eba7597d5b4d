"""What the ledger stores about a pod: its open grants, and its ownership once it is through."""

from collections.abc import Mapping

from msgspec import Struct, field

from deviceplugin.core.selection.resources import GrantSettings, Policy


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


def by_value(labelled: Mapping[str, str]) -> dict[str, list[str]]:
    """From each device's resource, or request, to each one's devices."""
    grouped: dict[str, list[str]] = {}
    for device_id, label in labelled.items():
        grouped.setdefault(label, []).append(device_id)
    return grouped
