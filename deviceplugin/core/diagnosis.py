"""`doctor`'s checks. What decides whether a device is offered is not repeated here, only quoted."""

from collections.abc import Iterator
from enum import StrEnum

from msgspec import Struct

from deviceplugin.core import binding, reasons
from deviceplugin.core.devices import Device, Inventory
from deviceplugin.core.picture import Picture, Standing
from deviceplugin.core.reasons import Cause, Reason, run
from deviceplugin.core.resources import Resource, Selector, picks
from deviceplugin.core.survey import Survey, Traits

_USUAL_CLASSES = ("03", "12", "02", "0108")
"""Displays, accelerators, NICs and NVMe drives, in the order in which people look for them."""
_DELIBERATE = (Cause.HELD, Cause.OWNED, Cause.QUARANTINED, Cause.NOT_SELECTED)


class Severity(StrEnum):
    FAULT = "fault"
    WARNING = "warning"


class Finding(Struct, frozen=True):
    severity: Severity
    check: str
    problem: str
    remedy: str
    device: str | None = None


def _quote(severity: Severity, reason: Reason, device: str | None = None) -> Finding:
    return Finding(severity, reason.cause, reason.problem, reason.remedy, device)


def candidates(inventory: Inventory) -> list[Device]:
    """Devices of the kinds that are usually passed through, but that are not bound."""
    unbound = [d for d in inventory.devices.values() if not (d.vfio or d.has_vfs)]
    return [d for prefix in _USUAL_CLASSES for d in unbound if d.pci_class.startswith(prefix)]


def why_empty(picture: Picture) -> Reason:
    inventory = picture.inventory
    if not inventory.devices:
        problem = "sysfs shows no PCI device"
        return Reason(Cause.GONE, problem, "check that --host-root is where the host's sys/ is")
    if not inventory.groups:
        return reasons.iommu_off(inventory.cpu_vendor)
    problem = "no device is bound to vfio-pci"
    if not picture.config.serve_all:
        problem += ", and no resource on this node selects one"
    examples = (f"{run(f'bind {d.id}')} ({d.pci_id})" for d in candidates(inventory))
    remedy = f"{run('list --all --tree')} to choose one, then {next(examples, run('bind ADDRESS'))}"
    return Reason(Cause.NOT_BOUND, problem, remedy)


def examine(picture: Picture, survey: Survey, traits: Traits) -> list[Finding]:
    inventory = picture.inventory
    standings = [picture.standing(d) for d in inventory.devices.values() if picture.concerns(d)]
    found = list(_host(picture, survey, traits))
    if inventory.groups:
        if not standings:
            found.append(_quote(Severity.WARNING, why_empty(picture)))
        for standing in standings:
            found += _standing(standing, inventory)
            found += _hardware(standing.device, inventory, traits)
    for resource in picture.config.resources:
        for selector in resource.selectors:
            found += _selector(resource, selector, inventory)
    # A group's members share their troubles; each is said once.
    return list({(each.problem, each.remedy): each for each in found}.values())


def _host(picture: Picture, survey: Survey, traits: Traits) -> Iterator[Finding]:
    if not picture.inventory.groups:
        yield _quote(Severity.FAULT, why_empty(picture))
    if not (traits.vfio_pci_loaded or any(d.vfio for d in picture.inventory.devices.values())):
        remedy = (
            "run `modprobe vfio-pci`, and for later boots "
            "`echo vfio-pci > /etc/modules-load.d/vfio-pci.conf`"
        )
        yield Finding(Severity.FAULT, "module", "the driver vfio-pci is not loaded", remedy)
    if not survey.has_kubelet:
        problem = f"kubelet's socket {survey.kubelet_socket} is missing"
        remedy = "run `systemctl start kubelet`, or say where it is with --kubelet-dir"
        yield Finding(Severity.FAULT, "kubelet", problem, remedy)
    elif survey.granted is None:
        problem = "neither kubelet's checkpoint nor its PodResources can be read"
        yield Finding(Severity.WARNING, "kubelet", problem, "run as root, while kubelet runs")
    for reason in survey.unseen:
        yield _quote(Severity.WARNING, reason)


def _standing(standing: Standing, inventory: Inventory) -> Iterator[Finding]:
    device, reason = standing.device, standing.reason
    if reason and reason.cause is not Cause.COMPANION and (device.vfio or not device.has_vfs):
        severity = Severity.WARNING if reason.cause in _DELIBERATE else Severity.FAULT
        yield _quote(severity, reason, device.id)
    elif standing.owner and standing.owner.claim and not standing.owner.claim.prepared:
        yield _quote(Severity.WARNING, reasons.owned(device.id, standing.owner), device.id)
    elif standing.processes and not standing.owner:
        yield _quote(Severity.WARNING, reasons.held(device.id, standing.processes), device.id)
    if standing.resource or not device.vfio:
        for other in binding.unrelated(device, inventory):
            yield _quote(Severity.WARNING, binding.shared(device, other), device.id)


def _hardware(device: Device, inventory: Inventory, traits: Traits) -> Iterator[Finding]:
    def warning(check: str, problem: str, remedy: str) -> Finding:
        return Finding(Severity.WARNING, check, problem, remedy, device.id)

    if device.group in traits.groups_with_rmrr:
        yield warning(
            "rmrr",
            f"the firmware reserves memory for IOMMU group {device.group} of {device.id} "
            "(RMRR), so the kernel may refuse to give it to a VM",
            f"see `cat /sys/kernel/iommu_groups/{device.group}/reserved_regions`; turn off the "
            "firmware's monitoring of that slot, or update the firmware",
        )
    if device.id in traits.without_reset:
        yield warning(
            "reset",
            f"{device.id} has no reset method, so one VM's state may reach the next",
            "give it only to VMs that trust each other, or reboot between them",
        )
    if device.id in traits.boot_displays:
        yield warning(
            "boot-display",
            f"{device.id} is the boot display: on vfio-pci the host loses its console",
            "make another card primary in the firmware, or accept it: "
            + run(f"bind --force {device.id}"),
        )
    if not device.mdev and device.id.index(":") > 4:
        yield warning(
            "vmd",
            f"{device.id} is behind Intel VMD, "
            "and KubeVirt cannot take an address with so long a domain",
            "turn VMD off in the firmware, which gives the device an ordinary address",
        )
    parent = inventory.devices.get(device.parent or "")
    if parent and parent.vfio and not device.mdev:
        yield warning(
            "vf-token",
            f"the PF {parent.id} is itself on VFIO, "
            "so its VFs open only with a VF token, which KubeVirt lacks",
            run(f"unbind {parent.id}") + " with its VFs removed, and make them again",
        )


def _selector(resource: Resource, selector: Selector, inventory: Inventory) -> Iterator[Finding]:
    wanted = "; ".join(
        f"{key}: {', '.join(sorted(values)[:8])}" for key, values in selector.items()
    )
    model = {key: selector[key] for key in ("id", "vendor", "device") if key in selector}
    addressed = map(inventory.devices.get, sorted(selector.get("address", ())))
    impostors = [d for d in addressed if d and not d.mdev and not picks(model, d)]
    for device in impostors:
        problem = f"{resource.name} expects {wanted}, but {device.id} is a {device.pci_id}"
        remedy = f"addresses shift when cards are added: {run('list --all')}, and correct it"
        yield Finding(Severity.FAULT, "other-model", problem, remedy, device.id)
    if not impostors and not any(picks(selector, d) for d in inventory.devices.values()):
        problem = f"a selector of {resource.name} matches nothing on this node ({wanted})"
        remedy = f"{run('list --all')} and correct it, or keep the resource to other `nodes`"
        yield Finding(Severity.WARNING, "no-match", problem, remedy)
