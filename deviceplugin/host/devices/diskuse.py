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
from deviceplugin.host.io.files import attribute, integer, matching, valid_unicode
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
    if quick:
        return found
    clients = Clients(machine)
    seemingly_unused = [drive for drive, seen in found.items() if not seen.use]
    for drive in seemingly_unused:
        try:
            lasting = [client for client in clients.of(drive) if not PROBES.search(client)]
        except (TimeoutError, ReadFailed):
            del found[drive]
            continue
        if lasting:
            found[drive] = replace(found[drive], use=valid_unicode(lasting[0]))
    return found


def _by_the_kernel(machine: Machine, drive: Device, quick: bool) -> DiskUse:
    """The kernel's own use of the drive, such as a mount, and the sectors written to it."""
    bus = USB_DEVICES if drive.usb else PCI_DEVICES
    directory = machine.host(f"{bus}/{drive.id}/")
    _, disks = hostuse.nics_and_disks(machine, directory)
    uses: list[str] = []
    with suppress(OSError):  # without the right to see mounts, the count of writes has to do
        for disk in disks:
            uses += hostuse.disk_uses(machine, disk, may_open=not quick)
    # With NVMe multipath, Linux 6.1 counts writes only on the hidden disk of each path.
    hidden_disks = matching(directory, "nvme/nvme*/nvme*c*n*")
    return DiskUse(
        use=valid_unicode(uses[0]) if uses else None,
        writes=sum(_sectors_written(disk) for disk in (*disks, *hidden_disks)),
    )


def _sectors_written(disk: Path) -> int:
    fields = (attribute(f"{disk}/stat") or "").split()
    if len(fields) <= _SECTORS_WRITTEN:
        return 0
    return integer(fields[_SECTORS_WRITTEN]) or 0
