"""Joins the suggestions of many nodes, so that nodes with the same hardware share entries."""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

from msgspec.structs import replace

from deviceplugin.doctor.findings import short_list
from deviceplugin.suggestions.entries import LeftOut, NameScope, NodeSuggestions, Suggestion
from deviceplugin.suggestions.naming import UniqueNames

_Said = TypeVar("_Said", LeftOut, str)


def merged(
    by_node: Mapping[str, NodeSuggestions], configured: Iterable[str], *, is_whole_cluster: bool
) -> NodeSuggestions:
    """The suggestions for one file that all these nodes will follow.

    `configured` has the names of the file's other resources. A suggestion names its `nodes`, unless
    every node of the cluster has made it: no node is to give up a device that nobody has seen.
    """
    suggestions = []
    unique = UniqueNames(configured)
    for suggestion, nodes in _with_their_nodes(by_node):
        is_everywhere = is_whole_cluster and len(nodes) == len(by_node)
        # A drive is named by its place too, and a node that joins later may have another's there.
        names_nodes = suggestion.scope is NameScope.DEVICE or not is_everywhere
        resources = []
        for resource in suggestion.resources:
            name = resource["name"]
            if suggestion.scope is not NameScope.MODEL:
                name = unique.take(name)
            resources.append(resource | {"name": name} | ({"nodes": nodes} if names_nodes else {}))
        suggestions.append(replace(suggestion, resources=tuple(resources)))

    left_out = _nodes_of({node: answer.left_out for node, answer in by_node.items()})
    notes = _nodes_of({node: answer.notes for node, answer in by_node.items()})
    return NodeSuggestions(
        tuple(suggestions),
        tuple(LeftOut(f"{_on(nodes)}{each.device}", each.why) for each, nodes in left_out.items()),
        tuple(f"{_on(nodes)}{note}" for note, nodes in notes.items()),
    )


def _with_their_nodes(by_node: Mapping[str, NodeSuggestions]) -> list[tuple[Suggestion, list[str]]]:
    """Each distinct suggestion, as its first node words it, with all the nodes that share it."""
    found: dict[object, tuple[Suggestion, list[str]]] = {}
    for node, answer in by_node.items():
        for suggestion in answer.suggestions:
            alone_on = node if suggestion.scope is NameScope.DEVICE else None
            key = json.dumps(suggestion.resources), suggestion.is_taken, alone_on
            _, nodes = found.setdefault(key, (suggestion, []))
            nodes.append(node)
    return list(found.values())


def _nodes_of(by_node: Mapping[str, Collection[_Said]]) -> dict[_Said, list[str]]:
    nodes: dict[_Said, list[str]] = {}
    for node, all_said in by_node.items():
        for said in all_said:
            nodes.setdefault(said, []).append(node)
    return nodes


def _on(nodes: list[str]) -> str:
    return f"On {short_list(nodes)}: "
