"""The hand-off rule, for both APIs: a unit is free only when every holder is seen to be gone.

Kubelet calls a device free once its pod has left the API, while the pod's processes may live on.
So the gate (PreStartContainer, or DRA's Prepare) asks the host, which knows two kinds of holder:

1. The owner: the last pod through the gate, until `ownership.is_gone` says so, whether or not it
   has opened the unit. Under DRA its claim holds on for it, while the claim is prepared or is
   reserved for something that is not a pod. A pod of another DRA driver counts too, while kubelet
   lists it.
2. Any process that has the unit open, in a pod or not.

`decide` judges a pod at the gate, and `release` ends a claim. All that can stop a pod is an input,
so the pod is judged anew on each try.

A holder that was not seen to be gone is there. A pod never waits for itself, and takes all of its
units at once or none. It may start with what it owns or was granted, whatever has been configured
since. And it never starts on another namespace's data, of which `core/retention/` is the judge.
Under `fabric`, it starts only in an NVLink partition that was activated for it (`core/fabric/`).

A fact that could not be read afresh is unknown, and is never taken for "nothing new". That stops a
new pod. It never stops a *restart*: a start that the stored entry of an owner covers already.
"""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.fabric import changes, fabricreasons
from deviceplugin.core.handoff import holderreasons, holders, ownership
from deviceplugin.core.handoff.gatefacts import ClaimStatus, GateFacts, Request
from deviceplugin.core.handoff.holders import KnownHolders
from deviceplugin.core.handoff.ownership import OwnerFacts, SettingsByResource
from deviceplugin.core.handoff.verdicts import Awaited, Linking, Pass, Refuse, Verdict, Wait
from deviceplugin.core.offers import grants, kinds, pools
from deviceplugin.core.pods.owners import OpenGrant, Owner
from deviceplugin.core.pods.processes import Processes
from deviceplugin.core.pods.scans import Assignment, PodScan, Presence
from deviceplugin.core.reasons import Reason
from deviceplugin.core.retention import entry, retentionreasons
from deviceplugin.core.selection.resources import Fabric, GrantSettings, Guard


class _Start(Struct, frozen=True):
    """What a request comes to, given what its pod owns already."""

    request: Request
    owned: Mapping[str, Owner]
    """For each device that the pod owns already, the pod's entry in the ledger."""
    wanted: Mapping[str, str]
    """The starting devices, and the pod's others that it does not own yet, with their resources."""
    is_restart: bool

    @property
    def new(self) -> dict[str, str]:
        """The wanted devices that the pod does not own yet."""
        return {i: resource for i, resource in self.wanted.items() if i not in self.owned}


def decide(request: Request, facts: GateFacts) -> Verdict:
    """Whether the pod may start now. The first check that objects gives the verdict."""
    start = _start_of(request, facts.ownership)
    return (
        _check_grant(start, facts)
        or _check_facts_are_current(start, facts)
        or _check_not_withheld(start, facts)
        or _check_retention(start, facts)
        or _check_owners(start, facts)
        or _check_open_in_sysfs(start, facts)
        or _check_processes(start, facts)
        or _check_partitions(start, facts)
        or _let_pass(start, facts)
    )


def _start_of(request: Request, known: OwnerFacts) -> _Start:
    if request.is_unnamed_restart:
        # Nothing names the pod, but it can only be the one that last passed with its devices.
        owned = {i: owner for owner in known.owners for i in owner.given}
    else:
        owned = known.owned_by(request.pod)
    # A pod that returns keeps its entry. But it has lost its partitions, and takes those anew.
    kept = {i for i, owner in owned.items() if not _has_lost_partition(owner, i, known.seen)}
    wanted = {i: resource for i, resource in request.others.items() if i not in kept}
    wanted.update(request.starting)
    is_covered = request.is_unnamed_restart or all(
        i in owned and _covers(owned[i], request, known.seen) for i in wanted
    )
    return _Start(request, owned, wanted, is_covered and request.pod not in known.unstored)


def _covers(owner: Owner, request: Request, seen: PodScan) -> bool:
    """Whether the pod has passed the gate like this before: with this claim, and has stayed."""
    return owner.claim == request.claim and not owner.has_left(seen.boot_id)


def _has_lost_partition(owner: Owner, device_id: str, seen: PodScan) -> bool:
    granted = owner.settings.get(owner.given[device_id], GrantSettings())
    return granted.fabric is not None and owner.has_left(seen.boot_id)


def _check_grant(start: _Start, facts: GateFacts) -> Refuse | None:
    """The devices have to be usable, and what kubelet will pass on has to lead to them."""
    request = start.request
    for device_id, resource in request.starting.items():
        if reason := _why_not_usable(device_id, resource, start.owned.get(device_id), facts):
            return Refuse(reason)
    reason = grants.why_stale(request.nodes, request.starting, facts.current)
    reason = reason or why_superseded(request, facts.ownership.seen, facts.reallocated)
    return Refuse(reason) if reason else None


def _why_not_usable(
    device_id: str, resource: str, owner: Owner | None, facts: GateFacts
) -> Reason | None:
    if owner:
        settings = owner.settings.get(resource, GrantSettings())
        return pools.why_not_kept(device_id, resource, settings, facts.pools, facts.current)
    granted = _open_grant(device_id, resource, facts)
    is_offered = resource in facts.pools and device_id in facts.pools[resource].offers
    if granted and not is_offered:
        return pools.why_not_as_granted(device_id, granted, facts.pools, facts.current)
    return pools.why_not_grantable(resource, [device_id], facts.pools, facts.config, facts.current)


def why_superseded(request: Request, seen: PodScan, reallocated: Sequence[str]) -> Reason | None:
    """Why the call is for a pod from which kubelet has moved on, if it is.

    Kubelet does not cancel the PreStartContainer of a deleted pod, and would start the container.
    The gate therefore asks this once more after it has stored a pass. An unnamed pod matches no
    entry of the checkpoint, so it can pass only while the checkpoint cannot be read.
    """
    if request.claim:
        return None
    if seen.checkpoint is not None and all(a.pod != request.pod for a in seen.checkpoint):
        sharing = _pods_with_same_ids(request, seen.checkpoint)
        if request.pod is None and len(sharing) > 1:
            return holderreasons.shared_in_checkpoint(request.starting, sharing)
        return holderreasons.not_in_checkpoint(request.starting)
    return holderreasons.superseded(reallocated) if reallocated else None


def _pods_with_same_ids(request: Request, checkpoint: Iterable[Assignment]) -> list[str]:
    """The pods to which the checkpoint gives just the IDs of this call, under its resource."""
    their_ids, resources = set(request.their_ids), set(request.starting.values())
    return sorted({a.pod for a in checkpoint if a.resource in resources and a.ids == their_ids})


def _check_facts_are_current(start: _Start, facts: GateFacts) -> Wait | Refuse | None:
    """A new pod needs every fact read afresh.

    Any pod, even in a restart, waits while its starting units differ from the last hardware scan.
    """
    if facts.ownership.unreadable and not start.is_restart:
        return Refuse(facts.ownership.unreadable)
    if facts.unknown and not start.is_restart:
        return Wait(Awaited.UNKNOWN, facts.unknown)
    if not _same_units(start.request.starting, facts.current, facts.inventory):
        return Wait(Awaited.HARDWARE_SCAN)
    return None


def _check_not_withheld(start: _Start, facts: GateFacts) -> Refuse | None:
    """A fault or a quarantine keeps a device from new pods, but not from its owner."""
    for device_id in sorted(start.new):
        reason = facts.withheld.get(device_id)
        if reason and reason.refuses_at_gate:
            return Refuse(reason)
    return None


def _check_retention(start: _Start, facts: GateFacts) -> Wait | Refuse | None:
    """No pod gets a device that holds another namespace's data, or is kept for another."""
    tenant = start.request.tenant
    kept, entering = _kept_by_retain_for(start, facts), _entering(start, facts)
    if (entering or kept) and not tenant.namespace:
        return Refuse(retentionreasons.no_namespace(next(iter(entering or kept))))
    for resource, namespace in kept.values():
        if namespace != tenant.namespace:
            return Wait(Awaited.RETENTION, retentionreasons.kept_for_another(resource, namespace))
    for device_id in entering:
        if reason := entry.why_barred(tenant, device_id, facts.standings[device_id]):
            return Wait(Awaited.RETENTION, reason)
    for device_id in entering:
        if entry.is_namespace_unchecked(tenant, facts.standings[device_id]):
            # Without its UID, the namespace could be a later one with the same name as the data's.
            # No wait would help: only kubelet's next call asks the API server again.
            return Refuse(retentionreasons.unchecked_namespace(device_id))
    return None


def _kept_by_retain_for(start: _Start, facts: GateFacts) -> dict[str, tuple[str, str]]:
    """The pod's new devices that are under a `retainFor`, each with its resource and namespace.

    A resource's `retainFor` names the one namespace that may have its devices, even blank ones.
    """
    if start.request.tenant.is_unnamed_restart:
        return {}
    kept = {}
    for device_id, resource in start.new.items():
        pool = facts.pools.get(resource)
        terms = pool.resource if pool else _open_grant(device_id, resource, facts)
        if terms and terms.retain_for:
            kept[device_id] = resource, terms.retain_for
    return kept


def _entering(start: _Start, facts: GateFacts) -> list[str]:
    """The devices whose records of retention have a say in this start, and will note it."""
    reached = holders.scope(start.wanted, facts.inventory)
    entering = entry.devices_with_a_say(start.request.tenant, reached, facts.standings)
    if start.is_restart and not any(owner.adopted for owner in start.owned.values()):
        # The pod has passed this check before, so records that cannot be read need not stop it.
        return [i for i in entering if not facts.standings[i].is_unread]
    return entering


def _check_owners(start: _Start, facts: GateFacts) -> Wait | Refuse | None:
    """Rule 1: no other pod or claim may still own one of the units."""
    by_pods_alone = _guarded(start, facts, Guard.PODS)
    contested = list(by_pods_alone)
    # In an unnamed restart the owner would wait for itself. Rule 2 then stands alone.
    if not start.request.is_unnamed_restart:
        contested += _guarded(start, facts, Guard.FULL)
    if reason := _rivals(start.request, facts).why_taken(contested, facts.inventory):
        return Wait(Awaited.OWNER, reason)
    if by_pods_alone and _has_no_cgroup(start.request, facts):
        who = _who(start.request)
        return Refuse(holderreasons.no_cgroup(who, by_processes=False))  # pragma: no mutate
    return None


def _rivals(request: Request, facts: GateFacts) -> KnownHolders:
    """The owners and other drivers' claims that the asking pod would have to wait for."""
    gone = facts.ownership.gone

    def is_rival(owner: Owner) -> bool:
        if owner.pod == request.pod:
            return False
        if ownership.same_claim(owner.claim, request.claim):
            return owner.pod not in gone  # a claim passes from a pod that is gone to its next one
        return ownership.is_holder(owner, gone)

    claims = {i: claim for i, claim in facts.rival_claims.items() if claim.pod != request.name}
    return KnownHolders(tuple(filter(is_rival, facts.ownership.owners)), rival_claims=claims)


def _check_open_in_sysfs(start: _Start, facts: GateFacts) -> Wait | None:
    """Rule 2 under `handoffGuard: pods`, which can only tell that a unit is open, not by whom."""
    if start.request.is_unnamed_restart:
        return None
    # What a pod has already, it may itself have open.
    own = {member for owner in start.owned.values() for member in owner.members}
    new = [i for i in _guarded(start, facts, Guard.PODS) if i not in own]
    reason = KnownHolders(processes=facts.enabled).why_taken(new, facts.inventory)
    return Wait(Awaited.PROCESS, reason) if reason else None


def _check_processes(start: _Start, facts: GateFacts) -> Wait | None:
    """Rule 2 under the full guard: no process but the pod's own may have one of the units open."""
    guarded = _guarded(start, facts, Guard.FULL)
    if not guarded:
        return None
    if facts.scan and _same_units(guarded, facts.scan.inventory, facts.inventory):
        foreign = KnownHolders(processes=_foreign(facts.scan.processes, start.request.pod))
        reason = foreign.why_taken(guarded, facts.inventory)
        return Wait(Awaited.PROCESS, reason) if reason else None
    if not facts.is_scan_overdue:
        return Wait(Awaited.HOLDER_SCAN)
    if not start.is_restart:
        return Wait(Awaited.HOLDER_SCAN, holderreasons.unfinished_look(guarded))
    return None


def _foreign(processes: Processes, pod: str | None) -> Processes:
    """The processes that are not the pod's own. An unnamed pod has none of its own."""
    return {
        device_id: tuple(process for process in found if pod is None or process.pod != pod)
        for device_id, found in processes.items()
    }


def _check_partitions(start: _Start, facts: GateFacts) -> Wait | None:
    """A GPU starts in a partition that was activated for its pod, or without `fabric`, in none."""
    fabrics = _fabrics_of_arriving(start, facts)
    for device_id, fabric in fabrics.items():
        if fabric is None and device_id in facts.linked:
            return Wait(Awaited.PARTITION, fabricreasons.still_linked(device_id))

    due = {device_id: fabric for device_id, fabric in fabrics.items() if fabric}
    containers = start.request.containers or [frozenset(start.request.starting)]
    sets = changes.outermost(gpus.intersection(due) for gpus in containers)
    # A pod can start while kubelet skips the gate. Nothing is changed under one that is at work.
    sets = tuple(gpus for gpus in sets if not _has_any_open(start.request.pod, gpus, facts))
    if not sets:
        return None
    linking = Linking(due[min(sets[0])], sets)
    return None if linking == facts.activated else Wait(Awaited.PARTITION, linking=linking)


def _fabrics_of_arriving(start: _Start, facts: GateFacts) -> dict[str, Fabric | None]:
    """The `fabric` of each device with which the pod starts for the first time, or returns."""
    as_granted = _grant_settings(start, facts)
    found = {}
    for device_id, resource in start.wanted.items():
        owner = start.owned.get(device_id)
        if owner is None or owner.has_left(facts.ownership.seen.boot_id):
            settings = owner.settings if owner else as_granted
            found[device_id] = settings.get(resource, GrantSettings()).fabric
    return found


def _has_any_open(pod: str | None, device_ids: Iterable[str], facts: GateFacts) -> bool:
    processes = facts.scan.processes if facts.scan else {}
    return any(process.pod == pod for i in device_ids for process in processes.get(i, ()))


def _let_pass(start: _Start, facts: GateFacts) -> Pass:
    """What has to be stored for a pod to which nothing objects."""
    request, host, known = start.request, facts.inventory, facts.ownership
    owners, settings = known.owners, _grant_settings(start, facts)
    for pod in sorted(request.possible_pods):
        new = replace(
            ownership.applicant(pod, start.wanted, host, known.seen, settings),
            name=request.name,
            claim=request.claim,
            aliases=request.aliases,
            presumed=not request.pod,
        )
        owners = ownership.admit(new, owners, known.gone)

    has_no_cgroup = _has_no_cgroup(request, facts)
    retentions = {
        device_id: entry.retention_after_start(
            request.tenant,
            host.devices[device_id],
            host,
            facts.standings[device_id].retention,
            facts.rules.get(device_id),
            facts.now,
            # With no cgroup to tell us when the pod has ended, its drive could be erased under it.
            may_borrow=not has_no_cgroup,
        )
        for device_id in _entering(start, facts)
    }
    warning = holderreasons.no_cgroup(_who(request), by_processes=True) if has_no_cgroup else None
    return Pass(owners, start.is_restart, warning, retentions)


def release(claim: ClaimStatus, known: OwnerFacts, *, unprepared: bool) -> Verdict:
    """Whether a claim may let go of its devices. A pass has the owners that then remain.

    `unprepared` says that kubelet is done with the claim. Kubelet does not always tell us.
    """
    if known.unreadable:
        return Refuse(known.unreadable)
    owners = []
    for owner in known.owners:
        if not owner.claim or owner.claim.uid != claim.uid:
            owners.append(owner)
            continue
        is_allocated = not claim.devices.isdisjoint(owner.claim.requests)
        unprepared_claim = replace(owner.claim, prepared=False, non_pods=claim.non_pods)
        afterwards = replace(owner, claim=unprepared_claim)
        if unprepared:
            is_in_use = not ownership.is_gone(afterwards, known.seen)
        else:
            is_kept = is_allocated and (claim.locked or owner.pod in claim.pods)
            may_yet_start = owner.claim.prepared and is_kept
            is_in_use = may_yet_start or not ownership.is_gone(owner, known.seen)
        if is_in_use:
            return Wait(Awaited.OWNER, holderreasons.owned(next(iter(owner.given)), owner))
        if is_allocated and claim.non_pods:  # something that is not a pod keeps the device
            owners.append(afterwards)
    return Pass(tuple(owners))


def _same_units(device_ids: Iterable[str], one: Inventory, other: Inventory) -> bool:
    """Whether two looks agree on these devices' units. A change elsewhere holds no pod up."""
    return all(kinds.unit_of(i, one) == kinds.unit_of(i, other) for i in device_ids)


def _has_no_cgroup(request: Request, facts: GateFacts) -> bool:
    """Whether we could not tell when the pod is gone, since we cannot find its cgroup."""
    cgroups = facts.ownership.seen.cgroups
    return all(cgroups[pod].presence is Presence.MISSING for pod in request.possible_pods)


def _who(request: Request) -> str:
    return f"pod {request.pod}" if request.pod else "the pod that asks"


def _open_grant(device_id: str, resource: str, facts: GateFacts) -> OpenGrant | None:
    granted = facts.grants.get(device_id)
    return granted if granted and granted.resource == resource else None


def _grant_settings(start: _Start, facts: GateFacts) -> SettingsByResource:
    """The settings of each resource: those of the pod's open grants, or else the present ones."""
    settings = {name: pool.resource.grant_settings for name, pool in facts.pools.items()}
    for device_id, resource in start.wanted.items():
        if granted := _open_grant(device_id, resource, facts):
            settings[resource] = granted.settings
    return settings


def _guarded(start: _Start, facts: GateFacts, guard: Guard) -> list[str]:
    """The wanted devices whose resource has that `handoffGuard`."""
    return [i for i, resource in start.wanted.items() if _guard_of(resource, facts) is guard]


def _guard_of(resource: str, facts: GateFacts) -> Guard:
    if resource in facts.pools:
        return facts.pools[resource].resource.guard
    # The resource has left the configuration, so it gets the best guard that we have rights for.
    return Guard.FULL if Guard.FULL in facts.config.guards else Guard.PODS
