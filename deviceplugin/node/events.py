"""Which event prompts which look.

No event carries a fact, apart from the result of the kernel's error recovery, which shows nowhere
else. An event only wakes the loop that reads such facts.
"""

from deviceplugin.host.devices import uevents
from deviceplugin.host.io import watch
from deviceplugin.host.io.watch import Watch
from deviceplugin.host.machine import Machine
from deviceplugin.host.pods import cdi
from deviceplugin.look.settings import Settings
from deviceplugin.node.handoff.podwatch import PodWatch
from deviceplugin.node.handoff.processwatch import ProcessWatch
from deviceplugin.node.hardware import HardwareWatch
from deviceplugin.node.retention.tracker import RetentionTracker
from deviceplugin.store import history, notes
from deviceplugin.store import retention as retention_files
from deviceplugin.tasks import Latest, first_of


class EventRouter:
    """Listens to inotify and to the kernel. Make it before the first look, to miss nothing."""

    def __init__(
        self,
        settings: Settings,
        hardware: HardwareWatch,
        pods: PodWatch,
        processes: ProcessWatch,
        retention: RetentionTracker,
    ) -> None:
        self._hardware = hardware
        self.sockets = Latest(object())
        """Replaced whenever a socket in kubelet's directory comes or goes."""
        self.history = Latest(object())
        """Replaced whenever the history has grown. Without `--cluster`, only drives count."""

        paths, store = settings.machine, settings.store
        watches = [
            *self._device_watches(paths),
            *settings.config_watches(hardware.changed.set),
            *notes.watches(store, hardware.changed.set),
            *notes.watches(store, retention.changed.set, retention_files.DOCUMENTS),
            Watch(paths.device_plugins, watch.WRITES, pods.changed.set),
            Watch(paths.host(cdi.DIRECTORY), watch.WRITES, pods.changed.set, cdi.is_foreign),
            Watch(paths.device_plugins, watch.ENTRIES, self._on_socket, _is_socket),
            Watch(paths.group_nodes, watch.OPENS, processes.prompt),
            Watch(paths.cdev_nodes, watch.OPENS, processes.prompt),
        ]
        followed = {history.OF_DRIVES.name}
        if settings.cluster:
            followed.add(history.OF_OTHERS.name)
        watches.append(
            Watch(store.directory, watch.WRITES, self._on_history, lambda name: name in followed)
        )
        self._watcher = watch.Watcher(watches)

    async def run(self) -> None:
        await first_of(self._watcher.run(), uevents.follow(self._on_uevent))

    def _device_watches(self, paths: Machine) -> list[Watch]:
        rescan, buses = self._hardware.changed.set, paths.buses_without_uevents()
        return [
            Watch(paths.group_nodes, watch.ENTRIES, rescan, tell_name=self._on_group_node),
            Watch(paths.cdev_nodes, watch.ENTRIES, rescan, tell_name=self._on_cdev),
            *(Watch(bus, watch.ENTRIES, self._hardware.reread) for bus in buses),
        ]

    def _on_history(self) -> None:
        self.history.set(object())

    def _on_socket(self) -> None:
        self.sockets.set(object())

    def _on_group_node(self, name: str, is_gone: bool) -> None:
        self._on_node(f"/dev/vfio/{name}", is_gone)

    def _on_cdev(self, name: str, is_gone: bool) -> None:
        self._on_node(f"/dev/vfio/devices/{name}", is_gone)

    def _on_node(self, node: str, is_gone: bool) -> None:
        """Has the node's group read again, or everything if we know of no such node."""
        self._hardware.reread(
            self._hardware.latest.inventory.members_opened_by([node]), urgent=is_gone
        )

    def _on_uevent(self, event: uevents.Uevent | None) -> None:
        hardware = self._hardware
        if event is None:  # events were lost
            hardware.reread()
            return
        if event.recovered is not None:
            hardware.recoveries[event.device] = event.recovered

        is_known = event.device in hardware.latest.inventory.devices
        if event.is_usb:
            if hardware.reads_usb:
                hardware.reread()
        elif event.action in ("bind", "unbind") and is_known:
            hardware.reread({event.device}, urgent=event.action == "unbind")
        elif event.device.isdigit():  # the number of an IOMMU group
            self._on_group_node(event.device, event.action == "remove")
        else:
            hardware.reread()


def _is_socket(name: str) -> bool:
    return name.endswith(".sock")
