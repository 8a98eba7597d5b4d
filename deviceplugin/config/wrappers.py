"""Finds the configuration in a file, which may have it wrapped in a Kubernetes manifest.

A plain configuration and a Helm values file have `resources` at the top. A file whose documents
have a `kind` is searched for the chart's ConfigMap, a Flux HelmRelease or an Argo CD Application.
"""

from collections.abc import Iterator

import yaml
from msgspec import Struct

from deviceplugin.config import document
from deviceplugin.config.errors import ConfigError
from deviceplugin.config.walker import items

CHART_KEYS = (
    "serveAll",
    "handoffGuard",
    "image",
    "imagePullSecrets",
    "prepare",
    "dra",
    "fabric",
    "kubeletDir",
    "devicePluginDir",
    "stateDir",
    "rescanInterval",
    "logFormat",
    "extraEnv",
    "metrics",
    "containerResources",
    "priorityClassName",
    "nodeSelector",
    "tolerations",
    "affinity",
    "podAnnotations",
    "seLinuxOptions",
    "openshift",
    "global",
    "cluster",
    "controller",
    "updateStrategy",
    "extraArgs",
    "extraVolumes",
    "extraVolumeMounts",
    "networkPolicy",
    "podLabels",
    "commonLabels",
    "nameOverride",
    "fullnameOverride",
)
"""The top-level keys of the chart's values, apart from `resources`."""
HELM_HEADINGS = ("USER-SUPPLIED VALUES", "COMPUTED VALUES")
"""`helm get values` prints one of these first, and YAML takes that line for a key."""
_CONFIG_MAP_KEY = "config.yaml"


class Unwrapped(Struct, frozen=True):
    """A configuration that has been found in a file, and has yet to be checked."""

    root: yaml.Node
    """The mapping that has `resources`."""
    path: str
    """What messages call the configuration: its file, and the key if it is embedded as text."""
    is_rendered: bool = False
    """The configuration is from the chart's ConfigMap, so it is no set of Helm values."""
    is_partial: bool = False
    """The HelmRelease or Application takes further values from elsewhere."""


def unwrap(data: bytes, path: str) -> Unwrapped:
    """The configuration in a file's content. Raises ConfigError unless there is exactly one."""
    roots = document.nodes(data, path)
    if not any(_get(root, "kind") for root in roots):
        return Unwrapped(_only_document(roots, path), path)

    found: list[Unwrapped] = []
    for root in roots:
        # A List, as `kubectl get` prints it, has its manifests under `items`.
        for manifest in items(_get(root, "items") or root):
            found += _in_config_map(manifest, path)
            found += _in_flux_release(manifest, path)
            found += _in_argo_application(manifest, path)
    if len(found) > 1:
        found = [config for config in found if config.is_rendered or _is_for_our_chart(config.root)]
    if len(found) != 1:
        raise ConfigError(
            f"{path}: expected one ConfigMap with {_CONFIG_MAP_KEY!r}, or one HelmRelease or "
            f"Application with our values in it, found {len(found)}"
        )
    return found[0]


def _only_document(documents: list[yaml.Node], path: str) -> yaml.Node:
    if not documents:
        raise ConfigError(f"{path}: line 1: the file is empty")
    if len(documents) > 1:
        line = documents[1].start_mark.line + 1
        raise ConfigError(f"{path}: line {line}: a second document starts here; expected one")
    return documents[0]


def _in_config_map(manifest: yaml.Node, path: str) -> Iterator[Unwrapped]:
    text = _get(_get(manifest, "data"), _CONFIG_MAP_KEY)
    if isinstance(text, yaml.ScalarNode):
        name = f"{path} ({_CONFIG_MAP_KEY})"
        yield Unwrapped(_embedded_document(text, name), name, is_rendered=True)


def _in_flux_release(manifest: yaml.Node, path: str) -> Iterator[Unwrapped]:
    spec = _get(manifest, "spec")
    if values := _get(spec, "values"):
        yield Unwrapped(values, path, is_partial=bool(_get(spec, "valuesFrom")))


def _in_argo_application(manifest: yaml.Node, path: str) -> Iterator[Unwrapped]:
    spec = _get(manifest, "spec")
    sources = _get(spec, "sources") or _get(spec, "source")
    if sources is None:
        return
    for source in items(sources):
        helm = _get(source, "helm")
        is_partial = bool(_get(helm, "valueFiles") or _get(helm, "parameters"))
        values, text = _get(helm, "valuesObject"), _get(helm, "values")
        if values:
            yield Unwrapped(values, path, is_partial=is_partial)
        elif isinstance(text, yaml.ScalarNode):
            name = f"{path} (values)"
            yield Unwrapped(_embedded_document(text, name), name, is_partial=is_partial)


def _embedded_document(text: yaml.ScalarNode, name: str) -> yaml.Node:
    """Parses the YAML document that a manifest carries as a string."""
    return _only_document(document.nodes(text.value.encode(errors="replace"), name), name)


def _is_for_our_chart(values: yaml.Node) -> bool:
    """Whether these are our values. Other charts have `resources` too, but as a mapping."""
    lists_resources = isinstance(_get(values, "resources"), yaml.SequenceNode)
    return lists_resources or _get(values, "serveAll") is not None


def _get(node: yaml.Node | None, key: str) -> yaml.Node | None:
    """The value of a key. None if the key is missing, or if the node is no mapping."""
    if not isinstance(node, yaml.MappingNode):
        return None
    return next((value for name, value in node.value if name.value == key), None)
