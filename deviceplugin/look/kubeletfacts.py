"""What kubelet says of who has which device, from its two sources.

The checkpoint file has each pod's UID and no names. The PodResources API, here called the listing,
has names and no UIDs, and alone tells of other DRA drivers. This module joins the two.
"""

from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import reasons
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.handoff import adoption
from deviceplugin.core.pods.owners import Owner
from deviceplugin.core.pods.scans import Assignment, RivalClaim
from deviceplugin.core.reasons import Reason
from deviceplugin.host.io.failures import ReadFailed
from deviceplugin.host.io.paths import Paths
from deviceplugin.host.pods import cdi, kubelet

_WHO_HAS_WHAT = "which devices other pods have"

ListedDevice = tuple[str, str]
"""A device as kubelet knows it: a resource, and the ID that its plugin has given it."""


class KubeletFacts(Struct, frozen=True):
    """One read of kubelet. A *rival* is another device plugin, or another DRA driver."""

    assignments: tuple[Assignment, ...] = ()
    checkpoint_problem: str | None = None
    """Why the checkpoint could not be read, or not be understood."""
    is_checkpoint_failing: bool = False
    """That problem is a read that has failed, and so may pass."""
    pod_names: Mapping[str, str] = {}
    """Each pod's `namespace/name`, by its UID, where that is certain."""
    listed: Mapping[ListedDevice, str] | None = None
    """The name of the pod that has each device. None if there is no listing."""
    pod_count: int = 0
    rival_offers: frozenset[ListedDevice] = frozenset()
    rival_grants: frozenset[ListedDevice] = frozenset()
    by_group_number: frozenset[str] = frozenset()
    """The resources of KubeVirt's built-in plugin, whose IDs are the numbers of IOMMU groups."""
    claimed_nodes: Mapping[RivalClaim, frozenset[str]] = {}
    """The VFIO device nodes that each claim of another DRA driver has."""
    unknown: Reason | None = None
    """Set if kubelet could not be asked, so that a rival's pod may be missing here."""

    def rival_claims(self, host: Inventory) -> dict[str, RivalClaim]:
        """Each device that another DRA driver has given to a pod, with that claim."""
        return {
            i: claim
            for claim, nodes in self.claimed_nodes.items()
            for i in host.members_opened_by(nodes)
        }

    def devices_behind(self, listed: Iterable[ListedDevice], host: Inventory) -> dict[str, str]:
        """Our IDs for a rival's devices, each with the rival's resource.

        A rival's ID counts only if it is also ours. Under a resource in `by_group_number`, a number
        stands for every member of that IOMMU group. Any other ID is left out.
        """
        found = {}
        for resource, their_id in sorted(listed):
            as_assigned = Assignment("", resource, frozenset([their_id]))
            for device_id in adoption.devices_of(as_assigned, host, self.by_group_number):
                found[device_id] = resource
        return found

    def with_names(self, owners: Iterable[Owner]) -> tuple[Owner, ...]:
        """These owners, with a name for each one that had none and whose name is now known."""
        return tuple(
            owner if owner.name else replace(owner, name=self.pod_names.get(owner.pod))
            for owner in owners
        )

    def completed_by(self, last: "KubeletFacts") -> "KubeletFacts":
        """These facts, with an earlier read's in place of what could not be read this time.

        Kubelet's pods run on while it is away, so its silence frees nothing.
        """
        facts = self
        if self.listed is None or self.unknown:
            facts = replace(facts, claimed_nodes={**last.claimed_nodes, **self.claimed_nodes})
        if self.unknown:
            facts = replace(
                facts,
                rival_grants=last.rival_grants | self.rival_grants,
                by_group_number=last.by_group_number | self.by_group_number,
            )
        if self.is_checkpoint_failing:
            facts = replace(facts, assignments=last.assignments)
        return facts


def read(paths: Paths, ours: Collection[str]) -> KubeletFacts:
    """Asks kubelet. Every resource but those in `ours` counts as a rival's."""
    checkpoint_before, _ = _read_checkpoint(paths)
    listing, claimed_nodes, unknown = _ask(paths)
    checkpoint, checkpoint_problem = _read_checkpoint(paths)
    if isinstance(checkpoint_problem, ReadFailed):
        unknown = _failed_read(checkpoint_problem)

    granted = listing.pods if listing else {}
    offered = listing.offered if listing else checkpoint.offered
    rivals = {resource for resource, _ in (*offered, *granted)}.difference(ours)
    by_group_number = frozenset[str]()
    try:
        rivals -= kubelet.served_by_us(paths, rivals)
        by_group_number = frozenset(kubelet.kubevirts_sockets(paths, rivals))
    except ReadFailed as error:
        unknown = _failed_read(error)

    return KubeletFacts(
        assignments=checkpoint.assignments,
        checkpoint_problem=str(checkpoint_problem) if checkpoint_problem else None,
        is_checkpoint_failing=isinstance(checkpoint_problem, ReadFailed),
        pod_names=_pod_names(checkpoint_before, listing, checkpoint) if listing else {},
        listed=listing.pods if listing else None,
        pod_count=len(listing.names) if listing else 0,
        rival_offers=_of_resources(offered, rivals),
        rival_grants=_of_resources(granted, rivals),
        by_group_number=by_group_number,
        claimed_nodes=claimed_nodes,
        unknown=unknown,
    )


def _ask(
    paths: Paths,
) -> tuple[kubelet.Listing | None, dict[RivalClaim, frozenset[str]], Reason | None]:
    """The listing, the VFIO nodes of each rival claim in it, and why a pod may be missing there."""
    try:
        listing = kubelet.list_pod_resources(paths)
    except ReadFailed as error:
        return None, {}, _no_answer(error)
    try:
        if listing:
            return listing, _claimed_nodes(paths, listing), None
        # The checkpoint can stand in for the listing, unless another DRA driver passes devices.
        return None, {}, _no_socket(paths) if cdi.vfio_nodes(paths) else None
    except ReadFailed as error:
        return listing, {}, _failed_read(error)


def _read_checkpoint(paths: Paths) -> tuple[kubelet.Checkpoint, Exception | None]:
    try:
        return kubelet.read_checkpoint(paths), None
    except (kubelet.CheckpointError, ReadFailed) as error:
        return kubelet.Checkpoint(), error


def _pod_names(
    before: kubelet.Checkpoint, listing: kubelet.Listing, after: kubelet.Checkpoint
) -> dict[str, str]:
    """The name of each pod, by its UID, found through the devices that both sources give it.

    The checkpoint is read before and after the listing. Only an entry that is in both reads counts,
    since otherwise the listing could speak of the pod's successor.
    """
    unchanged = set(before.assignments).intersection(after.assignments)
    found: dict[str, str] = {}
    in_doubt = set()
    for assignment in unchanged:
        for their_id in assignment.ids:
            name = listing.pods.get((assignment.resource, their_id))
            if name and (
                found.setdefault(assignment.pod, name) != name or name in listing.contested
            ):
                in_doubt.add(assignment.pod)
    return {pod: name for pod, name in found.items() if pod not in in_doubt}


def _of_resources(
    devices: Iterable[ListedDevice], resources: Collection[str]
) -> frozenset[ListedDevice]:
    if not resources:
        return frozenset()
    return frozenset((resource, i) for resource, i in devices if resource in resources)


def _claimed_nodes(paths: Paths, listing: kubelet.Listing) -> dict[RivalClaim, frozenset[str]]:
    """The VFIO nodes of each rival claim, found through the CDI specs of its devices."""
    claimed: dict[RivalClaim, frozenset[str]] = {}
    if listing.rival_claims:
        for name, nodes in cdi.vfio_nodes(paths).items():
            if claim := listing.rival_claims.get(name):
                claimed[claim] = nodes.union(claimed.get(claim, ()))
    return claimed


def _no_answer(failure: ReadFailed) -> Reason:
    remedy = "start kubelet, or restart it if it hangs; the plugin needs no restart"
    return reasons.not_known(_WHO_HAS_WHAT, failure, remedy)


def _no_socket(paths: Paths) -> Reason:
    why = f"another driver passes VFIO devices, and {paths.pod_resources_socket} is missing"
    remedy = (
        "start kubelet, or say where its directory is with --kubelet-dir "
        "(`kubeletDir` in the chart)"
    )
    return reasons.not_known(_WHO_HAS_WHAT, why, remedy)


def _failed_read(failure: ReadFailed) -> Reason:
    remedy = "mend the disk that has that file; no restart is needed"
    return reasons.not_known(_WHO_HAS_WHAT, failure, remedy)
