"""One `serve` for each state directory. The lock is on the directory: that needs no write."""

import asyncio
import fcntl
import os

from deviceplugin.core import reasons
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.host import locks
from deviceplugin.node.settings import Settings
from deviceplugin.node.tasks import ProblemLog


class InstanceLock:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._held: int | None = None
        self._problems = ProblemLog("the state directory is there again")

    def take(self) -> None:
        """Also takes it anew if the directory was replaced."""
        directory = self._settings.paths.state_dir
        try:
            os.makedirs(directory, exist_ok=True)
            if self._held is None or not os.path.samestat(os.fstat(self._held), os.stat(directory)):
                stale, self._held = self._held, os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
                if stale is not None:
                    os.close(stale)
            fcntl.flock(self._held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locks.take(self._held, locks.SERVE)  # unlike a flock, this can be tested harmlessly
            self._problems.report(None)
        except BlockingIOError:
            problem = f"another instance is already running with the state directory {directory}"
            raise Refused(Reason(Cause.IN_USE, problem, "stop it first")) from None
        except OSError as error:
            self._problems.report(reasons.unwritable(directory, error.strerror))

    async def keep(self) -> None:
        while True:
            await asyncio.sleep(self._settings.rescan_interval)
            self.take()
