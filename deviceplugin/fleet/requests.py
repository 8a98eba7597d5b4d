"""The spec of a VFIONode: what people ask of a node."""

from collections.abc import Iterable

from msgspec import Struct

from deviceplugin.core import names
from deviceplugin.core.holds import EFFECTS, Hold

EVERY_DEVICE = "all"
MAX_CONFIG = 256 << 10


class _Asked(Struct, frozen=True, rename="camel", omit_defaults=True):
    pass


class NodeRequest(_Asked, frozen=True):
    id: str
    by: str | None = None
    """The chart's admission policy holds it to whom the API server has authenticated."""
    seen: float | None = None
    """The report's `asOf.holds` that the author of a quarantine saw."""
    version: str | None = None
    """Names the state that its author saw, so that the request does nothing to a newer one.

    For retention it is the device's `dataVersion`. Those of the other members of its IOMMU group
    follow, after commas. For a quarantine it is from `asOf.versions`.
    """
    path: str | None = None
    serial: str | None = None
    reason: str | None = None
    clear: bool = False
    retain_for: str | None = None
    keep_data: bool = False
    forget: bool = False


class Proposal(_Asked, frozen=True):
    """A configuration, of which the node is to say what it would do under it."""

    config: str
    expires: float
    prepares: bool | None = None
    restores: bool | None = None
    """Both are None where they stay as they are on that node."""


class NodeSpec(_Asked, frozen=True):
    quarantine: dict[str, NodeRequest] = {}
    retention: dict[str, NodeRequest] = {}
    erase: dict[str, NodeRequest] = {}
    """Apart from the others, since it takes a right of its own."""
    diff: dict[str, Proposal] = {}


KINDS = "quarantine", "retention", "erase"


def lifted_by_clear(holds: Iterable[Hold]) -> list[Hold]:
    return [hold for hold in holds if EFFECTS[hold.kind].ends_by_clear]


def holds_version(holds: Iterable[Hold]) -> str:
    """Names these quarantines and faults. Their times only tell them apart, since a clock that was
    once ahead would make every later hold look old."""
    stamps = sorted((hold.kind.value, hold.since or 0) for hold in lifted_by_clear(holds))
    return names.digest(repr(stamps).encode()) if stamps else ""
