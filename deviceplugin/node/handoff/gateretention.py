"""Retention at the gate: whose data a pod's devices hold, and storing that the pod has them."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from deviceplugin.core import reasons
from deviceplugin.core.handoff import holders, rule
from deviceplugin.core.handoff.gatefacts import GateFacts, Request
from deviceplugin.core.handoff.verdicts import Pass, Verdict
from deviceplugin.core.reasons import Reason
from deviceplugin.core.retention import policies, updates
from deviceplugin.core.retention.assessment import Situation
from deviceplugin.core.retention.policies import ReclaimRule, ReclaimRules
from deviceplugin.core.retention.records import NodeRecords
from deviceplugin.core.retention.standing import StandingReader, Standings
from deviceplugin.core.selection.resources import Resource
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.look.observations import Observations
from deviceplugin.look.retention import OutdatedLook
from deviceplugin.node.retention.evidence import RetentionEvidence
from deviceplugin.node.retention.tracker import RetentionTracker
from deviceplugin.tasks import Latest


class GateRetention:
    """The gate's way to the records of retention. Most pods have nothing to do with them."""

    def __init__(
        self,
        states: Latest[NodeState],
        tracker: RetentionTracker,
        evidence: RetentionEvidence,
        observe: Callable[[], Observations],
    ) -> None:
        self._states = states
        self._tracker = tracker
        self._evidence = evidence
        self._observe = observe

    def concerns(self, request: Request) -> bool:
        """Whether the pod's namespace has a say in whether it may have its devices."""
        state = self._states.value
        reached = holders.scope(request.devices, state.inventory)
        return not state.needing_namespace.isdisjoint(reached) or bool(
            self._rules_of_grants(request)
        )

    def why_unknown(self, request: Request) -> Reason | None:
        """Why the records are only as last read, if they are, and the pod's devices keep data."""
        if not self._tracker.outdated:
            return None
        host = self._states.value.inventory
        reached = holders.scope(request.devices, host)
        return self._tracker.outdated if any(d.id in reached for d in host.keeping_data) else None

    async def with_namespace_uid(self, request: Request) -> Request:
        """The request with its namespace's UID, where that matters and can be asked for."""
        namespace = request.tenant.namespace
        if namespace and self.concerns(request):
            return replace(request, namespace_uid=await self._evidence.namespace_uid(namespace))
        return request

    async def decide(self, request: Request, gather: Callable[[], GateFacts]) -> Verdict:
        """The rule's verdict, with the records read afresh and added to what `gather` returns.

        A pass is given only once the records say on disk that the pod has the devices. Raises
        Refused if they cannot be written, and OutdatedLook if one has changed since it was judged.
        """
        await self._tracker.read()  # a command may have just written
        facts = gather()
        seen = replace(self._observe(), host=facts.inventory, config=facts.config)
        situation = seen.situation({**self._states.value.rules, **self._rules_of_grants(request)})
        found, is_stored = self._tracker.look(situation)
        facts = replace(facts, standings=found.standings, rules=situation.rules, now=time.time())

        verdict = rule.decide(request, facts)
        if isinstance(verdict, Pass):
            # A new pod must not pass on what a crash would make us forget.
            rests_on_unstored = not is_stored and not verdict.is_restart
            if verdict.retentions or rests_on_unstored:
                await self._store(verdict, found.standings, situation)
        return verdict

    def _rules_of_grants(self, request: Request) -> ReclaimRules:
        """The rules for the pod's devices that have left the configuration since their grant."""
        state, rules = self._states.value, dict[str, ReclaimRule]()
        for device in state.inventory.present(request.devices):
            grant = state.usage.grants.get(device.id)
            if grant and not state.pool_of(device.id):
                as_granted = Resource(grant.resource, reclaim_policy=grant.reclaim_policy)
                rules |= policies.rules_for(device, as_granted, state.inventory, state.config)
        return rules

    async def _store(self, verdict: Pass, judged: Standings, situation: Situation) -> None:
        """Stores the verdict's retentions, or none if a record is no longer as it was judged.

        The write also stores what the tracker knows beyond the files, and any use by the host that
        it finds just then. So a verdict without retentions may need it too.
        """
        host = situation.host
        changed: list[str] = []

        def entered(node: NodeRecords) -> NodeRecords:
            reader = StandingReader(node, host, situation.rules)
            for device_id in verdict.retentions:
                if reader.of(host.devices[device_id]).version != judged[device_id].version:
                    changed.append(device_id)
            if changed:
                return node  # what has changed, such as a use by the host, is still worth storing
            for device_id, retention in verdict.retentions.items():
                node = updates.with_retention(node, host.devices[device_id], host, retention)
            return node

        await self._tracker.write_after_read(entered, situation)
        if changed:
            raise OutdatedLook(reasons.changed_since(changed[0]))
