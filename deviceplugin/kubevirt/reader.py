"""Reads a KubeVirt or HyperConverged resource."""

import re
from collections.abc import Sequence
from itertools import chain
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.config import document
from deviceplugin.config.errors import ConfigError
from deviceplugin.kubevirt.permits import KubeVirtSettings

_Value = str | bool | list[dict[str, str]] | None
_TOOLS = {
    "toolkit.fluxcd.io/": "Flux",
    "argocd.argoproj.io/": "Argo CD",
    "objectset.rio.cattle.io/": "Rancher",
    "kapp.k14s.io/": "kapp",
    "configmanagement.gke.io/": "Config Sync",
    "meta.helm.sh/": "Helm",
    "app.kubernetes.io/instance": "a tool such as Argo CD",
}
"""By a part of the keys of the labels or annotations that each leaves."""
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


class _Configuration(_Camel):
    permitted_host_devices: dict[str, list[dict[str, _Value]] | None] | None = None
    developer_configuration: _Developer | None = None
    mediated_devices_configuration: _Mdevs | None = None


class _Spec(_Configuration):
    configuration: _Configuration | None = None
    virtualization: _Configuration | None = None
    feature_gates: Any = None


class _OwnerReference(_Camel):
    kind: str = ""


class _Metadata(_Camel):
    labels: dict[str, Any] | None = None
    annotations: dict[str, Any] | None = None
    owner_references: list[_OwnerReference] | None = None


class _Object(_Camel):
    api_version: str = ""
    kind: str = ""
    metadata: _Metadata | None = None
    spec: dict[str, Any] | None = None
    status: dict[str, Any] | None = None


def read(path: str) -> KubeVirtSettings:
    return parse(document.values(document.read(path), path), path)


def parse(documents: Sequence[object], path: str) -> KubeVirtSettings:
    """Of a HyperConverged and the KubeVirt resource that it owns, the first is what counts."""
    objects = document.typed(documents, list[_Object], path)
    own = [each for each in objects if each.kind == "KubeVirt"]
    found = [each for each in objects if each.kind == "HyperConverged"] or own
    found = found or [each for each in objects if not each.kind and each.spec]  # a patch
    if len(found) != 1:
        raise ConfigError(
            f"{path}: expected one KubeVirt or HyperConverged resource, found {len(found)}"
        )
    version = next(filter(None, map(_version, (*own, *found))), ())
    settings = replace(_cluster(found[0], path), version=version)
    owned = (_cluster(each, path).disabled_gates for each in own if settings.hyperconverged)
    return replace(settings, disabled_gates=[*settings.disabled_gates, *chain(*owned)])


def _cluster(body: _Object, path: str) -> KubeVirtSettings:
    spec = document.typed(body.spec or {}, _Spec, path)
    hyperconverged = body.kind == "HyperConverged" or not (body.kind or spec.configuration)
    is_v1 = body.api_version.endswith("/v1") if body.api_version else bool(spec.virtualization)
    if hyperconverged:
        settings = (spec.virtualization if is_v1 else spec) or _Configuration()
    else:
        settings = spec.configuration or _Configuration()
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
    gates = [*(developer.feature_gates or ()), *_gates(spec.feature_gates, on=True)]
    by_gate = "disablemdevconfiguration" not in map(str.lower, gates)
    return KubeVirtSettings(
        hyperconverged,
        None if permitted is None else {kind: entries or [] for kind, entries in permitted.items()},
        developer.feature_gates or (),
        [*(developer.disabled_feature_gates or ()), *_gates(spec.feature_gates, on=False)],
        api_version="v1" if is_v1 else "v1beta1",
        manager=_manager(body.metadata or _Metadata()),
        handles_mdevs=by_gate if mdevs.enabled is None else mdevs.enabled,
        made_types=frozenset(mdevs.types()),
    )


def _gates(gates: object, *, on: bool) -> list[str]:
    """Those of a HyperConverged: a mapping in v1beta1, and a list in v1."""
    if isinstance(gates, dict):
        return [str(name) for name, state in gates.items() if state is on]
    listed = (gate for gate in gates if isinstance(gate, dict)) if isinstance(gates, list) else ()
    return [str(gate.get("name")) for gate in listed if (gate.get("state") != "Disabled") == on]


def _manager(metadata: _Metadata) -> str | None:
    label = (metadata.labels or {}).get("app.kubernetes.io/managed-by")
    if owners := [owner.kind for owner in metadata.owner_references or ()]:
        return "HyperConverged" if "HyperConverged" in owners else owners[0]
    if label == "hco-operator":
        return "HyperConverged"
    marks = [*(metadata.labels or ()), *(metadata.annotations or ())]
    tools = (tool for mark, tool in _TOOLS.items() if any(mark in key for key in marks))
    return next(tools, str(label) if label else None)


def _version(body: _Object) -> tuple[int, ...]:
    status = body.status or {}
    text = str(status.get("observedKubeVirtVersion") or status.get("versions"))
    if not (found := re.search(r"(\d{1,3})\.(\d{1,3})\.(\d{1,3})", text)):
        return ()
    major, minor, patch = map(int, found.groups())
    if body.kind == "KubeVirt":
        return major, minor, patch
    return (1, minor - _MINOR_OFFSETS[major]) if major in _MINOR_OFFSETS else ()
