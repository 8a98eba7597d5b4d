"""The inputs of the hand-off rule: who is asking for what, and all that is known just then."""

from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct

from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.handoff.holders import HolderScan
from deviceplugin.core.handoff.ownership import OwnerFacts
from deviceplugin.core.handoff.verdicts import Linking
from deviceplugin.core.offers.pools import Pools
from deviceplugin.core.pods.owners import Claim, OpenGrant
from deviceplugin.core.pods.processes import Processes
from deviceplugin.core.pods.scans import RivalClaim
from deviceplugin.core.reasons import Reason
from deviceplugin.core.retention.policies import ReclaimRules
from deviceplugin.core.retention.standing import Standings
from deviceplugin.core.retention.states import Tenant
from deviceplugin.core.selection.resources import Config


class Request(Struct, frozen=True):
    """One call from kubelet to the gate: a container is about to start with some devices."""

    starting: Mapping[str, str]
    """The devices that this call is about, each with its resource."""
    pod: str | None
    """The pod's UID. None if kubelet's checkpoint does not say who is asking: an *unnamed* pod."""
    others: Mapping[str, str] = {}
    """The pod's other devices. It takes them in the same step, so that no two pods deadlock."""
    name: str | None = None
    """The pod as `namespace/name`, if kubelet has told that."""
    claim: Claim | None = None
    nodes: frozenset[str] = frozenset()
    """The device nodes and CDI names that kubelet has stored for the container, to pass on."""
    aliases: Mapping[str, str] = {}
    """For each starting device that kubelet knows by an earlier plugin's ID, that ID."""
    candidates: frozenset[str] = frozenset()
    """The pods that an unnamed one could be: those whose cgroups are newer than the allocation."""
    is_unnamed_restart: bool = False
    """The pod is unnamed, but it must be the owner: nothing was allocated since that one passed."""
    is_disputed: bool = False
    """What else kubelet has told us does not fit this pod, so its checkpoint may be behind."""
    namespace_uid: str | None = None
    """See `Tenant.namespace_uid`."""
    containers: tuple[frozenset[str], ...] = ()
    """The devices of each of the pod's containers and resources, where kubelet has told those."""

    @property
    def tenant(self) -> Tenant:
        """Who is asking, as far as that is certain enough to decide whose data it may read."""
        if self.is_disputed:
            return Tenant()
        claim_uid = self.claim.uid if self.claim else None
        return Tenant(self.pod, self.name, self.namespace_uid, claim_uid, self.is_unnamed_restart)

    @property
    def possible_pods(self) -> frozenset[str]:
        """The asking pod, or if it is unnamed, every pod that it could be."""
        return frozenset([self.pod]) if self.pod else self.candidates

    @property
    def devices(self) -> list[str]:
        """All the devices that the pod takes: the starting ones, and its others."""
        return [*self.starting, *self.others]

    @property
    def their_ids(self) -> list[str]:
        """The starting devices as kubelet calls them."""
        return [self.aliases.get(device_id, device_id) for device_id in self.starting]


class GateFacts(Struct, frozen=True):
    """All that can stop a pod. The gate gathers it anew for each try."""

    ownership: OwnerFacts
    config: Config
    pools: Pools
    withheld: Mapping[str, Reason]
    inventory: Inventory
    """The host as it was last scanned. The CDI specs were written for this one."""
    current: Inventory
    """The units of the starting devices, read just now."""
    scan: HolderScan | None
    """None until a scan has begun since the last owner went, since that one may have forked."""
    rival_claims: Mapping[str, RivalClaim] = {}
    reallocated: Sequence[str] = ()
    """The starting devices that kubelet has allocated again since it made this call."""
    grants: Mapping[str, OpenGrant] = {}
    standings: Standings = {}
    """Whose data each device holds. Left empty where retention has no bearing on the request."""
    rules: ReclaimRules = {}
    now: float = 0
    enabled: Processes = {}
    """The units that sysfs shows to be open. Only `handoffGuard: pods` goes by that."""
    unknown: Reason | None = None
    """Set while one of these facts could not be read afresh, and so is only as last read."""
    is_scan_overdue: bool = False
    """The scan of the processes has missed its deadline, so a restart goes without it."""
    linked: Collection[str] = ()
    """The GPUs that may be in an active NVLink partition."""
    activated: Linking | None = None
    """What the gate has had activated for this pod, while it still has the board's lock."""


class ClaimStatus(Struct, frozen=True):
    """What the API server has of a claim that may be released. A deleted claim has only its UID."""

    uid: str
    devices: frozenset[str] = frozenset()
    """Our devices that are allocated to the claim."""
    pods: frozenset[str] = frozenset()
    """The UID of each entry in the claim's `reservedFor`, by which its pods are found."""
    non_pods: tuple[str, ...] = ()
    """The entries of `reservedFor` that are not pods."""
    locked: bool = False
    """Whether the claim has our entry in `status.devices`, which keeps it allocated."""
