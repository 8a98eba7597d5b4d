"""Kubelet's account of who has what, read and brought together with ours."""

from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import handoff
from deviceplugin.core.devices import Inventory
from deviceplugin.core.usage import Assignment, Owner, Processes, Usage
from deviceplugin.host import files, kubelet
from deviceplugin.host.paths import Paths
from deviceplugin.host.state import Ledger

_POD_RESOURCES_SECONDS = 0.5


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


def read_kubelet(paths: Paths, ours: Collection[str]) -> KubeletAccount:
    earlier, _ = _checkpoint(paths)
    listing = kubelet.list_pod_resources(paths, _POD_RESOURCES_SECONDS)
    checkpoint, problem = _checkpoint(paths)
    pods = listing.pods if listing else {}
    # The listing has no UIDs. It speaks of the checkpoint's pod only if that stood throughout.
    pod_names = {
        assignment.pod: pods[assignment.resource, device_id]
        for assignment in set(earlier.assignments) & set(checkpoint.assignments)
        for device_id in assignment.ids
        if (assignment.resource, device_id) in pods
    }
    offered = listing.offered if listing else checkpoint.offered
    others = {resource for resource, _ in (*offered, *pods)}.difference(ours)
    others -= kubelet.served_by_us(paths, others)
    sockets = files.entries(paths.device_plugins)
    return KubeletAccount(
        checkpoint.assignments,
        problem,
        pod_names,
        listing.pods if listing else None,
        frozenset(each for each in offered if each[0] in others),
        frozenset(each for each in pods if each[0] in others),
        frozenset(r for r in others if f"kubevirt-{r.replace('/', '-')}.sock" in sockets),
    )


def _checkpoint(paths: Paths) -> tuple[kubelet.Checkpoint, str | None]:
    try:
        return kubelet.read_checkpoint(paths), None
    except kubelet.CheckpointError as error:
        return kubelet.Checkpoint(), str(error)


def with_names(owners: Iterable[Owner], account: KubeletAccount) -> tuple[Owner, ...]:
    return tuple(replace(o, name=o.name or account.pod_names.get(o.pod)) for o in owners)


def usage(
    inventory: Inventory,
    account: KubeletAccount,
    ledger: Ledger,
    gone: Collection[str],
    processes: Processes,
    quarantined: Mapping[str, str],
) -> Usage:
    def devices(listed: Iterable[tuple[str, str]]) -> dict[str, str]:
        return {
            device_id: resource
            for resource, their_id in sorted(listed)
            for device_id in handoff.devices_of(
                Assignment("", resource, frozenset([their_id])), inventory, account.by_group_number
            )
        }

    # The checkpoint keeps a pod until the next Allocate, long after it has ended.
    ended = {owner.pod for owner in ledger.owners if owner.pod in gone}
    return Usage(
        owners=tuple(owner for owner in ledger.owners if handoff.holds(owner, gone)),
        processes=processes,
        given={i: a.resource for a in account.assignments if a.pod not in ended for i in a.ids},
        rival_offers=devices(account.rival_offers),
        rival_grants=devices(account.rival_grants),
        quarantined=quarantined,
        faults=ledger.faults,
    )
