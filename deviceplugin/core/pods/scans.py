"""What the host shows of pods just now: their cgroups, and what kubelet has given them."""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct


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


class PodScan(Struct, frozen=True):
    """One look at some pods."""

    cgroups: Mapping[str, Cgroup] = {}
    checkpoint: tuple[Assignment, ...] | None = None
    """None if it cannot be read."""
    boot_id: str = ""
    uptime: float = 0
