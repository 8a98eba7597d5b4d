"""Whether KubeVirt has been told what it needs, and what a patch will bring about.

Throughout, `cluster` is KubeVirt's settings, and `everywhere` has the resources that the
configuration declares for all nodes. `permits` explains the other terms.
"""

from collections.abc import Iterable, Iterator, Sequence

from deviceplugin.core.devices.device import Device
from deviceplugin.core.reasons import run
from deviceplugin.core.selection.resources import Resource
from deviceplugin.core.selection.selectors import Selector, mdev_spelling, wants_mdev
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.doctor.findings import Finding, Severity
from deviceplugin.kubevirt import mdevtypes, permits
from deviceplugin.kubevirt.permits import MDEV, PCI, Entry, KubeVirtSettings

_APPLY_THE_PATCH = f"{run('kubevirt FILE')} on that resource, and apply the patch that it prints"
_DRA_GATES_ON_BY_DEFAULT = (1, 9)
"""The version of KubeVirt from which its feature gates for DRA are on without being listed."""
_READS_OUR_METADATA = (1, 8, 3)
"""The version from which KubeVirt looks for a claim's metadata file where we mount it."""


def examine(
    state: NodeState,
    everywhere: Sequence[Resource],
    cluster: KubeVirtSettings,
    patch_remedy: str = _APPLY_THE_PATCH,
) -> list[Finding]:
    """All that is wrong with KubeVirt's settings, as seen from this node.

    `patch_remedy` is the remedy of the findings that the patch is there to mend.
    """
    declared = permits.declared(state, everywhere)
    here = [pool.resource for pool in state.pools.values()]
    findings: list[Finding] = []
    for resource in here:
        if not resource.needs_claim:
            findings += _entry_faults(resource.name, cluster, patch_remedy)
    findings += _gate_findings(here, cluster, patch_remedy)
    for resource in declared:
        present = map(mdevtypes.spellings, mdevtypes.on_this_node(state, resource.name))
        findings += mdev_deletions(resource, present, cluster, patch_remedy)
    findings += _rival_entries(state, cluster)
    findings += _rival_mdev_makers(declared, cluster)
    for resource in here:
        if resource.needs_claim:
            findings += claim_findings(cluster)
    return findings


def for_vm(resource: Resource, cluster: KubeVirtSettings) -> list[Finding]:
    """Why KubeVirt would refuse a VM that asks for the resource."""
    if resource.needs_claim:
        refusals = claim_findings(cluster)
    else:
        refusals = _entry_faults(resource.name, cluster, _APPLY_THE_PATCH)
    return [*refusals, *_gate_findings([resource], cluster, _APPLY_THE_PATCH)]


def _fault(problem: str, remedy: str) -> Finding:
    return Finding(Severity.FAULT, "kubevirt", problem, remedy)


def _warning(problem: str, remedy: str) -> Finding:
    return Finding(Severity.WARNING, "kubevirt", problem, remedy)


def is_permitted(name: str, cluster: KubeVirtSettings) -> bool:
    """Whether KubeVirt lets a VM ask for the resource of this name."""
    if cluster.permitted is None:
        return True  # with no permittedHostDevices at all, KubeVirt checks nothing
    entries = _entries_named(name, cluster.permitted.keys(), cluster)
    return any(not permits.is_disabled(entry) for entry in entries)


def _entries_named(name: str, kinds: Iterable[str], cluster: KubeVirtSettings) -> list[Entry]:
    entries = (entry for kind in kinds for entry in cluster.entries(kind))
    return [entry for entry in entries if entry.get("resourceName") == name]


def _entry_faults(name: str, cluster: KubeVirtSettings, patch_remedy: str) -> Iterator[Finding]:
    """The faults of a resource that has no entry, or has one that is not external."""
    if not is_permitted(name, cluster):
        yield _fault(f"{name} is not in KubeVirt's permittedHostDevices", patch_remedy)
    entries = _entries_named(name, (PCI, MDEV, cluster.usb), cluster)
    if any(map(permits.is_built_in, entries)):
        yield _fault(
            f"{name} lacks `externalResourceProvider: true`, "
            "so KubeVirt serves the same hardware under the same name",
            patch_remedy,
        )


def _gate_findings(
    resources: Sequence[Resource], cluster: KubeVirtSettings, patch_remedy: str
) -> Iterator[Finding]:
    """The findings for feature gates that the resources need, and that are or may be off."""
    remedy = "turn it on in the HyperConverged resource" if cluster.hyperconverged else patch_remedy
    disabled = {gate.lower() for gate in cluster.disabled_gates}
    for gate in permits.gates_to_allow(resources):
        if gate.lower() in disabled:
            yield _fault(f"KubeVirt's feature gate {gate} is off", remedy)
    if cluster.hyperconverged:
        return  # its operator lists the gates for KubeVirt

    for gate in permits.needed_gates(resources):
        if gate in cluster.feature_gates or gate in cluster.disabled_gates:
            continue  # it is on, or has been reported above
        is_too_old = bool(cluster.version) and cluster.version < _DRA_GATES_ON_BY_DEFAULT
        if gate == permits.HOST_DEVICES_GATE or is_too_old:
            yield _fault(f"KubeVirt's feature gate {gate} is off", patch_remedy)
        elif not cluster.version:
            yield _warning(
                f"KubeVirt's feature gate {gate} is not listed; it is on by itself only from v1.9",
                patch_remedy,
            )


def mdev_deletions(
    resource: Resource,
    present: Iterable[Sequence[str]],
    cluster: KubeVirtSettings,
    patch_remedy: str = _APPLY_THE_PATCH,
) -> Iterator[Finding]:
    """A fault for each of a resource's mdev types whose devices KubeVirt deletes.

    `present` has the spellings in sysfs of each type that the resource is known to have.
    """
    for spellings in _spellings_by_type(resource, present):
        if not cluster.keeps(spellings):
            yield _fault(
                f"KubeVirt deletes the mediated devices of type {spellings[0]} ({resource.name}), "
                "even under running VMs, since no entry with `externalResourceProvider: true` "
                "names that type",
                patch_remedy,
            )


def _spellings_by_type(
    resource: Resource, present: Iterable[Sequence[str]]
) -> list[tuple[str, ...]]:
    """The spellings of each of a resource's types: from sysfs, or else from the configuration."""
    types = sorted(map(tuple, present))
    seen = {mdev_spelling(text) for spellings in types for text in spellings}
    configured = mdevtypes.configured(resource)
    for typed in resource.mdev_types:
        if mdev_spelling(typed) not in seen:
            alike = (text for text in configured if mdev_spelling(text) == mdev_spelling(typed))
            types.append((typed, *alike))
    return types


def _rival_mdev_makers(
    resources: Sequence[Resource], cluster: KubeVirtSettings
) -> Iterator[Finding]:
    """A finding for each resource that makes mediated devices, if KubeVirt makes some too.

    KubeVirt fills every card that has no mdev yet, and so races with us after each boot.
    """
    if not (cluster.handles_mdevs and cluster.made_types):
        return
    kubevirt_types = set(map(mdev_spelling, cluster.made_types))
    for resource in resources:
        if resource.prepare and resource.prepare.create and resource.mdev_types:
            problem = (
                f"KubeVirt makes mediated devices ({', '.join(sorted(cluster.made_types))}), "
                f"and so does {resource.name}; on one card, each would undo the other's work"
            )
            remedy = "take the types of our cards out of its mediatedDevicesConfiguration"
            if resource.types & kubevirt_types:
                yield _fault(problem, remedy)
            else:
                yield _warning(problem, remedy)


def _rival_entries(state: NodeState, cluster: KubeVirtSettings) -> Iterator[Finding]:
    """A fault for each entry by which KubeVirt's plugin takes our hardware under another name."""
    for name, pool in state.pools.items():
        devices = [offer.device for offer in pool.offers.values()]
        for kind, ours in _selectors_matching(devices, cluster).items():
            for entry in filter(permits.is_built_in, cluster.entries(kind)):
                rival = entry.get("resourceName")
                selector = _selector_among(ours, kind, entry, cluster)
                if selector is not None and rival not in state.pools:
                    problem = (
                        f"KubeVirt's own plugin serves {selector} as {rival}, and this plugin "
                        f"as {name}"
                    )
                    remedy = f"remove the entry {rival}"
                    yield Finding(Severity.FAULT, "other-plugin", problem, remedy)


def _selectors_matching(
    devices: Sequence[Device], cluster: KubeVirtSettings
) -> dict[str, set[str]]:
    """The selectors by which KubeVirt would take one of these devices, for each of its lists."""
    mdev_names = (mdevtypes.spellings(device.mdev)[0] for device in devices if device.mdev)
    return {
        PCI: {device.pci_id for device in devices if device.pci_id and not device.mdev},
        MDEV: set(map(mdevtypes.as_compared, mdev_names)),
        cluster.usb: {device.usb.model for device in devices if device.usb},
    }


def _selector_among(
    ours: set[str], kind: str, entry: Entry, cluster: KubeVirtSettings
) -> str | None:
    """The entry's selector if it is one of `ours`, and otherwise None."""
    if kind == cluster.usb:
        return min(ours.intersection(permits.usb_ids(entry)), default=None)
    selector = cluster.selector(kind, entry)
    return selector if permits.as_compared(kind, selector) in ours else None


def claim_findings(cluster: KubeVirtSettings) -> Iterator[Finding]:
    """Why this version of KubeVirt cannot start a VM whose devices come by a claim."""
    version = cluster.version
    shown = ".".join(map(str, version))
    remedy = "upgrade KubeVirt to 1.9, or use `api: device-plugin`"
    # A HyperConverged tells only two of the numbers, and 1.8 alone may well be new enough.
    if version and version < _READS_OUR_METADATA[: len(version)]:
        yield _fault(f"KubeVirt {shown} cannot find a device that comes by our claims", remedy)
    elif version[:2] == (1, 8) and cluster.permitted is not None:
        yield _warning(
            f"KubeVirt {shown} refuses a VM's `hostDevices` that come by a claim "
            "while permittedHostDevices exists",
            f"{remedy}, or list them under `gpus` with the feature gate GPUsWithDRA",
        )


def patch_notes(
    state: NodeState, everywhere: Sequence[Resource], before: KubeVirtSettings | None
) -> Iterator[str]:
    """What somebody should know before they apply the patch to the settings `before`."""
    after = permits.patched(state, everywhere, before or permits.BLANK_SETTINGS)
    yield from _notes_on_other_vms(before, after)
    yield from _notes_on_where_to_apply(after)
    yield from _notes_on_what_is_left_out(state, everywhere)
    if before:
        yield from _notes_on_what_stays_wrong(state, everywhere, after)


def _notes_on_other_vms(before: KubeVirtSettings | None, after: KubeVirtSettings) -> Iterator[str]:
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


def _notes_on_where_to_apply(after: KubeVirtSettings) -> Iterator[str]:
    if after.manager == "HyperConverged":
        yield (
            "the HyperConverged operator owns this KubeVirt resource, and will undo the patch; run "
            "this on the output of `kubectl get hyperconverged -A -o yaml`, and patch that instead"
        )
    elif after.manager:
        yield f"{after.manager} manages this resource, and may undo the patch; change it there"
    if after.hyperconverged:
        yield f"apply it to `hyperconvergeds.{after.api_version}.hco.kubevirt.io`, in that version"


def _notes_on_what_is_left_out(state: NodeState, everywhere: Sequence[Resource]) -> Iterator[str]:
    """The notes on devices of other nodes that the patch cannot know of."""
    if not everywhere:
        yield "with no --config, this has only the devices of this node"
    for resource in everywhere:
        only_here = mdevtypes.not_configured(state, resource)
        if only_here or any(map(_selects_mdevs_without_type, resource.selectors)):
            yield (
                f"{resource.name} does not spell its types as sysfs does, so this protects only "
                f"those of this node ({', '.join(sorted(only_here)) or 'none'}), and KubeVirt will "
                "delete the others; give each selector its exact `mdevType`"
            )


def _selects_mdevs_without_type(selector: Selector) -> bool:
    return wants_mdev(selector) and "mdevType" not in selector


def _notes_on_what_stays_wrong(
    state: NodeState, everywhere: Sequence[Resource], after: KubeVirtSettings
) -> Iterator[str]:
    """The findings that are left after the patch."""
    # To advise the patch again would not help. It cannot protect a type whose selector a
    # HyperConverged has in another entry.
    remedy = "remove the other entry for that type"
    for finding in examine(state, everywhere, after, patch_remedy=remedy):
        yield f"{finding.problem}; {finding.remedy}"
