"""Pods and processes that have had a device without coming through the gate.

A pod can: it ran under an earlier plugin or release, kubelet skipped the gate while we were not
registered, or Kata opened the device before asking. If the pod has met no stranger's data, it is
taken in as if it had passed. Otherwise the device becomes unknown. Seeing the same visit a second
time changes nothing.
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
    """The last of each device, gone or not."""
    waiting: Collection[str] = ()
    """The pods that have a grant, and have yet to pass the gate."""
    processes: Processes = {}
    pod_names: Mapping[str, str] = {}

    def of(self, device_ids: Set[str]) -> "Users":
        """The same, for these devices only."""
        owners = [owner for owner in self.owners if not device_ids.isdisjoint(owner.members)]
        processes = {i: self.processes[i] for i in device_ids & self.processes.keys()}
        pods = {owner.pod for owner in owners}
        pods.update(p.pod for found in processes.values() for p in found if p.pod)
        pod_names = {pod: self.pod_names[pod] for pod in pods & self.pod_names.keys()}
        return Users(owners, pods.intersection(self.waiting), processes, pod_names)


class Visit(Struct, frozen=True):
    """A pod that is seen to have had a device."""

    tenant: Tenant
    is_owner: bool = False
    """If not, it only has the device open, as under Kata while it waits at the gate."""


def with_users(
    node: NodeRecords, host: Inventory, rules: ReclaimRules, users: Users, now: float
) -> NodeRecords:
    """Takes in the pods and the host's processes that have had a device without the gate."""
    standings = StandingReader(node, host, rules).all()
    # A free drive that we do not offer stops being free all the same if a pod gets to it.
    free_drives = (d.id for d in host.storage if standings[d.id].retention.state is DataState.FREE)
    guarded = {i for i, each in standings.items() if not each.is_open}.union(free_drives)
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
    seen = set()
    for owner in users.owners:
        if device_ids.isdisjoint(owner.members) or not _has_run(owner, users):
            continue
        tenant = Tenant(owner.pod, None if owner.presumed else owner.name)
        for i in sorted(device_ids & set(owner.members)):
            instance = host.instance(host.devices[i])
            if owner.instances.get(i, instance) == instance:  # or another device had the address
                seen.add((i, owner.pod))
                yield i, Visit(tenant, is_owner=True)
    for i in sorted(device_ids & users.processes.keys()):
        for pod in sorted({p.pod for p in users.processes[i] if p.pod and _is_a_user(p)}):
            if (i, pod) not in seen:
                yield i, Visit(Tenant(pod, users.pod_names.get(pod)))


def _has_run(owner: Owner, users: Users) -> bool:
    """A pod that kubelet merely lists may be a stranger at the gate."""
    if owner.pod in users.waiting:
        return False
    openers = (process for i in owner.members for process in users.processes.get(i, ()))
    return not owner.adopted or any(p.pod == owner.pod or not p.pid for p in openers)


def _with_visit(
    node: NodeRecords,
    device: Device,
    host: Inventory,
    rules: ReclaimRules,
    visit: Visit,
    now: float,
) -> NodeRecords:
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
    """A stranger who has had a PF or a USB controller could write to its children too."""
    stranger = Happening(Trigger.DOUBTED, now, visit.tenant.namespace, doubt=Doubt.STRANGER)

    def doubted(child: Retention) -> Retention:
        is_spared = child.state is DataState.NEW or _is_noted_already(child, visit)
        return child if is_spared else states.after(child, stranger)

    if (own := node.of(parent)) and own.vfs:
        node = guessing.settle(node, parent.id)
        vfs = {index: doubted(each) for index, each in own.vfs.items()}
        node = node.with_records([replace(node.by_address[parent.id], vfs=vfs)])
    return node.with_records(
        disk.map_parts(doubted) for disk in standing.usb_children(node, parent)
    )


def _after_visit(
    before: Standing, device: Device, host: Inventory, rules: ReclaimRules, visit: Visit, now: float
) -> Retention:
    retention, tenant, rule = before.retention, visit.tenant, rules.get(device.id)
    is_what_it_waited_for = retention.unless_named and retention.detail == tenant.pod
    if retention.unless_named and is_what_it_waited_for:
        if not tenant.namespace:
            return retention
        retention = replace(retention.unless_named, changes=retention.changes)

    if _has_met_no_strangers_data(retention, before.kept_for, visit):
        # An owner that came without the gate has agreed to no erase. One that waits there will.
        may_borrow = not visit.is_owner
        return entry.entered(tenant, device, host, retention, rule, now, may_borrow=may_borrow)

    if _is_noted_already(retention, visit):
        return retention
    stranger = Happening(
        Trigger.STRANGER_SEEN,
        now,
        tenant.namespace,
        pod=tenant.pod if visit.is_owner else None,
        accounts_for=[tenant.pod] if visit.is_owner and tenant.namespace else [],
        until_reboot=bool(rule and rule.until_reboot),
        detail=tenant.namespace or tenant.pod,
    )
    return states.after(retention, stranger)


def _has_met_no_strangers_data(retention: Retention, kept_for: str | None, visit: Visit) -> bool:
    namespace = visit.tenant.namespace
    if not namespace or states.next_state(retention, Trigger.POD_TOOK) is None:
        return False
    if retention.state is DataState.NEW:
        # A pod that ran before we came, or under `reuse`, must be able to keep its drive.
        return visit.is_owner or namespace == kept_for
    return retention.state is DataState.FREE or namespace == retention.namespace


def _is_noted_already(retention: Retention, visit: Visit) -> bool:
    """Whether the record shows this visit. `accounted` leaves out those that may come again."""
    if retention.state is not DataState.UNKNOWN or retention.unless_named:
        return False
    if visit.tenant.namespace is None:
        return retention.namespace is None and retention.holds_data
    return not visit.is_owner and visit.tenant.namespace in retention.namespaces
