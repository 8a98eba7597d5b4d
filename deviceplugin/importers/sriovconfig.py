"""Reads the SR-IOV plugin's config.json, by itself or inside a ConfigMap.

The plugin's own ConfigMap has the file under the key `config.json`. The SR-IOV operator's has one
file for each node, under the node's name.

The plugin ignores the case of keys. So all keys are put into lower case before they are read, and
the fields here are named to match.
"""

from collections.abc import Sequence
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


class SriovResource(Struct):
    """A pool: an entry of the file's `resourceList`."""

    resourcename: str
    resourceprefix: str | None = None
    devicetype: str | None = None
    excludetopology: bool | None = None
    additionalinfo: Any = None
    selectors: dict[str, Any] | list[dict[str, Any]] | None = None


class _SriovFile(Struct):
    resourcelist: list[SriovResource] | None


def read(path: str, node_name: str, prefix: str | None) -> list[SriovResource]:
    """The pools in a file or its ConfigMap. `prefix` is the domain for those that name none."""
    documents = document.values(document.read(path), path)
    is_kubernetes_object = any(isinstance(body, dict) and "kind" in body for body in documents)
    if is_kubernetes_object:
        objects = document.typed(documents, list[_ConfigMap], path)
        entry = _entry_for_node(objects, node_name, path)
        is_from_operator = "json" not in entry.key  # its keys are the names of nodes
        if is_from_operator and not prefix:
            prefix = _OPERATOR_PREFIX
        path = f"{path} ({entry.key})"
        documents = document.values(entry.text.encode(errors="replace"), path)
    if len(documents) != 1:
        raise ConfigError(
            f"{path}: expected one document with 'resourceList', found {len(documents)}"
        )
    pools = document.typed(_lower_keys(documents[0]), _SriovFile, path).resourcelist or []
    return [replace(pool, resourceprefix=pool.resourceprefix or prefix) for pool in pools]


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
