"""Keeps track of the devices, their faults, and what the operator has said about them."""

import time
from collections.abc import Callable, Mapping

from msgspec import Struct

from deviceplugin.core import faults
from deviceplugin.core.devices import Inventory
from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.core.resources import Config, Resource
from deviceplugin.host import bindings, files, inventory, state
from deviceplugin.node import quarantine
from deviceplugin.node.ownership import Ownership
from deviceplugin.node.settings import LiveConfig, Settings
from deviceplugin.node.tasks import SETTLE_SECONDS, ProblemLog, Wakeup, in_thread


class HardwareScan(Struct, frozen=True):
    """What has not changed since the last scan is the same object as in that."""

    began: float
    inventory: Inventory
    config: Config
    resources: Mapping[str, Resource] = {}
    quarantine: state.Quarantine = state.Quarantine()
    quarantine_unknown: Reason | None = None
    """Set while the quarantine has never been read, so that any device could be in it."""
    prepared: state.Prepared = state.Prepared()


class Hardware:
    def __init__(
        self, settings: Settings, ownership: Ownership, on_read: Callable[[bool], None]
    ) -> None:
        """`on_read` is told whether the devices or the configuration have changed."""
        self.settings = settings
        self._ownership = ownership
        self._on_read = on_read
        self._quarantine: state.Quarantine | None = None
        self._quarantine_problems = ProblemLog("the quarantine file is in order again")
        self.live_config = LiveConfig(settings)
        self.changed = Wakeup()
        self.recoveries: dict[str, bool] = {}
        """How the kernel's attempts to recover devices have ended since the last scan."""
        self.latest = HardwareScan(time.monotonic(), Inventory({}, {}), Config())

    async def run(self) -> None:
        while True:
            await self.changed.wait(self.settings.rescan_interval, SETTLE_SECONDS)
            await self.read()

    async def read(self) -> None:
        before, ownership = self.latest, self._ownership
        recoveries, self.recoveries = self.recoveries, {}
        now = await in_thread(self._read_host, before)
        boot_id = await in_thread(files.boot_id, self.settings.paths)
        seen = faults.HardwareChange(
            before.inventory,
            now.inventory,
            recoveries,
            now.quarantine.cleared,
            boot_id,
            time.time(),
        )
        async with ownership.checked():
            await ownership.sync()
            await ownership.note(faults=faults.revise(ownership.ledger.faults, seen))
        self.latest = now
        self._on_read(now.inventory is not before.inventory or now.config is not before.config)

    def _read_host(self, before: HardwareScan) -> HardwareScan:
        began, paths = time.monotonic(), self.settings.paths
        self.live_config.reload()
        config = self.live_config.config
        try:
            self._quarantine, problem = quarantine.read(paths, self._quarantine)
        except Refused as refusal:
            problem = refusal.reasons[0]
        self._quarantine_problems.report(problem)
        host = inventory.read(paths, config, lean=not self.settings.cluster)
        return HardwareScan(
            began,
            before.inventory if host == before.inventory else host,
            config,
            config.by_name(host.devices.values()),
            self._quarantine or state.Quarantine(),
            None if self._quarantine else problem,
            bindings.in_progress(paths),
        )
