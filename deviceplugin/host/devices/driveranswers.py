"""What sysfs has to ask a device's driver, or the hardware itself. Any of these reads can hang."""

import os

from msgspec.structs import replace

from deviceplugin.core.devices.device import Device, MdevType
from deviceplugin.host.devices import mdevs, serials, sysfs
from deviceplugin.host.io import driverreads
from deviceplugin.host.io.failures import check_failure
from deviceplugin.host.io.files import attribute, integer
from deviceplugin.host.io.paths import Paths


class DriverAnswers:
    """Asks the drivers for one look at the host. What several devices share is asked once.

    `serials` also looks for those in the config space. A `quick` pass is for the gate: it leaves
    out whether the hardware responds, and what cannot change while the device stays.
    """

    def __init__(self, paths: Paths, *, serials: bool = False, quick: bool = False) -> None:
        self._paths, self._serials, self._quick = paths, serials, quick
        self._interfaces: dict[str, tuple[str, ...]] = {}
        self._mdev_types: dict[tuple[str, str], MdevType] = {}

    def add_to(self, device: Device, was: Device | None) -> Device:
        """The device with its driver's answers. `was` is the device as last read."""
        path = sysfs.directory_of(self._paths, device.id)
        if device.mdev:
            return replace(device, mdev=self._mdev_type(device, path, was))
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
            self._interfaces[pf] = sysfs.interfaces(sysfs.directory_of(self._paths, pf))
        vgpu_type = integer(driverreads.attribute(f"{path}/{sysfs.VGPU_TYPE}"))
        vfio = vf.vfio if vgpu_type is None else bool(vf.driver and vgpu_type)
        return replace(vf, parent_interfaces=self._interfaces[pf], vgpu_type=vgpu_type, vfio=vfio)

    def _mdev_type(self, device: Device, path: str, was: Device | None) -> MdevType:
        assert device.mdev and device.parent
        directory = device.mdev.directory
        if self._quick and was and was.mdev and was.mdev.directory == directory and not was.problem:
            return was.mdev
        if (key := (device.parent, directory)) not in self._mdev_types:
            self._mdev_types[key] = mdevs.described(f"{path}/mdev_type", directory)
        return self._mdev_types[key]

    def _serial(self, device: Device, path: str) -> str | None:
        if device.is_nvme:  # PCIe's own would give one drive two
            return serials.of_drive(path)
        from_config = self._serials and not device.pci_class.startswith("06")
        if from_config or os.access(f"{path}/serial_number", os.F_OK):
            return serials.of_card(path, from_config=self._serials)
        return None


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
