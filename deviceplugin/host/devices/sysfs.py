"""Reads what the kernel knows of a device by itself. `cards` puts deadlines on that.

It never writes, and never reads `uevent` or `driver_override`, which hang while an unbind waits for
a VM to let go.

A node can have thousands of devices, so a PCI function's directory is opened once, and its files
are read relative to that descriptor, `dir_fd`. An ID with a colon is a PCI address. Any other is
the UUID of a mediated device.
"""

import os
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from sys import intern

from deviceplugin.core import names
from deviceplugin.core.devices.device import Device, MdevType
from deviceplugin.host.io import deadlines
from deviceplugin.host.io.failures import ReadFailed, check_failure, check_shortage
from deviceplugin.host.io.files import (
    attribute,
    boot_id,
    entries,
    integer,
    link_name,
    read_bytes,
    valid_unicode,
)
from deviceplugin.host.io.paths import MDEV_DEVICES, PCI_DEVICES, SLOTS, Paths

VGPU_TYPE = "nvidia/current_vgpu_type"
_AER_TOTAL = re.compile(r"TOTAL_ERR_\w+ (\d{1,18})")
_UPSTREAM = re.compile(rf"/(pci[0-9a-f]+:[0-9a-f]+|{names.ADDRESS.pattern})")
"""A root complex or a bridge, in the path of a device's directory."""
_REPRESENTOR = re.compile(r"(c\d+)?(pf\d+)?[vs]f\d+")
"""The `phys_port_name` of an interface that stands for a VF or a subfunction."""
_HEX = re.compile(rb"\s*(?:0x)?([0-9a-f]{4}|[0-9a-f]{6})\s*", re.IGNORECASE)
_HEX_FILE_BYTES = 32
_NVME_CLASS = "0108"
_BUS_RESETS = frozenset({"bus", "cxl_bus"})


def aer_total(path: str, dir_fd: int | None = None) -> int:
    """The count of errors in an AER file, such as `aer_dev_fatal`, or 0 without that file.

    Only the line with the total is read, since the labels of the others differ between kernels.
    """
    found = _AER_TOTAL.search(attribute(path, dir_fd) or "")
    return int(found[1]) if found else 0


def driver_link(paths: Paths, address: str) -> int | None:
    """The inode of a function's `driver` link, which is another after each bind."""
    try:
        return os.lstat(paths.host(f"{PCI_DEVICES}/{address}/driver")).st_ino
    except OSError as error:
        check_failure(error)
        return None


def interfaces(directory: str) -> tuple[str, ...]:
    """The names of a function's own network interfaces.

    In switchdev mode the representors of its VFs are listed beside them, and are left out here.
    """
    net = f"{directory}/net"
    ports = {name: attribute(f"{net}/{name}/phys_port_name") for name in sorted(entries(net))}
    return tuple(
        valid_unicode(name)
        for name, port in ports.items()
        if not _REPRESENTOR.fullmatch(port or "")
    )


def own_instance(paths: Paths, address: str, boot: str | None = None) -> str:
    """The boot ID and the inode of a function's directory, or "" if there is no such function.

    The value changes with a reboot or a hot-swap, as sysfs does not reuse inode numbers. A stored
    note about a function carries it, and holds only while it is the same. A VF has its own value
    here, which changes when the VF is made again, whereas `Inventory.instance` gives its PF's.
    """
    directory = paths.host(f"{PCI_DEVICES}/{address}")
    try:
        return f"{boot or boot_id(paths)}/{os.stat(directory).st_ino}"
    except ValueError:
        return ""
    except OSError as error:
        check_failure(error)
        return ""


def directory_of(paths: Paths, device_id: str) -> str:
    """The directory of a PCI function or a mediated device."""
    return paths.host(f"{PCI_DEVICES if ':' in device_id else MDEV_DEVICES}/{device_id}")


def is_present(paths: Paths, device_id: str) -> bool:
    """Whether the host has a PCI function or a mediated device with this ID."""
    is_valid = names.ADDRESS.fullmatch(device_id) or names.UUID.fullmatch(device_id)
    return bool(is_valid) and os.path.lexists(directory_of(paths, device_id))


def other_member(name: str, path: str) -> Device:
    """A group's member that the scan of the PCI and mdev buses did not find."""
    if names.ADDRESS.fullmatch(name):
        return Device(name, problem="it is just being added or removed")
    try:
        driver = link_name(f"{path}/driver")
    except OSError as error:
        return Device(name, problem=_problem(error))
    return Device(name, driver=driver, vfio=bool(driver and entries(f"{path}/vfio-dev")))


class Reader:
    """Reads devices for one look at the host. What several devices share is read once.

    Without `subsystems` it leaves out the subsystem IDs, which saves two files for each function.
    """

    def __init__(self, paths: Paths, *, subsystems: bool = True) -> None:
        self.paths = paths
        self._root = paths.host("")
        self._pci = self._root + PCI_DEVICES
        self._subsystems = subsystems
        self._has_cdevs = self.exists("/dev/vfio/devices")
        self._slots = _slots(self._root + SLOTS)
        self._vf_indexes: dict[str, Mapping[str | None, int]] = {}
        """The index of each VF, by its PF and its own address."""

    def exists(self, path: str) -> bool:
        """Whether the host has a file at this path."""
        return os.access(self._root + path, os.F_OK)

    def card_of(self, device_id: str) -> str:
        """The device's card, as `Inventory.card_of` gives it, but from the links alone."""
        parent = self._parent(device_id)
        if not parent:
            return device_id
        if ":" in parent:  # the parent of a mediated device may itself be a VF
            return self._parent(parent) or parent
        return parent

    def _parent(self, device_id: str) -> str | None:
        """A VF's PF, or a mediated device's parent."""
        try:
            if ":" in device_id:
                return link_name(f"{self._pci}/{device_id}/physfn")
            target = os.readlink(directory_of(self.paths, device_id))
        except OSError:
            return None  # the read of the device will name the problem
        return os.path.basename(os.path.dirname(target))

    def pci(self, address: str) -> Device:
        """Reads a PCI function. If that fails, the result has only its links and a `problem`."""
        path = f"{self._pci}/{address}"
        try:
            dir_fd = os.open(path, os.O_PATH | os.O_DIRECTORY)
            try:
                return self._read_pci(address, path, dir_fd)
            finally:
                os.close(dir_fd)
        except (OSError, ValueError, ReadFailed) as error:
            return self.links_only(address, _problem(error))

    def _read_pci(self, address: str, path: str, dir_fd: int) -> Device:
        driver = link_name("driver", dir_fd)
        parent = link_name("physfn", dir_fd) if _has("physfn", dir_fd) else None
        # Whether a VF for vGPUs is passed depends on its type, which only its driver can say.
        vfio = _is_vfio(driver, dir_fd) and not (parent and _has(VGPU_TYPE, dir_fd))
        upstream = _upstream(path)
        pci_class = _class(dir_fd)
        is_drive = pci_class.startswith(_NVME_CLASS) and not parent
        return Device(
            id=address,
            pci_id=_id_pair("vendor", "device", dir_fd),
            subsystem=_subsystem(dir_fd) if self._subsystems else None,
            pci_class=pci_class,
            numa_node=integer(attribute("numa_node", dir_fd)),
            upstream=upstream,
            slot=self._slot(address, upstream) if self._slots else None,
            inode=os.fstat(dir_fd).st_ino,
            link=os.lstat("driver", dir_fd=dir_fd).st_ino if vfio and is_drive else None,
            resets_itself=not vfio or bool(parent) or _resets_itself(dir_fd),
            driver=driver and intern(driver),
            vfio=vfio,
            group=integer(link_name("iommu_group", dir_fd)),
            cdev=self._cdev(path),
            parent=parent,
            vf_index=self._vf_index(parent, address) if parent else None,
            has_vfs=_has("virtfn0", dir_fd),
            has_mdev_types=not vfio and _has("mdev_supported_types", dir_fd),
            fatal_errors=aer_total("aer_dev_fatal", dir_fd),
        )

    def mdev(self, uuid: str, find_parent: Callable[[str], Device | None]) -> Device:
        """Reads a mediated device, which takes its IDs and its place from its parent.

        `find_parent` gives None for a parent that is no PCI function. The device then has no IDs.
        """
        path = directory_of(self.paths, uuid)
        try:
            parent_id = os.path.basename(os.path.dirname(os.readlink(path)))
            parent = find_parent(parent_id) or Device(parent_id)
            return Device(
                id=uuid,
                pci_id=parent.pci_id,
                subsystem=parent.subsystem,
                pci_class=parent.pci_class,
                numa_node=parent.numa_node,
                upstream=(*parent.upstream, parent_id),
                slot=parent.slot,
                driver=link_name(f"{path}/driver"),
                vfio=True,  # whatever its driver: the group's node decides
                group=integer(link_name(f"{path}/iommu_group")),
                cdev=self._cdev(path),
                parent=parent_id,
                mdev=MdevType(os.path.basename(os.readlink(f"{path}/mdev_type"))),
                problem=None if parent.is_described else parent.problem,
            )
        except (OSError, ReadFailed) as error:
            return self.links_only(uuid, _problem(error))

    def links_only(self, device_id: str, problem: str) -> Device:
        """What the links tell of a device whose files cannot be read. No link waits on a driver."""
        path = directory_of(self.paths, device_id)
        parent = self._parent(device_id)
        is_function = ":" in device_id
        try:
            return Device(
                device_id,
                upstream=_upstream(path),
                inode=os.stat(path).st_ino if is_function else 0,
                driver=link_name(f"{path}/driver"),
                group=integer(link_name(f"{path}/iommu_group")),
                cdev=self._cdev(path),
                parent=parent,
                vf_index=self._vf_index(parent, device_id) if parent and is_function else None,
                problem=problem,
            )
        except (OSError, ReadFailed):
            return Device(device_id, problem=problem)

    def _cdev(self, path: str) -> str | None:
        """The device's own node in /dev/vfio/devices, if it has one."""
        if not self._has_cdevs:
            return None
        for name in entries(f"{path}/vfio-dev"):
            node = f"/dev/vfio/devices/{name}"
            # vfio-dev/vfioN is there on kernels without cdevs too; only its `dev` file is not.
            if os.access(f"{path}/vfio-dev/{name}/dev", os.F_OK) and self.exists(node):
                return node
        return None

    def _vf_index(self, pf: str, address: str) -> int | None:
        if pf not in self._vf_indexes:
            self._vf_indexes[pf] = _vf_indexes(f"{self._pci}/{pf}")
        return self._vf_indexes[pf].get(address)

    def _slot(self, address: str, upstream: tuple[str, ...]) -> str | None:
        """The function's slot, or else that of the nearest bridge, as a card may carry a switch."""
        bridges = upstream[1:]  # the first step is the root complex
        for step in (address, *reversed(bridges)):
            if slot := self._slots.get(names.slot_of(step)):
                return slot
        return None


def _vf_indexes(pf_directory: str) -> dict[str | None, int]:
    """The index of each VF of a PF, by the VF's address."""
    indexes = {}
    for name in entries(pf_directory):
        if link := re.fullmatch(r"virtfn([0-9]+)", name):
            indexes[link_name(f"{pf_directory}/{name}")] = int(link[1])
    return indexes


def _slots(directory: str) -> Mapping[str | None, str]:
    """The name of each slot, by its address.

    Raises ReadFailed unless every slot can be read, since a selector may depend on any of them.
    """
    slots = sorted(entries(directory))
    addresses = deadlines.FILES.each(
        lambda name: attribute(f"{directory}/{name}/address"), dict.fromkeys(slots, directory)
    )
    if len(addresses) < len(slots):
        raise ReadFailed(f"cannot read the slots in {SLOTS}")
    return {addresses[name]: valid_unicode(name) for name in slots}


def _has(name: str, dir_fd: int) -> bool:
    return os.access(name, os.F_OK, dir_fd=dir_fd, follow_symlinks=False)


def _id_pair(vendor_file: str, device_file: str, dir_fd: int) -> str:
    """The IDs in these two files, as `vvvv:dddd`."""
    vendor = read_bytes(vendor_file, _HEX_FILE_BYTES, dir_fd)
    device = read_bytes(device_file, _HEX_FILE_BYTES, dir_fd)
    return intern(f"{_hex(vendor_file, vendor)}:{_hex(device_file, device)}")


@lru_cache(maxsize=1024)
def _hex(file: str, content: bytes) -> str:
    """The digits of an ID or a class, in lower case. The file's name is only for the error."""
    found = _HEX.fullmatch(content)
    if not found:
        raise ValueError(f"{file} holds {content!r}")
    return found[1].decode().lower()


def _subsystem(dir_fd: int) -> str | None:
    try:
        return _id_pair("subsystem_vendor", "subsystem_device", dir_fd)
    except FileNotFoundError:
        return None


def _class(dir_fd: int) -> str:
    try:
        return _hex("class", read_bytes("class", _HEX_FILE_BYTES, dir_fd))
    except FileNotFoundError:
        return ""


def _upstream(path: str) -> tuple[str, ...]:
    """The root complex and each bridge down to the device, from the target of its link."""
    try:
        return _bridges_in(os.readlink(path).rpartition("/")[0])
    except OSError:
        return ()  # a simulated tree need not have the hierarchy


@lru_cache(maxsize=64)  # neighbours share it, and are read one after another
def _bridges_in(directory: str) -> tuple[str, ...]:
    return tuple(map(intern, _UPSTREAM.findall(directory)))


def _is_vfio(driver: str | None, dir_fd: int) -> bool:
    """Whether the function's driver hands it to VFIO."""
    if driver is None:
        return False  # vfio-dev outlasts the link while an unbind waits
    # Any variant driver shows vfio-dev. Before Linux 6.1 there is only the name to go by.
    return driver.endswith(("vfio-pci", "vfio_pci")) or _has("vfio-dev", dir_fd)


def _resets_itself(dir_fd: int) -> bool:
    """Whether the function can be reset alone.

    A reset of the bus does not count. It stays listed when the device gets neighbours, and then no
    longer works.
    """
    methods = attribute("reset_method", dir_fd)
    if methods is None:  # older kernels only tell that some method works
        return _has("reset", dir_fd)
    return not _BUS_RESETS.issuperset(methods.split())


def _problem(error: Exception) -> str:
    """Words an error as a device's `problem`. Raises Shortage if the device is not to blame."""
    if not isinstance(error, OSError):
        return str(error)
    check_shortage(error)
    return f"{os.path.basename(error.filename or 'its directory')}: {error.strerror}"
