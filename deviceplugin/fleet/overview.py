"""`kubectl vfio list`: which of the reported devices its filters keep, and their totals."""

from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec import Struct

from deviceplugin.core.state import history
from deviceplugin.core.state.nodestate import State
from deviceplugin.doctor.cardstatus import CardStatus
from deviceplugin.fleet.reported import Described, Reported, has_data_of

UNAVAILABLE = "unavailable"
"""The state of a free device whose node is cordoned or stale. Only the fleet's view knows it."""
TOTALS_COLUMNS = "devices", "free", "retained", "owned", "withheld", UNAVAILABLE

_Row = tuple[str, Counter[str]]
"""A resource, node or namespace, with the counts to add to its totals. Empty stands for none."""


class Wanted(Struct, frozen=True):
    """The filters of `list`. A device has to meet all that are given."""

    resource: str | None = None
    state: str | None = None
    pod: str | None = None
    namespace: str | None = None

    def devices(self, node: Reported) -> list[Described]:
        """The node's devices that meet the filters."""
        return [device for device in node.devices() if self._is_met_by(device)]

    def records(self, node: Reported) -> list[Described]:
        """The wanted records. A record has no resource or pod, so only a namespace selects it."""
        if self != Wanted(namespace=self.namespace):
            return []
        if not self.namespace:
            return node.records()
        return [record for record in node.records() if has_data_of(record, self.namespace)]

    def cards(self, node: Reported) -> list[CardStatus]:
        """The wanted cards. A card has no pod, so only a resource that could use it selects it."""
        if self != Wanted(resource=self.resource):
            return []
        return [card for card in node.cards if not self.resource or card.use_for(self.resource)]

    def _is_met_by(self, device: Described) -> bool:
        pod_name = _pod_name(device)
        pod_uid = (device["pod"] or {}).get("uid", "")
        state = device["state"]
        if state == State.FREE and (device["stale"] or device["cordoned"]):
            state = UNAVAILABLE
        if self.resource not in (None, device["resource"]) or self.state not in (None, state):
            return False
        if self.namespace not in (None, pod_name.partition("/")[0], device["retainedFor"]):
            return False
        return not self.pod or history.is_pod(self.pod, pod_name, pod_uid)


def _pod_name(device: Described) -> str:
    """`namespace/name` of the pod that owns the device or has been granted it. Empty for none."""
    return (device["pod"] or {}).get("name") or device["grantedTo"] or ""


def totals(nodes: Iterable[Reported], by: str, wanted: Wanted) -> dict[str, Counter[str]]:
    """The counts of `TOTALS_COLUMNS` for each "resource", "node" or "namespace", as `by` says.

    A device does not count as free while it is retained, or while its node is cordoned or stale.
    """
    # A report's own counts also cover the devices that it leaves out, so they are used if they can.
    needs_devices = by == "namespace" or wanted != Wanted(resource=wanted.resource)
    rows_of = _rows_of_devices if needs_devices else _rows_of_resources
    sums: dict[str, Counter[str]] = {}
    for node in nodes:
        for key, counts in rows_of(node, by, wanted):
            if not key:
                continue
            if node.stale or node.cordoned:
                counts[UNAVAILABLE] = counts.pop("free", 0)
            sums.setdefault(key, Counter()).update(counts)
    return dict(sorted(sums.items()))


def _rows_of_resources(node: Reported, by: str, wanted: Wanted) -> Iterator[_Row]:
    for resource in node.report.resources:
        if wanted.resource not in (None, resource.name):
            continue
        key = node.node if by == "node" else resource.name
        counts = Counter(
            devices=resource.devices,
            free=resource.free - resource.retained,
            retained=resource.retained,
            owned=resource.owned,
            withheld=resource.withheld,
        )
        yield key, counts


def _rows_of_devices(node: Reported, by: str, wanted: Wanted) -> Iterator[_Row]:
    for device in wanted.devices(node):
        if by == "namespace":
            key = _pod_name(device).partition("/")[0] or device["retainedFor"]
        else:
            key = device[by]
        yield key or "", Counter({"devices": 1, _column_of(device): 1})


def _column_of(device: Described) -> str:
    if device["state"] == State.HELD:
        return "withheld"
    if device["state"] == State.FREE and device["retainedFor"]:
        return "retained"
    return str(device["state"])
