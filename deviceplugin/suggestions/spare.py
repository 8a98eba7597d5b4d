"""Sorts a host's devices into those that it can spare for a VM, and those that it needs.

The planner of `prepare` is asked, so nothing is suggested that `prepare` would then refuse.
"""

import json
from collections.abc import Iterator, Mapping

from msgspec import Struct

from deviceplugin.core.devices.device import Device
from deviceplugin.core.offers import usb, vfio
from deviceplugin.core.reasons import Refused
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.doctor.retentionchecks import lasting_selector
from deviceplugin.plans import drivers, pfs
from deviceplugin.suggestions import naming
from deviceplugin.suggestions.naming import Category

_MANAGEMENT_DISPLAYS = ("1a03:", "102b:", "19e5:1711")
"""The displays of servers' management controllers: ASPEED's, Matrox's and HiSilicon's."""


class Passable(Struct, frozen=True):
    """The devices of one IOMMU group that a VM could have, or one USB device."""

    devices: Mapping[Device, Category]
    """The devices, with the one that the others go along with first."""
    only_gpu: Device | None = None
    """The device among them that is the host's only GPU, and has its console."""

    @property
    def first(self) -> Device:
        return next(iter(self.devices))

    @property
    def category(self) -> Category:
        return self.devices[self.first]


def unconfigured(host: HostFacts) -> Iterator[Passable]:
    """What people would pass, of the groups and USB devices that no resource has yet."""
    inventory = host.state.inventory
    only_gpu = _only_gpu(host)
    seen: set[str] = set()
    for device in inventory.devices.values():
        if device.id in seen:
            continue
        members = inventory.members(device)
        seen.update(member.id for member in members)
        if any(_is_configured(member, host) for member in members):
            continue
        found = [(member, naming.category(member, members)) for member in members]
        known = [(member, category) for member, category in found if category]
        if devices := dict(sorted(known, key=lambda each: naming.CATEGORIES.index(each[1]))):
            yield Passable(devices, only_gpu if only_gpu in devices else None)


def _is_configured(device: Device, host: HostFacts) -> bool:
    """Whether a resource has the device, or may. With no configuration, none has.

    A card on demand counts whatever it serves just now, and so does one that is the host's.
    """
    config = host.state.config
    if config.card_goal(device):
        return True
    if config.serve_all:
        return False
    return bool(config.resource_for(device) or config.doubt_about(device))


def _only_gpu(host: HostFacts) -> Device | None:
    """The boot display, if the host has no other GPU. Many a small host runs well without one."""
    devices = host.state.inventory.devices.values()
    gpus = [d for d in devices if naming.category(d, ()) is naming.GPU]
    if len(gpus) != 1 or (gpus[0].pci_id or "").startswith(_MANAGEMENT_DISPLAYS):
        return None
    return gpus[0] if host.details(gpus[0]).boot_display else None


def why_not_spare(passable: Passable, host: HostFacts) -> str | None:
    """Why an entry for these devices would not work, or would take what the host needs."""
    for device in passable.devices:
        if why := why_excluded(device, host) or _why_served_elsewhere(device, host):
            return why
    first = passable.first
    if first.usb:
        return _why_usb_is_needed(first, host)
    if passable.category is naming.VGPU:
        reason = vfio.why_not_passable(first, host.state.inventory)
        return reason.problem if reason else None
    return _why_not_bindable(passable, host) or _why_controller_stays(passable, host)


def why_excluded(device: Device, host: HostFacts) -> str | None:
    """Names the resource whose `exclude` means the device, if there is one."""
    for resource in host.state.config.resources:
        if resource.excludes(device) is not False:
            return f"{resource.name} excludes it"
    return None


def _why_served_elsewhere(device: Device, host: HostFacts) -> str | None:
    name = host.state.usage.rival_offers.get(device.id)
    return f"another plugin offers it as {name}; `init` can import that name" if name else None


def _why_usb_is_needed(device: Device, host: HostFacts) -> str | None:
    inventory = host.state.inventory
    if reason := usb.why_not_offerable(device, inventory):
        return reason.problem
    if device.usb and device.usb.is_keyboard:
        return f"it can type, so it may be the host's keyboard; {_if_wanted(device, host)}"
    controller = inventory.devices.get(device.usb.controller or "") if device.usb else None
    if controller and (resource := host.state.config.resource_for(controller)):
        return f"it goes with its controller {controller.id}, which {resource.name} selects"
    return None


def _why_not_bindable(passable: Passable, host: HostFacts) -> str | None:
    """What would keep `prepare` from binding these devices."""
    for device in passable.devices:
        if not device.vfio and pfs.is_parent(device, host):
            return "it is divided into VFs or vGPUs, or is to be"
    addresses = [device.id for device in passable.devices]
    allowed = [passable.only_gpu.id] if passable.only_gpu else []
    try:
        moves = drivers.plan_bind(addresses, host, allowed_displays=allowed)
    except Refused as refusal:
        # Each is told, or the user would stop a VM only to meet the next.
        return "; ".join(dict.fromkeys(reason.problem for reason in refusal.reasons))
    past_uses = (reason.problem for move in moves for reason in host.why_host_keeps(move.device))
    return next(past_uses, None)


def _why_controller_stays(passable: Passable, host: HostFacts) -> str | None:
    """A USB controller and the devices behind it cannot both be passed. We suggest the devices."""
    for device in passable.devices:
        behind = host.state.inventory.behind_controller(device.id)
        if ports := [each.id for each in behind if naming.category(each, ())]:
            instead = _if_wanted(device, host)
            return f"it would take the USB devices at {', '.join(ports)} along; {instead}"
    return None


def _if_wanted(device: Device, host: HostFacts) -> str:
    selector = json.dumps(lasting_selector(device, host.state.inventory))
    prepare = "" if device.usb else " and `prepare: true`"
    return f"if you want it all the same, add a resource with `selectors: [{selector}]`{prepare}"
