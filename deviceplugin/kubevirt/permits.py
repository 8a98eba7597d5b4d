"""KubeVirt's settings, as far as they decide whether a VM can use our resources.

KubeVirt's `permittedHostDevices` has one list for each *kind* of device: PCI, mediated and USB.
An *entry* of a list has a resource's name and a *selector*, such as a PCI ID or an mdev type.
KubeVirt serves an entry's devices with a plugin of its own, unless the entry is *external*, which
means that it has `externalResourceProvider: true`. So each of our resources needs such an entry.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from deviceplugin.core.devices.device import Device
from deviceplugin.core.selection.resources import Resource
from deviceplugin.kubevirt import mdevtypes

Entry = Mapping[str, Any]
"""An entry of a list in `permittedHostDevices`."""
PCI = "pciHostDevices"
MDEV = "mediatedDevices"
"""The keys of two of the lists. That of the third is `KubeVirtSettings.usb`."""
HOST_DEVICES_GATE = "HostDevices"
NO_SUCH_VENDOR = "ffff"
"""The vendor in a placeholder. KubeVirt demands a selector of an external PCI entry, though it
never uses it."""


class KubeVirtSettings(Struct, frozen=True):
    """What matters to us of a KubeVirt resource, or of the HyperConverged that owns one."""

    hyperconverged: bool
    """The resource is a HyperConverged, whose operator also sets KubeVirt's feature gates."""
    permitted: Mapping[str, Sequence[Entry]] | None
    """The lists of `permittedHostDevices`. None if that is absent: KubeVirt then checks no name."""
    feature_gates: Sequence[str] = ()
    disabled_gates: Sequence[str] = ()
    api_version: str = "v1beta1"
    """The API version of a HyperConverged, which decides where it has its lists."""
    version: tuple[int, ...] = ()
    """KubeVirt's own version, with as many of its three numbers as are known."""
    manager: str | None = None
    """The operator or tool that manages the resource, and so would undo a patch."""
    handles_mdevs: bool = True
    """False if KubeVirt has been told neither to make nor to delete mediated devices."""
    made_types: frozenset[str] = frozenset()
    """The mdev types that KubeVirt makes itself, on some node."""
    name: str = ""
    namespace: str = ""
    resource_version: str = ""
    """The `metadata.resourceVersion` at which the resource was read."""

    @property
    def kind(self) -> str:
        return "HyperConverged" if self.hyperconverged else "KubeVirt"

    @property
    def group_version(self) -> str:
        """The resource's `apiVersion`."""
        return f"hco.kubevirt.io/{self.api_version}" if self.hyperconverged else "kubevirt.io/v1"

    @property
    def usb(self) -> str:
        """The key of the list of USB devices."""
        return "usbHostDevices" if self.hyperconverged else "usb"

    def entries(self, kind: str) -> Sequence[Entry]:
        return (self.permitted or {}).get(kind, ())

    def selector_key(self, kind: str) -> str:
        """The key under which a PCI or mdev entry has its selector."""
        if kind == MDEV:
            return "mdevNameSelector"
        return "pciDeviceSelector" if self.hyperconverged else "pciVendorSelector"

    def selector(self, kind: str, entry: Entry) -> str:
        """The selector of a PCI or mdev entry. Empty if it has none."""
        return str(entry.get(self.selector_key(kind)) or "")

    def taken_by(self, kind: str, entry: Entry, devices: Iterable[Device]) -> str | None:
        """The selector by which the entry means one of these devices. None if it means none."""
        if kind == self.usb:
            models = {device.usb_id for device in devices}
            return min((model for model in usb_ids(entry) if model in models), default=None)
        if kind == MDEV:
            theirs = [mdevtypes.spellings(device.mdev)[0] for device in devices if device.mdev]
        else:
            theirs = [device.pci_id for device in devices if device.pci_id and not device.mdev]
        selector = self.selector(kind, entry)
        is_meant = any(as_compared(kind, selector) == as_compared(kind, each) for each in theirs)
        return selector if is_meant else None

    def built_in_entries(self) -> list[tuple[str, Entry]]:
        """The entries that KubeVirt serves with its own plugin, each with the key of its list."""
        entries = ((kind, entry) for kind in (PCI, MDEV, self.usb) for entry in self.entries(kind))
        return [(kind, entry) for kind, entry in entries if is_built_in(entry)]

    def keeps(self, spellings: Sequence[str]) -> bool:
        """Whether KubeVirt leaves alone the mdevs of the type that has these spellings."""
        is_made = not self.made_types.isdisjoint(map(mdevtypes.as_compared, spellings))
        return is_made or not self.handles_mdevs or self.has_external_entry(spellings)

    def has_external_entry(self, spellings: Sequence[str]) -> bool:
        """Whether an external entry names the mdev type that has these spellings."""
        named = set()
        for entry in self.entries(MDEV):
            if is_external(entry) and not is_disabled(entry):
                named.add(mdevtypes.as_compared(self.selector(MDEV, entry)))
        return not named.isdisjoint(map(mdevtypes.as_compared, spellings))


def is_external(entry: Entry) -> bool:
    return entry.get("externalResourceProvider") is True


def is_disabled(entry: Entry) -> bool:
    return bool(entry.get("disabled"))


def is_built_in(entry: Entry) -> bool:
    """Whether KubeVirt serves the entry's devices with its own plugin."""
    return not (is_external(entry) or is_disabled(entry))


def as_compared(kind: str, selector: str) -> str:
    """A selector in the form in which KubeVirt compares it with a device."""
    return selector.lower() if kind == PCI else mdevtypes.as_compared(selector)


def usb_ids(entry: Entry) -> list[str]:
    """The `vvvv:pppp` IDs in a USB entry. To KubeVirt's plugin, they make one device together."""
    selectors = entry.get("selectors")
    if not isinstance(selectors, list):
        return []
    ids = []
    for selector in selectors:
        vendor = _four_hex_digits(selector.get("vendor", ""))
        product = _four_hex_digits(selector.get("product", ""))
        ids.append(f"{vendor}:{product}")
    return ids


def _four_hex_digits(number: str) -> str:
    return number.lower().removeprefix("0x").zfill(4)


def needed_gates(resources: Iterable[Resource]) -> list[str]:
    """The feature gates that have to be on before a VM can use these resources."""
    if any(resource.needs_claim for resource in resources):
        return [HOST_DEVICES_GATE, "HostDevicesWithDRA"]
    return [HOST_DEVICES_GATE]


def gates_to_allow(resources: Sequence[Resource]) -> list[str]:
    """The feature gates that must not be listed as disabled."""
    gates = needed_gates(resources)
    if any(resource.needs_claim for resource in resources):
        gates.append("GPUsWithDRA")  # a VM may also list a claim's device under `gpus`
    return gates
