"""The options that every command takes, and how the configuration is found from them.

`serve` reads a file. A command that is given none goes by the copy that `serve` stores, and not by
that file, whose path is one in `serve`'s container and may mean nothing on the host.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.config.errors import ConfigError
from deviceplugin.core import names, reasons
from deviceplugin.core.reasons import Reason
from deviceplugin.core.selection.resources import Config, Guard, Resource
from deviceplugin.host.io.watch import WRITES, Watch
from deviceplugin.host.machine import Machine
from deviceplugin.store import locks
from deviceplugin.store.directory import Store
from deviceplugin.store.documents import FromCluster, LastConfig


class Settings(Struct, frozen=True):
    """Where a command runs, and with which options."""

    machine: Machine
    store: Store
    config_file: str | None
    """None serves every device that is bound to VFIO."""
    node_name: str
    guard: Guard = Guard.FULL
    """The `handoffGuard` of the resources that name none."""
    rescan_interval: float = 30
    metrics_address: tuple[str, int] | None = None
    kubeconfig: str | None = None
    cluster: bool = False
    node_labels: Mapping[str, str] | None = None
    """Labels that were given as an option. They stand in for those from the API server."""
    user: str = ""
    """Who runs the command, for the history."""
    follows_serve: bool = False
    """Whether the content is `serve`'s stored copy. `config_file` then only names it."""
    fabric_root: str = "/"
    """Where the paths of a resource's `fabric` begin, as seen from here."""

    def labels(self) -> Mapping[str, str] | None:
        """The node's labels, as given or as `serve` last stored them. None if they are unknown."""
        if self.node_labels is not None:
            return self.node_labels
        return self.store.load_or_empty(FromCluster).labels

    def load_config(self) -> Config:
        """The configuration for this node. Raises ConfigError."""
        return self.parse_config(self.read_config(), self.labels())

    def config_in_force(self, error: Exception) -> Config:
        """The configuration that `serve` goes on with after `error`. Raises that if it has none."""
        with suppress(ConfigError):
            if config := self.last_accepted_config():
                return config
        raise error

    def last_accepted_config(self) -> Config | None:
        """The configuration that `serve` last accepted from this file, if it has stored one."""
        last = self.store.load_or_empty(LastConfig)
        if self.config_file and last.path == _stored_name(self.config_file):
            return self.parse_config(last.content, self.labels())
        return None

    def store_accepted_config(self, content: bytes | None, refusal: str = "") -> None:
        """Stores what `serve` runs with. `refusal` says why that is not what its file has now."""
        if content is not None:
            assert self.config_file
            accepted = LastConfig(_stored_name(self.config_file), content)
        elif self.config_file is None:
            accepted = LastConfig()
        else:
            # The file has been broken since the start, so `serve` runs with what is stored.
            accepted = self.store.load_or_empty(LastConfig)
            if accepted.path != _stored_name(self.config_file):
                return
        self.store.save_if_changed(
            replace(
                accepted,
                refusal="; ".join(map(names.printable, refusal.split("\n"))),
                handoff_guard=self.guard.value,
                node_name=names.printable(self.node_name),
                node_labels=_printable_labels(self.node_labels),
            )
        )

    def is_serving(self) -> bool:
        """Whether `serve` is known to be running."""
        return bool(locks.is_taken(self.store, locks.SERVE))

    def refusal_by_serve(self) -> Reason | None:
        """What a running `serve` finds wrong with the file whose stored copy we go by."""
        if not (self.follows_serve and self.is_serving()):
            return None
        refusal = self.store.load_or_empty(LastConfig).refusal
        return reasons.last_good_config(refusal) if refusal else None

    def declared_resources(self) -> tuple[Resource, ...]:
        """Every resource in the file, also those that are for other nodes."""
        content = self.read_config()
        if content is None or self.config_file is None:
            return ()
        from deviceplugin.config import schema

        return schema.parse(content, self.config_file, self.guard).resources

    def read_config(self) -> bytes | None:
        if self.config_file is None:
            return None
        if self.follows_serve:
            last = self.store.load(LastConfig)
            if last.path != self.config_file:
                raise ConfigError("`serve` has just changed to another configuration; try again")
            return last.content
        from deviceplugin.config import document  # YAML costs start-up time

        return document.read(self.config_file)

    def seconds_until_config_is_whole(self) -> float:
        """For how many more seconds the file has to rest before it counts as completely written."""
        from deviceplugin.config import document

        if not self.config_file or self.follows_serve:
            return 0
        return document.seconds_until_whole(self.config_file)

    def parse_config(self, content: bytes | None, labels: Mapping[str, str] | None) -> Config:
        """What that content means for a node with these labels. Raises ConfigError."""
        if content is None or self.config_file is None:
            return Config(serve_all=True, guard=self.guard)
        from deviceplugin.config import schema

        everywhere = schema.parse(content, self.config_file, self.guard)
        return schema.on_node(everywhere, self.config_file, self.node_name, labels)

    def config_watches(self, tell: Callable[[], None]) -> list[Watch]:
        """Watches that call `tell` when the configuration may have been edited."""
        if not self.config_file:
            return []
        paths = {os.path.abspath(self.config_file), os.path.realpath(self.config_file)}
        # A ConfigMap is updated by swapping the link `..data` beside the file.
        followed = {"..data", *map(os.path.basename, paths)}

        def is_followed(name: str) -> bool:
            return name in followed

        return [Watch(os.path.dirname(path), WRITES, tell, is_followed) for path in paths]


def _printable_labels(labels: Mapping[str, str] | None) -> dict[str, str] | None:
    """The labels in a form that JSON can hold, which an argument's stray bytes are not."""
    if labels is None:
        return None
    return {names.printable(key): names.printable(value) for key, value in labels.items()}


def _stored_name(path: str) -> str:
    """The file's name in the state. Not the real path, which each edit of a ConfigMap changes."""
    return names.printable(os.path.abspath(path))
