"""The metrics that are read from the node's current state, at each scrape.

`NodeCollector.collect` calls one function for each metric, or for a few of one subject.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from deviceplugin import logs
from deviceplugin.core.holds import HoldKind
from deviceplugin.core.names import printable
from deviceplugin.core.reasons import Cause
from deviceplugin.core.state import strangers
from deviceplugin.core.state.nodestate import DeviceStatus, NodeState, State
from deviceplugin.doctor.findings import Finding
from deviceplugin.host.devices import pciids, sysfs
from deviceplugin.host.io import deadlines
from deviceplugin.host.io.paths import PCI_DEVICES, Paths
from deviceplugin.metrics import PREFIX, cards, fabric
from deviceplugin.metrics.faults import DeviceFaults
from deviceplugin.node.node import Node

_HEALTH_CAUSES = sorted(
    set(Cause) - {Cause.NOT_SELECTED, Cause.COMPANION, Cause.BAD_REQUEST, Cause.RETAINED}
)
"""The causes for which an advertised device can be Unhealthy."""

_Advertised = Sequence[tuple[str, DeviceStatus]]
"""Each device with its resource's name: the offered ones, and those that would be if sound."""
_Sample = tuple[Sequence[str], float]
"""One series of a metric: the values of its labels, and its own value."""


class NodeCollector(Collector):
    """Reads the node for Prometheus. It is made on the event loop, and called in other threads."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._started_at = time.time()
        self._loop = asyncio.get_running_loop()
        self._faults = DeviceFaults(node)

    def collect(self) -> Iterator[Metric]:
        node = self._node
        faults = self._faults.find()
        state = node.state
        advertised = [
            (status.resource.name, status) for status in state.offered() if status.resource
        ]
        advertised += state.left_with_pods()
        advertised += _kept_from_resources(state, faults)

        yield from _device_counts(state, advertised)
        yield _device_info(node.machine, advertised)
        yield _device_faults(advertised, faults)
        yield _waiting_strangers(state)
        yield _quarantine_start_times(advertised, self._started_at)
        yield _correctable_errors(node, advertised)
        yield _unresponsive_cards(state)
        yield CounterMetricFamily(
            PREFIX + "log_lines_dropped", "Lines that nobody read in time.", logs.dropped_lines()
        )
        yield from _resources(node, state)
        yield _pending_changes(state)
        yield from fabric.collect(state)
        yield from cards.collect(self._faults.cards)
        yield from _own_health(node, self._loop)


def _device_counts(state: NodeState, advertised: _Advertised) -> Iterator[Metric]:
    """How many devices each resource has in each state, with each cause, and under each hold."""
    resources = list(dict.fromkeys([*state.pools, *(name for name, _ in advertised)]))

    def count(found: Iterable[tuple[str, str]], label_values: Sequence[str]) -> list[_Sample]:
        """A sample for every resource and value, so that a series is 0 rather than missing."""
        counts = Counter(found)
        keys = [(name, value) for name in resources for value in label_values]
        return [(key, counts[key]) for key in keys]

    states = [(name, status.state) for name, status in advertised]
    yield _gauge(
        "devices", "Advertised devices.", ["resource", "state"], count(states, list(State))
    )
    causes = [(name, status.reason.cause) for name, status in advertised if status.reason]
    yield _gauge(
        "unhealthy_devices",
        "Devices that are advertised as Unhealthy.",
        ["resource", "cause"],
        count(causes, _HEALTH_CAUSES),
    )
    holds = [(name, hold.kind) for name, status in advertised for hold in status.holds]
    yield _gauge(
        "holds",
        "What keeps advertised devices from new pods. A device can have several.",
        ["resource", "kind"],
        count(holds, list(HoldKind)),
    )
    retained = [(name, status.retained_for) for name, status in advertised if status.retained_for]
    yield _gauge(
        "retained_devices",
        "Devices that only one namespace's pods can have.",
        ["resource", "retained_for"],
        Counter(retained).items(),
    )


def _device_info(paths: Paths, advertised: _Advertised) -> Metric:
    models = _model_names(paths, frozenset(status.device.pci_id for _, status in advertised))
    samples = []
    for resource, status in advertised:
        device = status.device
        owner = status.owner
        of_device = [
            device.id,
            device.pci_id or "",
            pciids.model(device, models) or "",
            "" if device.group is None else str(device.group),
            status.state,
        ]
        namespace, pod_name = _owner_namespace_and_name(status)
        pod_uid = owner.pod if owner else ""
        claim = owner.claim.name if owner and owner.claim else ""
        samples.append(([resource, *of_device, namespace, pod_name, pod_uid, claim], 1))
    device_labels = ["address", "pci_id", "model", "iommu_group", "state"]
    return _gauge(
        "device_info",
        "Always 1; for joins on the device or on its pod.",
        ["resource", *device_labels, "pod_namespace", "pod_name", "pod_uid", "claim"],
        samples,
    )


@lru_cache(maxsize=1)
def _model_names(paths: Paths, pci_ids: frozenset[str | None]) -> dict[str | None, str]:
    """The names from pci.ids, which is read again only when the node's set of models changes."""
    return pciids.names(paths, pci_ids)


def _owner_namespace_and_name(status: DeviceStatus) -> tuple[str, str]:
    """The namespace and the name of the pod that owns the device. Empty where they are unknown."""
    if not status.owner or not status.owner.name:
        return "", ""
    namespace, _, name = status.owner.name.rpartition("/")
    return namespace, name


def _kept_from_resources(state: NodeState, faults: Sequence[Finding]) -> _Advertised:
    """The selected devices that a fault keeps out of their pools, such as one on a host driver.

    Whether kubelet lists such a device depends only on whether `serve` ever saw it sound.
    """
    found = []
    for device in state.inventory.present(dict.fromkeys(fault.device or "" for fault in faults)):
        resource = state.config.resource_for(device)
        if resource and not state.pool_of(device.id):
            status = state.status(device)
            is_counted = status.owner and device.id in status.owner.given  # as left with its pod
            if status.reason and status.reason.cause in _HEALTH_CAUSES and not is_counted:
                found.append((resource.name, status))
    return found


def _device_faults(advertised: _Advertised, faults: Sequence[Finding]) -> Metric:
    """A series for each fault of `doctor`'s. The broken devices show even if its checks hang."""
    by_id = {status.device.id: (resource, status) for resource, status in advertised}
    causes = {(fault.device or "", str(fault.check)) for fault in faults}
    for device_id, (_, status) in by_id.items():
        if status.reason and status.is_broken:
            causes.add((device_id, str(status.reason.cause)))
    samples = []
    for device_id, cause in sorted(causes):
        resource, pod = "", ("", "")
        if device_id in by_id:
            resource, status = by_id[device_id]
            pod = _owner_namespace_and_name(status)
        samples.append(([resource, device_id, cause, *pod], 1))
    return _gauge(
        "device_fault",
        "Always 1, for each fault that `doctor` finds of a device, with the device's pod.",
        ["resource", "address", "cause", "pod_namespace", "pod_name"],
        samples,
    )


def _waiting_strangers(state: NodeState) -> Metric:
    samples = []
    for stranger in strangers.waiting(state):
        namespace, _, name = stranger.pod.partition("/")
        of_device = stranger.resource, stranger.device, stranger.kept_for
        samples.append(([*of_device, namespace, name, stranger.others_in_words], 1))
    return _gauge(
        "waiting_stranger",
        "Always 1, for each pod that waits at another namespace's device, and keeps it from them.",
        ["resource", "address", "retained_for", "pod_namespace", "pod_name", "also_keeps"],
        samples,
    )


def _quarantine_start_times(advertised: _Advertised, serving_since: float) -> Metric:
    start_times = {}
    for resource, status in advertised:
        for hold in status.holds:
            if hold.kind is HoldKind.QUARANTINE:
                # 0.2.0 stored no time, so its quarantines count from our own start.
                start_times[resource, status.device.id] = hold.since or serving_since
    return _gauge(
        "quarantine_start_time_seconds",
        "Since when each device has been quarantined.",
        ["resource", "address"],
        start_times.items(),
    )


def _correctable_errors(node: Node, advertised: _Advertised) -> Metric:
    """Reads each device's counter from sysfs. A card that misses the deadline is left out."""

    def read_count(address: str) -> int:
        return sysfs.aer_total(node.machine.host(f"{PCI_DEVICES}/{address}/aer_dev_correctable"))

    family = CounterMetricFamily(
        PREFIX + "pcie_correctable_errors",
        "PCIe errors that the hardware has corrected. They never count as a fault.",
        labels=["address"],
    )
    addresses = [status.device.id for _, status in advertised]
    cards = {address: node.state.inventory.card_of(address) for address in addresses}
    for address, count in deadlines.KERNEL.each(read_count, cards).items():
        family.add_metric([address], count)
    return family


def _unresponsive_cards(state: NodeState) -> Metric:
    return _gauge(
        "card_unresponsive",
        "Always 1, for each card of which a read has missed its deadline.",
        ["address"],
        [([card], 1) for card in sorted(state.inventory.unresponsive)],
    )


def _resources(node: Node, state: NodeState) -> Iterator[Metric]:
    """Whether each resource is registered, and how it compares with its `expect`."""
    yield _gauge(
        "registered",
        "Whether kubelet is listening to the resource.",
        ["resource"],
        [([name], node.is_registered(pool.resource)) for name, pool in state.pools.items()],
    )
    expected = []
    missing = []
    for name, pool in state.pools.items():
        if pool.resource.expect is not None:
            expected.append(([name], pool.resource.expect))
            missing.append(([name], state.shortfall(pool)))
    yield _gauge(
        "expected_devices", "How many devices the configuration expects.", ["resource"], expected
    )
    yield _gauge(
        "missing_devices", "How many fewer than expected the resource has.", ["resource"], missing
    )


def _pending_changes(state: NodeState) -> Metric:
    pending = state.usage.pending
    failed = sum(change.failed for change in pending)
    return _gauge(
        "prepare_pending",
        "Changes that `prepare --watch` has yet to make.",
        ["state"],
        [(["waiting"], len(pending) - failed), (["failed"], failed)],
    )


def _own_health(node: Node, loop: asyncio.AbstractEventLoop) -> Iterator[Metric]:
    """How `serve` itself is doing. These metrics have no labels."""
    yield GaugeMetricFamily(
        PREFIX + "last_scan_age_seconds",
        "Time since the whole host was last read.",
        value=time.monotonic() - node.scanned_at,
    )
    yield GaugeMetricFamily(
        PREFIX + "tasks", "asyncio tasks; growth is a leak.", value=len(asyncio.all_tasks(loop))
    )
    yield GaugeMetricFamily(
        PREFIX + "config_accepted",
        "Whether the configuration file is in order.",
        value=not node.live_config.problems.reason,
    )
    yield GaugeMetricFamily(
        PREFIX + "state_usable",
        "Whether the state file can be read and written.",
        value=not node.state_file_problem,
    )


def _gauge(name: str, meaning: str, labels: list[str], samples: Iterable[_Sample]) -> Metric:
    family = GaugeMetricFamily(PREFIX + name, meaning, labels=labels)
    for label_values, value in samples:
        family.add_metric([printable(str(text)) for text in label_values], value)
    return family
