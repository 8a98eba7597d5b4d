"""Walks YAML nodes, gathering every mistake with its line instead of stopping at the first."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

import yaml

from deviceplugin.config.errors import ConfigError
from deviceplugin.config.scalars import is_glob

MAX_SELECTOR_VALUES = 300_000
MAX_GLOBS = 1024
_MAX_SHOWN = 320
"""How many characters of a wrong value a message quotes."""
_MAX_COMPARED = 40
"""How many characters of an unknown key are compared with the known keys, for a hint."""
_T = TypeVar("_T")


class Walker:
    """Reads values from the nodes of one file, and keeps a list of the mistakes that it meets."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._problems: set[tuple[int, str]] = set()
        self._selector_values = 0
        self._globs: set[str] = set()

    @property
    def problems(self) -> list[str]:
        """A message for each mistake so far, in the order of the file's lines."""
        return [f"{self._path}: line {line}: {text}" for line, text in sorted(self._problems)]

    def complain(self, node: yaml.Node, text: str) -> None:
        """Notes a mistake at the node's line. The same complaint twice counts once."""
        self._problems.add((node.start_mark.line + 1, text))

    def count_selector_values(self, node: yaml.Node, count: int) -> None:
        """Adds to the number of values in selectors. Past the limit, it raises ConfigError at once.

        The limit on the file's size is not enough, since a short range stands for many values.
        """
        self._selector_values += count
        if self._selector_values > MAX_SELECTOR_VALUES:
            limit = f"the limit of {MAX_SELECTOR_VALUES} values"
            self.complain(
                node, f"selectors have more than {limit}, once ranges and aliases are expanded"
            )
            raise ConfigError(*self.problems)

    def count_globs(self, node: yaml.Node, texts: Collection[str]) -> None:
        """Notes the globs among these texts. Past the limit, it raises ConfigError at once.

        Globs are limited because each has to be compiled, and tried on every device.
        """
        self._globs.update(text for text in texts if is_glob(text))
        if len(self._globs) > MAX_GLOBS:
            self.complain(node, f"there are more than the limit of {MAX_GLOBS} different globs")
            raise ConfigError(*self.problems)

    def mapping(
        self, node: yaml.Node, what: str, keys: Collection[str] | None, also: Collection[str] = ()
    ) -> dict[str, yaml.Node]:
        """A mapping's entries by key. An unknown or repeated key is a mistake, and is left out.

        `what` names the mapping in messages. `keys` are the known keys, and None accepts any. The
        keys in `also` are accepted too, but no hint suggests them.
        """
        if not isinstance(node, yaml.MappingNode):
            self.complain(node, f"{what} must be a mapping of keys to values, found {_show(node)}")
            return {}
        entries: dict[str, yaml.Node] = {}
        inherited: dict[str, yaml.Node] = {}
        for key_node, value in node.value:
            key = key_node.value.strip() if isinstance(key_node, yaml.ScalarNode) else None
            if key == "<<":
                # YAML's merge key. The mapping's own entries win, and then the earliest base.
                for base in reversed(items(value)):
                    inherited |= self.mapping(base, what, keys, also)
            elif key in entries:
                self.complain(key_node, f"the key {key!r} is repeated in {what}")
            elif key is not None and (keys is None or key in keys or key in also):
                entries[key] = value
            else:
                hint = _hint_for_unknown_key(key or "", keys or ())
                self.complain(key_node, f"unknown key {_show(key_node)} in {what}; {hint}")
        return inherited | entries

    def scalar(self, node: yaml.Node, key: str, parse: Callable[[str], _T]) -> _T | None:
        """A single value, parsed. None if it is wrong, which `parse` says by a ValueError."""
        if not isinstance(node, yaml.ScalarNode):
            self.complain(node, f"{key} must be a single value, found {_show(node)}")
            return None
        try:
            return parse(node.value.strip())
        except ValueError as error:
            self.complain(node, f"{key} {_show(node)}: {error}")
            return None

    def optional(
        self, entries: Mapping[str, yaml.Node], key: str, parse: Callable[[str], _T]
    ) -> _T | None:
        """The parsed value of a key that may be left out. None if it is left out or wrong."""
        return self.scalar(entries[key], key, parse) if key in entries else None

    def scalars(self, node: yaml.Node, key: str, parse: Callable[[str], _T]) -> list[_T]:
        """The parsed values of a list, or of a single value. Wrong ones are left out."""
        if not items(node):
            self.complain(node, f"{key} is an empty list, which matches nothing")
        parsed = (self.scalar(item, key, parse) for item in items(node))
        return [value for value in parsed if value is not None]


def _hint_for_unknown_key(key: str, known_keys: Collection[str]) -> str:
    import difflib  # only a file with a mistake pays for the import

    by_lower_case = {known.lower(): known for known in known_keys}
    near = difflib.get_close_matches(key[:_MAX_COMPARED].lower(), by_lower_case, n=1)
    return f"did you mean {by_lower_case[near[0]]!r}?" if near else f"use {', '.join(known_keys)}"


def items(node: yaml.Node) -> Sequence[yaml.Node]:
    """A list's items. Anything else stands for a list of one."""
    return node.value if isinstance(node, yaml.SequenceNode) else [node]


def _show(node: yaml.Node) -> str:
    """How a message refers to what it has found."""
    if isinstance(node, yaml.ScalarNode):
        is_too_long = len(node.value) > _MAX_SHOWN
        return repr(node.value[:_MAX_SHOWN] + "..." if is_too_long else node.value)
    return "a list" if isinstance(node, yaml.SequenceNode) else "a mapping"
