"""What `init` says of a board with NVSwitches, and what `--modules` has to know of its GPUs."""

from collections.abc import Mapping

from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.selection.resources import Config

_GPU_CLASS = "03"
_SWITCH_CLASS = "0680"


def on_switches(host: Inventory) -> tuple[str, ...]:
    """The note for a host that has NVSwitches, whose entries suit only one way to use a board."""
    models = {device.pci_id or "" for device in _nvidia_cards(host, _SWITCH_CLASS)}
    if not models:
        return ()
    return (
        f"the NVSwitches ({', '.join(sorted(models))}) go to a VM only if it gets the whole board; "
        "on a board that VMs share, they stay with the host, and no resource may select them",
    )


def gpu_names(host: Inventory, config: Config, suggested: Mapping[str, str]) -> dict[str, str]:
    """The name of each NVIDIA GPU's resource, by its address. Empty for a GPU that has none."""
    found = {}
    for gpu in _nvidia_cards(host, _GPU_CLASS):
        resource = None if config.serve_all else config.resource_for(gpu)
        found[gpu.id] = resource.name if resource else suggested.get(gpu.id, "")
    return found


def _nvidia_cards(host: Inventory, pci_class: str) -> list[Device]:
    """NVIDIA's devices of this class, less the VFs and vGPUs that are made of them."""
    return [
        device
        for device in host.devices.values()
        if (device.pci_id or "").startswith("10de:")
        and device.pci_class.startswith(pci_class)
        and not device.parent
    ]
