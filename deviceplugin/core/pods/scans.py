"""What the host shows of pods just now: their cgroups, and what kubelet has given them."""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct


class Presence(StrEnum):
    """Whether a pod has a cgroup, and whether there is a process in it."""

    POPULATED = "populated"
    EMPTY = "empty"
    MISSING = "missing"
    UNREADABLE = "unreadable"


class Cgroup(Struct, frozen=True):
    """What the cgroups that carry one pod's UID show."""

    presence: Presence
    path: str | None = None
    """The path of one such cgroup, and of a populated one if there is any."""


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
    """The pod as `namespace/name`, since kubelet does not tell its UID."""
    driver: str


class PodScan(Struct, frozen=True):
    """One look at the cgroups of some pods, and at kubelet's checkpoint."""

    cgroups: Mapping[str, Cgroup] = {}
    checkpoint: tuple[Assignment, ...] | None = None
    """None if the checkpoint cannot be read."""
    boot_id: str = ""
    uptime: float = 0
