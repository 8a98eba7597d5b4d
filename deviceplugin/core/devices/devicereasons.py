"""Each "no" that is about the host, or about how a device is wired and bound."""

from collections.abc import Iterable, Sequence

from deviceplugin.core import names
from deviceplugin.core.devices import providers
from deviceplugin.core.devices.device import IOMMUFD_NODE, Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.reasons import Cause, Reason, run


def iommu_off(host: Inventory) -> Reason:
    """The host has no IOMMU groups. The remedy depends on its processor."""
    problem = "the IOMMU is off: this host has no IOMMU groups"
    if host.is_vm:
        return Reason(
            Cause.NO_IOMMU,
            f"{problem}, and is itself a virtual machine",
            "have its hypervisor give it a virtual IOMMU (with QEMU, `-device intel-iommu`), add "
            "`intel_iommu=on` to its kernel command line, and reboot; few clouds offer that",
        )
    for_intel = "add `intel_iommu=on iommu=pt` to the kernel command line"
    if host.cpu_vendor == "GenuineIntel":
        remedy = f"enable VT-d in the firmware, {for_intel}"
    elif host.cpu_vendor == "AuthenticAMD":
        remedy = (
            "enable AMD-Vi (IOMMU) in the firmware, add `iommu=pt` to the kernel command line "
            "(and take `amd_iommu=off` out of it)"
        )
    else:
        remedy = f"enable it in the firmware (VT-d, AMD-Vi or the SMMU), on Intel {for_intel}"
    return Reason(Cause.NO_IOMMU, problem, f"{remedy}, and reboot")


def reserved_memory(device: Device) -> Reason:
    problem = (
        f"the firmware reserves memory for IOMMU group {device.group} of {device.id} (RMRR), "
        "so the kernel may refuse to give it to a VM"
    )
    remedy = "turn off the firmware's monitoring of that slot, or update the firmware, and reboot"
    return Reason(Cause.UNSUPPORTED, problem, remedy)


def no_interrupt_remapping(*, allowed: bool = False) -> Reason:
    """The IOMMU does not remap interrupts. `allowed` is VFIO's `allow_unsafe_interrupts`."""
    outcome = "a VM could send the host any interrupt" if allowed else "no VM can start"
    return Reason(
        Cause.NO_IOMMU,
        f"the IOMMU does not remap interrupts, so {outcome}",
        "take `intremap=off` out of the kernel command line, turn on interrupt remapping or x2APIC "
        "in the firmware (in a VM, `intremap=on` on its virtual IOMMU), and reboot",
    )


def framebuffer(device_id: str, name: str) -> Reason:
    """The firmware's framebuffer, which /proc/iomem calls `name`, occupies a BAR of the device.

    Only `doctor` and `selftest` report this. The device is still bound and offered.
    """
    if name in ("efifb", "vesafb"):
        argument = f"video={name}:off"
    else:
        argument = "initcall_blacklist=sysfb_init"
    return Reason(
        Cause.IN_USE,
        f"the firmware's framebuffer ({name}) lies in the memory of {device_id}, "
        "so a VM cannot map that",
        f"add `{argument}` to the kernel command line, and reboot",
    )


def no_group(device: Device) -> Reason:
    remedy = (
        "turn on the IOMMU for its slot in the firmware, take any option that exempts it (such as "
        "`intel_iommu=igfx_off`) out of the kernel command line, and reboot"
    )
    return Reason(Cause.NO_IOMMU, f"{device.id} has no IOMMU group", remedy)


def unprotected(device: Device) -> Reason:
    """The device is in no-IOMMU mode, and its resource does not allow that."""
    return Reason(
        Cause.NO_IOMMU,
        f"{device.id} is in no-IOMMU mode, where a pod could reach all of the host's memory",
        "turn the IOMMU on, or accept that with `allowNoIommu: true` on its resource",
    )


def not_bound(device: Device) -> Reason:
    now = f"is on driver {device.driver}" if device.driver else "has no driver"
    if device.override and "vfio" in device.override:
        return Reason(
            Cause.NOT_BOUND,
            f"{device.id} {now}: its driver_override says {device.override}, but the bind failed",
            f"mend what `dmesg` says of it, then {run(f'bind {device.id}')}",
        )
    problem = f"{device.id} {now}, so it is not bound to vfio-pci"
    return Reason(Cause.NOT_BOUND, problem, run(f"bind {device.id}"))


def no_vgpu_profile(device: Device) -> Reason:
    file = f"/sys/bus/pci/devices/{device.id}/nvidia/current_vgpu_type"
    remedy = f"declare one under `prepare.create`, or write its number to {file}"
    return Reason(Cause.NOT_BOUND, f"{device.id} has no vGPU profile (its type is 0)", remedy)


def bridge(device: Device) -> Reason:
    problem = f"{device.id} is a bridge, which VFIO cannot pass"
    return Reason(Cause.UNSUPPORTED, problem, "pass the devices behind it")


def has_vfs(device: Device) -> Reason:
    return Reason(
        Cause.UNSUPPORTED,
        f"{device.id} is a PF with VFs (an SR-IOV card in use), and whoever has it controls them",
        "use the VFs, or remove them: write "
        f'`prepare: {{vfs: {{"{device.id}": 0}}}}` in its resource, or run '
        f"`echo 0 > /sys/bus/pci/devices/{device.id}/sriov_numvfs`",
    )


def no_sriov(device: Device) -> Reason:
    remedy = "enable SR-IOV in the firmware of the host and of the card, if the card has it"
    return Reason(Cause.UNSUPPORTED, f"{device.id} shows no SR-IOV, so it can have no VFs", remedy)


def not_pci(device: Device, device_api: str) -> Reason:
    problem = f"{device.id} is a {device_api} device, not vfio-pci"
    remedy = "leave it out of every resource, and use a plugin made for that kind of device"
    return Reason(Cause.UNSUPPORTED, problem, remedy)


def not_selected(device: Device) -> Reason:
    identity = f"{device.id} ({device.model})" if device.model else device.id
    problem = f"no resource on this node selects {identity}"
    return Reason(Cause.NOT_SELECTED, problem, "add a selector for it to the configuration")


def unidentified(device: Device, resource: str, key: str) -> Reason:
    """The resource selects or excludes by `key`, and the device does not show that just now."""
    unknown, remedy = {
        "serial": ("its serial", _remedy_for_unread_serial(device)),
        "parent": ("its PF's interface", "name the PF by its address, or the VF by its `path`"),
        "vgpuType": ("its profile's name", f"select the profile by its number, {device.vgpu_type}"),
    }[key]
    problem = f"cannot tell whether {resource} means {device.id}, since {unknown} is not known"
    return Reason(Cause.UNIDENTIFIED, problem, remedy)


def _remedy_for_unread_serial(device: Device) -> str:
    selftest = run(f"selftest {device.id}")
    if device.vfio:
        return f"{selftest} or `prepare`, which read it"
    if device.usb or (device.is_nvme and device.driver == "nvme"):
        return "wait for its driver to show that"
    # No other driver shows a drive's serial, and a card shows none while it sleeps.
    return f"name it by its `path` instead, which is {device.path}"


def companion(device: Device, head: str) -> Reason:
    """The device is not offered by itself, since `head` is offered for its whole group."""
    return Reason(
        Cause.COMPANION,
        f"{device.id} shares IOMMU group {device.group} with {head}, and goes wherever that goes",
        "to ask for each by itself, set `unit: function` and the same `api` on their resources",
    )


def shared(device: Device, other: Device, to_bind: Sequence[str]) -> Reason:
    """The device cannot go to a VM without `other`, which is in its group.

    `to_bind` has every member that would have to be bound. It is empty if the host needs one.
    """
    problem = (
        f"{device.id} shares IOMMU group {device.group} with the unrelated device {other.id} "
        f"({other.pci_id}, driver {other.driver or 'none'}), and a VM can only have both"
    )
    if not to_bind:
        return Reason(Cause.IN_USE, problem, "move one of the two to another slot")
    how_many = "both" if len(to_bind) <= 2 else "all"
    remedy = (
        f"move one to another slot, or give up {how_many}: select them in a resource that has "
        f"`prepare: true`, or {run('bind ' + ' '.join(to_bind))}"
    )
    return Reason(Cause.IN_USE, problem, remedy)


def tied_to_provider(device: Device, provider: Device) -> Reason:
    """The device cannot be passed, since the function that provides it is in the way."""
    if provider.id == device.parent:
        problem = (
            f"{device.id} shares IOMMU group {device.group} with its PF {provider.id}, "
            "and would vanish if that left its driver"
        )
        remedy = "move the card to a slot whose port has ACS, which gives each VF its own group"
    else:
        problem = (
            f"{device.id} is behind Intel VMD, and would vanish if the VMD controller "
            f"{provider.id} left its driver, so it cannot be passed by itself"
        )
        remedy = (
            "turn VMD off in the firmware; or, to give one VM all the drives behind it, "
            f"select only {provider.id}"
        )
    return Reason(Cause.BLOCKED, problem, remedy)


def replaced(now: Device, resource: str) -> Reason:
    """Another device, or another vGPU profile, is where the resource had its own."""
    profile = f" with vGPU type {now.vgpu_type}" if now.vgpu_type else ""
    problem = f"{now.id} is now a {now.model}{profile}, which {resource} does not select"
    return Reason(Cause.GONE, problem, "put the device back, or change the configuration")


def unreadable(device: Device, member: Device) -> Reason:
    """A member of the device's unit cannot be read. That member may be the device itself."""
    if card := member.unresponsive:
        cause = Cause.UNRESPONSIVE
        who = member.id if card == member.id else f"{member.id} is made of {card}, which"
        problem = f"{who} does not answer ({member.problem})"
        remedy = "it is offered again once it answers; if `dmesg` shows a hung driver, reboot"
    else:
        cause = Cause.UNREADABLE
        problem = f"{member.id} cannot be read ({member.problem})"
        remedy = "it is offered again once that can be read; if that lasts, reseat the device"
    if member.id != device.id:
        problem = f"{device.id} is in IOMMU group {device.group}, whose member {problem}"
    return Reason(cause, problem, remedy)


def why_unread(devices: Iterable[Device]) -> Reason | None:
    """Why the first of these devices that could not be read afresh is left alone."""
    for device in devices:
        if device.problem:
            return unreadable(device, device)
    return None


def blocked(device: Device, blockers: Sequence[Device]) -> Reason:
    """The device's group cannot be opened while these members are on host drivers."""
    for member in blockers:
        if providers.provides(member, device):
            return tied_to_provider(device, member)
    found = " and ".join(f"{member.id} is on driver {member.driver}" for member in blockers)
    problem = f"IOMMU group {device.group} of {device.id} is not viable: {found}"
    if not_on_pci := [member for member in blockers if not member.pci_id]:  # `bind` takes none
        first = not_on_pci[0]
        remedy = f"unbind {first.id} from {first.driver}, or keep that driver from loading at boot"
    else:
        # A bridge cannot be named, but a `bind` of any device in its group takes its driver away.
        endpoints = [member.id for member in blockers if not member.is_bridge]
        remedy = run(f"bind {' '.join(endpoints or [device.id])}")
    return Reason(Cause.BLOCKED, problem, remedy)


def no_node(device: Device, node: str) -> Reason:
    if node == IOMMUFD_NODE:
        remedy = "load the module iommufd and mount its node here, or set `interface: auto`"
    else:
        remedy = "mount the node's /dev/vfio here; if the node itself lacks that file, reboot it"
    return Reason(Cause.NO_NODE, f"{device.id} needs {node}, which does not exist", remedy)


def no_cdev(device: Device) -> Reason:
    problem = f"{device.id} has no node in /dev/vfio/devices"
    remedy = "use a kernel with CONFIG_VFIO_DEVICE_CDEV, or set `interface: auto`"
    return Reason(Cause.NO_NODE, problem, remedy)


def gone(device_id: str) -> Reason:
    remedy = (
        "plug it in again, or run `echo 1 > /sys/bus/pci/rescan` on the node or in the container "
        "`prepare`"
    )
    if names.is_usb_port(device_id):
        remedy = "plug it in again; a VM that had it then needs a restart"
    elif names.UUID.fullmatch(device_id):
        remedy = "make it again with the tool that made it, or declare it under `prepare.create`"
    return Reason(Cause.GONE, f"{device_id} is gone from the host", remedy)


def replugged(device_id: str) -> Reason:
    problem = f"{device_id} has been replugged, or its node rebooted, so its pod has lost it"
    return Reason(Cause.GONE, problem, "the VM needs a restart, which gives it a new pod")


def no_such_device(device_id: str) -> Reason:
    remedy = f"{run('list --all')}, and name one that it shows"
    return Reason(Cause.GONE, f"this host has no device {device_id}", remedy)


def excluded(device: Device, member: Device, resource: str) -> Reason:
    """The device cannot be bound, since the resource excludes a member of its group."""
    return Reason(
        Cause.IN_USE,
        f"{device.id} can only be bound together with {member.id}, which {resource} excludes",
        f"take {member.id} out of `exclude`, or exclude both",
    )
