"""The spec of a VFIONode: what people ask of a node."""

from collections.abc import Iterable

from msgspec import Struct

from deviceplugin.core import names
from deviceplugin.core.holds import EFFECTS, Hold

KINDS = "quarantine", "retention", "erase", "assign"
"""The kinds of request. Each is a field of the spec, and of the status, which has the answers."""
EVERY_DEVICE = "all"
"""Stands in the place of a device, in a quarantine of the whole node."""
MAX_REQUESTS = 256
"""The most requests of one kind that a spec can have at a time."""
MAX_CONFIG = 256 * 1024
"""The greatest length of a proposal's configuration."""


class _Asked(Struct, frozen=True, rename="camel", omit_defaults=True):
    """The base of every part of the spec, which spells its fields as Kubernetes does."""


class NodeRequest(_Asked, frozen=True):
    """A request about one device. Its kind is given by the field of the spec that it is in."""

    id: str
    """A random ID, which the node's answer repeats."""
    by: str | None = None
    """The author. The chart's admission policy checks that this is the authenticated user."""
    seen: float | None = None
    """The report's `asOf.holds` that the author of a quarantine saw."""
    version: str | None = None
    """Names the state that its author saw, so that the request does nothing to a newer one.

    For retention it is the device's `dataVersion`. Those of the other members of its IOMMU group
    follow, after commas. For a quarantine it is from `asOf.versions`. In the controller's request
    it is the card's `version`.
    """
    path: str | None = None
    """Where the device is plugged in, which still finds it if a reboot has changed its address."""
    serial: str | None = None
    """The serial that the author saw."""

    # A quarantine has one of these two.
    reason: str | None = None
    clear: bool = False

    # A request for retention has one of these three. An erase has none.
    retain_for: str | None = None
    keep_data: bool = False
    forget: bool = False

    method: str | None = None
    """The `eraseMethod` of an erase. None leaves that to the drive's resource."""

    # A request to assign has one of these three, or `clear`.
    resource: str | None = None
    host: bool = False
    trial: bool = False

    # Only the controller's requests have these. Those with one `id` are applied all or none.
    pod: str | None = None
    """The UID of the pod that needs the card."""
    at: float | None = None
    expires: float | None = None
    """After this time the node refuses the request, since its pod may have long been served."""


class Proposal(_Asked, frozen=True):
    """A configuration, of which the node is to say what it would do under it."""

    config: str
    """The configuration, as JSON."""
    expires: float
    """When its author stops waiting. After that, anyone may take the proposal out."""
    prepares: bool | None = None
    """Whether `prepare` would run. None if that stays as it is on the node."""
    restores: bool | None = None
    """Whether `prepare` would give devices back to the host. None if that stays as it is."""


class Inquiry(_Asked, frozen=True):
    """The question of `kubectl vfio init`: which devices could the node pass to a VM?"""

    expires: float
    """When its author stops waiting, as for a `Proposal`."""
    namespace: str | None = None
    """The namespace that is to get the drives."""


class HistoryQuestion(_Asked, frozen=True):
    """Asks for the entries about a serial, or for the receipts of the erases of one request."""

    expires: float
    """When its author stops waiting, as for a `Proposal`."""
    serial: str | None = None
    request: str | None = None
    skip: int = 0
    """How many lines the earlier pages have had."""


class NodeSpec(_Asked, frozen=True):
    """The whole spec of a VFIONode. Requests are by device, and questions by a random key."""

    quarantine: dict[str, NodeRequest] = {}
    retention: dict[str, NodeRequest] = {}
    erase: dict[str, NodeRequest] = {}
    """Erases are kept apart from `retention`, since they take a right of their own."""
    assign: dict[str, NodeRequest] = {}
    diff: dict[str, Proposal] = {}
    init: dict[str, Inquiry] = {}
    history: dict[str, HistoryQuestion] = {}


def lifted_by_clear(holds: Iterable[Hold]) -> list[Hold]:
    """The holds that `quarantine --clear` ends, which are quarantines and faults."""
    return [hold for hold in holds if EFFECTS[hold.kind].ends_by_clear]


def holds_version(holds: Iterable[Hold]) -> str:
    """A digest of the quarantines and faults among these holds. Empty if there are none.

    Their times serve only to tell them apart, and not to order them: a clock that was once ahead
    would make every later hold look old.
    """
    stamps = sorted((hold.kind.value, hold.since or 0) for hold in lifted_by_clear(holds))
    return names.digest(repr(stamps).encode()) if stamps else ""
