"""What the kernel shows of the host as a whole, for `doctor`."""

import glob
import os
import tomllib
from contextlib import suppress

from deviceplugin.core import names
from deviceplugin.core.state.hostfacts import Platform
from deviceplugin.host.io.files import attribute, read_all
from deviceplugin.host.io.paths import DRIVERS
from deviceplugin.host.machine import Machine

UNSAFE_INTERRUPTS = "/sys/module/{}/parameters/allow_unsafe_interrupts"
CONTAINERD_FILES = (
    "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
    "/var/lib/rancher/rke2/agent/etc/containerd/config.toml",
    "/etc/containerd/config.toml",
)
_BACKENDS = ("vfio_iommu_type1", "iommufd")
MODULES = ("vfio", "vfio_pci", *_BACKENDS)
_FRAMEBUFFERS = {"BOOTFB", "efifb", "vesafb", "simplefb", "simple-framebuffer"}
_LEGACY_IRQS = range(16)


def read(machine: Machine) -> Platform:
    switches = (UNSAFE_INTERRUPTS.format(module) for module in _BACKENDS)
    return Platform(
        any(
            os.path.isdir(machine.host(p)) for p in (f"{DRIVERS}/vfio-pci", "/sys/module/vfio_pci")
        ),
        _remaps_interrupts(machine),
        any(attribute(machine.host(switch)) == "Y" for switch in switches),
        _framebuffers(machine),
        _has_iommu_backend(machine),
        _containerd_cdi(machine),
    )


def _has_iommu_backend(machine: Machine) -> bool | None:
    loaded = {name for name in MODULES if os.path.isdir(machine.host(f"/sys/module/{name}"))}
    return not loaded.isdisjoint(_BACKENDS) if "vfio" in loaded else None


def _containerd_cdi(machine: Machine) -> str | None:
    """CDI is on by default from containerd 2.0, the first to write version 3 of the file."""
    root, setting = machine.config_root(), None
    for main in CONTAINERD_FILES:
        with suppress(OSError, ValueError, TypeError, AttributeError, RecursionError):
            documents = [tomllib.loads(read_all(root + main).decode())]
            for pattern in documents[0].get("imports", ()):
                files = sorted(glob.glob(root + os.path.join(os.path.dirname(main), pattern)))
                documents += (tomllib.loads(read_all(file).decode()) for file in files)
            setting = "true" if documents[0].get("version", 1) >= 3 else "unset"
            for plugin in (p for each in documents for p in each.get("plugins", {}).values()):
                setting = str(plugin.get("enable_cdi", setting)).lower()
            break
    return setting


def _remaps_interrupts(machine: Machine) -> bool | None:
    """Only x86 tells: with remapping, the kernel calls its interrupt controller IR-IO-APIC."""
    chips = {attribute(machine.host(f"/sys/kernel/irq/{n}/chip_name")) for n in _LEGACY_IRQS}
    if "IR-IO-APIC" in chips:
        return True
    arguments = (attribute(machine.proc("cmdline")) or "").split()
    return False if "IO-APIC" in chips or {"intremap=off", "nointremap"} & {*arguments} else None


def _framebuffers(machine: Machine) -> dict[str, str]:
    """Going by the nesting, since only root is shown the addresses."""
    found: dict[str, str] = {}
    around: list[str] = []
    with suppress(OSError):
        for line in read_all(machine.proc("iomem")).decode(errors="replace").splitlines():
            depth = (len(line) - len(line.lstrip())) // 2
            around[depth:] = [line.partition(" : ")[2].strip()]
            for name in _FRAMEBUFFERS.intersection(each.partition(".")[0] for each in around):
                for card in filter(names.ADDRESS.fullmatch, around):
                    found[card] = min(name, found.get(card, name))
    return found
