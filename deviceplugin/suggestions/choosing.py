"""Writes a node's suggestions: a resource for each device that its host can spare.

A suggestion selects exactly the devices that it lists, by their place or serial. So whoever
uncomments it gets those, and never another of that model which the host needs.
"""

from collections.abc import Hashable, Iterator, Sequence

from deviceplugin.core.devices import devicereasons
from deviceplugin.core.devices.device import Device
from deviceplugin.core.names import DOMAIN
from deviceplugin.core.retention.records import DataState
from deviceplugin.core.selection.resources import default_name
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.doctor.findings import short_list
from deviceplugin.doctor.retentionchecks import lasting_selector, resource_name_for_drive
from deviceplugin.suggestions import boards, naming, spare
from deviceplugin.suggestions.entries import (
    LeftOut,
    NameScope,
    NodeSuggestions,
    ResourceEntry,
    Suggestion,
)
from deviceplugin.suggestions.naming import Category, UniqueNames
from deviceplugin.suggestions.spare import Passable

_MAX_LISTED = 16
_ONLY_GPU = (
    "This is the host's only GPU. Once it is bound, the host has no console, and you reach it "
    "only over the network. The key `allowBootDisplay` says that you accept this."
)


def of_host(host: HostFacts, namespace: str | None, *, takes_bound: bool) -> NodeSuggestions:
    """The suggestions for the devices that no resource has yet.

    `namespace` is to get the drives. With `takes_bound`, the devices that are on VFIO are taken
    unasked, under the names that `serve` gives them when it has no configuration.
    """
    inventory = host.state.inventory
    taken: list[Passable] = []
    offered: list[Passable] = []
    left_out: list[LeftOut] = []
    for passable in sorted(spare.unconfigured(host), key=_order_in_file):
        first = passable.first
        if takes_bound and first.vfio and not spare.why_excluded(first, host):
            taken.append(passable)
        elif why := spare.why_not_spare(passable, host):
            left_out.append(LeftOut(_listing(first, passable.category, host), why))
        else:
            offered.append(passable)

    writer = _EntryWriter(host, namespace)
    suggestions = [*writer.as_served(taken, offered), *map(writer.to_choose, _pooled(offered))]
    notes = () if inventory.groups else (str(devicereasons.iommu_off(inventory)),)
    return NodeSuggestions(
        tuple(suggestions),
        tuple(left_out),
        (*notes, *boards.on_switches(inventory)),
        boards.gpu_names(inventory, host.state.config, writer.names_given),
    )


def _order_in_file(passable: Passable) -> int:
    return naming.CATEGORIES.index(passable.category)


def _pooled(passables: Sequence[Passable]) -> list[list[Passable]]:
    """A list of passables for each suggestion. Any of one list can stand in for another."""
    pools: dict[Hashable, list[Passable]] = {}
    for passable in passables:
        first = passable.first
        key: Hashable = first.id
        if all(category.scope is NameScope.MODEL for category in passable.devices.values()):
            key = tuple(default_name(device) for device in passable.devices)
        elif passable.category is naming.VF and len(passable.devices) == 1:
            key = first.parent, first.pci_id
        pools.setdefault(key, []).append(passable)
    return list(pools.values())


class _EntryWriter:
    """Writes the resources of one node, each under a name of its own."""

    def __init__(self, host: HostFacts, namespace: str | None) -> None:
        self._host = host
        self._inventory = host.state.inventory
        self._namespace = namespace
        self._names = UniqueNames(resource.name for resource in host.state.config.resources)
        self.names_given: dict[str, str] = {}
        """The name of the resource that has been written for each device, by the device's ID."""

    def as_served(
        self, taken: Sequence[Passable], offered: Sequence[Passable]
    ) -> Iterator[Suggestion]:
        """The resources that offer the `taken` devices as `serve` does with no configuration.

        But each drive gets a name of its own, or a VM could come back to another's.
        """
        # A resource for a whole model would also take the devices that the user has yet to choose.
        unchosen = [device for passable in offered for device in passable.devices]
        unchosen += (
            d for d in self._inventory.devices.values() if spare.why_excluded(d, self._host)
        )
        reserved = {default_name(device) for device in unchosen}

        by_name: dict[str, list[Passable]] = {}
        for passable in taken:
            first = passable.first
            if first.is_storage:
                name = resource_name_for_drive(DOMAIN, first, self._inventory)
            else:
                name = default_name(first) or ""
            by_name.setdefault(name, []).append(passable)

        # A VF with a vGPU profile has its card's IDs, so the resource for whole cards comes later.
        for name in sorted(by_name, key=lambda name: not by_name[name][0].first.vgpu_type):
            devices = [passable.first for passable in by_name[name]]
            first = devices[0]
            if first.is_storage or name in reserved:
                selectors = self._selectors(devices)
            else:
                selectors = [dict(model_selector(first))]
            resource = {"name": self._take_name(name, devices), "selectors": selectors}
            yield Suggestion(
                (resource | self._retention(first),),
                NameScope.DEVICE if first.is_storage else NameScope.MODEL,
                self._listings(by_name[name]),
                tuple(self._remarks_on_data(first)),
                is_taken=True,
            )

    def to_choose(self, pool: Sequence[Passable]) -> Suggestion:
        """The resources for one pool: one for each function of its first group."""
        sample = pool[0]
        resources: list[ResourceEntry] = []
        remarks = [_ONLY_GPU] if sample.only_gpu else []
        for position, (device, category) in enumerate(sample.devices.items()):
            alike = [list(passable.devices)[position] for passable in pool]
            resource: ResourceEntry = {
                "name": self._take_name(self._name(device, category, resources), alike),
                "selectors": self._selectors(alike),
            }
            if len(sample.devices) > 1:
                resource["unit"] = "function"  # so that the VM sees each, and not just the first
            if device == sample.only_gpu:
                resource["prepare"] = {"allowBootDisplay": [device.id]}
            elif not (device.usb or category is naming.VGPU):
                resource["prepare"] = True
            resources.append(resource | self._retention(device))
            remarks += self._remarks_on_data(device)
        if len(resources) > 1:
            remarks.append("These go to one VM together, so uncomment them all.")
        scopes = (category.scope for category in sample.devices.values())
        narrowest = max(scopes, key=list(NameScope).index)
        return Suggestion(tuple(resources), narrowest, self._listings(pool), tuple(remarks))

    def _take_name(self, wanted: str, devices: Sequence[Device]) -> str:
        name = self._names.take(wanted)
        self.names_given |= {device.id: name for device in devices}
        return name

    def _name(self, device: Device, category: Category, earlier: Sequence[ResourceEntry]) -> str:
        """The name that a resource would like. `earlier` has those of the same suggestion."""
        if category is naming.AUDIO and earlier:
            return f"{earlier[0]['name']}-audio"
        if category is naming.DRIVE:
            return resource_name_for_drive(DOMAIN, device, self._inventory)
        return naming.resource_name(category, device, _model(device, self._host))

    def _selectors(self, alike: Sequence[Device]) -> list[dict[str, object]]:
        """Selectors for exactly these devices, which are of one model."""
        first = alike[0]
        if first.mdev or first.vgpu_type:
            return [dict(model_selector(first))]  # they are made anew after each reboot
        if first.parent and all(device.parent == first.parent for device in alike[1:]):
            indexes = [device.vf_index for device in alike]
            if len(indexes) > 1:
                return [{"id": first.pci_id, "parent": first.parent, "vfIndex": _ranges(indexes)}]
        return [dict(lasting_selector(device, self._inventory)) for device in alike]

    def _retention(self, device: Device) -> ResourceEntry:
        """A drive's `retainFor`. Data that a namespace has on it stays that namespace's."""
        if not (device.is_storage and self._namespace):
            return {}
        return {"retainFor": self._owner_of_data(device) or self._namespace}

    def _owner_of_data(self, device: Device) -> str | None:
        standing = self._host.notes(device.id).standing
        is_retained = standing and standing.retention.state is DataState.RETAINED
        return standing.retention.namespace if standing and is_retained else None

    def _remarks_on_data(self, device: Device) -> Iterator[str]:
        if not device.is_storage:
            return
        standing = self._host.notes(device.id).standing
        state = standing.retention.state if standing else DataState.NEW
        if owner := self._owner_of_data(device):
            yield f"{device.id} holds data of the namespace {owner}, and goes only to its VMs."
        elif state not in (DataState.NEW, DataState.FREE):
            yield f"{device.id} is withheld until you say whose its data is. `doctor` says how."
        elif self._namespace:
            yield f"The VMs of the namespace {self._namespace} get all that is stored on it."
        elif state is DataState.NEW:
            yield (
                "No VM gets it until you say whose its data is. Add `retainFor: NAMESPACE`, "
                "or run `init` with `--for NAMESPACE`."
            )

    def _listings(self, pool: Sequence[Passable]) -> tuple[str, ...]:
        lines = [
            _listing(device, category, self._host)
            for passable in pool
            for device, category in passable.devices.items()
        ]
        if len(lines) > _MAX_LISTED:
            lines[_MAX_LISTED:] = [f"and {len(lines) - _MAX_LISTED} more"]
        return tuple(lines)


def model_selector(device: Device) -> dict[str, str]:
    """The selector for every device of this one's model, mdev type or vGPU profile."""
    if device.mdev:
        return {"mdevType": device.mdev.name or device.mdev.directory}
    selector = {"id": device.pci_id or ""}
    if device.vgpu_type:
        selector["vgpuType"] = str(device.vgpu_type)
    return selector


def _ranges(indexes: Sequence[int | None]) -> str:
    """VF indexes as a selector has them, such as `0,2-7`."""
    runs: list[list[int]] = []
    for index in sorted(index for index in indexes if index is not None):
        if runs and runs[-1][-1] == index - 1:
            runs[-1].append(index)
        else:
            runs.append([index])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _model(device: Device, host: HostFacts) -> str | None:
    return device.vgpu_name or host.models[device.id]


def _listing(device: Device, category: Category, host: HostFacts) -> str:
    """The line that says what a device is: `NIC 0000:03:00.0: I210, enp3s0, driver igb`."""
    facts = [_model(device, host) or device.model]
    if category in (naming.DRIVE, naming.USB_DISK, naming.USB) and device.serial:
        facts.append(f"serial {device.serial}")
    if category is naming.NIC:
        facts.append(short_list(host.details(device).interfaces))
    if device.driver and not device.mdev:
        facts.append(f"driver {device.driver}")
    return f"{category.label} {device.id}: {', '.join(filter(None, facts))}"
