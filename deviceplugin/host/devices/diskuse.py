"""Whether the host uses a drive that is on one of its own drivers, or has written to it."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from deviceplugin.core.devices.device import Device
from deviceplugin.core.retention.evidence import DiskUse
from deviceplugin.core.retention.visits import PROBES
from deviceplugin.host.devices import hostuse
from deviceplugin.host.devices.clients import Clients
from deviceplugin.host.io import deadlines
from deviceplugin.host.io.failures import ReadFailed
from deviceplugin.host.io.files import attribute, integer, matching, readable
from deviceplugin.host.io.paths import PCI_DEVICES, USB_DEVICES
from deviceplugin.host.machine import Machine

_SECTORS_WRITTEN = 6
"""The place of that field in a disk's `stat`; see the kernel's Documentation/block/stat.rst."""


def of(machine: Machine, drives: Iterable[Device], *, quick: bool = False) -> dict[Device, DiskUse]:
    """The use of each drive that answers.

    `quick` neither opens a disk nor reads the processes, and so is fit for polling.
    """
    asked = {drive: drive.parent or drive.id for drive in drives if not drive.unresponsive}
    found = deadlines.DRIVERS.each(lambda drive: _by_the_kernel(machine, drive, quick), asked)
    clients = Clients(machine)
    for drive in [] if quick else [drive for drive, seen in found.items() if not seen.use]:
        try:
            lasting = [client for client in clients.of(drive) if not PROBES.search(client)]
        except (TimeoutError, ReadFailed):
            del found[drive]
            continue
        if lasting:
            found[drive] = replace(found[drive], use=readable(lasting[0]))
    return found


def _by_the_kernel(machine: Machine, drive: Device, quick: bool) -> DiskUse:
    home = machine.host(f"{USB_DEVICES if drive.usb else PCI_DEVICES}/{drive.id}/")
    disks = hostuse.made_of(machine, home)[1]
    uses: list[str] = []
    with suppress(OSError):  # without the right to see mounts, the count of writes has to do
        for disk in disks:
            uses += hostuse.disk_uses(machine, disk, may_open=not quick)
    # With NVMe multipath, Linux 6.1 counts only on the hidden disk of the path.
    counting = *disks, *matching(home, "nvme/nvme*/nvme*c*n*")
    return DiskUse(readable(uses[0]) if uses else None, sum(map(_sectors_written, counting)))


def _sectors_written(disk: Path) -> int:
    fields = (attribute(f"{disk}/stat") or "").split()
    return (integer(fields[_SECTORS_WRITTEN]) or 0) if len(fields) > _SECTORS_WRITTEN else 0
