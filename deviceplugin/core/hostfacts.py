"""One look at the host, from which the commands answer and plan."""

from collections.abc import Callable, Iterator, Mapping

from msgspec import Struct

from deviceplugin.core import handoff, reasons
from deviceplugin.core.devices import Device
from deviceplugin.core.nodestate import NodeState
from deviceplugin.core.reasons import Cause, Reason
from deviceplugin.core.usage import Usage


class PodCgroups(Struct, frozen=True, rename="camel"):
    """Whether the hand-off guard can see this node's pods."""

    listed: int = 0
    """How many pods kubelet has."""
    seen: int = 0
    missing: tuple[str, ...] = ()
    """Pods at the gate for which there is none."""


class UsageScan(Struct, frozen=True, rename="camel"):
    """Who has what, and how sure that is. A snapshot stores it, so fields can only be added."""

    usage: Usage
    kubelet_socket: str
    has_kubelet: bool
    unseen: tuple[Reason, ...] = ()
    """What could not be looked at, so that `usage` may be incomplete."""
    granted: Mapping[str, str] | None = {}
    """The pod to which kubelet has granted each device; None if kubelet would not tell."""
    pods: PodCgroups = PodCgroups()
    serving: bool | None = None
    """Whether `serve` is running; None where that cannot be told."""
    has_served: bool = False
    vanished: Mapping[str, str] = {}
    """The devices that `serve` advertises, but that are gone, each with its resource."""
    shared_with_kubevirt: tuple[str, ...] = ()
    """Our resources that KubeVirt's own plugin serves under the same name."""


class Platform(Struct, frozen=True):
    """What the kernel shows of the host as a whole."""

    vfio_pci_loaded: bool = True
    remaps_interrupts: bool | None = None
    allows_unsafe_interrupts: bool = False
    framebuffers: Mapping[str, str] = {}
    """For each card in whose memory the firmware's framebuffer lies, the name of that."""


class DeviceDetails(Struct, frozen=True):
    """What `serve` has no use for."""

    boot_display: bool = False
    can_reset: bool = True
    has_rmrr: bool = False
    interfaces: tuple[str, ...] = ()
    interfaces_down: tuple[str, ...] = ()
    host_uses: tuple[str, ...] = ()
    vfio_driver: str = "vfio-pci"
    before_bind: tuple[str | None, str | None] | None = None
    """The driver and the override that `bind` found."""


class HostFacts(Struct, frozen=True):
    state: NodeState
    scan: UsageScan
    details: Callable[[Device], DeviceDetails]
    """A function, since they are costly and only a few devices are asked about."""
    models: Mapping[str, str | None] = {}
    platform: Platform = Platform()
    broken_config: Reason | None = None

    def why_held(self, device: Device) -> Iterator[Reason]:
        """Also counts its VFs and mediated devices, which go when it loses its driver."""
        inventory, scan = self.state.inventory, self.scan
        for each in (device, *inventory.descendants(device.id)):
            members = inventory.members(each)
            granted = [pod for m in members if (pod := (scan.granted or {}).get(m.id))]
            if reason := handoff.holders(each.id, self.state.usage, inventory).reason:
                yield reason
            elif granted:
                problem = f"kubelet has granted the IOMMU group of {each.id} to pod {granted[0]}"
                yield Reason(Cause.OWNED, problem, "delete that pod first")
            elif any(member.vfio for member in members):
                doubt = f"cannot tell whether {each.id} is in use"
                for unseen in scan.unseen:
                    yield Reason(Cause.HELD, f"{doubt}: {unseen.problem}", unseen.remedy)
                if scan.granted is None:
                    remedy = "run as root, while kubelet runs"
                    yield Reason(Cause.HELD, f"{doubt}: kubelet does not say", remedy)

    def why_host_needs(self, device: Device, *, spare_display: bool = False) -> Iterator[Reason]:
        details = self.details(device)
        if device.has_vfs:
            yield reasons.has_vfs(device)
        if any(child.mdev for child in self.state.inventory.children(device.id)):
            problem = f"{device.id} has mediated devices, which would go with its driver"
            yield Reason(Cause.IN_USE, problem, "remove them first, or use `bind --force`")
        if device.makes_vgpus:
            problem = f"{device.id} is a VF for vGPUs, which has to stay on {device.driver}"
            yield Reason(Cause.UNSUPPORTED, problem, "give it a profile instead")
        if details.boot_display and not spare_display:
            remedy = (
                "if the host can do without a console, use `bind --force` or `allowBootDisplay`"
            )
            yield Reason(Cause.IN_USE, f"{device.id} is the boot display", remedy)
        for use in details.host_uses:
            problem = f"the host uses {device.id}: {use}"
            yield Reason(Cause.IN_USE, problem, "end that first, or use `bind --force`")
