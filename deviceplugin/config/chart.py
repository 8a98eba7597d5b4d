"""Tells what the Helm chart would refuse in a values file, without running Helm.

The chart checks values twice: by its JSON schema, and by the rules in its templates. Both see the
values as Helm has parsed them, which differs from how we read a configuration.
"""

import json
import math
import re
from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import Any

import jsonschema
import yaml

from deviceplugin.config.walker import items
from deviceplugin.config.wrappers import HELM_HEADINGS, Unwrapped

# How Helm spells the values that are not text.
_NULL = ("", "~", "null", "Null", "NULL")
_TRUE = re.compile(r"y|Y|[yY]es|YES|[tT]rue|TRUE|[oO]n|ON")
_FALSE = re.compile(r"n|N|[nN]o|NO|[fF]alse|FALSE|[oO]ff|OFF")
_WITH_BASE = re.compile(r"[-+]?(0[xX][0-9a-fA-F]{1,16}|0[oO][0-7]{1,21}|0[bB][01]{1,64})")
_OCTAL = re.compile(r"[-+]?0[0-7]{1,21}")
_DECIMAL = re.compile(r"[-+]?[0-9]{1,18}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")

_MAX_SHOWN = 300
"""How many characters of jsonschema's message are shown. It can quote a value of any size."""


def problems(found: Unwrapped) -> list[str]:
    """A message for each thing that the chart would refuse in these values."""
    values = _as_helm_reads(found.root)
    values = {key: value for key, value in values.items() if key not in HELM_HEADINGS}
    values = _without_nulls(values)
    messages = list(_schema_problems(values, found.root))
    if not messages and isinstance(found.root, yaml.MappingNode):
        for key, value in found.root.value:
            if key.value == "resources":  # the one value that both Helm and the plugin read
                messages += _octal_problems(value)
    # The rules rely on the schema's types. And values from elsewhere may supply what a rule needs.
    if not messages and not found.is_partial:
        messages = list(_template_problems(values))
    return [f"{found.path}: {message}" for message in messages]


def _as_helm_reads(node: yaml.Node) -> Any:
    """The node's value as Helm parses it, which is by YAML 1.1 as Go implements it."""
    if isinstance(node, yaml.SequenceNode):
        return [_as_helm_reads(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return _merged({str(key.value): _as_helm_reads(value) for key, value in node.value})
    is_quoted_or_block = isinstance(node, yaml.ScalarNode) and node.style
    return node.value if is_quoted_or_block else _plain_scalar(node.value)


def _merged(mapping: dict[str, Any]) -> dict[str, Any]:
    """Applies YAML's merge key `<<`. The mapping's own entries win, and then the earliest base."""
    bases = mapping.pop("<<", [])
    if not isinstance(bases, list):
        bases = [bases]
    for base in bases:
        if isinstance(base, dict):
            mapping = {**base, **mapping}
    return mapping


def _plain_scalar(text: str) -> bool | int | float | str | None:
    """An unquoted value. To Helm, `0300` is 192, `1e04` is 10000, and `0000:01:00.0` is text."""
    if text in _NULL:
        return None
    if _TRUE.fullmatch(text):
        return True
    if _FALSE.fullmatch(text):
        return False
    if text.startswith("_"):
        return text
    digits = text.replace("_", "")
    if _WITH_BASE.fullmatch(digits):
        return int(digits, 0)
    if _OCTAL.fullmatch(digits):
        return int(digits, 8)
    if _DECIMAL.fullmatch(digits):
        return int(digits)
    if _FLOAT.fullmatch(digits) and math.isfinite(float(digits)):
        return float(digits)
    return text


def _octal_problems(node: yaml.Node) -> Iterator[str]:
    """A message for each number under `node` that Helm reads as octal, and we as decimal.

    The chart would accept it, and hand the plugin another number than the one that was checked.
    """
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _octal_problems(item)
    elif isinstance(node, yaml.MappingNode):
        for _key, value in node.value:
            yield from _octal_problems(value)
    elif isinstance(node, yaml.ScalarNode) and not node.style and _OCTAL.fullmatch(node.value):
        to_helm = int(node.value, 8)
        if to_helm != int(node.value):
            yield (
                f"line {node.start_mark.line + 1}: Helm reads {node.value} as the octal number "
                f"{to_helm}; write it without the leading zero"
            )


def _without_nulls(value: Any) -> Any:
    """Drops the keys that are null, by which Helm removes a default. Helm leaves lists alone."""
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}


def _schema_problems(values: dict[str, Any], root: yaml.Node) -> Iterator[str]:
    schema = json.loads(files(__package__).joinpath("values.schema.json").read_bytes())
    for error in jsonschema.Draft7Validator(schema).iter_errors(values):
        yield f"line {_line_of(root, error.absolute_path)}: {_explained(error)}"


def _line_of(node: yaml.Node, steps: Sequence[str | int]) -> int:
    """The line of the value that these keys and list indexes lead to, starting from `node`."""
    for step in steps:
        if isinstance(step, int):
            node = items(node)[step]
        elif isinstance(node, yaml.MappingNode):
            node = next((value for key, value in node.value if key.value == step), node)
    return int(node.start_mark.line) + 1


def _explained(error: jsonschema.ValidationError) -> str:
    where = error.json_path.removeprefix("$").removeprefix(".") or "the values"
    message = f"the chart refuses {where}: {error.message[:_MAX_SHOWN]}"
    # Python's booleans are ints, so an unquoted `yes` gets the hint too.
    is_unwanted_number = error.validator == "type" and isinstance(error.instance, int | float)
    if is_unwanted_number and "string" in str(error.schema):
        message += "; put it in quotes, or Helm reads it so"
    return message


def _template_problems(values: dict[str, Any]) -> Iterator[str]:
    """The rules of `vfio.check` in the chart's _helpers.tpl. A test keeps the two in step."""
    resources = values.get("resources", [])
    prepare = values.get("prepare", {})
    chart_prepares = prepare.get("enabled") or prepare.get("watch")
    has_cluster = values.get("cluster", {}).get("enabled")
    if not (resources or values.get("serveAll") or prepare.get("restore") or has_cluster):
        yield "the chart needs `resources`, `serveAll: true` or `cluster.enabled: true`"
    if chart_prepares and values.get("serveAll"):
        yield "`prepare` needs `resources`, whose `prepare` keys say what to do"
    if prepare.get("restore") and not chart_prepares:
        yield "`prepare.restore` needs `prepare.watch` or `prepare.enabled`"
    surge = values.get("updateStrategy", {}).get("rollingUpdate", {}).get("maxSurge")
    if str(surge or 0) not in ("0", "0%"):
        yield "`updateStrategy.rollingUpdate.maxSurge` must be 0"
    is_watching = prepare.get("watch") or prepare.get("external")
    if _has_controller(values) and not (has_cluster and is_watching):
        yield (
            "`onDemand` needs `cluster.enabled: true` and `prepare.watch: true`, "
            "or `controller.enabled: false`"
        )
    for resource in resources:
        yield from _resource_problems(resource, values)


def _has_controller(values: dict[str, Any]) -> bool:
    prepares = (resource.get("prepare") for resource in values.get("resources", []))
    has_on_demand = any(isinstance(each, dict) and each.get("onDemand") for each in prepares)
    return has_on_demand and values.get("controller", {}).get("enabled", True)


def _resource_problems(resource: dict[str, Any], values: dict[str, Any]) -> Iterator[str]:
    """The templates' rules for one resource, which may need other values to be set."""
    prepare = values.get("prepare", {})
    enabled, watch, external = prepare.get("enabled"), prepare.get("watch"), prepare.get("external")
    name = resource["name"]
    has_node_selector = bool(resource.get("nodeSelector"))
    has_prepare = resource.get("prepare", False) is not False  # an empty mapping counts
    if has_node_selector and not values.get("cluster", {}).get("enabled"):
        yield f"{name} has a `nodeSelector`, which needs `cluster.enabled: true`"
    if has_prepare and not (enabled or watch or external):
        yield f"{name} has `prepare`, which needs `prepare.watch`, `.enabled` or `.external`"
    if resource.get("reclaimPolicy") == "erase" and not (watch or external):
        yield f"{name} has `reclaimPolicy: erase`, which needs `prepare.watch: true`"
    if has_node_selector and has_prepare and enabled and not watch:
        yield f"{name} has a `nodeSelector` and `prepare`, which needs `prepare.watch: true`"
    if resource.get("handoffGuard") in (True, "true") and values.get("handoffGuard") == "pods":
        yield f"{name} has `handoffGuard: true`, but the chart's `pods` drops its rights"
