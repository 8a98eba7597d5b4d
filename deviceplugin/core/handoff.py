"""The hand-off rule, for both APIs: a group is free only when every holder is seen to be gone.

Kubelet calls a device free once its pod has left the API, while the pod's processes may live on.
So the gate (PreStartContainer, or DRA's Prepare) asks the host, which knows two kinds of holder:

1. The owner: the last pod through the gate, while its cgroup has a process, whether or not it has
   opened the group. Under DRA its claim holds on for it, while the claim is prepared or is reserved
   for something that is not a pod.
2. Any process that has the group open, in a pod or not.

`holders` finds them, for the gate and for all else that asks. `decide` judges a pod at the gate,
and `release` ends a claim. All that can stop a pod is an input, so it is judged anew on each try.

What was not seen to be gone is there: these functions take the pods that are `gone`, never those
that are alive. A pod never waits for itself, and takes all of its groups at once or none.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import grants, pools, reasons
from deviceplugin.core.devices import Inventory
from deviceplugin.core.pools import Pools
from deviceplugin.core.reasons import Reason
from deviceplugin.core.resources import Config, Guard
from deviceplugin.core.usage import Assignment, Claim, Owner, Process, Processes, Usage, by_value


class Request(Struct, frozen=True):
    starting: Mapping[str, str]
    """The devices that this call is about, each with its resource."""
    pod: str | None
    """None where kubelet's checkpoint does not say who is asking."""
    others: Mapping[str, str] = {}
    """The pod's other devices. It takes them in the same step, so that no two pods deadlock."""
    name: str | None = None
    claim: Claim | None = None
    nodes: frozenset[str] = frozenset()
    """Those that kubelet has stored for the container, and will give to it."""


class Records(Struct, frozen=True):
    owners: tuple[Owner, ...] = ()
    gone: frozenset[str] = frozenset()
    unreadable: Reason | None = None
    """Set while the stored owners are unknown."""


class Facts(Struct, frozen=True):
    records: Records
    config: Config
    pools: Pools
    withheld: Mapping[str, Reason]
    inventory: Inventory
    """As of the last scan, for which holders were sought and CDI specs written."""
    current: Inventory
    """The starting devices' groups, read just now."""
    processes: Processes | None
    """None until a scan has begun since the last owner went: a holder may have forked."""
    assignments: Sequence[Assignment] | None = None
    """Kubelet's checkpoint, if it can be read."""
    reallocated: Sequence[str] = ()
    """The starting devices that kubelet has allocated again since it made this call."""


class Awaited(Enum):
    OWNER = auto()
    PROCESS = auto()
    HARDWARE_SCAN = auto()
    HOLDER_SCAN = auto()


class Pass(Struct, frozen=True):
    owners: tuple[Owner, ...]


class Wait(Struct, frozen=True):
    awaited: Awaited
    reason: Reason | None = None


class Refuse(Struct, frozen=True):
    reason: Reason


class ClaimStatus(Struct, frozen=True):
    """What the API server has of a claim. A deleted claim has nothing."""

    uid: str
    devices: frozenset[str] = frozenset()
    pods: frozenset[str] = frozenset()
    consumers: tuple[str, ...] = ()
    locked: bool = False
    """Whether it has our entry in `status.devices`."""


class Holders(Struct, frozen=True):
    device_id: str
    owners: tuple[Owner, ...]
    processes: tuple[Process, ...]

    @property
    def reason(self) -> Reason | None:
        if self.owners:
            return reasons.owned(self.device_id, self.owners[0])
        return reasons.held(self.device_id, self.processes) if self.processes else None


def holders(device_id: str, usage: Usage, inventory: Inventory) -> Holders:
    around = sorted(scope(device_id, inventory))
    owners = {id(o): o for each in around for o in usage.owners_by_device.get(each, ())}
    return Holders(device_id, tuple(owners.values()), usage.processes.get(device_id, ()))


def scope(device_id: str, inventory: Inventory) -> set[str]:
    """Whoever reaches one of these has the device."""
    members = set(inventory.member_ids(device_id))
    device = inventory.devices.get(device_id)
    if device and device.parent and not device.mdev:
        members.add(device.parent)  # whoever has a PF controls the VFs made on it since
    return members


def holds(owner: Owner, gone: Collection[str]) -> bool:
    claim = owner.claim
    return owner.pod not in gone or (claim is not None and bool(claim.prepared or claim.consumers))


def decide(request: Request, facts: Facts) -> Pass | Wait | Refuse:
    owners, gone, host = facts.records.owners, facts.records.gone, facts.inventory
    had = {device_id for owner in owners if owner.pod == request.pod for device_id in owner.given}
    wanted = {i: r for i, r in request.others.items() if i not in had} | dict(request.starting)
    if reason := _why_not_startable(request, facts):
        return Refuse(reason)
    if not _scan_is_current(request, facts):
        return Wait(Awaited.HARDWARE_SCAN)
    if reason := reasons.out_of_service(wanted.keys() - had, facts.withheld):
        return Refuse(reason)

    full = [i for i, resource in wanted.items() if _guard(resource, facts) is Guard.FULL]
    asker = replace(
        _applicant(request.pod or "", wanted, host), name=request.name, claim=request.claim
    )
    # The owner may be the very pod that cannot be named, so rule 2 stands alone where there is one.
    by_owner = [i for i in wanted if request.pod or i not in full]
    if reason := _first_holder(by_owner, Usage(_rivals(asker, owners, gone)), host):
        return Wait(Awaited.OWNER, reason)
    if full and facts.processes is None:
        return Wait(Awaited.HOLDER_SCAN)
    if reason := _first_holder(full, Usage((), _foreign(facts.processes, request.pod)), host):
        return Wait(Awaited.PROCESS, reason)
    return Pass(_admit(asker, owners, gone) if request.pod else owners)


def release(claim: ClaimStatus, records: Records, *, unprepared: bool) -> Pass | Wait | Refuse:
    """`unprepared` says that kubelet is done with the claim. It does not always tell us."""
    if records.unreadable:
        return Refuse(records.unreadable)
    owners = []
    for owner in records.owners:
        if not owner.claim or owner.claim.uid != claim.uid:
            owners.append(owner)
            continue
        allocated = not claim.devices.isdisjoint(owner.claim.requests)
        in_use = owner.claim.prepared and allocated and (claim.locked or owner.pod in claim.pods)
        if owner.pod not in records.gone or (in_use and not unprepared):
            return Wait(Awaited.OWNER, reasons.owned(next(iter(owner.given)), owner))
        if allocated and claim.consumers:  # something that is not a pod keeps the device
            left = replace(owner.claim, prepared=False, consumers=claim.consumers)
            owners.append(replace(owner, claim=left))
    return Pass(tuple(owners))


def why_superseded(
    request: Request, assignments: Sequence[Assignment] | None, reallocated: Sequence[str]
) -> Reason | None:
    """Kubelet does not cancel the PreStartContainer of a deleted pod, and would start it."""
    if request.claim:
        return None
    if request.pod and assignments is not None and all(a.pod != request.pod for a in assignments):
        return reasons.superseded(request.starting)
    return reasons.superseded(reallocated) if reallocated else None


def _why_not_startable(request: Request, facts: Facts) -> Reason | None:
    for name, ids in by_value(request.starting).items():
        if reason := pools.why_not_grantable(name, ids, facts.pools, facts.config, facts.current):
            return reason
    if stale := grants.foreign_nodes(request.nodes, request.starting, facts.current):
        return reasons.stale_grant(request.starting, stale)
    return why_superseded(request, facts.assignments, facts.reallocated) or facts.records.unreadable


def _scan_is_current(request: Request, facts: Facts) -> bool:
    return facts.inventory.devices.keys() >= request.starting.keys() and all(
        grants.grant(facts.pools[name].resource, ids, facts.current)
        == grants.grant(facts.pools[name].resource, ids, facts.inventory)
        for name, ids in by_value(request.starting).items()
    )


def _guard(resource: str, facts: Facts) -> Guard:
    return facts.pools[resource].resource.guard if resource in facts.pools else Guard.PODS


def _first_holder(device_ids: Iterable[str], usage: Usage, host: Inventory) -> Reason | None:
    return next(filter(None, (holders(i, usage, host).reason for i in device_ids)), None)


def _rivals(asker: Owner, owners: Iterable[Owner], gone: Collection[str]) -> tuple[Owner, ...]:
    """A claim passes from a pod that is gone to its next one."""
    return tuple(
        owner
        for owner in owners
        if owner.pod != asker.pod
        and (owner.pod not in gone if _same_claim(owner, asker) else holds(owner, gone))
    )


def _foreign(processes: Processes | None, pod: str | None) -> Processes:
    """Where the asking pod is not known, no process can be taken for its own."""
    return {
        device_id: tuple(each for each in found if pod is None or each.pod != pod)
        for device_id, found in (processes or {}).items()
    }


def _same_claim(one: Owner, other: Owner) -> bool:
    return (one.claim and one.claim.uid) == (other.claim and other.claim.uid)


def _applicant(pod: str, given: Mapping[str, str], inventory: Inventory) -> Owner:
    reach = {member for device_id in given for member in inventory.member_ids(device_id)}
    return Owner(pod, given, tuple(sorted(reach)))


def _admit(asker: Owner, owners: Sequence[Owner], gone: Collection[str]) -> tuple[Owner, ...]:
    """The records once `asker` has passed."""
    kept = []
    for owner in owners:
        same_claim = _same_claim(owner, asker)
        if owner.pod == asker.pod and same_claim:
            asker = replace(
                asker,
                given={**owner.given, **asker.given},
                reach=tuple(sorted({*owner.reach, *asker.reach})),
                name=asker.name or owner.name,
            )
            continue
        if same_claim:
            owner = replace(owner, claim=None)  # the claim has moved on; the pod may not have
        if owner.pod == asker.pod or holds(owner, gone) or set(owner.reach).isdisjoint(asker.reach):
            kept.append(owner)
    return (*kept, asker)


def devices_of(assignment: Assignment, inventory: Inventory, ours: Collection[str]) -> set[str]:
    """The devices behind any plugin's IDs. KubeVirt's own plugin uses group numbers."""
    if found := assignment.ids & inventory.devices.keys():
        return set(found)
    numbers = {node.removeprefix("/dev/vfio/") for node in assignment.nodes}
    if assignment.resource in ours:
        numbers |= assignment.ids  # under a strange resource, "7" could be anything
    groups = (inventory.groups.get(int(n)) for n in numbers if n.isdecimal() and len(n) < 10)
    return {member for group in groups if group for member in group.members}


def adopt(
    ungated: Iterable[Assignment],
    owners: Sequence[Owner],
    gone: Collection[str],
    inventory: Inventory,
    ours: Collection[str],
) -> tuple[Owner, ...]:
    """Make owners of live pods that never met the gate, such as those of an earlier plugin.

    A group that has an owner keeps it: the pod in the checkpoint may be the one that waits.
    """
    recorded = {(owner.pod, device_id) for owner in owners for device_id in owner.given}
    # Pod by pod, so that two pods with crossed functions never end up with one group each.
    for assignment in sorted(ungated, key=lambda assignment: assignment.pod):
        if (pod := assignment.pod) in gone:
            continue
        for device_id in sorted(devices_of(assignment, inventory, ours)):
            if (pod, device_id) in recorded:
                continue
            asker = _applicant(pod, {device_id: assignment.resource}, inventory)
            if not _first_holder([device_id], Usage(_rivals(asker, owners, gone)), inventory):
                owners = _admit(asker, owners, gone)
                recorded.add((pod, device_id))
    return tuple(owners)


def forget(owners: Iterable[Owner], gone: Collection[str], host: Inventory) -> tuple[Owner, ...]:
    """A record stays until the next pod replaces it, but for vanished devices none will come."""
    return tuple(o for o in owners if holds(o, gone) or not host.devices.keys().isdisjoint(o.reach))
