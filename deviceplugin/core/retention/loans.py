"""When the borrower of a lent drive has ended for good, so that the drive may be erased."""

from collections.abc import Iterable

from msgspec import Struct

from deviceplugin.core.pods.scans import PodScan, Presence
from deviceplugin.core.retention import states
from deviceplugin.core.retention.records import (
    DataState,
    Loan,
    NodeRecords,
    Retention,
)
from deviceplugin.core.retention.states import Happening, Trigger


class PodListing(Struct, frozen=True):
    """The pods that kubelet's PodResources API lists, each as `namespace/name`."""

    pods: frozenset[str]
    with_devices: frozenset[str]
    """The listed pods that have devices."""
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
    if seen.checkpoint is not None and all(entry.pod != pod for entry in seen.checkpoint):
        return True
    return loan.pod_name not in listing.with_devices and (is_same_boot or listing.is_synced)


def pod_loans(node: NodeRecords) -> dict[str, Loan]:
    """The loans that end with a pod, by its UID. The others end with their claim."""
    loans = {}
    for retention in node.retentions():
        pod, loan = retention.pod, retention.loan
        if retention.state is DataState.LENT and pod and loan and not loan.claim:
            loans[pod] = loan
    return loans


def with_ended(node: NodeRecords, borrowers: Iterable[str], now: float) -> NodeRecords:
    """The records once these pods have ended for good, or these claims have been released."""
    ended = set(borrowers)

    def returned(retention: Retention) -> Retention:
        if retention.loan and (retention.loan.claim or retention.pod) in ended:
            return states.after(retention, Happening(Trigger.BORROWER_ENDED, now))
        return retention

    return node.map_parts(returned)
