"""The three answers of the hand-off rule: pass, wait or refuse."""

from collections.abc import Mapping
from enum import Enum, auto

from msgspec import Struct

from deviceplugin.core.fabric.changes import GpuSet
from deviceplugin.core.pods.owners import Owner
from deviceplugin.core.reasons import Reason
from deviceplugin.core.retention.records import Retention
from deviceplugin.core.selection.resources import Fabric


class Awaited(Enum):
    """What a pod is waiting for. The gate goes by this to prompt the right look."""

    OWNER = auto()
    """Another pod or claim has to be gone."""
    PROCESS = auto()
    """A process has to close the device."""
    RETENTION = auto()
    """The device's data has to be erased, or handed over."""
    HARDWARE_SCAN = auto()
    """The device has changed since the host was last scanned."""
    HOLDER_SCAN = auto()
    """The processes have to be scanned again."""
    LOCK = auto()
    """A command has the unit's lock."""
    UNKNOWN = auto()
    """A fact that the gate needs has to be readable again."""
    PARTITION = auto()
    """An NVLink partition has to be activated, or deactivated."""


class Linking(Struct, frozen=True):
    """The sets of GPUs that Fabric Manager has to link before a pod may start."""

    fabric: Fabric
    """The settings under which the pod was granted them."""
    sets: tuple[GpuSet, ...]


class Pass(Struct, frozen=True):
    """The pod may start, once `owners` and `retentions` are stored."""

    owners: tuple[Owner, ...]
    """All the owners of the node, with this pod among them."""
    is_restart: bool = False
    """What is stored covers this start already, so a full disk need not stop it."""
    warning: Reason | None = None
    retentions: Mapping[str, Retention] = {}
    """The new record of each device that will now hold this pod's data."""


class Wait(Struct, frozen=True):
    """The pod may not start yet. The gate asks the rule again when something has changed."""

    awaited: Awaited
    reason: Reason | None = None
    """None for a wait of a moment that nobody needs to hear of."""
    linking: Linking | None = None
    """Set if nothing else is in the pod's way, and the gate is to have these sets activated."""


class Refuse(Struct, frozen=True):
    """No wait within this call would help. Kubelet reports the reason, and may call again."""

    reason: Reason


Verdict = Pass | Wait | Refuse
