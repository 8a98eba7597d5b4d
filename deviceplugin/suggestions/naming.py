"""What people call a device: its category, and a resource name made from its model."""

import re
from collections.abc import Iterable

from msgspec import Struct

from deviceplugin.core import names
from deviceplugin.core.devices.device import Device
from deviceplugin.suggestions.entries import NameScope


class Category(Struct, frozen=True):
    """A sort of device that people pass to VMs."""

    label: str
    """What a list of devices calls it."""
    prefix: str
    """The beginning of its resources' names."""
    scope: NameScope


GPU = Category("GPU", "gpu", NameScope.MODEL)
AUDIO = Category("Audio", "audio", NameScope.MODEL)
VGPU = Category("vGPU", "vgpu", NameScope.MODEL)
ACCELERATOR = Category("Accelerator", "accelerator", NameScope.MODEL)
NIC = Category("NIC", "nic", NameScope.PLACE)
VF = Category("VF", "vf", NameScope.PLACE)
DRIVE = Category("NVMe drive", "drive", NameScope.DEVICE)
SATA = Category("SATA controller", "sata", NameScope.DEVICE)
STORAGE = Category("Storage controller", "storage", NameScope.DEVICE)
USB_DISK = Category("USB disk", "usb", NameScope.DEVICE)
USB = Category("USB device", "usb", NameScope.PLACE)
USB_CONTROLLER = Category("USB controller", "usb-controller", NameScope.PLACE)
OTHER = Category("PCI device", "pci", NameScope.PLACE)

CATEGORIES = (
    *(GPU, AUDIO, VGPU, ACCELERATOR),
    *(NIC, VF),
    *(DRIVE, SATA, STORAGE),
    *(USB_DISK, USB, USB_CONTROLLER),
    OTHER,
)
"""Every category, in the order of the file."""

_BY_CLASS = {
    "03": GPU,
    "12": ACCELERATOR,
    "0b40": ACCELERATOR,  # a co-processor
    "0680": ACCELERATOR,  # NVSwitches call themselves bridges of the class "other"
    "02": NIC,
    "0108": DRIVE,
    "0106": SATA,
    "01": STORAGE,
    "0c04": STORAGE,  # Fibre Channel
    "0c03": USB_CONTROLLER,
}
"""The category for each beginning of a PCI class code. The first that fits counts."""
_AUDIO_CLASS = "0403"
_PLATFORM_VENDORS = ("8086", "1022", "1af4")
"""Intel, AMD and virtio. A host has dozens of their functions that are of no use to a VM."""

_COMMON_WORDS = frozenset(
    [
        "adapter",
        "ata",
        "connection",
        "controller",
        "ethernet",
        "express",
        "family",
        "gigabit",
        "host",
        "inc",
        "network",
        "pci",
        "pcie",
        "sata",
        "serial",
        "series",
        "usb",
    ]
)
"""Words of a model's name that its category says already."""
_MAX_MODEL_LENGTH = 32


def category(device: Device, group: Iterable[Device]) -> Category | None:
    """The device's category. None for a part of the platform, or a card's minor function.

    `group` has the members of its IOMMU group.
    """
    if device.usb:
        return _usb_category(device)
    if device.is_bridge:
        return None
    if device.mdev or device.vgpu_type:
        return VGPU
    if device.parent and not device.is_storage:
        return None if device.makes_vgpus else VF
    found = next((c for code, c in _BY_CLASS.items() if device.pci_class.startswith(code)), None)
    if found is not GPU and any(_is_gpu(other) and other.same_card(device) for other in group):
        # A graphics card may also have a USB controller and more, which go along unseen.
        return AUDIO if device.pci_class.startswith(_AUDIO_CLASS) else None
    is_of_platform = (device.pci_id or "").startswith(_PLATFORM_VENDORS) and not device.vfio
    return found or (None if is_of_platform else OTHER)


def _usb_category(device: Device) -> Category | None:
    if device.usb and device.usb.is_hub:
        return None
    return USB_DISK if device.is_storage else USB


def _is_gpu(device: Device) -> bool:
    return device.pci_class.startswith("03")


def resource_name(of: Category, device: Device, model: str | None) -> str:
    """A name such as `vfio.local/gpu-geforce-rtx-3060`, or with the IDs if the model is unknown."""
    return f"{names.DOMAIN}/{of.prefix}-{_short(model or '') or _short(device.model or device.id)}"


def _short(model: str) -> str:
    """The telling words of a model's name, joined by hyphens. That may leave nothing."""
    # pci.ids has a GPU's chip first, and what it is sold as in brackets: GA106 [GeForce RTX 3060].
    if sold_as := re.search(r"\[(.*\d.*?)\]$", model):
        model = sold_as[1]
    short = ""
    for word in re.findall("[a-z0-9]+", model.lower()):
        if word not in _COMMON_WORDS:
            longer = f"{short}-{word}" if short else word[:_MAX_MODEL_LENGTH]
            if len(longer) > _MAX_MODEL_LENGTH:
                break
            short = longer
    return short


class UniqueNames:
    """Hands out resource names, none of which clashes with an earlier one."""

    def __init__(self, taken: Iterable[str]) -> None:
        # Two names clash if they give the same environment variable.
        self._variables = {names.variable("", name) for name in taken}

    def take(self, wanted: str) -> str:
        """The wanted name, or if that is taken, the first free one of `NAME-2`, `NAME-3`, ..."""
        domain, _, short = wanted.partition("/")
        name, number = wanted, 1
        while names.variable("", name) in self._variables:
            number += 1
            suffix = f"-{number}"
            name = f"{domain}/{short[: names.MAX_LABEL - len(suffix)]}{suffix}"
        self._variables.add(names.variable("", name))
        return name
