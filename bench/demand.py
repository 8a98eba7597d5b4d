"""The controller on a real API server: how quickly a card follows a pod, and what a fleet costs."""

import re
import statistics
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from bench.cluster import empty_fleet, fleet_helpers, support
from deviceplugin.controller.nodes import REST_SECONDS
from deviceplugin.sim.rig import until

_demand: Any = import_module("tests.demand")
_cards: Any = import_module("tests.ondemand")

_CHANGES = 9
_NODES = _PODS = 1000
_CARDS_PER_NODE = 8
_DECISIONS = 5


@contextmanager
def _cluster() -> Iterator[Any]:
    with empty_fleet() as fleet, _demand.DemandCluster(fleet) as cluster:
        yield cluster


def reaction() -> Mapping[str, float]:
    """From a pod's refusal by the scheduler until kubelet has its devices, on three nodes.

    The simulated card takes no time of its own, but for a process that is started for each write.
    """
    with _cluster() as cluster:
        scheduler = cluster.plane.scheduler()
        cluster.callback(scheduler.wait)
        cluster.callback(scheduler.kill)
        nodes = [cluster.node(f"node-{n}", _cards.L40S, labels={"n": str(n)}) for n in range(3)]
        cluster.try_card(nodes[0], _cards.L40S)
        controller = cluster.controller()
        until(lambda: _has_decided(controller), 60, 0.1)
        sizes = _cards.Q12, _cards.Q24, _cards.GPU
        seconds = [
            _one_change(
                cluster, nodes[number % 3], f"vm-{number}", sizes[(number // 3 + number) % 3]
            )
            for number in range(_CHANGES)
        ]
    return {
        "From unschedulable to devices offered, median, s": statistics.median(seconds),
        "From unschedulable to devices offered, longest, s": max(seconds),
    }


def _has_decided(controller: Any) -> bool:
    try:
        return _decisions(controller)[0] > 0
    except OSError:  # it does not listen yet
        return False


def _one_change(cluster: Any, node: Any, pod: str, resource: str) -> float:
    def has_rested() -> bool:
        (card,) = node.cards().values()
        return bool(card["idle"] and card["idleSince"] < time.time() - REST_SECONDS)

    cluster.until(has_rested)
    cluster.add_pod(pod, resource, nodeSelector={"n": node.name.removeprefix("node-")})
    path = f"{fleet_helpers.PODS}/{pod}"
    until(lambda: cluster.plane.api("GET", path)["status"].get("conditions"))
    began = time.monotonic()
    until(lambda: len(_cards.healthy(node.rig, resource)) == _cards.DEVICES[resource])
    seconds = time.monotonic() - began
    cluster.runs(pod)
    cluster.delete_pod(pod)
    return seconds


def at_scale() -> Mapping[str, float]:
    """The real controller beside copies of one node's report, and pods that each differ."""
    with _cluster() as cluster:
        real = cluster.node("real", _cards.L40S)
        cluster.try_card(real, _cards.L40S)
        report = real.report()
        (card,) = report["cards"]
        report["cards"] = [card | {"id": fleet_helpers.address(n)} for n in range(_CARDS_PER_NODE)]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda n: _add_copy(cluster.fleet, n, report), range(_NODES)))
            list(pool.map(lambda n: _add_pending_pod(cluster, n), range(_PODS)))

        controller = cluster.controller()
        until(lambda: _has_decided(controller), 120, 0.1)
        until(lambda: _decisions(controller)[0] >= _DECISIONS, 120, 0.5)
        count, seconds = _decisions(controller)
        status = Path(f"/proc/{controller.pid}/status").read_text()
    (peak_kib,) = re.findall(r"VmHWM:\s+(\d+)", status)
    return {
        f"One decision with {_NODES:,} nodes and {_PODS:,} Pending pods, s": seconds / count,
        "The controller's peak memory there, MiB": int(peak_kib) / 1024,
    }


def _decisions(controller: Any) -> tuple[float, float]:
    """How many decisions the controller has made, and their time together."""
    _, text = support.get(controller.address, "/metrics")
    count, seconds = re.findall(
        r"^vfio_dp_controller_decision_seconds_(?:count|sum) (.*)", text, re.M
    )
    return float(count), float(seconds)


def _add_copy(fleet: Any, number: int, report: Mapping[str, Any]) -> None:
    name = f"node-{number}"
    fleet.register(name, {"rack": str(number % 50), "name": name})
    fleet.allocatable(name, {"cpu": 64, "memory": "512Gi"})
    fleet.plane.apply(
        {"apiVersion": "vfio.local/v1alpha1", "kind": "VFIONode", "metadata": {"name": name}}
    )
    status = {**report, "pod": f"kube-system/plugin-{name}"}
    fleet.plane.merge(f"{fleet_helpers.VFIONODES}/{name}/status", {"status": status})


def _add_pending_pod(cluster: Any, number: int) -> None:
    """A pod of any size. One in five has a node selector, and one in ten fits on no node."""
    resource, count = [(_cards.Q12, 1), (_cards.Q24, 1), (_cards.GPU, 1), (_cards.GPU, 8)][
        number % 4
    ]
    limits = {resource: count, "memory": f"{8000 + number}Mi", "cpu": 4 if number % 10 else 100}
    selector = {"rack": str(number % 50)} if number % 5 == 1 else {}
    manifest = fleet_helpers.pod_manifest(f"vm-{number}", limits=limits, nodeSelector=selector)
    cluster.plane.apply(manifest)
    refused = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    cluster.plane.merge(
        f"{fleet_helpers.PODS}/vm-{number}/status", {"status": {"conditions": [refused]}}
    )
