"""A node's suggestions, as they travel in its VFIONode."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any

from msgspec import Struct

ResourceEntry = dict[str, Any]
"""One item of `resources`, as the configuration file has it."""


class NameScope(StrEnum):
    """Which devices may go by one name. Kubelet gives a VM any device of the name it asks for."""

    MODEL = "model"
    """All of one model, since any will do, as with GPUs."""
    PLACE = "place"
    """One on each node, in the same place. A NIC's port has its own cable."""
    DEVICE = "device"
    """A single one in the whole cluster. A VM has to come back to the drive that has its data."""


class _Answered(Struct, frozen=True, rename="camel", omit_defaults=True):
    """The base of every part of the answer, which spells its fields as Kubernetes does."""


class Suggestion(_Answered, frozen=True):
    """Resources that work together as they are written, such as a GPU's and its audio's."""

    resources: tuple[ResourceEntry, ...]
    scope: NameScope
    devices: tuple[str, ...]
    """A line for each device, which says what it is."""
    remarks: tuple[str, ...] = ()
    """What the user should know before they choose it."""
    is_taken: bool = False
    """The devices are on VFIO already, so the resources are in force, and not comments."""


class LeftOut(_Answered, frozen=True):
    """A device that a user may look for, and that is not suggested."""

    device: str
    why: str


class NodeSuggestions(_Answered, frozen=True):
    """All that one node suggests, beside the resources that it has already."""

    suggestions: tuple[Suggestion, ...] = ()
    left_out: tuple[LeftOut, ...] = ()
    notes: tuple[str, ...] = ()
    """What the user should know of the node as a whole, such as that its IOMMU is off."""
    gpus: Mapping[str, str] = {}
    """The configured or suggested resource of each NVIDIA GPU, by address. Empty if it has none."""
    error: str = ""
    """Why the node cannot say."""
