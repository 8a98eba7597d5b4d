"""`doctor`'s checks. What decides whether a device is offered is not repeated here, only quoted."""

from collections.abc import Iterator
from enum import StrEnum

from msgspec import Struct

from deviceplugin.core import reasons
from deviceplugin.core.devices import Device, Inventory
from deviceplugin.core.hostfacts import DeviceDetails, HostFacts
from deviceplugin.core.nodestate import DeviceStatus, NodeState
from deviceplugin.core.reasons import Cause, Reason, run
from deviceplugin.core.resources import Guard, Resource, Selector, picks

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


def why_empty(state: NodeState) -> Reason:
    inventory = state.inventory
    if not inventory.devices:
        problem = "sysfs shows no PCI device"
        return Reason(Cause.GONE, problem, "check that --host-root is where the host's sys/ is")
    if not inventory.groups:
        return reasons.iommu_off(inventory.cpu_vendor)
    problem = "no device is bound to vfio-pci"
    if not state.config.serve_all:
        problem += ", and no resource on this node selects one"
    examples = (f"{run(f'bind {d.id}')} ({d.pci_id})" for d in candidates(inventory))
    remedy = f"{run('list --all --tree')} to choose one, then {next(examples, run('bind ADDRESS'))}"
    return Reason(Cause.NOT_BOUND, problem, remedy)


def examine(host: HostFacts) -> list[Finding]:
    state, inventory, statuses = host.state, host.state.inventory, host.statuses()
    found = list(_host(host))
    if inventory.groups:
        if not statuses:
            found.append(_quote(Severity.WARNING, why_empty(state)))
        for status in statuses:
            found += _status(status, inventory)
            found += _hardware(status.device, inventory, host.details(status.device))
    for resource in state.config.resources:
        for selector in resource.selectors:
            found += _selector(resource, selector, inventory)
    # A group's members share their troubles; each is said once.
    return list({(each.problem, each.remedy): each for each in found}.values())


def _host(host: HostFacts) -> Iterator[Finding]:
    state, scan = host.state, host.scan
    if not state.inventory.groups:
        yield _quote(Severity.FAULT, why_empty(state))
    if not (host.vfio_pci_loaded or any(d.vfio for d in state.inventory.devices.values())):
        remedy = (
            "run `modprobe vfio-pci`, and for later boots "
            "`echo vfio-pci > /etc/modules-load.d/vfio-pci.conf`"
        )
        yield Finding(Severity.FAULT, "module", "the driver vfio-pci is not loaded", remedy)
    if not scan.has_kubelet:
        problem = f"kubelet's socket {scan.kubelet_socket} is missing"
        remedy = "run `systemctl start kubelet`, or say where it is with --kubelet-dir"
        yield Finding(Severity.FAULT, "kubelet", problem, remedy)
    elif scan.granted is None:
        problem = "neither kubelet's checkpoint nor its PodResources can be read"
        yield Finding(Severity.WARNING, "kubelet", problem, "run as root, while kubelet runs")
    for reason in scan.unseen:
        yield _quote(Severity.WARNING, reason)
    if broken := host.broken_config:
        yield Finding(Severity.FAULT, "config", broken.problem, broken.remedy)
    guards, pods = state.config.guards - {Guard.OFF}, scan.pods
    if guards and (pods.missing or (pods.listed and not pods.seen)):
        by_processes = guards == {Guard.FULL}
        blind = reasons.no_cgroup(
            f"pod {pods.missing[0]}" if pods.missing else "any pod", by_processes=by_processes
        )
        severity = Severity.WARNING if by_processes else Severity.FAULT
        yield Finding(severity, "cgroups", blind.problem, blind.remedy)


def _status(status: DeviceStatus, inventory: Inventory) -> Iterator[Finding]:
    device, reason = status.device, status.reason
    if reason and reason.cause is not Cause.COMPANION and (device.vfio or not device.has_vfs):
        severity = Severity.WARNING if reason.cause in _DELIBERATE else Severity.FAULT
        yield _quote(severity, reason, device.id)
    elif status.owner and status.owner.claim and not status.owner.claim.prepared:
        yield _quote(Severity.WARNING, reasons.owned(device.id, status.owner), device.id)
    elif status.processes and not status.owner:
        yield _quote(Severity.WARNING, reasons.held(device.id, status.processes), device.id)
    if status.resource or not device.vfio:
        for other in inventory.members(device):
            if not (other.is_bridge or device.same_card(other)):
                yield _quote(Severity.WARNING, reasons.shared(device, other), device.id)


def _hardware(device: Device, inventory: Inventory, details: DeviceDetails) -> Iterator[Finding]:
    def warning(check: str, problem: str, remedy: str) -> Finding:
        return Finding(Severity.WARNING, check, problem, remedy, device.id)

    if details.has_rmrr:
        yield warning(
            "rmrr",
            f"the firmware reserves memory for IOMMU group {device.group} of {device.id} "
            "(RMRR), so the kernel may refuse to give it to a VM",
            f"see `cat /sys/kernel/iommu_groups/{device.group}/reserved_regions`; turn off the "
            "firmware's monitoring of that slot, or update the firmware",
        )
    if not details.can_reset:
        yield warning(
            "reset",
            f"{device.id} has no reset method, so one VM's state may reach the next",
            "give it only to VMs that trust each other, or reboot between them",
        )
    if details.boot_display:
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
