"""Our devices in DRA's terms: names and attributes."""

import re
from collections.abc import Iterator, Mapping

from deviceplugin.core import names
from deviceplugin.core.devices.device import Device
from deviceplugin.core.offers.pools import Offer
from deviceplugin.core.selection.resources import Api
from deviceplugin.core.state.nodestate import NodeState

Attributes = dict[str, dict[str, str | int]]


def offers(state: NodeState) -> Iterator[tuple[str, Offer]]:
    for name, pool in state.pools.items():
        if pool.resource.api is Api.DRA:
            yield from ((name, offer) for offer in pool.offers.values())


def device_name(device_id: str) -> str:
    """A DNS label, which a PCI address is not."""
    kind = "mdev" if names.UUID.fullmatch(device_id) else "pci"
    return f"{kind}-{re.sub('[:.]', '-', device_id)}"


def device_id(name: str) -> str:
    if address := re.fullmatch(r"pci-(\w+)-(\w+)-(\w+)-(\w)", name):
        return "{}:{}:{}.{}".format(*address.groups())
    return name.removeprefix("mdev-")


def attributes(
    device: Device, resource: str, model: str | None, retained_for: str | None = None
) -> Attributes:
    vendor, _, product = (device.pci_id or "").partition(":")
    root = device.upstream[0] if device.upstream else ""
    values: Mapping[str, str | int | None] = {
        # The standard form has four digits of domain, so a device behind VMD has none.
        "resource.kubernetes.io/pciBusID": device.id if len(device.id) == 12 else None,
        "resource.kubernetes.io/pcieRoot": root if root.startswith("pci") else None,
        "resource.kubernetes.io/numaNode": device.numa_node,
        # Multus finds a network device by these two.
        "k8s.cni.cncf.io/deviceID": device.id if device.is_network else None,
        "k8s.cni.cncf.io/resourceName": resource if device.is_network else None,
        "resource": resource,
        "address": None if device.mdev else device.id,
        "path": device.path,
        "serial": device.serial,
        "retainedFor": retained_for,
        "pciId": device.pci_id,
        "vendorId": vendor,
        "deviceId": product,
        "class": device.pci_class,
        "model": model,
        "iommuGroup": device.group,
        "parent": device.parent,
        "vfIndex": device.vf_index,
        "vgpuType": device.vgpu_type,
        "mdevUUID": device.id if device.mdev else None,
        "mdevType": device.mdev.directory if device.mdev else None,
    }
    return {
        key: _typed(value) for key, value in values.items() if value is not None and value != ""
    }


def _typed(value: str | int) -> dict[str, str | int]:
    if isinstance(value, int):
        return {"int": value}
    return {
        "string": names.printable(value).encode()[: names.MAX_ATTRIBUTE].decode(errors="ignore")
    }
