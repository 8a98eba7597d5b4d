"""The hand-off rule, for both APIs: a unit is free only when every holder is seen to be gone.

Kubelet calls a device free once its pod has left the API, while the pod's processes may live on.
So the gate (PreStartContainer, or DRA's Prepare) asks the host, which knows two kinds of holder:

1. The owner: the last pod through the gate, until `is_gone` says so, whether or not it has opened
   the unit. Under DRA its claim holds on for it, while the claim is prepared or is reserved for
   something that is not a pod. A pod of another DRA driver counts too, while kubelet lists it.
2. Any process that has the unit open, in a pod or not.

`holders` finds them, for the gate and for all else that asks. `decide` judges a pod at the gate,
and `release` ends a claim. All that can stop a pod is an input, so it is judged anew on each try.

What was not seen to be gone is there. A pod never waits for itself, and takes all of its units at
once or none. What it owns or was granted it may start with, whatever has been configured since.
And it never starts on another namespace's data, of which `retention` is the judge.

A fact that could not be read afresh is unknown, and is never taken for "nothing new". That stops a
new pod. It never stops a *restart*: a start that the stored record of an owner covers already.
"""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import reasons
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.handoff import holderreasons
from deviceplugin.core.handoff.holders import HolderScan, of, scope
from deviceplugin.core.handoff.ownership import (
    OwnerFacts,
    SettingsByResource,
    admit,
    applicant,
    is_gone,
    is_holder,
    owned_by,
    same_claim,
)
from deviceplugin.core.offers import grants, pools, units
from deviceplugin.core.offers.pools import Pools
from deviceplugin.core.pods.owners import Claim, OpenGrant, Owner
from deviceplugin.core.pods.processes import Processes
from deviceplugin.core.pods.scans import PodScan, Presence, RivalClaim
from deviceplugin.core.reasons import Cause, Reason
from deviceplugin.core.retention import entry, retentionreasons
from deviceplugin.core.retention.policies import Rules
from deviceplugin.core.retention.records import Retention
from deviceplugin.core.retention.standing import Standings
from deviceplugin.core.retention.states import Tenant
from deviceplugin.core.selection.resources import Config, GrantSettings, Guard
from deviceplugin.core.state.usage import Usage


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
    aliases: Mapping[str, str] = {}
    candidates: frozenset[str] = frozenset()
    """For a pod that is not named: those whose cgroups are newer than the allocation."""
    is_restart: bool = False
    """For a pod that is not named: nothing was allocated since we saw these devices pass."""
    is_disputed: bool = False
    """What else kubelet has told us does not fit that pod, so its checkpoint may be behind."""
    namespace_uid: str | None = None

    @property
    def tenant(self) -> Tenant:
        claim = self.claim.uid if self.claim else None
        certain = Tenant(self.pod, self.name, self.namespace_uid, claim, self.is_restart)
        return Tenant() if self.is_disputed else certain


class Facts(Struct, frozen=True):
    records: OwnerFacts
    config: Config
    pools: Pools
    withheld: Mapping[str, Reason]
    inventory: Inventory
    """As of the last scan, for which CDI specs were written."""
    current: Inventory
    """The starting devices' units, read just now."""
    scan: HolderScan | None
    """None until one has begun since the last owner went: a holder may have forked."""
    rival_claims: Mapping[str, RivalClaim] = {}
    reallocated: Sequence[str] = ()
    """The starting devices that kubelet has allocated again since it made this call."""
    grants: Mapping[str, OpenGrant] = {}
    standings: Standings = {}
    rules: Rules = {}
    now: float = 0
    enabled: Processes = {}
    """Those of the units under `handoffGuard: pods` that sysfs shows to be open."""
    unknown: Reason | None = None
    """Set while one of these facts could not be read afresh, and so is only as last read."""
    is_scan_overdue: bool = False
    """The scan of the processes has missed its deadline, so a restart goes without it."""


class Awaited(Enum):
    OWNER = auto()
    PROCESS = auto()
    DATA = auto()
    HARDWARE_SCAN = auto()
    HOLDER_SCAN = auto()
    LOCK = auto()
    UNKNOWN = auto()


class Pass(Struct, frozen=True):
    owners: tuple[Owner, ...]
    renewal: bool = False
    """The stored record covers this start already, so a full disk need not stop it."""
    warning: Reason | None = None
    retentions: Mapping[str, Retention] = {}
    """These have to be on disk first."""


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


def decide(request: Request, facts: Facts) -> Pass | Wait | Refuse:
    records, host = facts.records, facts.inventory
    had = _had(request, records)
    wanted = {i: r for i, r in request.others.items() if i not in had} | dict(request.starting)
    is_restart = _is_restart(request, [had.get(i) for i in wanted], records)
    if reason := _why_not_startable(request, had, facts):
        return Refuse(reason)
    if records.unreadable and not is_restart:
        return Refuse(records.unreadable)
    if facts.unknown and not is_restart:
        return Wait(Awaited.UNKNOWN, facts.unknown)
    if not _same_units(request.starting, facts.current, host):
        return Wait(Awaited.HARDWARE_SCAN)
    # A pod that has its grant passes while a device is drained, and the change waits for it.
    withheld = {
        i: r for i in wanted if (r := facts.withheld.get(i)) and r.cause is not Cause.DRAINING
    }
    if reason := reasons.out_of_service(wanted.keys() - had.keys(), withheld):
        return Refuse(reason)

    around = {each for device_id in wanted for each in scope(device_id, host)}
    entering = entry.concerned(request.tenant, around, facts.standings)
    if is_restart and not any(owner.adopted for owner in had.values()):
        # It has passed this check before, so records that cannot be read need not stop it.
        entering = [i for i in entering if not facts.standings[i].is_unread]
    if verdict := _by_namespace(
        request, {i: r for i, r in wanted.items() if i not in had}, entering, facts
    ):
        return verdict

    guards = {i: _guard(resource, facts) for i, resource in wanted.items()}
    full = [i for i in wanted if guards[i] is Guard.FULL]
    by_pods = [i for i in wanted if guards[i] is Guard.PODS]
    pods = [request.pod] if request.pod else sorted(request.candidates)
    # In a restart it is the owner that asks, though nothing names it. Then rule 2 stands alone.
    contested = by_pods if request.is_restart else by_pods + full
    if reason := _first_holder(contested, _rivals(request, facts), host):
        return Wait(Awaited.OWNER, reason)
    blind = None
    if all(records.seen.cgroups[pod].presence is Presence.MISSING for pod in pods):
        who = f"pod {request.pod}" if request.pod else "the pod that asks"
        blind = holderreasons.no_cgroup(who, by_processes=not by_pods)
        if by_pods:
            return Refuse(blind)
    # What a pod has already, it may itself have open.
    new = (i for i in by_pods if not (request.is_restart or _reaches(request.pod, i, records)))
    if reason := _first_holder(new, Usage(processes=facts.enabled), host):
        return Wait(Awaited.PROCESS, reason)
    if facts.scan and _same_units(full, facts.scan.inventory, host):
        if reason := _first_holder(full, _foreign(facts.scan.processes, request.pod), host):
            return Wait(Awaited.PROCESS, reason)
    elif full and not facts.is_scan_overdue:
        return Wait(Awaited.HOLDER_SCAN)
    elif full and not is_restart:
        return Wait(Awaited.HOLDER_SCAN, holderreasons.unfinished_look(full))

    owners = records.owners
    for pod in pods:
        asker = applicant(pod, wanted, host, records.seen, _grant_settings(wanted, facts))
        asker = replace(asker, name=request.name, claim=request.claim, aliases=request.aliases)
        owners = admit(replace(asker, presumed=not request.pod), owners, records.gone)
    entered = {
        i: entry.entered(
            request.tenant,
            host.devices[i],
            host,
            facts.standings[i].retention,
            facts.rules.get(i),
            facts.now,
            # With no cgroup to tell us when the pod has ended, its drive could be erased under it.
            may_borrow=not blind,
        )
        for i in entering
    }
    return Pass(owners, is_restart, blind, entered)


def _by_namespace(
    request: Request, new: Mapping[str, str], entering: Sequence[str], facts: Facts
) -> Wait | Refuse | None:
    tenant, kept = request.tenant, {}
    for i, name in () if tenant.is_restart else new.items():
        by = facts.pools[name].resource if name in facts.pools else _open_grant(i, name, facts)
        if by and by.retain_for:
            kept[i] = name, by.retain_for
    if (kept or entering) and not tenant.namespace:
        return Refuse(retentionreasons.no_namespace(next(iter(entering or kept))))
    found = [
        retentionreasons.kept_for_another(*each)
        for each in kept.values()
        if each[1] != tenant.namespace
    ]
    found += filter(None, (entry.why_barred(tenant, i, facts.standings[i]) for i in entering))
    unchecked = [i for i in entering if entry.is_namespace_unchecked(tenant, facts.standings[i])]
    if unchecked and not found:
        # No wait would help: only kubelet's next call asks the API server again.
        return Refuse(retentionreasons.unchecked_namespace(unchecked[0]))
    return Wait(Awaited.DATA, found[0]) if found else None


def release(claim: ClaimStatus, records: OwnerFacts, *, unprepared: bool) -> Pass | Wait | Refuse:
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
        left = replace(owner, claim=replace(owner.claim, prepared=False, consumers=claim.consumers))
        if not is_gone(left if unprepared else owner, records.seen) or (in_use and not unprepared):
            return Wait(Awaited.OWNER, holderreasons.owned(next(iter(owner.given)), owner))
        if allocated and claim.consumers:  # something that is not a pod keeps the device
            owners.append(left)
    return Pass(tuple(owners))


def why_superseded(request: Request, seen: PodScan, reallocated: Sequence[str]) -> Reason | None:
    """Kubelet does not cancel the PreStartContainer of a deleted pod, and would start it."""
    if request.claim:
        return None
    if seen.checkpoint is not None and all(a.pod != request.pod for a in seen.checkpoint):
        return holderreasons.not_in_checkpoint(request.starting)
    return holderreasons.superseded(reallocated) if reallocated else None


def _had(request: Request, records: OwnerFacts) -> dict[str, Owner]:
    """The asking pod's record for each device that it owns."""
    if not request.is_restart:
        return owned_by(request.pod, records)
    # Nothing names the pod, but it can only be the one that last passed with its devices.
    return {i: owner for owner in records.owners for i in owner.given}


def _reaches(pod: str | None, device_id: str, records: OwnerFacts) -> bool:
    return any(device_id in owner.members for owner in owned_by(pod, records).values())


def _is_restart(request: Request, own: Iterable[Owner | None], records: OwnerFacts) -> bool:
    """`own` has the asking pod's record for each device that it wants."""
    if request.pod in records.unstored:
        return False
    return request.is_restart or all(_covers(record, request, records.seen) for record in own)


def _covers(record: Owner | None, request: Request, seen: PodScan) -> bool:
    if record is None or record.claim != request.claim:
        return False
    return record.admission is None or record.admission.boot_id == seen.boot_id


def _why_not_startable(request: Request, had: Mapping[str, Owner], facts: Facts) -> Reason | None:
    now = facts.current
    for i, name in request.starting.items():
        if owner := had.get(i):
            reason = pools.why_not_kept(
                i, name, owner.settings.get(name, GrantSettings()), facts.pools, now
            )
        elif (granted := _open_grant(i, name, facts)) and not _is_offered(i, name, facts.pools):
            reason = pools.why_not_as_granted(i, granted, facts.pools, now)
        else:
            reason = pools.why_not_grantable(name, [i], facts.pools, facts.config, now)
        if reason:
            return reason
    if stale := grants.why_stale(request.nodes, request.starting, now):
        return stale
    return why_superseded(request, facts.records.seen, facts.reallocated)


def _same_units(device_ids: Iterable[str], one: Inventory, other: Inventory) -> bool:
    """Only these units are compared, so that changes elsewhere hold no pod up."""
    return all(units.of(i, one) == units.of(i, other) for i in device_ids)


def _is_offered(device_id: str, resource: str, served: Pools) -> bool:
    return resource in served and device_id in served[resource].offers


def _open_grant(device_id: str, resource: str, facts: Facts) -> OpenGrant | None:
    granted = facts.grants.get(device_id)
    return granted if granted and granted.resource == resource else None


def _grant_settings(wanted: Mapping[str, str], facts: Facts) -> SettingsByResource:
    granted = filter(None, (_open_grant(i, name, facts) for i, name in wanted.items()))
    configured = {name: pool.resource.grant_settings for name, pool in facts.pools.items()}
    return configured | {each.resource: each.settings for each in granted}


def _guard(resource: str, facts: Facts) -> Guard:
    if resource in facts.pools:
        return facts.pools[resource].resource.guard
    return Guard.FULL if Guard.FULL in facts.config.guards else Guard.PODS


def _first_holder(device_ids: Iterable[str], usage: Usage, host: Inventory) -> Reason | None:
    return next(filter(None, (of(i, usage, host).reason for i in sorted(device_ids))), None)


def _rivals(request: Request, facts: Facts) -> Usage:
    """Rule 1. A claim passes from a pod that is gone to its next one."""
    gone = facts.records.gone
    owners = tuple(
        owner
        for owner in facts.records.owners
        if owner.pod != request.pod
        and (
            owner.pod not in gone
            if same_claim(owner.claim, request.claim)
            else is_holder(owner, gone)
        )
    )
    claims = {i: claim for i, claim in facts.rival_claims.items() if claim.pod != request.name}
    return Usage(owners, rival_claims=claims)


def _foreign(processes: Processes, pod: str | None) -> Usage:
    """Rule 2. Where the asking pod is not known, no process can be taken for its own."""
    others = {
        device_id: tuple(each for each in found if pod is None or each.pod != pod)
        for device_id, found in processes.items()
    }
    return Usage(processes=others)
