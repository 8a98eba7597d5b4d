"""The patch that lets KubeVirt use our resources. `permits` explains the terms.

A patch replaces whole lists, so ours repeats the entries of other names. Two quirks shape it:

- KubeVirt deletes every mdev whose type no external entry names, even under a running VM. So the
  patch names each type that we serve, and never drops an external entry for a type.
- A HyperConverged resource, which owns a KubeVirt resource and is patched in its place, allows
  each selector only once.
"""

import itertools
import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core.selection.resources import Resource
from deviceplugin.core.selection.selectors import wants_mdev
from deviceplugin.kubevirt import checks, mdevtypes, permits
from deviceplugin.kubevirt.permits import MDEV, NO_SUCH_VENDOR, PCI, Entry, KubeVirtSettings
from deviceplugin.kubevirt.supply import Supply

BLANK_SETTINGS = KubeVirtSettings(hyperconverged=False, permitted=None)
"""What a patch starts from if the user has not given us the resource as it is."""
_MAX_ID_COMBINATIONS = 64
"""The most PCI IDs that are made from the `vendor` and `device` lists of one of our selectors."""


class _WantedEntries(Struct, frozen=True):
    """The external entries that one of our resources needs in one list."""

    kind: str
    selectors: set[str]


def patch(
    supply: Supply, existing: KubeVirtSettings | None, also: Iterable[str] = ()
) -> dict[str, Any]:
    """The merge patch for KubeVirt's resource. `also` has other plugins' names to permit.

    Without the `existing` settings, it leaves the feature gates alone: it would drop the others.
    """
    after = patched(supply, existing or BLANK_SETTINGS, also)
    settings: dict[str, Any] = {}
    if after.permitted is not None:
        settings["permittedHostDevices"] = after.permitted
    if after.hyperconverged:
        if after.api_version == "v1beta1":
            return {"spec": settings}
        return {"spec": {"virtualization": settings}}
    if existing:
        gates = {"featureGates": after.feature_gates}
        if existing.disabled_gates:
            gates["disabledFeatureGates"] = after.disabled_gates
        settings["developerConfiguration"] = gates
    return {"spec": {"configuration": settings}}


def patched(
    supply: Supply, cluster: KubeVirtSettings, also: Iterable[str] = ()
) -> KubeVirtSettings:
    """KubeVirt's settings as they will be after the patch."""
    resources = supply.resources()
    feature_gates = dict.fromkeys([*cluster.feature_gates, *permits.needed_gates(resources)])
    # Letter case is ignored, as it is where `checks` looks for a gate that is off.
    gates = [] if cluster.hyperconverged else permits.gates_to_allow(resources)
    allowed = set(map(str.lower, gates))
    after = replace(
        cluster,
        permitted=_patched_lists(supply, cluster),
        feature_gates=list(feature_gates),
        disabled_gates=[gate for gate in cluster.disabled_gates if gate.lower() not in allowed],
    )
    for name in also:
        after = _with_name(name, after)
    return after


def is_unchanged(before: KubeVirtSettings, after: KubeVirtSettings) -> bool:
    """Whether a patch does nothing, or no more than move our entries to the ends of their lists."""

    def entries(settings: KubeVirtSettings) -> list[str]:
        lists = (settings.permitted or {}).items()
        pairs = ((kind, entry) for kind, of_kind in lists for entry in of_kind)
        return sorted(json.dumps(pair, sort_keys=True) for pair in pairs)

    def gates(settings: KubeVirtSettings) -> tuple[set[str], set[str]]:
        return set(settings.feature_gates), set(settings.disabled_gates)

    # The patch for a HyperConverged has no gates.
    has_its_gates = before.hyperconverged or gates(before) == gates(after)
    return has_its_gates and entries(before) == entries(after)


def taken_over(before: KubeVirtSettings, after: KubeVirtSettings) -> list[str]:
    """The names that KubeVirt's own plugin serves before a patch, and not after it."""

    def built_in(settings: KubeVirtSettings) -> set[str]:
        return {entry["resourceName"] for _, entry in settings.built_in_entries()}

    return sorted(built_in(before) - built_in(after))


def _with_name(name: str, cluster: KubeVirtSettings) -> KubeVirtSettings:
    """The settings with another plugin's name permitted. Any list will do for any device."""
    if cluster.permitted is None or checks.is_permitted(name, cluster):
        return cluster
    others = cluster.entries(PCI)
    selector = _placeholder(PCI, {cluster.selector(PCI, entry) for entry in others})
    entry = {cluster.selector_key(PCI): selector, **_external(name)}
    return replace(cluster, permitted={**cluster.permitted, PCI: [*others, entry]})


def _external(name: str) -> Entry:
    return {"resourceName": name, "externalResourceProvider": True}


def _patched_lists(supply: Supply, cluster: KubeVirtSettings) -> dict[str, list[Entry]] | None:
    """`permittedHostDevices` as it will be after the patch."""
    resources = supply.resources()
    # The selectors by kind and name. A name can be declared several times, for different nodes.
    wanted: dict[tuple[str, str], set[str]] = {}
    for resource in resources:
        if needs := _wanted_entries(resource, supply, cluster):
            wanted.setdefault((needs.kind, resource.name), set()).update(needs.selectors)
    if not wanted and cluster.permitted is None:
        return None  # empty lists would turn KubeVirt's check of names on for nothing

    our_names = {resource.name for resource in resources}
    permitted = {
        kind: [entry for entry in entries if not _is_replaced(kind, entry, wanted, our_names)]
        for kind, entries in (cluster.permitted or {}).items()
    }
    for (kind, name), selectors in wanted.items():
        entries = permitted.setdefault(kind, [])
        external = _external(name)
        if kind == cluster.usb:
            entries.append(external)  # an external USB entry needs no selectors
        else:
            for selector in _usable_selectors(kind, selectors, entries, cluster):
                entries.append({cluster.selector_key(kind): selector, **external})
    return permitted


def _wanted_entries(
    resource: Resource, supply: Supply, cluster: KubeVirtSettings
) -> _WantedEntries | None:
    """The list in which a resource belongs, with its selectors. None if it needs no entry."""
    devices = supply.devices(resource.name)
    if resource.is_usb or any(device.usb for device in devices):
        return _WantedEntries(cluster.usb, set())
    selects_mdevs = resource.mdev_types or any(map(wants_mdev, resource.selectors))
    if selects_mdevs or any(device.mdev for device in devices):
        return _WantedEntries(MDEV, _mdev_selectors(resource, supply, cluster))
    if resource.needs_claim:
        return None  # KubeVirt does not check what comes by a claim
    if resource.selectors:
        pci_ids = set(_configured_pci_ids(resource))
    else:  # with no configuration, a resource is made from its devices
        pci_ids = {device.pci_id for device in devices if device.pci_id}
    return _WantedEntries(PCI, pci_ids or _existing_selectors(PCI, resource, cluster))


def _mdev_selectors(resource: Resource, supply: Supply, cluster: KubeVirtSettings) -> set[str]:
    """A single spelling of each of a resource's types. Those already in KubeVirt stay."""
    existing = sorted(_existing_selectors(MDEV, resource, cluster))
    spellings = {mdevtypes.as_compared(spelling): spelling for spelling in existing}
    ours = mdevtypes.configured(resource) | mdevtypes.not_configured(supply, resource)
    for spelling in sorted(ours):
        spellings.setdefault(mdevtypes.as_compared(spelling), spelling)
    return set(spellings.values())


def _existing_selectors(kind: str, resource: Resource, cluster: KubeVirtSettings) -> set[str]:
    """The selectors that one of KubeVirt's lists already has under the resource's name."""
    named = (entry for entry in cluster.entries(kind) if entry.get("resourceName") == resource.name)
    return {cluster.selector(kind, entry) for entry in named} - {""}


def _configured_pci_ids(resource: Resource) -> Iterator[str]:
    """The PCI IDs that a resource's selectors give, as `id` or as `vendor` with `device`."""
    for selector in resource.selectors:
        yield from selector.get("id", ())
        pairs = itertools.product(selector.get("vendor", ()), selector.get("device", ()))
        for vendor, device in itertools.islice(pairs, _MAX_ID_COMBINATIONS):
            yield f"{vendor}:{device}"


def _is_replaced(
    kind: str, entry: Entry, wanted: Collection[tuple[str, str]], our_names: Collection[str]
) -> bool:
    """Whether the patch drops an existing entry, in favour of those that it writes itself."""
    name = entry.get("resourceName")
    if (kind, name) in wanted:
        return True
    # One of our names is in a list where it no longer belongs.
    keeps_mdevs_alive = kind == MDEV and permits.is_external(entry)
    return name in our_names and not keeps_mdevs_alive


def _usable_selectors(
    kind: str, wanted: Iterable[str], others: Iterable[Entry], cluster: KubeVirtSettings
) -> list[str]:
    """The selectors for a resource's entries, in a list that has the `others`. Never empty."""
    taken: set[str] = set()
    if cluster.hyperconverged:  # which allows each selector only once
        taken = {cluster.selector(kind, entry) for entry in others}
    usable = []
    for selector in sorted(wanted):
        spelling = _free_spelling(kind, selector, taken)
        if spelling is not None and spelling not in usable:
            usable.append(spelling)
    return usable or [_placeholder(kind, taken)]


def _free_spelling(kind: str, selector: str, taken: Collection[str]) -> str | None:
    """A spelling of the selector that is not taken. In an mdev type, a space and `_` are alike."""
    spellings = [selector]
    if kind == MDEV:
        spellings += [mdevtypes.as_compared(selector), selector.replace("_", " ")]
    return next((spelling for spelling in spellings if spelling not in taken), None)


def _placeholder(kind: str, taken: Collection[str]) -> str:
    """A selector that matches no device and is not taken, for an entry that has no real one."""
    template = "no-such-type-{:x}" if kind == MDEV else NO_SUCH_VENDOR + ":{:04x}"
    candidates = (template.format(number) for number in range(0xFFFF, 0, -1))
    return next(candidate for candidate in candidates if candidate not in taken)
