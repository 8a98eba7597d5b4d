"""Reads the SR-IOV plugin's config.json, by itself or inside a ConfigMap.

The plugin's own ConfigMap has the file under the key `config.json`. The SR-IOV operator's has one
file for each node, under the node's name.

The plugin ignores the case of keys. So all keys are put into lower case before they are read, and
the fields here are named to match.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.config import document
from deviceplugin.config.errors import ConfigError

_PLUGIN_KEY = "config.json"
_OPERATOR_PREFIX = "openshift.io"
"""The domain that the operator puts before its resources' names, unless it is told otherwise."""
_MAX_KEYS_SHOWN = 8


class _ConfigMap(Struct):
    kind: str = ""
    data: dict[str, Any] | None = None


class _ConfigMapEntry(Struct, frozen=True):
    key: str
    text: str

    @property
    def is_of_node(self) -> bool:
        """Whether the entry is the operator's, whose keys are the names of nodes."""
        return "json" not in self.key


class SriovResource(Struct):
    """A pool: an entry of the file's `resourceList`."""

    resourcename: str
    resourceprefix: str | None = None
    devicetype: str | None = None
    excludetopology: bool | None = None
    additionalinfo: Any = None
    selectors: dict[str, Any] | list[dict[str, Any]] | None = None
    # The file has none of the fields below. `read` sets them for the operator's pools.
    operator_nodes: tuple[str, ...] = ()
    """The nodes to which the operator gives this very pool."""
    is_everywhere: bool = True
    is_here: bool = True

    @property
    def name(self) -> str:
        return f"{self.resourceprefix or 'intel.com'}/{self.resourcename}"


class _SriovFile(Struct):
    resourcelist: list[SriovResource] | None


def read(path: str, node_name: str, prefix: str | None) -> list[SriovResource]:
    """The pools in a file or its ConfigMap. `prefix` is the domain for those that name none."""
    documents = document.values(document.read(path), path)
    if not any(isinstance(body, dict) and "kind" in body for body in documents):
        return _pools(documents, path, prefix)
    objects = document.typed(documents, list[_ConfigMap], path)
    ours = _entry_for_node(objects, node_name, path)
    if not ours.is_of_node:
        return _pools_in(ours, path, prefix)
    entries = [entry for entry in _entries_with_pools(objects) if entry.is_of_node]
    by_node = {entry.key: _pools_in(entry, path, prefix or _OPERATOR_PREFIX) for entry in entries}
    return _with_their_nodes(by_node, ours.key)


def _pools_in(entry: _ConfigMapEntry, path: str, prefix: str | None) -> list[SriovResource]:
    path = f"{path} ({entry.key})"
    return _pools(document.values(entry.text.encode(errors="replace"), path), path, prefix)


def _pools(documents: Sequence[object], path: str, prefix: str | None) -> list[SriovResource]:
    if len(documents) != 1:
        raise ConfigError(
            f"{path}: expected one document with 'resourceList', found {len(documents)}"
        )
    pools = document.typed(_lower_keys(documents[0]), _SriovFile, path).resourcelist or []
    return [replace(pool, resourceprefix=pool.resourceprefix or prefix) for pool in pools]


def _with_their_nodes(
    by_node: Mapping[str, Sequence[SriovResource]], this_node: str
) -> list[SriovResource]:
    """Each distinct pool of the operator's, with this node's first and in their order."""
    found: dict[str, tuple[SriovResource, list[str]]] = {}
    for node in sorted(by_node, key=lambda node: node != this_node):
        for pool in by_node[node]:
            _, nodes = found.setdefault(repr(pool), (pool, []))
            nodes.append(node)
    return [
        replace(
            pool,
            operator_nodes=tuple(sorted(set(nodes))),
            is_everywhere=set(nodes) == by_node.keys(),
            is_here=this_node in nodes,
        )
        for pool, nodes in found.values()
    ]


def _entry_for_node(objects: Sequence[_ConfigMap], node_name: str, path: str) -> _ConfigMapEntry:
    """The ConfigMap entry that has this node's pools. Raises ConfigError if that is not clear.

    Among several entries, the one under the node's name is taken, or else `config.json`.
    """
    found = _entries_with_pools(objects)
    if len(found) == 1:
        return found[0]
    of_node = [entry for entry in found if entry.key == node_name]
    preferred = of_node or [entry for entry in found if entry.key == _PLUGIN_KEY]
    if len(preferred) == 1:
        return preferred[0]
    problem = f"{path}: expected one ConfigMap entry with 'resourceList', found {len(found)}"
    if found:
        keys = ", ".join(entry.key for entry in found[:_MAX_KEYS_SHOWN])
        problem += f" ({keys}); choose a node's with --node-name"
    raise ConfigError(problem)


def _entries_with_pools(objects: Sequence[_ConfigMap]) -> list[_ConfigMapEntry]:
    """The entries of the ConfigMaps whose text mentions a `resourceList`."""
    found = []
    for body in objects:
        if body.kind == "ConfigMap":
            for key, text in (body.data or {}).items():
                if isinstance(text, str) and "resourcelist" in text.lower():
                    found.append(_ConfigMapEntry(key, text))
    return found


def _lower_keys(value: Any) -> Any:
    """A JSON value with its keys in lower case, at every depth."""
    if isinstance(value, dict):
        return {str(key).lower(): _lower_keys(item) for key, item in value.items()}
    return list(map(_lower_keys, value)) if isinstance(value, list) else value
