"""What somebody should know before they apply the patch for KubeVirt."""

from collections.abc import Iterator

from deviceplugin.core.selection.selectors import Selector, wants_mdev
from deviceplugin.kubevirt import checks, mdevtypes, patching
from deviceplugin.kubevirt.permits import KubeVirtSettings
from deviceplugin.kubevirt.supply import Supply


def on_effects(
    supply: Supply, before: KubeVirtSettings | None, after: KubeVirtSettings
) -> Iterator[str]:
    """What the patch does to other VMs, what it leaves out, and what stays wrong after it."""
    yield from _on_other_vms(before, after)
    yield from _on_unspelled_types(supply)
    if before:
        # To advise the patch again would not help. It cannot protect a type whose selector a
        # HyperConverged has in another entry.
        remedy = "remove the other entry for that type, and run this again"
        for finding in checks.findings(supply, after, patch_remedy=remedy):
            yield f"{finding.problem}; {finding.remedy}"


def for_patching_by_hand(supply: Supply, before: KubeVirtSettings | None) -> Iterator[str]:
    """All the notes for somebody who applies the patch with kubectl."""
    after = patching.patched(supply, before or patching.BLANK_SETTINGS)
    yield from on_effects(supply, before, after)
    if before and patching.is_unchanged(before, after):
        yield "that resource has all of this already, so there is no need to apply it"
        return
    if after.manager == "HyperConverged":
        problem = "the HyperConverged operator owns this KubeVirt resource, and will undo the patch"
        remedy = (
            "run this on the output of `kubectl get hyperconverged -A -o yaml`, and patch that "
            "instead"
        )
        yield f"{problem}; {remedy}"
    elif after.manager:
        remedy = "merge the patch into the source of the resource instead"
        yield f"{after.manager} manages this resource, and may undo the patch; {remedy}"
    if after.hyperconverged:
        yield f"apply it to `hyperconvergeds.{after.api_version}.hco.kubevirt.io`, in that version"


def _on_other_vms(before: KubeVirtSettings | None, after: KubeVirtSettings) -> Iterator[str]:
    if before is None:
        remedy = (
            "give it the KubeVirt resource to merge with, or run `kubectl vfio kubevirt --permit`"
        )
        yield (
            "this replaces the lists that KubeVirt has now, which can make it refuse other VMs and "
            "delete other plugins' mediated devices, and it leaves the feature gate alone; "
            f"{remedy}"
        )
        return
    if before.permitted is None and after.permitted is not None:
        yield (
            "this creates permittedHostDevices, which turns KubeVirt's check of names on for every "
            "VM. That matters only if you use another device plugin, whose names then have to be "
            "listed too"
        )
    for name in patching.taken_over(before, after):
        yield (
            f"this stops KubeVirt's own plugin for {name}; its VMs keep running, but none can "
            "start until this plugin serves that name"
        )


def _on_unspelled_types(supply: Supply) -> Iterator[str]:
    """The notes on mediated devices whose types the patch knows only from the devices it saw."""
    for resource in supply.configured:
        only_seen = mdevtypes.not_configured(supply, resource)
        if only_seen or any(map(_selects_mdevs_without_type, resource.selectors)):
            remedy = "give each selector its exact `mdevType`"
            yield (
                f"{resource.name} does not spell its types as sysfs does, so this protects only "
                f"those that it saw ({', '.join(sorted(only_seen)) or 'none'}), and KubeVirt will "
                f"delete the others; {remedy}"
            )


def _selects_mdevs_without_type(selector: Selector) -> bool:
    return wants_mdev(selector) and "mdevType" not in selector
