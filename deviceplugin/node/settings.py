"""The options of `serve`, and the configuration as it is edited."""

import logging
import os
from collections.abc import Mapping
from contextlib import suppress

from msgspec import Struct

from deviceplugin.config.errors import ConfigError
from deviceplugin.core import names, reasons
from deviceplugin.core.reasons import Refused
from deviceplugin.core.selection.resources import Config, Guard, Resource
from deviceplugin.host.io.deadlines import FILES
from deviceplugin.host.machine import Machine
from deviceplugin.node.tasks import ProblemLog
from deviceplugin.store.directory import Store
from deviceplugin.store.documents import FromCluster, LastConfig

log = logging.getLogger(__name__)


class Settings(Struct, frozen=True):
    machine: Machine
    store: Store
    config_file: str | None
    node_name: str
    guard: Guard = Guard.FULL
    rescan_interval: float = 30
    metrics_address: tuple[str, int] | None = None
    kubeconfig: str | None = None
    cluster: bool = False
    node_labels: Mapping[str, str] | None = None
    """They stand in for those from the API server."""
    user: str = ""
    """Who runs the command."""

    def labels(self) -> Mapping[str, str] | None:
        return self.store.peek(FromCluster).labels if self.node_labels is None else self.node_labels

    def load_config(self) -> Config:
        return self.parse_config(self.read_config(), self.labels())

    def config_in_force(self, error: Exception) -> Config:
        """What `serve` goes on with after that error in the file. Raises it if there is nothing."""
        with suppress(ConfigError):
            if config := self.last_accepted_config():
                return config
        raise error

    def last_accepted_config(self) -> Config | None:
        last = self.store.peek(LastConfig)
        if self.config_file and last.path == _stored_name(self.config_file):
            return self.parse_config(last.content, self.labels())
        return None

    def declared_resources(self) -> tuple[Resource, ...]:
        """Those of all nodes."""
        if self.config_file is None:
            return ()
        from deviceplugin.config import schema

        return schema.load(self.config_file, self.guard).resources

    def read_config(self) -> bytes | None:
        if self.config_file is None:
            return None
        from deviceplugin.config import document  # YAML costs start-up time

        return document.read(self.config_file)

    def config_whole_in(self) -> float:
        from deviceplugin.config import document

        return document.whole_in(self.config_file) if self.config_file else 0

    def parse_config(self, content: bytes | None, labels: Mapping[str, str] | None) -> Config:
        if content is None or self.config_file is None:
            return Config(serve_all=True, guard=self.guard)
        from deviceplugin.config import schema

        everywhere = schema.parse(content, self.config_file, self.guard)
        return schema.on_node(everywhere, self.config_file, self.node_name, labels)


class LiveConfig:
    """The last good configuration, also across a restart."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._content: bytes | None = None
        self.problems = ProblemLog("the configuration is in order again")
        self.never_accepted = False
        """Whether the file has been broken since this process started."""
        self.labels = settings.labels()
        self.whole_in = 0.0
        """How long an edit has yet to rest before it is applied."""
        try:
            self.config = self._load(self._read())
        except (ConfigError, Refused) as error:
            self.config, self.never_accepted = self._permitted(self._stand_in(error)), True

    @property
    def digest(self) -> str:
        return names.digest(self._content) if self._content else ""

    def _stand_in(self, error: Exception) -> Config:
        settings = self._settings
        try:
            return settings.config_in_force(error)
        except ConfigError:
            if not settings.cluster:
                raise
            # The stored labels may be what is wrong, and only a running `serve` gets new ones.
            return settings.parse_config(self._read(), None)

    def reload(self) -> None:
        if self._settings.config_file is None:
            return
        try:
            content = self._read()
            # After the read, so that a write in between is noticed.
            self.whole_in = content != self._content and self._settings.config_whole_in()
            if self.whole_in:
                return
            config = self._load(content)
        except (ConfigError, Refused) as error:
            self.problems.report(reasons.last_good_config(error))
        else:
            self.problems.report(None)
            self.never_accepted = False
            if config != self.config:
                log.info("applying the edited configuration")
                self.config = config
        if self._content is not None:
            last = LastConfig(_stored_name(self._settings.config_file), self._content)
            self._settings.store.offer(last)

    def _read(self) -> bytes | None:
        file = self._settings.config_file
        try:
            return FILES.one(file, self._settings.read_config) if file else None
        except TimeoutError as error:
            raise ConfigError(f"{file}: cannot be read: {error.strerror}") from error

    def _load(self, content: bytes | None) -> Config:
        config = self._permitted(self._settings.parse_config(content, self.labels))
        self._content = content
        return config

    def _permitted(self, config: Config) -> Config:
        if missing := self._settings.machine.missing_rights(config.guards):
            raise Refused(*missing)
        return config


def _stored_name(path: str) -> str:
    """Not the real path, which changes with each edit of a ConfigMap."""
    return names.printable(os.path.abspath(path))
