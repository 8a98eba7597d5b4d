"""The configuration that `serve` runs with, while its file is edited."""

from deviceplugin.config.errors import ConfigError
from deviceplugin.core import names, reasons
from deviceplugin.core.reasons import Refused
from deviceplugin.core.selection.resources import Config
from deviceplugin.host.io.deadlines import FILES
from deviceplugin.logs import ProblemLog
from deviceplugin.look.settings import Settings


class LiveConfig:
    """The last good configuration. A broken edit changes nothing, not even over a restart."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._content: bytes | None = None
        self.problems = ProblemLog("the configuration is in order again")
        self.never_accepted = False
        """Whether the file has been broken ever since this process started."""
        self.edits = 0
        """How often `config` has changed since this process started."""
        self.labels = settings.labels()
        self.seconds_until_whole = 0.0
        """For how many more seconds an edit has to rest before it is applied."""
        try:
            self.config = self._accept(self._read())
        except (ConfigError, Refused) as error:
            self.config = self._stand_in(error)
            self._check_rights(self.config)
            self.never_accepted = True

    @property
    def digest(self) -> str:
        """A short name for the accepted content, by which a report says which one it goes by."""
        return names.digest(self._content) if self._content else ""

    def reload(self) -> None:
        """Reads the file again, and applies it if it is whole and good."""
        if self._settings.config_file is None:
            self._settings.store_accepted_config(None)
            return
        refusal = ""
        try:
            content = self._read()
            # After the read, so that a write in between is noticed.
            self.seconds_until_whole = (
                0 if content == self._content else self._settings.seconds_until_config_is_whole()
            )
            if self.seconds_until_whole:
                return
            config = self._accept(content)
        except (ConfigError, Refused) as error:
            self.problems.report(reasons.last_good_config(error))
            refusal = str(error)
        else:
            self.problems.report(None)
            self.never_accepted = False
            if config != self.config:
                self.config = config
                self.edits += 1
        self._settings.store_accepted_config(self._content, refusal)

    def _stand_in(self, error: Exception) -> Config:
        """The configuration to start with when the file is refused. Raises if there is none."""
        try:
            return self._settings.config_in_force(error)
        except ConfigError:
            if not self._settings.cluster:
                raise
            # The stored labels may be what is wrong, and only a running `serve` gets new ones.
            return self._settings.parse_config(self._read(), None)

    def _read(self) -> bytes | None:
        """The file's content, or None if no file was given. Raises ConfigError, even on a hang."""
        file = self._settings.config_file
        if not file:
            return None
        try:
            return FILES.one(file, self._settings.read_config)
        except TimeoutError as error:
            raise ConfigError(f"{file}: cannot be read: {error.strerror}") from error

    def _accept(self, content: bytes | None) -> Config:
        config = self._settings.parse_config(content, self.labels)
        self._check_rights(config)
        self._content = content
        return config

    def _check_rights(self, config: Config) -> None:
        """Refuses a configuration whose guard this process could not keep."""
        if missing := self._settings.machine.missing_rights(config.guards):
            raise Refused(*missing)
