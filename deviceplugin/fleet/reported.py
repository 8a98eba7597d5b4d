"""The nodes' reports as a reader has them, and what `list` and `history` take from those."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from deviceplugin.core.state import history
from deviceplugin.core.state.history import Entry
from deviceplugin.core.state.nodestate import State
from deviceplugin.doctor import describe
from deviceplugin.doctor.findings import some
from deviceplugin.fleet.nodereport import NodeReport
from deviceplugin.fleet.requests import KINDS, NodeSpec

Described = dict[str, Any]
COLUMNS = "devices", "free", "retained", "owned", "withheld", "unavailable"


class Reported(Struct, frozen=True):
    node: str
    report: NodeReport
    stale: str | None = None
    """Why it may be out of date."""
    cordoned: bool = False
    spec: NodeSpec = NodeSpec()

    @property
    def config_source(self) -> str:
        name = self.report.config_map
        return name and f"{self.report.pod.partition('/')[0]}/{name}"

    @property
    def hides_taken_devices(self) -> bool:
        """A report that is too large first leaves out the sound free ones."""
        return " others" in self.report.omitted or bool(self.report.more_records)

    def devices(self) -> list[Described]:
        own = {"node": self.node, "stale": bool(self.stale), "cordoned": self.cordoned}
        return [
            {**describe.EMPTY, **each, **own} for each in msgspec.json.decode(self.report.devices)
        ]

    def records(self) -> list[Described]:
        stored = msgspec.json.decode(self.report.records)
        return [{**describe.EMPTY_RECORD, **each, "node": self.node} for each in stored]

    def history(self) -> list[Entry]:
        return msgspec.json.decode(self.report.history, type=list[Entry])

    def open_requests(self) -> Iterator[tuple[str, str]]:
        """Each, with why it is still open."""
        for kind in KINDS:
            for device, request in getattr(self.spec, kind).items():
                answer = getattr(self.report, kind).get(device)
                what = f"the request for {kind} of {device}" + (
                    f" by {request.by}" if request.by else ""
                )
                if not answer or answer.id != request.id:
                    yield what, "the node has not taken it yet"
                elif answer.open:
                    yield what, answer.error


class Fleet(Struct, frozen=True):
    nodes: Sequence[Reported]
    unchecked: str | None = None
    """Why nodes may be missing from those."""

    def gaps(self, *, of_devices: bool = True) -> list[str]:
        """What an answer from these reports has to be read with."""
        gaps: dict[str, list[str]] = {}
        for each in self.nodes:
            found = [
                each.stale and f"stale, since {each.stale}",
                of_devices and each.report.omitted,
            ]
            found += (f"{what} is open: {why}" for what, why in each.open_requests())
            for gap in filter(None, found):
                gaps.setdefault(str(gap), []).append(each.node)
        said = [f"{some(nodes)}: {gap}" for gap, nodes in gaps.items()]
        return [*said, self.unchecked] if self.unchecked else said


class Wanted(Struct, frozen=True):
    resource: str | None = None
    state: str | None = None
    pod: str | None = None
    namespace: str | None = None

    def devices(self, node: Reported) -> list[Described]:
        return list(filter(self._is_met_by, node.devices()))

    def records(self, node: Reported) -> list[Described]:
        """The wanted records. A record has no resource or pod, so only a namespace selects it."""
        if self != Wanted(namespace=self.namespace):
            return []
        return [r for r in node.records() if not self.namespace or has_data_of(r, self.namespace)]

    def _is_met_by(self, device: Described) -> bool:
        pod = device["pod"] or {}
        name = pod.get("name") or device["grantedTo"] or ""
        is_unavailable = device["state"] == State.FREE and (device["stale"] or device["cordoned"])
        return (
            self.resource in (None, device["resource"])
            and self.state in (None, "unavailable" if is_unavailable else device["state"])
            and self.namespace in (None, name.partition("/")[0], device["retainedFor"])
            and (not self.pod or history.is_pod(self.pod, name, pod.get("uid", "")))
        )


def has_data_of(described: Described, namespace: str) -> bool:
    """Whether the device holds that namespace's data, or may."""
    return namespace == described["dataOf"] or namespace in described["mayHoldDataOf"]


def totals(nodes: Iterable[Reported], by: str, wanted: Wanted) -> dict[str, Counter[str]]:
    """A device is not free while it is retained, or on a node that takes no pods."""
    found: dict[str, Counter[str]] = {}
    for node in nodes:
        if by == "namespace" or wanted != Wanted(wanted.resource):
            rows = [_row(each, by) for each in wanted.devices(node)]
        else:
            rows = [
                (
                    node.node if by == "node" else r.name,
                    Counter(
                        devices=r.devices,
                        free=r.free - r.retained,
                        retained=r.retained,
                        owned=r.owned,
                        withheld=r.withheld,
                    ),
                )
                for r in node.report.resources
                if wanted.resource in (None, r.name)
            ]
        for key, counts in (row for row in rows if row[0]):
            if node.stale or node.cordoned:
                counts["unavailable"] = counts.pop("free", 0)
            found.setdefault(key, Counter()).update(counts)
    return dict(sorted(found.items()))


def _row(device: Described, by: str) -> tuple[str, Counter[str]]:
    pod = (device["pod"] or {}).get("name") or device["grantedTo"] or ""
    state = {"held": "withheld", "free": "retained" if device["retainedFor"] else "free"}
    key = pod.partition("/")[0] or device["retainedFor"] if by == "namespace" else device[by]
    return key or "", Counter({"devices": 1, state.get(device["state"]) or device["state"]: 1})
