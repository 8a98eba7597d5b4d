"""Devices that exist only while another PCI function, their *provider*, stays on its driver.

A VF's provider is its PF. A drive behind Intel's Volume Management Device (VMD) has the VMD
controller, whose driver makes a PCI domain of its own for the drives, in its own IOMMU group.

Most members of a group stop blocking it once they are bound to VFIO too. A provider cannot do that
for the devices that it provides, since they would vanish.
"""

from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory

_USUAL_DOMAIN_DIGITS = 4
"""VMD numbers its domains from 0x10000, so that they differ from all that the firmware names."""


def is_behind_vmd(device: Device) -> bool:
    return bool(device.pci_id and not device.mdev and _is_in_vmd_domain(device.id))


def vmd_controller_of(device: Device) -> str | None:
    """The address of the VMD controller: the last function above the device in a usual domain."""
    if not is_behind_vmd(device):
        return None
    functions = [step for step in device.upstream if not step.startswith("pci")]
    return next((step for step in reversed(functions) if not _is_in_vmd_domain(step)), None)


def provides(provider: Device, device: Device) -> bool:
    """Whether `device` would vanish if `provider` left its driver."""
    return provider.id in (device.parent, vmd_controller_of(device))


def behind_vmd(controller: Device, inventory: Inventory) -> list[Device]:
    """The devices behind a VMD controller, less the bridges. Any other function has none."""
    if controller.driver != "vmd":
        return []
    endpoints = (device for device in inventory.devices.values() if not device.is_bridge)
    return [device for device in endpoints if vmd_controller_of(device) == controller.id]


def _is_in_vmd_domain(address: str) -> bool:
    domain, _, _ = address.partition(":")
    return len(domain) > _USUAL_DOMAIN_DIGITS
