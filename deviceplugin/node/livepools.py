"""Keeps the pools current from one scan to the next, at the cost of what has changed."""

from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.holds import BY_PREPARE, HoldKind
from deviceplugin.core.offers import pools
from deviceplugin.core.offers.pools import Pools
from deviceplugin.core.retention import policies
from deviceplugin.core.retention.policies import ReclaimRules
from deviceplugin.core.selection.resources import Config
from deviceplugin.core.state.usage import Usage
from deviceplugin.host.io.threads import in_thread
from deviceplugin.node.hardware import HardwareScan


class LivePools:
    """The pools of `serve`. Unlike a command's, they remember the devices that have been lost."""

    def __init__(self) -> None:
        self.pools: Pools = {}
        self.rules: ReclaimRules = {}
        """By device, the reclaim policy: what happens to a pod's data once the pod is gone."""
        # What the pools were last made from.
        self._host = Inventory({}, {})
        self._config = Config()
        self._pinned: frozenset[str] = frozenset()
        """The devices of shared groups that pods have. Each stays the one offered for its group."""
        self._being_removed: set[str] = set()
        self._lost_mdevs: frozenset[str] = frozenset()

    async def update(self, scan: HardwareScan, usage: Usage) -> frozenset[str] | None:
        """Brings `pools` and `rules` up to date.

        Returns the only devices whose offers can have changed, or None if any can have. A lost
        mediated device that merely stops being listed does not count as a change.
        """
        host, config, before = scan.inventory, scan.config, self.pools
        pinned, being_removed = usage.pinned(host), _being_removed(usage)
        is_same_choice = config is self._config and pinned == self._pinned

        changed: frozenset[str] | None = frozenset()
        if host is not self._host or not is_same_choice:
            # A device that `prepare` removes is not lost. Its hold may be gone before it shows so.
            removed = self._being_removed | being_removed
            previous = pools.without(before, removed) if removed else before
            if is_same_choice and scan.delta and scan.delta.since is self._host:
                self.pools = pools.reassign(host, config, previous, pinned, scan.delta.changed)
                changed = None if removed else scan.delta.changed
            else:
                self.pools = await in_thread(pools.assign, host, config, previous, pinned)
                changed = None
            self._lost_mdevs = pools.lost_mdevs(self.pools, host)
        self._drop_lost_mdevs(usage)

        if self.pools is not before or host is not self._host:
            self.rules = policies.rules(host, config, self.pools)
        self._host, self._config = host, config
        self._pinned, self._being_removed = pinned, being_removed
        return changed

    def _drop_lost_mdevs(self, usage: Usage) -> None:
        """Stops listing each lost mediated device once no pod has it, since it will not return."""
        if unused := {i for i in self._lost_mdevs if not usage.is_taken(i)}:
            self.pools = pools.without(self.pools, unused)
            self._lost_mdevs -= unused


def _being_removed(usage: Usage) -> set[str]:
    """The devices that `prepare` is taking away, because the configuration no longer has them."""
    holds = (hold for each in usage.holds.values() for hold in each)
    return {hold.device for hold in holds if hold.kind is HoldKind.CHANGE and hold.by == BY_PREPARE}
