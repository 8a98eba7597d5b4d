"""What KubeVirt must be told of our resources.

KubeVirt deletes every mdev whose type no external entry names, even under a running VM. So the
patch names each type that we serve, and never drops an entry for a type.
"""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core.devices.device import MdevType
from deviceplugin.core.selection.resources import Resource
from deviceplugin.core.selection.selectors import Selector, wants_mdev
from deviceplugin.core.state.nodestate import NodeState

Entry = Mapping[str, Any]
PCI, MDEV = "pciHostDevices", "mediatedDevices"
NO_SUCH_VENDOR = "ffff"
"""KubeVirt demands a PCI selector, though for an external provider it never uses it."""


class KubeVirtSettings(Struct, frozen=True):
    """A KubeVirt resource, or a HyperConverged, which owns one and sets its gates."""

    hyperconverged: bool
    permitted: Mapping[str, Sequence[Entry]] | None
    feature_gates: Sequence[str] = ()
    disabled_gates: Sequence[str] = ()
    api_version: str = "v1beta1"
    """That of a HyperConverged."""
    version: tuple[int, ...] = ()
    """KubeVirt's own, as far as it is known."""
    manager: str | None = None
    """What keeps the resource as it wants it, and so would undo a patch."""
    handles_mdevs: bool = True
    made_types: frozenset[str] = frozenset()
    """The mdev types that KubeVirt makes itself, on some node."""

    def selector_key(self, kind: str) -> str:
        if kind == MDEV:
            return "mdevNameSelector"
        return "pciDeviceSelector" if self.hyperconverged else "pciVendorSelector"

    @property
    def usb(self) -> str:
        """The name of that list."""
        return "usbHostDevices" if self.hyperconverged else "usb"

    def entries(self, kind: str) -> Sequence[Entry]:
        return (self.permitted or {}).get(kind, ())

    def selector(self, kind: str, entry: Entry) -> str:
        return str(entry.get(self.selector_key(kind)) or "")

    def keeps(self, spellings: Iterable[str]) -> bool:
        """Whether mdevs of the type that goes by these names are left alone."""
        external = (e for e in self.entries(MDEV) if is_external(e) and not e.get("disabled"))
        kept = {spelled(self.selector(MDEV, entry)) for entry in external} | self.made_types
        return not self.handles_mdevs or not kept.isdisjoint(map(spelled, spellings))


def usb_ids(entry: Entry) -> list[str]:
    """Those of one of KubeVirt's own entries, which stands for all of them together."""
    selectors = entry.get("selectors") if isinstance(entry.get("selectors"), list) else ()
    halves = ([s.get(key, "") for key in ("vendor", "product")] for s in selectors or ())
    return [":".join(half.lower().removeprefix("0x").zfill(4) for half in each) for each in halves]


def is_external(entry: Entry) -> bool:
    return entry.get("externalResourceProvider") is True


def spelled(mdev_type: str) -> str:
    """As KubeVirt compares types."""
    return mdev_type.replace(" ", "_").strip()


def spellings(mdev_type: MdevType) -> list[str]:
    return [text for text in (mdev_type.name, mdev_type.directory) if text]


def declared(state: NodeState, everywhere: Iterable[Resource]) -> list[Resource]:
    """All nodes' resources. With no configuration there is only this node to go by."""
    return list(everywhere) or [pool.resource for pool in state.pools.values()]


def types_here(state: NodeState, name: str) -> set[MdevType]:
    offers = state.pools[name].offers.values() if name in state.pools else ()
    return {offer.device.mdev for offer in offers if offer.device.mdev}


def types_named(resource: Resource) -> set[str]:
    """NVIDIA's names are nearly all in upper case, so one typed in lower case is taken so too."""
    typed = resource.mdev_types
    lowered = (t for t in typed if t.islower() and spelled(t).startswith(("grid_", "nvidia_")))
    return {*typed, *map(str.upper, lowered)}


def types_unnamed(state: NodeState, resource: Resource) -> set[str]:
    """Those on this node that the configuration does not spell as KubeVirt would."""
    named = set(map(spelled, types_named(resource)))
    here = map(spellings, types_here(state, resource.name))
    return {each[0] for each in here if named.isdisjoint(map(spelled, each))}


def lacks_type(selector: Selector) -> bool:
    return wants_mdev(selector) and "mdevType" not in selector


def needed_gates(resources: Iterable[Resource]) -> list[str]:
    return ["HostDevices", *["HostDevicesWithDRA"] * any(each.needs_claim for each in resources)]


def gates_to_allow(resources: Sequence[Resource]) -> list[str]:
    """A VM may also list a claim's device under `gpus`, which has a gate of its own."""
    return [
        *needed_gates(resources),
        *["GPUsWithDRA"] * any(each.needs_claim for each in resources),
    ]


def patch(
    state: NodeState, elsewhere: Iterable[Resource], existing: KubeVirtSettings | None
) -> dict[str, Any]:
    after = patched(state, elsewhere, existing or KubeVirtSettings(False, None))
    settings: dict[str, Any] = {}
    if after.permitted is not None:
        settings["permittedHostDevices"] = after.permitted
    if after.hyperconverged:
        return {
            "spec": settings if after.api_version == "v1beta1" else {"virtualization": settings}
        }
    if existing:
        settings["developerConfiguration"] = {"featureGates": after.feature_gates}
        if existing.disabled_gates:
            settings["developerConfiguration"]["disabledFeatureGates"] = after.disabled_gates
    return {"spec": {"configuration": settings}}


def patched(
    state: NodeState, everywhere: Iterable[Resource], cluster: KubeVirtSettings
) -> KubeVirtSettings:
    """The resource as it will be."""
    resources = declared(state, everywhere)
    wanted: dict[tuple[str, str], set[str]] = {}
    for resource in resources:
        if found := _selectors(resource, state, cluster):
            wanted.setdefault((found[0], resource.name), set()).update(found[1])
    names = {resource.name for resource in resources}
    permitted = {
        kind: [entry for entry in entries if not _gives_way(kind, entry, wanted, names)]
        for kind, entries in (cluster.permitted or {}).items()
    }
    for (kind, name), selectors in wanted.items():
        entries = permitted.setdefault(kind, [])
        if kind == cluster.usb:  # an external entry's selectors are not used
            entries.append({"resourceName": name, "externalResourceProvider": True})
            continue
        # A HyperConverged takes each selector once.
        taken = {cluster.selector(kind, e) for e in entries if cluster.hyperconverged}
        usable = [s for each in sorted(selectors) for s in _free_spelling(kind, each, taken)]
        for selector in dict.fromkeys(usable) or [_placeholder(kind, taken)]:
            key = cluster.selector_key(kind)
            entries.append({key: selector, "resourceName": name, "externalResourceProvider": True})
    needed = needed_gates(resources)
    allowed = () if cluster.hyperconverged else gates_to_allow(resources)
    return replace(
        cluster,
        # An empty list would turn the check of names on for nothing.
        permitted=permitted if wanted or cluster.permitted is not None else None,
        feature_gates=list(dict.fromkeys([*cluster.feature_gates, *needed])),
        disabled_gates=[gate for gate in cluster.disabled_gates if gate not in allowed],
    )


def _selectors(
    resource: Resource, state: NodeState, cluster: KubeVirtSettings
) -> tuple[str, set[str]] | None:
    def earlier(kind: str) -> set[str]:
        ours = (e for e in cluster.entries(kind) if e.get("resourceName") == resource.name)
        return {cluster.selector(kind, entry) for entry in ours} - {""}

    if resource.is_usb:
        return cluster.usb, set()
    if any(map(wants_mdev, resource.selectors)) or types_here(state, resource.name):
        types = {spelled(each): each for each in sorted(earlier(MDEV))}
        for each in sorted(types_named(resource) | types_unnamed(state, resource)):
            types.setdefault(spelled(each), each)
        return MDEV, set(types.values())
    if resource.needs_claim:
        return None  # KubeVirt does not check what comes by a claim
    if not resource.selectors:
        offers = state.pools[resource.name].offers.values()
        return PCI, {offer.device.pci_id or "" for offer in offers}
    return PCI, set(_pci_ids(resource)) or earlier(PCI)


def _pci_ids(resource: Resource) -> Iterator[str]:
    for selector in resource.selectors:
        yield from selector.get("id", ())
        halves = itertools.product(selector.get("vendor", ()), selector.get("device", ()))
        yield from map(":".join, itertools.islice(halves, 64))


def _gives_way(
    kind: str, entry: Entry, wanted: Collection[tuple[str, str]], ours: Collection[str]
) -> bool:
    """An entry of one of our names is written anew, unless it is what keeps some mdevs alive."""
    name = entry.get("resourceName")
    return (kind, name) in wanted or (name in ours and not (kind == MDEV and is_external(entry)))


def _free_spelling(kind: str, selector: str, taken: Collection[str]) -> list[str]:
    same = [selector, spelled(selector), selector.replace("_", " ")] if kind == MDEV else [selector]
    return [each for each in same if each not in taken][:1]


def _placeholder(kind: str, taken: Collection[str]) -> str:
    spell = "no-such-type-{:x}" if kind == MDEV else NO_SUCH_VENDOR + ":{:04x}"
    return next(each for n in range(0xFFFF, 0, -1) if (each := spell.format(n)) not in taken)
