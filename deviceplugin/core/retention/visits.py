"""Pods and processes that have had a device without coming through the gate.

A pod can miss the gate in three ways: it ran under an earlier plugin or release, kubelet
skipped the gate while we were not registered, or Kata opened the device before asking. If the pod
has met no stranger's data, it is recorded as if it had passed. Otherwise the device becomes
unknown. Seeing the same visit a second time changes nothing.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence, Set

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import names
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.pods.owners import Owner
from deviceplugin.core.pods.processes import Evidence, Process, Processes
from deviceplugin.core.retention import (
    entry,
    guessing,
    standing,
    states,
    updates,
)
from deviceplugin.core.retention.policies import ReclaimRules
from deviceplugin.core.retention.records import (
    DataState,
    Doubt,
    NodeRecords,
    Retention,
    Standing,
)
from deviceplugin.core.retention.standing import StandingReader
from deviceplugin.core.retention.states import Happening, Tenant, Trigger

PROBES = re.compile(r"udev|blkid")
"""Matches the programs that probe each new disk for a moment. That is no use by the host."""


class Users(Struct, frozen=True):
    """Who has had each device, whether or not they came through the gate."""

    owners: Sequence[Owner] = ()
    """The last owner of each device, whether or not it is gone."""
    waiting: Collection[str] = ()
    """The pods that have a grant, and have yet to pass the gate."""
    processes: Processes = {}
    pod_names: Mapping[str, str] = {}
    """The `namespace/name` of each pod, by its UID."""

    def of(self, device_ids: Set[str]) -> "Users":
        """The users of these devices only."""
        owners = [owner for owner in self.owners if not device_ids.isdisjoint(owner.members)]
        opened = device_ids & self.processes.keys()
        processes = {device_id: self.processes[device_id] for device_id in opened}
        pods = {owner.pod for owner in owners}
        for found in processes.values():
            pods.update(process.pod for process in found if process.pod)
        pod_names = {pod: self.pod_names[pod] for pod in pods & self.pod_names.keys()}
        return Users(owners, pods.intersection(self.waiting), processes, pod_names)


class Visit(Struct, frozen=True):
    """A pod that is seen to have had a device."""

    tenant: Tenant
    is_owner: bool = False
    """False if the pod only has the device open, as under Kata while it waits at the gate."""


def with_users(
    node: NodeRecords, host: Inventory, rules: ReclaimRules, users: Users, now: float
) -> NodeRecords:
    """The records with the pods and host processes that have had a device without the gate."""
    standings = StandingReader(node, host, rules).all()
    guarded = {device_id for device_id in standings if not standings[device_id].is_open}
    # A free drive that we do not offer stops being free all the same if a pod gets to it.
    guarded.update(
        drive.id for drive in host.storage if standings[drive.id].retention.state is DataState.FREE
    )
    for device_id, visit in _visits(guarded, host, users):
        if visit.tenant.pod not in standings[device_id].retention.accounted:
            node = _with_visit(node, host.devices[device_id], host, rules, visit, now)
    for device_id in standings.keys() & users.processes.keys():
        for process in filter(_is_a_user, users.processes[device_id]):
            if process.pod is None:
                used = Happening(Trigger.HOST_USED, now, detail=f"{process} had it open")
                node = updates.with_event(node, host.devices[device_id], used)
    return node


def _is_a_user(process: Process) -> bool:
    """Whether the process is seen to have the device open, and may write to it."""
    is_harmless = process.command in names.OWN_COMMANDS or PROBES.search(process.command)
    return process.evidence is Evidence.OPEN and not is_harmless


def _visits(device_ids: Set[str], host: Inventory, users: Users) -> Iterator[tuple[str, Visit]]:
    """Each pod that is seen to have had one of these devices, with the device's ID."""
    seen = set()
    for owner in users.owners:
        if device_ids.isdisjoint(owner.members) or not _has_run(owner, users):
            continue
        tenant = Tenant(owner.pod, None if owner.presumed else owner.name)
        for device_id in sorted(device_ids & set(owner.members)):
            instance = host.instance(host.devices[device_id])
            # With another instance, the pod had another device at this address.
            if owner.instances.get(device_id, instance) == instance:
                seen.add((device_id, owner.pod))
                yield device_id, Visit(tenant, is_owner=True)
    for device_id in sorted(device_ids & users.processes.keys()):
        processes = filter(_is_a_user, users.processes[device_id])
        for pod in sorted({process.pod for process in processes if process.pod}):
            if (device_id, pod) not in seen:
                yield device_id, Visit(Tenant(pod, users.pod_names.get(pod)))


def _has_run(owner: Owner, users: Users) -> bool:
    """Whether an owner may have used its devices.

    A pod that kubelet merely lists may be a stranger that still waits at the gate.
    """
    if owner.pod in users.waiting:
        return False
    if not owner.adopted:
        return True
    openers = (process for member in owner.members for process in users.processes.get(member, ()))
    # A process that cannot be seen has the PID 0, and may be the pod's.
    return any(process.pod == owner.pod or not process.pid for process in openers)


def _with_visit(
    node: NodeRecords,
    device: Device,
    host: Inventory,
    rules: ReclaimRules,
    visit: Visit,
    now: float,
) -> NodeRecords:
    """The records after one pod's visit to one device."""
    before = StandingReader(node, host, rules).of(device)
    if not before.record:
        return node  # it cannot be read just now, and is withheld meanwhile
    after = _after_visit(before, device, host, rules, visit, now)
    if after.state is DataState.UNKNOWN and standing.is_passed_whole(device):
        node = _with_children_doubted(node, device, visit, now)
    # A parent's standing may show the visit already, while its own record does not.
    is_stored = states.gist(after) == states.gist(node.retention_of(device))
    if after == before.retention and is_stored:
        return updates.settle_unless_agreed(node, device, after)
    return updates.with_retention(node, device, host, after)


def _with_children_doubted(
    node: NodeRecords, parent: Device, visit: Visit, now: float
) -> NodeRecords:
    """Doubts the children of a PF or a USB controller, since its stranger could write to them."""
    stranger = Happening(Trigger.DOUBTED, now, visit.tenant.namespace, doubt=Doubt.STRANGER)

    def doubted(child: Retention) -> Retention:
        is_spared = child.state is DataState.NEW or _is_noted_already(child, visit)
        return child if is_spared else states.after(child, stranger)

    if (own := node.of(parent)) and own.vfs:
        node = guessing.settle(node, parent.id)
        vfs = {index: doubted(child) for index, child in own.vfs.items()}
        node = node.with_records([replace(node.by_address[parent.id], vfs=vfs)])
    return node.with_records(
        disk.map_parts(doubted) for disk in standing.usb_children(node, parent)
    )


def _after_visit(
    before: Standing, device: Device, host: Inventory, rules: ReclaimRules, visit: Visit, now: float
) -> Retention:
    """The device's retention after a visit: as if the pod had passed the gate, or unknown."""
    retention, tenant, rule = before.retention, visit.tenant, rules.get(device.id)
    if retention.unless_named and retention.detail == tenant.pod:
        # This pod made the device unknown for want of a namespace. With one, it is judged anew.
        if not tenant.namespace:
            return retention
        retention = replace(retention.unless_named, changes=retention.changes)

    if _has_met_no_strangers_data(retention, before.kept_for, visit):
        # An owner that came without the gate has agreed to no erase. One that waits there will.
        may_borrow = not visit.is_owner
        return entry.retention_after_start(
            tenant, device, host, retention, rule, now, may_borrow=may_borrow
        )

    if _is_noted_already(retention, visit):
        return retention
    stranger = Happening(
        Trigger.STRANGER_SEEN,
        now,
        namespace=tenant.namespace,
        pod=tenant.pod if visit.is_owner else None,
        accounts_for=[tenant.pod] if visit.is_owner and tenant.namespace else [],
        until_reboot=bool(rule and rule.until_reboot),
        detail=tenant.namespace or tenant.pod,
    )
    return states.after(retention, stranger)


def _has_met_no_strangers_data(retention: Retention, kept_for: str | None, visit: Visit) -> bool:
    """Whether the visit has done no harm, so that the pod may keep the device."""
    namespace = visit.tenant.namespace
    if not namespace or states.next_state(retention, Trigger.POD_TOOK) is None:
        return False
    if retention.state is DataState.NEW:
        # A pod that ran before we came, or under `reuse`, must be able to keep its drive.
        return visit.is_owner or namespace == kept_for
    return retention.state is DataState.FREE or namespace == retention.namespace


def _is_noted_already(retention: Retention, visit: Visit) -> bool:
    """Whether an unknown retention shows this visit already.

    `accounted` cannot tell, since it leaves out the pods that have to be judged again later.
    """
    if retention.state is not DataState.UNKNOWN or retention.unless_named:
        return False
    if visit.tenant.namespace is None:
        return retention.namespace is None and retention.holds_data
    return not visit.is_owner and visit.tenant.namespace in retention.namespaces
