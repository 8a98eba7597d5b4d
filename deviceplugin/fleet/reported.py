"""The nodes' reports as `kubectl vfio` has them, each with whether it can be believed."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from deviceplugin.core.names import device_class
from deviceplugin.core.selection.resources import Api
from deviceplugin.core.state.history import Entry, Horizons, Past
from deviceplugin.doctor import describe
from deviceplugin.doctor.cardstatus import CardStatus
from deviceplugin.doctor.findings import Finding, short_list
from deviceplugin.doctor.tenantchecks import STRANGER
from deviceplugin.fleet.nodereport import NodeReport, ResourceReport
from deviceplugin.fleet.requests import KINDS, NodeRequest, NodeSpec

Described = dict[str, Any]
"""A device or a record, with the JSON fields that `doctor/describe.py` gives it."""

_UNRETAINED = ".unretained."
"""Marks the variant of a DeviceClass that leaves retained devices out. See `device_class`."""


class Reported(Struct, frozen=True):
    """A node's report, with what the cluster says of that node."""

    node: str
    report: NodeReport
    stale: str | None = None
    """Why the report may be out of date. None if it is current."""
    cordoned: bool = False
    spec: NodeSpec = NodeSpec()
    """What people have asked of the node."""
    is_starting: bool = False
    """The report is stale only because a ready node's plugin is not ready, which may soon pass."""

    @property
    def plugin_namespace(self) -> str:
        return self.report.pod.partition("/")[0]

    @property
    def config_source(self) -> str:
        """`namespace/name` of the ConfigMap that the node follows. Empty if it names none."""
        name = self.report.config_map
        return f"{self.plugin_namespace}/{name}" if name else ""

    @property
    def cards(self) -> Sequence[CardStatus]:
        return self.report.cards or ()

    def unanswered_assignments(self) -> dict[str, NodeRequest]:
        """The requests about cards that the node may yet carry out, by card."""
        found = {}
        for card, request in self.spec.assign.items():
            answer = self.report.assign.get(card)
            if not answer or answer.id != request.id or answer.open:
                found[card] = request
        return found

    def resource_serving(self, name: str) -> ResourceReport | None:
        """The resource from which a pod gets devices that it asks for by this name or class."""
        plain_class = name.replace(_UNRETAINED, ".")
        for resource in self.report.resources:
            is_dra = resource.api == Api.DRA
            if name == resource.name and (resource.extended or not is_dra):
                return resource
            if is_dra and plain_class == device_class(resource.name):
                return resource
        return None

    def count_free(self, name: str) -> int:
        """How many devices are free for a pod that asks by this resource name or DeviceClass."""
        resource = self.resource_serving(name)
        if not resource:
            return 0
        return resource.free - resource.retained if is_unretained_class(name) else resource.free

    def devices(self) -> list[Described]:
        """The devices, with their empty fields put back. Each call decodes them anew."""
        of_node = {"node": self.node, "stale": bool(self.stale), "cordoned": self.cordoned}
        stored = msgspec.json.decode(self.report.devices)
        for device in stored:
            if "reclaimPolicy" in device:  # which only a drive that a resource selects has
                device.setdefault("selectedBy", device.get("resource"))
        return [{**describe.EMPTY, **device, **of_node} for device in stored]

    def records(self) -> list[Described]:
        """The records of absent and of unselected drives, with their empty fields put back."""
        stored = msgspec.json.decode(self.report.records)
        return [{**describe.EMPTY_RECORD, **record, "node": self.node} for record in stored]

    def history(self) -> Past:
        """The part of the node's history that its report has."""
        entries = msgspec.json.decode(self.report.history, type=list[Entry])
        horizons = self.report.history_horizons
        if horizons is None and not self.report.history_is_whole:
            oldest = min(filter(None, (entry.dated for entry in entries)), default=math.inf)
            horizons = Horizons(oldest, oldest)
        return Past(entries, horizons or Horizons())

    def stranger_findings(self, device_ids: Collection[str]) -> Iterator[Finding]:
        """What the node says of the strangers' pods that keep any of these devices from others."""
        waits = [wait for wait in self.report.waits if wait.granted.keys() & device_ids]
        for finding in self.report.findings:
            if finding.check == STRANGER and any(finding.device in w.granted for w in waits):
                yield finding

    def open_requests(self) -> Iterator[str]:
        """A sentence for each request that has no final answer, which says why it has none."""
        for kind in KINDS:
            for device, request in getattr(self.spec, kind).items():
                answer = getattr(self.report, kind).get(device)
                by = f" by {request.by}" if request.by else ""
                is_open = f"the request for {kind} of {device}{by} is open"
                if not answer or answer.id != request.id:
                    yield f"{is_open}: the node has not taken it yet"
                elif answer.open:
                    yield f"{is_open}: {answer.error}"


class Fleet(Struct, frozen=True):
    """The reports of all the nodes that a command is about, in the order of their names."""

    nodes: Sequence[Reported]
    unchecked: str | None = None
    """Why `nodes` may lack a node that runs the plugin."""

    def named(self, name: str | None) -> Reported | None:
        return next((node for node in self.nodes if node.node == name), None)

    def awaited(self, config_digests: Mapping[str, str | None]) -> list[str]:
        """The nodes that should soon report on their ConfigMap as it is now, but have yet to.

        A node that is down is not among them, since to wait for it would be no use.
        """
        awaited = []
        for node in self.nodes:
            declared = config_digests.get(node.config_source)
            lags = not node.stale and declared not in (None, node.report.config)
            if node.is_starting or lags:
                awaited.append(node.node)
        return awaited

    def gaps(self, *, of_devices: bool = True) -> list[str]:
        """The caveats to print with any answer from these reports, each once, with its nodes.

        That a report leaves devices out is a caveat only if `of_devices` is true.
        """
        nodes_by_gap: dict[str, list[str]] = {}
        for node in self.nodes:
            gaps = []
            if node.stale:
                gaps.append(f"stale, since {node.stale}")
            if of_devices and node.report.omitted:
                gaps.append(node.report.omitted)
            if node.report.more_cards:
                gaps.append(f"{node.report.more_cards} cards on demand do not fit into its report")
            gaps += node.open_requests()
            for gap in gaps:
                nodes_by_gap.setdefault(gap, []).append(node.node)
        lines = [f"{short_list(nodes)}: {gap}" for gap, nodes in nodes_by_gap.items()]
        return [*lines, self.unchecked] if self.unchecked else lines


def is_unretained_class(name: str) -> bool:
    """Whether a pod that asks by this name gets no retained device, not even its namespace's."""
    return _UNRETAINED in name


def has_data_of(described: Described, namespace: str) -> bool:
    """Whether the device holds that namespace's data, or may."""
    return namespace == described["dataOf"] or namespace in described["mayHoldDataOf"]
