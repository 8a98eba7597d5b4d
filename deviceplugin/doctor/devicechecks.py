"""`doctor`'s checks of one device. Why it is not offered is decided elsewhere, and only quoted."""

import shlex
from collections.abc import Callable, Iterator

from deviceplugin.core.devices import devicereasons
from deviceplugin.core.devices.device import Device
from deviceplugin.core.handoff import holderreasons
from deviceplugin.core.offers import kinds
from deviceplugin.core.reasons import Cause
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.core.state.nodestate import DeviceStatus
from deviceplugin.doctor import remedies
from deviceplugin.doctor.findings import Finding, Severity, quote
from deviceplugin.plans import pfs

_DELIBERATE = (
    Cause.HELD,
    Cause.OWNED,
    Cause.QUARANTINED,
    Cause.NOT_SELECTED,
    Cause.DRAINING,
)


def is_bystander(device: Device, host: HostFacts) -> bool:
    """Selected only since it has the IDs of what is made of it, or of a sibling that is served."""
    inventory = host.state.inventory
    if device.vfio or device.problem:
        return False
    if device.makes_vgpus:
        return any(each.vfio for each in inventory.descendants(device.parent or ""))
    return bool(inventory.children(device.id)) or pfs.is_parent(device, host)


def _warning(check: str, device: Device, problem: str, remedy: str) -> Finding:
    return Finding(Severity.WARNING, check, problem, remedy, device.id)


def _offer(status: DeviceStatus, host: HostFacts) -> Iterator[Finding]:
    device, reason = status.device, status.reason
    if reason and reason.cause is not Cause.COMPANION:
        is_deliberate = reason.cause in _DELIBERATE or reason.is_routine_hold
        severity = Severity.WARNING if is_deliberate else Severity.FAULT
        yield quote(severity, reason, device.id)
    elif status.owner and status.owner.claim and not status.owner.claim.prepared:
        yield quote(Severity.WARNING, holderreasons.owned(device.id, status.owner), device.id)
    elif status.processes and not status.owner:
        yield quote(
            Severity.WARNING,
            holderreasons.held_by_processes(device.id, status.processes),
            device.id,
        )


def _shared_group(status: DeviceStatus, host: HostFacts) -> Iterator[Finding]:
    device, state = status.device, host.state
    others = [
        d for d in state.inventory.members(device) if not (d.is_bridge or device.same_card(d))
    ]
    if status.reason and status.reason.cause is Cause.COMPANION:
        if state.config.resource_for(device) and any(state.pool_of(d.id) for d in others):
            yield quote(Severity.WARNING, status.reason, device.id)
    elif status.resource or not device.vfio:
        for other in (other for other in others if not other.vfio):
            yield quote(Severity.WARNING, remedies.shared(device, other, host), device.id)


def _rmrr(status: DeviceStatus, host: HostFacts) -> Iterator[Finding]:
    if host.details(device := status.device).has_rmrr:
        yield _warning(
            "rmrr",
            device,
            f"the firmware reserves memory for IOMMU group {device.group} of {device.id} "
            "(RMRR), so the kernel may refuse to give it to a VM",
            f"see `cat /sys/kernel/iommu_groups/{device.group}/reserved_regions`; turn off the "
            "firmware's monitoring of that slot, or update the firmware",
        )


def _reset(status: DeviceStatus, host: HostFacts) -> Iterator[Finding]:
    device, inventory = status.device, host.state.inventory
    is_reset = kinds.of(device).is_reset(device, inventory)
    if not (is_reset if device.vfio else host.details(device).can_reset):
        problem = f"{device.id} has no reset method, so one VM's state may reach the next"
        remedy = "unless its resource says `reuse`, it stays with one namespace until a reboot"
        yield _warning("reset", device, problem, remedy)


def _boot_display(status: DeviceStatus, host: HostFacts) -> Iterator[Finding]:
    if host.details(device := status.device).boot_display:
        yield _warning(
            "boot-display",
            device,
            f"{device.id} is the boot display: on vfio-pci the host loses its console",
            "make another card primary in the firmware; or, if the host can do without a "
            "console, name it under `prepare.allowBootDisplay`",
        )


def _framebuffer(status: DeviceStatus, host: HostFacts) -> Iterator[Finding]:
    device = status.device
    if name := host.platform.framebuffers.get(device.id):
        reason = devicereasons.framebuffer(device.id, name)
        severity = Severity.FAULT if device.vfio else Severity.WARNING  # a bind may yet evict it
        yield Finding(severity, "framebuffer", reason.problem, reason.remedy, device.id)


def _vmd(status: DeviceStatus, host: HostFacts) -> Iterator[Finding]:
    if not (device := status.device).mdev and device.id.index(":") > 4:
        yield _warning(
            "vmd",
            device,
            f"{device.id} is behind Intel VMD, "
            "and KubeVirt cannot take an address whose first part has five digits",
            "turn VMD off in the firmware, which gives the device an ordinary address",
        )


def _pf(status: DeviceStatus, host: HostFacts) -> Iterator[Finding]:
    device = status.device
    if device.mdev or not (pf := host.state.inventory.devices.get(device.parent or "")):
        return
    if pf.vfio:
        yield _warning(
            "vf-token",
            device,
            f"the PF {pf.id} is itself on VFIO, "
            "so its VFs open only with a VF token, which KubeVirt lacks",
            "remove its VFs, give it back to its own driver, and make them again",
        )
    for name in host.details(pf).interfaces_down if device.vfio else ():
        problem = f"{device.id} has no link, since its PF's interface {name} is down"
        remedy = f"run `{shlex.join(['ip', 'link', 'set', 'dev', name, 'up'])}`"
        yield _warning("pf-down", device, problem, remedy)


def _no_iommu_mode(status: DeviceStatus, host: HostFacts) -> Iterator[Finding]:
    group = host.state.inventory.group_of(device := status.device)
    if group and group.no_iommu and status.resource and status.resource.allow_no_iommu:
        yield _warning(
            "no-iommu-mode",
            device,
            f"{device.id} is offered in no-IOMMU mode: "
            "its pod can reach all of the host's memory, and no VM can use it",
            "turn the IOMMU on, and take `allowNoIommu` out",
        )


USB_CHECKS = (_offer,)
CHECKS: tuple[Callable[[DeviceStatus, HostFacts], Iterator[Finding]], ...] = (
    _offer,
    _shared_group,
    _rmrr,
    _reset,
    _boot_display,
    _framebuffer,
    _vmd,
    _pf,
    _no_iommu_mode,
)
