"""Kubelet's account of who has what, read and brought together with ours."""

import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import reasons
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.handoff import adoption, ownership
from deviceplugin.core.pods.owners import Owner
from deviceplugin.core.pods.processes import Processes
from deviceplugin.core.pods.scans import Assignment, PodScan, RivalClaim
from deviceplugin.core.reasons import Reason
from deviceplugin.core.retention.visits import Users
from deviceplugin.core.state.devicenotes import with_holds
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.core.state.usage import Usage
from deviceplugin.host.io import files
from deviceplugin.host.io.failures import ReadFailed
from deviceplugin.host.io.paths import Paths
from deviceplugin.host.pods import cdi, cgroups, kubelet
from deviceplugin.store.documents import Ledger
from deviceplugin.store.records import StoredFacts


class KubeletAccount(Struct, frozen=True):
    assignments: tuple[Assignment, ...] = ()
    problem: str | None = None
    """Why the checkpoint could not be read."""
    pod_names: Mapping[str, str] = {}
    """By UID."""
    listed: Mapping[tuple[str, str], str] | None = None
    """As `Listing.pods`; None where PodResources does not answer."""
    rival_offers: frozenset[tuple[str, str]] = frozenset()
    rival_grants: frozenset[tuple[str, str]] = frozenset()
    by_group_number: frozenset[str] = frozenset()
    """Resources of KubeVirt's built-in plugin, whose IDs are group numbers."""
    claimed_nodes: Mapping[RivalClaim, frozenset[str]] = {}
    pod_count: int = 0
    unknown: Reason | None = None
    """Set if kubelet could not be asked, so that another plugin's or driver's pod is not seen."""
    is_checkpoint_failing: bool = False
    """The `problem` is a read that has failed, and not a format that we do not know."""


class Observation(Struct, frozen=True):
    """What `serve` has from its loops, and a command from one look. The facts are built on it."""

    state: NodeState
    account: KubeletAccount
    vanished: Mapping[str, str]
    state_problems: tuple[Reason, ...]
    stored: StoredFacts
    users: Users = Users()


def scan_pods(paths: Paths, pods: Iterable[str], owners: Iterable[Owner]) -> PodScan:
    recorded = {owner.pod: owner.admission.cgroup for owner in owners if owner.admission}
    found = cgroups.look(paths, {pod: recorded.get(pod) for pod in pods}, recorded)
    assignments = None
    with suppress(kubelet.CheckpointError, ReadFailed):
        assignments = kubelet.read_checkpoint(paths).assignments
    return PodScan(found, assignments, files.boot_id(paths), uptime())


def uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def read_kubelet(paths: Paths, ours: Collection[str]) -> KubeletAccount:
    earlier, _ = _checkpoint(paths)
    listing, claimed, failure = None, {}, None
    try:
        listing = kubelet.list_pod_resources(paths)
        claimed = _claimed_nodes(paths, listing)
    except ReadFailed as error:
        failure = error
    checkpoint, problem = _checkpoint(paths)
    failure = problem if isinstance(problem, ReadFailed) else failure
    pods = listing.pods if listing else {}
    # The listing has no UIDs. It speaks of the checkpoint's pod only if that stood throughout.
    named: dict[str, set[str]] = {}
    for each in set(earlier.assignments) & set(checkpoint.assignments):
        listed = (pods.get((each.resource, device_id)) for device_id in each.ids)
        named.setdefault(each.pod, set()).update(filter(None, listed))
    contested = listing.contested if listing else frozenset()
    pod_names = {p: min(n) for p, n in named.items() if len(n) == 1 and n.isdisjoint(contested)}
    offered = listing.offered if listing else checkpoint.offered
    others = {resource for resource, _ in (*offered, *pods)}.difference(ours)
    by_group_number = frozenset[str]()
    try:
        others -= kubelet.served_by_us(paths, others)
        by_group_number = kubelet.served_by_kubevirt(paths, others)
    except ReadFailed as error:
        failure = error
    return KubeletAccount(
        checkpoint.assignments,
        str(problem) if problem else None,
        pod_names,
        listing.pods if listing else None,
        frozenset(each for each in offered if each[0] in others),
        frozenset(each for each in pods if each[0] in others),
        by_group_number,
        claimed,
        len(listing.names) if listing else 0,
        _why_unknown(failure) if failure else None,
        isinstance(problem, ReadFailed),
    )


def _why_unknown(failure: ReadFailed) -> Reason:
    remedy = "see kubelet's log, and the node's disks"
    return reasons.not_known("which devices other pods have", failure, remedy)


def _claimed_nodes(
    paths: Paths, listing: kubelet.Listing | None
) -> dict[RivalClaim, frozenset[str]]:
    """The nodes that the pods of other DRA drivers have. Only the listing tells of those."""
    if listing is None and cdi.vfio_nodes(paths):
        raise ReadFailed(
            f"another driver passes VFIO devices, and {paths.pod_resources_socket} is missing"
        )
    claimed: dict[RivalClaim, frozenset[str]] = {}
    if listing and listing.rival_claims:
        for name, nodes in cdi.vfio_nodes(paths).items():
            if claim := listing.rival_claims.get(name):
                claimed[claim] = nodes.union(claimed.get(claim, ()))
    return claimed


def rival_claims(account: KubeletAccount, inventory: Inventory) -> dict[str, RivalClaim]:
    return {
        i: claim for claim, nodes in account.claimed_nodes.items() for i in inventory.behind(nodes)
    }


def _checkpoint(paths: Paths) -> tuple[kubelet.Checkpoint, Exception | None]:
    try:
        return kubelet.read_checkpoint(paths), None
    except (kubelet.CheckpointError, ReadFailed) as error:
        return kubelet.Checkpoint(), error


def with_names(owners: Iterable[Owner], account: KubeletAccount) -> tuple[Owner, ...]:
    return tuple(o if o.name else replace(o, name=account.pod_names.get(o.pod)) for o in owners)


def usage(
    inventory: Inventory,
    account: KubeletAccount,
    ledger: Ledger,
    gone: Collection[str],
    processes: Processes,
    stored: StoredFacts,
) -> Usage:
    def devices(listed: Iterable[tuple[str, str]]) -> dict[str, str]:
        return {
            device_id: resource
            for resource, their_id in sorted(listed)
            for device_id in adoption.devices_of(
                Assignment("", resource, frozenset([their_id])), inventory, account.by_group_number
            )
        }

    # The checkpoint keeps a pod until the next Allocate, long after it has ended.
    ended = {owner.pod for owner in ledger.owners if owner.pod in gone}
    listed = account.listed or {}
    faults = [fault.hold(device_id) for device_id, fault in ledger.faults.items()]
    return Usage(
        owners=tuple(owner for owner in ledger.owners if ownership.is_holder(owner, gone)),
        processes=processes,
        given={i: a.resource for a in account.assignments if a.pod not in ended for i in a.ids},
        rival_offers=devices(account.rival_offers),
        rival_grants=devices(account.rival_grants),
        notes=with_holds(stored.notes, faults) if faults else stored.notes,
        waiting=ledger.waiting,
        grants=ledger.grants,
        granted_to={
            i: pod for i, g in ledger.grants.items() if (pod := listed.get((g.resource, i)))
        },
        changes=stored.changes,
        pending=stored.pending,
        rival_claims=rival_claims(account, inventory),
    )
