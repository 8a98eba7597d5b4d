"""Every "no", worded once for logs, RPC errors and the command line."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum

from msgspec import Struct

from deviceplugin.core.devices import Device, Inventory
from deviceplugin.core.names import PROGRAM, USB_PORT
from deviceplugin.core.records import Hold, HoldKind
from deviceplugin.core.usage import Evidence, Owner, Process, RivalClaim


class Cause(StrEnum):
    """A fixed set: these are metric labels and JSON values."""

    NO_IOMMU = "no-iommu"
    NOT_BOUND = "not-bound"
    NOT_SELECTED = "not-selected"
    UNSUPPORTED = "unsupported"
    COMPANION = "companion"
    GONE = "gone"
    UNREADABLE = "unreadable"
    BLOCKED = "blocked"
    NO_NODE = "no-node"
    UNWRITABLE = "unwritable"
    FAULT = "fault"
    QUARANTINED = "quarantined"
    OTHER_PLUGIN = "other-plugin"
    HELD = "held"
    OWNED = "owned"
    BAD_REQUEST = "bad-request"
    IN_USE = "in-use"
    DRAINING = "draining"
    UNIDENTIFIED = "unidentified"
    RETAINED = "retained"
    UNKNOWN_DATA = "unknown-data"
    ERASING = "erasing"
    FAILED_ERASE = "failed-erase"


class Reason(Struct, frozen=True, omit_defaults=True):
    cause: Cause
    problem: str
    remedy: str
    public: tuple[str, str] | None = None
    """Both of those, where they could tell one tenant of another."""
    namespace: str | None = None
    """The one whose pods may read them all the same."""
    is_about_data: bool = False
    """The gate judges this by itself, from the records as they are just then."""

    def told_to(self, namespace: str | None) -> "Reason":
        is_own = namespace is not None and namespace == self.namespace
        return Reason(self.cause, *self.public) if self.public and not is_own else self

    def __str__(self) -> str:
        return f"{self.problem}; {self.remedy}"

    @property
    def is_holder(self) -> bool:
        """A holder is waited for at the gate. Refusing it in Allocate would fail the pod."""
        return self.cause in (Cause.HELD, Cause.OWNED)


class Refused(Exception):
    def __init__(self, *reasons: Reason) -> None:
        super().__init__("; also, ".join(map(str, reasons)))
        self.reasons = reasons


def out_of_service(device_ids: Iterable[str], withheld: Mapping[str, Reason]) -> Reason | None:
    """Why no new pod may have these, other than what the gate waits for."""
    found = filter(None, map(withheld.get, sorted(device_ids)))
    return next(
        (reason for reason in found if not (reason.is_holder or reason.is_about_data)), None
    )


ASK_THE_OPERATOR = "ask the cluster's operator"


def run(arguments: str) -> str:
    return f"run `{PROGRAM} {arguments}`"


def iommu_off(host: Inventory) -> Reason:
    problem = "the IOMMU is off: this host has no IOMMU groups"
    if host.is_vm:
        return Reason(
            Cause.NO_IOMMU,
            f"{problem}, and is itself a virtual machine",
            "have its hypervisor give it a virtual IOMMU (with QEMU, `-device intel-iommu`), add "
            "`intel_iommu=on` to its kernel command line, and reboot; few clouds offer that",
        )
    arguments = "add `{}` to the kernel command line"
    remedy = {
        "GenuineIntel": "enable VT-d in the firmware, "
        + arguments.format("intel_iommu=on iommu=pt"),
        "AuthenticAMD": "enable AMD-Vi (IOMMU) in the firmware, "
        + arguments.format("iommu=pt")
        + " (and take `amd_iommu=off` out of it)",
    }.get(
        host.cpu_vendor or "",
        "enable it in the firmware (VT-d, AMD-Vi or the SMMU), on Intel "
        + arguments.format("intel_iommu=on iommu=pt"),
    )
    return Reason(Cause.NO_IOMMU, problem, f"{remedy}, and reboot")


def no_interrupt_remapping(*, allowed: bool = False) -> Reason:
    outcome = "a VM could send the host any interrupt" if allowed else "no VM can start"
    return Reason(
        Cause.NO_IOMMU,
        f"the IOMMU does not remap interrupts, so {outcome}",
        "take `intremap=off` out of the kernel command line, turn on interrupt remapping or x2APIC "
        "in the firmware (in a VM, `intremap=on` on its virtual IOMMU), and reboot",
    )


def framebuffer(device_id: str, name: str) -> Reason:
    argument = (
        f"video={name}:off" if name in ("efifb", "vesafb") else "initcall_blacklist=sysfb_init"
    )
    return Reason(
        Cause.IN_USE,
        f"the firmware's framebuffer ({name}) lies in the memory of {device_id}, "
        "so a VM cannot map that",
        f"add `{argument}` to the kernel command line, and reboot",
    )


def no_group(device: Device) -> Reason:
    remedy = "check that the firmware puts it behind an IOMMU (`dmesg | grep -i iommu`)"
    return Reason(Cause.NO_IOMMU, f"{device.id} has no IOMMU group", remedy)


def unprotected(device: Device) -> Reason:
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
            f"see `dmesg`, then {run(f'bind {device.id}')}",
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
        "use the VFs, or remove them with "
        f"`echo 0 > /sys/bus/pci/devices/{device.id}/sriov_numvfs`",
    )


def no_sriov(device: Device) -> Reason:
    remedy = "enable SR-IOV in the firmware of the host and of the card, if the card has it"
    return Reason(Cause.UNSUPPORTED, f"{device.id} shows no SR-IOV, so it can have no VFs", remedy)


def not_pci(device: Device, device_api: str) -> Reason:
    problem = f"{device.id} is a {device_api} device, not vfio-pci"
    return Reason(Cause.UNSUPPORTED, problem, "use a plugin made for that kind of device")


def not_selected(device: Device) -> Reason:
    identity = f"{device.id} ({device.model})" if device.model else device.id
    problem = f"no resource on this node selects {identity}"
    return Reason(Cause.NOT_SELECTED, problem, "add a selector for it to the configuration")


def unidentified(device: Device, resource: str, key: str) -> Reason:
    reading = f"{run(f'selftest {device.id}')} or `prepare`, which read it"
    unknown, remedy = {
        "serial": ("its serial", reading if device.vfio else "wait for its driver to show that"),
        "parent": ("its PF's interface", "name the PF by its address, or the VF by its `path`"),
        "vgpuType": ("its profile's name", f"select the profile by its number, {device.vgpu_type}"),
    }[key]
    problem = f"cannot tell whether {resource} means {device.id}, since {unknown} is not known"
    return Reason(Cause.UNIDENTIFIED, problem, remedy)


def companion(device: Device, head: str) -> Reason:
    return Reason(
        Cause.COMPANION,
        f"{device.id} shares IOMMU group {device.group} with {head}, and goes wherever that goes",
        "to ask for each by itself, set `unit: function` and the same `api` on their resources",
    )


def shared(device: Device, other: Device) -> Reason:
    return Reason(
        Cause.IN_USE,
        f"{device.id} shares IOMMU group {device.group} with the unrelated device {other.id} "
        f"({other.pci_id}, driver {other.driver or 'none'}), and a VM can only have both",
        f"move one to another slot, or give up both: {run(f'bind {device.id} {other.id}')}",
    )


def gone(device_id: str) -> Reason:
    remedy = "plug it in again, or run `echo 1 > /sys/bus/pci/rescan`"
    if USB_PORT.fullmatch(device_id):
        remedy = "plug it in again; a VM that had it then needs a restart"
    return Reason(Cause.GONE, f"{device_id} is gone from the host", remedy)


def replugged(device_id: str) -> Reason:
    problem = f"{device_id} has been replugged, or its node rebooted, so its pod has lost it"
    return Reason(Cause.GONE, problem, "the VM needs a restart, which gives it a new pod")


def no_such_device(device_id: str) -> Reason:
    return Reason(Cause.GONE, f"this host has no device {device_id}", run("list --all"))


def replaced(now: Device, resource: str) -> Reason:
    profile = f" with vGPU type {now.vgpu_type}" if now.vgpu_type else ""
    problem = f"{now.id} is now a {now.model}{profile}, which {resource} does not select"
    return Reason(Cause.GONE, problem, "put the device back, or change the configuration")


def unreadable(device: Device, member: Device) -> Reason:
    problem = f"{member.id} cannot be read ({member.problem})"
    if member.id != device.id:
        problem = f"{device.id} is in IOMMU group {device.group}, whose member {problem}"
    return Reason(
        Cause.UNREADABLE, problem, "it is offered again once that can be read; see `dmesg`"
    )


def blocked(device: Device, blockers: Sequence[Device]) -> Reason:
    found = " and ".join(f"{member.id} is on driver {member.driver}" for member in blockers)
    steps = [
        f"run `echo {member.id} > /sys/bus/pci/devices/{member.id}/driver/unbind`"
        if member.is_bridge
        else f"unbind {member.id} from its driver"
        for member in blockers
        if member.is_bridge or not member.pci_id
    ]
    if endpoints := [member.id for member in blockers if member.pci_id and not member.is_bridge]:
        steps.append(run(f"bind {' '.join(endpoints)}"))
    problem = f"IOMMU group {device.group} of {device.id} is not viable: {found}"
    return Reason(Cause.BLOCKED, problem, ", then ".join(steps))


def no_node(device: Device, node: str) -> Reason:
    remedy = "check that the node's /dev/vfio is mounted here, or bind the device again"
    return Reason(Cause.NO_NODE, f"{device.id} needs {node}, which does not exist", remedy)


def no_cdev(device: Device) -> Reason:
    problem = f"{device.id} has no node in /dev/vfio/devices"
    remedy = "use a kernel with CONFIG_VFIO_DEVICE_CDEV, or set `interface: auto`"
    return Reason(Cause.NO_NODE, problem, remedy)


def unwritable(what: str, error: object) -> Reason:
    remedy = "make room there, or make it writable; no restart is needed"
    return Reason(Cause.UNWRITABLE, f"cannot write {what} ({error})", remedy)


def exists(path: str) -> Reason:
    return Reason(Cause.IN_USE, f"{path} exists", "choose another name, or give --force")


def unreadable_state(path: str, error: object) -> Reason:
    remedy = "it is left as it is: repair it, or move it away to start afresh"
    return Reason(Cause.UNREADABLE, f"cannot read the state file {path} ({error})", remedy)


def damaged_state(path: str, copy: str, error: object) -> Reason:
    problem = f"cannot read the state file {path} ({error}), so its copy stands in"
    remedy = f"nothing is lost; to mend it, run `{shlex.join(['cp', copy, path])}`"
    return Reason(Cause.UNREADABLE, problem, remedy)


def on_hold(hold: Hold) -> Reason:
    device, clear = hold.device, run(f"quarantine --clear {hold.device}")
    match hold.kind:
        case HoldKind.QUARANTINE:
            public = f"{device} is quarantined", ASK_THE_OPERATOR
            return Reason(Cause.QUARANTINED, f"{public[0]}: {hold.reason}", clear, public)
        case HoldKind.FAULT:
            remedy = f"see `dmesg`; once it is repaired, {clear}"
            return Reason(Cause.FAULT, f"{device} {hold.reason}", remedy)
        case _:
            problem = f"{device} is kept from new pods, since `{hold.by}` has to change it"
            remedy = "that happens once no pod has it"
            return Reason(Cause.DRAINING, f"{problem} ({hold.reason})", remedy)


def being_changed(device_ids: Iterable[str]) -> Reason:
    problem = f"`prepare`, `bind` or `selftest` is at work on {', '.join(device_ids)}"
    return Reason(Cause.HELD, problem, "it is free when that has ended")


def changed_since(device_id: str) -> Reason:
    problem = f"{device_id} has changed since this was asked for"
    return Reason(Cause.BAD_REQUEST, problem, "look at it again, and ask anew")


def excluded(device: Device, member: Device, resource: str) -> Reason:
    return Reason(
        Cause.IN_USE,
        f"{device.id} can only be bound together with {member.id}, which {resource} excludes",
        f"take {member.id} out of `exclude`, or exclude both",
    )


def other_plugin(device_id: str, resource: str) -> Reason:
    problem = f"another plugin offers {device_id} as {resource}"
    return Reason(
        Cause.OTHER_PLUGIN, problem, "stop that plugin, or exclude the device from one of the two"
    )


def granted_elsewhere(device_id: str, resource: str) -> Reason:
    problem = f"kubelet has given {device_id} to a pod as {resource}"
    return Reason(Cause.OWNED, problem, "it is free when that pod is gone")


def claimed_elsewhere(device_id: str, claim: RivalClaim) -> Reason:
    what = f"has the IOMMU group of {device_id} from the DRA driver {claim.driver}"
    remedy, namespace = "it is free when that pod is gone", claim.pod.partition("/")[0]
    public = f"another pod {what}", remedy
    return Reason(Cause.OWNED, f"pod {claim.pod} {what}", remedy, public, namespace)


def owned(device_id: str, owner: Owner) -> Reason:
    cause, problem = Cause.OWNED, f"{unit_name(device_id)} belongs to {owner}"
    if owner.claim and owner.claim.consumers:
        cause, remedy = Cause.HELD, "it is free when that entry has left the claim's reservedFor"
    elif owner.claim:
        remedy = "it is free when that pod and its claim have let go"
    else:
        problem += f", which got it as {', '.join(sorted(set(owner.given.values())))}"
        remedy = "it is free when that pod's last process has ended"
    public = f"{unit_name(device_id)} belongs to another pod", "it is free when that has let go"
    return Reason(cause, problem, remedy, public, owner.namespace)


def unit_name(device_id: str) -> str:
    return f"the {'USB device' if USB_PORT.fullmatch(device_id) else 'IOMMU group of'} {device_id}"


def held(device_id: str, processes: Sequence[Process]) -> Reason:
    who = ", ".join(map(str, processes[:3]))
    if len(processes) > 3:
        who += f" and {len(processes) - 3} more"
    public = None
    if any(process.pod for process in processes):
        public = (
            f"{device_id} is in use by a process of another pod",
            "it is free when that has ended",
        )
    if processes[0].evidence is Evidence.ENABLED:
        problem = f"{device_id} is open, by a process that `handoffGuard: pods` cannot see"
        return Reason(Cause.HELD, problem, f"{run('status')} as root on the node to see which")
    if processes[0].evidence is Evidence.UNREADABLE:
        problem = f"{device_id} is in use, perhaps by {who}, whose open files cannot be read"
        return Reason(
            Cause.HELD,
            problem,
            "end whatever uses it; `doctor` names any right that we lack",
            public,
        )
    problem = f"{unit_name(device_id)} is held by {who}"
    return Reason(Cause.HELD, problem, "it is free when that process closes it or exits", public)


def could_not_tell(device_ids: Iterable[str], why: object) -> Reason:
    problem = f"cannot tell whether {', '.join(device_ids)} is free: {why}"
    return Reason(Cause.HELD, problem, "kubelet will ask again")


def unknown_id(device_id: str, resource: str) -> Reason:
    problem = f"{device_id[:80]!r} is not a device of {resource}"
    return Reason(Cause.BAD_REQUEST, problem, f"{run('list')} to see those that are")


def repeated_id(device_id: str) -> Reason:
    problem = f"{device_id} is repeated within one container's request"
    return Reason(Cause.BAD_REQUEST, problem, "ask for each device once")


def stale_grant(device_ids: Iterable[str], nodes: Iterable[str]) -> Reason:
    return Reason(
        Cause.BAD_REQUEST,
        f"kubelet replays an old grant of {', '.join(device_ids)} with {', '.join(nodes)}, "
        "which may now be another device's, as IOMMU groups have been renumbered",
        "re-create the pod (`cdi: true` avoids this)",
    )


def superseded(device_ids: Iterable[str]) -> Reason:
    problem = f"{', '.join(device_ids)} was allocated again while this pod waited for it"
    return Reason(Cause.BAD_REQUEST, problem, "if the pod still exists, kubelet will ask again")


def not_in_checkpoint(device_ids: Iterable[str]) -> Reason:
    problem = f"kubelet's checkpoint no longer gives {', '.join(device_ids)} to the pod that asks"
    return Reason(Cause.BAD_REQUEST, problem, "if the pod still exists, kubelet will ask again")


def no_cgroup(who: str, *, by_processes: bool) -> Reason:
    outcome = "goes by open files alone" if by_processes else "lets it have no device"
    return Reason(
        Cause.UNREADABLE,
        f"the hand-off guard finds no cgroup for {who}, so it could not tell when that pod is "
        f"gone, and {outcome}",
        "check that kubelet has `cgroupsPerQOS: true`, that its checkpoint can be read, and that "
        "the node's /sys/fs/cgroup is mounted here"
        + ("" if by_processes else "; or use `handoffGuard: true`"),
    )


def last_good_config(error: object) -> Reason:
    problem = "keeping the last good configuration: " + "; ".join(str(error).split("\n"))
    return Reason(Cause.UNREADABLE, problem, "correct the file, which needs no restart")
