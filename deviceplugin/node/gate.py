"""The gate: where a pod waits until every earlier holder of its groups is seen to be gone.

The rule is in `core.handoff`. This is the waiting, the looking, and the record of who passed.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import grants, handoff, reasons
from deviceplugin.core.devices import Inventory
from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.core.resources import Guard
from deviceplugin.core.usage import Claim, by_value
from deviceplugin.node.reconciler import Node

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.1


class Entry(Struct, frozen=True):
    starting: Mapping[str, str]
    """The devices that this call is about, each with its resource."""
    pod: str | None
    """None where kubelet's checkpoint does not say who is asking."""
    others: Mapping[str, str] = {}
    """The pod's other devices. It takes them in the same step, so that no two pods deadlock."""
    name: str | None = None
    claim: Claim | None = None


async def enter(
    node: Node,
    entry: Entry,
    patience: float,
    still_wanted: Callable[[], Awaitable[None]] | None = None,
) -> None:
    """Return once the pod owns its groups, or raise Refused within `patience` seconds."""
    visit = _Visit(node, entry)
    resource = next(iter(entry.starting.values()))
    try:
        async with asyncio.timeout(patience):
            with node.holders.awaited():
                while not await visit.try_to_pass(still_wanted):
                    await node.holders.latest.changed(within=_POLL_SECONDS)
    except (TimeoutError, Refused) as error:
        refusal = error if isinstance(error, Refused) else Refused(visit.obstacle)
        log.warning("refused %s: %s", visit.who, refusal, extra={"resource": resource})
        node.meter.handoff(resource, visit.waited, refused=True)
        raise refusal from None
    log.info(
        "%s may start with %s", visit.who, ", ".join(entry.starting), extra={"resource": resource}
    )
    node.meter.handoff(resource, visit.waited, refused=False)


class _Visit:
    def __init__(self, node: Node, entry: Entry) -> None:
        self._node = node
        self._entry = entry
        self._began = self._scan_after = time.monotonic()
        self._inventory = node.picture.inventory
        self._met_holder = False
        self.who = f"pod {entry.name or entry.pod}" if entry.pod else "a pod"
        self.obstacle = reasons.could_not_tell(entry.starting, "the look at the host has not ended")

    @property
    def waited(self) -> float | None:
        return time.monotonic() - self._began if self._met_holder else None

    async def try_to_pass(self, still_wanted: Callable[[], Awaitable[None]] | None) -> bool:
        node, entry, ownership = self._node, self._entry, self._node.ownership
        if still_wanted:
            await still_wanted()
        async with ownership.lock:
            await ownership.load()
            had = {i for owner in ownership.owners if owner.pod == entry.pod for i in owner.given}
            wanted = {i: r for i, r in entry.others.items() if i not in had} | dict(entry.starting)
            if not self._picture_is_current():
                node.hardware.changed.pull()
                return False
            if embargo := node.picture.embargo(wanted.keys() - had):
                raise Refused(embargo)

            host = node.picture.inventory
            await ownership.look(
                owner.pod for i in wanted for owner in handoff.owners_of(i, ownership.owners, host)
            )
            if obstacle := self._owner_in_the_way(wanted, host):
                self._scan_after = time.monotonic()
                return self._wait_for(obstacle)

            # Only a scan begun after the owner had gone can tell: a holder may have forked.
            if scanned := [i for i, r in wanted.items() if self._guard(r) is Guard.FULL]:
                node.holders.prompt(self._scan_after)
                sighting = node.holders.latest.value
                if sighting.began < self._scan_after:
                    return False
                if obstacle := handoff.process_in_the_way(entry.pod, scanned, sighting.processes):
                    return self._wait_for(obstacle)

            if entry.pod:
                asker = handoff.applicant(entry.pod, wanted, host, entry.claim)
                asker = replace(asker, name=entry.name)
                await ownership.commit(handoff.admit(asker, ownership.owners, ownership.gone))
                await ownership.look([entry.pod])
                node.admitted(wanted)
        if still_wanted:
            await still_wanted()
        return True

    def _picture_is_current(self) -> bool:
        """Holders were sought, and CDI specs written, for the nodes in the picture."""
        node, picture = self._node, self._node.picture
        for name, device_ids in by_value(self._entry.starting).items():
            now = node.look_again(name, device_ids)
            resource = picture.pools[name].resource
            if not picture.inventory.devices.keys() >= set(device_ids) or (
                grants.grant(resource, device_ids, now)
                != grants.grant(resource, device_ids, picture.inventory)
            ):
                return False
        if picture.inventory is not self._inventory:
            self._inventory, self._scan_after = picture.inventory, time.monotonic()
        return True

    def _owner_in_the_way(self, wanted: Mapping[str, str], host: Inventory) -> Reason | None:
        entry, ownership = self._entry, self._node.ownership
        if entry.pod is None:
            # The owner may be this very pod, so rule 2 stands alone: where there is a rule 2.
            wanted = {i: r for i, r in wanted.items() if self._guard(r) is Guard.PODS}
        asker = handoff.applicant(entry.pod or "", wanted, host, entry.claim)
        return handoff.owner_in_the_way(asker, ownership.owners, ownership.gone, host)

    def _guard(self, resource: str) -> Guard:
        pool = self._node.picture.pools.get(resource)
        return pool.resource.guard if pool else Guard.PODS

    def _wait_for(self, obstacle: Reason) -> bool:
        if obstacle != self.obstacle:
            log.info("%s waits: %s", self.who, obstacle)
        self.obstacle, self._met_holder = obstacle, True
        return False
