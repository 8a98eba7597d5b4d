"""PCI functions, VFs and mediated devices as a `Kind`, which says what each function here is for.

Their unit is the IOMMU group: whoever opens one member can reach them all.
"""

from collections.abc import Iterable, Sequence

from deviceplugin.core.devices import devicereasons
from deviceplugin.core.devices.device import CONTROL_NODE, IOMMUFD_NODE, Device, IsolationUnit
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.offers import grantreasons
from deviceplugin.core.reasons import Reason
from deviceplugin.core.selection.resources import Config, Interface, Resource

UNIT_NAME = "the IOMMU group of"
GRANT_PREFIXES: tuple[str, ...] = ("/dev/vfio/",)
HAS_RANDOM_ALIASES = False

# Drivers with the kernel's `driver_managed_dma` flag, which sysfs does not show.
_HARMLESS_DRIVERS = (None, "pci-stub", "pcieport")


def blocks_group(member: Device) -> bool:
    """Whether this member's driver keeps VFIO from the group, as even shpchp on a bridge does."""
    return not (member.vfio or member.driver in _HARMLESS_DRIVERS or member.vgpu_type is not None)


def why_not_passable(device: Device, inventory: Inventory) -> Reason | None:
    """Why the device itself cannot be passed. `why_not_usable` adds its group and its nodes.

    `device.vfio` is also true of any mdev, and of a vendor driver's VF that has a vGPU profile.
    """
    if device.problem:
        return devicereasons.unreadable(device, device)
    if device.group is None:
        if inventory.groups:
            return devicereasons.no_group(device)
        return devicereasons.iommu_off(inventory)
    if device.has_vfs:
        return devicereasons.has_vfs(device)
    if device.mdev and device.mdev.device_api not in (None, "vfio-pci"):
        return devicereasons.not_pci(device, device.mdev.device_api)
    if device.vfio:
        return None
    if device.is_bridge:
        return devicereasons.bridge(device)
    if device.vgpu_type == 0:
        return devicereasons.no_vgpu_profile(device)
    return devicereasons.not_bound(device)


def why_not_usable(device: Device, inventory: Inventory, resource: Resource) -> Reason | None:
    if reason := why_not_passable(device, inventory):
        return reason
    group = inventory.group_of(device)
    assert group
    if len(group.members) > 1:
        members = inventory.members(device)
        if broken := [member for member in members if member.problem]:
            return devicereasons.unreadable(device, broken[0])
        if blockers := [member for member in members if blocks_group(member)]:
            return devicereasons.blocked(device, blockers)
    if group.no_iommu and not resource.allow_no_iommu:
        return devicereasons.unprotected(device)
    if nodes_for(device, inventory, resource.interface):
        return None
    if resource.interface is not Interface.CDEV:
        missing = CONTROL_NODE if group.node else f"/dev/vfio/{group.number}"
        return devicereasons.no_node(device, missing)
    if device.cdev:
        return devicereasons.no_node(device, IOMMUFD_NODE)
    return devicereasons.no_cdev(device)


def nodes_for(device: Device, inventory: Inventory, interface: Interface) -> tuple[str, ...]:
    group = inventory.group_of(device)
    nodes: tuple[str, ...] = ()
    if interface is not Interface.CDEV and group and group.node and inventory.has_control_node:
        nodes += (CONTROL_NODE, group.node)
    if interface is not Interface.GROUP and device.cdev:
        if inventory.has_iommufd:
            nodes += (IOMMUFD_NODE, device.cdev)
        elif nodes:
            nodes += (device.cdev,)  # KubeVirt brings an iommufd of its own
    return nodes


def unit_of(device: Device, inventory: Inventory) -> IsolationUnit | None:
    if not (group := inventory.group_of(device)):
        return None
    members = inventory.present(group.members)
    nodes = [group.node, *(member.cdev for member in members)]
    control_nodes = []
    if inventory.has_control_node:
        control_nodes.append(CONTROL_NODE)
    if inventory.has_iommufd:
        control_nodes.append(IOMMUFD_NODE)
    return IsolationUnit(
        group.number,
        group.members,
        nodes=tuple(node for node in nodes if node),
        control_nodes=tuple(control_nodes),
        inodes=tuple(member.inode for member in members),
    )


def variable_prefixes(device: Device) -> tuple[str, ...]:
    return ("MDEV_PCI_RESOURCE",) if device.mdev else ("PCI_RESOURCE", "PCIDEVICE")


def variable_item(device: Device) -> str:
    return device.id


def cdi_name(device: Device) -> str:
    return device.id


def why_stale(device_ids: Iterable[str], nodes: Iterable[str]) -> Reason:
    return grantreasons.stale_grant(device_ids, nodes)


def why_gone_from_owner(device_id: str, resource: str, free: Sequence[str]) -> Reason:
    return devicereasons.gone(device_id)


def why_replugged_under_owner(now: Device, resource: str, config: Config) -> Reason:
    return devicereasons.replugged(now.id)


def why_selector_misses(device: Device, inventory: Inventory, config: Config) -> Reason | None:
    return None  # a selector is for this kind unless it says otherwise


def is_reset(device: Device, inventory: Inventory) -> bool:
    """For a device with no reset of its own, vfio-pci resets the bus, if one VM has all on it."""
    if device.resets_itself:
        return True
    neighbours = (d for d in inventory.devices.values() if d.upstream == device.upstream)
    return len(device.upstream) > 1 and all(d.vfio and d.group == device.group for d in neighbours)
