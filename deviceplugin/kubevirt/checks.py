"""Whether KubeVirt has been told what it needs, and what a patch will bring about."""

from collections.abc import Iterable, Iterator, Sequence

from deviceplugin.core.reasons import run
from deviceplugin.core.selection.resources import Resource
from deviceplugin.core.selection.selectors import mdev_spelling
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.doctor.findings import Finding, Severity
from deviceplugin.kubevirt import permits
from deviceplugin.kubevirt.permits import MDEV, PCI, KubeVirtSettings, is_external

_PATCH = f"{run('kubevirt FILE')} on that resource, and apply the patch that it prints"


def examine(
    state: NodeState, everywhere: Sequence[Resource], cluster: KubeVirtSettings
) -> list[Finding]:
    resources = permits.declared(state, everywhere)
    here = [pool.resource for pool in state.pools.values()]
    return [
        *(f for r in here if not r.needs_claim for f in entry_faults(r.name, cluster)),
        *gates(here, cluster),
        *_deletions(state, resources, cluster),
        *_rivals(state, cluster),
        *_makers(resources, cluster),
        *(f for r in here if r.needs_claim for f in claims(cluster)),
    ]


def for_vm(resource: Resource, cluster: KubeVirtSettings) -> list[Finding]:
    """Why KubeVirt would refuse a VM that asks for it."""
    refusals = claims(cluster) if resource.needs_claim else entry_faults(resource.name, cluster)
    return [*refusals, *gates([resource], cluster)]


def _fault(problem: str, remedy: str = _PATCH) -> Finding:
    return Finding(Severity.FAULT, "kubevirt", problem, remedy)


def is_permitted(name: str, cluster: KubeVirtSettings) -> bool:
    """With no permittedHostDevices at all, KubeVirt checks nothing."""
    entries = (entry for listed in (cluster.permitted or {}).values() for entry in listed)
    named = (e for e in entries if e.get("resourceName") == name and not e.get("disabled"))
    return cluster.permitted is None or any(named)


def entry_faults(name: str, cluster: KubeVirtSettings) -> Iterator[Finding]:
    if not is_permitted(name, cluster):
        yield _fault(f"{name} is not in KubeVirt's permittedHostDevices")
    entries = (
        e
        for kind in (PCI, MDEV, cluster.usb)
        for e in cluster.entries(kind)
        if not e.get("disabled")
    )
    if any(entry.get("resourceName") == name and not is_external(entry) for entry in entries):
        yield _fault(
            f"{name} lacks `externalResourceProvider: true`, "
            "so KubeVirt serves the same hardware under the same name"
        )


def gates(resources: Sequence[Resource], cluster: KubeVirtSettings) -> Iterator[Finding]:
    for gate in permits.gates_to_allow(resources):
        if gate.lower() in map(str.lower, cluster.disabled_gates):
            remedy = (
                "turn it on in the HyperConverged resource" if cluster.hyperconverged else _PATCH
            )
            yield _fault(f"KubeVirt's feature gate {gate} is off", remedy)
    needed = () if cluster.hyperconverged else permits.needed_gates(resources)
    for gate in (gate for gate in needed if gate not in cluster.disabled_gates):
        listed, by_default = gate in cluster.feature_gates, gate != "HostDevices"
        too_old = bool(cluster.version) and cluster.version < (1, 9)
        if not (listed or (by_default and not too_old)):
            yield _fault(f"KubeVirt's feature gate {gate} is off")
        elif not (listed or cluster.version):
            problem = (
                f"KubeVirt's feature gate {gate} is not listed; it is on by itself only from v1.9"
            )
            yield Finding(Severity.WARNING, "kubevirt", problem, _PATCH)


def deletions(
    resource: Resource, present: Iterable[Sequence[str]], cluster: KubeVirtSettings
) -> Iterator[Finding]:
    """`present` has the spellings of each type that it is known to have."""
    present = sorted(map(tuple, present))
    seen = {mdev_spelling(text) for spellings in present for text in spellings}
    named = permits.types_named(resource)
    elsewhere = (
        [typed, *(each for each in named if mdev_spelling(each) == mdev_spelling(typed))]
        for typed in resource.mdev_types
        if mdev_spelling(typed) not in seen
    )
    for spellings in (*present, *elsewhere):
        if not cluster.keeps(spellings):
            yield _fault(
                f"KubeVirt deletes the mediated devices of type {spellings[0]} ({resource.name}), "
                "even under running VMs, since no entry with `externalResourceProvider: true` "
                "names that type"
            )


def _deletions(
    state: NodeState, resources: Sequence[Resource], cluster: KubeVirtSettings
) -> Iterator[Finding]:
    for resource in resources:
        here = map(permits.spellings, permits.types_here(state, resource.name))
        yield from deletions(resource, here, cluster)


def _makers(resources: Sequence[Resource], cluster: KubeVirtSettings) -> Iterator[Finding]:
    """KubeVirt fills every card that has no mdev yet, and so races with us after each boot."""
    ours = (r for r in resources if r.prepare and r.prepare.create and r.mdev_types)
    for resource in ours if cluster.handles_mdevs and cluster.made_types else ():
        same = resource.types & set(map(mdev_spelling, cluster.made_types))
        yield Finding(
            Severity.FAULT if same else Severity.WARNING,
            "kubevirt",
            f"KubeVirt makes mediated devices ({', '.join(sorted(cluster.made_types))}), "
            f"and so does {resource.name}; on one card, each would undo the other's work",
            "take the types of our cards out of its mediatedDevicesConfiguration",
        )


def _rivals(state: NodeState, cluster: KubeVirtSettings) -> Iterator[Finding]:
    """Entries with which KubeVirt's own plugin takes our hardware under another name."""
    for name, pool in state.pools.items():
        devices = [offer.device for offer in pool.offers.values()]
        ours = {
            PCI: {d.pci_id or "" for d in devices if d.pci_id and not d.mdev},
            MDEV: {permits.spelled(permits.spellings(d.mdev)[0]) for d in devices if d.mdev},
        }
        ours[cluster.usb] = {d.usb.model for d in devices if d.usb}
        for kind, entry in ((k, e) for k in ours for e in cluster.entries(k)):
            theirs, selector = entry.get("resourceName"), cluster.selector(kind, entry)
            if kind == cluster.usb:
                selector = min(ours[kind].intersection(permits.usb_ids(entry)), default="none")
            same = (selector.lower() if kind == PCI else permits.spelled(selector)) in ours[kind]
            if (
                same
                and theirs not in state.pools
                and not (is_external(entry) or entry.get("disabled"))
            ):
                problem = (
                    f"KubeVirt's own plugin serves {selector} as {theirs}, and this plugin "
                    f"as {name}"
                )
                yield Finding(Severity.FAULT, "other-plugin", problem, f"remove the entry {theirs}")


def claims(cluster: KubeVirtSettings) -> Iterator[Finding]:
    """Whether this version can start a VM whose devices come by a claim."""
    version, remedy = cluster.version, "upgrade KubeVirt to 1.9, or use `api: device-plugin`"
    shown = ".".join(map(str, version))
    if version and version < (1, 8, 3)[: len(version)]:
        yield _fault(f"KubeVirt {shown} cannot find a device that comes by our claims", remedy)
    elif version[:2] == (1, 8) and cluster.permitted is not None:
        problem = (
            f"KubeVirt {shown} refuses a VM's `hostDevices` that come by a claim "
            "while permittedHostDevices exists"
        )
        remedy += ", or list them under `gpus` with the feature gate GPUsWithDRA"
        yield Finding(Severity.WARNING, "kubevirt", problem, remedy)


def notes(
    state: NodeState, everywhere: Sequence[Resource], before: KubeVirtSettings | None
) -> Iterator[str]:
    """What somebody should know before they apply the patch."""
    after = permits.patched(state, everywhere, before or KubeVirtSettings(False, None))
    if before is None:
        yield (
            "this replaces the lists that KubeVirt has now, which can make it refuse other VMs and "
            "delete other plugins' mediated devices, and it leaves the feature gate alone; "
            "give it the KubeVirt resource to merge with"
        )
    elif before.permitted is None and after.permitted is not None:
        yield (
            "this creates permittedHostDevices, which turns KubeVirt's check of names on for every "
            "VM: one that uses another plugin's device gets no pod until that name is listed too"
        )
    if after.manager == "HyperConverged":
        yield (
            "the HyperConverged operator owns this KubeVirt resource, and will undo the patch; run "
            "this on the output of `kubectl get hyperconverged -A -o yaml`, and patch that instead"
        )
    elif after.manager:
        yield f"{after.manager} manages this resource, and may undo the patch; change it there"
    if after.hyperconverged:
        yield f"apply it to `hyperconvergeds.{after.api_version}.hco.kubevirt.io`, in that version"
    if not everywhere:
        yield "with no --config, this has only the devices of this node"
    for resource in everywhere:
        by_uuid = any(permits.lacks_type(selector) for selector in resource.selectors)
        if (unnamed := permits.types_unnamed(state, resource)) or by_uuid:
            yield (
                f"{resource.name} does not spell its types as sysfs does, so this protects only "
                f"those of this node ({', '.join(sorted(unnamed)) or 'none'}), and KubeVirt will "
                "delete the others; give each selector its exact `mdevType`"
            )
    for finding in examine(state, everywhere, after) if before else ():
        # The patch cannot mend it where a HyperConverged has that selector in another entry.
        remedy = (
            "remove the other entry for that type" if finding.remedy == _PATCH else finding.remedy
        )
        yield f"{finding.problem}; {remedy}"
