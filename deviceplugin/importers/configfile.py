"""The text of the file that `init` writes.

A line that begins with `##` explains, and one that begins with `# ` is an entry to uncomment. So an
editor's command to uncomment leaves a valid file, whichever lines it is given.
"""

import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import yaml
from msgspec import Struct

from deviceplugin.config import document, scalars, wrappers
from deviceplugin.config.walker import Walker
from deviceplugin.core.names import printable
from deviceplugin.core.prose import wrapped
from deviceplugin.core.selection.resources import Guard
from deviceplugin.suggestions.entries import NodeSuggestions, ResourceEntry, Suggestion

_WIDTH = 80
_INDENT = "  "
_FIRST_KEYS = "name", "selectors", "id", "usbId"
_HOW_TO_CHOOSE = (
    "Uncomment the entries that you want, by taking out the `# ` before each of their lines. "
    "A VM asks for a device by the `name` of its entry, which you may change."
)
_FOR_A_PLAIN_FILE = "The command `prepare` binds the devices of each entry that has that key."
_SWITCHES = """\
## This lets `kubectl vfio` see the nodes.
cluster:
  enabled: true
## This binds the devices of each entry that has `prepare`, also after a reboot.
prepare:
  watch: true
"""


class Configured(Struct, frozen=True):
    """What the present configuration has, all of which the new file keeps."""

    resources: tuple[ResourceEntry, ...] = ()
    guard: object = None
    """The file's own `handoffGuard`, if it sets one."""
    serves_all: bool = False
    """There is no list of resources, and every device that is bound to VFIO is served."""
    ends_serve_all: bool = False
    """The file has `serveAll: false`, as an earlier run of `init` may have written."""

    @property
    def names(self) -> list[str]:
        return [resource["name"] for resource in self.resources]

    def guard_in_force(self, usual: Guard) -> Guard:
        """The guard of the resources that set none. That is `usual`, unless the file has one."""
        return usual if self.guard is None else scalars.guard(str(self.guard))


def configured(content: bytes | None, path: str) -> Configured:
    """Reads a valid configuration, or takes None for the lack of one."""
    if content is None:
        return Configured(serves_all=True)
    top = _as_written(Walker(path), wrappers.unwrap(content, path).root)
    listed = top.get("resources") or []  # it may be missing, or have only comments
    resources = tuple(as_list(listed))
    serve_all = top.get("serveAll")
    return Configured(resources, top.get("handoffGuard"), serve_all is True, serve_all is False)


def as_list(value: Any) -> list[Any]:
    """The items of a key that takes either a list or a single item."""
    return value if isinstance(value, list) else [value]


def _as_written(walker: Walker, node: yaml.Node) -> Any:
    """A YAML node as plain values, which mean the same to us and to Helm once they are dumped.

    So an unquoted `0300` becomes text, and only what is plainly a number or a boolean stays one.
    """
    if isinstance(node, yaml.MappingNode):
        entries = walker.mapping(node, "it", None)
        return {key: _as_written(walker, value) for key, value in entries.items()}
    if isinstance(node, yaml.SequenceNode):
        return [_as_written(walker, item) for item in node.value]
    assert isinstance(node, yaml.ScalarNode)
    if not node.style and re.fullmatch("true|false|0|[1-9][0-9]*", node.value):
        return yaml.safe_load(node.value)
    return node.value


def render(kept: Configured, found: NodeSuggestions, *, as_values: bool) -> str:
    """The file: a configuration, or with `as_values`, the Helm chart's values."""
    has_choices = any(not suggestion.is_taken for suggestion in found.suggestions)
    opening = [f"{'Helm values' if as_values else 'A configuration'} for vfio-device-plugin."]
    if has_choices:
        opening += [_HOW_TO_CHOOSE] if as_values else [_HOW_TO_CHOOSE, _FOR_A_PLAIN_FILE]
    sections = [_prose([*opening, *found.notes])]

    if as_values:
        sections.append(_SWITCHES)
    if as_values and (kept.serves_all or kept.ends_serve_all):
        sections.append("serveAll: false\n")  # or Helm would reuse an earlier `true`
    if kept.guard is not None:
        sections.append(document.dump({"handoffGuard": kept.guard}))

    entries = [_entry(suggestion) for suggestion in found.suggestions]
    if kept.resources:
        heading = _prose(["These are configured already."], _INDENT)
        entries.insert(0, heading + _yaml(kept.resources, _INDENT))
    # Above commented entries there is no `[]`, which would have to be taken out with the comments.
    sections.append("resources:\n" + "\n".join(entries) if entries else "resources: []\n")

    if found.left_out:
        lines = _prose(["These are left out."])
        for each in found.left_out:
            lines += _prose([each.device]) + _prose([each.why], hanging=_INDENT)
        sections.append(lines)
    return "\n".join(sections)


def _entry(suggestion: Suggestion) -> str:
    about = _prose([*suggestion.devices, *suggestion.remarks], _INDENT)
    return about + _yaml(suggestion.resources, _INDENT if suggestion.is_taken else f"{_INDENT}# ")


def _yaml(resources: Sequence[ResourceEntry], prefix: str) -> str:
    return textwrap.indent(document.dump(_in_reading_order(list(resources))), prefix)


def _in_reading_order(value: Any) -> Any:
    """The value with the `_FIRST_KEYS` first in each mapping. Helm and the API server sort keys."""
    if isinstance(value, list):
        return [_in_reading_order(item) for item in value]
    if isinstance(value, dict):
        keys = [key for key in _FIRST_KEYS if key in value]
        keys += (key for key in value if key not in _FIRST_KEYS)
        return {key: _in_reading_order(value[key]) for key in keys}
    return value


def _prose(paragraphs: Iterable[str], indent: str = "", hanging: str = "") -> str:
    """The paragraphs as a comment that explains. `hanging` goes between the `##` and the text."""
    prefix = f"{indent}## {hanging}"
    lines = []
    for paragraph in paragraphs:
        lines += wrapped(printable(paragraph), _WIDTH, prefix, prefix)
    return "".join(f"{line}\n" for line in lines)
