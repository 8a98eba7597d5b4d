"""Copies the part of sysfs that we read into a tree. `capture` says which files are made up."""

import os
import re
from contextlib import suppress

from deviceplugin.core.devices.device import Device, MdevType
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.host.devices import hostuse, mdevs, platform, sysfs
from deviceplugin.host.io.files import entries, read_bytes
from deviceplugin.host.io.paths import DRIVERS, GROUPS, PCI_DEVICES, SLOTS, Paths
from deviceplugin.host.machine import Machine
from deviceplugin.snapshot.archive import FileTree

_KERNEL_ATTRIBUTES = (
    "vendor",
    "device",
    "subsystem_vendor",
    "subsystem_device",
    "class",
    "numa_node",
    "enable",
    "power_state",
    "boot_vga",
    "reset_method",
    "aer_dev_fatal",
    "aer_dev_correctable",
    "sriov_totalvfs",
    "power/runtime_status",
)
"""The files of a device that are really copied. The kernel answers these without its driver."""
_DEVICE_LINKS = re.compile(r"driver|iommu_group|physfn|virtfn\d+|mdev_type")
_CONFIG_BYTES = 12
"""How much of a device's config space is read, at most, to tell whether it responds."""
_MAC_IN_NAME = re.compile(r"(?<=\b..x)[0-9a-f]{12}\b")
"""The MAC address in an interface's name, such as udev's `enx001122334455`."""


def in_tree(path: str) -> str:
    """An absolute path as the tree has it: relative to the root."""
    return path.removeprefix("/")


def without_mac(text: str, number: int = 0) -> str:
    """Hides the MAC addresses in interfaces' names. `number` keeps a device's interfaces apart."""
    return _MAC_IN_NAME.sub(f"hidden{number}", text)


class SysfsCopier:
    """Builds a tree from the host's files. Its methods take absolute paths, as the host has them.

    A device has several paths in sysfs, through links. The tree has each file once, in its real
    directory, and has the links too. A file or link that cannot be read is left out.
    """

    def __init__(self, machine: Machine, seen: HostFacts) -> None:
        self._machine = machine
        self._root = os.path.realpath(machine.host_root)
        self._seen = seen
        self._resolved: dict[str, str] = {}
        self.tree = FileTree(files={}, links={}, directories=set())

    def outline(self, device: Device) -> None:
        """Copies a device's links and directories, and makes up the files that are not copied."""
        path = sysfs.directory_of(Paths(), device.id)
        on_host = self._machine.host(path)
        self._copy_link(path)
        self._copy_directory(path)
        self._copy_directory(f"{path}/mdev_supported_types")
        present = set(entries(on_host))
        for name in filter(_DEVICE_LINKS.fullmatch, sorted(present)):
            self._copy_link(f"{path}/{name}")
        for name in entries(f"{on_host}/vfio-dev"):
            self._copy_directory(f"{path}/vfio-dev/{name}")
        self._make_up_device_files(device, path, present)

    def _make_up_device_files(self, device: Device, path: str, present: set[str]) -> None:
        """Makes up the files that could wake, reset or hang a device. `present` has its entries."""
        host = self._seen.state.inventory
        if "reset" in present:
            self._make_up(f"{path}/reset", "")
        if "sriov_numvfs" in present:
            vfs = [child for child in host.children(device.id) if not child.mdev]
            self._make_up(f"{path}/sriov_numvfs", len(vfs))
        if device.responds is not None:
            fill = b"\0" if device.responds else b"\xff"  # a dead device reads as all ones
            self.tree.files[self._resolve_parent(f"{path}/config")] = fill * _CONFIG_BYTES
        if device.mdev:
            self._make_up_mdev_type(f"{path}/mdev_type", device.mdev)
        if device.vgpu_type is not None:
            self._make_up(f"{path}/nvidia/creatable_vgpu_types", self._vgpu_profiles(device))
        self._make_up(f"{path}/nvidia/current_vgpu_type", device.vgpu_type)
        self._make_up(f"{path}/driver_override", device.override)

    def _vgpu_profiles(self, vf: Device) -> str:
        """The text of a VF's list of profiles. Those in use on its card are added, to name them."""
        siblings = self._seen.state.inventory.children(vf.parent or "")
        names = {sibling.vgpu_type: sibling.vgpu_name for sibling in siblings if sibling.vgpu_name}
        names.update(self._seen.details(vf).creatable_profiles)
        return "\n".join(sorted(f"{number} : {name}" for number, name in names.items()))

    def attributes(self, device_id: str) -> None:
        """Copies the files of a device that the kernel answers by itself."""
        path = sysfs.directory_of(Paths(), device_id)
        present = set(entries(self._machine.host(path)))
        for name in _KERNEL_ATTRIBUTES:
            if name.partition("/")[0] in present:
                self._copy_file(f"{path}/{name}")
        for name in entries(self._machine.host(f"{path}/vfio-dev")):
            self._copy_file(f"{path}/vfio-dev/{name}/dev")

    def interfaces(self, device_id: str, *, identifiers: bool) -> None:
        """Adds a device's network interfaces. This asks its driver, and so can hang."""
        path = sysfs.directory_of(Paths(), device_id)
        on_host = self._machine.host(path)
        for index, name in enumerate(sysfs.interfaces(on_host)):
            shown = name if identifiers else without_mac(name, index)
            state = b"up" if hostuse.is_up(f"{on_host}/net/{name}") else b"down"
            self.tree.files[f"{self._resolve(path)}/net/{shown}/operstate"] = state
            if identifiers:
                self._copy_file(f"{path}/net/{name}/address")

    def iommu_groups(self) -> None:
        host = self._seen.state.inventory
        for number, group in host.groups.items():
            self._copy_file(f"{GROUPS}/{number}/reserved_regions")
            for member in group.members:
                self._copy_link(f"{GROUPS}/{number}/devices/{member}")
                if member in host.other_members:  # not one of our devices, so it has no outline
                    self._copy_link(f"{GROUPS}/{number}/devices/{member}/driver")

    def slots(self) -> None:
        for slot in entries(self._machine.host(SLOTS)):
            self._copy_file(f"{SLOTS}/{slot}/address")

    def bus_and_modules(self) -> None:
        """Copies the directories that show that there is a PCI bus, and what is loaded of VFIO."""
        self._copy_directory(PCI_DEVICES)
        self._copy_directory(f"{DRIVERS}/vfio-pci")
        for module in platform.MODULES:
            self._copy_directory(f"/sys/module/{module}")

    def mdev_parents(self) -> None:
        """Makes up the mdev types that each parent supports, with the room that is left."""
        for parent, room_by_type in self._seen.mdev_room.items():
            types_directory = mdevs.types_directory(Paths(), parent)
            for mdev_type, room in room_by_type.items():
                path = f"{types_directory}/{mdev_type.directory}"
                self._make_up_mdev_type(path, mdev_type)
                self._make_up(f"{path}/available_instances", room)
            if parent not in self._seen.state.inventory.devices:  # so it has no outline
                self._copy_link(os.path.dirname(types_directory))

    def _make_up_mdev_type(self, path: str, mdev_type: MdevType) -> None:
        self._make_up(f"{path}/name", mdev_type.name)
        self._make_up(f"{path}/device_api", mdev_type.device_api)

    def _make_up(self, path: str, value: object) -> None:
        """Makes up a file from a value that we have read already. None stands for no file."""
        if value is not None:
            self.tree.files[self._resolve_parent(path)] = f"{value}\n".encode()

    def _copy_file(self, path: str) -> None:
        with suppress(OSError):
            content = read_bytes(self._machine.host(path))
            self.tree.files[self._resolve_parent(path)] = content

    def _copy_directory(self, path: str) -> None:
        """Adds a directory, without its content, if the host has it."""
        if os.path.isdir(self._machine.host(path)):
            self.tree.directories.add(self._resolve(path))

    def _copy_link(self, path: str) -> None:
        with suppress(OSError):
            target = os.readlink(self._machine.host(path))
            name = self._resolve_parent(path)
            if os.path.isabs(target):
                self.tree.links[name] = self._resolve(path)
            else:
                # The kernel's links climb, and then go down through real directories. So the
                # text alone tells where they lead.
                self.tree.links[name] = os.path.normpath(f"{os.path.dirname(name)}/{target}")

    def _resolve_parent(self, path: str) -> str:
        """A path's name in the tree, with every link followed but for its last part."""
        parent, _, name = path.rpartition("/")
        return f"{self._resolve(parent)}/{name}"

    def _resolve(self, path: str) -> str:
        """A path's name in the tree, with every link followed."""
        if path not in self._resolved:
            is_top_level = path.count("/") <= 1
            name = in_tree(path) if is_top_level else self._resolve_parent(path)
            on_host = f"{self._root}/{name}"
            if os.path.islink(on_host):
                copied = self.tree.links.get(name)
                name = copied or os.path.relpath(os.path.realpath(on_host), self._root)
            self._resolved[path] = name
        return self._resolved[path]
