"""Listens to the kernel's device events. udev's do not reach a pod without the host's network."""

import asyncio
from collections.abc import AsyncIterator, Callable

from msgspec import Struct

from deviceplugin.host.io.threads import in_thread
from deviceplugin.logs import ProblemLog

_SUBSYSTEMS = ("pci", "mdev", "vfio", "usb")
_RECOVERY = {"SUCCESSFUL_RECOVERY": True, "FAILED_RECOVERY": False}
_REOPEN_SECONDS = 0.5
_RELOAD_SECONDS = 300
"""When to try a missing libudev again. A shortage of descriptors makes it seem missing too."""


class Uevent(Struct, frozen=True):
    """An event that the kernel has sent about a device."""

    device: str
    """The name of the device's directory in sysfs, such as a PCI address or a group's number."""
    action: str
    """The kernel's word for what has happened, such as `add`, `remove`, `bind` or `unbind`."""
    recovered: bool | None = None
    """Whether a recovery from a PCI error has succeeded. None if the event ends no recovery."""
    is_usb: bool = False


class Monitor:
    """A netlink socket that collects uevents from its construction on.

    After an overflow, `events` raises OSError, and a new monitor is needed.
    """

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
                    yield Uevent(
                        device=device.sys_name,
                        action=device.action,
                        recovered=_RECOVERY.get(device.properties.get("ERROR_EVENT")),
                        is_usb=device.subsystem == "usb",
                    )
        finally:
            loop.remove_reader(self._monitor.fileno())


async def follow(tell: Callable[[Uevent | None], None]) -> None:
    """Calls `tell` with each uevent, until it is cancelled.

    Each time that listening begins, `tell` gets None, which stands for whatever was missed.
    """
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
