"""One look at the host, from which the commands answer and plan.

`HostFacts` has the `NodeState` that `serve` has too, and adds what only the commands need: how sure
the list of holders is (`UsageScan`), the kernel's setup (`Platform`), and the costly facts about
single devices (`DeviceDetails`). Its `why_…` methods say why a command must leave a device alone.
"""

from collections.abc import Callable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import reasons
from deviceplugin.core.devices import devicereasons, providers, volumereasons
from deviceplugin.core.devices.device import Device, MdevType
from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.handoff import holderreasons
from deviceplugin.core.offers import vfio
from deviceplugin.core.pods.owners import Owner
from deviceplugin.core.reasons import Cause, Reason
from deviceplugin.core.retention.assessment import Situation
from deviceplugin.core.retention.visits import Users
from deviceplugin.core.selection.resources import Api
from deviceplugin.core.state import bootdisplay, usbcontrollers
from deviceplugin.core.state.devicenotes import NO_NOTES, DeviceNotes
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.core.state.usage import Usage

_MAX_CLIENTS_SHOWN = 5


class PodCgroups(Struct, frozen=True, rename="camel"):
    """Whether the hand-off guard can see this node's pods."""

    listed: int = 0
    """How many pods kubelet has."""
    seen: int = 0
    """How many pods' cgroups we can see."""
    missing: tuple[str, ...] = ()
    """The pods at the gate that have no cgroup."""


class HostUse(Struct, frozen=True):
    """What the host itself does with a device. `DeviceDetails` explains the lists."""

    uses: tuple[str, ...] = ()
    clients: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()
    volumes: tuple[str, ...] = ()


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
    """Whether `serve` has left state files on this node."""
    vanished: Mapping[str, str] = {}
    """The devices that `serve` advertises, but that are gone, each with its resource."""
    last_seen: Mapping[str, Identity] = {}
    """The absent devices that `serve` has ever seen, by the ID that each had."""
    shared_with_kubevirt: tuple[str, ...] = ()
    """Our resources that KubeVirt's own plugin serves under the same name."""
    host_grants: Mapping[str, str] = {}
    """The pod to which another plugin has granted each device on a host driver."""
    boot_id: str = ""
    host_uses: Mapping[str, HostUse] | None = None
    """Set only in a snapshot, which has no /proc to read the host's uses from."""
    unguarded: tuple[Reason, ...] = ()
    """The rights that we lack to see every holder, where the configured guard does without them."""
    as_root: bool = False
    preparing: bool | None = None
    """Whether `prepare --watch` is running."""
    holds_unknown: Reason | None = None
    """Set if a state file with holds could never be read, so that any device may have one."""
    # The next four are set only in a snapshot, which has no state directory and other inodes.
    serials: Mapping[str, str] = {}
    excluded: Mapping[str, Identity] = {}
    usb: tuple[Device, ...] = ()
    inodes: Mapping[str, int] = {}
    vgpu_types: Mapping[str, Mapping[int, str]] = {}
    """The vGPU profiles that each model of card listed when it still had room."""
    mdev_types: Mapping[str, tuple[MdevType, ...]] = {}
    """The types of mediated device that each model of card last listed."""
    unresponsive: tuple[str, ...] = ()
    """The cards that did not answer. Set only in a snapshot."""

    @property
    def kubelet_remedy(self) -> str:
        """What to do when kubelet does not say which devices its pods have."""
        return "check that kubelet runs, and see its log" if self.as_root else "run as root"


class Platform(Struct, frozen=True):
    """What the kernel shows of the host as a whole."""

    vfio_pci_loaded: bool = True
    remaps_interrupts: bool | None = None
    allows_unsafe_interrupts: bool = False
    framebuffers: Mapping[str, str] = {}
    """The name of the firmware's framebuffer, for each card in whose memory one lies."""
    has_iommu_backend: bool | None = None
    """Whether vfio_iommu_type1 or iommufd is loaded. None if the vfio module is not."""
    containerd_cdi: str | None = None
    """containerd's CDI: `true`, `false`, or `unset` if its version decides. None if unknown."""


class DeviceDetails(Struct, frozen=True):
    """The facts about a device that only the commands need, and that `serve` does not scan for."""

    boot_display: bool = False
    can_reset: bool = True
    has_rmrr: bool = False
    """Whether the firmware reserves memory that the device's group must have mapped directly."""
    interfaces: tuple[str, ...] = ()
    interfaces_down: tuple[str, ...] = ()
    host_uses: tuple[str, ...] = ()
    """What the host does with the device, in words."""
    volumes: tuple[str, ...] = ()
    """The LVM volumes and RAID arrays that are active on its disks, the topmost first."""
    host_doubts: tuple[str, ...] = ()
    """What could not be checked, and counts as a use meanwhile."""
    clients: tuple[str, ...] = ()
    """The processes that have the nodes of the device's host driver open."""
    vfio_driver: str = "vfio-pci"
    """The driver that the device would be bound to: vfio-pci, or its variant for this model."""
    total_vfs: int = 0
    creatable_profiles: tuple[tuple[int, str], ...] = ()
    """The number and the name of each vGPU profile that the VF could be given now."""
    is_known: bool = True
    """False if the device could not be read. The other fields then mean nothing."""


class HostFacts(Struct, frozen=True):
    """All that a command knows of the host."""

    state: NodeState
    scan: UsageScan
    details: Callable[[Device], DeviceDetails]
    """Reads a device's details. They are costly, so only the few that are asked for are read."""
    models: Mapping[str, str | None] = {}
    """The name of each device's model, for people to read."""
    platform: Platform = Platform()
    broken_config: Reason | None = None
    mdev_room: Mapping[str, Mapping[MdevType, int]] = {}
    """How many more mediated devices of each type would fit, for each parent."""
    users: Users = Users()
    """Who has had each device, for the commands that change a record of retention."""
    way_back_outdated: Reason | None = None
    """Set if the notes of `bind` and `prepare` could not be read afresh."""

    @property
    def situation(self) -> Situation:
        """These facts, as the rules of retention take them."""
        return Situation(self.state.inventory, self.state.config, self.state.rules, self.users)

    def notes(self, device_id: str | None) -> DeviceNotes:
        return self.state.usage.notes.get(device_id or "", NO_NOTES)

    def why_missing(self, device_id: str) -> Reason:
        """Why a command cannot work on an ID that no device has: it has gone, or never was."""
        is_known = device_id in self.scan.last_seen or device_id in self.scan.vanished
        if is_known or device_id in self.state.usage.holders.owners_by_device:
            return devicereasons.gone(device_id)
        return devicereasons.no_such_device(device_id)

    def why_unread(self, device: Device) -> Reason | None:
        """Why the device's card is left alone, if some part of it could not be read.

        A write to such a card might hang, and the plan might rest on what is missing.
        """
        host = self.state.inventory
        card = host.devices.get(host.card_of(device.id), device)
        parts = (device, card, *host.descendants(card.id), *host.behind_controller(card.id))
        if reason := devicereasons.why_unread(parts):
            return reason
        for part in device, card:
            if not self.details(part).is_known:
                unread = replace(part, problem="a read of its details has failed")
                return devicereasons.unreadable(unread, unread)
        return None

    def why_held(self, device: Device) -> Iterator[Reason]:
        """Each holder of the device, and each doubt about whether it has one.

        Its VFs, mdevs and USB devices count too, since they go when it loses its driver.
        """
        host = self.state.inventory
        if reason := self.why_unread(device):
            yield reason
        for part in (device, *host.descendants(device.id), *host.behind_controller(device.id)):
            yield from self._why_held_through_vfio(part)
            if part.driver and not part.vfio:
                yield from self._why_held_through_driver(part)
        yield from usbcontrollers.why_empty_ports_are_held(device, self.state)

    def why_held_past_gate(self, device: Device) -> Iterator[Reason]:
        """The reasons of `why_held`, less the pods that have yet to pass the gate.

        Those pods cannot start while the caller has the unit's lock, since the gate waits for it.
        """
        if not self._is_behind_gate(device):
            return self.why_held(device)
        usage = self.state.usage
        started = tuple(
            owner for owner in self._owners_of_this_boot() if owner.pod not in usage.waiting
        )
        state = replace(self.state, usage=replace(usage, owners=started))
        # A mere grant no longer counts, but a kubelet that does not answer is still a doubt.
        no_grants: Mapping[str, str] | None = None if self.scan.granted is None else {}
        scan = replace(self.scan, granted=no_grants, unguarded=())
        return replace(self, state=state, scan=scan).why_held(device)

    def _is_behind_gate(self, device: Device) -> bool:
        """Whether every pod that gets a member of the device's unit from us must pass the gate.

        A pod under DRA always must, since NodePrepareResources takes it through the gate.
        """
        state = self.state
        for member in state.inventory.member_ids(device.id):
            pool = state.pool_of(member)
            if pool and pool.resource.api is not Api.DRA and not state.is_gated(pool.resource.name):
                return False
        return True

    def _owners_of_this_boot(self) -> tuple[Owner, ...]:
        """The owners, less the ones that are known to have last passed the gate before a reboot."""
        return tuple(
            owner
            for owner in self.state.usage.owners
            if not owner.admission or owner.admission.boot_id == self.scan.boot_id
        )

    def _why_held_through_driver(self, device: Device) -> Iterator[Reason]:
        """The part of `why_held` for a device on a host driver: a process or pod that has it."""
        if pod := self.scan.host_grants.get(device.id):
            problem = f"kubelet has granted {device.id} to pod {pod}, through another plugin"
            yield Reason(Cause.OWNED, problem, "delete that pod first")
        if clients := self.details(device).clients:
            who = ", ".join(clients[:_MAX_CLIENTS_SHOWN])
            problem = f"{device.id} is in use through {device.driver} by {who}"
            yield Reason(Cause.HELD, problem, "end that first")

    def _why_held_through_vfio(self, device: Device) -> Iterator[Reason]:
        """The holder of the device's unit, or else a pod that has its grant, or else any doubt."""
        host = self.state.inventory
        members = host.members(device)
        if not any(member.can_be_opened for member in members):
            return  # whatever the ledger says, as after a reboot: nobody can have opened this group

        usage = self.state.usage
        if device.can_be_opened:
            pods = self.scan.granted or {}
            granted = [pods[member.id] for member in members if pods.get(member.id)]
        else:
            # A pod that still waits for its group to be made whole loses nothing by a change to
            # this device. Only an owner that may have the group open counts.
            is_blocked = any(map(vfio.blocks_group, members))
            usage = replace(usage, owners=() if is_blocked else self._owners_of_this_boot())
            granted = []

        if reason := usage.holders.of(device.id, host).reason:
            yield reason
        elif granted:
            yield holderreasons.granted(device.id, granted[0])
        else:
            yield from self._why_maybe_held(device)

    def _why_maybe_held(self, device: Device) -> Iterator[Reason]:
        """Each way in which a holder of the device could have escaped this look."""
        scan = self.scan
        doubt = f"cannot tell whether {device.id} is in use"
        for unseen in (*scan.unseen, *scan.unguarded):
            yield Reason(Cause.HELD, f"{doubt}: {unseen.problem}", unseen.remedy)
        if scan.granted is None and device.can_be_opened:
            problem = f"{doubt}: kubelet does not say which devices its pods have"
            yield Reason(Cause.HELD, problem, scan.kubelet_remedy)

    def why_host_needs(self, device: Device, *, spare_display: bool = False) -> Iterator[Reason]:
        """Why the host cannot spare the device. `spare_display` lets the boot display go."""
        details = self.details(device)
        by_force = reasons.run(f"bind --force {_address_to_bind(device)}")
        if device.has_vfs:
            yield devicereasons.has_vfs(device)
        if any(child.mdev for child in self.state.inventory.children(device.id)):
            problem = (
                f"{device.id} has mediated devices, which would be destroyed if it left its driver"
            )
            yield Reason(Cause.IN_USE, problem, f"remove them first, or {by_force}")
        yield from usbcontrollers.why_needed(device, self.state, self.scan.vanished)
        if device.makes_vgpus:
            problem = f"{device.id} is a VF for vGPUs, which has to stay on {device.driver}"
            remedy = "give it a vGPU profile with `prepare.create` instead"
            yield Reason(Cause.UNSUPPORTED, problem, remedy)
        is_console = details.boot_display and not spare_display
        if is_console and (reason := bootdisplay.why_kept(device, self.state)):
            yield reason
        for use in details.host_uses:
            # To end the use is not enough for `prepare`, which remembers it: see `why_host_keeps`.
            bind = reasons.run(f"bind {_address_to_bind(device)}")
            remedy = f"end that first, then {bind}; with `--force`, that takes it as it is"
            if details.volumes and self._may_have_tenants_data(device):
                remedy = (
                    f"{volumereasons.remedy_for_volumes(details.volumes)}, then {bind}; "
                    f"{volumereasons.remedy_against_volumes(device)}"
                )
            yield Reason(Cause.IN_USE, f"the host uses {device.id}: {use}", remedy)
        for doubt in details.host_doubts:
            remedy = f"if that lasts, and you know that the host can spare it, {by_force}"
            yield Reason(Cause.IN_USE, f"the host uses {device.id}: {doubt}", remedy)

    def _may_have_tenants_data(self, device: Device) -> bool:
        """Whether a VM has had the drive, so that its volumes are not the host's own."""
        standing = self.notes(device.id).standing
        return bool(standing and standing.retention.holds_data)

    def why_host_keeps(self, device: Device) -> Iterator[Reason]:
        """Why `prepare` leaves the host a device that it was seen to use, and does not use now.

        A link that is down, or a disk that is unmounted, may soon be back.
        """
        use = self.notes(device.id).host_use
        details = self.details(device)
        if use and not (details.host_uses or details.clients):
            problem = f"the host has been seen to use {device.id}: {use}"
            bind = reasons.run(f"bind {_address_to_bind(device)}")
            yield Reason(Cause.IN_USE, problem, f"if it can spare that for good, {bind}")


def _address_to_bind(device: Device) -> str:
    """What `bind` has to be given to take this device from the host.

    It refuses a drive behind Intel's VMD, which can only go along with the VMD controller.
    """
    return providers.vmd_controller_of(device) or device.id
