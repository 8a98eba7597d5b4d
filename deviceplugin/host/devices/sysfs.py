"""Reads what the kernel knows of a device by itself. `cards` puts deadlines on that.

It never writes, and never reads `uevent` or `driver_override`, which hang while an unbind waits for
a VM to let go.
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
    readable,
)
from deviceplugin.host.io.paths import MDEV_DEVICES, PCI_DEVICES, SLOTS, Paths

VGPU_TYPE = "nvidia/current_vgpu_type"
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
    """Reads devices for one look at the host. What several devices share is read once."""

    def __init__(self, paths: Paths, *, subsystems: bool = True) -> None:
        self.paths = paths
        self._root = paths.host("")
        self._pci = self._root + PCI_DEVICES
        self._subsystems = subsystems
        self._has_cdevs = self.exists("/dev/vfio/devices")
        self._slots = _slots(self._root + SLOTS)
        self._vf_indexes: dict[str, Mapping[str | None, int]] = {}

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
        vfio = _is_vfio(driver, at) and not (parent and _has(VGPU_TYPE, at))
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
                problem=None if parent.is_described else parent.problem,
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


def _problem(error: Exception) -> str:
    if not isinstance(error, OSError):
        return str(error)
    check_shortage(error)
    return f"{os.path.basename(error.filename or 'its directory')}: {error.strerror}"
