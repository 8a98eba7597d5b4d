"""A world of two or three drives of one model, their bays, two tenants and the host.

The world knows what the plugin cannot: which drive is where, who may read what is on it, and
whether anybody has agreed to its erase. Its promises are in `check`, and at the end of the events
that have one of their own.

The manual names four things that the plugin cannot see. They are left out of the world here:

1. A drive that is taken out while the node is off is not written elsewhere: `move_while_off`.
2. No stranger takes a drive's place while the node is off, unless serials tell: `_boot`.
3. Of two drives with one serial, the second is not read unless the first shows it too: `read`.
4. A retained drive stays its namespace's, whoever else writes to it: `_written_by_others`.
"""

from functools import cached_property, partial
from itertools import combinations

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core.devices.device import Device, Usb
from deviceplugin.core.pods.owners import Owner
from deviceplugin.core.pods.processes import Process
from deviceplugin.core.pods.scans import Assignment, Cgroup, PodScan, Presence
from deviceplugin.core.retention import (
    erasing,
    evidence,
    loans,
    orders,
    standing,
    updates,
)
from deviceplugin.core.retention.evidence import DiskUse
from deviceplugin.core.retention.loans import PodListing
from deviceplugin.core.retention.orders import Action
from deviceplugin.core.retention.records import DataState, NodeRecords
from deviceplugin.core.retention.states import Happening, Tenant, Trigger
from deviceplugin.core.retention.visits import Users
from deviceplugin.core.selection.resources import Config, Policy, Resource
from tests.worlds.plugin import TENANTS, Plugin, inventory

EVERYBODY, NOBODY = frozenset(TENANTS), frozenset()
MODEL = "144d:a808"


class Setting(Struct, frozen=True):
    """What stays the same throughout one world."""

    serials: tuple[str | None, ...]
    """One for each drive. None is never read, and an empty one is read as none."""
    kind: str = "nvme"
    """Or "usb", whose serials always show, or "hba", whose data stays in its bay."""
    watches: bool = False
    """Whether `prepare --watch` runs."""
    by_claim: bool = False
    kept_for: str | None = None
    """`retainFor`, on a resource that names each bay."""
    has_intruders: bool = False
    """Whether pods get to drives without the gate."""
    has_late_requests: bool = False
    old_release: object = None
    """The modules of 0.3.0, for rollbacks."""


class Drive(Struct, frozen=True):
    serial: str | None
    bay: int | None
    readers: frozenset[str] = NOBODY
    """The namespaces that may see what is on it. With everybody, it is as good as blank."""
    is_unclaimed: bool = True
    """It holds nothing that we have promised to keep, so `reuse` or `retainFor` may hand it out."""
    consent: str | None = None
    """To its erase: "lent" while the borrower lives, and then "due"; or "ordered", or "begun"."""
    borrower: str | None = None
    is_known: bool = False
    """Whether the plugin has seen it."""
    is_read: bool = False
    was_ever_read: bool = False
    inode: int = 0


class Pod(Struct, frozen=True):
    """The last pod of a bay, as the ledger keeps it."""

    uid: str
    namespace: str
    instance: str
    claim: str | None
    phase: str = "running"
    """Then "paused" with an empty cgroup, "rebooted" until kubelet has synced, or "ended"."""

    @property
    def tenant(self):
        return Tenant(self.uid, f"{self.namespace}/{self.uid}", claim=self.claim)


class Request(Struct, frozen=True):
    """An order to erase, on its way to the node."""

    order: orders.Order
    seen: standing.Standing
    bay: int
    drive: int
    is_stale: bool = False


class World(Struct, frozen=True, dict=True):
    setting: Setting
    drives: tuple[Drive, ...]
    pods: tuple[Pod | None, ...]
    policy: Policy = Policy.RETAIN
    stored: NodeRecords = NodeRecords()
    boot: int = 0
    counter: int = 10
    """For inodes and UIDs."""
    have_shown_one_serial: bool = False
    request: Request | None = None

    # What the plugin sees

    def address(self, bay):
        return f"1-{bay + 1}" if self.setting.kind == "usb" else f"0000:0{bay + 1}:00.0"

    def _device(self, drive):
        address, serial = self.address(drive.bay), drive.serial if drive.is_read else None
        if self.setting.kind == "usb":
            place, node = f"pci0000:00/14.0/usb0-{drive.bay + 1}", (f"/dev/bus/usb/{address}", 1)
            usb = Usb(MODEL, 1, drive.inode, place, "", has_storage=True, numbers=(node,))
            return Device(address, serial=serial, inode=drive.inode, kind="usb", usb=usb)
        return Device(
            address,
            MODEL,
            pci_class="010700" if self.setting.kind == "hba" else "010802",
            upstream=("pci0000:00", f"0000:00:0{drive.bay + 1}.0"),
            serial=serial,
            inode=drive.inode,
            driver="vfio-pci",
            vfio=True,
            group=drive.bay + 1,
        )

    @cached_property
    def host(self):
        return inventory([self._device(self.drives[i]) for i in self.in_bay.values()], self.boot)

    @cached_property
    def config(self):
        bays = frozenset(map(self.address, range(len(self.pods))))
        selector = {"usbPort" if self.setting.kind == "usb" else "address": bays}
        keys = {"reclaim_policy": self.policy, "retain_for": self.setting.kept_for}
        return Config((Resource("a.io/drive", (selector,), **keys),))

    @cached_property
    def owners(self):
        found = []
        for bay, pod in enumerate(self.pods):
            if pod:
                i = self.address(bay)
                known = {"name": pod.tenant.name, "instances": {i: pod.instance}}
                found.append(Owner(pod.uid, {i: "a.io/drive"}, (i,), **known))
        return found

    @cached_property
    def plugin(self):
        """`serve` after its look, and after it has asked whether the borrowers have ended."""
        look = partial(Plugin, host=self.host, config=self.config, owners=self.owners)
        plugin = look(self.stored, watches=self.setting.watches)
        lent = loans.pod_loans(plugin.records).items()
        if ended := [pod for pod, loan in lent if loans.has_ended(pod, loan, *self._of(pod))]:
            records = loans.with_ended(plugin.records, ended, 0)
            return look(records, watches=self.setting.watches)
        return plugin

    def _of(self, uid):
        """What the cgroups and kubelet say of that pod."""
        pods = [pod for pod in self.pods if pod]
        phase = next((pod.phase for pod in pods if pod.uid == uid), "ended")
        presence = {"running": Presence.POPULATED, "paused": Presence.EMPTY}
        cgroups = {uid: Cgroup(presence.get(phase, Presence.MISSING))}
        checkpoint = tuple(Assignment(pod.uid, "a.io/drive", frozenset()) for pod in pods)
        listed = frozenset(pod.tenant.name for pod in pods if pod.phase in presence)
        is_synced = phase != "rebooted"
        others = {"kube-system/etcd-node", *(["kube-system/proxy-x"] if is_synced else [])}
        listed = listed if is_synced else frozenset()
        return PodScan(cgroups, checkpoint, str(self.boot)), PodListing(
            listed | others, listed, "node"
        )

    # The truth

    @cached_property
    def in_bay(self):
        """The index of the drive in each bay that has one."""
        return dict(sorted((d.bay, i) for i, d in enumerate(self.drives) if d.bay is not None))

    def may_see(self, namespace, drive):
        is_handed_out = self.policy is Policy.REUSE or namespace == self.setting.kept_for
        return namespace in drive.readers or (drive.is_unclaimed and is_handed_out)

    def check(self):
        plugin = self.plugin
        for bay, index in self.in_bay.items():
            drive, address = self.drives[index], self.address(bay)
            for namespace in plugin.admitted(address):
                assert self.may_see(namespace, drive), f"{namespace} may start on another's data"
            if plugin.consent(address):
                assert drive.consent in ("due", "ordered", "begun"), "an erase without consent"
            pod = self.pods[bay]
            is_its_own = pod and drive.readers == {pod.namespace} and not drive.is_unclaimed
            if is_its_own and self._is_on_its_drive(bay) and self._is_plain():
                assert plugin.admits(address, pod.tenant), "an owner cannot restart"
        again = Plugin(plugin.records, self.host, self.config, self.owners).records
        assert again == plugin.records, "a second look changes the records"
        if self.setting.old_release:
            self.setting.old_release.check(self)

    def _is_plain(self):
        return not self.setting.has_intruders

    def _is_on_its_drive(self, bay):
        pod, device = self.pods[bay], self.host.devices.get(self.address(bay))
        is_alive = pod and pod.phase in ("running", "paused")
        return bool(is_alive and device and pod.instance == self.host.instance(device))

    def key(self):
        roles = {pod.uid: bay for bay, pod in enumerate(self.pods) if pod}
        drives = tuple(
            replace(d, inode=0, borrower=d.borrower and roles.get(d.borrower, "ended"))
            for d in self.drives
        )
        pods = []
        for bay, pod in enumerate(self.pods):
            device = self.host.devices.get(self.address(bay))
            is_current = pod and device and pod.instance == self.host.instance(device)
            # An ended pod whose drive has gone is of no more consequence.
            is_history = pod and pod.phase == "ended" and not (is_current or pod.claim)
            pods.append(
                None
                if is_history or not pod
                else (pod.namespace, pod.phase, bool(is_current), bool(pod.claim))
            )
            if is_history:
                del roles[pod.uid]
        request = self.request
        asked = request and (request.bay, request.drive, request.is_stale)
        records = self.plugin.key(roles, request and request.seen)
        return drives, tuple(pods), self.policy, self.have_shown_one_serial, asked, records

    # Events

    def events(self):
        setting, is_nvme = self.setting, self.setting.kind == "nvme"
        idle = [bay for bay in self.in_bay if not self._is_held(bay)]
        for bay, pod in enumerate(self.pods):
            yield from self._events_of_pod(bay, pod) if pod else ()
        for bay, index in self.in_bay.items():
            drive = self.drives[index]
            yield f"pull {bay}", partial(self.pull, bay)
            yield f"pull {bay} while off", partial(self.move_while_off, {index: None})
            if setting.has_intruders and not self._is_running(bay):
                for namespace, how in (("a", "open"), ("b", "open"), ("b", "ungated")):
                    yield (
                        f"{namespace} gets {bay} {how}",
                        partial(self.intrude, namespace, bay, how),
                    )
            if not self._is_running(bay):
                for namespace in TENANTS:
                    yield f"{namespace} starts on {bay}", partial(self.start, namespace, bay)
            if bay not in idle:
                continue
            if drive.serial is not None and not drive.is_read:
                yield f"read {bay}", partial(self.read, bay)
            if not drive.is_known:
                continue  # see `_boot`
            for namespace in TENANTS:
                yield f"retain {bay} for {namespace}", partial(self.retain, bay, namespace)
            yield f"release {bay}", partial(self.order, Action.KEEP_DATA, bay)
            yield f"the host uses {bay}", partial(self.host_uses, bay)
            yield f"unbind {bay}", partial(self.unbind, bay)
            if is_nvme:
                yield f"erase {bay}", partial(self.order, Action.ERASE, bay)
                if setting.has_late_requests and not self.request:
                    yield f"ask to erase {bay}", partial(self.ask, bay)
                if drive.is_read and self.plugin.consent(self.address(bay)):
                    for outcome in "succeeds", "fails", "is cut short":
                        yield f"the erase of {bay} {outcome}", partial(self.erase, bay, outcome)
        yield from self._events_of_bays()
        for policy in Policy:
            if policy is not self.policy and (is_nvme or policy is not Policy.ERASE):
                yield f"edit to {policy}", partial(self.edit, policy)
        if self.request and self.request.bay in idle:
            yield "the request arrives", self.arrive
        if setting.old_release:
            yield "roll back and upgrade again", partial(setting.old_release.round_trip, self)

    def _is_running(self, bay):
        return self._is_on_its_drive(bay) and self.pods[bay].phase == "running"

    def _is_held(self, bay):
        """As the gate sees it, for which a pod with an empty cgroup is gone."""
        return self._is_running(bay) or bool(self.pods[bay] and self.pods[bay].claim)

    def _events_of_pod(self, bay, pod):
        if pod.phase == "running":
            yield f"the pod of {bay} pauses", partial(self._with_pod, bay, phase="paused")
        if pod.phase in ("paused", "rebooted") and bay in self.in_bay:
            yield f"the pod of {bay} returns", partial(self._enter, pod, bay)
        if pod.phase != "ended":
            yield f"the pod of {bay} ends", partial(self.end, bay)
        elif pod.claim:
            yield f"the claim of {bay} is released", partial(self.release_claim, bay)

    def _events_of_bays(self):
        yield "reboot", self.reboot
        for one, other in combinations(range(len(self.pods)), 2):
            pairs = (one, other), (other, one)
            if moves := {self.in_bay[old]: new for old, new in pairs if old in self.in_bay}:
                yield f"swap {one} and {other} while off", partial(self.move_while_off, moves)
        for index in (i for i, drive in enumerate(self.drives) if drive.bay is None):
            for bay in range(len(self.pods)):
                moves = {index: bay}
                if bay in self.in_bay:
                    moves[self.in_bay[bay]] = None
                else:
                    yield f"insert drive {index} at {bay}", partial(self.insert, index, bay)
                yield f"put drive {index} at {bay} while off", partial(self.move_while_off, moves)
            yield f"forget drive {index}", partial(self.forget, index)

    def _next(self, **changes):
        return replace(self, **{"stored": self.plugin.records, **changes})

    def _with_drive(self, index, drive, **changes):
        drives = (*self.drives[:index], drive, *self.drives[index + 1 :])
        return self._next(drives=drives, **changes)

    def _with_pod(self, bay, pod=None, **fields):
        pod = replace(pod or self.pods[bay], **fields)
        return self._next(pods=(*self.pods[:bay], pod, *self.pods[bay + 1 :]))

    def _request_after_change_of(self, index):
        is_about_it = self.request and self.request.drive == index
        return replace(self.request, is_stale=True) if is_about_it else self.request

    def start(self, namespace, bay):
        last, claim = self.pods[bay], None
        if last and last.claim:  # only the claim's next pod can come
            if last.namespace != namespace or last.phase != "ended":
                return None
            claim = last.claim
        elif self.setting.by_claim:
            claim = f"claim-{self.counter}"
        return self._enter(Pod(f"pod-{self.counter}", namespace, "", claim), bay)

    def _enter(self, pod, bay):
        address, index = self.address(bay), self.in_bay[bay]
        is_kept_off = self.setting.kept_for not in (None, pod.namespace)
        if is_kept_off or not self.plugin.admits(address, pod.tenant):
            return None
        drive = self.drives[index]
        assert self.may_see(pod.namespace, drive) or not self._is_plain(), (
            "a start on another's data"
        )
        world = self._next(stored=self.plugin.after_gate(address, pod.tenant))
        return world.having_run(pod, bay, may_borrow=True)

    def having_run(self, pod, bay, *, may_borrow):
        """The world once that pod has written to the drive, and is the bay's owner."""
        index, last = self.in_bay[bay], self.pods[bay]
        drive, borrower = self.drives[index], pod.claim or pod.uid
        is_blank = drive.readers == EVERYBODY
        borrows = may_borrow and self.policy is Policy.ERASE and is_blank
        is_lent = borrows or (drive.borrower == borrower and drive.consent == "lent")
        drive = replace(
            drive,
            readers=frozenset([pod.namespace]) if self.may_see(pod.namespace, drive) else NOBODY,
            is_unclaimed=self.policy is Policy.REUSE and (drive.is_unclaimed or is_blank),
            consent="lent" if is_lent else None,
            borrower=borrower if is_lent else None,
        )
        drives = [drive if i == index else each for i, each in enumerate(self.drives)]
        if last and last.uid != pod.uid and not last.claim:
            drives = [_after_end_of(last.uid, each) for each in drives]
        instance = self.host.instance(self.host.devices[self.address(bay)])
        pod = replace(pod, instance=instance, phase="running")
        is_restart = last and (last.uid, last.instance) == (pod.uid, instance)
        is_news = not (is_restart or drive.is_unclaimed or (last and last.uid == pod.uid))
        return replace(
            self,
            drives=tuple(drives),
            pods=(*self.pods[:bay], pod, *self.pods[bay + 1 :]),
            counter=self.counter + 1,
            request=self._request_after_change_of(index) if is_news else self.request,
        )

    def intrude(self, namespace, bay, how):
        """A pod runs without the gate, or has the drive open while it waits there."""
        pod = Pod(f"pod-{self.counter}", namespace, "", None)
        if how == "ungated":
            drive = self.drives[self.in_bay[bay]]
            if drive.is_unclaimed and drive.readers != EVERYBODY:
                # An owner keeps a drive that was new, as when moving over from another plugin.
                drive = replace(drive, readers=frozenset([namespace]))
            world = self._with_drive(self.in_bay[bay], drive)
            return world.having_run(pod, bay, may_borrow=False)
        if self.plugin.standings[self.address(bay)].is_open:
            return None
        process = Process(7, 1, "qemu", pod.uid)
        users = Users(
            self.owners, [pod.uid], {self.address(bay): (process,)}, {pod.uid: pod.tenant.name}
        )
        seen = Plugin(self.plugin.records, self.host, self.config, users=users).records
        after = self._next(stored=seen).having_run(pod, bay, may_borrow=True)
        # It is deleted before it has passed, so it is nobody's owner.
        drives = tuple(_after_end_of(pod.uid, each) for each in after.drives)
        last = self.pods[bay]
        pods = (*self.pods[:bay], last and replace(last, phase="ended"), *self.pods[bay + 1 :])
        return replace(after, drives=drives, pods=pods)

    def end(self, bay):
        drives = tuple(_after_end_of(self.pods[bay].uid, each) for each in self.drives)
        world = replace(self._with_pod(bay, phase="ended"), drives=drives)
        for address, before in self.plugin.standings.items():
            if before.retention.state is DataState.LENT and not self.setting.by_claim:
                is_its = before.retention.pod == self.pods[bay].uid
                assert not is_its or world.plugin.consent(address), "a loan outlasts its pod"
        return world

    def release_claim(self, bay):
        claim = self.pods[bay].claim
        drives = tuple(_after_end_of(claim, each) for each in self.drives)
        stored = loans.with_ended(self.plugin.records, [claim], 0)
        return replace(self._with_pod(bay, claim=None), drives=drives, stored=stored)

    def read(self, bay):
        index = self.in_bay[bay]
        drive = replace(self.drives[index], is_read=True, was_ever_read=True, is_known=True)
        twins = [d for i, d in enumerate(self.drives) if i != index and d.serial == drive.serial]
        together = self.have_shown_one_serial or any(twin.is_read for twin in twins)
        if drive.serial and not together and any(twin.was_ever_read for twin in twins):
            return None
        return self._with_drive(index, drive, have_shown_one_serial=together)

    def plugged(self, drive, bay, inode, *, is_noticed=True):
        is_read = self.setting.kind == "usb" and bay is not None
        is_known = drive.is_known or is_read or (bay is not None and is_noticed)
        return replace(drive, bay=bay, inode=inode, is_read=is_read, is_known=is_known)

    def _written_by_others(self, bay):
        """The drive in that bay, once the host or another machine has written to it."""
        drive, seen = self.drives[self.in_bay[bay]], self.plugin.standings[self.address(bay)]
        readers = drive.readers
        if readers == EVERYBODY:
            is_retained = seen.retention.state is DataState.RETAINED  # by a guess
            readers = frozenset([seen.retention.namespace]) if is_retained else NOBODY
        return replace(drive, readers=readers, consent=None, borrower=None)

    def pull(self, bay):
        index, stays_in_bay = self.in_bay[bay], self.setting.kind == "hba"
        drive = self.drives[index] if stays_in_bay else self._written_by_others(bay)
        return self._with_drive(index, self.plugged(drive, None, 0))

    def insert(self, index, bay):
        if self.setting.kind == "hba" and index != bay:
            return None  # see `move_while_off`
        drive = self.plugged(self.drives[index], bay, self.counter)
        return self._with_drive(index, drive, counter=self.counter + 1)

    def move_while_off(self, moves):
        if self.setting.kind == "hba" and any(bay not in (None, i) for i, bay in moves.items()):
            # Here a "drive" is what is behind a bay's cables, and only the cards trade places.
            return self._boot(self.drives) if len(moves) == 2 else None
        drives = [replace(d, bay=moves.get(i, d.bay)) for i, d in enumerate(self.drives)]
        return self._boot(drives)

    def _boot(self, drives):
        records = self.plugin.records
        has_stranger = any(d.bay is not None and not d.is_known for d in drives)
        has_vacancy = len(records.records) > sum(d.bay is not None and d.is_known for d in drives)
        is_swap = has_stranger and has_vacancy and self.setting.kind != "hba"
        if is_swap:
            own = [each for each in records.records if each.whereabouts != "guessed"]
            is_read_first = self.setting.watches or self.setting.kind == "usb"
            if not (is_read_first and all(map(records.has_telling_serial, own))):
                return None
            # The stranger stays unknown until it is read, and no person speaks for it meanwhile.
            # An order about its neighbour can still make it use up an absent drive's record.
            drives = [replace(d, is_unclaimed=True) if d.bay is None else d for d in drives]
        drives = [self.plugged(d, d.bay, 1 + (d.bay or 0), is_noticed=not is_swap) for d in drives]
        pods = tuple(
            replace(pod, phase="rebooted") if pod and pod.phase != "ended" else pod
            for pod in self.pods
        )
        return self._next(drives=tuple(drives), pods=pods, boot=self.boot + 1)

    def reboot(self):
        """A plain one, which must cost nothing where the plugin can tell that it was one."""
        after, before = self._boot(self.drives), self.plugin
        if after is None:
            return None
        records = before.records.records
        is_settled = all(each.whereabouts != "guessed" for each in records)
        if is_settled and all(before.records.has_telling_serial(r) for r in records if r.is_here):
            read = after
            for bay in self.in_bay:
                read = read and (read if self.setting.kind == "usb" else read.read(bay))
            for address in self.host.devices if read else ():
                assert read.plugin.state(address) is before.state(address), "a reboot has cost"
        whose = {(each.retention.state, each.retention.namespace) for each in records}
        if len(whose) == 1 and (only := whose.pop())[0] is DataState.RETAINED:
            for address in () if self.setting.watches else self.host.devices:
                assert only[1] in after.plugin.admitted(address), "a reboot withholds a homelab"
        return after

    def edit(self, policy):
        def edited(drive):
            if policy is not Policy.ERASE and drive.consent in ("lent", "due"):
                drive = replace(drive, consent=None, borrower=None)
            is_given_up = policy is Policy.REUSE and drive.readers == EVERYBODY
            return replace(drive, is_unclaimed=drive.is_unclaimed or is_given_up)

        return self._next(policy=policy, drives=tuple(map(edited, self.drives)))

    def host_uses(self, bay):
        index, device = self.in_bay[bay], self.host.devices[self.address(bay)]
        stored = evidence.with_host_use(self.plugin.records, device, DiskUse("mounted"), 0)
        return self._with_drive(index, self._written_by_others(bay), stored=stored)

    def unbind(self, bay):
        """The host may then write to a free drive unseen."""
        index, device = self.in_bay[bay], self.host.devices[self.address(bay)]
        if (drive := self.drives[index]).readers != EVERYBODY or drive.consent:
            return None
        stored = updates.with_event(self.plugin.records, device, Happening(Trigger.GIVEN_BACK))
        return self._with_drive(index, self._written_by_others(bay), stored=stored)

    def retain(self, bay, namespace):
        after = self.order(Action.RETAIN, bay, namespace)
        assert after.plugin.admitted(self.address(bay)) == {namespace}, "`retain` is no remedy"
        return after

    def order(self, action, bay, namespace=None):
        after = self._carry_out(self.plugin.order(action, self.address(bay), namespace), bay)
        drive = self.drives[self.in_bay[bay]]
        if action is Action.KEEP_DATA and (drive.is_read or self.policy is not Policy.ERASE):
            assert after.plugin.admitted(self.address(bay)) == EVERYBODY, "`release` is no remedy"
        return after

    def _carry_out(self, order, bay):
        address, index = self.address(bay), self.in_bay[bay]
        if (stored := self.plugin.after_order(order, address)) is None:
            return None
        readers = {Action.RETAIN: frozenset([order.namespace]), Action.KEEP_DATA: EVERYBODY}
        drives = list(self.drives)
        drives[index] = replace(
            drives[index],
            readers=readers.get(order.action, NOBODY),
            is_unclaimed=order.action is Action.KEEP_DATA and self.policy is Policy.REUSE,
            consent="ordered" if order.action is Action.ERASE else None,
            borrower=None,
        )
        if self.plugin.standings[address].leftovers:
            # The person has agreed that no absent drive is behind those records.
            drives = [_forgotten(each) if each.bay is None else each for each in drives]
        request = self._request_after_change_of(index)
        return self._next(drives=tuple(drives), stored=stored, request=request)

    def forget(self, index):
        """By its serial, or else by the ID of the only absent record."""
        drive, records = self.drives[index], self.plugin.records
        absent = list(standing.absent_devices(records, self.host))
        is_only = sum(each.bay is None and each.is_known for each in self.drives) == 1
        is_unique = self.setting.serials.count(drive.serial) == 1
        named = orders.absent_by_name(absent, drive.serial) if drive.serial and is_unique else []
        by_id = is_only and len(absent) == 1 and not records.has_telling_serial(absent[0])
        if not drive.is_known or not (named or by_id):
            return None
        stored = orders.forgotten(records, (named or absent)[0].standing.record)
        return self._with_drive(index, _forgotten(drive), stored=stored)

    def ask(self, bay):
        address = self.address(bay)
        if not self.drives[self.in_bay[bay]].is_read:
            return None
        order, seen = self.plugin.order(Action.ERASE, address), self.plugin.standings[address]
        return self._next(request=Request(order, seen, bay, self.in_bay[bay]))

    def arrive(self):
        request = self.request
        if after := self._carry_out(request.order, request.bay):
            assert self.in_bay[request.bay] == request.drive, "a late request hits another drive"
            assert not request.is_stale, "a late request erases what was written since"
        return replace(after or self._next(), request=None)

    def erase(self, bay, outcome):
        index, address = self.in_bay[bay], self.address(bay)
        consent = self.plugin.consent(address)
        stored = erasing.with_progress(self.plugin.records, consent, "begun")
        drive = replace(self.drives[index], readers=NOBODY, consent="begun", borrower=None)
        if outcome == "succeeds":
            stored = erasing.with_success(stored, consent, 0)
            is_reused = self.policy is Policy.REUSE
            drive = replace(drive, readers=EVERYBODY, is_unclaimed=is_reused, consent=None)
        elif outcome == "fails":
            stored = erasing.with_failure(stored, consent, "why", 0)
            drive = replace(drive, consent=None)
        after = self._with_drive(index, drive, stored=stored)
        if outcome == "succeeds":
            assert after.plugin.admitted(address) == EVERYBODY, "an erase does not free the drive"
        return after


def _after_end_of(borrower, drive):
    return replace(drive, consent="due", borrower=None) if drive.borrower == borrower else drive


def _forgotten(drive):
    return replace(drive, is_known=False, is_unclaimed=True, consent=None, borrower=None)


def new_node(setting, bays=2):
    """A node at its first boot, with a drive of unknown past in each bay, and any others spare."""
    drives = [Drive(serial, i if i < bays else None) for i, serial in enumerate(setting.serials)]
    empty = World(setting, (), (None,) * bays)
    drives = tuple(empty.plugged(each, each.bay, 1 + i) for i, each in enumerate(drives))
    return replace(empty, drives=drives)


def after(world, *story):
    """The world after the events with these names."""
    for name in story:
        world = dict(world.events())[name]()
    return world
