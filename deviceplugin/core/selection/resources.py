"""What the operator asked for, and which devices that selects."""

import re
from collections.abc import Collection, Iterable, Mapping
from enum import Enum, StrEnum
from fnmatch import fnmatchcase
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import names
from deviceplugin.core.devices.device import Device
from deviceplugin.core.selection.selectors import (
    Answer,
    Selector,
    any_of,
    is_unknown,
    matches,
    picks,
    wants_usb,
)


class Guard(Enum):
    FULL = "true"
    PODS = "pods"
    OFF = "false"


class Unit(StrEnum):
    GROUP = "group"
    FUNCTION = "function"


class Interface(StrEnum):
    AUTO = "auto"
    GROUP = "group"
    CDEV = "cdev"


class Api(StrEnum):
    DEVICE_PLUGIN = "device-plugin"
    DRA = "dra"


class Policy(StrEnum):
    RETAIN = "retain"
    ERASE = "erase"
    REUSE = "reuse"


class GrantSettings(Struct, frozen=True):
    """The settings under which a grant was made. They last as long as its owner."""

    interface: Interface = Interface.AUTO
    cdi: bool = False


class Creation(Struct, frozen=True):
    cards: tuple[Selector, ...]
    per_card: int | None = None
    """None for as many as fit."""


class Preparation(Struct, frozen=True):
    bind: bool = True
    vfs: Mapping[str, int] = {}
    """How many VFs each PF, named by address, path or interface, should have."""
    allow_boot_display: frozenset[str] = frozenset()
    create: Creation | None = None
    driver: str | None = None


class Resource(Struct, frozen=True):
    name: str
    selectors: tuple[Selector, ...] = ()
    exclude: tuple[Selector, ...] = ()
    nodes: tuple[str, ...] = ("*",)
    guard: Guard = Guard.FULL
    unit: Unit = Unit.GROUP
    interface: Interface = Interface.AUTO
    api: Api = Api.DEVICE_PLUGIN
    cdi: bool = False
    allow_no_iommu: bool = False
    partitions: tuple[frozenset[str], ...] = ()
    prepare: Preparation | None = None
    node_selector: tuple[tuple[str, str], ...] = ()
    expect: int | None = None
    extended: bool = False
    """Under DRA, whether it can also be asked for in `limits`."""
    mdev_types: tuple[str, ...] = ()
    """Those of its selectors, as typed: to KubeVirt, letter case counts."""
    reclaim_policy: Policy | None = None
    """None where it goes by the kind of device."""
    retain_for: str | None = None

    @property
    def needs_claim(self) -> bool:
        return self.api is Api.DRA and not self.extended

    @property
    def is_usb(self) -> bool:
        return any(map(wants_usb, self.selectors))

    @property
    def grant_settings(self) -> GrantSettings:
        return GrantSettings(self.interface, self.cdi)

    @property
    def types(self) -> set[str]:
        """The mdev types or vGPU profiles that it selects."""
        keys = "mdevType", "vgpuType"
        return {value for s in self.selectors for key in keys for value in s.get(key, ())}

    def selects(self, device: Device) -> Answer:
        if (picked := any_of(picks(selector, device) for selector in self.selectors)) is False:
            return False
        excluded = self.excludes(device)
        return None if excluded is None else not excluded and picked

    def singles_out(self, device: Device, shared_serials: Collection[str] = ()) -> bool:
        """Whether a selector means this very device, and not whatever is of its kind."""
        telling = {"path", "usbPort"}
        if device.serial not in shared_serials:
            telling.add("serial")
        return any(
            picks(s, device) and (s.keys() & telling or device.id in s.get("address", ()))
            for s in self.selectors
        )

    def creates_on(self, card: Device) -> Answer:
        """A card is the `parent` of what is made of it. One that is no PCI device has no more."""
        if not (self.prepare and self.prepare.create):
            return False
        both = replace(card, parent=None), replace(card, parent=card.id)
        named = any_of(matches(s, each) for s in self.prepare.create.cards for each in both)
        excluded = any_of(map(self.excludes, both))
        return named is not False and (None if excluded is None else not excluded and named)

    def excludes(self, device: Device) -> Answer:
        return any_of(matches(selector, device) for selector in self.exclude)


class Config(Struct, frozen=True):
    resources: tuple[Resource, ...] = ()
    serve_all: bool = False
    """No configuration was given, so every VFIO-bound device gets a resource of its model."""
    guard: Guard = Guard.FULL
    """That of those resources."""
    undecided: tuple[Resource, ...] = ()
    """Those that may be for this node, whose labels are not known."""
    moved: Mapping[str, str] = {}
    """For each name in an `exclude` that has lost its device, where that is now."""

    def on_node(self, node_name: str, labels: Mapping[str, str] | None = None) -> "Config":
        """`labels` is None while they are not known."""
        name, here, undecided = node_name.strip().lower(), [], list[Resource]()
        for each in (r for r in self.resources if any(fnmatchcase(name, g) for g in r.nodes)):
            if each.node_selector and labels is None:
                undecided.append(each)
            elif set(each.node_selector) <= (labels or {}).items():
                # What an earlier resource may turn out to have is not this one's meanwhile.
                theirs = (selector for other in undecided for selector in other.selectors)
                here.append(replace(each, exclude=(*each.exclude, *theirs)))
        return Config(tuple(here), self.serve_all, self.guard, tuple(undecided))

    def resource_for(self, device: Device) -> Resource | None:
        if self.serve_all:
            name = default_name(device) if device.vfio else None
            return _default_resource(name, self.guard) if name else None
        for resource in self.resources:
            if (answer := resource.selects(device)) is not False:
                return resource if answer else None
        return None

    def doubt_about(self, device: Device) -> tuple[Resource, str] | None:
        """The first resource that may or may not have it, with the key that cannot be told."""
        for resource in self.resources:
            if answer := resource.selects(device):
                return None
            if answer is None:
                selectors = (*resource.selectors, *resource.exclude)
                unsure = next(s for s in selectors if matches(s, device) is None)
                return resource, next(k for k, v in unsure.items() if is_unknown(k, v, device))
        return None

    def by_name(self, devices: Iterable[Device]) -> dict[str, Resource]:
        found = filter(None, map(self.resource_for, devices)) if self.serve_all else self.resources
        return {resource.name: resource for resource in found}

    def selects_by(self, key: str) -> bool:
        return any(key in s for r in self.resources for s in (*r.selectors, *r.exclude))

    @property
    def guards(self) -> set[Guard]:
        return {self.guard} if self.serve_all else {resource.guard for resource in self.resources}


def default_name(device: Device) -> str | None:
    """Made from IDs, never from pci.ids, whose wording changes between releases."""
    if device.mdev:
        if device.problem and not device.mdev.name:
            return None  # its type's name has yet to be read
        spellings = (device.mdev.name or "", device.mdev.directory, "mdev")
        cleaned = (re.sub(r"[^A-Za-z0-9-]", "_", text)[:63].strip("_-") for text in spellings)
        return f"{names.DOMAIN}/{next(filter(None, cleaned))}"
    if device.pci_id is None:
        return None
    profile = f"_vgpu_{device.vgpu_type}" if device.vgpu_type else ""
    return f"{names.DOMAIN}/{device.pci_id.replace(':', '_')}{profile}"


@lru_cache(maxsize=1024)
def _default_resource(name: str, guard: Guard) -> Resource:
    return Resource(name, guard=guard)
