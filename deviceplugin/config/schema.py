"""Turns a configuration file into resources, or into all of its mistakes at once."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any

import yaml

from deviceplugin.config import document, scalars, wrappers
from deviceplugin.config.errors import ConfigError
from deviceplugin.config.walker import Walker, items
from deviceplugin.core import names
from deviceplugin.core.selection.resources import (
    Api,
    Config,
    Creation,
    Guard,
    Interface,
    Policy,
    Preparation,
    Resource,
    Unit,
)
from deviceplugin.core.selection.selectors import Selector, wants_mdev, wants_usb

# Key in the file: field of Resource, and how to read it.
_SETTINGS: Mapping[str, tuple[str, Callable[[str], object]]] = {
    "name": ("name", names.parse_resource_name),
    "handoffGuard": ("guard", scalars.guard),
    "unit": ("unit", scalars.choice(Unit)),
    "interface": ("interface", scalars.choice(Interface)),
    "api": ("api", scalars.choice(Api)),
    "cdi": ("cdi", scalars.boolean),
    "allowNoIommu": ("allow_no_iommu", scalars.boolean),
    "extendedResource": ("extended", scalars.boolean),
    "reclaimPolicy": ("reclaim_policy", scalars.choice(Policy)),
    "retainFor": ("retain_for", names.parse_namespace),
    "expect": ("expect", scalars.number),
}
RESOURCE_KEYS = (
    *_SETTINGS,
    "selectors",
    "exclude",
    "nodes",
    "nodeSelector",
    "partitions",
    "prepare",
)
PREPARE_KEYS = ("bind", "vfs", "allowBootDisplay", "create", "driver")
CREATE_KEYS = ("cards", "perCard")
_OTHER_VALUES = (*wrappers.CHART_KEYS, *wrappers.HELM_HEADINGS)


def load(path: str, guard: Guard = Guard.FULL) -> Config:
    return parse(document.read(path), path, guard)


@lru_cache(maxsize=1)  # `serve` loads the file at each rescan
def parse(data: bytes, path: str, guard: Guard = Guard.FULL) -> Config:
    """`guard` is for the resources that name none."""
    found = wrappers.unwrap(data, path)
    root, walker = found.root, Walker(found.path)
    top = walker.mapping(root, "the file", ["resources"], also=_OTHER_VALUES)
    if "handoffGuard" in top:
        guard = walker.scalar(top["handoffGuard"], "handoffGuard", scalars.guard) or guard
    serve_all = "serveAll" in top and walker.scalar(top["serveAll"], "serveAll", scalars.boolean)
    listed = top.get("resources")
    if serve_all and listed and listed.value:
        walker.complain(listed, "set either `resources` or `serveAll`, not both")
    if listed is None and not (serve_all or walker.problems):
        walker.complain(root, "the key 'resources' is missing")
    resources: list[Resource] = []
    taken: dict[object, Resource] = {}
    for node in items(listed) if listed else ():
        if (resource := _resource(walker, node, guard)).name:
            resources.append(resource)
            for problem in _clashes(resource, taken):
                walker.complain(node, problem)
    if walker.problems:
        raise ConfigError(*walker.problems)
    return Config(serve_all=True, guard=guard) if serve_all else Config(tuple(resources))


def on_node(config: Config, path: str, name: str, labels: Mapping[str, str] | None) -> Config:
    here = config.on_node(name, labels)
    if repeated := [n for n, count in Counter(r.name for r in here.resources).items() if count > 1]:
        raise ConfigError(
            f"{path}: two entries of {repeated[0]} both match the node {name}; "
            "narrow their `nodes` or `nodeSelector`"
        )
    return here


def _clashes(resource: Resource, taken: dict[object, Resource]) -> Iterator[str]:
    """With an earlier resource. A name may be repeated, but only for other nodes."""
    name, variable = resource.name, names.variable("PCI_RESOURCE", resource.name)
    if (first := taken.setdefault(variable, resource)).name != name:
        yield f"{name!r} and {first.name!r} both give {variable}"
    if taken.setdefault((name, resource.nodes, resource.node_selector), resource) is not resource:
        yield f"the resource {name!r} is repeated for the same nodes ({variable})"
    if resource.api is Api.DRA:
        for key, shared in (
            (
                name[: names.MAX_ATTRIBUTE],
                f"the first {names.MAX_ATTRIBUTE} characters, by which DRA selects",
            ),
            (names.device_class(name), f"the DeviceClass {names.device_class(name)}"),
        ):
            if (first := taken.setdefault((Api.DRA, key), resource)).name != name:
                yield f"{name!r} and {first.name!r} share {shared}"


def _resource(walker: Walker, node: yaml.Node, guard: Guard) -> Resource:
    entries = walker.mapping(node, "a resource", RESOURCE_KEYS)
    if not isinstance(node, yaml.MappingNode):
        return Resource("")
    for key in {"name", "selectors"} - entries.keys():
        walker.complain(node, f"a resource needs {key!r}")

    fields: dict[str, Any] = {"name": "", "guard": guard}
    for key, value in entries.items():
        if key in _SETTINGS:
            field, read = _SETTINGS[key]
            if (setting := walker.scalar(value, key, read)) is not None:
                fields[field] = setting
        elif key in ("selectors", "exclude"):
            if key == "selectors" and not items(value):
                walker.complain(value, "selectors is empty, so the resource could have no device")
            fields[key] = tuple(_selector(walker, item) for item in items(value))
            if key == "selectors":
                fields["mdev_types"] = tuple(
                    t for i in items(value) for t in _mdev_types(walker, i)
                )
        elif key == "nodes":
            fields[key] = tuple(walker.scalars(value, key, scalars.node_pattern))
            walker.count_globs(value, fields[key])
        elif key == "nodeSelector":
            labels = walker.mapping(value, key, None).items()
            pairs = (walker.scalar(v, key, partial(scalars.node_label, k)) for k, v in labels)
            fields["node_selector"] = tuple(sorted(filter(None, pairs)))
        elif key == "partitions":
            fields[key] = tuple(_partition(walker, item) for item in items(value))
        else:
            fields[key] = _preparation(walker, value)
    # Only by CDI can QEMU's user open a USB node, with the host's left as it is.
    resource = Resource(**{"cdi": any(map(wants_usb, fields.get("selectors", ()))), **fields})
    for problem in _contradictions(resource):
        walker.complain(node, f"{resource.name or 'a resource'}: {problem}")
    return resource


def _selector(walker: Walker, node: yaml.Node) -> Selector:
    if not node.value:
        walker.complain(node, "an empty selector would match every device; give it a key")
        return {}

    def values_of(key: str, value: yaml.Node) -> frozenset[str]:
        def counted(text: str) -> Collection[str]:
            found = scalars.SELECTOR_VALUES[key](text)
            walker.count(value, len(found))
            walker.count_globs(value, found if key == "address" else ())
            return found

        return frozenset().union(*walker.scalars(value, key, counted))

    entries = walker.mapping(node, "a selector", scalars.SELECTOR_VALUES)
    return {key: values_of(key, value) for key, value in entries.items()}


def _mdev_types(walker: Walker, selector: yaml.Node) -> list[str]:
    entries = (
        walker.mapping(selector, "a selector", scalars.SELECTOR_VALUES) if selector.value else {}
    )
    return walker.scalars(entries["mdevType"], "mdevType", str) if "mdevType" in entries else []


def _partition(walker: Walker, node: yaml.Node) -> frozenset[str]:
    if not isinstance(node, yaml.SequenceNode):
        walker.complain(node, "each partition must be a list of addresses, as in [[a, b], [c, d]]")
        return frozenset()
    return frozenset(walker.scalars(node, "a partition", names.parse_device_id))


def _preparation(walker: Walker, node: yaml.Node) -> Preparation | None:
    if isinstance(node, yaml.ScalarNode):
        return Preparation() if walker.scalar(node, "prepare", scalars.boolean) else None
    entries = walker.mapping(node, "prepare", PREPARE_KEYS)
    bind = "bind" not in entries or bool(walker.scalar(entries["bind"], "bind", scalars.boolean))
    allowed: list[str] = []
    if "allowBootDisplay" in entries:
        allowed = walker.scalars(
            entries["allowBootDisplay"], "allowBootDisplay", names.parse_address
        )
    vfs = {}
    for name, value in (
        walker.mapping(entries["vfs"], "vfs", None).items() if "vfs" in entries else ()
    ):
        key = yaml.ScalarNode("", name, value.start_mark)
        if parent := walker.scalar(key, "the PF", scalars.pf):
            vfs[parent] = walker.scalar(value, "the VF count", scalars.number) or 0
    create = _creation(walker, entries["create"]) if "create" in entries else None
    named = entries.get("driver")
    driver = walker.scalar(named, "driver", names.parse_vfio_driver) if named else None
    return Preparation(bind, vfs, frozenset(allowed), create, driver)


def _creation(walker: Walker, node: yaml.Node) -> Creation | None:
    entries = walker.mapping(node, "create", CREATE_KEYS)
    if "cards" not in entries or not items(entries["cards"]):
        walker.complain(node, "create needs 'cards': selectors for the cards to make them on")
        return None
    count = entries.get("perCard")
    return Creation(
        tuple(_selector(walker, item) for item in items(entries["cards"])),
        walker.scalar(count, "perCard", scalars.per_card) if count else None,
    )


def _not_for_usb(resource: Resource) -> Iterator[str]:
    allowed = {"usbId", "usbPort", "serial", "path", "numaNode"}
    if not all(wants_usb(each) and each.keys() <= allowed for each in resource.selectors):
        yield (
            "mixes USB with another kind of device: each selector needs `usbId` or `usbPort`, "
            "and beside those only `serial`, `path` or `numaNode`"
        )
    for is_set, setting, why in (
        (resource.api is Api.DRA, "api: dra", "KubeVirt takes no USB device by a claim"),
        (not resource.cdi, "cdi: false", "a replayed grant could then open another device"),
        (resource.prepare, "prepare", "it needs no binding"),
        (resource.reclaim_policy is Policy.ERASE, "reclaimPolicy: erase", "we erase only NVMe"),
    ):
        if is_set:
            yield f"`{setting}` cannot go with USB: {why}"


def _contradictions(resource: Resource) -> list[str]:
    problems = list(_not_for_usb(resource)) if resource.is_usb else []
    kinds = {wants_mdev(selector) for selector in resource.selectors if selector}
    for selector in resource.selectors:
        if "mdevType" not in selector:
            kinds.update(bool(names.UUID.fullmatch(a)) for a in selector.get("address", ()))
    if len(kinds) > 1:
        problems.append("mixes PCI and mdev selectors, but a resource holds one kind of device")
    if resource.guard is Guard.OFF and resource.unit is Unit.FUNCTION:
        problems.append(
            "`unit: function` cannot go with `handoffGuard: false`: "
            "only the guard keeps two pods from splitting a group"
        )
    if resource.guard is Guard.OFF and resource.api is Api.DRA:
        problems.append("`api: dra` cannot go with `handoffGuard: false`: use `pods`")
    if resource.prepare and resource.prepare.create and len(resource.types) != 1:
        problems.append("`prepare.create` needs selectors with one `mdevType` or one `vgpuType`")
    if resource.extended and resource.api is not Api.DRA:
        problems.append("`extendedResource: true` needs `api: dra`")
    if resource.cdi and re.search(r"(^|/)[0-9]", resource.name):
        problems.append("with `cdi: true` or USB, both parts of the name must begin with a letter")
    return problems
