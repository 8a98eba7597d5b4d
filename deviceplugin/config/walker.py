"""Walks YAML nodes, gathering every mistake with its line instead of stopping at the first."""

from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

import yaml

from deviceplugin.config.errors import ConfigError

MAX_MATCHES = 300_000
MAX_GLOBS = 1024
_T = TypeVar("_T")


class Walker:
    def __init__(self, path: str) -> None:
        self._path = path
        self._problems: set[tuple[int, str]] = set()
        self._matches = 0
        self._globs: set[str] = set()

    @property
    def problems(self) -> list[str]:
        return [f"{self._path}: line {line}: {text}" for line, text in sorted(self._problems)]

    def complain(self, node: yaml.Node, text: str) -> None:
        self._problems.add((node.start_mark.line + 1, text))

    def count(self, node: yaml.Node, matches: int) -> None:
        """A short range stands for many values. Past the limit, the walk ends at once."""
        self._matches += matches
        if self._matches > MAX_MATCHES:
            limit = f"the limit of {MAX_MATCHES} values"
            self.complain(
                node, f"selectors have more than {limit}, once ranges and aliases are expanded"
            )
            raise ConfigError(*self.problems)

    def count_globs(self, node: yaml.Node, texts: Collection[str]) -> None:
        """Each has to be compiled, and tried on every device."""
        self._globs.update(text for text in texts if not set(text).isdisjoint("*?["))
        if len(self._globs) > MAX_GLOBS:
            self.complain(node, f"there are more than the limit of {MAX_GLOBS} different globs")
            raise ConfigError(*self.problems)

    def mapping(
        self, node: yaml.Node, what: str, keys: Collection[str] | None, also: Collection[str] = ()
    ) -> dict[str, yaml.Node]:
        """The known entries; any key is known where `keys` is None. Hints leave `also` out."""
        if not isinstance(node, yaml.MappingNode):
            self.complain(node, f"{what} must be a mapping of keys to values, found {_show(node)}")
            return {}
        entries: dict[str, yaml.Node] = {}
        inherited: dict[str, yaml.Node] = {}
        for key_node, value in node.value:
            key = key_node.value.strip() if isinstance(key_node, yaml.ScalarNode) else None
            if key == "<<":
                for base in reversed(items(value)):
                    inherited |= self.mapping(base, what, keys, also)
            elif key in entries:
                self.complain(key_node, f"the key {key!r} is repeated in {what}")
            elif key is not None and (keys is None or key in keys or key in also):
                entries[key] = value
            else:
                hint = self._suggest(key or "", keys or ())
                self.complain(key_node, f"unknown key {_show(key_node)} in {what}; {hint}")
        return inherited | entries

    def scalar(self, node: yaml.Node, key: str, parse: Callable[[str], _T]) -> _T | None:
        if not isinstance(node, yaml.ScalarNode):
            self.complain(node, f"{key} must be a single value, found {_show(node)}")
            return None
        try:
            return parse(node.value.strip())
        except ValueError as error:
            self.complain(node, f"{key} {_show(node)}: {error}")
            return None

    def scalars(self, node: yaml.Node, key: str, parse: Callable[[str], _T]) -> list[_T]:
        """A value, or a list of them."""
        if not items(node):
            self.complain(node, f"{key} is an empty list, which matches nothing")
        parsed = (self.scalar(item, key, parse) for item in items(node))
        return [value for value in parsed if value is not None]

    def _suggest(self, key: str, keys: Collection[str]) -> str:
        import difflib

        by_lower_case = {known.lower(): known for known in keys}
        near = difflib.get_close_matches(key[:40].lower(), by_lower_case, n=1)
        return f"did you mean {by_lower_case[near[0]]!r}?" if near else f"use {', '.join(keys)}"


def items(node: yaml.Node) -> Sequence[yaml.Node]:
    """A list's items. Anything else stands for a list of one."""
    return node.value if isinstance(node, yaml.SequenceNode) else [node]


def _show(node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return repr(node.value if len(node.value) <= 320 else node.value[:320] + "...")
    return "a list" if isinstance(node, yaml.SequenceNode) else "a mapping"
