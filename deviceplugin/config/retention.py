"""Finds settings of retention that are valid, but may not do what their author expects.

Only a host can tell whether an ID is that of a drive. So these are warnings for `validate`, while
`doctor` names the very devices.
"""

from collections.abc import Iterator, Sequence

from deviceplugin.config.scalars import is_glob
from deviceplugin.core.devices.device import STORAGE_CLASSES
from deviceplugin.core.selection import overlaps
from deviceplugin.core.selection.resources import Policy, Resource
from deviceplugin.core.selection.selectors import Selector, wants_mdev

_NVME_CLASS = "0108"


def warnings(resources: Sequence[Resource]) -> Iterator[tuple[str, str]]:
    """A problem and its remedy for each selector that `retainFor` or `erase` cannot serve."""
    for resource in resources:
        for selector in resource.selectors:
            subject = f"a selector of {resource.name} ({overlaps.text(selector)})"
            if _may_leave_drives_withheld(resource, selector):
                problem = (
                    f"{subject} names no device singly, so if it selects a new drive or storage "
                    "controller, that stays withheld in spite of `retainFor`"
                )
                remedy = "add each one's `path` or `serial` to the selector"
                yield problem, remedy
            if resource.reclaim_policy is Policy.ERASE and not _may_be_of(selector, [_NVME_CLASS]):
                problem = f"{subject} selects no NVMe drive, and we can erase nothing else"
                remedy = "take `reclaimPolicy: erase` out, or give that selector its own resource"
                yield problem, remedy


def _may_leave_drives_withheld(resource: Resource, selector: Selector) -> bool:
    if not resource.retain_for or resource.reclaim_policy is Policy.REUSE:
        return False
    return _may_be_of(selector, STORAGE_CLASSES) and not _names_singly(selector)


def _names_singly(selector: Selector) -> bool:
    """What `Resource.singles_out` will say of its devices, unless they share a serial."""
    if not selector.keys().isdisjoint(("path", "usbPort", "serial")):
        return True
    return "address" in selector and not any(map(is_glob, selector["address"]))


def _may_be_of(selector: Selector, classes: Sequence[str]) -> bool:
    """Whether the selector may pick a device whose PCI class begins like one of these."""
    if wants_mdev(selector) or "vgpuType" in selector:
        return False
    return "class" not in selector or any(
        code.startswith(prefix) or prefix.startswith(code)
        for code in selector["class"]
        for prefix in classes
    )
