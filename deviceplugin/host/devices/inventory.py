"""Reads the host's devices, and puts them together with their IOMMU groups and their nodes.

A read of thousands of devices is slow, so there are four ways to look:

- `read` reads everything.
- `refresh` reads some groups again after an event, and puts them into the last inventory.
- `look_again` reads some groups again for the gate, and returns those alone. The gate is the
  check, just before a container starts, that its pod may have its devices.
- `is_quiet` only checks what can change with no event, so that a timer need not `read`.

No node in /dev/vfio is ever opened, since a real opener would then get EBUSY.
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
    """Reads every device of the host.

    - `serials`, by address, and `vgpu_names`, by number, were noted down earlier. They stand in for
      what the host does not show just now.
    - `lean` leaves out the subsystem IDs and the costly serials, unless `config` selects by them.
    - `last` has the devices as they were last read.
    - The drivers of `hung` cards are not asked.
    """
    reader = sysfs.Reader(machine, subsystems=not lean or config.selects_by("subsystem"))
    answers = DriverAnswers(machine, serials=not lean or config.selects_by("serial"))
    addresses = filter(names.ADDRESS.fullmatch, entries(machine.host(PCI_DEVICES)))
    uuids = filter(names.UUID.fullmatch, entries(machine.host(MDEV_DEVICES)))
    listed = [*sorted(addresses, key=names.address_order), *sorted(uuids)]
    devices = cards.read(reader, answers, listed, last, hung)
    _add_noted_serials(devices, serials)
    _add_serials_of_nvme_vfs(devices)
    _add_vgpu_names(devices, nvidia.profile_names(machine, devices.values(), vgpu_names))
    usb_controllers = {}
    if with_usb:
        from deviceplugin.host.devices import usb

        usb_controllers = usb.controllers(machine, devices.values())
        devices |= usb.read(machine, usb.ports(machine), pci=devices, last=last)
    nodes = {f"/dev/vfio/{name}" for name in entries(machine.host("/dev/vfio"))}
    host = _with_groups(reader, devices, has_node=nodes.__contains__)
    host = replace(host, boot_id=boot_id(machine), usb_controllers=usb_controllers)
    if host.groups:
        return host
    # The remedy for a host without an IOMMU depends on these.
    return replace(host, cpu_vendor=cpu_vendor(machine), is_vm=is_vm(machine))


def _add_noted_serials(devices: dict[str, Device], serials: Mapping[str, str]) -> None:
    """Gives each device that shows no serial just now the one that was noted down for it."""
    for address in serials.keys() & devices.keys():
        device = devices[address]
        if device.serial is not None:
            continue
        # Release 0.2.0 could note down a drive's PCIe serial, which is not the drive's own.
        if not (device.is_nvme and names.PCIE_SERIAL.fullmatch(serials[address])):
            devices[address] = replace(device, serial=serials[address])


def _add_serials_of_nvme_vfs(devices: dict[str, Device]) -> None:
    """Gives each VF of a drive its PF's serial, which is that of the whole NVMe subsystem."""
    for device in devices.values():
        if device.parent and device.is_nvme and device.parent in devices:
            devices[device.id] = replace(device, serial=devices[device.parent].serial)


def _add_vgpu_names(devices: dict[str, Device], profile_names: Mapping[int, str]) -> None:
    if not profile_names:
        return
    for device in devices.values():
        if device.vgpu_type and device.vgpu_type in profile_names:
            devices[device.id] = replace(device, vgpu_name=profile_names[device.vgpu_type])


def look_again(machine: Machine, known: Inventory, device_ids: Iterable[str]) -> Inventory:
    """An inventory of only these devices and the rest of their groups, as they are now."""
    answers = DriverAnswers(machine, quick=True)
    return _look_again(machine, sysfs.Reader(machine), answers, known, device_ids)


def has_instance(machine: Machine, device_id: str, instance: str) -> bool:
    """Whether that very device is on the bus just now. See `Inventory.instance`."""
    is_mdev = names.UUID.fullmatch(device_id)
    if is_mdev:
        path = f"{MDEV_DEVICES}/{device_id}/.."  # a mediated device has its parent's instance
    elif ":" in device_id:
        path = f"{PCI_DEVICES}/{device_id}"
    else:
        path = f"{USB_DEVICES}/{device_id}"
    try:
        inode = os.stat(machine.host(path)).st_ino
    except OSError as error:
        check_failure(error)
        return False
    boot = boot_id(machine)
    # An inventory does not have a parent that is no PCI function, and so gives it the inode 0.
    return instance == f"{boot}/{inode}" or bool(is_mdev and instance == f"{boot}/0")


def is_quiet(machine: Machine, known: Inventory) -> bool:
    """Whether the host is still as `known` in what can change with no event, such as error counts.

    A host with a USB device, or with a device that could not be read, never counts as quiet.
    """
    listed = {*entries(machine.host(PCI_DEVICES)), *entries(machine.host(MDEV_DEVICES))}
    if any(device.problem or device.usb for device in known.devices.values()):
        return False
    if known.devices.keys() != listed:
        return False
    answers = DriverAnswers(machine)
    functions = {address: device for address, device in known.devices.items() if not device.mdev}
    card_of = {address: device.parent or address for address, device in functions.items()}

    def has_same_errors(address: str) -> bool:
        file = f"{sysfs.directory_of(machine, address)}/aer_dev_fatal"
        return sysfs.aer_total(file) == functions[address].fatal_errors

    def has_same_answers(address: str) -> bool:
        return answers.add_to(functions[address], None) == functions[address]

    def all_say_yes(results: Mapping[str, bool]) -> bool:
        # A function whose read has failed or hangs is missing from the results.
        return len(results) == len(functions) and all(results.values())

    if not all_say_yes(deadlines.KERNEL.each(has_same_errors, card_of)):
        return False
    return all_say_yes(deadlines.DRIVERS.each(has_same_answers, card_of))


def refresh(
    machine: Machine, known: Inventory, device_ids: Set[str], subsystems: bool
) -> tuple[Inventory, bool]:
    """Reads these devices' groups again. Returns the updated inventory, and whether it is complete.

    The result is not complete if a device has come, gone or become another, since that concerns
    its parent, VFs and mdevs too. The caller then has to `read` everything. Of such changes only a
    loss is taken in here, since only that cannot wait.
    """
    reader = sysfs.Reader(machine, subsystems=subsystems)
    now = _look_again(machine, reader, DriverAnswers(machine), known, device_ids)
    if now.has_control_node != known.has_control_node or now.has_iommufd != known.has_iommufd:
        return known, False  # these nodes concern every group
    if now.other_members:
        return known, False
    for device_id in {*device_ids, *now.devices}:
        if _identity(now.devices.get(device_id)) != _identity(known.devices.get(device_id)):
            gone = device_ids - now.devices.keys()
            remaining = known.without(gone) if gone else known
            return remaining, False
    if now.devices.items() <= known.devices.items() and now.groups.items() <= known.groups.items():
        return known, True  # nothing has changed
    devices = {**known.devices, **now.devices}
    groups = {**known.groups, **now.groups}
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
    if ports := [device_id for device_id in wanted if names.is_usb_port(device_id)]:
        from deviceplugin.host.devices import usb

        devices |= usb.read(machine, ports, pci=known.devices, last=known.devices)
    return _with_groups(reader, devices, reader.exists, known, read_again)


def _read_again(
    reader: sysfs.Reader, answers: DriverAnswers, known: Inventory, device_ids: Iterable[str]
) -> dict[str, Device]:
    """Reads the devices among these that are still there.

    A device that has stayed keeps its serial and its vGPU's name, which only `read` may find.
    """
    present = [
        device_id for device_id in sorted(device_ids) if sysfs.is_present(reader.paths, device_id)
    ]
    devices = cards.read(reader, answers, present, known.devices, known.unresponsive)
    for device_id, now in devices.items():
        was = known.devices.get(device_id)
        if was and was.inode == now.inode:
            name = was.vgpu_name if was.vgpu_type == now.vgpu_type else None
            devices[device_id] = replace(now, serial=now.serial or was.serial, vgpu_name=name)
    return devices


def _identity(device: Device | None) -> tuple[object, ...] | None:
    """The fields whose change `refresh` cannot take in by itself. None for an absent device."""
    if device is None:
        return None
    return (
        device.inode,
        device.link,
        device.pci_id,
        device.serial,
        device.group,
        device.has_vfs,
        device.vgpu_type,
        device.mdev,
        device.problem,
    )


def cpu_vendor(machine: Machine) -> str | None:
    """The processor's `vendor_id`, such as `GenuineIntel`."""
    cpuinfo = attribute(machine.host("/proc/cpuinfo")) or attribute("/proc/cpuinfo") or ""
    found = re.search(r"vendor_id\s*: (\w+)", cpuinfo)
    return found[1] if found else None


def is_vm(machine: Machine) -> bool:
    """Whether the host is itself a virtual machine."""
    return "hypervisor" in (attribute(machine.proc("cpuinfo")) or "").split()


def _with_groups(
    reader: sysfs.Reader,
    devices: dict[str, Device],
    has_node: Callable[[str], bool],
    known: Inventory | None = None,
    read_again: Callable[[Iterable[str]], Mapping[str, Device]] = lambda _: {},
) -> Inventory:
    """The inventory of these devices, with their IOMMU groups.

    `has_node` tells whether the host has a node. If `devices` is only a part of the host, `known`
    is the last inventory, and `read_again` reads the members that are added to `devices`.
    """
    groups = {}
    other_members = {}
    groups_directory = reader.paths.host(GROUPS)
    for number, members in _members_by_link(devices.values()).items():
        directory = f"{groups_directory}/{number}/devices"
        try:
            listed: Collection[str] = entries(directory)
        except ReadFailed as error:
            listed = ()
            for name in members:
                devices[name] = replace(devices[name], problem=f"its group's {error}")
        # Recordings of real hosts lack that directory. The devices' own links then have to do, with
        # the members that we knew.
        if not listed and known:
            listed = known.member_ids(members[0])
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
        devices=devices,
        groups=groups,
        other_members=other_members,
        has_control_node=has_node(CONTROL_NODE),
        # A pod that mounts only /dev/vfio cannot see /dev/iommu, but devtmpfs follows sysfs.
        has_iommufd=reader.exists(IOMMUFD_NODE) or reader.exists("/sys/class/misc/iommu"),
    )


def _members_by_link(devices: Iterable[Device]) -> dict[int, list[str]]:
    """The IDs of the devices whose `iommu_group` link leads to each group."""
    members: dict[int, list[str]] = {}
    for device in devices:
        if device.group is not None:
            members.setdefault(device.group, []).append(device.id)
    return members


def _group_node(number: int, has_node: Callable[[str], bool]) -> str | None:
    node = f"/dev/vfio/{number}"
    if has_node(node):
        return node
    unsafe_node = f"/dev/vfio/noiommu-{number}"
    return unsafe_node if has_node(unsafe_node) else None
