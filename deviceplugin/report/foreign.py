"""Reads other tools' files: KubeVirt's resource, and the SR-IOV plugin's config.json."""

from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from deviceplugin.config import document
from deviceplugin.config.errors import ConfigError
from deviceplugin.report.kubevirt import Cluster

_T = TypeVar("_T")
_Value = str | bool | int | list[dict[str, str | int]] | None
_Permitted = dict[str, list[dict[str, _Value]] | None] | None


class _Developer(Struct, rename="camel"):
    feature_gates: list[str] | None = None
    disabled_feature_gates: list[str] | None = None


class _Configuration(Struct, rename="camel"):
    permitted_host_devices: _Permitted = None
    developer_configuration: _Developer | None = None


class _Spec(Struct, rename="camel"):
    configuration: _Configuration | None = None
    permitted_host_devices: _Permitted = None


class _Object(Struct):
    kind: str = ""
    spec: dict[str, Any] | None = None
    items: list["_Object"] = []


class SriovResource(Struct):
    """Keys are in lower case, as that plugin ignores their case."""

    resourcename: str
    resourceprefix: str | None = None
    devicetype: str | None = None
    excludetopology: bool | None = None
    additionalinfo: Any = None
    selectors: dict[str, Any] | list[dict[str, Any]] | None = None


class _SriovFile(Struct):
    resourcelist: list[SriovResource]


def kubevirt(path: str) -> Cluster:
    """Takes the resource itself, or the List that `kubectl get` prints."""
    objects = _typed(document.values(document.read(path), path), list[_Object], path)
    listed = [item for each in objects for item in each.items or [each]]
    found = [each for each in listed if each.kind in ("KubeVirt", "HyperConverged")]
    found = found or [each for each in listed if not each.kind and each.spec]  # a patch
    if len(found) != 1:
        raise ConfigError(
            f"{path}: expected one KubeVirt or HyperConverged resource, found {len(found)}"
        )
    spec = _typed(found[0].spec or {}, _Spec, path)
    configuration = spec.configuration or _Configuration()
    developer = configuration.developer_configuration or _Developer()
    hyperconverged = found[0].kind == "HyperConverged"
    permitted = (spec if hyperconverged else configuration).permitted_host_devices
    for entry in (entry for entries in (permitted or {}).values() for entry in entries or ()):
        if not isinstance(entry.get("resourceName"), str):
            raise ConfigError(
                f"{path}: an entry of permittedHostDevices needs a resourceName: {entry}"
            )
    return Cluster(
        hyperconverged,
        None if permitted is None else {kind: entries or [] for kind, entries in permitted.items()},
        developer.feature_gates or (),
        developer.disabled_feature_gates or (),
    )


def sriov(path: str) -> list[SriovResource]:
    documents = document.values(document.read(path), path)
    if len(documents) != 1:
        raise ConfigError(
            f"{path}: expected one document with 'resourceList', found {len(documents)}"
        )
    return _typed(_lower_keys(documents[0]), _SriovFile, path).resourcelist


def _lower_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key).lower(): _lower_keys(each) for key, each in value.items()}
    return list(map(_lower_keys, value)) if isinstance(value, list) else value


def _typed(value: object, kind: type[_T], path: str) -> _T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{path}: {error}") from error
