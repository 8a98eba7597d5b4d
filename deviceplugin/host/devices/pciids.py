"""Names from the pci.ids database. They are for people; no resource name is made from them."""

import io
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from deviceplugin.core.devices.device import Device
from deviceplugin.host.io.paths import Paths

LOCATIONS = ("/usr/share/misc/pci.ids", "/usr/share/hwdata/pci.ids", "/usr/share/pci.ids")
_MAX_TEXT = 16 << 20


def names(paths: Paths, pci_ids: Iterable[str | None]) -> dict[str | None, str]:
    """By `vvvv:dddd`. The host's database comes before our own."""
    for location in (*map(paths.host, LOCATIONS), *LOCATIONS):
        with suppress(OSError):
            return read(location, pci_ids)
    return {}


def read(path: str, pci_ids: Iterable[str | None]) -> dict[str | None, str]:
    with open(path, encoding="utf-8-sig", errors="replace") as database:
        if len(text := database.read(_MAX_TEXT + 1)) > _MAX_TEXT:
            raise OSError(f"{path} is larger than the limit of {_MAX_TEXT >> 20} MiB")
    return parse(io.StringIO(text), set(pci_ids))


def model(device: Device, found: Mapping[str | None, str]) -> str | None:
    if device.usb:
        return device.usb.product
    return (device.mdev.name or device.mdev.directory) if device.mdev else found.get(device.pci_id)


def parse(lines: Iterable[str], wanted: set[str | None]) -> dict[str | None, str]:
    found: dict[str | None, str] = {}
    vendors = {pci_id[:4] for pci_id in wanted if pci_id}
    vendor = ""
    for line in lines:
        if line.startswith("\t"):
            # One tab is a device. Two are a subsystem, whose IDs may equal some device's.
            entry = re.match(r"\t([0-9a-f]{4})\s+(\S.*)", line) if vendor in vendors else None
            if entry and (pci_id := f"{vendor}:{entry[1]}") in wanted:
                found.setdefault(pci_id, entry[2].strip())
        elif line.strip() and not line.startswith("#"):
            vendor = line[:4]
    return found
