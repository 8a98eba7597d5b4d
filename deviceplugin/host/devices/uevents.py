"""The kernel's own device events. udev's do not reach a pod without the host's network."""

import asyncio
from collections.abc import AsyncIterator, Callable

from msgspec import Struct

from deviceplugin.host.io.threads import in_thread
from deviceplugin.logs import ProblemLog

_SUBSYSTEMS = ("pci", "mdev", "vfio", "usb")
_RECOVERY = {"SUCCESSFUL_RECOVERY": True, "FAILED_RECOVERY": False}


class Uevent(Struct, frozen=True):
    device: str
    action: str
    recovered: bool | None = None
    is_usb: bool = False


class Monitor:
    """Collects events from its construction on. After an overflow, make a new one."""

    def __init__(self) -> None:
        import pyudev

        self._monitor = pyudev.Monitor.from_netlink(pyudev.Context(), source="kernel")
        for subsystem in _SUBSYSTEMS:
            self._monitor.filter_by(subsystem)
        self._monitor.start()

    async def events(self) -> AsyncIterator[Uevent]:
        readable = asyncio.Event()
        loop = asyncio.get_running_loop()
        loop.add_reader(self._monitor.fileno(), readable.set)
        try:
            while True:
                await readable.wait()
                readable.clear()
                while (device := self._monitor.poll(0)) is not None:
                    recovered = _RECOVERY.get(device.properties.get("ERROR_EVENT"))
                    yield Uevent(
                        device.sys_name, device.action, recovered, device.subsystem == "usb"
                    )
        finally:
            loop.remove_reader(self._monitor.fileno())


_REOPEN_SECONDS = 0.5


_RELOAD_SECONDS = 300
"""A shortage of descriptors makes libudev seem to be missing too."""


async def follow(tell: Callable[[Uevent | None], None]) -> None:
    """None stands for whatever happened while we were not listening."""
    problems = ProblemLog("kernel uevents arrive again")
    while True:
        # At start this also keeps the cost of loading libudev from delaying the first list.
        await asyncio.sleep(_REOPEN_SECONDS)
        try:
            monitor = await in_thread(Monitor)
            problems.report(None)
            tell(None)
            async for event in monitor.events():
                tell(event)
        except ImportError as error:
            problems.report(f"no kernel uevents ({error}); install libudev to see changes sooner")
            await asyncio.sleep(_RELOAD_SECONDS)
        except OSError as error:
            problems.report(f"kernel uevents were lost ({error}); listening again")
