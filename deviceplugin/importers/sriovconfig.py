"""Reads the SR-IOV plugin's config.json."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.config import document
from deviceplugin.config.errors import ConfigError

_SRIOV_KEY = "config.json"
_SRIOV_OPERATOR_PREFIX = "openshift.io"


class _ConfigMap(Struct):
    kind: str = ""
    data: dict[str, Any] | None = None


class SriovResource(Struct):
    """Keys are in lower case, as that plugin ignores their case."""

    resourcename: str
    resourceprefix: str | None = None
    devicetype: str | None = None
    excludetopology: bool | None = None
    additionalinfo: Any = None
    selectors: dict[str, Any] | list[dict[str, Any]] | None = None


class _SriovFile(Struct):
    resourcelist: list[SriovResource] | None


def read(path: str, node_name: str, prefix: str | None) -> list[SriovResource]:
    """Takes the file or its ConfigMap. That of the operator has a file for each node."""
    documents = document.values(document.read(path), path)
    if any(isinstance(each, dict) and "kind" in each for each in documents):
        key, text = _in_config_map(
            document.typed(documents, list[_ConfigMap], path), node_name, path
        )
        path, prefix = (
            f"{path} ({key})",
            prefix or (None if "json" in key else _SRIOV_OPERATOR_PREFIX),
        )
        documents = document.values(text.encode(errors="replace"), path)
    if len(documents) != 1:
        raise ConfigError(
            f"{path}: expected one document with 'resourceList', found {len(documents)}"
        )
    listed = document.typed(_lower_keys(documents[0]), _SriovFile, path).resourcelist or []
    return [replace(each, resourceprefix=each.resourceprefix or prefix) for each in listed]


def _in_config_map(objects: Sequence[_ConfigMap], node_name: str, path: str) -> tuple[str, str]:
    maps = (each.data or {} for each in objects if each.kind == "ConfigMap")
    texts = [(key, text) for data in maps for key, text in data.items() if isinstance(text, str)]
    found = [(key, text) for key, text in texts if "resourcelist" in text.lower()]
    named = [each for key in (node_name, _SRIOV_KEY) for each in found if each[0] == key]
    if len(found) == 1 or (named and [key for key, _ in named].count(named[0][0]) == 1):
        return (named or found)[0]
    keys = ", ".join(key for key, _ in found[:8])
    raise ConfigError(
        f"{path}: expected one ConfigMap entry with 'resourceList', found {len(found)}"
        + (f" ({keys}); choose a node's with --node-name" if found else "")
    )


def _lower_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key).lower(): _lower_keys(each) for key, each in value.items()}
    return list(map(_lower_keys, value)) if isinstance(value, list) else value
