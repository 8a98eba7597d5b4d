"""Which VFIO driver a device should get."""

import glob
import os
from fnmatch import fnmatchcase
from functools import lru_cache

from deviceplugin.core.devices import Device
from deviceplugin.host.paths import Paths

_PREFIX = "alias vfio_pci:"


def vfio_driver(paths: Paths, device: Device) -> str:
    """A variant driver that claims the model, which vfio-pci's wildcard would also match."""
    ids = f"{device.pci_id or '0000:0000'}:{device.subsystem or '0000:0000'}".upper().split(":")
    kind = device.pci_class.upper().ljust(6, "0")
    alias = "v0000{}d0000{}sv0000{}sd0000{}".format(*ids) + f"bc{kind[:2]}sc{kind[2:4]}i{kind[4:]}"
    matching = [
        (pattern.count("*"), name)
        for pattern, name in _variants(paths)
        if fnmatchcase(alias, pattern)
    ]
    return min(matching)[1] if matching else "vfio-pci"


@lru_cache(maxsize=1)
def _variants(paths: Paths) -> list[tuple[str, str]]:
    release = "*" if paths.simulated else glob.escape(os.uname().release)
    variants = []
    for path in glob.glob(f"{glob.escape(paths.host('/lib/modules'))}/{release}/modules.alias"):
        with open(path, encoding="ascii", errors="replace") as aliases:
            for line in aliases:
                pattern, _, name = line.removeprefix(_PREFIX).strip().partition(" ")
                if line.startswith(_PREFIX) and name != "vfio_pci":
                    variants.append((pattern, name))
    return variants
