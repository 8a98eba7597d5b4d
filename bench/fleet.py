"""`kubectl vfio` on a real API server. One node is a real `serve`; the others copy its report."""

import os
import subprocess
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from bench.cluster import empty_fleet, fleet_helpers, support
from bench.subjects import settle
from deviceplugin.sim.rig import until
from tests.sim.rig import Rig

_REAL_NODE = "node-0"
_DEVICES = 256
_POD_STARTS = 4
_RUNS = 3


class _Run(NamedTuple):
    """What one run of a command has cost."""

    seconds: float
    peak_mib: float


def measure(sizes: Sequence[int]) -> dict[int, dict[str, float]]:
    """The figures for each number of nodes. The sizes must ascend, since one fleet grows."""
    results = {}
    with empty_fleet() as fleet:
        rig = fleet.node(_REAL_NODE, _DEVICES)
        rig.plugin(support.GPUS)
        writes = _writes_for_each_pod(fleet, rig)
        report = fleet.status(_REAL_NODE)
        # `why` is asked about this pod, which wants all the devices of a node.
        fleet.plane.apply(fleet_helpers.pod_manifest("large", limits={support.GPUS: _DEVICES}))
        node_count = 1
        for size in sizes:
            with ThreadPoolExecutor(4) as pool:
                copies = [
                    pool.submit(_add_copy, fleet, f"node-{number}", report)
                    for number in range(node_count, size)
                ]
                for copy in copies:
                    copy.result()
            node_count = size
            results[size] = {
                **_command_costs(fleet.plane),
                "A fault is in the node's report, s": _seconds_to_report_fault(fleet, rig),
                "Writes for each pod start": writes,
            }
    return results


def _writes_for_each_pod(fleet: Any, rig: Rig) -> float:
    """How often the node writes its report for one pod that starts, on average."""
    fleet.shows(_REAL_NODE, free=_DEVICES)
    settle()
    before = fleet.writes()
    for number in range(1, _POD_STARTS + 1):
        support.run_pod(rig, f"pod-{number}", {support.GPUS: [fleet_helpers.address(number)]})
        settle()
    return float(fleet.writes() - before) / _POD_STARTS


def _add_copy(fleet: Any, name: str, report: dict[str, Any]) -> None:
    """Adds a node that runs no `serve`, and gives it a copy of the report."""
    fleet.register(name)
    fleet.plane.apply(
        {"apiVersion": "vfio.local/v1alpha1", "kind": "VFIONode", "metadata": {"name": name}}
    )
    fleet.plane.merge(
        f"{fleet_helpers.VFIONODES}/{name}/status",
        {"status": {**report, "pod": f"kube-system/plugin-{name}"}},
    )


def _command_costs(plane: Any) -> dict[str, float]:
    """The time and memory of our commands, and for comparison the time of plain kubectl."""
    kubeconfig = f"--kubeconfig={plane.kubeconfig}"
    cache = f"--cache-dir={plane.directory}/cache"
    plain = _fastest_run(["kubectl", "get", "vfionodes", "-ojson", cache, kubeconfig])
    results = {"`kubectl get vfionodes -o json`, s": plain.seconds}
    for arguments in "list", "list -o json", "why pod/large":
        run = _fastest_run([*fleet_helpers.KUBECTL_VFIO, *arguments.split(), kubeconfig])
        results[f"`{arguments}`, s"] = run.seconds
        results[f"`{arguments}`, MiB"] = run.peak_mib
    return results


def _fastest_run(command: Sequence[str]) -> _Run:
    runs = []
    for _ in range(_RUNS):
        began = time.monotonic()
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        # Unlike Popen's own wait, wait4 tells what memory this one child has used.
        _, child.returncode, usage = os.wait4(child.pid, 0)
        if child.returncode:
            raise RuntimeError(f"{command} has failed")
        runs.append(_Run(seconds=time.monotonic() - began, peak_mib=usage.ru_maxrss / 1024))
    return min(runs, key=lambda run: run.seconds)


def _seconds_to_report_fault(fleet: Any, rig: Rig) -> float:
    """The time from the loss of a device node until the report shows its device as withheld."""
    last_device_node = rig.host.node(_DEVICES)  # the groups are numbered from 1
    settle()
    began = time.monotonic()
    last_device_node.unlink()
    until(lambda: fleet.status(_REAL_NODE)["totals"]["withheld"], pause=0.01)
    delay = time.monotonic() - began
    last_device_node.touch()
    fleet.shows(_REAL_NODE, withheld=0)
    return delay
