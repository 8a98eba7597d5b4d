"""What the kernel shows of the host as a whole, for `doctor`."""

import os
from contextlib import suppress

from deviceplugin.core import names
from deviceplugin.core.hostfacts import Platform
from deviceplugin.host.files import attribute, read_all
from deviceplugin.host.machine import Machine
from deviceplugin.host.paths import DRIVERS

UNSAFE_INTERRUPTS = "/sys/module/{}/parameters/allow_unsafe_interrupts"
_FRAMEBUFFERS = {"BOOTFB", "efifb", "vesafb", "simplefb", "simple-framebuffer"}
_LEGACY_IRQS = range(16)


def read(machine: Machine) -> Platform:
    switches = (UNSAFE_INTERRUPTS.format(module) for module in ("vfio_iommu_type1", "iommufd"))
    return Platform(
        any(
            os.path.isdir(machine.host(p)) for p in (f"{DRIVERS}/vfio-pci", "/sys/module/vfio_pci")
        ),
        _remaps_interrupts(machine),
        any(attribute(machine.host(switch)) == "Y" for switch in switches),
        _framebuffers(machine),
    )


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
