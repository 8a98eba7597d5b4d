"""What KubeVirt must be told of our resources, and whether it has been."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct

from deviceplugin.core.nodestate import NodeState
from deviceplugin.core.reasons import run
from deviceplugin.core.resources import Api, Resource, mdev_spelling, wants_mdev
from deviceplugin.report.diagnosis import Finding, Severity

Entry = Mapping[str, Any]
PCI, MDEV = "pciHostDevices", "mediatedDevices"
_GATES = {Api.DEVICE_PLUGIN: "HostDevices", Api.DRA: "HostDevicesWithDRA"}
_NO_SUCH_ID = "ffff:ffff"
"""KubeVirt demands a selector, though for an external provider it never uses it."""


class Cluster(Struct, frozen=True):
    """A KubeVirt resource, or OpenShift's HyperConverged, which owns one and sets its gates."""

    hyperconverged: bool
    permitted: Mapping[str, Sequence[Entry]] | None
    feature_gates: Sequence[str] = ()
    disabled_gates: Sequence[str] = ()

    def selector_key(self, kind: str) -> str:
        if kind == MDEV:
            return "mdevNameSelector"
        return "pciDeviceSelector" if self.hyperconverged else "pciVendorSelector"

    def entries(self, kind: str) -> Sequence[Entry]:
        return (self.permitted or {}).get(kind, ())


def patch(
    state: NodeState, elsewhere: Iterable[Resource], existing: Cluster | None
) -> dict[str, Any]:
    cluster = existing or Cluster(False, None)
    resources = {r.name: r for r in (*elsewhere, *(p.resource for p in state.pools.values()))}
    permitted = {
        kind: [entry for entry in entries if entry.get("resourceName") not in resources]
        for kind, entries in (cluster.permitted or {}).items()
    }
    for name, resource in resources.items():
        if resource.api is Api.DEVICE_PLUGIN:  # KubeVirt does not check what comes by a claim
            kind, selectors = _selectors(resource, state)
            key = cluster.selector_key(kind)
            earlier = {
                str(e.get(key)) for e in cluster.entries(kind) if e.get("resourceName") == name
            }
            fallback = _NO_SUCH_ID if kind == PCI else name.partition("/")[2]
            permitted.setdefault(kind, []).extend(
                {key: selector, "resourceName": name, "externalResourceProvider": True}
                for selector in sorted(selectors or earlier or {fallback})
            )
    settings: dict[str, Any] = {"permittedHostDevices": permitted}
    if cluster.hyperconverged:
        return {"spec": settings}
    if existing:
        needed = _needed_gates(resources.values())
        developer = {"featureGates": list(dict.fromkeys([*cluster.feature_gates, *needed]))}
        if cluster.disabled_gates:
            developer["disabledFeatureGates"] = [
                g for g in cluster.disabled_gates if g not in needed
            ]
        settings["developerConfiguration"] = developer
    return {"spec": {"configuration": settings}}


def _needed_gates(resources: Iterable[Resource]) -> list[str]:
    return sorted({_GATES[Api.DEVICE_PLUGIN], *(_GATES[resource.api] for resource in resources)})


def _selectors(resource: Resource, state: NodeState) -> tuple[str, set[str]]:
    pool = state.pools.get(resource.name)
    devices = [offer.device for offer in pool.offers.values()] if pool else []
    if any(device.mdev for device in devices) or any(map(wants_mdev, resource.selectors)):
        return MDEV, {d.mdev.name or d.mdev.directory for d in devices if d.mdev}
    configured = (pci_id for selector in resource.selectors for pci_id in selector.get("id", ()))
    return PCI, {*configured, *(device.pci_id for device in devices if device.pci_id)}


def examine(state: NodeState, cluster: Cluster) -> list[Finding]:
    remedy = f"{run('kubevirt FILE')} on that file, and apply the patch that it prints"
    problems = []
    resources = [pool.resource for pool in state.pools.values()]
    for resource in (r for r in resources if r.api is Api.DEVICE_PLUGIN):
        listed = (entry for kind in (PCI, MDEV) for entry in cluster.entries(kind))
        entries = [entry for entry in listed if entry.get("resourceName") == resource.name]
        # With no permittedHostDevices at all, KubeVirt checks nothing.
        if cluster.permitted is not None and not any(not e.get("disabled") for e in entries):
            problems.append(f"{resource.name} is not in KubeVirt's permittedHostDevices")
        if any(entry.get("externalResourceProvider") is not True for entry in entries):
            problems.append(
                f"{resource.name} lacks `externalResourceProvider: true`, "
                "so KubeVirt serves the same hardware under the same name"
            )
    found = [Finding(Severity.FAULT, "kubevirt", problem, remedy) for problem in problems]
    for gate in () if cluster.hyperconverged else _needed_gates(resources):
        if gate in cluster.disabled_gates or (
            gate == "HostDevices" and gate not in cluster.feature_gates
        ):
            found.append(
                Finding(
                    Severity.FAULT, "kubevirt", f"KubeVirt's feature gate {gate} is off", remedy
                )
            )
        elif gate not in cluster.feature_gates:
            problem = (
                f"KubeVirt's feature gate {gate} is not listed; it is on by itself only from v1.9"
            )
            found.append(Finding(Severity.WARNING, "kubevirt", problem, remedy))
    return [*found, *rivals(state, cluster)]


def rivals(state: NodeState, cluster: Cluster) -> Iterator[Finding]:
    """Entries with which KubeVirt's own plugin takes our hardware under another name."""
    for name, pool in state.pools.items():
        kind, selectors = _selectors(pool.resource, state)
        for entry in cluster.entries(kind):
            theirs, selector = entry.get("resourceName"), str(entry.get(cluster.selector_key(kind)))
            built_in = not (entry.get("externalResourceProvider") or entry.get("disabled"))
            same = mdev_spelling(selector) in map(mdev_spelling, selectors)
            if built_in and same and theirs not in state.pools:
                problem = f"KubeVirt's own plugin serves {selector} as {theirs}, and we as {name}"
                yield Finding(Severity.FAULT, "other-plugin", problem, f"remove the entry {theirs}")
