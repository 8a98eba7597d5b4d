"""Reads other tools' files: KubeVirt's resource, and the SR-IOV plugin's config.json."""

import re
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.config import document
from deviceplugin.config.errors import ConfigError
from deviceplugin.report.kubevirt import Cluster

_T = TypeVar("_T")
_Value = str | bool | list[dict[str, str]] | None
_SRIOV_KEY = "config.json"
_SRIOV_OPERATOR_PREFIX = "openshift.io"
_MINOR_OFFSETS = {1: 10, 4: 14}
"""HyperConverged 1.18 and OpenShift Virtualization 4.22 both bring KubeVirt 1.8."""


class _Camel(Struct, rename="camel"):
    pass


class _Developer(_Camel):
    feature_gates: list[str] | None = None
    disabled_feature_gates: list[str] | None = None


class _Mdevs(_Camel):
    enabled: bool | None = None
    mediated_device_types: list[str] | None = None
    mediated_devices_types: list[str] | None = None
    """An older spelling."""
    node_mediated_device_types: list["_Mdevs"] | None = None

    def types(self) -> list[str]:
        by_node = (t for each in self.node_mediated_device_types or () for t in each.types())
        return [*(self.mediated_device_types or self.mediated_devices_types or ()), *by_node]


class _Settings(_Camel):
    permitted_host_devices: dict[str, list[dict[str, _Value]] | None] | None = None
    developer_configuration: _Developer | None = None
    mediated_devices_configuration: _Mdevs | None = None


class _Spec(_Settings):
    configuration: _Settings | None = None
    virtualization: _Settings | None = None
    feature_gates: Any = None


class _Owner(_Camel):
    kind: str = ""


class _Metadata(_Camel):
    labels: dict[str, Any] | None = None
    owner_references: list[_Owner] | None = None


class _Object(_Camel):
    api_version: str = ""
    kind: str = ""
    metadata: _Metadata | None = None
    spec: dict[str, Any] | None = None
    status: dict[str, Any] | None = None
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


def kubevirt(path: str) -> Cluster:
    return kubevirt_in(document.values(document.read(path), path), path)


def kubevirt_in(documents: Sequence[object], path: str) -> Cluster:
    """Of a HyperConverged and the KubeVirt resource that it owns, the first is what counts."""
    objects = _typed(documents, list[_Object], path)
    own = [each for each in objects if each.kind == "KubeVirt"]
    found = [each for each in objects if each.kind == "HyperConverged"] or own
    found = found or [each for each in objects if not each.kind and each.spec]  # a patch
    if len(found) != 1:
        raise ConfigError(
            f"{path}: expected one KubeVirt or HyperConverged resource, found {len(found)}"
        )
    version = next(filter(None, map(_version, (*own, *found))), ())
    return replace(_cluster(found[0], path), version=version)


def _cluster(body: _Object, path: str) -> Cluster:
    spec = _typed(body.spec or {}, _Spec, path)
    hyperconverged = body.kind == "HyperConverged" or not (body.kind or spec.configuration)
    is_v1 = body.api_version.endswith("/v1") if body.api_version else bool(spec.virtualization)
    if hyperconverged:
        settings = (spec.virtualization if is_v1 else spec) or _Settings()
    else:
        settings = spec.configuration or _Settings()
    developer = settings.developer_configuration or _Developer()
    mdevs, permitted = (
        settings.mediated_devices_configuration or _Mdevs(),
        settings.permitted_host_devices,
    )
    for entry in (entry for entries in (permitted or {}).values() for entry in entries or ()):
        if not isinstance(entry.get("resourceName"), str):
            raise ConfigError(
                f"{path}: an entry of permittedHostDevices needs a resourceName: {entry}"
            )
    gates = [*(developer.feature_gates or ()), *_gates_on(spec.feature_gates)]
    by_gate = "disablemdevconfiguration" not in map(str.lower, gates)
    return Cluster(
        hyperconverged,
        None if permitted is None else {kind: entries or [] for kind, entries in permitted.items()},
        developer.feature_gates or (),
        developer.disabled_feature_gates or (),
        api_version="v1" if is_v1 else "v1beta1",
        manager=_manager(body.metadata or _Metadata()),
        handles_mdevs=by_gate if mdevs.enabled is None else mdevs.enabled,
        made_types=frozenset(mdevs.types()),
    )


def _gates_on(gates: object) -> list[str]:
    """Those of a HyperConverged: a mapping in v1beta1, and a list in v1."""
    if isinstance(gates, dict):
        return [str(name) for name, on in gates.items() if on is True]
    listed = (gate for gate in gates if isinstance(gate, dict)) if isinstance(gates, list) else ()
    return [str(gate.get("name")) for gate in listed if gate.get("state") != "Disabled"]


def _manager(metadata: _Metadata) -> str | None:
    label = (metadata.labels or {}).get("app.kubernetes.io/managed-by")
    if owners := [owner.kind for owner in metadata.owner_references or ()]:
        return "HyperConverged" if "HyperConverged" in owners else owners[0]
    return "HyperConverged" if label == "hco-operator" else str(label) if label else None


def _version(body: _Object) -> tuple[int, ...]:
    status = body.status or {}
    text = str(status.get("observedKubeVirtVersion") or status.get("versions"))
    if not (found := re.search(r"(\d{1,3})\.(\d{1,3})\.(\d{1,3})", text)):
        return ()
    major, minor, patch = map(int, found.groups())
    if body.kind == "KubeVirt":
        return major, minor, patch
    return (1, minor - _MINOR_OFFSETS[major]) if major in _MINOR_OFFSETS else ()


def sriov(path: str, node_name: str = "", prefix: str | None = None) -> list[SriovResource]:
    """Takes the file or its ConfigMap. That of the operator has a file for each node."""
    documents = document.values(document.read(path), path)
    if any(isinstance(each, dict) and "kind" in each for each in documents):
        key, text = _in_config_map(_typed(documents, list[_Object], path), node_name, path)
        path, prefix = (
            f"{path} ({key})",
            prefix or (None if "json" in key else _SRIOV_OPERATOR_PREFIX),
        )
        documents = document.values(text.encode(errors="replace"), path)
    if len(documents) != 1:
        raise ConfigError(
            f"{path}: expected one document with 'resourceList', found {len(documents)}"
        )
    listed = _typed(_lower_keys(documents[0]), _SriovFile, path).resourcelist or []
    return [replace(each, resourceprefix=each.resourceprefix or prefix) for each in listed]


def _in_config_map(objects: Sequence[_Object], node_name: str, path: str) -> tuple[str, str]:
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


def _typed(value: object, kind: type[_T], path: str) -> _T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{path}: {error}") from error
