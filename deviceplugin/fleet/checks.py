"""`kubectl vfio doctor`: every node's findings, alike ones together, and KubeVirt's settings."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from deviceplugin.core.resources import Api, Resource
from deviceplugin.doctor import findings
from deviceplugin.doctor.findings import Finding, Severity
from deviceplugin.fleet.nodereport import Reported
from deviceplugin.kubevirt import checks
from deviceplugin.kubevirt.permits import KubeVirtSettings


class FleetFinding(Struct, frozen=True):
    finding: Finding
    """As the first of its nodes words it."""
    nodes: tuple[str, ...] = ()


def examine(fleet: Sequence[Reported], cluster: KubeVirtSettings | None) -> list[FleetFinding]:
    alike: dict[tuple[str, ...], list[tuple[str, Finding]]] = {}
    for each in fleet:
        for finding in (*_staleness(each), *each.report.findings):
            alike.setdefault(findings.gist(finding), []).append((each.node, finding))
    found = [
        FleetFinding(same[0][1], tuple(dict.fromkeys(n for n, _ in same)))
        for same in alike.values()
    ]
    if not fleet:
        problem, remedy = "no node reports its devices", "see the log of the plugin's pods"
        found.append(FleetFinding(Finding(Severity.FAULT, "stale", problem, remedy)))
    if cluster:
        found += map(FleetFinding, findings.merged(_kubevirt(fleet, cluster)))
    return sorted(found, key=lambda each: each.finding.severity is not Severity.FAULT)


def _staleness(node: Reported) -> Iterator[Finding]:
    if node.stale:
        remedy = "see `kubectl get nodes`, and the plugin's pod there"
        yield Finding(Severity.WARNING, "stale", f"the report is stale: {node.stale}", remedy)


def _kubevirt(fleet: Sequence[Reported], cluster: KubeVirtSettings) -> Iterator[Finding]:
    resources = {
        Resource(r.name, api=Api(r.api), extended=r.extended, mdev_types=r.mdev_types)
        for each in fleet
        for r in each.report.resources
    }
    present: dict[str, set[tuple[str, ...]]] = {}
    for device in (
        d for each in fleet for d in each.report.devices if "mdevType" in d and "resource" in d
    ):
        present.setdefault(device["resource"], set()).add((device["name"], device["mdevType"]))
    for resource in sorted(resources, key=lambda resource: resource.name):
        yield from checks.for_vm(resource, cluster)
        yield from checks.deletions(resource, present.get(resource.name, ()), cluster)
