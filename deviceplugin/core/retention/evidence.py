"""What `serve` learns by itself, away from the gate, and what that does to the records.

Each function here turns an observation into events for the table in `states`. All are safe to
repeat: the same observation a second time changes nothing.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import names
from deviceplugin.core.devices import Device, Inventory
from deviceplugin.core.resources import Config, Policy
from deviceplugin.core.retention import entry, matching, policies, standing, states
from deviceplugin.core.retention.policies import Rules
from deviceplugin.core.retention.records import (
    DataState,
    Doubt,
    Loan,
    NodeRecords,
    Record,
    Retention,
    Standing,
)
from deviceplugin.core.retention.standing import StandingReader
from deviceplugin.core.retention.states import Happening, Tenant, Trigger
from deviceplugin.core.usage import Evidence, Owner, PodScan, Presence, Process, Processes

PROBES = re.compile(r"udev|blkid")
"""These programs open each disk for a moment when it appears."""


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
    node: NodeRecords, host: Inventory, rules: Rules, users: Users, now: float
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
                node = matching.with_event(node, host.devices[device_id], used)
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
    node: NodeRecords, device: Device, host: Inventory, rules: Rules, visit: Visit, now: float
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
        return matching.settle_unless_agreed(node, device, after)
    return matching.with_retention(node, device, host, after)


def _with_children_doubted(
    node: NodeRecords, parent: Device, visit: Visit, now: float
) -> NodeRecords:
    """A stranger who has had a PF or a USB controller could write to its children too."""
    stranger = Happening(Trigger.DOUBTED, now, visit.tenant.namespace, doubt=Doubt.STRANGER)

    def doubted(child: Retention) -> Retention:
        is_spared = child.state is DataState.NEW or _is_noted_already(child, visit)
        return child if is_spared else states.after(child, stranger)

    if (own := node.of(parent)) and own.vfs:
        node = matching.settle(node, parent.id)
        vfs = {index: doubted(each) for index, each in own.vfs.items()}
        node = node.with_records([replace(node.by_address[parent.id], vfs=vfs)])
    return node.with_records(
        disk.map_parts(doubted) for disk in standing.usb_children(node, parent)
    )


def _after_visit(
    before: Standing, device: Device, host: Inventory, rules: Rules, visit: Visit, now: float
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
    """For the visits that `accounted` does not cover, since they may go on or come again."""
    if retention.state is not DataState.UNKNOWN or retention.unless_named:
        return False
    if visit.tenant.namespace is None:
        return retention.namespace is None and retention.holds_data
    return not visit.is_owner and visit.tenant.namespace in retention.namespaces


def with_policies(node: NodeRecords, host: Inventory, config: Config, now: float) -> NodeRecords:
    """Ends each loan whose policy is no longer `erase`, and each "free" under `reuse`."""
    # A record that is only a candidate goes by all the devices that it might be.
    cards = {record.id: [record.address] for record in node.by_address.values()}
    for guess in matching.guesses(node):
        del cards[guess.stand_in.id]
        for candidate in guess.candidates:
            cards.setdefault(candidate.id, []).append(guess.stand_in.address)

    changed = []
    for record in (each for each in node.records if each.id in cards):
        for vf, before in record.parts():
            triggers = [Trigger.POLICY_IS_REUSE, Trigger.POLICY_IS_NOT_ERASE]
            if not any(states.next_state(before, trigger) for trigger in triggers):
                continue
            declared = {_policy_of(record, vf, host, config, card) for card in cards[record.id]}
            after = before
            if Policy.ERASE not in declared:
                after = states.after(after, Happening(Trigger.POLICY_IS_NOT_ERASE, now))
            if declared == {Policy.REUSE}:
                after = states.after(after, Happening(Trigger.POLICY_IS_REUSE, now))
            if after != before:
                changed.append(record := record.with_part(vf, after))
    return matching.revise_guesses(node.with_records(changed), now)


def _policy_of(
    record: Record, vf: int | None, host: Inventory, config: Config, address: str
) -> Policy | None:
    """The policy that this record would have, if the card at that address were its device."""
    device = card = host.devices[address]
    if vf is not None and not standing.is_passed_whole(card):
        vfs = [each for each in host.children(address) if each.vf_index == vf]
        if not vfs:
            return None
        device = vfs[0]
    if device.problem:
        return Policy.ERASE  # nothing lapses on a look that has failed
    if device.serial is None:  # a selector may hang on it
        device = replace(device, serial=record.identity.serial)
    return policies.declared_policy(device, config)


def at_risk_from_the_host(node: NodeRecords, host: Inventory) -> list[Device]:
    """The drives on a host driver whose record would change if the host used them."""
    possible = {guess.stand_in.id: guess for guess in matching.guesses(node)}
    found = []
    for device in (each for each in host.storage if not each.vfio):
        if record := node.of(device):
            guess, vf = possible.get(record.id), device.vf_index
            retentions = guess.possible(vf) if guess else [record.part(vf)]
            if any(states.next_state(each, Trigger.HOST_USED) for each in retentions):
                found.append(device)
    return found


class DiskUse(Struct, frozen=True):
    """What the host does with a drive through its own driver."""

    use: str | None = None
    """A mount, an array or a process."""
    writes: int = 0
    """The sectors written since that driver took the drive. They tell of a use that has ended."""


def with_host_use(node: NodeRecords, device: Device, seen: DiskUse, now: float) -> NodeRecords:
    has_written = seen.writes not in (0, node.retention_of(device).host_writes)
    if not (seen.use or has_written):
        return node
    used = Happening(Trigger.HOST_USED, now, detail=seen.use or "it has written to it")
    return matching.with_event(node, device, used)


def with_namespace(
    node: NodeRecords, name: str, uid: str | None, asked_about: Collection[Retention], now: float
) -> NodeRecords:
    """Notes a namespace's UID, or with None, that it is gone. A later one of its name is another.

    The answer may be older than a record, so it counts only for those that it was asked about.
    """

    def checked(retention: Retention) -> Retention:
        if retention.namespace != name or retention not in asked_about:
            return retention
        if uid and retention.namespace_uid in (None, uid):
            return replace(retention, namespace_uid=uid)
        return states.after(retention, Happening(Trigger.NAMESPACE_DELETED, now))

    return node.map_parts(checked)


class PodListing(Struct, frozen=True):
    """The pods that kubelet's PodResources API lists, each as `namespace/name`."""

    pods: frozenset[str]
    with_devices: frozenset[str]
    node_name: str

    @property
    def is_synced(self) -> bool:
        """Whether kubelet is seen to have got its pods from the API server.

        Until then it lists only static pods, to whose names it adds the node's.
        """
        return any(not pod.endswith(f"-{self.node_name.lower()}") for pod in self.pods)


def has_ended(pod: str, loan: Loan, seen: PodScan, listing: PodListing | None) -> bool:
    """Whether the borrower has ended for good, which takes more than the gate's "gone".

    An empty cgroup is not enough, since kubelet makes a sandbox anew when the old one has died. And
    after a reboot the pod can return with its UID, as soon as kubelet hears of it again.
    """
    is_same_boot = loan.boot_id == seen.boot_id
    if listing is None or (is_same_boot and seen.cgroups[pod].presence is not Presence.MISSING):
        return False
    # Kubelet drops a pod from its checkpoint only once it has synced. This tells the pod from a
    # successor of its name, but the checkpoint is written only when a device changes hands.
    if seen.checkpoint is not None and all(each.pod != pod for each in seen.checkpoint):
        return True
    return loan.pod_name not in listing.with_devices and (is_same_boot or listing.is_synced)


def pod_loans(node: NodeRecords) -> dict[str, Loan]:
    """The loans that end with a pod, by its UID. The others end with their claim."""
    lent = (each for each in node.retentions() if each.state is DataState.LENT)
    return {each.pod: each.loan for each in lent if each.pod and each.loan and not each.loan.claim}


def with_ended(node: NodeRecords, borrowers: Iterable[str], now: float) -> NodeRecords:
    """The records once these pods have ended for good, or these claims have been released."""
    ended = set(borrowers)

    def returned(retention: Retention) -> Retention:
        if retention.loan and (retention.loan.claim or retention.pod) in ended:
            return states.after(retention, Happening(Trigger.BORROWER_ENDED, now))
        return retention

    return node.map_parts(returned)
