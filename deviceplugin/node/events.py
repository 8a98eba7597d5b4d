"""Which events prompt which look."""

from functools import partial

from deviceplugin.host.devices import uevents
from deviceplugin.host.io import watch
from deviceplugin.host.io.watch import Watch
from deviceplugin.host.pods import cdi
from deviceplugin.node import triggers
from deviceplugin.node.hardware import Hardware
from deviceplugin.node.holders import HolderWatch
from deviceplugin.node.pods import Pods
from deviceplugin.node.retentiontracker import RetentionTracker
from deviceplugin.node.settings import Settings
from deviceplugin.node.tasks import Latest, first_of, in_thread
from deviceplugin.store import history, records, retention


class EventRouter:
    """Make it before the node's first look, so that no change falls between the two."""

    def __init__(
        self, hardware: Hardware, pods: Pods, holders: HolderWatch, tracker: RetentionTracker
    ) -> None:
        self._hardware = hardware
        self.sockets = Latest(object())
        """Replaced whenever a socket in kubelet's directories comes or goes."""
        self.history = Latest(None)
        others = records.watches(hardware.settings.store, tracker.changed.set, retention.DOCUMENTS)
        if hardware.settings.cluster:
            tell, directory = partial(self.history.set, None), hardware.settings.store.directory
            others.append(Watch(directory, watch.WRITES, tell, history.FILE.__eq__))
        self._watcher = triggers.watcher(self._watches(hardware.settings, pods, holders) + others)

    async def run(self) -> None:
        await first_of(self._watcher.run(in_thread), triggers.follow_uevents(self._on_uevent))

    def _watches(self, settings: Settings, pods: Pods, holders: HolderWatch) -> list[Watch]:
        paths, rescan = settings.machine, self._hardware.changed.set
        nodes = triggers.node_directories(paths)

        def sockets_changed() -> None:
            self.sockets.set(object())

        return [
            *records.watches(settings.store, rescan),
            Watch(paths.device_plugins, watch.WRITES, pods.changed.set),
            Watch(paths.host(cdi.DIRECTORY), watch.WRITES, pods.changed.set, cdi.is_foreign),
            Watch(paths.device_plugins, watch.ENTRIES, sockets_changed, _is_socket),
            Watch(nodes[0], watch.ENTRIES, rescan, tell_name=self._on_group_node),
            Watch(nodes[1], watch.ENTRIES, rescan, tell_name=self._on_cdev),
            *(
                Watch(bus, watch.ENTRIES, self._hardware.reread)
                for bus in paths.buses_without_uevents()
            ),
            *(Watch(directory, watch.OPENS, holders.prompt) for directory in nodes),
            *triggers.config_watches(settings, rescan),
        ]

    def _on_group_node(self, name: str, gone: bool) -> None:
        members = self._hardware.latest.inventory.behind([f"/dev/vfio/{name}"])
        self._hardware.reread(members, urgent=gone)

    def _on_cdev(self, name: str, gone: bool) -> None:
        members = self._hardware.latest.inventory.behind([f"/dev/vfio/devices/{name}"])
        self._hardware.reread(members, urgent=gone)

    def _on_uevent(self, event: uevents.Uevent | None) -> None:
        hardware = self._hardware
        if event and event.recovered is not None:
            hardware.recoveries[event.device] = event.recovered
        if event and event.is_usb:
            if hardware.reads_usb:
                hardware.reread()
        elif event and event.action in ("bind", "unbind"):
            is_known = event.device in hardware.latest.inventory.devices
            hardware.reread({event.device} if is_known else set(), urgent=event.action == "unbind")
        elif event and event.device.isdigit():
            self._on_group_node(event.device, event.action == "remove")
        else:
            hardware.reread()


def _is_socket(name: str) -> bool:
    return name.endswith(".sock")
