"""Chooses the VFIO driver that a device should get.

Beside the generic vfio-pci there are *variant* drivers for particular models. The kernel's
modules.alias has a pattern for the models of each, which is matched against a device's modalias.
"""

import glob
from fnmatch import fnmatchcase
from functools import lru_cache

from deviceplugin.core.devices.device import Device
from deviceplugin.host.io.files import entries
from deviceplugin.host.io.paths import DRIVERS
from deviceplugin.host.machine import Machine

_PREFIX = "alias vfio_pci:"


def vfio_driver(machine: Machine, device: Device) -> str:
    """The variant driver that claims the device's model most exactly, or else vfio-pci."""
    if device.is_network:
        # sriov-cni and DPDK know no other driver, and a NIC's variant only adds migration.
        return "vfio-pci"
    modalias = _modalias(device)
    claims = [
        (pattern.count("*"), module)
        for pattern, module in variants(machine)
        if fnmatchcase(modalias, pattern)
    ]
    if not claims:
        return "vfio-pci"
    _fewest_wildcards, module = min(claims)
    return driver_of(machine, module)


def _modalias(device: Device) -> str:
    """The device's `modalias` as the kernel spells it, without the leading `pci:`."""
    vendor, model = (device.pci_id or "0000:0000").upper().split(":")
    subvendor, subdevice = (device.subsystem or "0000:0000").upper().split(":")
    class_code = device.pci_class.upper().ljust(6, "0")
    base_class, subclass, interface = class_code[:2], class_code[2:4], class_code[4:]
    return (
        f"v0000{vendor}d0000{model}sv0000{subvendor}sd0000{subdevice}"
        f"bc{base_class}sc{subclass}i{interface}"
    )


def driver_of(machine: Machine, module: str) -> str:
    """The name of the PCI driver that a module provides.

    A driver need not have its module's name. But only a loaded module shows its drivers, so until
    then the module's name is the best guess.
    """
    listed = entries(machine.host(f"/sys/module/{module.replace('-', '_')}/drivers"))
    provided = [name.removeprefix("pci:") for name in listed if name.startswith("pci:")]
    alike = [name for name in entries(machine.host(DRIVERS)) if name.replace("-", "_") == module]
    return min(provided or alike or [module])


@lru_cache(maxsize=1)
def variants(machine: Machine) -> list[tuple[str, str]]:
    """Each modalias pattern that a variant driver claims, with the name of that driver's module."""
    found = []
    modules = glob.escape(machine.host("/lib/modules"))
    for path in glob.glob(f"{modules}/{machine.release_glob()}/modules.alias"):
        with open(path, encoding="ascii", errors="replace") as aliases:
            for line in aliases:
                if not line.startswith(_PREFIX):
                    continue
                pattern, _, module = line.removeprefix(_PREFIX).strip().partition(" ")
                if module != "vfio_pci":  # the generic driver, whose pattern matches every device
                    found.append((pattern, module))
    return found
