"""Our devices in DRA's terms: names and attributes."""

import re
from collections.abc import Iterator, Mapping

from deviceplugin.core import names
from deviceplugin.core.devices.device import Device
from deviceplugin.core.fabric.board import Board
from deviceplugin.core.offers.pools import Offer
from deviceplugin.core.selection.resources import Api
from deviceplugin.core.state.nodestate import NodeState

Attributes = dict[str, dict[str, str | int]]
"""A device's attributes by name. Each value is tagged with its type, as in `{"int": 1}`."""
_STANDARD_ADDRESS_LENGTH = len("0000:3b:00.0")


def offers(state: NodeState) -> Iterator[tuple[str, Offer]]:
    """Each offer of the resources that use DRA, after the name of its resource."""
    for name, pool in state.pools.items():
        if pool.resource.api is Api.DRA:
            yield from ((name, offer) for offer in pool.offers.values())


def device_name(device_id: str) -> str:
    """A device's name in DRA, such as `pci-0000-3b-00-0`. It has to be a DNS label."""
    kind = "mdev" if names.UUID.fullmatch(device_id) else "pci"
    return f"{kind}-{re.sub('[:.]', '-', device_id)}"


def device_id(name: str) -> str:
    """The ID of the device that has this name in DRA. The reverse of `device_name`."""
    if address := re.fullmatch(r"pci-(\w+)-(\w+)-(\w+)-(\w)", name):
        return "{}:{}:{}.{}".format(*address.groups())
    return name.removeprefix("mdev-")


def attributes(
    device: Device, resource: str, model: str | None, retained_for: str | None = None
) -> Attributes:
    """The attributes by which a claim can select a device. Unknown and empty ones are left out."""
    vendor, _, product = (device.pci_id or "").partition(":")
    root = device.upstream[0] if device.upstream else ""
    # The standard form has four digits of domain. A device behind VMD has five, so it gets none.
    bus_id = device.id if len(device.id) == _STANDARD_ADDRESS_LENGTH else None
    values: Mapping[str, str | int | None] = {
        "resource.kubernetes.io/pciBusID": bus_id,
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


def partition_attributes(device_id: str, board: Board | None) -> Attributes:
    """`partition2` and so on: the ID of the GPU's NVLink partition of each size.

    A claim for two GPUs that has to match `partition2` can then only get a partition.
    """
    ours = (each for each in board.with_gpu(device_id) if each.is_ours) if board else ()
    return {f"partition{each.size}": _typed(each.id) for each in ours}


def _typed(value: str | int) -> dict[str, str | int]:
    """An attribute's value with its type. Text is cut to the API's limit, which counts bytes."""
    if isinstance(value, int):
        return {"int": value}
    cut = names.printable(value).encode()[: names.MAX_ATTRIBUTE]
    return {"string": cut.decode(errors="ignore")}  # the cut may fall inside a character
