"""Makes a new `NodeState` whenever one of the loops has news, and publishes it if it differs.

The loops look by themselves, and none waits for another. An event only tells a loop to look now, so
a lost event costs delay and nothing else. The front ends follow `states`: ListAndWatch sends
kubelet a new list whenever a new state changes what it would say.
"""

import asyncio
import logging
from collections.abc import Mapping

from deviceplugin.core.fabric.board import FabricReport
from deviceplugin.core.offers.pools import Pools
from deviceplugin.core.reasons import Reason
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.host.io.paths import Paths
from deviceplugin.look.observations import Observations
from deviceplugin.node.artifacts import Artifacts
from deviceplugin.node.granting import Allocations
from deviceplugin.node.handoff.podwatch import PodWatch
from deviceplugin.node.handoff.processwatch import ProcessWatch
from deviceplugin.node.handoff.waits import GateWaits
from deviceplugin.node.hardware import HardwareScan, HardwareWatch
from deviceplugin.node.ledger import LiveLedger
from deviceplugin.node.livepools import LivePools
from deviceplugin.node.reports import journal
from deviceplugin.node.retention.tracker import RetentionTracker
from deviceplugin.tasks import Latest, Wakeup

log = logging.getLogger(__name__)

_BURST_SECONDS = 0.02


class Reconciler:
    """The loop that turns what the other loops have found into the node's state."""

    def __init__(
        self,
        paths: Paths,
        states: Latest[NodeState],
        stale: Wakeup,
        *,
        ledger: LiveLedger,
        hardware: HardwareWatch,
        pods: PodWatch,
        processes: ProcessWatch,
        retention: RetentionTracker,
        allocations: Allocations,
        waits: GateWaits,
    ) -> None:
        """`stale` is set by whoever has news."""
        self._states, self._stale = states, stale
        self._ledger, self._hardware, self._retention = ledger, hardware, retention
        self._pods, self._processes = pods, processes
        self._allocations, self._waits = allocations, waits
        self._pools = LivePools()
        self._artifacts = Artifacts(paths)
        self._publishing = asyncio.Lock()
        self.published_scan = hardware.latest
        """The scan of the hardware that the published state was made from."""
        self.not_extended: tuple[str, ...] = ()
        """See `Usage.not_extended`. The DRA front end finds that out."""
        self.without_class: tuple[str, ...] = ()
        self.fabric: FabricReport | None = None
        """What Fabric Manager has last said to the `FabricKeeper`."""

    def observe(self, scan: HardwareScan | None = None) -> Observations:
        """What the loops have last found. `scan` stands in for the latest one of the hardware."""
        scan = scan or self._hardware.latest
        problem = self._ledger.problems.reason or self._retention.problems.reason
        return Observations(
            host=scan.inventory,
            config=scan.config,
            stored=scan.stored,
            kubelet=self._pods.kubelet,
            ledger=self._ledger.current,
            gone=self._ledger.gone,
            processes=self._processes.latest.value.processes,
            problems=(problem, *scan.stored.problems) if problem else scan.stored.problems,
            just_granted=self._allocations.just_granted(),
            waits=self._waits.all(),
            not_extended=self.not_extended,
            without_class=self.without_class,
            fabric=self.fabric,
        )

    async def run(self) -> None:
        while True:
            await self._stale.wait()
            if self._hardware.latest is self.published_scan:
                # News of pods comes in bursts, and one state will do for all of it.
                await asyncio.sleep(_BURST_SECONDS)
                self._stale.clear()
            await self.publish()

    async def publish(self) -> None:
        """Builds the state from what the loops have found by now, and publishes it."""
        async with self._publishing:
            before, scan = self._states.value, self._hardware.latest
            state = await self._build(scan)
            is_edited = scan.edits != self.published_scan.edits
            self.published_scan = scan
            # Comparing two inventories is slow, and a new one always differs.
            if is_edited or state.inventory is not before.inventory or state != before:
                self._states.set(state)
                await asyncio.sleep(0)  # kubelet is told first, since a log line takes a moment
                if is_edited:  # only now, so that whoever waits for this line can rely on the edit
                    log.info("applying the edited configuration")
                journal.log_changes(before, state)

    async def _build(self, scan: HardwareScan) -> NodeState:
        seen = self.observe(scan)
        changed = await self._pools.update(scan, seen.usage)
        pools, rules = self._pools.pools, self._pools.rules

        # The files come first: kubelet may start a container as soon as it sees a device listed.
        if scan.began != self.published_scan.began:
            changed = None  # each whole or timed read also brings back a deleted file
        await self._artifacts.update(pools, seen.usage, seen.host, changed)

        # Pods may have come and gone while those two steps waited for their threads.
        if (latest := self.observe(scan)) != seen:
            seen = latest
        retention = await self._retention.assess(seen.situation(rules))
        return seen.state(pools, rules, retention, self._unserved(seen, pools))

    def _unserved(self, seen: Observations, pools: Pools) -> Mapping[str, Reason]:
        """The devices to withhold from kubelet because of our own files, each with the reason.

        While the quarantines or exclusions have never been readable, that is every device.
        Otherwise it is the devices of each resource whose CDI spec cannot be written.
        """
        if seen.stored.holds_unknown:
            return dict.fromkeys(seen.host.devices, seen.stored.holds_unknown)
        return {
            device_id: reason
            for resource, reason in self._artifacts.unserved_resources.items()
            for device_id in pools[resource].offers
        }
