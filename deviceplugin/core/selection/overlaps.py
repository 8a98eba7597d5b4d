"""Selectors that can never get a device, since an earlier resource takes all that they match."""

from collections.abc import Iterator, Sequence
from itertools import islice

from deviceplugin.core.selection.resources import Resource
from deviceplugin.core.selection.selectors import Selector, wants_mdev, wants_usb

_MOST_TELLING_FIRST = ("serial", "path", "address", "parent", "mdevType", "vgpuType", "id")
_MAX_COMPARED = 64


def find(resources: Sequence[Resource]) -> Iterator[tuple[str, str]]:
    """Each problem, with its remedy."""
    earlier: dict[tuple[str, str], list[tuple[Resource, Selector]]] = {}
    serials: dict[str, Resource] = {}
    for resource in resources:
        for selector in resource.selectors:
            narrow = _with_implied(selector)
            alike = (
                e for key, values in narrow.items() for e in earlier.get((key, min(values)), ())
            )
            rivals = (r for r, s in islice(alike, _MAX_COMPARED) if _covers(s, narrow))
            if first := next((r for r in rivals if _is_on_all_nodes_of(r, resource)), None):
                yield (
                    f"a selector of {resource.name} ({text(selector)}) gets nothing, since "
                    f"{first.name} comes first and selects all of that",
                    f"put {resource.name} first, or give {first.name} an `exclude`",
                )
            for serial in () if first else sorted(selector.get("serial", ())):
                if (other := serials.setdefault(serial, resource)).name != resource.name:
                    problem = f"{other.name} and {resource.name} both name the serial {serial}"
                    yield problem, "keep it under one of them"
        for selector in () if resource.exclude else resource.selectors:
            key = next((key for key in _MOST_TELLING_FIRST if key in selector), min(selector))
            for value in selector[key]:
                earlier.setdefault((key, value), []).append((resource, selector))


def text(selector: Selector) -> str:
    return "; ".join(f"{key}: {', '.join(sorted(values)[:8])}" for key, values in selector.items())


def _with_implied(selector: Selector) -> Selector:
    if not (ids := selector.get("id")):
        return selector
    halves = {"vendor": frozenset(i[:4] for i in ids), "device": frozenset(i[5:] for i in ids)}
    return {**halves, **selector}


def _covers(wide: Selector, narrow: Selector) -> bool:
    same_kind = wants_mdev(wide) == wants_mdev(narrow) and wants_usb(wide) == wants_usb(narrow)
    return same_kind and all(key in narrow and narrow[key] <= wide[key] for key in wide)


def _is_on_all_nodes_of(first: Resource, later: Resource) -> bool:
    by_name = "*" in first.nodes or set(later.nodes) <= set(first.nodes)
    return by_name and set(first.node_selector) <= set(later.node_selector)
