"""What the kernel shows of the host as a whole, for `doctor`."""

import glob
import os
import tomllib
from contextlib import suppress
from typing import Any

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
_REMAPPING_OFF = {"intremap=off", "nointremap"}
_IOMEM_INDENT = 2


def read(machine: Machine) -> Platform:
    """Reads the host's settings that decide whether any device can be passed to a VM."""
    return Platform(
        vfio_pci_loaded=_is_vfio_pci_loaded(machine),
        remaps_interrupts=_remaps_interrupts(machine),
        allows_unsafe_interrupts=_allows_unsafe_interrupts(machine),
        framebuffers=_framebuffers(machine),
        has_iommu_backend=_has_iommu_backend(machine),
        containerd_cdi=_containerd_cdi(machine),
    )


def _is_vfio_pci_loaded(machine: Machine) -> bool:
    signs = (f"{DRIVERS}/vfio-pci", "/sys/module/vfio_pci")
    return any(os.path.isdir(machine.host(path)) for path in signs)


def _allows_unsafe_interrupts(machine: Machine) -> bool:
    switches = (UNSAFE_INTERRUPTS.format(module) for module in _BACKENDS)
    return any(attribute(machine.host(switch)) == "Y" for switch in switches)


def _has_iommu_backend(machine: Machine) -> bool | None:
    """Whether a module is loaded through which VFIO drives the IOMMU. None without VFIO itself."""
    loaded = {name for name in MODULES if os.path.isdir(machine.host(f"/sys/module/{name}"))}
    if "vfio" not in loaded:
        return None
    return not loaded.isdisjoint(_BACKENDS)


def _containerd_cdi(machine: Machine) -> str | None:
    """containerd's `enable_cdi`, from the first of its configurations that can be understood."""
    root = machine.config_root()
    setting = None
    for main_file in CONTAINERD_FILES:
        # The file may be absent, or have anything in it.
        with suppress(OSError, ValueError, TypeError, AttributeError, RecursionError):
            main = _read_toml(root + main_file)
            imported = _imported(main, root, os.path.dirname(main_file))
            # CDI is on by default from containerd 2.0, the first to write version 3 of the file.
            setting = "true" if main.get("version", 1) >= 3 else "unset"
            for document in (main, *imported):
                for plugin in document.get("plugins", {}).values():
                    setting = str(plugin.get("enable_cdi", setting)).lower()
            break
    return setting


def _imported(main: dict[str, Any], root: str, directory: str) -> list[dict[str, Any]]:
    """The files that containerd's main file `imports`. A relative pattern starts at `directory`."""
    return [
        _read_toml(file)
        for pattern in main.get("imports", ())
        for file in sorted(glob.glob(root + os.path.join(directory, pattern)))
    ]


def _read_toml(path: str) -> dict[str, Any]:
    return tomllib.loads(read_all(path).decode())


def _remaps_interrupts(machine: Machine) -> bool | None:
    """Whether the IOMMU remaps interrupts, or None if there is no telling.

    Only x86 tells: with remapping, the kernel calls its interrupt controller IR-IO-APIC.
    """
    chips = {attribute(machine.host(f"/sys/kernel/irq/{irq}/chip_name")) for irq in _LEGACY_IRQS}
    if "IR-IO-APIC" in chips:
        return True
    arguments = (attribute(machine.proc("cmdline")) or "").split()
    if "IO-APIC" in chips or _REMAPPING_OFF.intersection(arguments):
        return False
    return None


def _framebuffers(machine: Machine) -> dict[str, str]:
    """The name of the firmware's framebuffer, for each card in whose memory it lies.

    Each line of /proc/iomem reads `start-end : name`, and is indented below the range that contains
    it. Only root is shown the addresses, so this goes by the indentation.
    """
    try:
        lines = read_all(machine.proc("iomem")).decode(errors="replace").splitlines()
    except OSError:
        return {}
    found: dict[str, str] = {}
    nested: list[str] = []  # the names of the ranges around this line, and then its own
    for line in lines:
        depth = (len(line) - len(line.lstrip())) // _IOMEM_INDENT
        nested = [*nested[:depth], line.partition(" : ")[2].strip()]
        # A name may end in an instance number, as `simple-framebuffer.0` does.
        framebuffers = _FRAMEBUFFERS.intersection(name.partition(".")[0] for name in nested)
        for framebuffer in framebuffers:
            for card in filter(names.ADDRESS.fullmatch, nested):
                found[card] = min(framebuffer, found.get(card, framebuffer))
    return found
