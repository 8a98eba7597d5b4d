"""Which events prompt which look."""

import asyncio
import logging
import os

from deviceplugin.host import cdi, state, uevents, watch
from deviceplugin.host.paths import MDEV_DEVICES, PCI_DEVICES
from deviceplugin.host.watch import Watch
from deviceplugin.node.hardware import Hardware
from deviceplugin.node.holders import Holders
from deviceplugin.node.pods import Pods
from deviceplugin.node.settings import Settings
from deviceplugin.node.tasks import Latest, ProblemLog, first_of, in_thread

log = logging.getLogger(__name__)
_REOPEN_SECONDS = 0.5


class EventRouter:
    """Make it before the node's first look, so that no change falls between the two."""

    def __init__(self, hardware: Hardware, pods: Pods, holders: Holders) -> None:
        self._hardware = hardware
        self._problems = ProblemLog("inotify works again")
        self.sockets = Latest(None)
        """Set whenever a socket in kubelet's directories comes or goes."""
        self._watcher = watch.Watcher(self._watches(hardware.settings, pods, holders), self._report)

    async def run(self) -> None:
        await first_of(self._watcher.run(), self._follow_uevents())

    def _report(self, error: OSError | None) -> None:
        self._problems.report(
            error
            and f"inotify fails ({error.strerror}), so we poll; raise the sysctls "
            "fs.inotify.max_user_watches and fs.inotify.max_user_instances"
        )

    def _watches(self, settings: Settings, pods: Pods, holders: Holders) -> list[Watch]:
        paths, rescan = settings.paths, self._hardware.changed.set

        def sockets_changed() -> None:
            self.sockets.set(None)

        watches = [
            Watch(paths.state_dir, watch.WRITES, rescan, _is_written_by_commands),
            Watch(paths.device_plugins, watch.WRITES, pods.changed.set),
            Watch(paths.host(cdi.DIRECTORY), watch.WRITES, pods.changed.set, cdi.is_foreign),
            Watch(paths.device_plugins, watch.ENTRIES, sockets_changed, _is_socket),
        ]
        for directory in map(paths.host, ("/dev/vfio", "/dev/vfio/devices")):
            watches.append(Watch(directory, watch.ENTRIES, rescan))
            watches.append(Watch(directory, watch.OPENS, holders.prompt))
        if paths.simulated:  # which has no uevents, but unlike sysfs works with inotify
            for bus in PCI_DEVICES, MDEV_DEVICES:
                watches.append(Watch(paths.host(bus), watch.ENTRIES, rescan))
        if file := settings.config_file:
            # A ConfigMap is updated by swapping the link `..data` beside the file.
            paths_to_it = {os.path.abspath(file), os.path.realpath(file)}
            names = ("..data", *map(os.path.basename, paths_to_it))
            for path in paths_to_it:
                watches.append(
                    Watch(os.path.dirname(path), watch.WRITES, rescan, names.__contains__)
                )
        return watches

    async def _follow_uevents(self) -> None:
        hardware, problems = self._hardware, ProblemLog("kernel uevents arrive again")
        while True:
            # At start this also keeps the cost of loading libudev from delaying the first list.
            await asyncio.sleep(_REOPEN_SECONDS)
            try:
                monitor = await in_thread(uevents.Monitor)
                problems.report(None)
                hardware.changed.set()  # for what happened while we were not listening
                async for event in monitor.events():
                    if event.recovered is not None:
                        hardware.recoveries[event.device] = event.recovered
                    hardware.changed.set()
            except ImportError as error:
                log.warning("no kernel uevents (%s); install libudev to see changes sooner", error)
                await asyncio.Future()
            except OSError as error:
                problems.report(f"kernel uevents were lost ({error}); listening again")


def _is_socket(name: str) -> bool:
    return name.endswith(".sock")


def _is_written_by_commands(name: str) -> bool:
    return name in (state.Quarantine.FILE, state.Bindings.FILE)
