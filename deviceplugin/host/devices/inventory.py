"""Devices, put together with their IOMMU groups and the nodes that open them.

It never opens a node in /dev/vfio, since a real opener would then get EBUSY.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from functools import partial

from msgspec.structs import replace

from deviceplugin.core import names
from deviceplugin.core.devices.device import CONTROL_NODE, IOMMUFD_NODE, Device, Group
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.selection.resources import Config
from deviceplugin.host.devices import cards, nvidia, sysfs
from deviceplugin.host.devices.driveranswers import DriverAnswers
from deviceplugin.host.io import deadlines
from deviceplugin.host.io.failures import ReadFailed, check_failure
from deviceplugin.host.io.files import attribute, boot_id, entries
from deviceplugin.host.io.paths import GROUPS, MDEV_DEVICES, PCI_DEVICES, USB_DEVICES
from deviceplugin.host.machine import Machine


def read(
    machine: Machine,
    config: Config,
    serials: Mapping[str, str],
    vgpu_names: Mapping[int, str],
    *,
    lean: bool = False,
    with_usb: bool = True,
    last: Mapping[str, Device] = {},
    hung: Collection[str] = (),
) -> Inventory:
    """`serials` were noted down earlier. `lean` leaves out what only people want.

    `last` has the devices as they were last read. The drivers of `hung` cards are not asked.
    """
    reader = sysfs.Reader(machine, subsystems=not lean or config.selects_by("subsystem"))
    answers = DriverAnswers(machine, serials=not lean or config.selects_by("serial"))
    addresses = filter(names.ADDRESS.fullmatch, entries(machine.host(PCI_DEVICES)))
    uuids = filter(names.UUID.fullmatch, entries(machine.host(MDEV_DEVICES)))
    listed = [*sorted(addresses, key=names.address_order), *sorted(uuids)]
    devices = cards.read(reader, answers, listed, last, hung)
    for address in serials.keys() & devices.keys():
        if (device := devices[address]).serial is None and _is_its_own(serials[address], device):
            devices[address] = replace(device, serial=serials[address])
    for vf in [d for d in devices.values() if d.parent and d.is_nvme and d.parent in devices]:
        devices[vf.id] = replace(vf, serial=devices[vf.parent or ""].serial)  # the subsystem's
    profiles = nvidia.profile_names(machine, devices.values(), vgpu_names)
    for vf in [d for d in devices.values() if d.vgpu_type in profiles] if profiles else ():
        devices[vf.id] = replace(vf, vgpu_name=profiles[vf.vgpu_type or 0])
    if with_usb:
        from deviceplugin.host.devices import usb

        devices |= usb.read(machine, usb.ports(machine), devices, last)
    nodes = {f"/dev/vfio/{name}" for name in entries(machine.host("/dev/vfio"))}
    host = replace(_with_groups(reader, devices, nodes.__contains__), boot_id=boot_id(machine))
    return (
        host if host.groups else replace(host, cpu_vendor=cpu_vendor(machine), is_vm=is_vm(machine))
    )


def _is_its_own(serial: str, device: Device) -> bool:
    """For a drive, 0.2.0 could note PCIe's serial down."""
    return not (device.is_nvme and names.PCIE_SERIAL.fullmatch(serial))


def look_again(machine: Machine, known: Inventory, device_ids: Iterable[str]) -> Inventory:
    """These devices and the rest of their groups as they are now, and nothing else."""
    answers = DriverAnswers(machine, quick=True)
    return _look_again(machine, sysfs.Reader(machine), answers, known, device_ids)


def has_instance(machine: Machine, device_id: str, instance: str) -> bool:
    """Whether that very device is on the bus just now. See `Inventory.instance`."""
    path = f"{PCI_DEVICES if ':' in device_id else USB_DEVICES}/{device_id}"
    if names.UUID.fullmatch(device_id):
        path = f"{MDEV_DEVICES}/{device_id}/.."  # it has its parent's
    try:
        return f"{boot_id(machine)}/{os.stat(machine.host(path)).st_ino}" == instance
    except OSError as error:
        check_failure(error)
        return False


def is_quiet(machine: Machine, known: Inventory) -> bool:
    """Whether all is as it was in what changes with no event, such as error counts."""
    listed = (*entries(machine.host(PCI_DEVICES)), *entries(machine.host(MDEV_DEVICES)))
    if known.devices.keys() - {i for i, d in known.devices.items() if d.usb} != set(listed):
        return False
    if any(device.problem or device.usb for device in known.devices.values()):
        return False
    answers = DriverAnswers(machine)
    functions = {i: device for i, device in known.devices.items() if not device.mdev}

    def has_same_errors(address: str) -> bool:
        file = f"{sysfs.directory_of(machine, address)}/aer_dev_fatal"
        return sysfs.aer_total(file) == functions[address].fatal_errors

    def has_same_answers(address: str) -> bool:
        return answers.add_to(functions[address], None) == functions[address]

    asked = {i: device.parent or i for i, device in functions.items()}
    if sum(deadlines.KERNEL.each(has_same_errors, asked).values()) < len(asked):
        return False
    return sum(deadlines.DRIVERS.each(has_same_answers, asked).values()) == len(asked)


def refresh(
    machine: Machine, known: Inventory, device_ids: Set[str], subsystems: bool
) -> tuple[Inventory, bool]:
    """`known` with these devices' groups read again, and whether that is the whole story.

    It is not where a device has come, gone or become another, which concerns its family too.
    Of such changes only a loss is taken in, since only that cannot wait for a read of everything.
    """
    reader = sysfs.Reader(machine, subsystems=subsystems)
    now = _look_again(machine, reader, DriverAnswers(machine), known, device_ids)
    same_nodes = now.has_control_node == known.has_control_node
    if not same_nodes or now.has_iommufd != known.has_iommufd or now.other_members:
        return known, False
    concerned = {*device_ids, *now.devices}
    if any(_identity(now.devices.get(i)) != _identity(known.devices.get(i)) for i in concerned):
        gone = device_ids - now.devices.keys()
        return known.without(gone) if gone else known, False
    if now.devices.items() <= known.devices.items() and now.groups.items() <= known.groups.items():
        return known, True
    devices, groups = {**known.devices, **now.devices}, {**known.groups, **now.groups}
    return replace(known, devices=devices, groups=groups), True


def _look_again(
    machine: Machine,
    reader: sysfs.Reader,
    answers: DriverAnswers,
    known: Inventory,
    device_ids: Iterable[str],
) -> Inventory:
    wanted = set(device_ids)
    read_again = partial(_read_again, reader, answers, known)
    devices = read_again(wanted)
    if ports := [i for i in wanted if names.is_usb_port(i)]:
        from deviceplugin.host.devices import usb

        devices |= usb.read(machine, ports, known.devices, known.devices)
    return _with_groups(reader, devices, reader.exists, known, read_again)


def _read_again(
    reader: sysfs.Reader, answers: DriverAnswers, known: Inventory, device_ids: Iterable[str]
) -> dict[str, Device]:
    """Reads the devices that are still there. They keep the names that only a whole read finds."""
    present = [i for i in sorted(device_ids) if sysfs.is_present(reader.paths, i)]
    devices = cards.read(reader, answers, present, known.devices, known.unresponsive)
    for device_id, now in devices.items():
        was = known.devices.get(device_id)
        if was and was.inode == now.inode:
            name = was.vgpu_name if was.vgpu_type == now.vgpu_type else None
            devices[device_id] = replace(now, serial=now.serial or was.serial, vgpu_name=name)
    return devices


def _identity(device: Device | None) -> object:
    return device and (
        *(device.inode, device.link, device.pci_id, device.serial, device.group),
        *(device.has_vfs, device.vgpu_type, device.mdev, device.problem),
    )


def cpu_vendor(machine: Machine) -> str | None:
    cpuinfo = attribute(machine.host("/proc/cpuinfo")) or attribute("/proc/cpuinfo") or ""
    found = re.search(r"vendor_id\s*: (\w+)", cpuinfo)
    return found[1] if found else None


def is_vm(machine: Machine) -> bool:
    return "hypervisor" in (attribute(machine.proc("cpuinfo")) or "").split()


def _with_groups(
    reader: sysfs.Reader,
    devices: dict[str, Device],
    has_node: Callable[[str], bool],
    known: Inventory | None = None,
    read_again: Callable[[Iterable[str]], Mapping[str, Device]] = lambda _: {},
) -> Inventory:
    """Adds the groups, and any of their members that `devices` lacks."""
    linked: dict[int, list[str]] = {}
    for device in devices.values():
        if device.group is not None:
            linked.setdefault(device.group, []).append(device.id)
    groups, other_members, home = {}, {}, reader.paths.host(GROUPS)
    for number, members in linked.items():
        directory = f"{home}/{number}/devices"
        try:
            listed: Collection[str] = entries(directory)
        except ReadFailed as error:
            listed = ()
            devices |= {i: replace(devices[i], problem=f"its group's {error}") for i in members}
        # Recordings lack that directory, so the devices' own links count as well.
        listed = listed or (known.member_ids(members[0]) if known else ())
        for name in set(listed).difference(members):
            member = devices.get(name) or read_again([name]).get(name)
            if not member:
                members.append(name)
                other_members[name] = sysfs.other_member(name, f"{directory}/{name}")
            elif member.group in (None, number):
                members.append(name)
                devices[name] = member
        if len(members) > 1:
            members.sort(key=names.address_order)
        groups[number] = Group(number, tuple(members), _group_node(number, has_node))
    return Inventory(
        devices,
        groups,
        other_members,
        has_node(CONTROL_NODE),
        # A pod that mounts only /dev/vfio cannot see /dev/iommu, but devtmpfs follows sysfs.
        reader.exists(IOMMUFD_NODE) or reader.exists("/sys/class/misc/iommu"),
    )


def _group_node(number: int, has_node: Callable[[str], bool]) -> str | None:
    if has_node(node := f"/dev/vfio/{number}"):
        return node
    return node if has_node(node := f"/dev/vfio/noiommu-{number}") else None
