"""Makes the two parts of a snapshot from a host: `tree` its files, and `usage` its scan.

Not every file in the tree is a copy. Some are *made up* from the look that came before:

- To read some files would wake a device, or ask a driver that may hang.
- Some files, such as those in /proc, say more of the host than a bug report should.

A made-up file has just enough for our readers to come to the same result. Serials and MAC
addresses are kept only with `identifiers`.
"""

from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from deviceplugin.core.devices.device import CONTROL_NODE, IOMMUFD_NODE, Device
from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.state.devicenotes import DeviceNotes
from deviceplugin.core.state.hostfacts import HostFacts, HostUse, Platform, UsageScan
from deviceplugin.host.devices import inventory, modules, pciids, platform
from deviceplugin.host.io import deadlines
from deviceplugin.host.machine import Machine
from deviceplugin.snapshot.archive import FileTree
from deviceplugin.snapshot.copier import SysfsCopier, in_tree, without_mac


def tree(machine: Machine, seen: HostFacts, *, identifiers: bool) -> FileTree:
    """The files from which the readers can repeat the look `seen`."""
    copier, host = SysfsCopier(machine, seen), seen.state.inventory
    # USB devices have no files in the tree. The scan has them whole.
    card_by_device = {
        device.id: host.card_of(device.id) for device in host.devices.values() if not device.usb
    }
    for device_id in card_by_device:
        with suppress(FileNotFoundError):  # it was removed just now
            copier.outline(host.devices[device_id])
    deadlines.KERNEL.each(copier.attributes, card_by_device)
    answering = {
        device_id: card
        for device_id, card in card_by_device.items()
        if card not in host.unresponsive
    }
    deadlines.DRIVERS.each(partial(copier.interfaces, identifiers=identifiers), answering)
    copier.iommu_groups()
    copier.slots()
    copier.bus_and_modules()
    copier.mdev_parents()

    files = copier.tree.files
    for node in _device_nodes(host):
        files[in_tree(node)] = b""  # a plain file stands for a device node
    for path, text in _platform_files(machine, seen.platform).items():
        files[in_tree(path)] = text.encode()
    files[in_tree(pciids.LOCATIONS[0])] = _pci_ids_file(machine, host).encode()
    return copier.tree


def _device_nodes(host: Inventory) -> list[str]:
    """The paths of the host's device nodes for VFIO."""
    nodes = []
    if host.has_control_node:
        nodes.append(CONTROL_NODE)
    if host.has_iommufd:
        nodes.append(IOMMUFD_NODE)
    nodes += [group.node for group in host.groups.values() if group.node]
    nodes += [device.cdev for device in host.devices.values() if device.cdev]
    return nodes


def _pci_ids_file(machine: Machine, host: Inventory) -> str:
    """The text of a pci.ids that has only this host's models."""
    models = pciids.names(machine, (device.pci_id for device in host.devices.values()))
    text = ""
    for pci_id, model in models.items():
        if pci_id:
            vendor, _, product = pci_id.partition(":")
            text += f"{vendor}  -\n\t{product}  {model}\n"
    return text


def _platform_files(machine: Machine, facts: Platform) -> dict[str, str]:
    """The files about the host as a whole, by path.

    All are made up from what the real ones told us, since those can name disks and hosts.
    """
    cpu_vendor = inventory.cpu_vendor(machine) or "unknown"
    cpu_flags = "hypervisor" if inventory.is_vm(machine) else ""
    # Only the nesting of /proc/iomem is read, so the addresses can all be zero.
    regions = (f"0-0 : {card}\n  0-0 : {name}\n" for card, name in facts.framebuffers.items())
    aliases = (f"alias vfio_pci:{pattern} {name}\n" for pattern, name in modules.variants(machine))
    files = {
        "/proc/cpuinfo": f"vendor_id\t: {cpu_vendor}\nflags\t: {cpu_flags}\n",
        "/proc/iomem": "".join(regions),
        "/lib/modules/host/modules.alias": "".join(aliases),
    }
    if cdi := facts.containerd_cdi:
        setting = "" if cdi == "unset" else f"plugins.cri.enable_cdi = {cdi}"
        files[platform.CONTAINERD_FILES[-1]] = setting
    if facts.remaps_interrupts is not None:
        chip = "IR-IO-APIC" if facts.remaps_interrupts else "IO-APIC"
        files["/sys/kernel/irq/0/chip_name"] = chip
    if facts.allows_unsafe_interrupts:
        files[platform.UNSAFE_INTERRUPTS.format("vfio_iommu_type1")] = "Y"
    return files


def usage_scan(seen: HostFacts, *, identifiers: bool) -> UsageScan:
    """The scan for the manifest: that of the look `seen`, plus what the tree cannot show."""
    host, scanned = seen.state.inventory, seen.scan.usage
    notes = {
        device_id: _shared_notes(notes, identifiers)
        for device_id, notes in scanned.notes.items()
        if identifiers or "@" not in device_id  # such a key, of an absent device, has its serial
    }
    absent = scanned.absent
    last_seen = seen.scan.last_seen
    serials = {}
    if identifiers:
        serials = {
            device.id: device.serial
            for device in host.devices.values()
            if device.serial is not None
        }
    else:
        absent = tuple(
            replace(drive, identity=replace(drive.identity, serial=None)) for drive in absent
        )
        last_seen = {i: replace(known, serial=None) for i, known in last_seen.items()}
    excluded = {
        name: Identity(host.devices[device_id].path or device_id)
        for name, device_id in seen.state.config.moved.items()
    }
    # The inode of a PF's first VF tells whether its VFs are still the ones that we made.
    first_vfs = (device for device in host.devices.values() if device.vf_index == 0)
    return replace(
        seen.scan,
        usage=replace(scanned, notes=notes, absent=absent),
        host_uses=_host_uses(seen, identifiers),
        serials=serials,
        last_seen=last_seen,
        usb=_usb_devices(host, identifiers),
        excluded=excluded,
        inodes={vf.id: vf.inode for vf in first_vfs},
        unresponsive=tuple(sorted(host.unresponsive)),
    )


def _shared_notes(notes: DeviceNotes, identifiers: bool) -> DeviceNotes:
    """A device's notes as the snapshot has them. The serial in a binding is always left out."""
    if notes.binding:
        notes = replace(notes, binding=replace(notes.binding, serial=None))
    if notes.host_use and not identifiers:
        notes = replace(notes, host_use=without_mac(notes.host_use))
    if notes.assignment and not identifiers:
        known = replace(notes.assignment.identity, serial=None)
        notes = replace(notes, assignment=replace(notes.assignment, identity=known))
    return notes


def _host_uses(seen: HostFacts, identifiers: bool) -> dict[str, HostUse]:
    """What the host does with each device that is on one of its own drivers."""
    found = {}
    for device in seen.state.inventory.devices.values():
        if device.driver and not device.vfio:
            details = seen.details(device)
            uses = details.host_uses if identifiers else map(without_mac, details.host_uses)
            found[device.id] = HostUse(tuple(uses), details.clients, details.host_doubts)
    return found


def _usb_devices(host: Inventory, identifiers: bool) -> tuple[Device, ...]:
    found = []
    for device in host.devices.values():
        if not device.usb:
            continue
        if not identifiers:
            host_use = device.usb.host_use and without_mac(device.usb.host_use)
            device = replace(device, serial=None, usb=replace(device.usb, host_use=host_use))
        found.append(device)
    return tuple(found)
