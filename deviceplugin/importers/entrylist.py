"""The entries of a file that `init` is writing, and what they mean on one node."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from deviceplugin.config import document, schema
from deviceplugin.core.selection.resources import Config, Guard
from deviceplugin.suggestions.entries import ResourceEntry


def parse(entries: Iterable[ResourceEntry], guard: Guard = Guard.FULL) -> Config:
    """The configuration that a file with these entries would give. Raises ConfigError."""
    return schema.parse(document.dump({"resources": list(entries)}).encode(), "draft", guard)


def problems(error: Exception) -> str:
    """What `parse` has refused, less each "draft: line N: ". The user never sees that text."""
    return "; ".join(line.split(": ", 2)[-1] for line in str(error).split("\n"))


class ThisNode(Struct, frozen=True):
    """The node that `init` looks at, as far as an entry's meaning depends on it."""

    name: str
    labels: Mapping[str, str] | None = None
    guard: Guard = Guard.FULL
    """The `handoffGuard` of the entries that set none."""

    def config(self, entries: Iterable[ResourceEntry]) -> Config:
        return parse(entries).on_node(self.name, self.labels)

    def serving(self, entries: Sequence[ResourceEntry]) -> dict[str, ResourceEntry]:
        """The entries that this node serves, by name. Other nodes may have namesakes."""
        found: dict[str, ResourceEntry] = {}
        for entry, resource in zip(entries, parse(entries).resources, strict=True):
            if Config((resource,)).on_node(self.name, self.labels).resources:
                found.setdefault(resource.name, entry)
        return found
