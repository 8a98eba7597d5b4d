"""A directory tree that looks like a host's /sys and /dev, and changes as a kernel changes them.

`serve` may read the tree at any moment, so the order of the steps matters. For instance, a new
device has its attributes and its IOMMU group before the bus lists it.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from deviceplugin.core import names
from deviceplugin.host.io.files import integer, link_name


class DemoHost:
    """A simulated host, into which PCI devices can be plugged."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._next_vfio_number = 0
        for path in "bus/pci/devices", "bus/pci/drivers/vfio-pci", "kernel/iommu_groups":
            (root / "sys" / path).mkdir(parents=True, exist_ok=True)
        self.write("sys/bus/pci/drivers_probe", "")
        self.write("dev/vfio/vfio", "")
        self.write("sys/fs/cgroup/cgroup.controllers", "cpu memory")

    def write(self, path: str | Path, text: object) -> None:
        """Writes the text and a newline to a file. A relative path begins at the host's root."""
        target = self.root / path
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(f"{text}\n")

    def directory(self, device_id: str) -> Path:
        """The device's own directory, under sys/devices."""
        return self._bus_link(device_id).resolve()

    def group(self, device_id: str) -> int | None:
        """The number of the device's IOMMU group, if it has one."""
        return integer(link_name(f"{self.directory(device_id)}/iommu_group"))

    def node(self, group: int | None) -> Path:
        """The plain file that stands for an IOMMU group's device node."""
        return self.root / f"dev/vfio/{group}"

    def add(
        self,
        address: str,
        pci_id: str = "10de:2236",
        *,
        group: int | None,
        driver: str | None = "vfio-pci",
        pci_class: str = "030200",
        numa: int = -1,
        under: Sequence[str] = (),
        attributes: Mapping[str, object] | None = None,
    ) -> str:
        """Plugs in a PCI function, and returns its full address.

        `under` has the bridges above the function, from the root port down. `attributes` has
        further sysfs files, or other contents for the usual ones.
        """
        address = names.parse_address(address)
        addresses_from_root = [*map(names.parse_address, under), address]
        root_bus, _, _ = addresses_from_root[0].rpartition(":")
        directory = self.root.joinpath("sys/devices", f"pci{root_bus}", *addresses_from_root)
        vendor, device = pci_id.split(":")
        usual = {
            "vendor": f"0x{vendor}",
            "device": f"0x{device}",
            "subsystem_vendor": f"0x{vendor}",
            "subsystem_device": "0x0000",
            "class": f"0x{pci_class}",
            "numa_node": numa,
            "enable": 0,
            "driver_override": "(null)",
            "power_state": "D3hot",
            "reset_method": "flr",
            "reset": "",
            "config": "",
            "aer_dev_fatal": "TOTAL_ERR_FATAL 0",
        }
        for name, text in {**usual, **(attributes or {})}.items():
            self.write(directory / name, text)
        self._join_group(directory, group)
        make_link(self._bus_link(address), directory)
        self.bind(address, driver)
        return address

    def bind(self, address: str, driver: str | None) -> None:
        """Puts a device that has no driver on this one. None leaves it without."""
        directory = self.directory(address)
        if driver:
            driver_directory = self.root / "sys/bus/pci/drivers" / driver
            if not (driver_directory / "unbind").exists():
                self.write(driver_directory / "unbind", "")
            make_link(directory / "driver", driver_directory)
            if "vfio" in driver:
                self._register_with_vfio(directory)
        self._update_node(self.group(address))

    def remove(self, device_id: str) -> None:
        """Unplugs a device."""
        directory, group = self.directory(device_id), self.group(device_id)
        for link in self._links_to(device_id):
            link.unlink(missing_ok=True)
        self._discard(directory)
        self._update_node(group)

    def _bus_link(self, device_id: str) -> Path:
        """The link by which the device's bus lists it."""
        return self.root / "sys/bus/pci/devices" / device_id

    def _group_directory(self, group: int | None) -> Path:
        return self.root / f"sys/kernel/iommu_groups/{group}"

    def _links_to(self, device_id: str) -> list[Path]:
        """The links that lead to the device from elsewhere in sysfs, and so go when it goes."""
        group_link = self._group_directory(self.group(device_id)) / "devices" / device_id
        return [self._bus_link(device_id), group_link]

    def _discard(self, path: Path) -> None:
        """Moves a file or a directory out of the tree.

        Deleting it would free its inode number. sysfs never uses a number again, and the plugin
        relies on that to tell a device from an earlier one at the same address.
        """
        removed = self.root.parent / "removed"
        removed.mkdir(exist_ok=True)
        path.rename(removed / str(path.lstat().st_ino))

    def _join_group(self, directory: Path, group: int | None) -> None:
        if group is not None:
            group_directory = self._group_directory(group)
            make_link(group_directory / "devices" / directory.name, directory)
            make_link(directory / "iommu_group", group_directory)

    def _register_with_vfio(self, directory: Path) -> Path:
        """Makes the device's vfio-dev/vfioN, as a VFIO driver does, and returns that directory."""
        registration = directory / f"vfio-dev/vfio{self._next_vfio_number}"
        self._next_vfio_number += 1
        registration.mkdir(parents=True)
        return registration

    def _update_node(self, group: int | None) -> None:
        """A group's node exists while any member is on VFIO, even if the group is not viable."""
        if not any(self._group_directory(group).glob("devices/*/vfio-dev")):
            self.node(group).unlink(missing_ok=True)
        elif not self.node(group).exists():
            self.node(group).touch()


def make_link(link: Path, target: Path) -> None:
    """Makes a relative symbolic link, as those in sysfs are."""
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(os.path.relpath(target, link.parent))
