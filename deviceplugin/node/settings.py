"""The options of `serve`, and the configuration as it is edited."""

import logging

from msgspec import Struct

from deviceplugin.config.errors import ConfigError
from deviceplugin.core.reasons import Refused
from deviceplugin.core.resources import Config, Guard
from deviceplugin.host import rights
from deviceplugin.host.paths import Paths
from deviceplugin.node.tasks import ProblemLog

log = logging.getLogger(__name__)


class Settings(Struct, frozen=True):
    paths: Paths
    config_file: str | None
    node_name: str
    guard: Guard = Guard.FULL
    rescan_interval: float = 30
    metrics_address: tuple[str, int] | None = None
    kubeconfig: str | None = None

    def load_config(self) -> Config:
        if self.config_file is None:
            return Config(serve_all=True, guard=self.guard)
        from deviceplugin.config import schema  # YAML costs start-up time

        return schema.load(self.config_file, self.guard).on_node(self.node_name)


class LiveConfig:
    """The last good configuration."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.problems = ProblemLog("the configuration is in order again")
        self.config = self._load()

    def reload(self) -> None:
        try:
            config = self._load() if self._settings.config_file else self.config
        except (ConfigError, Refused) as error:
            problems = "; ".join(str(error).split("\n"))
            self.problems.report(f"keeping the last good configuration: {problems}")
            return
        self.problems.report(None)
        if config != self.config:
            log.info("applying the edited configuration")
            self.config = config

    def _load(self) -> Config:
        config = self._settings.load_config()
        if missing := rights.missing(self._settings.paths, config.guards):
            raise Refused(*missing)
        return config
