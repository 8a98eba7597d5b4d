"""Finds the configuration in what people keep it in: a values file, or the chart's manifests."""

from collections.abc import Iterator

import yaml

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


def unwrap(data: bytes, path: str) -> tuple[yaml.Node, str]:
    """The document with `resources`, and what to call it in a message."""
    documents = document.nodes(data, path)
    if any(_get(each, "kind") for each in documents):
        if len(found := list(_in_config_maps(documents))) != 1:
            raise ConfigError(f"{path}: expected one ConfigMap with {_KEY!r}, found {len(found)}")
        path = f"{path} ({_KEY})"
        documents = document.nodes(found[0].encode(errors="replace"), path)
    if not documents:
        raise ConfigError(f"{path}: line 1: the file is empty")
    if len(documents) > 1:
        line = documents[1].start_mark.line + 1
        raise ConfigError(f"{path}: line {line}: a second document starts here; expected one")
    return documents[0], path


def _in_config_maps(documents: list[yaml.Node]) -> Iterator[str]:
    for each in documents:
        for item in items(_get(each, "items") or each):
            if isinstance(text := _get(_get(item, "data"), _KEY), yaml.ScalarNode):
                yield text.value


def _get(node: yaml.Node | None, key: str) -> yaml.Node | None:
    entries = node.value if isinstance(node, yaml.MappingNode) else ()
    return next((value for name, value in entries if name.value == key), None)
