"""Turns the file that `kubectl vfio diff` is given into the `Proposal` that it sends to nodes."""

import json

import yaml

from deviceplugin.config import document, scalars, schema, wrappers
from deviceplugin.config.errors import ConfigError
from deviceplugin.config.walker import Walker
from deviceplugin.fleet.requests import MAX_CONFIG, Proposal

_KEYS_FOR_NODES = "resources", "serveAll", "handoffGuard"
"""No other value is sent: every viewer can read a VFIONode, and `extraEnv` may be secret."""


def read(path: str) -> Proposal:
    """Reads a configuration or a values file. The proposal gets its `expires` when it is sent."""
    data = document.read(path)
    schema.parse(data, path)  # so that a mistake is reported once, and not by every node
    root = wrappers.unwrap(data, path).root
    walker = Walker(path)
    top = walker.mapping(root, "the file", None)
    config = json.dumps({key: _as_json(walker, top[key]) for key in _KEYS_FOR_NODES if key in top})
    if len(config) > MAX_CONFIG:
        raise ConfigError(f"{path}: its resources are past the limit of {MAX_CONFIG // 1024} KiB")
    if "prepare" not in top:  # a plain configuration, or values of which some are elsewhere
        return Proposal(config, expires=0)

    switches = walker.mapping(top["prepare"], "prepare", None)
    on = {key for key, value in switches.items() if walker.scalar(value, key, scalars.boolean)}
    prepares = bool(on & {"enabled", "watch", "external"})
    # The values do not say how a `prepare` that runs outside the chart is set.
    restores = None if "external" in on else "restore" in on
    return Proposal(config, expires=0, prepares=prepares, restores=restores)


def _as_json(walker: Walker, node: yaml.Node) -> object:
    """The YAML node as dicts and lists. Each scalar stays the text that was written."""
    if isinstance(node, yaml.MappingNode):
        entries = walker.mapping(node, "it", None)
        return {key: _as_json(walker, value) for key, value in entries.items()}
    if isinstance(node, yaml.SequenceNode):
        return [_as_json(walker, item) for item in node.value]
    return node.value
