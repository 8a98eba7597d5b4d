"""A file as `kubectl vfio diff` sends it: only what a node would get of it."""

import json

import yaml

from deviceplugin.config import document, scalars, schema, wrappers
from deviceplugin.config.errors import ConfigError
from deviceplugin.config.walker import Walker
from deviceplugin.fleet.requests import MAX_CONFIG, Proposal

_FOR_NODES = "resources", "serveAll", "handoffGuard"


def read(path: str) -> Proposal:
    """Other values stay here: every viewer can read a VFIONode, and `extraEnv` may be secret."""
    schema.parse(data := document.read(path), path)
    found, walker = wrappers.unwrap(data, path), Walker(path)
    top = walker.mapping(found.root, "the file", None)
    config = json.dumps({key: _plain(walker, top[key]) for key in _FOR_NODES if key in top})
    if len(config) > MAX_CONFIG:
        raise ConfigError(f"{path}: its resources are past the limit of {MAX_CONFIG >> 10} KiB")
    if "prepare" not in top:  # a plain configuration, or values of which some are elsewhere
        return Proposal(config, 0)
    given = walker.mapping(top["prepare"], "prepare", None).items()
    on = {key for key, value in given if walker.scalar(value, key, scalars.boolean)}
    restores = None if "external" in on else "restore" in on
    return Proposal(config, 0, bool(on & {"enabled", "watch", "external"}), restores)


def _plain(walker: Walker, node: yaml.Node) -> object:
    if isinstance(node, yaml.MappingNode):
        return {key: _plain(walker, each) for key, each in walker.mapping(node, "it", None).items()}
    return (
        [_plain(walker, each) for each in node.value]
        if isinstance(node, yaml.SequenceNode)
        else node.value
    )
