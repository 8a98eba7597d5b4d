"""What sysfs has to ask a device's driver, or the hardware itself. Any of these reads can hang."""

import os

from msgspec.structs import replace

from deviceplugin.core.devices.device import Device, MdevType
from deviceplugin.host.devices import mdevs, serials, sysfs
from deviceplugin.host.io import driverreads
from deviceplugin.host.io.failures import check_failure
from deviceplugin.host.io.files import attribute, integer
from deviceplugin.host.io.paths import Paths

_BRIDGE_CLASS = "06"

# How much of the configuration space has to read as all ones, for a function to count as lost.
_THROUGH_DEVICE_ID = 4
_THROUGH_CLASS_CODE = 12  # for a VF, whose Vendor ID and Device ID always read as ones


class DriverAnswers:
    """Asks the drivers for one look at the host. What several devices share is asked once.

    `serials` also looks for a card's serial in its configuration space. A `quick` look is for the
    gate: it leaves out whether the hardware responds, and what cannot change while a device stays.
    """

    def __init__(self, paths: Paths, *, serials: bool = False, quick: bool = False) -> None:
        self._paths = paths
        self._searches_config = serials
        self._quick = quick
        self._interfaces: dict[str, tuple[str, ...]] = {}
        """The network interfaces of each PF."""
        self._mdev_types: dict[tuple[str, str], MdevType] = {}
        """Each type of mediated device, by its parent and its directory."""

    def add_to(self, device: Device, was: Device | None) -> Device:
        """The device with its driver's answers. `was` is the device as last read."""
        path = sysfs.directory_of(self._paths, device.id)
        if device.mdev:
            return replace(device, mdev=self._mdev_type(device, path, was))
        if device.parent:
            device = self._with_vf_answers(device, device.parent, path)
        elif self._quick and was and was.inode == device.inode and was.serial is not None:
            device = replace(device, serial=was.serial)  # the same device has the same serial
        elif (serial := self._serial(device, path)) is not None:
            device = replace(device, serial=serial)
        may_serve_vms = device.vfio or device.has_vfs or device.has_mdev_types
        responds = None
        if may_serve_vms and not self._quick:
            responds = _responds(path, is_vf=bool(device.parent))
        return device if responds == device.responds else replace(device, responds=responds)

    def _with_vf_answers(self, vf: Device, pf: str, path: str) -> Device:
        """The VF with its PF's network interfaces, and with its vGPU type if it has that file."""
        if pf not in self._interfaces:
            self._interfaces[pf] = sysfs.interfaces(sysfs.directory_of(self._paths, pf))
        vgpu_type = integer(driverreads.attribute(f"{path}/{sysfs.VGPU_TYPE}"))
        # A VF for vGPUs stays on the vendor's driver, which hands it to VFIO once it has a profile.
        vfio = vf.vfio if vgpu_type is None else bool(vf.driver and vgpu_type)
        return replace(vf, parent_interfaces=self._interfaces[pf], vgpu_type=vgpu_type, vfio=vfio)

    def _mdev_type(self, device: Device, path: str, was: Device | None) -> MdevType:
        assert device.mdev and device.parent
        directory = device.mdev.directory
        if self._quick and was and was.mdev and was.mdev.directory == directory and not was.problem:
            return was.mdev
        key = device.parent, directory
        if key not in self._mdev_types:
            self._mdev_types[key] = mdevs.read_type(f"{path}/mdev_type", directory)
        return self._mdev_types[key]

    def _serial(self, device: Device, path: str) -> str | None:
        if device.is_nvme:  # with PCIe's serial as well, one drive would be known by two
            return serials.of_drive(path)
        may_be_in_config = self._searches_config and not device.pci_class.startswith(_BRIDGE_CLASS)
        if may_be_in_config or os.access(f"{path}/serial_number", os.F_OK):
            return serials.of_card(path, from_config=self._searches_config)
        return None


def _responds(path: str, *, is_vf: bool) -> bool | None:
    """Whether the function answers a read of its configuration space. None if we cannot tell.

    That read wakes a sleeping device, so only a device that is awake is asked.
    """
    state = attribute(f"{path}/power_state")
    if state == "error":
        return False
    # The kernel also writes D3cold when a device that it takes to be awake stops answering.
    may_be_lost = state == "D3cold" and attribute(f"{path}/power/runtime_status") == "active"
    if state != "D0" and not may_be_lost:
        return None
    size = _THROUGH_CLASS_CODE if is_vf else _THROUGH_DEVICE_ID
    try:
        return driverreads.read_bytes(f"{path}/config", size) != b"\xff" * size
    except OSError as error:
        check_failure(error)
        return None
