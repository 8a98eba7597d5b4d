"""Finds selectors that can never get a device, since an earlier resource takes all they match.

It goes by the configuration alone, and looks at no host. To compare every pair of selectors would
be slow, so the earlier ones are indexed by the values of one of their keys.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

from deviceplugin.core.selection.resources import Resource
from deviceplugin.core.selection.selectors import (
    DEVICE_PART,
    VENDOR_PART,
    Selector,
    wants_mdev,
    wants_usb,
)

_MOST_TELLING_FIRST = ("serial", "path", "address", "parent", "mdevType", "vgpuType", "id")
"""A selector is indexed by the first of these keys that it has, as few others share that value."""
_MAX_COMPARED = 64
"""A selector is compared with no more than this many earlier ones."""
_MAX_VALUES_SHOWN = 8

_Index = dict[tuple[str, str], list[tuple[Resource, Selector]]]
"""The selectors of the earlier resources, by a key and one of its values."""


def find(resources: Sequence[Resource]) -> Iterator[tuple[str, str]]:
    """A problem and its remedy for each useless selector, and each serial that is named twice."""
    earlier: _Index = {}
    first_with_serial: dict[str, Resource] = {}
    for resource in resources:
        if resource.is_on_demand:
            continue  # such resources are meant to name the same cards
        for selector in resource.selectors:
            if first := _taken_by(selector, resource, earlier):
                problem = (
                    f"a selector of {resource.name} ({text(selector)}) gets nothing, since "
                    f"{first.name} comes first and selects all of that"
                )
                yield problem, f"put {resource.name} first, or give {first.name} an `exclude`"
                continue
            for serial in sorted(selector.get("serial", ())):
                other = first_with_serial.setdefault(serial, resource)
                if other.name != resource.name:
                    problem = f"{other.name} and {resource.name} both name the serial {serial}"
                    yield problem, "keep it under one of them"
        if not resource.exclude:  # or it may leave some devices to a later resource
            _add_to_index(earlier, resource)


def text(selector: Selector) -> str:
    """The selector as a message shows it, with only the first few values of each key."""
    parts = []
    for key, values in selector.items():
        shown = sorted(values)[:_MAX_VALUES_SHOWN]
        parts.append(f"{key}: {', '.join(shown)}")
    return "; ".join(parts)


def _add_to_index(index: _Index, resource: Resource) -> None:
    for selector in resource.selectors:
        key = next((key for key in _MOST_TELLING_FIRST if key in selector), min(selector))
        for value in selector[key]:
            index.setdefault((key, value), []).append((resource, selector))


def _taken_by(selector: Selector, resource: Resource, earlier: _Index) -> Resource | None:
    """An earlier resource that takes all that this selector of `resource` matches."""
    narrow = _with_implied(selector)
    # A selector that covers this one allows all its values, so any one value of a key finds it.
    candidates = (
        candidate
        for key, values in narrow.items()
        for candidate in earlier.get((key, min(values)), ())
    )
    for other, wide in islice(candidates, _MAX_COMPARED):
        if _covers(wide, narrow) and _is_on_all_nodes_of(other, resource):
            return other
    return None


def _with_implied(selector: Selector) -> Selector:
    """The selector, with the `vendor` and `device` that follow from its `id`."""
    pci_ids = selector.get("id")
    if not pci_ids:
        return selector
    return {
        "vendor": frozenset(pci_id[VENDOR_PART] for pci_id in pci_ids),
        "device": frozenset(pci_id[DEVICE_PART] for pci_id in pci_ids),
        **selector,
    }


def _covers(wide: Selector, narrow: Selector) -> bool:
    """Whether `wide` picks every device that `narrow` does."""
    same_kind = wants_mdev(wide) == wants_mdev(narrow) and wants_usb(wide) == wants_usb(narrow)
    return same_kind and all(key in narrow and narrow[key] <= wide[key] for key in wide)


def _is_on_all_nodes_of(first: Resource, later: Resource) -> bool:
    """Whether every node that serves `later` is sure to serve `first` too."""
    by_name = "*" in first.nodes or set(later.nodes) <= set(first.nodes)
    return by_name and set(first.node_selector) <= set(later.node_selector)
