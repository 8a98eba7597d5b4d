"""What the Helm chart would refuse of a values file: by its schema, and by its templates' rules."""

import json
import re
from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import Any

import jsonschema
import yaml

from deviceplugin.config.walker import items
from deviceplugin.config.wrappers import HELM_HEADINGS, Unwrapped

_BOOLEAN = re.compile(
    r"(y|Y|[yY]es|YES|[tT]rue|TRUE|[oO]n|ON)|n|N|[nN]o|NO|[fF]alse|FALSE|[oO]ff|OFF"
)
_INTEGER = re.compile(r"[-+]?(0[xX][0-9a-fA-F]+|0[oO][0-7]+|0[bB][01]+|[0-9]{1,18})")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]{1,2})?")


def problems(found: Unwrapped) -> list[str]:
    values = _as_helm_reads(found.root)
    values = {key: value for key, value in values.items() if key not in HELM_HEADINGS}
    schema = json.loads(files(__package__).joinpath("values.schema.json").read_bytes())
    errors = list(jsonschema.Draft7Validator(schema).iter_errors(values := _without_nulls(values)))
    said = [f"line {_line(found.root, e.absolute_path)}: {_explained(e)}" for e in errors]
    return [
        f"{found.path}: {text}" for text in said or ([] if found.is_partial else _rules(values))
    ]


def _as_helm_reads(node: yaml.Node) -> Any:
    """By YAML 1.1, as Go has it: `0300` and `1e04` are numbers, and `0000:01:00.0` is none."""
    if isinstance(node, yaml.SequenceNode):
        return list(map(_as_helm_reads, node.value))
    if isinstance(node, yaml.MappingNode):
        own = {str(key.value): _as_helm_reads(value) for key, value in node.value}
        bases = own.pop("<<", [])
        for base in bases if isinstance(bases, list) else [bases]:
            own = {**base, **own} if isinstance(base, dict) else own
        return own
    text, digits = node.value, node.value.replace("_", "")
    if isinstance(node, yaml.ScalarNode) and node.style:
        return text
    if text in ("", "~", "null", "Null", "NULL"):
        return None
    if boolean := _BOOLEAN.fullmatch(text):
        return bool(boolean[1])
    if _INTEGER.fullmatch(digits):
        return int(digits, 10 if digits.lstrip("+-").isdigit() else 0)
    return float(digits) if _FLOAT.fullmatch(digits) else text


def _without_nulls(value: Any) -> Any:
    """To Helm, null takes a default out. It leaves lists as they are."""
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(each) for key, each in value.items() if each is not None}


def _line(node: yaml.Node, steps: Sequence[str | int]) -> int:
    for step in steps:
        if isinstance(step, int):
            node = items(node)[step]
        elif isinstance(node, yaml.MappingNode):
            node = next((value for key, value in node.value if key.value == step), node)
    return int(node.start_mark.line) + 1


def _explained(error: jsonschema.ValidationError) -> str:
    where = error.json_path.removeprefix("$").removeprefix(".") or "the values"
    is_number = error.validator == "type" and isinstance(error.instance, int | float)
    hint = "; put it in quotes, or Helm reads it so" * (is_number and "string" in str(error.schema))
    return f"the chart refuses {where}: {error.message[:300]}{hint}"


def _rules(values: dict[str, Any]) -> Iterator[str]:
    """Those of `vfio.check` in the chart's _helpers.tpl. A test keeps the two in step."""
    resources, prepare = values.get("resources", []), values.get("prepare", {})
    prepares = prepare.get("enabled") or prepare.get("watch")
    if not (resources or values.get("serveAll") or prepare.get("restore")):
        yield "the chart needs `resources`, or `serveAll: true`"
    if prepares and values.get("serveAll"):
        yield "`prepare` needs `resources`, whose `prepare` keys say what to do"
    if prepare.get("restore") and not prepares:
        yield "`prepare.restore` needs `prepare.watch` or `prepare.enabled`"
    surge = values.get("updateStrategy", {}).get("rollingUpdate", {}).get("maxSurge")
    if str(surge or 0) not in ("0", "0%"):
        yield "`updateStrategy.rollingUpdate.maxSurge` must be 0"
    for each in resources:
        name, by_labels = each["name"], each.get("nodeSelector")
        declares = each.get("prepare", False) is not False
        if by_labels and not values.get("cluster", {}).get("enabled"):
            yield f"{name} has a `nodeSelector`, which needs `cluster.enabled: true`"
        if declares and not (prepares or prepare.get("external")):
            yield f"{name} has `prepare`, which needs `prepare.watch`, `.enabled` or `.external`"
        if each.get("reclaimPolicy") == "erase" and not (
            prepare.get("watch") or prepare.get("external")
        ):
            yield f"{name} has `reclaimPolicy: erase`, which needs `prepare.watch: true`"
        if by_labels and declares and prepare.get("enabled") and not prepare.get("watch"):
            yield f"{name} has a `nodeSelector` and `prepare`, which needs `prepare.watch: true`"
        if each.get("handoffGuard") in (True, "true") and values.get("handoffGuard") == "pods":
            yield f"{name} has `handoffGuard: true`, but the chart's `pods` drops its rights"
