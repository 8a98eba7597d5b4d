"""The one place where the node's state is built.

`Observations` is everything that has been read of a node, before any conclusion. A command fills
it with one look (`facts`), and `serve` from what its loops have last found (`node/reconciler.py`).
From there on, `serve`, its gate and the commands all take the same steps:

1. `usage` says who has what.
2. `pools.assign` gives the devices to their resources, and `policies.rules` gives each its policy.
3. `situation` is what the records of retention are judged in, which gives an `Assessment`.
4. `state` puts it all together.

The caller takes steps 2 and 3, since `serve` redoes only what has changed, and stores what it
learns.
"""

from collections.abc import Mapping
from functools import cached_property

from msgspec import Struct

from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.fabric.board import FabricReport
from deviceplugin.core.handoff import ownership
from deviceplugin.core.offers.pools import Pools
from deviceplugin.core.pods.owners import GateWait, OpenGrant
from deviceplugin.core.pods.processes import Processes
from deviceplugin.core.reasons import Reason
from deviceplugin.core.retention import assessment
from deviceplugin.core.retention.assessment import Assessment, Situation
from deviceplugin.core.retention.policies import ReclaimRules
from deviceplugin.core.retention.visits import Users
from deviceplugin.core.selection.resources import Config
from deviceplugin.core.state.devicenotes import with_holds
from deviceplugin.core.state.nodestate import NodeState, compose
from deviceplugin.core.state.usage import Usage
from deviceplugin.look.kubeletfacts import KubeletFacts
from deviceplugin.store.documents import Ledger
from deviceplugin.store.notes import StoredFacts


class Observations(Struct, frozen=True, dict=True, kw_only=True):
    """All that has been read of one node."""

    host: Inventory
    config: Config
    stored: StoredFacts
    kubelet: KubeletFacts
    ledger: Ledger
    gone: frozenset[str]
    """The pods of the ledger's owners that have been seen to be gone."""
    processes: Processes
    problems: tuple[Reason, ...] = ()
    """Whatever is wrong with the state files."""
    just_granted: Mapping[str, OpenGrant] = {}
    """The grants that Allocate has made, and that neither kubelet nor the ledger may have yet."""
    waits: tuple[GateWait, ...] = ()
    not_extended: tuple[str, ...] = ()
    without_class: tuple[str, ...] = ()
    fabric: FabricReport | None = None

    @cached_property
    def usage(self) -> Usage:
        """Who has what. It lacks retention, which `state` adds."""
        ledger, kubelet, host = self.ledger, self.kubelet, self.host
        faults = [fault.hold(device_id) for device_id, fault in ledger.faults.items()]
        return Usage(
            owners=tuple(owner for owner in ledger.owners if ownership.is_holder(owner, self.gone)),
            processes=self.processes,
            given=self._given(),
            rival_offers=kubelet.devices_behind(kubelet.rival_offers, host),
            rival_grants=kubelet.devices_behind(kubelet.rival_grants, host),
            rival_claims=kubelet.rival_claims(host),
            notes=with_holds(self.stored.notes, faults) if faults else self.stored.notes,
            waits=self.waits,
            waiting=ledger.waiting,
            grants={**ledger.grants, **self.just_granted},
            granted_to=self._granted_to(),
            changes=self.stored.changes,
            pending=self.stored.pending,
            not_extended=self.not_extended,
            without_class=self.without_class,
            fabric=self.fabric,
            linked=ledger.linked_in(host.boot_id),
        )

    def _given(self) -> dict[str, str]:
        # The checkpoint keeps a pod until the next Allocate, long after it has ended.
        running = (each for each in self.kubelet.assignments if each.pod not in self.gone)
        given = {their_id: each.resource for each in running for their_id in each.ids}
        return given | {i: grant.resource for i, grant in self.just_granted.items()}

    def _granted_to(self) -> dict[str, str]:
        listed = self.kubelet.listed or {}
        keys = ((grant.resource, device_id) for device_id, grant in self.ledger.grants.items())
        return {i: listed[resource, i] for resource, i in keys if (resource, i) in listed}

    @property
    def users(self) -> Users:
        """Who has had each device, whether or not they came through the gate."""
        ledger = self.ledger
        return Users(ledger.owners, ledger.waiting, self.processes, self.kubelet.pod_names)

    def situation(self, rules: ReclaimRules) -> Situation:
        """All that bears on the records of retention."""
        unread = assessment.to_be_read(self.host, self.stored.is_preparing, self.stored.pending)
        return Situation(self.host, self.config, rules, self.users, unread)

    def state(
        self,
        pools: Pools,
        rules: ReclaimRules,
        retention: Assessment,
        unserved: Mapping[str, Reason] = {},
    ) -> NodeState:
        """The node's state. `unserved` has the devices that `serve` itself cannot serve."""
        usage = self.usage.with_retention(retention)
        return compose(self.host, self.config, pools, usage, unserved, rules)
