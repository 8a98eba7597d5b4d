"""Look again, compare, publish.

Three loops look: `Hardware`, `Pods` and `Holders`. None waits for another. Whatever one of them
finds, the loop here composes a new picture. An event only says "look now", so a lost event costs
delay and nothing else.
"""

import asyncio
from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from deviceplugin.core import pools
from deviceplugin.core.devices import Inventory
from deviceplugin.core.names import DOMAIN
from deviceplugin.core.picture import Picture, compose
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.resources import Api, Config, Guard, Resource
from deviceplugin.core.usage import Usage
from deviceplugin.host import inventory
from deviceplugin.node import accounts, journal
from deviceplugin.node.allocations import Allocations
from deviceplugin.node.artifacts import Artifacts
from deviceplugin.node.hardware import Hardware, Reading
from deviceplugin.node.holders import Holders
from deviceplugin.node.meter import Meter
from deviceplugin.node.ownership import Ownership
from deviceplugin.node.pods import Pods
from deviceplugin.node.settings import Settings
from deviceplugin.node.tasks import Latest, Trigger, first_of, in_thread


class Node:
    def __init__(self, settings: Settings) -> None:
        self._stale = Trigger()
        self.settings = settings
        self.paths = settings.paths
        self.meter = Meter()
        self.pictures = Latest(Picture(Inventory({}, {}), Config(), {}, Usage(), {}))
        self.allocations = Allocations()
        self.ownership = Ownership(self.paths, self._stale.pull)
        self.hardware = Hardware(settings, self.ownership, self._hardware_was_read)
        self.holders = Holders(self.paths, settings.rescan_interval, self._stale.pull)
        self.pods = Pods(
            settings,
            self.hardware,
            self.ownership,
            self.allocations,
            self.pictures,
            self._stale.pull,
        )
        self.scanned_at = self.hardware.latest.began
        """When the hardware in the current picture was read."""
        self.started = False
        self.registered: set[str] = set()
        """The resources, and the DRA driver, that kubelet is listening to."""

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
        await self.hardware.read()
        await asyncio.gather(self.pods.read(), self.holders.scan())
        await self._publish()
        self.started = True

    async def run(self) -> None:
        await first_of(
            self.hardware.run(), self.pods.run(), self.holders.run(), self._publish_loop()
        )

    def look_again(self, resource: str, device_ids: Sequence[str]) -> Inventory:
        """These devices' groups as they are now. Raises Refused unless a VM could open them."""
        picture = self.picture
        offers = picture.pools[resource].offers if resource in picture.pools else {}
        now = inventory.look_again(
            self.paths, picture.inventory, filter(offers.__contains__, device_ids)
        )
        if reason := picture.refusal(resource, device_ids, now):
            if reason.cause is not Cause.BAD_REQUEST:
                self.hardware.changed.pull()  # or kubelet would go on picking that device
            raise Refused(reason)
        return now

    def allocated(self, resource: str, device_ids: Sequence[str]) -> None:
        picture = self.picture
        guard = picture.pools[resource].resource.guard
        self.allocations.record(resource, device_ids, gated=guard is not Guard.OFF)
        if any(len(picture.inventory.member_ids(device_id)) > 1 for device_id in device_ids):
            self._stale.pull()  # only in a shared group can this change what is advertised

    def admitted(self, device_ids: Collection[str]) -> None:
        self.allocations.passed(device_ids)
        self.pods.expect()
        self.pods.changed.pull()

    def _hardware_was_read(self, changed: bool) -> None:
        if changed:
            now = self.hardware.latest
            self.holders.watch(now.inventory if Guard.FULL in now.config.guards else None)
            if self.started:
                self.pods.changed.pull()
        self._stale.pull()

    async def _publish_loop(self) -> None:
        while True:
            await self._stale.wait()
            await self._publish()

    async def _publish(self) -> None:
        before, reading = self.picture, self.hardware.latest
        host, config, assigned = reading.inventory, reading.config, before.pools
        changed = host is not before.inventory or config is not before.config
        pinned = pools.pinned(self._usage(reading), host)
        if changed or pinned != self._pinned:
            assigned = await in_thread(pools.assign, host, config, before.pools, pinned)
            self._pinned = pinned
        if assigned is not before.pools or reading.began != self.scanned_at:
            self._unserved = await in_thread(self._artifacts.write, assigned, host)
        unserved = self._unserved
        if reading.quarantine_unknown:
            unserved = dict.fromkeys(assigned, reading.quarantine_unknown)

        picture = compose(host, config, assigned, self._usage(reading), unserved)
        self.scanned_at = reading.began
        if changed or picture != before:
            journal.log_changes(before, picture)
            self.pictures.set(picture)

    def _usage(self, reading: Reading) -> Usage:
        usage = accounts.usage(
            reading.inventory,
            self.pods.account,
            self.ownership.ledger,
            self.ownership.gone,
            self.holders.latest.value.processes,
            reading.quarantine.devices,
        )
        return replace(usage, given={**usage.given, **self.allocations.pending()})
