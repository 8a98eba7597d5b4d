"""Look again, compare, publish.

Three loops look: at the hardware and the configuration, at kubelet and its pods, and (in `Holders`)
at processes. None waits for another. Whatever one of them finds, a fourth composes a new picture.
An event only says "look now", so a lost event costs delay and nothing else.
"""

import asyncio
import time
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from deviceplugin.core import faults, handoff, pools, reasons
from deviceplugin.core.devices import Inventory
from deviceplugin.core.names import DOMAIN
from deviceplugin.core.picture import Picture, compose
from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.core.resources import Api, Config, Guard, Resource
from deviceplugin.core.usage import Usage
from deviceplugin.host import files, inventory, state
from deviceplugin.node import accounts, journal
from deviceplugin.node.allocations import Allocations
from deviceplugin.node.artifacts import Artifacts
from deviceplugin.node.holders import Holders
from deviceplugin.node.meter import Meter
from deviceplugin.node.ownership import Ownership
from deviceplugin.node.settings import LiveConfig, Settings
from deviceplugin.node.tasks import Latest, Notice, Trigger, first_of, in_thread

_SETTLE_SECONDS = 0.05
_POD_POLL_SECONDS = 0.5
_STARTUP_SECONDS = 30
"""How long a pod that kubelet has named may take to show in its cgroup."""


class Node:
    def __init__(self, settings: Settings, meter: Meter) -> None:
        self.settings = settings
        self.paths = settings.paths
        self.meter = meter
        self.live_config = LiveConfig(settings)
        self.hardware_changed = Trigger()
        self.kubelet_changed = Trigger()
        self.recoveries: dict[str, bool] = {}
        self._stale = Trigger()
        self.ownership = Ownership(self.paths, self._stale.pull)
        self.holders = Holders(self.paths, settings.rescan_interval, self._stale.pull)
        self.allocations = Allocations()
        self.pictures = Latest(Picture(Inventory({}, {}), Config(), {}, Usage(), {}))
        self.scanned_at = time.monotonic()
        """When the hardware in the current picture was read."""
        self.started = False
        self.registered: set[str] = set()
        """The resources, and the DRA driver, that kubelet is listening to."""

        self._inventory = self.picture.inventory
        self._config = self.picture.config
        self._ours: set[str] = set()
        self._read_at = self.scanned_at
        self._account = accounts.KubeletAccount()
        self._pods_expected_until = 0.0
        self._quarantine: state.Quarantine | Reason | None = None
        self._quarantine_notice = Notice("the quarantine file is in order again")
        self._pinned: frozenset[str] = frozenset()
        self._artifacts = Artifacts(self.paths)
        self._unserved: Mapping[str, Reason] = {}

    @property
    def picture(self) -> Picture:
        return self.pictures.value

    def is_registered(self, resource: Resource) -> bool:
        return (DOMAIN if resource.api is Api.DRA else resource.name) in self.registered

    async def start(self) -> None:
        """The first picture is complete: kubelet fails pods on a list that is not."""
        await self._read_hardware()
        await asyncio.gather(self._read_kubelet(), self.holders.scan())
        await self._publish()
        self.started = True

    async def run(self) -> None:
        await first_of(
            self._hardware_loop(), self._kubelet_loop(), self.holders.run(), self._publish_loop()
        )

    def look_again(self, resource: str, device_ids: Sequence[str]) -> Inventory:
        """These devices' groups as they are now. Raises Refused unless a VM could open them."""
        picture = self.picture
        offers = picture.pools[resource].offers if resource in picture.pools else {}
        now = inventory.look_again(
            self.paths, picture.inventory, filter(offers.__contains__, device_ids)
        )
        if reason := picture.refusal(resource, device_ids, now):
            if reason.cause is not reasons.Cause.BAD_REQUEST:
                self.hardware_changed.pull()  # or kubelet would go on picking that device
            raise Refused(reason)
        return now

    def admitted(self, device_ids: Iterable[str]) -> None:
        self.allocations.passed(list(device_ids))
        self._pods_expected_until = time.monotonic() + _STARTUP_SECONDS
        self.kubelet_changed.pull()

    def allocated(self, resource: str, device_ids: Sequence[str]) -> None:
        guard = self.picture.pools[resource].resource.guard
        self.allocations.record(resource, device_ids, gated=guard is not Guard.OFF)
        if any(len(self._inventory.member_ids(device_id)) > 1 for device_id in device_ids):
            self._stale.pull()  # only in a shared group can this change what is advertised

    async def _hardware_loop(self) -> None:
        while True:
            await self.hardware_changed.wait(self.settings.rescan_interval, _SETTLE_SECONDS)
            await self._read_hardware()
            self._stale.pull()

    async def _read_hardware(self) -> None:
        began, before = time.monotonic(), self._inventory
        recoveries, self.recoveries = self.recoveries, {}
        now = await in_thread(self._read_host)
        cleared = self._quarantine.cleared if isinstance(self._quarantine, state.Quarantine) else {}
        seen = faults.Observation(before, now, recoveries, cleared, files.boot_id(), time.time())
        async with self.ownership.lock:
            await self.ownership.sync()
            await self.ownership.note(faults=faults.revise(self.ownership.ledger.faults, seen))
        config = self.live_config.config
        if now is not before or config is not self._config:
            self._ours = config.resource_names(now.devices.values())
            self.holders.watch(now if Guard.FULL in config.guards else None)
            if self.started:
                self.kubelet_changed.pull()
        self._inventory, self._config, self._read_at = now, config, began

    def _read_host(self) -> Inventory:
        self.live_config.reload()
        try:
            self._quarantine = state.load(self.paths, state.Quarantine)
            self._quarantine_notice.report(None)
        except Refused as refusal:
            self._quarantine_notice.report(refusal)
            self._quarantine = self._quarantine or refusal.reasons[0]
        now = inventory.read(self.paths, self.live_config.config, lean=True)
        return self._inventory if now == self._inventory else now

    async def _kubelet_loop(self) -> None:
        read_at = time.monotonic()
        while True:
            usage = self.picture.usage
            # A pod ends, and another plugin leaves, without any event that we could see.
            rivals = usage.rival_offers or usage.rival_grants
            due = read_at + min(self.settings.rescan_interval, 2 if rivals else float("inf"))
            if (
                await self.kubelet_changed.wait(_POD_POLL_SECONDS, _SETTLE_SECONDS)
                or time.monotonic() > due
            ):
                read_at = time.monotonic()
                await self._read_kubelet()
            elif time.monotonic() < self._pods_expected_until:
                await self._look_at_pods()
            elif usage.owners:
                async with self.ownership.lock:
                    await self.ownership.look({o.pod for o in usage.owners} - self.ownership.gone)

    async def _read_kubelet(self) -> None:
        account = await in_thread(
            accounts.read_kubelet, self.paths, self._ours.union(self.picture.pools)
        )
        if account.assignments != self._account.assignments:
            self._pods_expected_until = time.monotonic() + _STARTUP_SECONDS
        if account != self._account:
            self._account = account
            self._stale.pull()
        await self._look_at_pods()

    async def _look_at_pods(self) -> None:
        """See who is gone, and take in the pods that run without having met the gate."""
        host, ours, ownership = self._inventory, self._ours, self.ownership
        async with ownership.lock:
            ungated = self.allocations.ungated(self._account.assignments)
            ungated = [each for each in ungated if handoff.devices_of(each, host, ours)]
            await ownership.look({o.pod for o in ownership.owners} | {a.pod for a in ungated})
            owners = handoff.adopt(ungated, ownership.owners, ownership.gone, host, ours)
            owners = handoff.forget(owners, ownership.gone, host)
            await ownership.note(accounts.with_names(owners, self._account))

    async def _publish_loop(self) -> None:
        while True:
            await self._stale.wait()
            await self._publish()

    async def _publish(self) -> None:
        before, host, config = self.picture, self._inventory, self._config
        read_at, assigned = self._read_at, before.pools
        pinned = pools.pinned(self._usage(host), host)
        if host is not before.inventory or config is not before.config or pinned != self._pinned:
            assigned = await in_thread(pools.assign, host, config, before.pools, pinned)
            self._pinned = pinned
        if assigned is not before.pools or read_at != self.scanned_at:
            self._unserved = await in_thread(self._artifacts.write, assigned, host)
        unserved = self._unserved
        if isinstance(self._quarantine, Reason):  # any device could be in it
            unserved = dict.fromkeys(assigned, self._quarantine)

        picture = compose(host, config, assigned, self._usage(host), unserved)
        self.scanned_at = read_at
        if picture != before or host is not before.inventory or config is not before.config:
            journal.log_changes(before, picture)
            self.pictures.set(picture)

    def _usage(self, host: Inventory) -> Usage:
        quarantine, ownership = self._quarantine, self.ownership
        usage = accounts.usage(
            host,
            self._account,
            ownership.ledger,
            ownership.gone,
            self.holders.latest.value.processes,
            quarantine.devices if isinstance(quarantine, state.Quarantine) else {},
        )
        return replace(usage, given={**usage.given, **self.allocations.pending()})
