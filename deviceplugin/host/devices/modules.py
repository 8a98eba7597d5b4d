"""Which VFIO driver a device should get."""

import glob
from fnmatch import fnmatchcase
from functools import lru_cache

from deviceplugin.core.devices.device import Device
from deviceplugin.host.io.files import entries
from deviceplugin.host.io.paths import DRIVERS
from deviceplugin.host.machine import Machine

_PREFIX = "alias vfio_pci:"


def vfio_driver(machine: Machine, device: Device) -> str:
    """A variant driver that claims the model, which vfio-pci's wildcard would also match."""
    if device.is_network:
        return (
            "vfio-pci"  # sriov-cni and DPDK know no other, and a NIC's variant only adds migration
        )
    ids = f"{device.pci_id or '0000:0000'}:{device.subsystem or '0000:0000'}".upper().split(":")
    kind = device.pci_class.upper().ljust(6, "0")
    alias = "v0000{}d0000{}sv0000{}sd0000{}".format(*ids) + f"bc{kind[:2]}sc{kind[2:4]}i{kind[4:]}"
    matching = [
        (pattern.count("*"), name)
        for pattern, name in variants(machine)
        if fnmatchcase(alias, pattern)
    ]
    return driver_of(machine, min(matching)[1]) if matching else "vfio-pci"


def driver_of(machine: Machine, module: str) -> str:
    """A driver need not have its module's name. Until that is loaded, there is no telling."""
    own = entries(machine.host(f"/sys/module/{module.replace('-', '_')}/drivers"))
    provided = [name.removeprefix("pci:") for name in own if name.startswith("pci:")]
    alike = [d for d in entries(machine.host(DRIVERS)) if d.replace("-", "_") == module]
    return min(provided or alike or [module])


@lru_cache(maxsize=1)
def variants(machine: Machine) -> list[tuple[str, str]]:
    found, modules = [], glob.escape(machine.host("/lib/modules"))
    for path in glob.glob(f"{modules}/{machine.release_glob()}/modules.alias"):
        with open(path, encoding="ascii", errors="replace") as aliases:
            for line in aliases:
                pattern, _, name = line.removeprefix(_PREFIX).strip().partition(" ")
                if line.startswith(_PREFIX) and name != "vfio_pci":
                    found.append((pattern, name))
    return found
