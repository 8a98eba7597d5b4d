"""Whether KubeVirt has been told what it needs.

Throughout, `cluster` is KubeVirt's settings, and `patch_remedy` is the remedy of the findings that
the patch is there to mend. `permits` explains the other terms.
"""

import shlex
from collections.abc import Iterable, Iterator, Sequence

from deviceplugin.core.reasons import run
from deviceplugin.core.selection.resources import Resource
from deviceplugin.core.selection.selectors import mdev_spelling
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.doctor.findings import Finding, Severity
from deviceplugin.kubevirt import mdevtypes, permits
from deviceplugin.kubevirt.permits import KubeVirtSettings
from deviceplugin.kubevirt.supply import Supply, models_by_id, on_node

_DRA_GATES_ON_BY_DEFAULT = (1, 9)
"""The version of KubeVirt from which its feature gates for DRA are on without being listed."""
_READS_OUR_METADATA = (1, 8, 3)
"""The version from which KubeVirt looks for a claim's metadata file where we mount it."""


def cluster_remedy(file: str | None = None) -> str:
    """How a user of `kubectl vfio` applies the patch, for what is installed or for that file."""
    flag = f" --config {shlex.quote(file)}" if file else ""
    return f"run `kubectl vfio kubevirt --permit{flag}`"


def node_remedy() -> str:
    """How to apply the patch, for a command on a node. The chart may lack `cluster.enabled`."""
    by_hand = f"{run('kubevirt FILE')} on that resource, and apply the patch that it prints"
    return f"{cluster_remedy()}; without `cluster.enabled`, {by_hand}"


def examine(
    state: NodeState, everywhere: Sequence[Resource], cluster: KubeVirtSettings
) -> list[Finding]:
    """All that is wrong, as seen from one node. `everywhere` has the resources of all nodes."""
    return findings(on_node(state, everywhere), cluster, node_remedy())


def findings(supply: Supply, cluster: KubeVirtSettings, patch_remedy: str) -> list[Finding]:
    """All that is wrong with KubeVirt's settings."""
    in_use = supply.in_use()
    found: list[Finding] = []
    for resource in in_use:
        if not resource.needs_claim:
            found += _entry_faults(resource.name, cluster, patch_remedy)
    found += _gate_findings(in_use, cluster, patch_remedy)
    for resource in supply.resources():
        present = map(mdevtypes.spellings, mdevtypes.present(supply, resource.name))
        found += mdev_deletions(resource, present, cluster, patch_remedy)
    found += _rival_entries(supply, cluster)
    found += _rival_mdev_makers(supply.resources(), cluster, patch_remedy)
    if any(resource.needs_claim for resource in in_use):
        found += claim_findings(cluster)
    return found


def for_vm(
    resource: Resource, cluster: KubeVirtSettings, patch_remedy: str = cluster_remedy()
) -> list[Finding]:
    """Why KubeVirt would refuse a VM that asks for the resource."""
    if resource.needs_claim:
        refusals = claim_findings(cluster)
    else:
        refusals = _entry_faults(resource.name, cluster, patch_remedy)
    return [*refusals, *_gate_findings([resource], cluster, patch_remedy)]


def _fault(problem: str, remedy: str) -> Finding:
    return Finding(Severity.FAULT, "kubevirt", problem, remedy)


def _warning(problem: str, remedy: str) -> Finding:
    return Finding(Severity.WARNING, "kubevirt", problem, remedy)


def is_permitted(name: str, cluster: KubeVirtSettings) -> bool:
    """Whether KubeVirt lets a VM ask for the resource of this name."""
    if cluster.permitted is None:
        return True  # with no permittedHostDevices at all, KubeVirt checks nothing
    entries = (entry for of_kind in cluster.permitted.values() for entry in of_kind)
    return any(
        entry["resourceName"] == name and not permits.is_disabled(entry) for entry in entries
    )


def _entry_faults(name: str, cluster: KubeVirtSettings, patch_remedy: str) -> Iterator[Finding]:
    """The faults of a resource that has no entry, or has one that is not external."""
    if not is_permitted(name, cluster):
        yield _fault(f"{name} is not in KubeVirt's permittedHostDevices", patch_remedy)
    if any(entry["resourceName"] == name for _, entry in cluster.built_in_entries()):
        yield _fault(
            f"{name} lacks `externalResourceProvider: true`, "
            "so KubeVirt serves the same hardware under the same name",
            patch_remedy,
        )


def _gate_findings(
    resources: Sequence[Resource], cluster: KubeVirtSettings, patch_remedy: str
) -> Iterator[Finding]:
    """The findings for feature gates that the resources need, and that are or may be off."""
    remedy = patch_remedy
    if cluster.hyperconverged:
        # Its operator turns off each beta gate that it does not know, and those of DRA are such.
        remedy = (
            "a HyperConverged has no setting for it, so use `api: device-plugin`; or take it out "
            "of KubeVirt's `disabledFeatureGates` by the unsupported annotation "
            "`kubevirt.kubevirt.io/jsonpatch` on the HyperConverged"
        )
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
    patch_remedy: str = cluster_remedy(),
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
    resources: Sequence[Resource], cluster: KubeVirtSettings, patch_remedy: str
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
            # Without an entry, KubeVirt deletes the devices of a type that it no longer makes.
            remedy = "take the types of our cards out of its mediatedDevicesConfiguration"
            if not all(cluster.has_external_entry([typed]) for typed in resource.mdev_types):
                remedy = f"{patch_remedy}; only then {remedy}"
            if resource.types & kubevirt_types:
                yield _fault(problem, remedy)
            else:
                yield _warning(f"{problem}, though on different cards all is well", remedy)


def _rival_entries(supply: Supply, cluster: KubeVirtSettings) -> Iterator[Finding]:
    """A fault for each entry by which KubeVirt's plugin takes our hardware under another name."""
    our_names = dict.fromkeys(resource.name for resource in supply.in_use())
    for name in our_names:
        devices = supply.devices(name)
        for resource in supply.configured:
            if resource.name == name:
                devices += models_by_id(resource)
        for kind, entry in cluster.built_in_entries():
            rival = entry["resourceName"]
            selector = cluster.taken_by(kind, entry, devices)
            if selector is not None and rival not in our_names:
                problem = (
                    f"KubeVirt's own plugin serves {selector} as {rival}, and this plugin as {name}"
                )
                remedy = (
                    f"remove the entry {rival} from permittedHostDevices; or if VMs ask for that "
                    "name, give it to our resource, and permit that"
                )
                yield Finding(Severity.FAULT, "other-plugin", problem, remedy)


def refuses_claims(cluster: KubeVirtSettings) -> bool:
    """Whether KubeVirt looks for a VM's `hostDevices` in its lists even if they come by a claim."""
    return cluster.version[:2] == (1, 8) and cluster.permitted is not None


def claim_findings(cluster: KubeVirtSettings) -> Iterator[Finding]:
    """Why this version of KubeVirt cannot start a VM whose devices come by a claim."""
    version = cluster.version
    shown = ".".join(map(str, version))
    remedy = "upgrade KubeVirt to 1.9, or use `api: device-plugin`"
    # A HyperConverged tells only two of the numbers, and 1.8 alone may well be new enough.
    if version and version < _READS_OUR_METADATA[: len(version)]:
        yield _fault(f"KubeVirt {shown} cannot find a device that comes by our claims", remedy)
    elif refuses_claims(cluster):
        yield _warning(
            f"KubeVirt {shown} refuses a VM's `hostDevices` that come by a claim "
            "while permittedHostDevices exists, though it takes `gpus` under the gate GPUsWithDRA",
            remedy,
        )
