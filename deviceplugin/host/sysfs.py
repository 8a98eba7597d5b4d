"""Reads one device at a time from sysfs. `cards` puts deadlines on that.

It never writes, and never reads `uevent` or `driver_override`, which hang while an unbind waits for
a VM to let go.
"""

import os
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from sys import intern

from msgspec.structs import replace

from deviceplugin.core import names
from deviceplugin.core.devices import Device, MdevType
from deviceplugin.host import deadlines, driverreads, mdevs, serials
from deviceplugin.host.failures import ReadFailed, check_failure, check_shortage
from deviceplugin.host.files import (
    attribute,
    boot_id,
    entries,
    integer,
    link_name,
    read_bytes,
    readable,
)
from deviceplugin.host.paths import MDEV_DEVICES, PCI_DEVICES, SLOTS, Paths

_VGPU_TYPE = "nvidia/current_vgpu_type"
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
    except OSError as error:
        check_failure(error)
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
    except ValueError:
        return ""
    except OSError as error:
        check_failure(error)
        return ""


def directory_of(paths: Paths, device_id: str) -> str:
    """The directory of a PCI function or a mediated device."""
    return paths.host(f"{PCI_DEVICES if ':' in device_id else MDEV_DEVICES}/{device_id}")


def is_present(paths: Paths, device_id: str) -> bool:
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
    """One pass, in which what several devices share is read once.

    `pci` and `mdev` read what the kernel knows by itself, and `with_driver_answers` adds the rest.
    `serials` also looks for those in the config space. A `quick` pass is for the gate: it leaves
    out whether the hardware responds, and what cannot change while the device stays.
    """

    def __init__(
        self, paths: Paths, *, subsystems: bool = True, serials: bool = False, quick: bool = False
    ) -> None:
        self.paths = paths
        self._root = paths.host("")
        self._pci = self._root + PCI_DEVICES
        self._subsystems, self._serials, self._quick = subsystems, serials, quick
        self._has_cdevs = self.exists("/dev/vfio/devices")
        self._slots = _slots(self._root + SLOTS)
        self._vf_indexes: dict[str, Mapping[str | None, int]] = {}
        self._interfaces: dict[str, tuple[str, ...]] = {}
        self._mdev_types: dict[tuple[str, str], MdevType] = {}

    def exists(self, path: str) -> bool:
        return os.access(self._root + path, os.F_OK)

    def card_of(self, device_id: str) -> str:
        """As `Inventory.card_of`, from the links alone."""
        parent = self._parent(device_id)
        return (parent and ":" in parent and self._parent(parent)) or parent or device_id

    def _parent(self, device_id: str) -> str | None:
        try:
            if ":" in device_id:
                return link_name(f"{self._pci}/{device_id}/physfn")
            target = os.readlink(directory_of(self.paths, device_id))
        except OSError:
            return None  # the read of the device will name the problem
        return os.path.basename(os.path.dirname(target))

    def pci(self, address: str) -> Device:
        path = f"{self._pci}/{address}"
        try:
            directory = os.open(path, os.O_PATH | os.O_DIRECTORY)
            try:
                return self._read_pci(address, path, directory)
            finally:
                os.close(directory)
        except (OSError, ValueError, ReadFailed) as error:
            return self.links_only(address, _problem(error))

    def _read_pci(self, address: str, path: str, at: int) -> Device:
        driver = link_name("driver", at)
        parent = link_name("physfn", at) if _has("physfn", at) else None
        # Whether a VF for vGPUs is passed depends on its type, which only its driver can say.
        vfio = _is_vfio(driver, at) and not (parent and _has(_VGPU_TYPE, at))
        upstream, pci_class = _upstream(path), _class(at)
        is_drive = pci_class.startswith("0108") and not parent
        return Device(
            id=address,
            pci_id=_pair("vendor", "device", at),
            subsystem=_subsystem(at) if self._subsystems else None,
            pci_class=pci_class,
            numa_node=integer(attribute("numa_node", at)),
            upstream=upstream,
            slot=self._slot(address, upstream) if self._slots else None,
            inode=os.fstat(at).st_ino,
            link=os.lstat("driver", dir_fd=at).st_ino if vfio and is_drive else None,
            resets_itself=not vfio or bool(parent) or _resets_itself(at),
            driver=driver and intern(driver),
            vfio=vfio,
            group=integer(link_name("iommu_group", at)),
            cdev=self._cdev(path),
            parent=parent,
            vf_index=self._vf_index(parent, address) if parent else None,
            has_vfs=_has("virtfn0", at),
            has_mdev_types=not vfio and _has("mdev_supported_types", at),
            fatal_errors=aer_total("aer_dev_fatal", at),
        )

    def mdev(self, uuid: str, find_parent: Callable[[str], Device | None]) -> Device:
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
            )
        except (OSError, ReadFailed) as error:
            return self.links_only(uuid, _problem(error))

    def links_only(self, device_id: str, problem: str) -> Device:
        """Where a device is, whose files cannot be read. No link depends on its driver."""
        path, parent = directory_of(self.paths, device_id), self._parent(device_id)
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

    def with_driver_answers(self, device: Device, was: Device | None) -> Device:
        """Adds what the kernel has to ask the driver or the hardware. `was` is as last read."""
        path = f"{self._pci}/{device.id}"
        if device.mdev:
            return replace(device, mdev=self._mdev_type(device, was))
        if device.parent:
            device = self._with_vf_answers(device, device.parent, path)
        elif self._quick and was and was.inode == device.inode and was.serial is not None:
            device = replace(device, serial=was.serial)
        elif (serial := self._serial(device, path)) is not None:
            device = replace(device, serial=serial)
        is_asked = device.vfio or device.has_vfs or device.has_mdev_types
        responds = _responds(path, bool(device.parent)) if is_asked and not self._quick else None
        return device if responds == device.responds else replace(device, responds=responds)

    def _with_vf_answers(self, vf: Device, pf: str, path: str) -> Device:
        if pf not in self._interfaces:
            self._interfaces[pf] = interfaces(f"{self._pci}/{pf}")
        vgpu_type = integer(driverreads.attribute(f"{path}/{_VGPU_TYPE}"))
        vfio = vf.vfio if vgpu_type is None else bool(vf.driver and vgpu_type)
        return replace(vf, parent_interfaces=self._interfaces[pf], vgpu_type=vgpu_type, vfio=vfio)

    def _mdev_type(self, device: Device, was: Device | None) -> MdevType:
        assert device.mdev and device.parent
        directory = device.mdev.directory
        if self._quick and was and was.mdev and was.mdev.directory == directory and not was.problem:
            return was.mdev
        if (key := (device.parent, directory)) not in self._mdev_types:
            link = f"{directory_of(self.paths, device.id)}/mdev_type"
            self._mdev_types[key] = mdevs.described(link, directory)
        return self._mdev_types[key]

    def _serial(self, device: Device, path: str) -> str | None:
        if device.is_nvme:  # PCIe's own would give one drive two
            return serials.of_drive(path)
        from_config = self._serials and not device.pci_class.startswith("06")
        if from_config or os.access(f"{path}/serial_number", os.F_OK):
            return serials.of_card(path, from_config=self._serials)
        return None

    def _cdev(self, path: str) -> str | None:
        # vfio-dev/vfioN is there on kernels without cdevs too; only `dev` is not.
        for name in entries(f"{path}/vfio-dev") if self._has_cdevs else ():
            node = f"/dev/vfio/devices/{name}"
            if os.access(f"{path}/vfio-dev/{name}/dev", os.F_OK) and self.exists(node):
                return node
        return None

    def _vf_index(self, pf: str, address: str) -> int | None:
        if pf not in self._vf_indexes:
            path = f"{self._pci}/{pf}"
            links = filter(None, (re.fullmatch(r"virtfn([0-9]+)", name) for name in entries(path)))
            self._vf_indexes[pf] = {link_name(f"{path}/{link[0]}"): int(link[1]) for link in links}
        return self._vf_indexes[pf].get(address)

    def _slot(self, address: str, upstream: tuple[str, ...]) -> str | None:
        """Its own slot, or that of the nearest bridge: a card may carry a switch."""
        found = (self._slots.get(names.slot_of(step)) for step in (address, *upstream[:0:-1]))
        return next(filter(None, found), None)


def _slots(home: str) -> Mapping[str | None, str]:
    """The name of each slot, by its address. A selector may hang on any of them."""
    slots = sorted(entries(home))
    addresses = deadlines.FILES.each(
        lambda name: attribute(f"{home}/{name}/address"), dict.fromkeys(slots, home)
    )
    if len(addresses) < len(slots):
        raise ReadFailed(f"cannot read the slots in {SLOTS}")
    return {addresses[name]: readable(name) for name in slots}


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


def _is_vfio(driver: str | None, at: int) -> bool:
    if driver is None:
        return False  # vfio-dev outlasts the link while an unbind waits
    # Any variant driver shows vfio-dev. Before Linux 6.1 there is only the name to go by.
    return driver.endswith(("vfio-pci", "vfio_pci")) or _has("vfio-dev", at)


def _resets_itself(at: int) -> bool:
    """`bus` stays listed once the device has got neighbours, and then no longer works."""
    methods = attribute("reset_method", at)
    return _has("reset", at) if methods is None else bool({*methods.split()} - {"bus", "cxl_bus"})


def _responds(path: str, is_vf: bool) -> bool | None:
    """Reading `config` wakes a sleeping device, so only one that is awake is asked."""
    state = attribute(f"{path}/power_state")
    # The kernel also writes D3cold when a device that it holds to be awake stops answering.
    lost = state == "D3cold" and attribute(f"{path}/power/runtime_status") == "active"
    if state != "D0" and not lost:
        return False if state == "error" else None
    size = 12 if is_vf else 4  # a VF's ID fields always read as ones
    try:
        return driverreads.read_bytes(f"{path}/config", size) != b"\xff" * size
    except OSError as error:
        check_failure(error)
        return None


def _problem(error: Exception) -> str:
    if not isinstance(error, OSError):
        return str(error)
    check_shortage(error)
    return f"{os.path.basename(error.filename or 'its directory')}: {error.strerror}"
