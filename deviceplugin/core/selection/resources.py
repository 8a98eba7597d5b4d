"""The configuration as values: the resources that the operator asked for, and what each selects.

A device belongs to the first resource that selects it. If we cannot tell whether a resource selects
it, no later resource gets it either, until we can. A card that is on demand is the exception: its
devices go only to the resource that it is assigned to. `core/assignments/` works that out.
"""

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

# The goals of a card that are no resource. A resource's name has a slash, so none is one of these.
UNASSIGNED = ""
"""The card is left as it is, and is not offered."""
HOST = "host"
"""The card is not offered, and what `prepare` has done to it is undone."""
EMPTY = "empty"
"""The card is on its own driver, with nothing made of it. A trial has it so between two uses."""


class Guard(Enum):
    """`handoffGuard`: the holders that a new pod waits for. That is all, only pods, or none."""

    FULL = "true"
    PODS = "pods"
    OFF = "false"


class CountedAs(StrEnum):
    """`unit`: whether a whole IOMMU group counts as one device, or each selected function does."""

    GROUP = "group"
    FUNCTION = "function"


class Interface(StrEnum):
    """`interface`: whether a container gets the group's node, the cdev, or all that exist."""

    AUTO = "auto"
    GROUP = "group"
    CDEV = "cdev"


class Api(StrEnum):
    """`api`: through which of Kubernetes' two device APIs a resource is offered."""

    DEVICE_PLUGIN = "device-plugin"
    DRA = "dra"


class Policy(StrEnum):
    """`reclaimPolicy`: what happens to a tenant's data when its pod has ended."""

    RETAIN = "retain"
    ERASE = "erase"
    REUSE = "reuse"


class EraseMethod(StrEnum):
    """`eraseMethod`: which of NVMe's commands erases a drive. `auto` takes the strongest."""

    AUTO = "auto"
    SANITIZE = "sanitize"
    FORMAT = "format"
    ZEROES = "zeroes"


class Fabric(Struct, frozen=True):
    """`fabric`: how to reach NVIDIA's Fabric Manager, which links a VM's GPUs by NVLink."""

    socket: str = "/run/nvidia-fabricmanager/socket"
    library: str = "/usr/lib/x86_64-linux-gnu/libnvfm.so"
    """The client library. Like `socket`, it is a path on the node."""
    modules: tuple[tuple[str, int], ...] = ()
    """Each GPU's address, with the module ID by which Fabric Manager knows it."""


class GrantSettings(Struct, frozen=True):
    """The settings under which a grant was made. They last as long as its owner."""

    interface: Interface = Interface.AUTO
    cdi: bool = False
    fabric: Fabric | None = None


class Creation(Struct, frozen=True):
    """`prepare.create`: the cards on which mediated devices or vGPUs are to be made."""

    cards: tuple[Selector, ...]
    per_card: int | None = None
    """How many to make on each card. None for as many as fit."""


class Preparation(Struct, frozen=True):
    """`prepare`: what the command of that name is to do for a resource."""

    bind: bool = True
    vfs: Mapping[str, int] = {}
    """How many VFs each PF, named by address, path or interface, should have."""
    allow_boot_display: frozenset[str] = frozenset()
    """The addresses that may be bound although they are the boot display."""
    create: Creation | None = None
    driver: str | None = None
    """The VFIO driver to bind to. None where it goes by the model."""
    on_demand: bool = False
    """`onDemand`: all of this is done only to the cards that are assigned to the resource."""


class Resource(Struct, frozen=True):
    """One entry of `resources`. docs/configuration.md explains the settings."""

    name: str
    selectors: tuple[Selector, ...] = ()
    exclude: tuple[Selector, ...] = ()
    nodes: tuple[str, ...] = ("*",)
    """Globs for the names of the nodes that serve the resource."""
    guard: Guard = Guard.FULL
    unit: CountedAs = CountedAs.GROUP
    interface: Interface = Interface.AUTO
    api: Api = Api.DEVICE_PLUGIN
    cdi: bool = False
    allow_no_iommu: bool = False
    partitions: tuple[frozenset[str], ...] = ()
    """The sets of addresses that can work together, as on a board with NVSwitches."""
    prepare: Preparation | None = None
    node_selector: tuple[tuple[str, str], ...] = ()
    """The labels, as keys and values, that a node must have to serve the resource."""
    expect: int | None = None
    """How many devices each of the resource's nodes should have."""
    extended: bool = False
    """Under DRA, whether the resource can also be asked for in `limits`."""
    mdev_types: tuple[str, ...] = ()
    """The mdev types in the selectors, as typed: to KubeVirt, letter case counts."""
    reclaim_policy: Policy | None = None
    """The policy that the operator has set. None where it goes by the kind of device."""
    retain_for: str | None = None
    """The one namespace that may have the resource's devices."""
    erase_method: EraseMethod = EraseMethod.AUTO
    single_port: bool = False
    """`singlePort`: no other machine is wired to the resource's dual-port drives."""
    fabric: Fabric | None = None

    @property
    def needs_claim(self) -> bool:
        """Whether a pod can ask for the resource only through a ResourceClaim."""
        return self.api is Api.DRA and not self.extended

    @property
    def is_on_demand(self) -> bool:
        return bool(self.prepare and self.prepare.on_demand)

    @property
    def is_usb(self) -> bool:
        return any(map(wants_usb, self.selectors))

    @property
    def grant_settings(self) -> GrantSettings:
        return GrantSettings(self.interface, self.cdi, self.fabric)

    @property
    def types(self) -> set[str]:
        """The mdev types or vGPU profiles that the resource selects."""
        found: set[str] = set()
        for selector in self.selectors:
            found.update(selector.get("mdevType", ()), selector.get("vgpuType", ()))
        return found

    def selects(self, device: Device) -> Answer:
        """Whether a selector picks the device, and no `exclude` matches it."""
        picked = any_of(picks(selector, device) for selector in self.selectors)
        if picked is False:
            return False
        return _unless_excluded(picked, self.excludes(device))

    def singles_out(self, device: Device, shared_serials: Collection[str] = ()) -> bool:
        """Whether a selector means this very device, and not whatever is of its kind."""
        unique_keys = {"path", "usbPort"}
        if device.serial not in shared_serials:
            unique_keys.add("serial")
        for selector in self.selectors:
            if picks(selector, device):
                has_exact_address = device.id in selector.get("address", ())  # and not a glob
                if has_exact_address or selector.keys() & unique_keys:
                    return True
        return False

    def creates_on(self, card: Device) -> Answer:
        """Whether `prepare.create` is to make mediated devices or vGPUs on this card."""
        if not (self.prepare and self.prepare.create):
            return False
        # A selector may name the card as itself, or as the `parent` of what is made of it. A card
        # that is not a PCI device can only be named in the second way.
        views = replace(card, parent=None), replace(card, parent=card.id)
        selectors = self.prepare.create.cards
        picked = any_of(matches(selector, view) for selector in selectors for view in views)
        if picked is False:
            return False
        return _unless_excluded(picked, any_of(self.excludes(view) for view in views))

    def excludes(self, device: Device) -> Answer:
        return any_of(matches(selector, device) for selector in self.exclude)


def _unless_excluded(picked: Answer, excluded: Answer) -> Answer:
    """The answer for a device that is, or may be, picked. A doubt about `exclude` is no yes."""
    if excluded is None:
        return None
    return False if excluded else picked


class CardGoal(Struct, frozen=True):
    """What is to become of a card that is on demand, or that is assigned to the host."""

    id: str
    goal: str
    """A resource's name, `HOST`, `EMPTY` or `UNASSIGNED`."""
    resources: tuple[str, ...] = ()
    """The resources with `onDemand` that could use the card."""
    offers_itself: bool = False
    """Whether the goal's resource may select the card's own functions."""
    offers_parts: bool = False
    """Whether it may select the VFs and mediated devices that the card has now."""


class Config(Struct, frozen=True):
    """The whole configuration. `on_node` narrows it to one node."""

    resources: tuple[Resource, ...] = ()
    serve_all: bool = False
    """No configuration was given, so every VFIO-bound device gets a resource of its model."""
    guard: Guard = Guard.FULL
    """The guard of the resources that `serve_all` makes."""
    undecided: tuple[Resource, ...] = ()
    """The resources that may be for this node, while its labels are not known."""
    moved: Mapping[str, str] = {}
    """The present address of each device that an `exclude` names by an outdated name."""
    cards: Mapping[str, CardGoal] = {}
    """The goal of each card that has one, under the IDs of its group's members and its VFs."""

    @property
    def has_on_demand(self) -> bool:
        return any(resource.is_on_demand for resource in self.resources)

    @property
    def card_goals(self) -> list[CardGoal]:
        """The goals of `cards`, with each card once."""
        return [card for device_id, card in self.cards.items() if device_id == card.id]

    def card_goal(self, device: Device) -> CardGoal | None:
        """The goal of the card that the device is, or is a part of. Most cards have none."""
        return self.cards.get(device.id) or self.cards.get(device.parent or "")

    def restores(self, device: Device, restore: bool) -> bool:
        """Whether `prepare` is to undo its work on a device that no resource wants.

        `restore` is the option of that name. A card with a goal goes by that goal instead.
        """
        card = self.card_goal(device)
        return card.goal == HOST if card else restore and not self.undecided

    def named(self, name: str) -> Resource | None:
        return next((resource for resource in self.resources if resource.name == name), None)

    def declaring(self, device: Device) -> list[Resource]:
        """The resources whose `prepare` counts for this device's card."""
        if card := self.card_goal(device):
            return [resource for resource in self.resources if resource.name == card.goal]
        return [resource for resource in self.resources if not resource.is_on_demand]

    def on_node(self, node_name: str, labels: Mapping[str, str] | None = None) -> "Config":
        """The configuration with only this node's resources. `labels` is None while unknown."""
        name = node_name.strip().lower()
        here: list[Resource] = []
        undecided: list[Resource] = []
        for resource in self.resources:
            if not any(fnmatchcase(name, pattern) for pattern in resource.nodes):
                continue
            if resource.node_selector and labels is None:
                undecided.append(resource)
            elif set(resource.node_selector) <= (labels or {}).items():
                # What an earlier resource may turn out to have is not this one's meanwhile.
                reserved = (selector for earlier in undecided for selector in earlier.selectors)
                here.append(replace(resource, exclude=(*resource.exclude, *reserved)))
        return Config(tuple(here), self.serve_all, self.guard, undecided=tuple(undecided))

    def resource_for(self, device: Device) -> Resource | None:
        """The resource that has the device. None if none has it, or if we cannot tell."""
        if self.serve_all:
            name = default_name(device) if device.vfio and not self.card_goal(device) else None
            return _default_resource(name, self.guard) if name else None
        resource, is_sure = self._first_to_select(device)
        return resource if is_sure else None

    def doubt_about(self, device: Device) -> tuple[Resource, str] | None:
        """The first resource that may or may not have the device, and the key that is in doubt."""
        resource, is_sure = self._first_to_select(device)
        return (resource, _key_in_doubt(resource, device)) if resource and not is_sure else None

    def _first_to_select(self, device: Device) -> tuple[Resource | None, bool]:
        """The first resource that has the device or may have it, and whether that is sure."""
        card = self.card_goal(device) if self.cards else None
        if card and not (card.offers_parts if device.parent else card.offers_itself):
            return None, False
        for resource in self.declaring(device) if card else self.resources:
            answer = resource.selects(device)
            if answer is None:
                return resource, False
            if answer and (card or not resource.is_on_demand):
                return resource, True
        return None, False

    def by_name(self, devices: Iterable[Device]) -> dict[str, Resource]:
        """The resources by name. With no configuration, they are the ones of these devices."""
        if not self.serve_all:
            return {resource.name: resource for resource in self.resources}
        found = (self.resource_for(device) for device in devices)
        return {resource.name: resource for resource in found if resource}

    def selects_by(self, key: str) -> bool:
        """Whether any selector or `exclude` has this key."""
        return any(
            key in selector
            for resource in self.resources
            for selector in (*resource.selectors, *resource.exclude)
        )

    @property
    def guards(self) -> set[Guard]:
        """The settings of `handoffGuard` that are in use."""
        return {self.guard} if self.serve_all else {resource.guard for resource in self.resources}


def _key_in_doubt(resource: Resource, device: Device) -> str:
    """The selector key for which we cannot tell whether the resource selects the device."""
    selectors = (*resource.selectors, *resource.exclude)
    in_doubt = next(selector for selector in selectors if matches(selector, device) is None)
    return next(key for key, allowed in in_doubt.items() if is_unknown(key, allowed, device))


def default_name(device: Device) -> str | None:
    """The name of the device's resource when there is no configuration. None if it has none yet.

    The name is made from IDs, and never from pci.ids, whose wording changes between releases.
    """
    if device.mdev:
        if device.problem and not device.mdev.name:
            return None  # its type's name has yet to be read
        name = _as_short_name(device.mdev.name or "") or _as_short_name(device.mdev.directory)
        return f"{names.DOMAIN}/{name or 'mdev'}"
    if device.pci_id is None:
        return None
    profile = f"_vgpu_{device.vgpu_type}" if device.vgpu_type else ""
    return f"{names.DOMAIN}/{device.pci_id.replace(':', '_')}{profile}"


def _as_short_name(text: str) -> str:
    """The text as it can stand after the slash of a resource's name. That may leave nothing."""
    return re.sub(r"[^A-Za-z0-9-]", "_", text)[: names.MAX_LABEL].strip("_-")


@lru_cache(maxsize=1024)
def _default_resource(name: str, guard: Guard) -> Resource:
    return Resource(name, guard=guard)
