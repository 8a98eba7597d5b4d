"""Reads one device at a time from sysfs.

It never writes, and never reads `uevent` or `driver_override`, which hang while an unbind waits for
a VM to let go.
"""

import os
import re
from collections.abc import Mapping
from functools import cached_property, lru_cache
from sys import intern

from msgspec.structs import replace

from deviceplugin.core import names
from deviceplugin.core.devices import Device, Inventory, MdevType
from deviceplugin.host import serials
from deviceplugin.host.files import (
    attribute,
    boot_id,
    check_shortage,
    entries,
    integer,
    link_name,
    read_bytes,
    readable,
)
from deviceplugin.host.paths import MDEV_DEVICES, PCI_DEVICES, SLOTS, Paths

_AER_TOTAL = re.compile(r"TOTAL_ERR_\w+ (\d{1,18})")
_UPSTREAM = re.compile(rf"/(pci[0-9a-f]+:[0-9a-f]+|{names.ADDRESS.pattern})")
_REPRESENTOR = re.compile(r"(c\d+)?(pf\d+)?[vs]f\d+")
_HEX = re.compile(rb"\s*(?:0x)?([0-9a-f]{4}|[0-9a-f]{6})\s*", re.IGNORECASE)


def aer_total(path: str, at: int | None = None) -> int:
    """The labels of the other lines differ between kernels."""
    found = _AER_TOTAL.search(attribute(path, at) or "")
    return int(found[1]) if found else 0


def driver_link(paths: Paths, address: str) -> int | None:
    """Its inode, which is another after each bind."""
    try:
        return os.lstat(paths.host(f"{PCI_DEVICES}/{address}/driver")).st_ino
    except OSError:
        return None


def interfaces(directory: str) -> tuple[str, ...]:
    """Its own. In switchdev mode, the representors of its VFs are listed beside them."""
    net = f"{directory}/net"
    ports = {name: attribute(f"{net}/{name}/phys_port_name") for name in sorted(entries(net))}
    return tuple(
        readable(name) for name, port in ports.items() if not _REPRESENTOR.fullmatch(port or "")
    )


def instance(paths: Paths, address: str, boot: str | None = None) -> str:
    """Changes with a reboot or a hot-swap, as sysfs does not reuse inode numbers."""
    try:
        return f"{boot or boot_id(paths)}/{os.stat(paths.host(f'{PCI_DEVICES}/{address}')).st_ino}"
    except (OSError, ValueError):
        return ""


def is_present(paths: Paths, device_id: str) -> bool:
    bus = MDEV_DEVICES if names.UUID.fullmatch(device_id) else PCI_DEVICES
    return os.path.lexists(paths.host(f"{bus}/{device_id}"))


def other_member(name: str, path: str) -> Device:
    """A group's member that the scan of the PCI and mdev buses did not find."""
    if names.ADDRESS.fullmatch(name):
        return Device(name, problem="it is just being added or removed")
    try:
        driver = link_name(f"{path}/driver")
    except OSError as error:
        return _unreadable(name, path, error)
    return Device(name, driver=driver, vfio=bool(driver and entries(f"{path}/vfio-dev")))


class Reader:
    """One pass, in which what several devices share is read once.

    `serials` also looks for those in the config space. A `thorough` one
    takes no short cut in `again`.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        subsystems: bool = True,
        serials: bool = False,
        thorough: bool = False,
    ) -> None:
        self._thorough = thorough
        self.paths = paths
        self._root = paths.host("")
        self._pci = self._root + PCI_DEVICES
        self._subsystems = subsystems
        self._serials = serials
        self._has_cdevs = self.exists("/dev/vfio/devices")
        self._families: dict[str, tuple[Mapping[str | None, int], tuple[str, ...]]] = {}

    def exists(self, path: str) -> bool:
        return os.access(self._root + path, os.F_OK)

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
        driver = link_name("driver", at)
        parent = link_name("physfn", at) if _has("physfn", at) else None
        vgpu_type = _vgpu_type(path) if parent else None
        vfio = _is_vfio(driver, vgpu_type, at)
        indexes, nics = self._family(parent) if parent else ({}, ())
        upstream, has_vfs = _upstream(path), _has("virtfn0", at)
        pci_class = _class(at)
        is_drive = pci_class.startswith("0108") and not parent
        has_mdev_types = not vfio and _has("mdev_supported_types", at)
        return Device(
            id=address,
            pci_id=_pair("vendor", "device", at),
            subsystem=_subsystem(at) if self._subsystems else None,
            pci_class=pci_class,
            numa_node=integer(attribute("numa_node", at)),
            upstream=upstream,
            slot=self._slot(address, upstream) if self._slots else None,
            serial=None if parent else self._serial(path, pci_class, at),
            inode=os.fstat(at).st_ino,
            link=os.lstat("driver", dir_fd=at).st_ino if vfio and is_drive else None,
            resets_itself=not vfio or bool(parent) or _resets_itself(at),
            driver=driver and intern(driver),
            vfio=vfio,
            group=integer(link_name("iommu_group", at)),
            cdev=self._cdev(path),
            parent=parent,
            parent_interfaces=nics,
            vf_index=indexes.get(address),
            has_vfs=has_vfs,
            has_mdev_types=has_mdev_types,
            vgpu_type=vgpu_type,
            fatal_errors=aer_total("aer_dev_fatal", at),
            responds=_responds(at, is_vf=bool(parent))
            if vfio or has_vfs or has_mdev_types
            else None,
        )

    def _serial(self, path: str, pci_class: str, at: int) -> str | None:
        if pci_class.startswith("0108"):  # PCIe's own would give one drive two
            return serials.of_drive(path)
        if (self._serials and not pci_class.startswith("06")) or _has("serial_number", at):
            return serials.of_card(path, from_config=self._serials)
        return None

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
        """The gate's hot path: what cannot change under the same IDs is not read twice."""
        was = known.devices.get(device_id)
        path = f"{self._pci}/{device_id}"
        if was and was.pci_id and not was.mdev and not self._thorough:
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
            now = self.pci(device_id)
            if not was or was.inode != now.inode:
                return now
            name = was.vgpu_name if was.vgpu_type == now.vgpu_type else None
            return replace(now, serial=now.serial or was.serial, vgpu_name=name)
        if names.UUID.fullmatch(device_id) and is_present(self.paths, device_id):
            return self.mdev(device_id, known.devices)
        return None

    def is_quiet(self, was: Device) -> bool:
        if was.mdev:
            return True
        is_unnamed = was.is_nvme and was.driver == "nvme" and not (was.serial or was.parent)
        if was.problem or was.usb or is_unnamed:
            return False
        path = f"{self._pci}/{was.id}/"
        if was.parent and self._family(was.parent)[1] != was.parent_interfaces:
            return False
        if was.vgpu_type is not None and _vgpu_type(path) != was.vgpu_type:
            return False
        is_asked = was.vfio or was.has_vfs or was.has_mdev_types
        return aer_total(f"{path}aer_dev_fatal") == was.fatal_errors and (
            not is_asked or _responds(None, bool(was.parent), path) == was.responds
        )

    def _unchanged(self, was: Device, path: str, at: int) -> bool:
        return (
            os.fstat(at).st_ino == was.inode
            and link_name("driver", at) == was.driver
            and link_name("iommu_group", at) == str(was.group)
            and _pair("vendor", "device", at) == was.pci_id
            and _has("virtfn0", at) == was.has_vfs
            and (was.vgpu_type is None or _vgpu_type(path) == was.vgpu_type)
            # A rebind can change the cdev's number, and hand the old one to another device.
            and self._cdev(path) == was.cdev
        )

    def _cdev(self, path: str) -> str | None:
        # vfio-dev/vfioN is there on kernels without cdevs too; only `dev` is not.
        for name in entries(f"{path}/vfio-dev") if self._has_cdevs else ():
            node = f"/dev/vfio/devices/{name}"
            if os.access(f"{path}/vfio-dev/{name}/dev", os.F_OK) and self.exists(node):
                return node
        return None

    def _family(self, parent: str) -> tuple[Mapping[str | None, int], tuple[str, ...]]:
        if parent not in self._families:
            path = f"{self._pci}/{parent}"
            links = filter(None, (re.fullmatch(r"virtfn([0-9]+)", name) for name in entries(path)))
            indexes = {link_name(f"{path}/{link[0]}"): int(link[1]) for link in links}
            self._families[parent] = indexes, interfaces(path)
        return self._families[parent]

    @cached_property
    def _slots(self) -> Mapping[str | None, str]:
        slots = self._root + SLOTS
        return {
            attribute(f"{slots}/{name}/address"): readable(name) for name in sorted(entries(slots))
        }

    def _slot(self, address: str, upstream: tuple[str, ...]) -> str | None:
        """Its own slot, or that of the nearest bridge: a card may carry a switch."""
        found = (self._slots.get(names.slot_of(step)) for step in (address, *upstream[:0:-1]))
        return next(filter(None, found), None)


def _has(name: str, at: int) -> bool:
    return os.access(name, os.F_OK, dir_fd=at, follow_symlinks=False)


def _pair(vendor: str, device: str, at: int) -> str:
    first, second = read_bytes(vendor, 32, at), read_bytes(device, 32, at)
    return intern(f"{_hex(vendor, first)}:{_hex(device, second)}")


@lru_cache(maxsize=1024)
def _hex(name: str, raw: bytes) -> str:
    if not (found := _HEX.fullmatch(raw)):
        raise ValueError(f"{name} holds {raw!r}")
    return found[1].decode().lower()


def _subsystem(at: int) -> str | None:
    try:
        return _pair("subsystem_vendor", "subsystem_device", at)
    except FileNotFoundError:
        return None


def _class(at: int) -> str:
    try:
        return _hex("class", read_bytes("class", 32, at))
    except FileNotFoundError:
        return ""


def _upstream(path: str) -> tuple[str, ...]:
    try:
        return _bridges_in(os.readlink(path).rpartition("/")[0])
    except OSError:
        return ()  # a simulated tree need not have the hierarchy


@lru_cache(maxsize=64)  # neighbours share it, and are read one after another
def _bridges_in(directory: str) -> tuple[str, ...]:
    return tuple(map(intern, _UPSTREAM.findall(directory)))


def _is_vfio(driver: str | None, vgpu_type: int | None, at: int) -> bool:
    if driver is None:
        return False  # vfio-dev outlasts the link while an unbind waits
    if vgpu_type is not None:
        return vgpu_type != 0
    # Any variant driver shows vfio-dev. Before Linux 6.1 there is only the name to go by.
    return driver.endswith(("vfio-pci", "vfio_pci")) or _has("vfio-dev", at)


def _resets_itself(at: int) -> bool:
    """`bus` stays listed once the device has got neighbours, and then no longer works."""
    methods = attribute("reset_method", at)
    return _has("reset", at) if methods is None else bool({*methods.split()} - {"bus", "cxl_bus"})


def _vgpu_type(path: str) -> int | None:
    return integer(attribute(f"{path}/nvidia/current_vgpu_type"))


def _responds(at: int | None, is_vf: bool, path: str = "") -> bool | None:
    """Reading `config` wakes a sleeping device, so only one that is awake is asked."""
    state = attribute(f"{path}power_state", at)
    # The kernel also writes D3cold when a device that it holds to be awake stops answering.
    lost = state == "D3cold" and attribute(f"{path}power/runtime_status", at) == "active"
    if state != "D0" and not lost:
        return False if state == "error" else None
    size = 12 if is_vf else 4  # a VF's ID fields always read as ones
    try:
        return read_bytes(f"{path}config", size, at) != b"\xff" * size
    except OSError:
        return None


def _unreadable(device_id: str, path: str, error: Exception) -> Device:
    problem = str(error)
    if isinstance(error, OSError):
        check_shortage(error)
        problem = f"{os.path.basename(error.filename or path)}: {error.strerror}"
    try:
        group, driver = integer(link_name(f"{path}/iommu_group")), link_name(f"{path}/driver")
    except OSError:
        group = driver = None
    return Device(device_id, group=group, driver=driver, problem=problem)
