"""One look at the host, from which the commands answer and plan."""

from collections.abc import Callable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import reasons
from deviceplugin.core.devices import devicereasons
from deviceplugin.core.devices.device import Device, MdevType
from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.handoff import holderreasons
from deviceplugin.core.offers import vfio
from deviceplugin.core.reasons import Cause, Reason
from deviceplugin.core.retention.assessment import Situation
from deviceplugin.core.retention.visits import Users
from deviceplugin.core.selection.resources import Api
from deviceplugin.core.state.devicenotes import NO_NOTES, DeviceNotes
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.core.state.usage import Usage


class PodCgroups(Struct, frozen=True, rename="camel"):
    """Whether the hand-off guard can see this node's pods."""

    listed: int = 0
    """How many pods kubelet has."""
    seen: int = 0
    missing: tuple[str, ...] = ()
    """Pods at the gate for which there is none."""


class HostUse(Struct, frozen=True):
    """What the host itself does with a device. See `DeviceDetails`."""

    uses: tuple[str, ...] = ()
    clients: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()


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
    host_grants: Mapping[str, str] = {}
    """The pod to which another plugin has granted each device on a host driver."""
    boot_id: str = ""
    host_uses: Mapping[str, HostUse] | None = None
    """In a snapshot only, which has no /proc to tell them from."""
    unguarded: tuple[Reason, ...] = ()
    """As `unseen`, for the rights that the configured guard does without."""
    as_root: bool = False
    preparing: bool | None = None
    """Whether `prepare --watch` is running."""
    holds_unknown: Reason | None = None
    serials: Mapping[str, str] = {}
    excluded: Mapping[str, Identity] = {}
    usb: tuple[Device, ...] = ()
    inodes: Mapping[str, int] = {}
    """These four are in a snapshot only, which has no state directory and other inodes."""
    vgpu_types: Mapping[str, Mapping[int, str]] = {}
    """By model, the profiles that a card listed when it still had room."""
    unresponsive: tuple[str, ...] = ()
    """In a snapshot only: the cards that did not answer."""

    @property
    def kubelet_remedy(self) -> str:
        return "check that kubelet runs, and see its log" if self.as_root else "run as root"


class Platform(Struct, frozen=True):
    """What the kernel shows of the host as a whole."""

    vfio_pci_loaded: bool = True
    remaps_interrupts: bool | None = None
    allows_unsafe_interrupts: bool = False
    framebuffers: Mapping[str, str] = {}
    """For each card in whose memory the firmware's framebuffer lies, the name of that."""
    has_iommu_backend: bool | None = None
    containerd_cdi: str | None = None
    """`true`, `false`, or `unset` where its version decides. None if there is no telling."""


class DeviceDetails(Struct, frozen=True):
    """What `serve` has no use for."""

    boot_display: bool = False
    can_reset: bool = True
    has_rmrr: bool = False
    interfaces: tuple[str, ...] = ()
    interfaces_down: tuple[str, ...] = ()
    host_uses: tuple[str, ...] = ()
    host_doubts: tuple[str, ...] = ()
    """What could not be checked, and counts as a use meanwhile."""
    clients: tuple[str, ...] = ()
    """The processes that have its host driver's nodes open."""
    vfio_driver: str = "vfio-pci"
    total_vfs: int = 0
    creatable_profiles: tuple[tuple[int, str], ...] = ()
    is_known: bool = True
    """False if the device could not be read. The other fields then mean nothing."""


class HostFacts(Struct, frozen=True):
    state: NodeState
    scan: UsageScan
    details: Callable[[Device], DeviceDetails]
    """A function, since they are costly and only a few devices are asked about."""
    models: Mapping[str, str | None] = {}
    platform: Platform = Platform()
    broken_config: Reason | None = None
    mdev_room: Mapping[str, Mapping[MdevType, int]] = {}
    """For each parent of mediated devices, how many more of each type would fit."""
    users: Users = Users()
    """Who has had each device, for the commands that change a record of retention."""
    way_back_outdated: Reason | None = None
    """Set if the notes of `bind` and `prepare` could not be read afresh."""

    @property
    def situation(self) -> Situation:
        return Situation(self.state.inventory, self.state.config, self.state.rules, self.users)

    def notes(self, device_id: str | None) -> DeviceNotes:
        return self.state.usage.notes.get(device_id or "", NO_NOTES)

    def why_unread(self, device: Device) -> Reason | None:
        """Nothing is changed on a card of which a part could not be read: a write might hang, and
        the plan might rest on what is missing."""
        host = self.state.inventory
        card = host.devices.get(host.card_of(device.id), device)
        parts = (device, card, *host.descendants(card.id), *host.behind_controller(card.id))
        if reason := devicereasons.why_unread(parts):
            return reason
        unknown = (each for each in (device, card) if not self.details(each).is_known)
        return devicereasons.why_unread(
            replace(d, problem="a read of its details has failed") for d in unknown
        )

    def why_held(self, device: Device) -> Iterator[Reason]:
        """Also counts its VFs, mdevs and USB devices, which go when it loses its driver."""
        host = self.state.inventory
        if reason := self.why_unread(device):
            yield reason
        for each in (device, *host.descendants(device.id), *host.behind_controller(device.id)):
            yield from self._why_held_through_vfio(each)
            if each.driver and not each.vfio:
                yield from self.why_held_through_driver(each)

    def why_in_use(self, device: Device) -> Iterator[Reason]:
        """As `why_held`, less the pods that have yet to pass the gate, which waits for our lock."""
        state, scan = self.state, self.scan
        pools = filter(None, map(state.pool_of, state.inventory.member_ids(device.id)))
        if not all(p.resource.api is Api.DRA or state.is_gated(p.resource.name) for p in pools):
            return self.why_held(device)
        owners = tuple(
            owner
            for owner in state.usage.owners
            if owner.pod not in state.usage.waiting
            and (not owner.admission or owner.admission.boot_id == scan.boot_id)
        )
        state = replace(state, usage=replace(state.usage, owners=owners))
        scan = replace(scan, granted=scan.granted and {}, unguarded=())
        return replace(self, state=state, scan=scan).why_held(device)

    def why_held_through_driver(self, device: Device) -> Iterator[Reason]:
        if pod := self.scan.host_grants.get(device.id):
            problem = f"kubelet has granted {device.id} to pod {pod}, through another plugin"
            yield Reason(Cause.OWNED, problem, "delete that pod first")
        if clients := self.details(device).clients:
            problem = f"{device.id} is in use through {device.driver} by {', '.join(clients[:5])}"
            yield Reason(Cause.HELD, problem, "end that first")

    def _why_held_through_vfio(self, device: Device) -> Iterator[Reason]:
        inventory, scan, usage = self.state.inventory, self.scan, self.state.usage
        members = inventory.members(device)
        if not any(member.is_passed for member in members):
            return  # whatever is on record, as after a reboot: nobody can have opened this group
        granted = [pod for member in members if (pod := (scan.granted or {}).get(member.id))]
        if not device.is_passed:
            # A pod that still waits for its group to be made whole loses nothing by that.
            opens = not any(map(vfio.blocks_group, members))
            running = (
                o for o in usage.owners if not o.admission or o.admission.boot_id == scan.boot_id
            )
            usage, granted = replace(usage, owners=tuple(running) if opens else ()), []
        if reason := usage.holders.of(device.id, inventory).reason:
            yield reason
        elif granted:
            problem = (
                f"kubelet has granted {holderreasons.unit_name(device.id)} to pod {granted[0]}"
            )
            yield Reason(Cause.OWNED, problem, "delete that pod first")
        else:
            doubt = f"cannot tell whether {device.id} is in use"
            for unseen in (*scan.unseen, *scan.unguarded):
                yield Reason(Cause.HELD, f"{doubt}: {unseen.problem}", unseen.remedy)
            if scan.granted is None and device.is_passed:
                problem = f"{doubt}: kubelet does not say which devices its pods have"
                yield Reason(Cause.HELD, problem, scan.kubelet_remedy)

    def why_host_needs(self, device: Device, *, spare_display: bool = False) -> Iterator[Reason]:
        details = self.details(device)
        if device.has_vfs:
            yield devicereasons.has_vfs(device)
        if any(child.mdev for child in self.state.inventory.children(device.id)):
            problem = (
                f"{device.id} has mediated devices, which would be destroyed if it left its driver"
            )
            yield Reason(Cause.IN_USE, problem, "remove them first, or use `bind --force`")
        for each in self.state.inventory.behind_controller(device.id):
            if resource := self.state.config.resource_for(each):
                problem = f"{device.id} would take the USB device {each.id} from {resource.name}"
                yield Reason(Cause.IN_USE, problem, "select only one of the two")
            elif each.usb and each.usb.host_use:
                problem = f"the host uses {each.id}, behind {device.id}: {each.usb.host_use}"
                yield Reason(Cause.IN_USE, problem, "move that, or use `bind --force`")
        if device.makes_vgpus:
            problem = f"{device.id} is a VF for vGPUs, which has to stay on {device.driver}"
            yield Reason(
                Cause.UNSUPPORTED, problem, "give it a vGPU profile with `prepare.create` instead"
            )
        if details.boot_display and not spare_display:
            remedy = (
                "if the host can do without a console, use `bind --force` or `allowBootDisplay`"
            )
            yield Reason(Cause.IN_USE, f"{device.id} is the boot display", remedy)
        for use in (*details.host_uses, *details.host_doubts):
            problem = f"the host uses {device.id}: {use}"
            yield Reason(Cause.IN_USE, problem, "end that first, or use `bind --force`")

    def why_host_keeps(self, device: Device) -> Iterator[Reason]:
        """For `prepare`. A link that is down or a disk that is unmounted may soon be back."""
        use, details = self.notes(device.id).host_use, self.details(device)
        if use and not (details.host_uses or details.clients):
            problem = f"the host has been seen to use {device.id}: {use}"
            remedy = f"if it can spare that for good, {reasons.run(f'bind {device.id}')}"
            yield Reason(Cause.IN_USE, problem, remedy)
