"""Reads devices and IOMMU groups from sysfs.

It never writes, never opens a node in /dev/vfio (a real opener would get EBUSY), and never reads
`uevent` or `driver_override`, which hang while an unbind waits for a VM to let go.
"""

import os
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from sys import intern

from msgspec.structs import replace

from deviceplugin.core import names
from deviceplugin.core.devices import (
    CONTROL_NODE,
    IOMMUFD_NODE,
    Device,
    Group,
    Inventory,
    MdevType,
)
from deviceplugin.host.files import attribute, entries, integer, link_name, read_bytes
from deviceplugin.host.paths import Paths

PCI_DEVICES = "/sys/bus/pci/devices"
MDEV_DEVICES = "/sys/bus/mdev/devices"
GROUPS = "/sys/kernel/iommu_groups"
SLOTS = "/sys/bus/pci/slots"

_AER_TOTAL = re.compile(r"TOTAL_ERR_\w+ (\d{1,18})")
_HEX = re.compile(rb"\s*(?:0x)?([0-9a-f]{4}|[0-9a-f]{6})\s*", re.IGNORECASE)


def scan(paths: Paths, *, subsystems: bool = True, serials: bool = False) -> Inventory:
    """Every device. Serial numbers are read on request, as that means asking the hardware."""
    reader = _Reader(paths, subsystems, serials)
    devices = {
        address: reader.pci(address)
        for address in sorted(entries(paths.host(PCI_DEVICES)), key=names.address_order)
        if names.ADDRESS.fullmatch(address)
    }
    for uuid in sorted(filter(names.UUID.fullmatch, entries(paths.host(MDEV_DEVICES)))):
        devices[uuid] = reader.mdev(uuid, devices)
    return reader.inventory(devices)


def look_again(paths: Paths, known: Inventory, device_ids: Iterable[str]) -> Inventory:
    """These devices and the rest of their groups as they are now, and nothing else."""
    reader = _Reader(paths, subsystems=True, serials=False)
    devices = {}
    for device_id in device_ids:
        if device := reader.again(device_id, known):
            devices[device_id] = device
    return reader.inventory(devices, known)


def aer_total(path: str, at: int | None = None) -> int:
    """The labels of the other lines differ between kernels."""
    found = _AER_TOTAL.search(attribute(path, at) or "")
    return int(found[1]) if found else 0


def serial_of(directory: str) -> str | None:
    drives = (attribute(f"{directory}/nvme/{n}/serial") for n in entries(f"{directory}/nvme"))
    return next(drives, None) or attribute(f"{directory}/serial_number") or None


class _Reader:
    """One pass. What several devices share is read once."""

    def __init__(self, paths: Paths, subsystems: bool, serials: bool) -> None:
        self._root = paths.host("")
        self._pci = self._root + PCI_DEVICES
        self._subsystems = subsystems
        self._serials = serials
        self._has_cdevs = self._exists("/dev/vfio/devices")
        self._upstreams: dict[str, tuple[str, ...]] = {}
        self._families: dict[str, tuple[Mapping[str | None, int], tuple[str, ...]]] = {}
        self._hex_values: dict[bytes, str] = {}

    def pci(self, address: str) -> Device:
        path = f"{self._pci}/{address}"
        try:
            directory = os.open(path, os.O_PATH | os.O_DIRECTORY)
            try:
                return self._read_pci(address, path, directory)
            finally:
                os.close(directory)
        except (OSError, ValueError) as error:
            return _unreadable(address, path, error)

    def _read_pci(self, address: str, path: str, at: int) -> Device:
        driver, parent = link_name("driver", at), link_name("physfn", at)
        vgpu_type = _vgpu_type(path) if parent else None
        vfio = _is_vfio(driver, vgpu_type, at)
        indexes, interfaces = self._family(parent) if parent else ({}, ())
        upstream = self._upstream(path)
        return Device(
            id=address,
            pci_id=self._pair("vendor", "device", at),
            subsystem=self._subsystem(at) if self._subsystems else None,
            pci_class=self._class(at),
            numa_node=integer(attribute("numa_node", at)),
            upstream=upstream,
            slot=self._slot(address, upstream) if self._slots else None,
            serial=serial_of(path) if self._serials else None,
            driver=driver and intern(driver),
            vfio=vfio,
            group=integer(link_name("iommu_group", at)),
            cdev=self._cdev(path),
            parent=parent,
            parent_interfaces=interfaces,
            vf_index=indexes.get(address),
            has_vfs=_has("virtfn0", at),
            vgpu_type=vgpu_type,
            fatal_errors=aer_total("aer_dev_fatal", at),
            responds=_responds(at, is_vf=bool(parent)) if vfio else None,
        )

    def mdev(self, uuid: str, pci: Mapping[str, Device]) -> Device:
        path = f"{self._root}{MDEV_DEVICES}/{uuid}"
        try:
            parent_id = os.path.basename(os.path.dirname(os.readlink(path)))
            parent = pci.get(parent_id) or Device(parent_id)
            kind = MdevType(
                os.path.basename(os.readlink(f"{path}/mdev_type")),
                attribute(f"{path}/mdev_type/name"),
                attribute(f"{path}/mdev_type/device_api"),
            )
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
                mdev=kind,
            )
        except OSError as error:
            return _unreadable(uuid, path, error)

    def again(self, device_id: str, known: Inventory) -> Device | None:
        """Allocate's hot path: what cannot change under the same IDs is not read twice."""
        was = known.devices.get(device_id)
        path = f"{self._pci}/{device_id}"
        if was and was.pci_id and not was.mdev:
            try:
                at = os.open(path, os.O_PATH)
                try:
                    if self._unchanged(was, path, at):
                        return was
                finally:
                    os.close(at)
            except (OSError, ValueError):
                pass  # the full read below names the problem
        if names.ADDRESS.fullmatch(device_id) and os.path.lexists(path):
            return replace(self.pci(device_id), serial=was and was.serial)
        if os.path.lexists(f"{self._root}{MDEV_DEVICES}/{device_id}"):
            return self.mdev(device_id, known.devices)
        return None

    def _unchanged(self, was: Device, path: str, at: int) -> bool:
        return (
            link_name("driver", at) == was.driver
            and link_name("iommu_group", at) == str(was.group)
            and self._pair("vendor", "device", at) == was.pci_id
            and _has("virtfn0", at) == was.has_vfs
            and (was.vgpu_type is None or _vgpu_type(path) == was.vgpu_type)
            # A rebind can change the cdev's number, and hand the old one to another device.
            and self._cdev(path) == was.cdev
        )

    def inventory(self, devices: dict[str, Device], known: Inventory | None = None) -> Inventory:
        """Add the groups, and any of their members that `devices` lacks."""
        linked: dict[int, list[str]] = {}
        for device in devices.values():
            if device.group is not None:
                linked.setdefault(device.group, []).append(device.id)
        groups, strangers = {}, {}
        for number, members in linked.items():
            directory = f"{self._root}{GROUPS}/{number}/devices"
            # Recordings lack that directory, so the devices' own links count as well.
            listed = entries(directory) or (known.member_ids(members[0]) if known else ())
            for name in set(listed).difference(members):
                member = devices.get(name) or (known and self.again(name, known))
                if member and member.group not in (None, number):
                    continue
                members.append(name)
                if member:
                    devices[name] = member
                else:
                    strangers[name] = _stranger(name, f"{directory}/{name}")
            if len(members) > 1:
                members.sort(key=names.address_order)
            groups[number] = Group(number, tuple(members), self._group_node(number))
        return Inventory(
            devices,
            groups,
            strangers,
            self._exists(CONTROL_NODE),
            # A pod that mounts only /dev/vfio cannot see /dev/iommu, but devtmpfs follows sysfs.
            self._exists(IOMMUFD_NODE) or self._exists("/sys/class/misc/iommu"),
            None if groups else cpu_vendor(self._root),
        )

    def _exists(self, path: str) -> bool:
        return os.access(self._root + path, os.F_OK)

    def _group_node(self, number: int) -> str | None:
        if self._exists(node := f"/dev/vfio/{number}"):
            return node
        return node if self._exists(node := f"/dev/vfio/noiommu-{number}") else None

    def _cdev(self, path: str) -> str | None:
        # vfio-dev/vfioN is there on kernels without cdevs too; only `dev` is not.
        for name in entries(f"{path}/vfio-dev") if self._has_cdevs else ():
            node = f"/dev/vfio/devices/{name}"
            if os.access(f"{path}/vfio-dev/{name}/dev", os.F_OK) and self._exists(node):
                return node
        return None

    def _hex(self, name: str, at: int) -> str:
        raw = read_bytes(name, 32, at)
        if raw not in self._hex_values:
            if not (found := _HEX.fullmatch(raw)):
                raise ValueError(f"{name} holds {raw!r}")
            self._hex_values[raw] = found[1].decode().lower()
        return self._hex_values[raw]

    def _pair(self, vendor: str, device: str, at: int) -> str:
        return intern(f"{self._hex(vendor, at)}:{self._hex(device, at)}")

    def _subsystem(self, at: int) -> str | None:
        try:
            return self._pair("subsystem_vendor", "subsystem_device", at)
        except FileNotFoundError:
            return None

    def _class(self, at: int) -> str:
        try:
            return self._hex("class", at)
        except FileNotFoundError:
            return ""

    def _upstream(self, path: str) -> tuple[str, ...]:
        try:
            above = os.readlink(path).rpartition("/")[0]
        except OSError:
            return ()  # a simulated tree need not have the hierarchy
        if above not in self._upstreams:
            steps = re.findall(rf"/(pci[0-9a-f]+:[0-9a-f]+|{names.ADDRESS.pattern})", above)
            self._upstreams[above] = tuple(map(intern, steps))
        return self._upstreams[above]

    def _family(self, parent: str) -> tuple[Mapping[str | None, int], tuple[str, ...]]:
        if parent not in self._families:
            path = f"{self._pci}/{parent}"
            links = filter(None, (re.fullmatch(r"virtfn([0-9]+)", name) for name in entries(path)))
            indexes = {link_name(f"{path}/{link[0]}"): int(link[1]) for link in links}
            self._families[parent] = indexes, tuple(sorted(entries(f"{path}/net")))
        return self._families[parent]

    @cached_property
    def _slots(self) -> Mapping[str | None, str]:
        slots = self._root + SLOTS
        return {attribute(f"{slots}/{name}/address"): name for name in sorted(entries(slots))}

    def _slot(self, address: str, upstream: tuple[str, ...]) -> str | None:
        """Its own slot, or that of the nearest bridge: a card may carry a switch."""
        found = (self._slots.get(names.slot_of(step)) for step in (address, *upstream[:0:-1]))
        return next(filter(None, found), None)


def _has(name: str, at: int) -> bool:
    return os.access(name, os.F_OK, dir_fd=at)


def _is_vfio(driver: str | None, vgpu_type: int | None, at: int) -> bool:
    if driver is None:
        return False  # vfio-dev outlasts the link while an unbind waits
    if vgpu_type is not None:
        return vgpu_type != 0
    # Any variant driver shows vfio-dev. Before Linux 6.1 there is only the name to go by.
    return driver.endswith(("vfio-pci", "vfio_pci")) or _has("vfio-dev", at)


def _vgpu_type(path: str) -> int | None:
    return integer(attribute(f"{path}/nvidia/current_vgpu_type"))


def _responds(at: int, is_vf: bool) -> bool | None:
    """Reading `config` wakes a sleeping device, so only one that is awake is asked."""
    state = attribute("power_state", at)
    if state != "D0":
        return False if state == "error" else None
    size = 12 if is_vf else 4  # a VF's ID fields always read as ones
    try:
        return read_bytes("config", size, at) != b"\xff" * size
    except OSError:
        return None


def _unreadable(device_id: str, path: str, error: Exception) -> Device:
    problem = str(error)
    if isinstance(error, OSError):
        problem = f"{os.path.basename(error.filename or path)}: {error.strerror}"
    try:
        group, driver = integer(link_name(f"{path}/iommu_group")), link_name(f"{path}/driver")
    except OSError:
        group = driver = None
    return Device(device_id, group=group, driver=driver, problem=problem)


def _stranger(name: str, path: str) -> Device:
    if names.ADDRESS.fullmatch(name):
        return Device(name, problem="it is coming or going")
    try:
        driver = link_name(f"{path}/driver")
    except OSError as error:
        return _unreadable(name, path, error)
    return Device(name, driver=driver, vfio=bool(driver and entries(f"{path}/vfio-dev")))


def cpu_vendor(root: str) -> str | None:
    cpuinfo = attribute(f"{root}/proc/cpuinfo") or attribute("/proc/cpuinfo") or ""
    found = re.search(r"vendor_id\s*: (\w+)", cpuinfo)
    return found[1] if found else None
