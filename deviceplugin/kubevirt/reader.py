"""Reads a KubeVirt or HyperConverged resource into `KubeVirtSettings`.

The settings have three possible places:

- A KubeVirt resource has them in `spec.configuration`.
- A HyperConverged of version v1beta1 has them in `spec` itself.
- A HyperConverged of version v1 has them in `spec.virtualization`.

The input may also be a patch, which has no `kind`. The place then tells what it is a patch for.
"""

import re
from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.config import document
from deviceplugin.config.errors import ConfigError
from deviceplugin.kubevirt.permits import Entry, KubeVirtSettings

_EntryValue = str | bool | list[dict[str, str]] | None
"""The value of a field in an entry of `permittedHostDevices`."""
_TOOLS_BY_MARK = {
    "toolkit.fluxcd.io/": "Flux",
    "argocd.argoproj.io/": "Argo CD",
    "objectset.rio.cattle.io/": "Rancher",
    "kapp.k14s.io/": "kapp",
    "configmanagement.gke.io/": "Config Sync",
    "meta.helm.sh/": "Helm",
    "app.kubernetes.io/instance": "a tool such as Argo CD",
}
"""The tools that manage resources, by a part of the key of a label or annotation that they set."""
_MINOR_OFFSETS = {1: 10, 4: 14}
"""How far a HyperConverged's minor version is ahead of KubeVirt's, by its major version.

HyperConverged 1.18 and OpenShift Virtualization 4.22 both bring KubeVirt 1.8.
"""


class _Camel(Struct, rename="camel"):
    """The base of the parts of a resource, whose keys are in camel case."""


class _Developer(_Camel):
    """`developerConfiguration`, where a KubeVirt resource has its feature gates."""

    feature_gates: list[str] | None = None
    disabled_feature_gates: list[str] | None = None


class _Mdevs(_Camel):
    """`mediatedDevicesConfiguration`, or one of its entries for some of the nodes."""

    enabled: bool | None = None
    mediated_device_types: list[str] | None = None
    mediated_devices_types: list[str] | None = None
    """An older spelling of the key above."""
    node_mediated_device_types: list["_Mdevs"] | None = None

    def types(self) -> list[str]:
        """The types that KubeVirt is told to make, on any node."""
        types = list(self.mediated_device_types or self.mediated_devices_types or ())
        for for_nodes in self.node_mediated_device_types or ():
            types += for_nodes.types()
        return types


class _Configuration(_Camel):
    """The settings that we read, in whichever of the three places they are."""

    permitted_host_devices: dict[str, list[dict[str, _EntryValue]] | None] | None = None
    developer_configuration: _Developer | None = None
    mediated_devices_configuration: _Mdevs | None = None


class _Spec(_Configuration):
    """A resource's `spec`, with all three places."""

    configuration: _Configuration | None = None
    virtualization: _Configuration | None = None
    feature_gates: Any = None
    """The feature gates of a HyperConverged: a mapping in v1beta1, and a list in v1."""


class _OwnerReference(_Camel):
    kind: str = ""


class _Metadata(_Camel):
    name: str = ""
    namespace: str = ""
    resource_version: str = ""
    labels: dict[str, Any] | None = None
    annotations: dict[str, Any] | None = None
    owner_references: list[_OwnerReference] | None = None


class _Object(_Camel):
    """Any Kubernetes object. Its `spec` is checked only once it is known to be one that we read."""

    api_version: str = ""
    kind: str = ""
    metadata: _Metadata | None = None
    spec: dict[str, Any] | None = None
    status: dict[str, Any] | None = None


def read(path: str) -> KubeVirtSettings:
    """The settings in a YAML or JSON file. Raises ConfigError if it does not have them."""
    return parse(document.values(document.read(path), path), path)


def parse(documents: Sequence[object], path: str) -> KubeVirtSettings:
    """The settings among some documents. `path` names their source, for the errors.

    If they have both a HyperConverged and the KubeVirt resource that it owns, the HyperConverged
    counts. The KubeVirt resource then only adds its version and its disabled gates.
    """
    objects = document.typed(documents, list[_Object], path)
    kubevirts = [body for body in objects if body.kind == "KubeVirt"]
    hyperconvergeds = [body for body in objects if body.kind == "HyperConverged"]
    patches = [body for body in objects if not body.kind and body.spec]
    found = hyperconvergeds or kubevirts or patches
    if len(found) != 1:
        raise ConfigError(
            f"{path}: expected one KubeVirt or HyperConverged resource, found {len(found)}"
        )
    settings = _settings(found[0], path)
    disabled_gates = list(settings.disabled_gates)
    if settings.hyperconverged:
        for owned in kubevirts:
            disabled_gates += _settings(owned, path).disabled_gates
    version = _first_known_version([*kubevirts, *found])
    return replace(settings, version=version, disabled_gates=disabled_gates)


def _settings(body: _Object, path: str) -> KubeVirtSettings:
    """The settings of one resource or patch, all but the version."""
    spec = document.typed(body.spec or {}, _Spec, path)
    is_hyperconverged = body.kind == "HyperConverged" if body.kind else not spec.configuration
    is_v1 = body.api_version.endswith("/v1") if body.api_version else bool(spec.virtualization)
    if not is_hyperconverged:
        configuration = spec.configuration or _Configuration()
    elif is_v1:
        configuration = spec.virtualization or _Configuration()
    else:
        configuration = spec

    developer = configuration.developer_configuration or _Developer()
    feature_gates = developer.feature_gates or ()
    disabled_gates = developer.disabled_feature_gates or ()
    gates_on = [*feature_gates, *_hyperconverged_gates(spec, on=True)]
    mdevs = configuration.mediated_devices_configuration or _Mdevs()
    metadata = body.metadata or _Metadata()
    return KubeVirtSettings(
        hyperconverged=is_hyperconverged,
        permitted=_permitted(configuration, path),
        feature_gates=feature_gates,
        disabled_gates=[*disabled_gates, *_hyperconverged_gates(spec, on=False)],
        api_version="v1" if is_v1 else "v1beta1",
        manager=_manager(metadata),
        handles_mdevs=_handles_mdevs(mdevs, gates_on),
        made_types=frozenset(mdevs.types()),
        name=metadata.name,
        namespace=metadata.namespace,
        resource_version=metadata.resource_version,
    )


def _permitted(configuration: _Configuration, path: str) -> dict[str, Sequence[Entry]] | None:
    """The lists of `permittedHostDevices`. Raises ConfigError for an entry that has no name."""
    if configuration.permitted_host_devices is None:
        return None
    lists: dict[str, Sequence[Entry]] = {}
    for kind, entries in configuration.permitted_host_devices.items():
        lists[kind] = entries or []
        for entry in lists[kind]:
            if not isinstance(entry.get("resourceName"), str):
                raise ConfigError(
                    f"{path}: an entry of permittedHostDevices needs a resourceName: {entry}"
                )
    return lists


def _handles_mdevs(mdevs: _Mdevs, gates_on: Sequence[str]) -> bool:
    """Whether KubeVirt makes and deletes mdevs. Before 1.8, only a gate could turn that off."""
    if mdevs.enabled is not None:
        return mdevs.enabled
    return "disablemdevconfiguration" not in map(str.lower, gates_on)


def _hyperconverged_gates(spec: _Spec, *, on: bool) -> list[str]:
    """The feature gates that a HyperConverged turns on, or with `on=False`, turns off."""
    gates = spec.feature_gates
    if isinstance(gates, dict):  # v1beta1
        return [str(name) for name, is_on in gates.items() if is_on is on]
    names = []
    if isinstance(gates, list):  # v1
        for gate in gates:
            if isinstance(gate, dict):
                is_on = gate.get("state") != "Disabled"
                if is_on == on:
                    names.append(str(gate.get("name")))
    return names


def _manager(metadata: _Metadata) -> str | None:
    """The operator or tool that manages a resource, going by its owners, labels and annotations."""
    if owners := [owner.kind for owner in metadata.owner_references or ()]:
        return "HyperConverged" if "HyperConverged" in owners else owners[0]
    managed_by = (metadata.labels or {}).get("app.kubernetes.io/managed-by")
    if managed_by == "hco-operator":
        return "HyperConverged"
    keys = [*(metadata.labels or ()), *(metadata.annotations or ())]
    for mark, tool in _TOOLS_BY_MARK.items():
        if any(mark in key for key in keys):
            return tool
    return str(managed_by) if managed_by else None


def _first_known_version(objects: Sequence[_Object]) -> tuple[int, ...]:
    for body in objects:
        if version := _version(body):
            return version
    return ()


def _version(body: _Object) -> tuple[int, ...]:
    """KubeVirt's version, as far as a resource's status tells it. Empty if it does not."""
    status = body.status or {}
    text = str(status.get("observedKubeVirtVersion") or status.get("versions"))
    found = re.search(r"(\d{1,3})\.(\d{1,3})\.(\d{1,3})", text)
    if not found:
        return ()
    major, minor, patch = map(int, found.groups())
    if body.kind == "KubeVirt":
        return major, minor, patch
    # A HyperConverged shows its own version, from which only KubeVirt's first two numbers follow.
    return (1, minor - _MINOR_OFFSETS[major]) if major in _MINOR_OFFSETS else ()
