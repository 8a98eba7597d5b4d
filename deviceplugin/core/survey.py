"""What the commands learn of a host beside its devices."""

from collections.abc import Mapping

from msgspec import Struct

from deviceplugin.core.reasons import Reason
from deviceplugin.core.usage import Usage


class Survey(Struct, frozen=True, rename="camel"):
    """What is not in sysfs. A snapshot stores this, so its fields can only be added to."""

    usage: Usage
    kubelet_socket: str
    has_kubelet: bool
    unseen: tuple[Reason, ...] = ()
    """What could not be looked at, so that `usage` may be incomplete."""
    granted: Mapping[str, str] | None = {}
    """The pod to which kubelet has granted each device; None if kubelet would not tell."""


class Traits(Struct, frozen=True):
    """What sysfs shows that `serve` has no use for."""

    vfio_pci_loaded: bool
    boot_displays: frozenset[str]
    without_reset: frozenset[str]
    groups_with_rmrr: frozenset[int]
