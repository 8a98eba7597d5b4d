"""`doctor`'s checks of one device. Each is a function in `CHECKS`, at the end of this file.

Why a device is not offered is decided in `core/`, and is only quoted here.
"""

import shlex
from collections.abc import Callable, Iterator

from deviceplugin.core.devices import devicereasons, providers
from deviceplugin.core.devices.device import Device
from deviceplugin.core.handoff import holderreasons
from deviceplugin.core.offers import kinds
from deviceplugin.core.reasons import Cause, run
from deviceplugin.core.selection.resources import Policy
from deviceplugin.core.state import bootdisplay
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.core.state.nodestate import DeviceStatus
from deviceplugin.doctor import remedies
from deviceplugin.doctor.findings import FAULT, WARNING, Finding, quote
from deviceplugin.plans import pfs

_DELIBERATE_CAUSES = (
    Cause.HELD,
    Cause.OWNED,
    Cause.QUARANTINED,
    Cause.NOT_SELECTED,
    Cause.DRAINING,
)
"""The causes that follow from what somebody does or has ordered, and so are only warnings."""


def examine(status: DeviceStatus, host: HostFacts, *, quick: bool = False) -> Iterator[Finding]:
    """The findings of every check that applies to this device.

    `quick` leaves out the checks that only ever warn, which cost a dozen reads for each device.
    """
    if _is_bystander(status.device, host):
        return
    checks = USB_CHECKS if status.device.usb else CHECKS
    if not status.resource and status.reason and status.reason.cause is Cause.DRAINING:
        checks = (_unavailable,)  # it is leaving VFIO, so how it would suit a VM is of no interest
    for check in checks:
        if not quick or check in _FINDING_FAULTS:
            yield from check(status, host)


def _is_bystander(device: Device, host: HostFacts) -> bool:
    """Whether a selector matches the device only by the way, so that it is right to be off VFIO.

    A parent can have the same IDs as its VFs or mediated devices. And a card's spare VFs for vGPUs
    have the same IDs as those that are served. A card on demand may be meant for nothing just now.
    """
    inventory = host.state.inventory
    if host.state.is_left_out_by_assignment(device):
        return True
    if device.mdev and device.mdev.device_api not in (None, "vfio-pci"):
        return not host.state.config.resource_for(device)  # it may be another plugin's
    if device.vfio or device.problem:
        return False
    if device.makes_vgpus:
        return any(sibling.vfio for sibling in inventory.descendants(device.parent or ""))
    return bool(inventory.children(device.id)) or pfs.is_parent(device, host)


def _warning(check: str, device: Device, problem: str, remedy: str) -> Finding:
    return Finding(WARNING, check, problem, remedy, device.id)


def _unavailable(status: DeviceStatus, host: HostFacts) -> Iterator[Finding]:
    """The device is not offered, is Unhealthy, or has a holder that would keep a pod waiting."""
    device = status.device
    reason = status.reason
    owner = status.owner
    if reason and reason.cause is not Cause.COMPANION:  # `_shared_group` judges a companion
        for each in status.reasons:
            is_deliberate = each.cause in _DELIBERATE_CAUSES or each.is_routine_hold
            yield quote(WARNING if is_deliberate else FAULT, each, device.id)
    elif owner and owner.claim and not owner.claim.prepared:
        yield quote(WARNING, holderreasons.owned(device.id, owner), device.id)
    elif status.processes and not owner:
        held = holderreasons.held_by_processes(device.id, status.processes)
        yield quote(WARNING, held, device.id)


def _shared_group(status: DeviceStatus, host: HostFacts) -> Iterator[Finding]:
    """The device's IOMMU group has a member from another card."""
    device = status.device
    state = host.state
    members = state.inventory.members(device)
    if any(providers.provides(member, device) and not member.vfio for member in members):
        return  # no slot and no `bind` would help, and `_unavailable` says what does
    of_other_cards = [
        member
        for member in members
        if not (member.is_bridge or device.same_card(member) or providers.provides(device, member))
    ]
    if status.reason and status.reason.cause is Cause.COMPANION:
        # A GPU's audio is expected to go with its GPU. A selected card that goes with another is
        # one device fewer than the operator counts on.
        is_selected = state.config.resource_for(device)
        if is_selected and any(state.pool_of(other.id) for other in of_other_cards):
            yield quote(WARNING, status.reason, device.id)
    elif status.resource or not device.vfio:
        for other in of_other_cards:
            if not other.vfio:
                yield quote(WARNING, remedies.why_shared(device, other, host), device.id)


def _reserved_memory(status: DeviceStatus, host: HostFacts) -> Iterator[Finding]:
    device = status.device
    if host.details(device).has_rmrr:
        reason = devicereasons.reserved_memory(device)
        yield _warning("rmrr", device, reason.problem, reason.remedy)


def _no_reset(status: DeviceStatus, host: HostFacts) -> Iterator[Finding]:
    """The device cannot be reset, and its resource does not say who may have it after whom."""
    device = status.device
    resource = host.state.config.resource_for(device)
    if resource and (resource.retain_for or resource.reclaim_policy is Policy.REUSE):
        return
    if device.vfio:
        can_reset = kinds.of(device).is_reset(device, host.state.inventory)
    else:
        can_reset = host.details(device).can_reset  # `Device` tells that only on VFIO
    if not can_reset:
        problem = f"{device.id} has no reset method, so one VM's state may reach the next"
        remedy = (
            "it stays with its first namespace until a reboot; name that under `retainFor` in its "
            "resource, or let any namespace follow with `reclaimPolicy: reuse`"
        )
        yield _warning("reset", device, problem, remedy)


def _boot_display(status: DeviceStatus, host: HostFacts) -> Iterator[Finding]:
    """The device is the boot display, and no `allowBootDisplay` says that this is meant."""
    device = status.device
    if host.details(device).boot_display and (reason := bootdisplay.why_kept(device, host.state)):
        yield _warning("boot-display", device, reason.problem, reason.remedy)


def _framebuffer(status: DeviceStatus, host: HostFacts) -> Iterator[Finding]:
    """The firmware's framebuffer lies in the card's memory."""
    device = status.device
    if name := host.platform.framebuffers.get(device.id):
        reason = devicereasons.framebuffer(device.id, name)
        severity = FAULT if device.vfio else WARNING  # a bind may yet evict it
        yield Finding(severity, "framebuffer", reason.problem, reason.remedy, device.id)


def _behind_vmd(status: DeviceStatus, host: HostFacts) -> Iterator[Finding]:
    device = status.device
    if providers.is_behind_vmd(device):
        yield _warning(
            "vmd",
            device,
            f"{device.id} is behind Intel VMD, "
            "and KubeVirt cannot take an address whose first part has five digits",
            "turn VMD off in the firmware, which gives the device an ordinary address",
        )


def _pf_of(device: Device, host: HostFacts) -> Device | None:
    """The PF, if the device is a VF."""
    if device.mdev or not device.parent:
        return None
    return host.state.inventory.devices.get(device.parent)


def _pf_on_vfio(status: DeviceStatus, host: HostFacts) -> Iterator[Finding]:
    device = status.device
    pf = _pf_of(device, host)
    if pf and pf.vfio:
        yield _warning(
            "vf-token",
            device,
            f"the PF {pf.id} is itself on VFIO, "
            "so its VFs open only with a VF token, which KubeVirt lacks",
            f"{run(f'unbind {pf.id}')}, and have its own driver make the VFs, "
            "as `prepare.vfs` does",
        )


def _pf_down(status: DeviceStatus, host: HostFacts) -> Iterator[Finding]:
    device = status.device
    pf = _pf_of(device, host)
    if not pf or not device.vfio:
        return
    for name in host.details(pf).interfaces_down:
        problem = f"{device.id} has no link, since its PF's interface {name} is down"
        remedy = f"run `{shlex.join(['ip', 'link', 'set', 'dev', name, 'up'])}`"
        remedy += " on the node, or bring it up in the node's network configuration"
        yield _warning("pf-down", device, problem, remedy)


def _no_iommu_mode(status: DeviceStatus, host: HostFacts) -> Iterator[Finding]:
    device = status.device
    group = host.state.inventory.group_of(device)
    if group and group.no_iommu and status.resource and status.resource.allow_no_iommu:
        yield _warning(
            "no-iommu-mode",
            device,
            f"{device.id} is offered in no-IOMMU mode: "
            "its pod can reach all of the host's memory, and no VM can use it",
            "turn the IOMMU on, and take `allowNoIommu` out",
        )


_DeviceCheck = Callable[[DeviceStatus, HostFacts], Iterator[Finding]]

CHECKS: tuple[_DeviceCheck, ...] = (
    _unavailable,
    _shared_group,
    _reserved_memory,
    _no_reset,
    _boot_display,
    _framebuffer,
    _behind_vmd,
    _pf_on_vfio,
    _pf_down,
    _no_iommu_mode,
)
"""The checks of a PCI function or a mediated device, in the order of their findings."""
USB_CHECKS: tuple[_DeviceCheck, ...] = (_unavailable,)
_FINDING_FAULTS = _unavailable, _framebuffer
"""The checks whose findings can be faults. Only these reach the metrics."""
