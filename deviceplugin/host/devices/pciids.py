"""Names from the pci.ids database.

They are for people, and for the names that `init` writes into a file. `serve` makes no resource
name from them, since their wording changes between releases.
"""

import io
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from deviceplugin.core.devices.device import Device
from deviceplugin.host.io.paths import Paths

LOCATIONS = ("/usr/share/misc/pci.ids", "/usr/share/hwdata/pci.ids", "/usr/share/pci.ids")
_MAX_TEXT = 16 << 20
_DEVICE_LINE = re.compile(r"\t(?P<id>[0-9a-f]{4})\s+(?P<name>\S.*)")
"""A device's line has one tab. Two are a subsystem's, whose IDs may equal some device's."""


def names(paths: Paths, pci_ids: Iterable[str | None]) -> dict[str | None, str]:
    """The name of each of these models, by `vvvv:dddd`. The host's database comes before ours."""
    for location in (*map(paths.host, LOCATIONS), *LOCATIONS):
        with suppress(OSError):
            return read(location, pci_ids)
    return {}


def read(path: str, pci_ids: Iterable[str | None]) -> dict[str | None, str]:
    """The names that the database at `path` has for these models."""
    with open(path, encoding="utf-8-sig", errors="replace") as database:
        text = database.read(_MAX_TEXT + 1)
    if len(text) > _MAX_TEXT:
        raise OSError(f"{path} is larger than the limit of {_MAX_TEXT >> 20} MiB")
    return parse(io.StringIO(text), set(pci_ids))


def model(device: Device, found: Mapping[str | None, str]) -> str | None:
    """The name to show for a device of any kind. `found` is a result of `names`."""
    if device.usb:
        return device.usb.product
    if device.mdev:
        return device.mdev.name or device.mdev.directory
    return found.get(device.pci_id)


def parse(lines: Iterable[str], wanted: set[str | None]) -> dict[str | None, str]:
    """The names of the `wanted` models. Each vendor's line is followed by its devices, indented."""
    found: dict[str | None, str] = {}
    vendors = {pci_id[:4] for pci_id in wanted if pci_id}
    vendor = ""
    for line in lines:
        if line.startswith("\t"):
            if vendor in vendors and (device := _DEVICE_LINE.match(line)):
                pci_id = f"{vendor}:{device['id']}"
                if pci_id in wanted:
                    found.setdefault(pci_id, device["name"].strip())
        elif line.strip() and not line.startswith("#"):
            vendor = line[:4]
    return found
