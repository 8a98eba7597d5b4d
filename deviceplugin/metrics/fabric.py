"""The metrics of Fabric Manager and its NVLink partitions. A node without `fabric` has none."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.metrics import PREFIX


def collect(state: NodeState) -> Iterator[Metric]:
    if not (report := state.usage.fabric):
        return
    yield GaugeMetricFamily(
        PREFIX + "fabric_up",
        "Whether the last call to Fabric Manager has given its list.",
        value=not report.unreachable,
    )
    yield GaugeMetricFamily(
        PREFIX + "fabric_stuck_partitions",
        "NVLink partitions that no pod has, and that could not be deactivated.",
        value=len(report.failures),
    )
    active = GaugeMetricFamily(
        PREFIX + "fabric_partition_active",
        "Whether each NVLink partition is active, by Fabric Manager's last list.",
        labels=["partition", "size", "gpus"],
    )
    for each in state.board.partitions if state.board else ():
        labels = str(each.id), str(each.size), " ".join(sorted(each.gpus))
        active.add_metric(labels, each.is_active)
    yield active
