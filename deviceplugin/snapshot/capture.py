"""Copies the part of a host that we read, for a snapshot."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from deviceplugin.core.devices.device import CONTROL_NODE, IOMMUFD_NODE, Device, MdevType
from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.state.hostfacts import HostFacts, HostUse, Platform, UsageScan
from deviceplugin.host.devices import hostuse, inventory, mdevs, modules, pciids, platform, sysfs
from deviceplugin.host.io import deadlines
from deviceplugin.host.io.files import entries, read_bytes
from deviceplugin.host.io.paths import DRIVERS, GROUPS, PCI_DEVICES, SLOTS, Paths
from deviceplugin.host.machine import Machine
from deviceplugin.snapshot.archive import FileTree

_ATTRIBUTES = (
    *("vendor", "device", "subsystem_vendor", "subsystem_device", "class", "numa_node"),
    *("enable", "power_state", "boot_vga", "reset_method", "aer_dev_fatal", "aer_dev_correctable"),
    *("sriov_totalvfs", "power/runtime_status"),
)
"""The kernel answers these by itself. What it would ask a driver comes from our earlier look."""
_LINKS = re.compile(r"driver|iommu_group|physfn|virtfn\d+|mdev_type")


def tree(machine: Machine, seen: HostFacts, *, identifiers: bool) -> FileTree:
    copier, host = _Copier(machine, seen), seen.state.inventory
    cards = {i: host.card_of(i) for i, device in host.devices.items() if not device.usb}
    for device_id in cards:
        with suppress(FileNotFoundError):  # it was removed just now
            copier.outline(host.devices[device_id])
    deadlines.KERNEL.each(copier.attributes, cards)
    answering = {i: card for i, card in cards.items() if card not in host.unresponsive}
    deadlines.DRIVERS.each(partial(copier.interfaces, identifiers=identifiers), answering)
    for number, group in host.groups.items():
        copier.file(f"{GROUPS}/{number}/reserved_regions")
        for member in group.members:
            copier.link(f"{GROUPS}/{number}/devices/{member}")
            if member in host.other_members:
                copier.link(f"{GROUPS}/{number}/devices/{member}/driver")
    for slot in entries(machine.host(SLOTS)):
        copier.file(f"{SLOTS}/{slot}/address")
    for directory in (
        PCI_DEVICES,
        f"{DRIVERS}/vfio-pci",
        *(f"/sys/module/{m}" for m in platform.MODULES),
    ):
        copier.directory(directory)
    for parent, kinds in seen.mdev_room.items():
        home = mdevs.types_directory(Paths(), parent)
        for kind, room in kinds.items():
            copier.mdev_type(f"{home}/{kind.directory}", kind)
            copier.known(f"{home}/{kind.directory}/available_instances", room)
        if parent not in host.devices:
            copier.link(os.path.dirname(home))

    nodes = [CONTROL_NODE] * host.has_control_node + [IOMMUFD_NODE] * host.has_iommufd
    nodes += filter(
        None, (*(g.node for g in host.groups.values()), *(d.cdev for d in host.devices.values()))
    )
    files = copier.tree.files
    files.update({node[1:]: b"" for node in nodes})
    files.update({name: text.encode() for name, text in _kernel_files(machine, seen.platform)})
    models = pciids.names(machine, (device.pci_id for device in host.devices.values()))
    lines = (
        f"{pci_id[:4]}  -\n\t{pci_id[5:]}  {name}\n" for pci_id, name in models.items() if pci_id
    )
    files[pciids.LOCATIONS[0][1:]] = "".join(lines).encode()
    return copier.tree


def usage(seen: HostFacts, *, identifiers: bool) -> UsageScan:
    def shown(texts: Iterable[str]) -> tuple[str, ...]:
        return tuple(text if identifiers else _without_mac(text) for text in texts)

    host, uses = seen.state.inventory, {}
    for device in host.devices.values():
        if device.driver and not device.vfio:
            details = seen.details(device)
            uses[device.id] = HostUse(
                shown(details.host_uses), details.clients, details.host_doubts
            )
    records = {
        i: replace(
            record,
            binding=record.binding and replace(record.binding, serial=None),
            host_use=record.host_use and shown([record.host_use])[0],
        )
        for i, record in seen.scan.usage.notes.items()
    }
    absent = tuple(
        each if identifiers else replace(each, identity=replace(each.identity, serial=None))
        for each in seen.scan.usage.absent
    )
    moved = seen.state.config.moved.items()
    return replace(
        seen.scan,
        usage=replace(seen.scan.usage, notes=records, absent=absent),
        host_uses=uses,
        serials={
            i: d.serial for i, d in host.devices.items() if identifiers and d.serial is not None
        },
        usb=tuple(
            replace(
                d,
                serial=d.serial if identifiers else None,
                usb=replace(d.usb, host_use=d.usb.host_use and shown([d.usb.host_use])[0]),
            )
            for d in host.devices.values()
            if d.usb
        ),
        excluded={name: Identity(host.devices[i].path or i) for name, i in moved},
        inodes={i: d.inode for i, d in host.devices.items() if d.vf_index == 0},
        unresponsive=tuple(sorted(host.unresponsive)),
    )


def _without_mac(text: str, number: int = 0) -> str:
    """udev names some interfaces after their MAC address."""
    return re.sub(r"(?<=\b..x)[0-9a-f]{12}\b", f"hidden{number}", text)


def _kernel_files(machine: Machine, facts: Platform) -> Iterator[tuple[str, str]]:
    """Made up from what they told us, since the real ones can name disks and hosts."""
    flags = "hypervisor" * inventory.is_vm(machine)
    yield (
        "proc/cpuinfo",
        f"vendor_id\t: {inventory.cpu_vendor(machine) or 'unknown'}\nflags\t: {flags}\n",
    )
    yield (
        "proc/iomem",
        "".join(f"0-0 : {card}\n  0-0 : {n}\n" for card, n in facts.framebuffers.items()),
    )
    aliases = (f"alias vfio_pci:{pattern} {name}\n" for pattern, name in modules.variants(machine))
    yield "lib/modules/host/modules.alias", "".join(aliases)
    if cdi := facts.containerd_cdi:
        yield (
            platform.CONTAINERD_FILES[-1][1:],
            f"plugins.cri.enable_cdi = {cdi}" * (cdi != "unset"),
        )
    if facts.remaps_interrupts is not None:
        yield "sys/kernel/irq/0/chip_name", "IR-IO-APIC" if facts.remaps_interrupts else "IO-APIC"
    if facts.allows_unsafe_interrupts:
        yield platform.UNSAFE_INTERRUPTS.format("vfio_iommu_type1")[1:], "Y"


class _Copier:
    def __init__(self, machine: Machine, seen: HostFacts) -> None:
        self._machine = machine
        self._root = os.path.realpath(machine.host_root)
        self._seen = seen
        self._resolved: dict[str, str] = {}
        self.tree = FileTree({}, {}, set())

    def outline(self, device: Device) -> None:
        """The device's links and directories, and the files that would wake, reset or hang it."""
        path, host = sysfs.directory_of(Paths(), device.id), self._seen.state.inventory
        on_host = self._machine.host(path)
        self.link(path)
        self.directory(path)
        self.directory(f"{path}/mdev_supported_types")
        present = set(entries(on_host))
        for name in filter(_LINKS.fullmatch, sorted(present)):
            self.link(f"{path}/{name}")
        for name in entries(f"{on_host}/vfio-dev"):
            self.directory(f"{path}/vfio-dev/{name}")

        if "reset" in present:
            self.known(f"{path}/reset", "")
        if "sriov_numvfs" in present:
            self.known(f"{path}/sriov_numvfs", sum(not d.mdev for d in host.children(device.id)))
        if device.responds is not None:
            config = (b"\0" if device.responds else b"\xff") * 12
            self.tree.files[self._beside(f"{path}/config")] = config
        if device.mdev:
            self.mdev_type(f"{path}/mdev_type", device.mdev)
        if device.vgpu_type is not None:
            siblings = host.children(device.parent or "")
            names = {d.vgpu_type: d.vgpu_name for d in siblings if d.vgpu_name}
            names.update(self._seen.details(device).creatable_profiles)
            listed = sorted(f"{number} : {name}" for number, name in names.items())
            self.known(f"{path}/nvidia/creatable_vgpu_types", "\n".join(listed))
        self.known(f"{path}/nvidia/current_vgpu_type", device.vgpu_type)
        self.known(f"{path}/driver_override", device.override)

    def attributes(self, device_id: str) -> None:
        path = sysfs.directory_of(Paths(), device_id)
        present = set(entries(self._machine.host(path)))
        for name in (name for name in _ATTRIBUTES if name.partition("/")[0] in present):
            self.file(f"{path}/{name}")
        for name in entries(self._machine.host(f"{path}/vfio-dev")):
            self.file(f"{path}/vfio-dev/{name}/dev")

    def interfaces(self, device_id: str, *, identifiers: bool) -> None:
        path = sysfs.directory_of(Paths(), device_id)
        on_host = self._machine.host(path)
        for index, name in enumerate(sysfs.interfaces(on_host)):
            shown = name if identifiers else _without_mac(name, index)
            up = hostuse.is_up(f"{on_host}/net/{name}")
            self.tree.files[f"{self._real(path)}/net/{shown}/operstate"] = b"up" if up else b"down"
            if identifiers:
                self.file(f"{path}/net/{name}/address")

    def mdev_type(self, path: str, kind: MdevType) -> None:
        self.known(f"{path}/name", kind.name)
        self.known(f"{path}/device_api", kind.device_api)

    def known(self, path: str, value: object) -> None:
        """Makes up a file from what we have read already. None stands for no file."""
        if value is not None:
            self.tree.files[self._beside(path)] = f"{value}\n".encode()

    def file(self, path: str) -> None:
        with suppress(OSError):
            content = read_bytes(self._machine.host(path))
            self.tree.files[self._beside(path)] = content

    def directory(self, path: str) -> None:
        if os.path.isdir(self._machine.host(path)):
            self.tree.directories.add(self._real(path))

    def link(self, path: str) -> None:
        with suppress(OSError):
            target, name = os.readlink(self._machine.host(path)), self._beside(path)
            # The kernel's links climb, and then go down through real directories.
            resolved = os.path.normpath(f"{os.path.dirname(name)}/{target}")
            self.tree.links[name] = self._real(path) if os.path.isabs(target) else resolved

    def _beside(self, path: str) -> str:
        above, _, name = path.rpartition("/")
        return f"{self._real(above)}/{name}"

    def _real(self, path: str) -> str:
        if path not in self._resolved:
            name = self._beside(path) if path.count("/") > 1 else path[1:]
            if os.path.islink(f"{self._root}/{name}"):
                name = self.tree.links.get(name) or os.path.relpath(
                    os.path.realpath(f"{self._root}/{name}"), self._root
                )
            self._resolved[path] = name
        return self._resolved[path]
