"""Finds the configuration in what people keep it in: a values file, or the chart's manifests."""

from collections.abc import Iterator

import yaml
from msgspec import Struct

from deviceplugin.config import document
from deviceplugin.config.errors import ConfigError
from deviceplugin.config.walker import items

CHART_KEYS = (
    *("serveAll", "handoffGuard", "image", "imagePullSecrets", "prepare", "dra", "kubeletDir"),
    *("devicePluginDir", "stateDir", "rescanInterval", "logFormat", "extraEnv", "metrics"),
    *("containerResources", "priorityClassName", "nodeSelector", "tolerations", "affinity"),
    *("podAnnotations", "seLinuxOptions", "openshift", "global", "cluster", "updateStrategy"),
    *("extraArgs", "extraVolumes", "extraVolumeMounts", "networkPolicy", "podLabels"),
    *("commonLabels", "nameOverride", "fullnameOverride"),
)
HELM_HEADINGS = ("USER-SUPPLIED VALUES", "COMPUTED VALUES")
"""`helm get values` prints one of these first."""
_KEY = "config.yaml"


class Unwrapped(Struct, frozen=True):
    root: yaml.Node
    """The document with `resources`."""
    path: str
    """What to call it in a message."""
    is_rendered: bool = False
    """It is from the chart's ConfigMap, and so no values."""
    is_partial: bool = False
    """The object that it is from takes further values from elsewhere."""


def unwrap(data: bytes, path: str) -> Unwrapped:
    documents = document.nodes(data, path)
    if not any(_get(each, "kind") for each in documents):
        return Unwrapped(_only(documents, path), path)
    objects = [item for each in documents for item in items(_get(each, "items") or each)]
    found = [each for item in objects for each in _inside(item, path)]
    if len(found) > 1:  # other charts' values, where `resources` is a mapping
        found = [each for each in found if each.is_rendered or _is_ours(each.root)]
    if len(found) != 1:
        raise ConfigError(
            f"{path}: expected one ConfigMap with {_KEY!r}, or one HelmRelease or Application "
            f"with our values in it, found {len(found)}"
        )
    return found[0]


def _only(documents: list[yaml.Node], path: str) -> yaml.Node:
    if not documents:
        raise ConfigError(f"{path}: line 1: the file is empty")
    if len(documents) > 1:
        line = documents[1].start_mark.line + 1
        raise ConfigError(f"{path}: line {line}: a second document starts here; expected one")
    return documents[0]


def _inside(item: yaml.Node, path: str) -> Iterator[Unwrapped]:
    def embedded(text: yaml.Node, key: str, **facts: bool) -> Unwrapped:
        name = f"{path} ({key})"
        root = _only(document.nodes(text.value.encode(errors="replace"), name), name)
        return Unwrapped(root, name, **facts)

    spec = _get(item, "spec")
    if isinstance(text := _get(_get(item, "data"), _KEY), yaml.ScalarNode):
        yield embedded(text, _KEY, is_rendered=True)
    if values := _get(spec, "values"):  # Flux
        yield Unwrapped(values, path, is_partial=bool(_get(spec, "valuesFrom")))
    sources = _get(spec, "sources") or _get(spec, "source")  # Argo CD
    for helm in (_get(source, "helm") for source in (items(sources) if sources else ())):
        is_partial = bool(_get(helm, "valueFiles") or _get(helm, "parameters"))
        if values := _get(helm, "valuesObject"):
            yield Unwrapped(values, path, is_partial=is_partial)
        elif isinstance(text := _get(helm, "values"), yaml.ScalarNode):
            yield embedded(text, "values", is_partial=is_partial)


def _is_ours(values: yaml.Node) -> bool:
    return isinstance(_get(values, "resources"), yaml.SequenceNode) or bool(
        _get(values, "serveAll")
    )


def _get(node: yaml.Node | None, key: str) -> yaml.Node | None:
    entries = node.value if isinstance(node, yaml.MappingNode) else ()
    return next((value for name, value in entries if name.value == key), None)
