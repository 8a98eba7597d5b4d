"""Joins the imported resources to the configured ones, so that each device keeps its name.

A fleet is imported on one kind of node after another, each time into the file of the last run. So
the configured entries are other nodes' too, and no device that they select there may lose its name.
A configured entry therefore only ever gains: a selector, a node, or `unit: function`.
"""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from msgspec.structs import replace

from deviceplugin.config.errors import ConfigError
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.names import variable
from deviceplugin.core.offers import pools
from deviceplugin.core.selection.resources import Config, Guard, Resource
from deviceplugin.core.selection.selectors import VENDOR_PART, picks
from deviceplugin.doctor.findings import short_list
from deviceplugin.importers import entrylist
from deviceplugin.importers.configfile import Configured, as_list
from deviceplugin.importers.drafts import Draft, parse_selector
from deviceplugin.importers.entrylist import ThisNode
from deviceplugin.suggestions import boards
from deviceplugin.suggestions.entries import NameScope, NodeSuggestions, ResourceEntry, Suggestion

_Selected = list[tuple[Device, Resource]]


def combined(
    draft: Draft, kept: Configured, host: Inventory, node: ThisNode
) -> tuple[Configured, NodeSuggestions]:
    """The file's two parts: the entries that were configured, and the new ones that follow them."""
    file = _File(draft, kept, host, node)
    for name in draft.resources:
        file.take(name)
    file.put_shadowed_first()
    file.split_shared_groups()
    file.note_changed_names()
    suggestions = (
        Suggestion((entry,), NameScope.MODEL, draft.comments(entry["name"]), is_taken=True)
        for entry in file.new
    )
    found = NodeSuggestions(
        tuple(suggestions),
        notes=(*dict.fromkeys(draft.notes), *boards.on_switches(host)),
        gpus=boards.gpu_names(host, node.config([*file.kept, *file.new]), {}),
    )
    return replace(kept, resources=tuple(file.kept)), found


class _File:
    """The entries of the file, while they are being combined. Its notes go to the draft."""

    def __init__(self, draft: Draft, kept: Configured, host: Inventory, node: ThisNode) -> None:
        self.kept: list[ResourceEntry] = copy.deepcopy(list(kept.resources))
        self.new: list[ResourceEntry] = []
        self._draft = draft
        self._host = host
        self._node = node
        self._has_no_guard = kept.guard_in_force(node.guard) is Guard.OFF
        self._configured = node.config(self.kept)
        self._serving = node.serving(self.kept)
        self._kept_names = {variable("", name): name for name in kept.names}

        self._devices: dict[str, list[Device]] = {name: [] for name in draft.resources}
        """This host's devices that the import alone would offer under each name."""
        imported = entrylist.parse(draft.resources.values())
        for device in host.devices.values():
            if device.can_be_opened and (resource := imported.resource_for(device)):
                self._devices[resource.name].append(device)

    def take(self, name: str) -> None:
        """Takes one imported resource into the file."""
        entry = copy.deepcopy(self._draft.resources[name])
        nodes = self._draft.nodes.get(name)
        kept_name = self._kept_names.get(variable("", name))
        if kept_name is None:
            self.new.append(entry | ({"nodes": list(nodes)} if nodes else {}))
        elif kept_name != name:
            self._draft.left_out(name, f"it differs too little from {kept_name}, which stays")
        elif name in self._serving:
            self._widen(self._serving[name], entry)
        elif nodes or self._devices[name]:
            self._add_for_other_nodes(entry, nodes or ())
        else:
            self._draft.note_configured(name)

    def _widen(self, kept: ResourceEntry, imported: ResourceEntry) -> None:
        """Gives a configured entry the selectors for the devices that it misses on this node."""
        name = kept["name"]
        (resource,) = entrylist.parse([kept]).resources
        missed = [
            device
            for device in self._devices[name]
            if not self._configured.resource_for(device) and resource.excludes(device) is False
        ]
        needed = [
            selector
            for selector in imported["selectors"]
            if any(picks(parse_selector(name, selector), device) for device in missed)
        ]
        if not needed:
            self._draft.note_configured(name)
            return
        ids = short_list([device.id for device in missed])
        if resource.prepare:
            why = f"a new selector would have the `prepare` of {name} bind more on every node"
            self._draft.left_out(ids, f"{why}; add one by hand")
            return
        selectors = [*as_list(kept["selectors"]), *needed]
        try:
            entrylist.parse([kept | {"selectors": selectors}])
        except ConfigError as error:
            self._draft.left_out_as_invalid(name, error)
            return
        kept["selectors"] = selectors
        self._draft.notes.append(f"{name} is configured already, and now selects {ids} too")

    def _add_for_other_nodes(self, entry: ResourceEntry, nodes: Sequence[str]) -> None:
        """Serves a name on this node and on `nodes`, which its configured entries leave out."""
        namesakes = [each for each in self.kept if each["name"] == entry["name"]]
        # A node that two entries of one name match would refuse the whole file.
        taken = [glob for each in entrylist.parse(namesakes).resources for glob in each.nodes]
        free = [node for node in nodes if not any(fnmatchcase(node, glob) for glob in taken)]
        free = list(dict.fromkeys([self._node.name, *free]))
        for other in namesakes:
            if other["selectors"] == entry["selectors"] and "nodeSelector" not in other:
                other["nodes"] = [*as_list(other["nodes"]), *free]
                self._draft.notes.append(f"{entry['name']} is now for {short_list(free)} too")
                return
        self.new.append(entry | {"nodes": free})

    def put_shadowed_first(self) -> None:
        """Moves a new entry to the top if a configured one would take its devices on this node."""
        first = []
        for entry in self.new:
            name = entry["name"]
            takers = {
                device: resource
                for device in self._devices[name]
                if (resource := self._configured.resource_for(device))
            }
            if not takers:
                continue
            if all(device.vgpu_type and not taker.types for device, taker in takers.items()):
                # A VF with a vGPU profile has its card's IDs, and is no whole card on any node.
                first.append(entry)
            elif any(name in self._draft.today.of(device) for device in takers):
                first.append(entry)
                entry.setdefault("nodes", [self._node.name])
                others = short_list(sorted({taker.name for taker in takers.values()}))
                self._draft.notes.append(
                    f"{name} comes first, and only for {short_list(entry['nodes'])}, since "
                    f"{others} selects its devices too; run `init` on each node that has this name"
                )
        self.kept[:0] = first
        self.new = [entry for entry in self.new if entry not in first]

    def split_shared_groups(self) -> None:
        """Sets `unit: function` where several selected devices share an IOMMU group, or may.

        The other plugins offer each by itself, and VM specs ask for them that way.
        """
        entries = [*self.kept, *self.new]
        serving = self._node.serving(entries)
        to_split = set(_of_one_vendor(self._draft.resources)).difference(self._kept_names.values())
        for selected in self._selected_by_group(self._node.config(entries)):
            names = {resource.name for _, resource in selected}
            if len(selected) < 2 or names.isdisjoint(self._draft.resources):
                continue
            first_device, _ = selected[0]
            if len(names) == 1 and first_device.group in self._draft.today.by_group:
                to_split -= names  # today the whole group counts as one device
            else:
                to_split |= names
        for name in sorted(to_split & serving.keys()):
            self._split(serving[name])

    def _split(self, entry: ResourceEntry) -> None:
        (resource,) = entrylist.parse([entry]).resources
        if "unit" in entry or resource.guard is Guard.OFF:
            return  # the user has chosen, and `note_changed_names` says what that costs
        entry["unit"] = "function"
        if entry["name"] in self._serving:
            self._draft.notes.append(
                f"{entry['name']} now has `unit: function`, since its devices share IOMMU groups"
            )
        if self._has_no_guard and "handoffGuard" not in entry:
            entry["handoffGuard"] = "pods"
            self._draft.notes.append(
                f"{entry['name']} has `handoffGuard: pods`, since `unit: function` needs a guard"
            )

    def note_changed_names(self) -> None:
        """Notes each device that would not be offered under the name that it has today."""
        config = self._node.config([*self.kept, *self.new])
        offered = {
            device.id: resource.name
            for selected in self._selected_by_group(config)
            for device, resource in pools.representatives(selected, frozenset())
            if device.can_be_opened
        }
        ours = {resource.name for resource in config.resources}
        ids_by_change: dict[tuple[str, str], list[str]] = {}
        for before, ids in self._offered_today():
            after = sorted({offered[i] for i in ids if i in offered})
            stays_with_its_plugin = not after and before not in ours
            if before not in after and not stays_with_its_plugin:
                ids_by_change.setdefault((before, " and ".join(after)), []).extend(ids)
        for (before, names), ids in ids_by_change.items():
            outcome = f"would become {names}" if names else "would not be offered"
            self._draft.notes.append(
                f"check the selectors: {short_list(ids)}, today {before}, {outcome}"
            )

    def _offered_today(self) -> Iterator[tuple[str, list[str]]]:
        """Each offer of another plugin: its name, and the devices that it may stand for."""
        today = self._draft.today
        for device_id, name in today.by_device.items():
            yield name, [device_id]
        for number, group in self._host.groups.items():
            for name in sorted(today.by_group.get(number, ())):
                yield name, list(group.members)

    def _selected_by_group(self, config: Config) -> list[_Selected]:
        """The selected devices of each IOMMU group, with their resources."""
        by_group: dict[str, _Selected] = {}
        for device in self._host.devices.values():
            # A PF has its VFs' vendor, and may share their group, but is never offered.
            if not device.has_vfs and (resource := config.resource_for(device)):
                first_member = self._host.member_ids(device.id)[0]
                by_group.setdefault(first_member, []).append((device, resource))
        return list(by_group.values())


def _of_one_vendor(entries: Mapping[str, ResourceEntry]) -> Iterator[str]:
    """The names of the entries that may be functions of one card, such as a GPU and its audio.

    Whether those share an IOMMU group differs between nodes, and this one may not have the card.
    """
    vendors_by_name = {
        name: {
            selector["id"][VENDOR_PART].lower()
            for selector in entry["selectors"]
            if selector.keys() == {"id"}
        }
        for name, entry in entries.items()
    }
    entry_counts = Counter(vendor for vendors in vendors_by_name.values() for vendor in vendors)
    for name, vendors in vendors_by_name.items():
        if any(entry_counts[vendor] > 1 for vendor in vendors):
            yield name
