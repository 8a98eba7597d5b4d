"""What the controller keeps of the cluster's objects. Whole ones would not fit into its memory."""

import sys
from collections import Counter
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache

import msgspec
from lightkube.utils.quantity import parse_quantity
from msgspec import Struct

from deviceplugin.core.names import DOMAIN
from deviceplugin.dra.describe import device_id
from deviceplugin.fleet import claims
from deviceplugin.fleet.nodereport import POD_LABEL, NodeReport
from deviceplugin.fleet.reported import Reported
from deviceplugin.fleet.requests import NodeSpec
from deviceplugin.kube import podspec
from deviceplugin.kube.client import Json

Quantities = Mapping[str, int]
"""Amounts by resource. CPUs are in thousandths, and all else in whole units."""
_REPORT_FIELDS = "version", "pod", "resources", "cards", "trials", "assign"


class Requirement(Struct, frozen=True):
    """One expression of a node selector."""

    key: str
    operator: str
    values: tuple[str, ...] = ()


class SelectorTerm(Struct, frozen=True, rename="camel"):
    """Requirements that a node has to meet together."""

    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()


class Taint(Struct, frozen=True):
    key: str
    effect: str
    value: str = ""


class Toleration(Struct, frozen=True):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""


class Constraints(Struct, frozen=True):
    """What a pod says of the nodes on which it may run."""

    labels: tuple[tuple[str, str], ...] = ()
    terms: tuple[SelectorTerm, ...] | None = None
    """The required node affinity, of which any one term will do. None if it has none."""
    tolerations: tuple[Toleration, ...] = ()


class BoundPod(Struct, frozen=True):
    """A pod that has a node, and has not ended."""

    uid: str
    node: str
    requests: Quantities
    is_running: bool = True
    """False while kubelet may have yet to give it its devices."""
    is_ready_plugin: bool = False


class PendingPod(Struct, frozen=True):
    """A pod that has no node yet."""

    uid: str
    namespace: str
    name: str
    requests: Quantities
    created: float = 0
    priority: int = 0
    is_unschedulable: bool = True
    """False until the scheduler has tried it in vain, and while it preempts others for it."""
    claims: tuple[str | None, ...] = ()
    """The names of its ResourceClaims. None for one that has yet to be made."""
    constraints: Constraints = Constraints()
    instance: tuple[str, str] | None = None
    """The name and the UID of the VirtualMachineInstance that it is to run."""


class ClaimSummary(Struct, frozen=True):
    """A ResourceClaim."""

    wants: Mapping[str, int]
    """How many devices it asks for, by our DeviceClass. Empty once it is allocated."""
    allocated: tuple[tuple[str, str], ...] = ()
    """The node and the ID of each of our devices that it has."""


class NodeSummary(Struct, frozen=True):
    """A Node."""

    labels: Mapping[str, str]
    allocatable: Quantities
    taints: tuple[Taint, ...] = ()
    is_ready: bool = True
    is_cordoned: bool = False


class VfioNodeSummary(Struct, frozen=True):
    """A VFIONode, with only the parts of its spec and its report that are about cards."""

    reported: Reported
    uid: str = ""
    resource_version: str = ""
    generation: int = 0

    def is_behind(self, other: "VfioNodeSummary") -> bool:
        """Whether this is the same object as the other, before the other's spec was written."""
        return self.uid == other.uid and self.generation < other.generation


class ClusterView(Struct, frozen=True):
    """All that the controller knows. Each mapping is by `namespace/name`, or by name."""

    pods: Mapping[str, BoundPod | PendingPod]
    claims: Mapping[str, ClaimSummary]
    nodes: Mapping[str, NodeSummary]
    reports: Mapping[str, VfioNodeSummary]


def pod(body: Json) -> BoundPod | PendingPod | None:
    """A pod that has not ended. None for one that the scheduler will not look at as it is."""
    metadata, spec, status = body["metadata"], body["spec"], body.get("status") or {}
    if node := spec.get("nodeName"):
        containers = status.get("containerStatuses") or ()
        is_plugin = POD_LABEL in (metadata.get("labels") or ())
        is_ready = bool(containers) and all(each.get("ready") for each in containers)
        is_running = status.get("phase") == "Running"
        return BoundPod(metadata["uid"], node, _requests(spec), is_running, is_plugin and is_ready)
    if metadata.get("deletionTimestamp") or spec.get("schedulingGates"):
        return None
    is_refused = any(
        (each["type"], each.get("reason")) == ("PodScheduled", "Unschedulable")
        for each in status.get("conditions") or ()
    )
    owners = metadata.get("ownerReferences") or ()
    instances = (each for each in owners if each["kind"] == "VirtualMachineInstance")
    return PendingPod(
        uid=metadata["uid"],
        namespace=metadata["namespace"],
        name=metadata["name"],
        requests=_requests(spec),
        created=datetime.fromisoformat(metadata["creationTimestamp"]).timestamp(),
        priority=spec.get("priority") or 0,
        is_unschedulable=is_refused and not status.get("nominatedNodeName"),
        claims=tuple(entry["resourceClaimName"] for entry in claims.entries_of_pod(spec, status)),
        constraints=_constraints(spec),
        instance=next(((each["name"], each["uid"]) for each in instances), None),
    )


def _requests(spec: Json) -> Quantities:
    """What a pod takes of its node, as the scheduler counts it."""

    def of(container_or_pod: Json) -> Counter[str]:
        return _quantities((container_or_pod.get("resources") or {}).get("requests"))

    requests = Counter({**podspec.peak(spec, of), **of(spec)})  # the pod's own figures win
    return dict(requests + _quantities(spec.get("overhead")) + Counter(pods=1))


def _quantities(texts: Mapping[str, str] | None) -> Counter[str]:
    # The same few names come back in each of many thousand pods, so they are stored once.
    return Counter({sys.intern(name): _amount(name, text) for name, text in (texts or {}).items()})


@lru_cache(maxsize=4096)
def _amount(name: str, text: str) -> int:
    amount = parse_quantity(text) or 0
    return int(amount * 1000 if name == "cpu" else amount)


def _constraints(spec: Json) -> Constraints:
    affinity = (spec.get("affinity") or {}).get("nodeAffinity") or {}
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution")
    terms = required["nodeSelectorTerms"] if required else None
    return Constraints(
        labels=tuple(sorted((spec.get("nodeSelector") or {}).items())),
        terms=None if terms is None else msgspec.convert(terms, tuple[SelectorTerm, ...]),
        tolerations=msgspec.convert(spec.get("tolerations") or (), tuple[Toleration, ...]),
    )


def claim(body: Json) -> ClaimSummary:
    """A ResourceClaim. It counts by its DeviceClasses, and its own selectors are ignored."""
    if allocation := (body.get("status") or {}).get("allocation"):
        results = (allocation.get("devices") or {}).get("results") or ()
        ours = (each for each in results if each["driver"] == DOMAIN)
        return ClaimSummary({}, tuple((each["pool"], device_id(each["device"])) for each in ours))
    wants: Counter[str] = Counter()
    for want in claims.wants_of_claim(body["spec"], is_allocated=False):
        wants[want.name] += want.count
    return ClaimSummary(wants)


def node(body: Json) -> NodeSummary:
    spec, status = body.get("spec") or {}, body.get("status") or {}
    conditions = {each["type"]: each["status"] for each in status.get("conditions") or ()}
    return NodeSummary(
        labels=body["metadata"].get("labels") or {},
        allocatable=dict(_quantities(status.get("allocatable"))),
        taints=msgspec.convert(spec.get("taints") or (), tuple[Taint, ...]),
        is_ready=conditions.get("Ready") == "True",
        is_cordoned=bool(spec.get("unschedulable")),
    )


def vfio_node(body: Json) -> VfioNodeSummary:
    metadata, spec, status = body["metadata"], body.get("spec") or {}, body.get("status") or {}
    report = msgspec.convert(
        {key: status[key] for key in _REPORT_FIELDS if key in status}, NodeReport
    )
    requests = msgspec.convert({"assign": spec.get("assign") or {}}, NodeSpec)
    reported = Reported(metadata["name"], report, spec=requests)
    return VfioNodeSummary(
        reported, metadata["uid"], metadata["resourceVersion"], metadata["generation"]
    )
