"""Wires the parts of `serve` together. `Node` is all that a front end may use."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.fabric.board import FabricReport
from deviceplugin.core.names import DOMAIN
from deviceplugin.core.reasons import Reason
from deviceplugin.core.selection.resources import Api, Config, Resource
from deviceplugin.core.state import nvlink
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.core.state.usage import Usage
from deviceplugin.look.observations import Observations
from deviceplugin.look.settings import Settings
from deviceplugin.node.advice import AdviceFacts
from deviceplugin.node.events import EventRouter
from deviceplugin.node.granting import Allocations, Granting
from deviceplugin.node.handoff.askers import Askers
from deviceplugin.node.handoff.claims import ClaimOwners
from deviceplugin.node.handoff.gate import Gate
from deviceplugin.node.handoff.gateretention import GateRetention
from deviceplugin.node.handoff.podwatch import PodWatch
from deviceplugin.node.handoff.processwatch import ProcessWatch
from deviceplugin.node.handoff.waits import GateWaits
from deviceplugin.node.hardware import HardwareWatch
from deviceplugin.node.ledger import LiveLedger
from deviceplugin.node.reconciler import Reconciler
from deviceplugin.node.registrations import Registrations
from deviceplugin.node.reports import history, receipts, served
from deviceplugin.node.reports.meter import Meter
from deviceplugin.node.retention.evidence import RetentionEvidence
from deviceplugin.node.retention.tracker import RetentionTracker
from deviceplugin.tasks import Latest, Wakeup, first_of

if TYPE_CHECKING:
    from deviceplugin.node.handoff.fabrickeeper import FabricKeeper


class Node:
    """One running node. The loops, the ledger and its lock stay inside `node/`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.machine = settings.machine
        self.states = Latest(NodeState(Inventory({}, {}), Config(), {}, Usage(), {}))
        """The node's state, which is replaced after each change."""
        self.started = False
        """Whether the first state has been published."""
        self.meter = Meter()
        self.registrations = Registrations()
        self.config_status: Latest[tuple[str, Reason | None]] = Latest(("", None))
        """The accepted file's digest, and why an edit is refused. Neither shows in the state."""
        self.report_failures: dict[str, str] = {}
        """What keeps the node's VFIONode from being current, by what could not be done."""

        self._stale = Wakeup()
        on_change = self._stale.set
        self.allocations = Allocations()
        waits = GateWaits(on_change)
        self._ledger = LiveLedger(settings.store, on_change)
        self._hardware = HardwareWatch(settings, self._ledger, self._hardware_was_read)
        self._processes = ProcessWatch(self.machine, settings.rescan_interval, on_change)
        self._pods = PodWatch(
            settings, self.states, self._hardware, self._ledger, self.allocations, waits, on_change
        )
        self._retention = RetentionTracker(settings, self._hardware, on_change)
        self._evidence = RetentionEvidence(settings, self.states, self._retention)
        self._reconciler = Reconciler(
            self.machine,
            self.states,
            self._stale,
            ledger=self._ledger,
            hardware=self._hardware,
            pods=self._pods,
            processes=self._processes,
            retention=self._retention,
            allocations=self.allocations,
            waits=waits,
        )
        self.events = EventRouter(
            settings, self._hardware, self._pods, self._processes, self._retention
        )

        self.live_config = self._hardware.live_config
        self.kubelets_listing = self._pods.listing
        self.advice = AdviceFacts(self.machine, self.allocations, self.observe)
        self.granting = Granting(
            self.machine,
            self.states,
            self._hardware,
            self.allocations,
            self._pods.existing_pods,
            on_change,
        )
        self.askers = Askers(self.machine, self._pods, self._ledger, self.allocations)
        self.claims = ClaimOwners(self._ledger, self._retention)
        self.gate = Gate(
            settings,
            self.states,
            ledger=self._ledger,
            hardware=self._hardware,
            pods=self._pods,
            processes=self._processes,
            retention=GateRetention(self.states, self._retention, self._evidence, self.observe),
            askers=self.askers,
            allocations=self.allocations,
            waits=waits,
            fabric=lambda: self._fabric,
        )

    @cached_property
    def _fabric(self) -> "FabricKeeper":
        """Made on first use, so that a node without NVSwitches imports none of that."""
        from deviceplugin.node.handoff.fabrickeeper import FabricKeeper

        return FabricKeeper(
            self.settings,
            self.states,
            ledger=self._ledger,
            hardware=self._hardware,
            pods=self._pods,
            processes=self._processes,
            on_report=self._fabric_was_asked,
        )

    @property
    def state(self) -> NodeState:
        return self.states.value

    @property
    def scanned_at(self) -> float:
        """When the hardware in the current state was read, by `time.monotonic`."""
        return self._reconciler.published_scan.began

    @property
    def state_file_problem(self) -> Reason | None:
        """What is wrong with the ledger's file or the records of retention, if anything is."""
        return self._ledger.problems.reason or self._retention.problems.reason

    def observe(self) -> Observations:
        """What the loops have last found. It may be a moment ahead of `state`."""
        return self._reconciler.observe()

    def is_registered(self, resource: Resource) -> bool:
        name = DOMAIN if resource.api is Api.DRA else resource.name
        return name in self.registrations.accepted

    def count_with(self, meter: Meter) -> None:
        self.meter = self.gate.meter = meter

    def lock_instance(self) -> None:
        """Takes the state directory for this `serve`, or raises Refused if another one has it."""
        self._hardware.lock_instance()

    async def start(self) -> None:
        """Publishes the first state. It must be whole: kubelet fails pods on a partial list."""
        await self._retention.start()
        await self._hardware.read()
        await asyncio.gather(self._pods.read(), self._processes.start())
        if fabric := nvlink.settings(self._hardware.latest.config, self.observe().usage):
            await self._fabric.read(fabric)
        await self._reconciler.publish()
        self.started = True

    async def run(self) -> None:
        """Runs every loop. If one ends, all do: a dead one would leave stale devices advertised."""
        await first_of(
            self._hardware.run(),
            self._pods.run(),
            self._processes.run(),
            self._retention.run(),
            self._evidence.run(),
            self.events.run(),
            self._keep_fabric(),
            self._reconciler.run(),
            history.keep(self.settings.store, self.states),
            receipts.log_each(self.settings.store, self.events.history, self.settings.node_name),
            served.keep(self.settings, self.states, self.allocations.just_granted),
        )

    async def _keep_fabric(self) -> None:
        async for state in self.states.follow():
            if nvlink.settings(state.config, state.usage):
                await self._fabric.run()

    async def refresh(self) -> None:
        """Returns once the state shows what is on disk now."""
        await asyncio.gather(self._hardware.read(), self._retention.read())
        await self._reconciler.publish()

    def relabel(self, labels: Mapping[str, str]) -> None:
        """Takes the Node's labels from the API server, unless an option has given others."""
        if self.settings.node_labels is None and labels != self.live_config.labels:
            self.live_config.labels = labels
            self._hardware.changed.set()

    def set_not_extended(self, resources: Sequence[str], without_class: Sequence[str]) -> None:
        """Says which resources have `extendedResource: true`, while their DeviceClass does not."""
        self._reconciler.not_extended = tuple(resources)
        self._reconciler.without_class = tuple(without_class)
        self._stale.set()

    def _hardware_was_read(self, has_changed: bool) -> None:
        config_status = self.live_config.digest, self.live_config.problems.reason
        if config_status != self.config_status.value:
            self.config_status.set(config_status)
        if has_changed:
            scan = self._hardware.latest
            self._processes.watch(scan.inventory, scan.config.guards)
            if self.started:
                self._pods.changed.set()
        self._stale.set()

    def _fabric_was_asked(self, report: FabricReport | None) -> None:
        self._reconciler.fabric = report
        self._stale.set()
