"""The facts in sysfs that only `doctor` and `bind` need."""

import os

from deviceplugin.core.devices import Inventory
from deviceplugin.core.survey import Traits
from deviceplugin.host.files import attribute
from deviceplugin.host.paths import DRIVERS, GROUPS, PCI_DEVICES, Paths


def read(paths: Paths, inventory: Inventory) -> Traits:
    directories = {
        device.id: paths.host(f"{PCI_DEVICES}/{device.id}")
        for device in inventory.devices.values()
        if not device.mdev
    }

    def can_reset(directory: str) -> bool:
        methods = attribute(f"{directory}/reset_method")
        return os.path.exists(f"{directory}/reset") if methods is None else bool(methods)

    def has_rmrr(group: int) -> bool:
        # Not `direct-relaxable`, which the kernel gives up for a VM.
        return (
            "direct" in (attribute(paths.host(f"{GROUPS}/{group}/reserved_regions")) or "").split()
        )

    return Traits(
        any(os.path.isdir(paths.host(p)) for p in (f"{DRIVERS}/vfio-pci", "/sys/module/vfio_pci")),
        frozenset(i for i, path in directories.items() if attribute(f"{path}/boot_vga") == "1"),
        frozenset(i for i, path in directories.items() if not can_reset(path)),
        frozenset(filter(has_rmrr, inventory.groups)),
    )
