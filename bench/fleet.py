"""`kubectl vfio` on a real API server. One node is a real `serve`; the others copy its report."""

import os
import subprocess
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib import import_module
from typing import Any

from deviceplugin.sim.rig import until

# The tests' own harness, which has no type annotations.
_fleet: Any = import_module("tests.fleet")
_support: Any = import_module("tests.support")
_plane: Any = import_module("tests.controlplane")
_DEVICES = 256
_POD_STARTS = 4


def measure(sizes: Sequence[int]) -> dict[int, dict[str, float]]:
    results = {}
    with closing(_plane.ControlPlane()) as plane:
        _fleet.install(plane)
        with _fleet.Fleet(plane) as fleet:
            rig = fleet.node("node-0", _DEVICES)
            rig.plugin(_support.GPUS)
            writes = _writes_for_each_pod(fleet, rig)
            status, made = fleet.status("node-0"), 1
            plane.apply(_fleet.pod_manifest("large", limits={_support.GPUS: _DEVICES}))
            for size in sizes:
                with ThreadPoolExecutor(4) as pool:
                    list(pool.map(lambda n: _copy(fleet, f"node-{n}", status), range(made, size)))
                made = size
                results[size] = {
                    **_commands(plane),
                    **_fault(fleet, rig),
                    "Writes for each pod start": writes,
                }
    return results


def _writes_for_each_pod(fleet: Any, rig: Any) -> float:
    fleet.shows("node-0", free=_DEVICES)
    time.sleep(3)
    before = fleet.writes()
    for number in range(1, _POD_STARTS + 1):
        _support.run_pod(rig, f"pod-{number}", {_support.GPUS: [_fleet.address(number)]})
        time.sleep(3)
    return float(fleet.writes() - before) / _POD_STARTS


def _copy(fleet: Any, name: str, status: dict[str, Any]) -> None:
    fleet.register(name)
    fleet.plane.apply(
        {"apiVersion": "vfio.local/v1alpha1", "kind": "VFIONode", "metadata": {"name": name}}
    )
    fleet.plane.merge(
        f"{_fleet.VFIONODES}/{name}/status",
        {"status": {**status, "pod": f"kube-system/plugin-{name}"}},
    )


def _commands(plane: Any) -> dict[str, float]:
    def best(*command: str) -> tuple[float, float]:
        runs = []
        for _ in range(3):
            began = time.monotonic()
            child = subprocess.Popen(
                [*command, f"--kubeconfig={plane.kubeconfig}"], stdout=subprocess.DEVNULL
            )
            _, child.returncode, usage = os.wait4(child.pid, 0)
            if child.returncode:
                raise RuntimeError(f"{command} has failed")
            runs.append((time.monotonic() - began, usage.ru_maxrss / 1024))
        return min(runs)

    base, _ = best("kubectl", "get", "vfionodes", "-ojson", f"--cache-dir={plane.directory}/cache")
    results = {"`kubectl get vfionodes -o json`, s": base}
    for arguments in "list", "list -o json", "why pod/large":
        seconds, memory = best(*_fleet.KUBECTL_VFIO, *arguments.split())
        results |= {f"`{arguments}`, s": seconds, f"`{arguments}`, MiB": memory}
    return results


def _fault(fleet: Any, rig: Any) -> dict[str, float]:
    time.sleep(3)
    began = time.monotonic()
    rig.host.node(_DEVICES).unlink()
    until(lambda: fleet.status("node-0")["totals"]["withheld"], pause=0.01)
    delay = time.monotonic() - began
    rig.host.node(_DEVICES).touch()
    fleet.shows("node-0", withheld=0)
    return {"A fault is in the node's report, s": delay}
