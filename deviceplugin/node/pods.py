"""Keeps track of what kubelet has given to which pod, and of which pods are gone."""

import time
from collections.abc import Callable, Collection

from deviceplugin.core import handoff
from deviceplugin.core.nodestate import NodeState
from deviceplugin.node import accounts
from deviceplugin.node.allocations import Allocations
from deviceplugin.node.hardware import Hardware
from deviceplugin.node.ownership import Ownership
from deviceplugin.node.tasks import SETTLE_SECONDS, Latest, Wakeup, in_thread

# A pod ends, and another plugin leaves, without any event that we could see.
_POD_POLL_SECONDS = 0.5
_RIVAL_POLL_SECONDS = 2
_STARTUP_SECONDS = 30
"""How long a pod that kubelet has named may take to show in its cgroup."""


class Pods:
    def __init__(
        self,
        hardware: Hardware,
        ownership: Ownership,
        states: Latest[NodeState],
        on_change: Callable[[], None],
    ) -> None:
        self._settings = hardware.settings
        self._hardware = hardware
        self._ownership = ownership
        self.allocations = Allocations()
        self._states = states
        self._on_change = on_change
        self._expected_until = 0.0
        self.changed = Wakeup()
        self.account = accounts.KubeletAccount()

    def passed(self, device_ids: Collection[str]) -> None:
        self.allocations.passed(device_ids)
        self._expected_until = time.monotonic() + _STARTUP_SECONDS
        self.changed.set()

    async def run(self) -> None:
        read_at, ownership = time.monotonic(), self._ownership
        while True:
            usage, interval = self._states.value.usage, self._settings.rescan_interval
            if usage.rival_offers or usage.rival_grants:
                interval = min(interval, _RIVAL_POLL_SECONDS)
            prompted = await self.changed.wait(_POD_POLL_SECONDS, SETTLE_SECONDS)
            if prompted or time.monotonic() > read_at + interval:
                read_at = time.monotonic()
                await self.read()
            elif time.monotonic() < self._expected_until:
                await self._look_at_cgroups()
            elif usage.owners:
                async with ownership.checked(pods={o.pod for o in usage.owners} - ownership.gone):
                    pass

    async def read(self) -> None:
        ours = {*self._hardware.latest.resource_names, *self._states.value.pools}
        account = await in_thread(accounts.read_kubelet, self._settings.paths, ours)
        if account.assignments != self.account.assignments:
            self._expected_until = time.monotonic() + _STARTUP_SECONDS
        if account != self.account:
            self.account = account
            self._on_change()
        await self._look_at_cgroups()

    async def _look_at_cgroups(self) -> None:
        """See who is gone, and take in the pods that run without having met the gate."""
        scan, ownership = self._hardware.latest, self._ownership
        host, ours = scan.inventory, scan.resource_names
        assigned = [a for a in self.account.assignments if handoff.devices_of(a, host, ours)]
        pods = {owner.pod for owner in ownership.ledger.owners} | {each.pod for each in assigned}
        async with ownership.checked(pods=pods) as records:
            ungated = self.allocations.ungated(assigned)
            owners = handoff.adopt(ungated, records.owners, records.gone, host, ours)
            owners = handoff.forget(owners, records.gone, host)
            await ownership.note(owners=accounts.with_names(owners, self.account))
