"""Turns a configuration file into resources, or reports all of its mistakes at once.

A function here that finds a mistake tells the `Walker`, and goes on with a placeholder, so that the
rest of the file is checked too. `parse` raises at the end, so no placeholder reaches a caller.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache, partial
from typing import Any

import yaml
from msgspec import Struct

from deviceplugin.config import conflicts, document, scalars, wrappers
from deviceplugin.config.errors import ConfigError
from deviceplugin.config.walker import Walker, items
from deviceplugin.core import names
from deviceplugin.core.selection.resources import (
    Api,
    Config,
    CountedAs,
    Creation,
    EraseMethod,
    Fabric,
    Guard,
    Interface,
    Policy,
    Preparation,
    Resource,
)
from deviceplugin.core.selection.selectors import Selector, wants_usb


class _Setting(Struct, frozen=True):
    """How to read a key of a resource that takes a single value."""

    field: str
    """The field of `Resource` that gets the value."""
    parse: Callable[[str], object]


_SETTINGS: Mapping[str, _Setting] = {
    "name": _Setting("name", names.parse_resource_name),
    "handoffGuard": _Setting("guard", scalars.guard),
    "unit": _Setting("unit", scalars.choice(CountedAs)),
    "interface": _Setting("interface", scalars.choice(Interface)),
    "api": _Setting("api", scalars.choice(Api)),
    "cdi": _Setting("cdi", scalars.boolean),
    "allowNoIommu": _Setting("allow_no_iommu", scalars.boolean),
    "extendedResource": _Setting("extended", scalars.boolean),
    "reclaimPolicy": _Setting("reclaim_policy", scalars.choice(Policy)),
    "retainFor": _Setting("retain_for", names.parse_namespace),
    "eraseMethod": _Setting("erase_method", scalars.choice(EraseMethod)),
    "singlePort": _Setting("single_port", scalars.boolean),
    "expect": _Setting("expect", scalars.number),
}
RESOURCE_KEYS = (
    *_SETTINGS,
    "selectors",
    "exclude",
    "nodes",
    "nodeSelector",
    "partitions",
    "prepare",
    "fabric",
)
PREPARE_KEYS = ("bind", "vfs", "allowBootDisplay", "create", "driver", "onDemand")
CREATE_KEYS = ("cards", "perCard")
FABRIC_KEYS = ("socket", "library", "modules")
_OTHER_HELM_VALUES = (*wrappers.CHART_KEYS, *wrappers.HELM_HEADINGS)
"""The keys that may stand beside `resources`, since a whole Helm values file is accepted."""


def load(path: str, guard: Guard = Guard.FULL) -> Config:
    """Reads the file at `path`, and parses it as `parse` does."""
    return parse(document.read(path), path, guard)


@lru_cache(maxsize=1)  # `serve` loads the file at each rescan
def parse(data: bytes, path: str, guard: Guard = Guard.FULL) -> Config:
    """The configuration for all nodes. Raises a ConfigError that lists every mistake.

    `path` is the file's name in messages. `guard` applies where neither the file nor a resource
    sets `handoffGuard`.
    """
    found = wrappers.unwrap(data, path)
    walker = Walker(found.path)
    top = walker.mapping(found.root, "the file", ["resources"], also=_OTHER_HELM_VALUES)
    guard = walker.optional(top, "handoffGuard", scalars.guard) or guard
    serve_all = walker.optional(top, "serveAll", scalars.boolean)
    listed = top.get("resources")
    if serve_all and listed and listed.value:
        walker.complain(listed, "set either `resources` or `serveAll`, not both")
    # With `cluster`, the chart does without resources, so that `kubectl vfio init` can write them.
    if listed is None and not (serve_all or "cluster" in top or walker.problems):
        walker.complain(found.root, "the key 'resources' is missing")
    if listed and _is_commented_out(listed, data):
        listed = None
    resources = _resources(walker, listed, guard) if listed else ()
    if walker.problems:
        raise ConfigError(*walker.problems)
    return Config(serve_all=True, guard=guard) if serve_all else Config(resources)


def _is_commented_out(listed: yaml.Node, data: bytes) -> bool:
    """Whether `resources:` has nothing under it. A file that ends right there has been cut off."""
    return listed.value == "" and not data.rstrip().endswith(b"resources:")


def on_node(config: Config, path: str, name: str, labels: Mapping[str, str] | None) -> Config:
    """The configuration for one node. Raises ConfigError if its resources contradict each other."""
    here = config.on_node(name, labels)
    for resource_name, count in Counter(resource.name for resource in here.resources).items():
        if count > 1:
            raise ConfigError(
                f"{path}: two entries of {resource_name} both match the node {name}; "
                "narrow their `nodes` or `nodeSelector`"
            )
    if len({(r.fabric.socket, r.fabric.library) for r in here.resources if r.fabric}) > 1:
        raise ConfigError(
            f"{path}: the node {name} has one Fabric Manager, so give each of its resources the "
            "same `fabric.socket` and `fabric.library`"
        )
    return here


def _resources(walker: Walker, listed: yaml.Node, guard: Guard) -> tuple[Resource, ...]:
    resources = []
    taken = conflicts.TakenNames()
    for node in items(listed):
        if resource := _resource(walker, node, guard):
            resources.append(resource)
            for problem in taken.take(resource):
                walker.complain(node, problem)
    return tuple(resources)


def _resource(walker: Walker, node: yaml.Node, guard: Guard) -> Resource | None:
    """An entry of `resources`. None if it has no valid name, though the rest is still checked."""
    entries = walker.mapping(node, "a resource", RESOURCE_KEYS)
    if not isinstance(node, yaml.MappingNode):
        return None
    for key in {"name", "selectors"} - entries.keys():
        walker.complain(node, f"a resource needs {key!r}")

    fields: dict[str, Any] = {"name": "", "guard": guard}
    for key, value in entries.items():
        fields.update(_resource_fields(walker, key, value))
    # Only by CDI can QEMU's user open a USB device node, while the host's node stays as it is.
    is_usb = any(map(wants_usb, fields.get("selectors", ())))
    fields.setdefault("cdi", is_usb)

    resource = Resource(**fields)
    for problem in conflicts.within(resource):
        walker.complain(node, f"{resource.name or 'a resource'}: {problem}")
    return resource if resource.name else None


def _resource_fields(walker: Walker, key: str, value: yaml.Node) -> dict[str, object]:
    """The fields of `Resource` that one of the `RESOURCE_KEYS` sets."""
    match key:
        case "selectors":
            if not items(value):
                walker.complain(value, "selectors is empty, so the resource could have no device")
            selectors = _selectors(walker, value)
            return {"selectors": selectors, "mdev_types": _mdev_types_as_typed(walker, value)}
        case "exclude":
            return {"exclude": _selectors(walker, value)}
        case "nodes":
            patterns = walker.scalars(value, key, scalars.node_pattern)
            walker.count_globs(value, patterns)
            return {"nodes": tuple(patterns)}
        case "nodeSelector":
            return {"node_selector": _node_selector(walker, value)}
        case "partitions":
            return {"partitions": tuple(_partition(walker, item) for item in items(value))}
        case "prepare":
            return {"prepare": _preparation(walker, value)}
        case "fabric":
            return {"fabric": _fabric(walker, value)}
    setting = _SETTINGS[key]
    parsed = walker.scalar(value, key, setting.parse)
    return {} if parsed is None else {setting.field: parsed}


def _selectors(walker: Walker, node: yaml.Node) -> tuple[Selector, ...]:
    return tuple(_selector(walker, item) for item in items(node))


def _selector(walker: Walker, node: yaml.Node) -> Selector:
    if not node.value:
        walker.complain(node, "an empty selector would match every device; give it a key")
        return {}
    entries = walker.mapping(node, "a selector", scalars.SELECTOR_VALUES)
    return {key: _selector_values(walker, key, value) for key, value in entries.items()}


def _selector_values(walker: Walker, key: str, node: yaml.Node) -> frozenset[str]:
    """All the values that one key of a selector accepts, with any ranges expanded."""

    def parse_within_limits(text: str) -> Collection[str]:
        values = scalars.SELECTOR_VALUES[key](text)
        walker.count_selector_values(node, len(values))
        if key == "address":
            walker.count_globs(node, values)
        return values

    return frozenset().union(*walker.scalars(node, key, parse_within_limits))


def _mdev_types_as_typed(walker: Walker, selectors: yaml.Node) -> tuple[str, ...]:
    """The selectors' `mdevType` values in their own letter case, which counts for KubeVirt."""
    types: list[str] = []
    for selector in items(selectors):
        if not selector.value:
            continue  # `_selector` has complained of it
        entries = walker.mapping(selector, "a selector", scalars.SELECTOR_VALUES)
        if "mdevType" in entries:
            types += walker.scalars(entries["mdevType"], "mdevType", str)
    return tuple(types)


def _node_selector(walker: Walker, node: yaml.Node) -> tuple[tuple[str, str], ...]:
    """The labels that a node must have, as sorted pairs of key and value."""
    labels = []
    for key, value in walker.mapping(node, "nodeSelector", keys=None).items():
        if label := walker.scalar(value, "nodeSelector", partial(scalars.node_label, key)):
            labels.append(label)
    return tuple(sorted(labels))


def _partition(walker: Walker, node: yaml.Node) -> frozenset[str]:
    if not isinstance(node, yaml.SequenceNode):
        walker.complain(node, "each partition must be a list of addresses, as in [[a, b], [c, d]]")
        return frozenset()
    return frozenset(walker.scalars(node, "a partition", names.parse_device_id))


def _preparation(walker: Walker, node: yaml.Node) -> Preparation | None:
    """A resource's `prepare`, which is either a mapping, `true` for the defaults, or `false`."""
    if isinstance(node, yaml.ScalarNode):
        return Preparation() if walker.scalar(node, "prepare", scalars.boolean) else None
    entries = walker.mapping(node, "prepare", PREPARE_KEYS)
    bind = walker.optional(entries, "bind", scalars.boolean)
    boot_displays: list[str] = []
    if allowed := entries.get("allowBootDisplay"):
        boot_displays = walker.scalars(allowed, "allowBootDisplay", names.parse_address)
    return Preparation(
        bind=True if bind is None else bind,
        vfs=_vf_counts(walker, entries["vfs"]) if "vfs" in entries else {},
        allow_boot_display=frozenset(boot_displays),
        create=_creation(walker, entries["create"]) if "create" in entries else None,
        driver=walker.optional(entries, "driver", names.parse_vfio_driver),
        on_demand=bool(walker.optional(entries, "onDemand", scalars.boolean)),
    )


def _vf_counts(walker: Walker, node: yaml.Node) -> dict[str, int]:
    """`prepare.vfs`: how many VFs each PF should have."""
    counts = {}
    for name, count in walker.mapping(node, "vfs", keys=None).items():
        if pf := walker.scalar(_key_as_node(name, count), "the PF", scalars.pf):
            counts[pf] = walker.scalar(count, "the VF count", scalars.number) or 0
    return counts


def _key_as_node(key: str, value: yaml.Node) -> yaml.Node:
    """The walker gives a key as text. This makes a node for it, so that a mistake has a line."""
    return yaml.ScalarNode(tag="", value=key, start_mark=value.start_mark)


def _creation(walker: Walker, node: yaml.Node) -> Creation | None:
    """`prepare.create`: on which cards to make mediated devices or vGPUs, and how many."""
    entries = walker.mapping(node, "create", CREATE_KEYS)
    if "cards" not in entries or not items(entries["cards"]):
        walker.complain(node, "create needs 'cards': selectors for the cards to make them on")
        return None
    return Creation(
        cards=_selectors(walker, entries["cards"]),
        per_card=walker.optional(entries, "perCard", scalars.per_card),
    )


def _fabric(walker: Walker, node: yaml.Node) -> Fabric | None:
    """A resource's `fabric`, which is either a mapping, `true` for the defaults, or `false`."""
    usual = Fabric()
    if isinstance(node, yaml.ScalarNode):
        return usual if walker.scalar(node, "fabric", scalars.boolean) else None
    entries = walker.mapping(node, "fabric", FABRIC_KEYS)
    return Fabric(
        socket=walker.optional(entries, "socket", scalars.file_on_node) or usual.socket,
        library=walker.optional(entries, "library", scalars.file_on_node) or usual.library,
        modules=_modules(walker, entries["modules"]) if "modules" in entries else (),
    )


def _modules(walker: Walker, node: yaml.Node) -> tuple[tuple[str, int], ...]:
    """`fabric.modules`: each GPU's address with its module ID, of which neither may repeat."""
    modules: dict[str, int] = {}
    for key, value in walker.mapping(node, "modules", keys=None).items():
        address = walker.scalar(_key_as_node(key, value), "the GPU", names.parse_address)
        module = walker.scalar(value, "the module ID", scalars.number)
        if address is None or module is None:
            continue
        if address in modules:
            walker.complain(value, f"{address} has two module IDs")
        elif module in modules.values():
            walker.complain(value, f"the module ID {module} is given to two GPUs")
        modules[address] = module
    return tuple(sorted(modules.items()))
