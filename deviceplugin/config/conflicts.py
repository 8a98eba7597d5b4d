"""Finds settings that are valid alone but cannot go together, in one resource or between two."""

import re
from collections.abc import Iterator

from deviceplugin.core import names
from deviceplugin.core.selection.resources import (
    Api,
    CountedAs,
    Guard,
    Policy,
    Preparation,
    Resource,
)
from deviceplugin.core.selection.selectors import wants_mdev, wants_usb

_USB_SELECTOR_KEYS = {"usbId", "usbPort", "serial", "path", "numaNode"}


def within(resource: Resource) -> Iterator[str]:
    """A message for each contradiction among one resource's settings."""
    if resource.is_usb:
        yield from _conflicts_with_usb(resource)
    if resource.fabric:
        yield from _conflicts_with_fabric(resource)
    if resource.prepare and resource.prepare.on_demand:
        yield from _conflicts_with_on_demand(resource, resource.prepare)
    if _mixes_pci_and_mdev(resource):
        yield "mixes PCI and mdev selectors, but a resource holds one kind of device"
    if resource.guard is Guard.OFF and resource.unit is CountedAs.FUNCTION:
        yield (
            "`unit: function` cannot go with `handoffGuard: false`: "
            "only the guard keeps two pods from splitting a group"
        )
    if resource.guard is Guard.OFF and resource.api is Api.DRA:
        yield "`api: dra` cannot go with `handoffGuard: false`: use `pods`"
    if resource.prepare and resource.prepare.create and len(resource.types) != 1:
        yield "`prepare.create` needs selectors with one `mdevType` or one `vgpuType`"
    if resource.extended and resource.api is not Api.DRA:
        yield "`extendedResource: true` needs `api: dra`"
    if resource.cdi and re.search(r"(^|/)[0-9]", resource.name):
        yield "with `cdi: true` or USB, both parts of the name must begin with a letter"


def _conflicts_with_usb(resource: Resource) -> Iterator[str]:
    is_only_usb = all(
        wants_usb(selector) and selector.keys() <= _USB_SELECTOR_KEYS
        for selector in resource.selectors
    )
    if not is_only_usb:
        yield (
            "mixes USB with another kind of device: each selector needs `usbId` or `usbPort`, "
            "and beside those only `serial`, `path` or `numaNode`"
        )
    if resource.api is Api.DRA:
        yield "`api: dra` cannot go with USB: KubeVirt takes no USB device by a claim"
    if not resource.cdi:
        yield "`cdi: false` cannot go with USB: a replayed grant could then open another device"
    if resource.prepare:
        yield "`prepare` cannot go with USB: it needs no binding"
    if resource.reclaim_policy is Policy.ERASE:
        yield "`reclaimPolicy: erase` cannot go with USB: we erase only NVMe"


def _conflicts_with_fabric(resource: Resource) -> Iterator[str]:
    if resource.guard is Guard.OFF:
        yield (
            "`fabric` cannot go with `handoffGuard: false`: "
            "only the guard tells when a VM is about to start, and when it is gone"
        )
    if resource.partitions:
        yield "`fabric` cannot go with `partitions`: Fabric Manager says what the partitions are"
    if resource.is_usb or resource.types or any(map(wants_mdev, resource.selectors)):
        yield "`fabric` is only for whole GPUs"


def _conflicts_with_on_demand(resource: Resource, prepare: Preparation) -> Iterator[str]:
    if resource.unit is CountedAs.FUNCTION:
        yield "`onDemand` cannot go with `unit: function`: a card changes as a whole"
    if resource.fabric or resource.partitions:
        yield "`onDemand` cannot go with `fabric` or `partitions`: a board's GPUs belong together"
    if resource.retain_for:
        yield "`onDemand` cannot go with `retainFor`: a card that is retained keeps its use"
    for pf in prepare.vfs:
        if not (names.ADDRESS.fullmatch(pf) or names.PATH.fullmatch(pf)):
            yield (
                f"with `onDemand`, name the PF {pf!r} under `vfs` by its address or its path: "
                "a card on vfio-pci has no interface"
            )
    if not prepare.create and (resource.types or not prepare.bind):
        yield "`onDemand` needs something to do: `create` for a type, or else `bind: true`"

    naming_cards = resource.selectors if not any(prepare.vfs.values()) else ()
    if prepare.create:
        naming_cards = prepare.create.cards
    if any("driver" in selector for selector in (*naming_cards, *resource.exclude)):
        yield "with `onDemand`, a card cannot be chosen by `driver`: that changes with its use"


def _mixes_pci_and_mdev(resource: Resource) -> bool:
    is_mdev = [wants_mdev(selector) for selector in resource.selectors if selector]
    for selector in resource.selectors:
        # A single selector can mix the two as well, by listing both UUIDs and PCI addresses.
        if "mdevType" not in selector:
            addresses = selector.get("address", ())
            is_mdev.extend(bool(names.UUID.fullmatch(address)) for address in addresses)
    return any(is_mdev) and not all(is_mdev)


class TakenNames:
    """The names that a file's resources have taken so far, and the names derived from those."""

    def __init__(self) -> None:
        self._name_by_variable: dict[str, str] = {}
        self._name_by_dra_name: dict[str, str] = {}
        self._names_with_nodes: set[object] = set()

    def take(self, resource: Resource) -> list[str]:
        """Takes the resource's names, and returns a message for each clash with an earlier one.

        A resource's name may be repeated, but only for other nodes.
        """
        name, clashes = resource.name, []
        variable = names.variable("PCI_RESOURCE", name)
        first = self._name_by_variable.setdefault(variable, name)
        if first != name:
            clashes.append(f"{name!r} and {first!r} both give {variable}")

        name_with_nodes = name, resource.nodes, resource.node_selector
        if name_with_nodes in self._names_with_nodes:
            clashes.append(f"the resource {name!r} is repeated for the same nodes ({variable})")
        self._names_with_nodes.add(name_with_nodes)

        if resource.api is Api.DRA:
            clashes += self._take_dra_names(name)
        return clashes

    def _take_dra_names(self, name: str) -> Iterator[str]:
        length = names.MAX_ATTRIBUTE
        first = self._name_by_dra_name.setdefault(name[:length], name)
        if first != name:
            shared = f"the first {length} characters, by which DRA selects"
            yield f"{name!r} and {first!r} share {shared}"

        device_class = names.device_class(name)
        first = self._name_by_dra_name.setdefault(device_class, name)
        if first != name:
            yield f"{name!r} and {first!r} share the DeviceClass {device_class}"
