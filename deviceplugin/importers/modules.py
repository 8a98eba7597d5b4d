"""Writes the GPUs' module IDs into `fabric.modules` of the entries that have those GPUs.

A wrong ID would link the GPUs of two tenants, and a GPU that has none is withheld. So whatever does
not fit the nodes exactly is refused.
"""

import copy
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.config.errors import ConfigError
from deviceplugin.core.selection.resources import Guard
from deviceplugin.doctor.findings import short_list
from deviceplugin.importers import entrylist
from deviceplugin.importers.configfile import Configured
from deviceplugin.importers.entrylist import ThisNode
from deviceplugin.suggestions.entries import NodeSuggestions, ResourceEntry

_OWN_ENTRIES = "give each model of server an entry of its own, with `nodes`"


class _NodeEntries(Struct, frozen=True):
    """One node's answer, with the entry that each of its GPUs has."""

    node: ThisNode
    found: NodeSuggestions
    by_gpu: Mapping[str, ResourceEntry]


def with_module_ids(
    ids: Mapping[str, int], kept: Configured, answers: Sequence[tuple[ThisNode, NodeSuggestions]]
) -> tuple[Configured, dict[str, NodeSuggestions]]:
    """The configured entries, and each node's suggestions by its name, with `ids` in them.

    The IDs are for the nodes that have a GPU at each of their addresses. Raises ConfigError.
    """
    kept = copy.deepcopy(kept)
    nodes = [_entries_of(node, copy.deepcopy(found), kept) for node, found in answers]
    results = {each.node.name: each.found for each in nodes}
    for each in _fitting(ids, nodes):
        entries = {entry["name"]: entry for gpu, entry in each.by_gpu.items() if gpu in ids}
        for entry in entries.values():
            _check_is_complete(entry, ids, nodes)
            _write(entry, ids, kept.guard_in_force(each.node.guard))
        notes = [
            f"{name} has the module IDs of this model of server, so keep it to such nodes"
            for name in entries
        ]
        if without := [gpu for gpu in ids if gpu not in each.by_gpu]:
            notes.append(f"no entry has {short_list(without)}, so no partition with those is used")
        results[each.node.name] = replace(each.found, notes=(*each.found.notes, *notes))
    return kept, results


def _entries_of(node: ThisNode, found: NodeSuggestions, kept: Configured) -> _NodeEntries:
    by_name = node.serving(kept.resources)
    for suggestion in found.suggestions:
        by_name |= {entry["name"]: entry for entry in suggestion.resources}
    by_gpu = {gpu: by_name[name] for gpu, name in found.gpus.items() if name in by_name}
    return _NodeEntries(node, found, by_gpu)


def _fitting(ids: Mapping[str, int], nodes: Sequence[_NodeEntries]) -> list[_NodeEntries]:
    """The nodes that the IDs are for. Raises ConfigError if there is none, or that is unclear."""
    with_gpus = [each for each in nodes if ids.keys() <= each.found.gpus.keys()]
    if not with_gpus:
        nearest = max(nodes, key=lambda each: len(ids.keys() & each.found.gpus.keys()))
        lacking = short_list([gpu for gpu in ids if gpu not in nearest.found.gpus])
        raise ConfigError(
            f"--modules: {nearest.node.name} has no NVIDIA GPU at {lacking}; the file has to be "
            "from a server of that model, and not from a VM, whose addresses are its own"
        )
    fitting = [each for each in with_gpus if not ids.keys().isdisjoint(each.by_gpu)]
    if not fitting:
        raise ConfigError(
            f"--modules: no entry has {short_list(list(ids))}; without --modules, `init` says "
            "why it leaves them out"
        )
    names = {
        frozenset(entry["name"] for gpu, entry in each.by_gpu.items() if gpu in ids)
        for each in fitting
    }
    if len(names) > 1:
        raise ConfigError(
            f"--modules: {short_list([each.node.name for each in fitting])} have GPUs of different "
            "resources at these addresses; name the node that the file is from"
        )
    return fitting


def _check_is_complete(
    entry: ResourceEntry, ids: Mapping[str, int], nodes: Sequence[_NodeEntries]
) -> None:
    """Raises ConfigError if the entry has a GPU, on any node, that the IDs leave out."""
    for each in nodes:
        missing = [gpu for gpu, its in each.by_gpu.items() if its is entry and gpu not in ids]
        if missing:
            raise ConfigError(
                f"--modules: the file has no module ID for {short_list(missing)}, which "
                f"{entry['name']} has on {each.node.name}; save `nvidia-smi -q` while every GPU "
                f"is on NVIDIA's driver, or {_OWN_ENTRIES}"
            )


def _write(entry: ResourceEntry, ids: Mapping[str, int], guard: Guard) -> None:
    """Sets the entry's `fabric.modules`, and keeps the other keys of its `fabric`."""
    (resource,) = entrylist.parse([entry]).resources
    if resource.fabric and resource.fabric.modules and dict(resource.fabric.modules) != ids:
        raise ConfigError(
            f"--modules: {resource.name} has other module IDs already; take its `modules` out if "
            f"they are wrong, or {_OWN_ENTRIES}"
        )
    others = entry["fabric"] if isinstance(entry.get("fabric"), dict) else {}
    entry["fabric"] = others | {"modules": dict(ids)}
    try:
        entrylist.parse([entry], guard)
    except ConfigError as error:
        raise ConfigError(f"--modules: {entrylist.problems(error)}") from error
