"""The events after which the devices, or what is declared of them, may have changed."""

import asyncio
import os
from collections.abc import Callable

from deviceplugin.host.devices import uevents
from deviceplugin.host.io import watch
from deviceplugin.host.io.paths import Paths
from deviceplugin.host.io.watch import Watch
from deviceplugin.node.settings import Settings
from deviceplugin.node.tasks import ProblemLog, in_thread

_REOPEN_SECONDS = 0.5
_RELOAD_SECONDS = 300
"""A shortage of descriptors makes libudev seem to be missing too."""


def node_directories(paths: Paths) -> list[str]:
    return [paths.host("/dev/vfio"), paths.host("/dev/vfio/devices")]


def config_watches(settings: Settings, tell: Callable[[], None]) -> list[Watch]:
    if not (file := settings.config_file):
        return []
    # A ConfigMap is updated by swapping the link `..data` beside the file.
    paths_to_it = {os.path.abspath(file), os.path.realpath(file)}
    names = ("..data", *map(os.path.basename, paths_to_it))
    return [Watch(os.path.dirname(p), watch.WRITES, tell, names.__contains__) for p in paths_to_it]


def watcher(watches: list[Watch]) -> watch.Watcher:
    problems = ProblemLog("inotify works again")

    def report(error: OSError | None) -> None:
        problems.report(
            f"inotify fails ({error.strerror}), so changes are looked for each second; "
            "raise the sysctls fs.inotify.max_user_watches and fs.inotify.max_user_instances"
            if error
            else None
        )

    return watch.Watcher(watches, report)


async def follow_uevents(tell: Callable[[uevents.Uevent | None], None]) -> None:
    """None stands for whatever happened while we were not listening."""
    problems = ProblemLog("kernel uevents arrive again")
    while True:
        # At start this also keeps the cost of loading libudev from delaying the first list.
        await asyncio.sleep(_REOPEN_SECONDS)
        try:
            monitor = await in_thread(uevents.Monitor)
            problems.report(None)
            tell(None)
            async for event in monitor.events():
                tell(event)
        except ImportError as error:
            problems.report(f"no kernel uevents ({error}); install libudev to see changes sooner")
            await asyncio.sleep(_RELOAD_SECONDS)
        except OSError as error:
            problems.report(f"kernel uevents were lost ({error}); listening again")
