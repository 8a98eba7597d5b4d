"""KubeVirt's settings, and the patch that lets it use our resources.

KubeVirt's `permittedHostDevices` has one list for each *kind* of device: PCI, mediated and USB.
An *entry* of a list has a resource's name and a *selector*, such as a PCI ID or an mdev type.
KubeVirt serves an entry's devices with a plugin of its own, unless the entry is *external*, which
means that it has `externalResourceProvider: true`. So each of our resources needs such an entry.

A patch replaces whole lists, so ours repeats the entries of other names. Two quirks shape it:

- KubeVirt deletes every mdev whose type no external entry names, even under a running VM. So the
  patch names each type that we serve, and never drops an external entry for a type.
- A HyperConverged resource, which owns a KubeVirt resource and is patched in its place, allows
  each selector only once.
"""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core.selection.resources import Resource
from deviceplugin.core.selection.selectors import wants_mdev
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.kubevirt import mdevtypes

Entry = Mapping[str, Any]
"""An entry of a list in `permittedHostDevices`."""
PCI = "pciHostDevices"
MDEV = "mediatedDevices"
"""The keys of two of the lists. That of the third is `KubeVirtSettings.usb`."""
HOST_DEVICES_GATE = "HostDevices"
NO_SUCH_VENDOR = "ffff"
"""The vendor in a placeholder. KubeVirt demands a selector of an external PCI entry, though it
never uses it."""
_MAX_ID_COMBINATIONS = 64
"""The most PCI IDs that are made from the `vendor` and `device` lists of one of our selectors."""


class KubeVirtSettings(Struct, frozen=True):
    """What matters to us of a KubeVirt resource, or of the HyperConverged that owns one."""

    hyperconverged: bool
    """The resource is a HyperConverged, whose operator also sets KubeVirt's feature gates."""
    permitted: Mapping[str, Sequence[Entry]] | None
    """The lists of `permittedHostDevices`. None if that is absent: KubeVirt then checks no name."""
    feature_gates: Sequence[str] = ()
    disabled_gates: Sequence[str] = ()
    api_version: str = "v1beta1"
    """The API version of a HyperConverged, which decides where it has its lists."""
    version: tuple[int, ...] = ()
    """KubeVirt's own version, with as many of its three numbers as are known."""
    manager: str | None = None
    """The operator or tool that manages the resource, and so would undo a patch."""
    handles_mdevs: bool = True
    """False if KubeVirt has been told neither to make nor to delete mediated devices."""
    made_types: frozenset[str] = frozenset()
    """The mdev types that KubeVirt makes itself, on some node."""

    @property
    def usb(self) -> str:
        """The key of the list of USB devices."""
        return "usbHostDevices" if self.hyperconverged else "usb"

    def entries(self, kind: str) -> Sequence[Entry]:
        return (self.permitted or {}).get(kind, ())

    def selector_key(self, kind: str) -> str:
        """The key under which a PCI or mdev entry has its selector."""
        if kind == MDEV:
            return "mdevNameSelector"
        return "pciDeviceSelector" if self.hyperconverged else "pciVendorSelector"

    def selector(self, kind: str, entry: Entry) -> str:
        """The selector of a PCI or mdev entry. Empty if it has none."""
        return str(entry.get(self.selector_key(kind)) or "")

    def keeps(self, spellings: Iterable[str]) -> bool:
        """Whether KubeVirt leaves alone the mdevs of the type that has these spellings."""
        if not self.handles_mdevs:
            return True
        kept = set(self.made_types)
        for entry in self.entries(MDEV):
            if is_external(entry) and not is_disabled(entry):
                kept.add(mdevtypes.as_compared(self.selector(MDEV, entry)))
        return not kept.isdisjoint(map(mdevtypes.as_compared, spellings))


BLANK_SETTINGS = KubeVirtSettings(hyperconverged=False, permitted=None)
"""What a patch starts from if the user has not given us the resource as it is."""


class _WantedEntries(Struct, frozen=True):
    """The external entries that one of our resources needs in one list."""

    kind: str
    selectors: set[str]


def is_external(entry: Entry) -> bool:
    return entry.get("externalResourceProvider") is True


def is_disabled(entry: Entry) -> bool:
    return bool(entry.get("disabled"))


def is_built_in(entry: Entry) -> bool:
    """Whether KubeVirt serves the entry's devices with its own plugin."""
    return not (is_external(entry) or is_disabled(entry))


def as_compared(kind: str, selector: str) -> str:
    """A selector in the form in which KubeVirt compares it with a device."""
    return selector.lower() if kind == PCI else mdevtypes.as_compared(selector)


def usb_ids(entry: Entry) -> list[str]:
    """The `vvvv:pppp` IDs in a USB entry. To KubeVirt's plugin, they make one device together."""
    selectors = entry.get("selectors")
    if not isinstance(selectors, list):
        return []
    ids = []
    for selector in selectors:
        vendor = _four_hex_digits(selector.get("vendor", ""))
        product = _four_hex_digits(selector.get("product", ""))
        ids.append(f"{vendor}:{product}")
    return ids


def _four_hex_digits(number: str) -> str:
    return number.lower().removeprefix("0x").zfill(4)


def declared(state: NodeState, everywhere: Iterable[Resource]) -> list[Resource]:
    """The resources of all nodes. With no configuration, there is only this node to go by."""
    return list(everywhere) or [pool.resource for pool in state.pools.values()]


def needed_gates(resources: Iterable[Resource]) -> list[str]:
    """The feature gates that have to be on before a VM can use these resources."""
    if any(resource.needs_claim for resource in resources):
        return [HOST_DEVICES_GATE, "HostDevicesWithDRA"]
    return [HOST_DEVICES_GATE]


def gates_to_allow(resources: Sequence[Resource]) -> list[str]:
    """The feature gates that must not be listed as disabled."""
    gates = needed_gates(resources)
    if any(resource.needs_claim for resource in resources):
        gates.append("GPUsWithDRA")  # a VM may also list a claim's device under `gpus`
    return gates


def patch(
    state: NodeState, everywhere: Iterable[Resource], existing: KubeVirtSettings | None
) -> dict[str, Any]:
    """The merge patch for KubeVirt's resource. `everywhere` has the resources of all nodes.

    Without the `existing` settings, it leaves the feature gates alone: it would drop the others.
    """
    after = patched(state, everywhere, existing or BLANK_SETTINGS)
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
    state: NodeState, everywhere: Iterable[Resource], cluster: KubeVirtSettings
) -> KubeVirtSettings:
    """KubeVirt's settings as they will be after the patch."""
    resources = declared(state, everywhere)
    feature_gates = dict.fromkeys([*cluster.feature_gates, *needed_gates(resources)])
    # Letter case is ignored, as it is where `checks` looks for a gate that is off.
    allowed = set() if cluster.hyperconverged else set(map(str.lower, gates_to_allow(resources)))
    return replace(
        cluster,
        permitted=_patched_lists(state, resources, cluster),
        feature_gates=list(feature_gates),
        disabled_gates=[gate for gate in cluster.disabled_gates if gate.lower() not in allowed],
    )


def _patched_lists(
    state: NodeState, resources: Sequence[Resource], cluster: KubeVirtSettings
) -> dict[str, list[Entry]] | None:
    """`permittedHostDevices` as it will be after the patch."""
    # The selectors by kind and name. A name can be declared several times, for different nodes.
    wanted: dict[tuple[str, str], set[str]] = {}
    for resource in resources:
        if needs := _wanted_entries(resource, state, cluster):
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
        external = {"resourceName": name, "externalResourceProvider": True}
        if kind == cluster.usb:
            entries.append(external)  # an external USB entry needs no selectors
        else:
            for selector in _usable_selectors(kind, selectors, entries, cluster):
                entries.append({cluster.selector_key(kind): selector, **external})
    return permitted


def _wanted_entries(
    resource: Resource, state: NodeState, cluster: KubeVirtSettings
) -> _WantedEntries | None:
    """The list in which a resource belongs, with its selectors. None if it needs no entry."""
    if resource.is_usb:
        return _WantedEntries(cluster.usb, set())
    if any(map(wants_mdev, resource.selectors)) or mdevtypes.on_this_node(state, resource.name):
        return _WantedEntries(MDEV, _mdev_selectors(resource, state, cluster))
    if resource.needs_claim:
        return None  # KubeVirt does not check what comes by a claim
    if not resource.selectors:  # with no configuration, a resource is made from its devices
        offers = state.pools[resource.name].offers.values()
        return _WantedEntries(PCI, {offer.device.pci_id or "" for offer in offers})
    pci_ids = set(_configured_pci_ids(resource))
    return _WantedEntries(PCI, pci_ids or _existing_selectors(PCI, resource, cluster))


def _mdev_selectors(resource: Resource, state: NodeState, cluster: KubeVirtSettings) -> set[str]:
    """A single spelling of each of a resource's types. Those already in KubeVirt stay."""
    existing = sorted(_existing_selectors(MDEV, resource, cluster))
    spellings = {mdevtypes.as_compared(spelling): spelling for spelling in existing}
    ours = mdevtypes.configured(resource) | mdevtypes.not_configured(state, resource)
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
    keeps_mdevs_alive = kind == MDEV and is_external(entry)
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
