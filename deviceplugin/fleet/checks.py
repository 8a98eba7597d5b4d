"""`kubectl vfio doctor`: every node's findings, alike ones together, and what only all show."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from deviceplugin.core.selection.resources import Api, Resource
from deviceplugin.doctor import findings
from deviceplugin.doctor.findings import Finding, Severity
from deviceplugin.fleet.reported import Fleet, Reported
from deviceplugin.kubevirt import checks
from deviceplugin.kubevirt.permits import KubeVirtSettings

FAULT, WARNING = Severity.FAULT, Severity.WARNING


class FleetFinding(Struct, frozen=True):
    finding: Finding
    """As the first of its nodes words it."""
    nodes: tuple[str, ...] = ()


def examine(
    fleet: Fleet, cluster: KubeVirtSettings | str | None, declared: Mapping[str, str | None]
) -> list[FleetFinding]:
    """`cluster` is a text where KubeVirt's settings could not be read."""
    alike: dict[tuple[str, ...], list[tuple[str, Finding]]] = {}
    configs = Counter((n.config_source, n.report.config) for n in fleet.nodes if n.report.config)
    for each in fleet.nodes:
        for finding in (*_gaps(each), *_lag(each, declared, configs), *each.report.findings):
            alike.setdefault(findings.gist(finding), []).append((each.node, finding))
    found = [
        FleetFinding(same[0][1], tuple(dict.fromkeys(n for n, _ in same)))
        for same in alike.values()
    ]
    found += map(FleetFinding, findings.merged(_of_all(fleet, cluster)))
    return sorted(found, key=lambda each: each.finding.severity is not FAULT)


def _gaps(node: Reported) -> Iterator[Finding]:
    if node.stale:
        problem = f"it could not be checked, and its report is stale: {node.stale}"
        yield Finding(FAULT, "stale", problem, "see `kubectl get nodes`, and its plugin's log")
    if more := node.report.more_findings:
        hides_faults = node.report.faults > len(node.report.findings)
        problem = f"its report leaves {more} findings out"
        yield Finding(FAULT if hides_faults else WARNING, "omitted", problem, "run `doctor` there")
    for what, why in node.open_requests():
        yield Finding(WARNING, "request", f"{what} is open: {why}", "it is tried until it applies")


def _lag(
    node: Reported, declared: Mapping[str, str | None], configs: Counter[tuple[str, str]]
) -> Iterator[Finding]:
    source, own = node.config_source, node.report.config
    remedy = "kubelet passes an edit on within a minute or two; after that, see its plugin's log"
    if node.stale or not own:
        return
    if (wanted := declared.get(source)) not in (None, own):
        problem = f"it runs the configuration {own}, but the ConfigMap {source} has {wanted}"
        yield Finding(WARNING, "config", problem, remedy)
    elif source and not wanted:
        problem = f"whether its configuration is current could not be checked: cannot read {source}"
        yield Finding(WARNING, "config", problem, "ask for the right to get that ConfigMap")
    elif not wanted and (usual := configs.most_common(1)[0][0][1]) != own:
        yield Finding(
            WARNING, "config", f"it runs the configuration {own}, and most run {usual}", remedy
        )


def _of_all(fleet: Fleet, cluster: KubeVirtSettings | str | None) -> Iterator[Finding]:
    if not fleet.nodes:
        yield Finding(
            FAULT, "stale", "no node reports its devices", "see the log of the plugin's pods"
        )
    if fleet.unchecked:
        yield Finding(WARNING, "stale", fleet.unchecked, "ask for that right")
    if isinstance(cluster, str):
        problem = f"KubeVirt's settings were not checked: {cluster}"
        yield Finding(WARNING, "kubevirt", problem, "ask for that right")
    elif cluster:
        yield from _kubevirt(fleet.nodes, cluster)
    answers: dict[tuple[str, str], set[bool | None]] = {}
    for node in fleet.nodes:
        for resource in node.report.resources:
            for selector, has in resource.serials.items():
                answers.setdefault((resource.name, selector), set()).add(
                    None if node.stale else has
                )
    for (name, selector), said in answers.items():
        if True not in said:
            has_it = "is known to have" if None in said else "has"
            problem = f"no node {has_it} the device of {name} ({selector})"
            yield Finding(WARNING, "no-match", problem, "compare with `kubectl vfio list -o wide`")


def _kubevirt(nodes: Sequence[Reported], cluster: KubeVirtSettings) -> Iterator[Finding]:
    reported = [(node, r) for node in nodes for r in node.report.resources if r.api in list(Api)]
    resources = {
        Resource(r.name, api=Api(r.api), extended=r.extended, mdev_types=r.mdev_types)
        for _, r in reported
    }
    present: dict[str, set[tuple[str, ...]]] = {}
    for node in (node for node in nodes if b'"mdevType"' in bytes(node.report.devices)):
        for device in (d for d in node.devices() if d["mdevType"] and d["resource"]):
            present.setdefault(device["resource"], set()).add((device["name"], device["mdevType"]))
    for resource in sorted(resources, key=lambda resource: resource.name):
        yield from checks.for_vm(resource, cluster)
        yield from checks.deletions(resource, present.get(resource.name, ()), cluster)
