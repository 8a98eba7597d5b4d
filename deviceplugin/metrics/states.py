"""What is read from the current state at each scrape."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from deviceplugin import logs
from deviceplugin.core.holds import HoldKind
from deviceplugin.core.names import printable
from deviceplugin.core.reasons import Cause
from deviceplugin.core.state.nodestate import DeviceStatus, State
from deviceplugin.host.devices import pciids, sysfs
from deviceplugin.host.io import deadlines
from deviceplugin.host.io.paths import PCI_DEVICES, Paths
from deviceplugin.metrics import PREFIX
from deviceplugin.node.node import Node

_HEALTH_CAUSES = sorted(
    set(Cause) - {Cause.NOT_SELECTED, Cause.COMPANION, Cause.BAD_REQUEST, Cause.RETAINED}
)
_DEVICE_LABELS = ("address", "pci_id", "model", "iommu_group", "state")
_OWNER_LABELS = ("pod_namespace", "pod_name", "pod_uid", "claim")


class NodeCollector(Collector):
    def __init__(self, node: Node) -> None:
        self._node = node
        self._began = time.time()
        self._loop = asyncio.get_running_loop()

    def collect(self) -> Iterator[Metric]:
        node, state = self._node, self._node.state
        offered = [(each.resource.name, each) for each in state.offered() if each.resource]
        offered += state.left_with_pods()
        names = list(dict.fromkeys([*state.pools, *(name for name, _ in offered)]))
        states = Counter((name, each.state) for name, each in offered)
        causes = Counter((name, each.reason.cause) for name, each in offered if each.reason)
        yield _gauge(
            "devices",
            "Advertised devices.",
            ["resource", "state"],
            (((name, state), states[name, state]) for name in names for state in State),
        )
        yield _gauge(
            "unhealthy_devices",
            "Devices that are advertised as Unhealthy.",
            ["resource", "cause"],
            (((name, c), causes[name, c]) for name in names for c in _HEALTH_CAUSES),
        )
        holds = Counter((name, hold.kind) for name, each in offered for hold in each.holds)
        yield _gauge(
            "holds",
            "What keeps advertised devices from new pods. A device can have several.",
            ["resource", "kind"],
            (((name, kind), holds[name, kind]) for name in names for kind in HoldKind),
        )
        retained = Counter((n, s.retained_for or "") for n, s in offered if s.retained_for)
        yield _gauge(
            "retained_devices",
            "Devices that only one namespace's pods can have.",
            ["resource", "retained_for"],
            retained.items(),
        )
        models = _models(node.machine, frozenset(each.device.pci_id for _, each in offered))
        yield _gauge(
            "device_info",
            "Always 1; for joins on the device or on its pod.",
            ["resource", *_DEVICE_LABELS, *_OWNER_LABELS],
            (((name, *_describe(each, models)), 1) for name, each in offered),
        )
        yield _gauge(
            "device_fault",
            "Always 1, for each device that is broken or gone, with its pod.",
            ["resource", "address", "cause", *_OWNER_LABELS[:2]],
            (
                ((name, each.device.id, each.reason.cause, *_describe(each, models)[5:7]), 1)
                for name, each in offered
                if each.reason and each.is_broken
            ),
        )
        quarantines = {
            (name, each.device.id): hold.since or self._began  # 0.2.0 kept no time
            for name, each in offered
            for hold in each.holds
            if hold.kind is HoldKind.QUARANTINE
        }
        yield _gauge(
            "quarantine_start_time_seconds",
            "Since when each device has been quarantined.",
            ["resource", "address"],
            quarantines.items(),
        )
        correctable = CounterMetricFamily(
            PREFIX + "pcie_correctable_errors",
            "PCIe errors that the hardware has corrected. They never count as a fault.",
            labels=["address"],
        )
        for address, count in _correctable_errors(node, [s.device.id for _, s in offered]).items():
            correctable.add_metric([address], count)
        yield correctable
        yield _gauge(
            "card_unresponsive",
            "Always 1, for each card of which a read has missed its deadline.",
            ["address"],
            (((card,), 1) for card in sorted(state.inventory.unresponsive)),
        )
        yield CounterMetricFamily(
            PREFIX + "log_lines_dropped", "Lines that nobody read in time.", logs.dropped_lines()
        )
        yield _gauge(
            "registered",
            "Whether kubelet is listening to the resource.",
            ["resource"],
            (((name,), node.is_registered(pool.resource)) for name, pool in state.pools.items()),
        )
        expecting = [(name, p) for name, p in state.pools.items() if p.resource.expect is not None]
        yield _gauge(
            "expected_devices",
            "How many devices the configuration expects.",
            ["resource"],
            (((name,), pool.resource.expect or 0) for name, pool in expecting),
        )
        yield _gauge(
            "missing_devices",
            "How many fewer than expected the resource has.",
            ["resource"],
            (((name,), state.shortfall(pool)) for name, pool in expecting),
        )
        pending = state.usage.pending
        yield _gauge(
            "prepare_pending",
            "Changes that `prepare --watch` has yet to make.",
            ["state"],
            [
                (["waiting"], sum(not p.failed for p in pending)),
                (["failed"], sum(p.failed for p in pending)),
            ],
        )
        age, tasks = time.monotonic() - node.scanned_at, len(asyncio.all_tasks(self._loop))
        for name, meaning, value in (
            ("last_scan_age_seconds", "Time since the whole host was last read.", age),
            ("tasks", "asyncio tasks; growth is a leak.", tasks),
            (
                "config_accepted",
                "Whether the configuration file is in order.",
                not node.live_config.problems.reason,
            ),
            (
                "state_usable",
                "Whether the state file can be read and written.",
                not node.state_file_problem,
            ),
        ):
            yield GaugeMetricFamily(PREFIX + name, meaning, value)


def _correctable_errors(node: Node, addresses: Iterable[str]) -> dict[str, int]:
    def count(address: str) -> int:
        return sysfs.aer_total(node.machine.host(f"{PCI_DEVICES}/{address}/aer_dev_correctable"))

    return deadlines.KERNEL.each(count, {i: node.state.inventory.card_of(i) for i in addresses})


def _gauge(
    name: str, meaning: str, labels: list[str], samples: Iterable[tuple[Iterable[str], float]]
) -> Metric:
    family = GaugeMetricFamily(PREFIX + name, meaning, labels=labels)
    for values, value in samples:
        family.add_metric([printable(str(text)) for text in values], value)
    return family


@lru_cache(maxsize=1)
def _models(paths: Paths, pci_ids: frozenset[str | None]) -> dict[str | None, str]:
    return pciids.names(paths, pci_ids)


def _describe(status: DeviceStatus, models: dict[str | None, str]) -> list[str]:
    device, owner = status.device, status.owner
    namespace, _, pod = ((owner and owner.name) or "").rpartition("/")
    return [
        device.id,
        device.pci_id or "",
        pciids.model(device, models) or "",
        "" if device.group is None else str(device.group),
        status.state,
        namespace,
        pod,
        owner.pod if owner else "",
        owner.claim.name if owner and owner.claim else "",
    ]
