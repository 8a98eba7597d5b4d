"""What `serve` costs with many owners, in CPU time of its process."""

import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from statistics import fmean
from typing import NamedTuple

from bench import subjects
from bench.subjects import OURS, Running, running, settle
from tests.sim.host import Host
from tests.sim.rig import Rig

_DEVICES = 256
_FEW_OWNERS = 32
_MANY_OWNERS = 250
_POD_STARTS = 60
_STEP_SECONDS = 0.2
_WAITERS = 32
_WAIT_SECONDS = 15


class _StartCost(NamedTuple):
    """The CPU time that `serve` spends on the start of one pod, on average."""

    gate_ms: float
    whole_ms: float
    """From the end of the device's previous pod until all is quiet again."""


class _Node:
    """A running `serve`, whose pods have one device each."""

    def __init__(self, host: Host, subject: Running, ids: Sequence[str]) -> None:
        self.host = host
        self.subject = subject
        self.ids = ids
        (self._resource,) = subject.kubelet.plugins

    def admit(self, pod: str, device_id: str) -> None:
        """Allocates the device to the pod and makes the pod's cgroup. The gate is yet to come."""
        self.subject.kubelet.admit(pod, pod, {self._resource: [device_id]})
        self.host.start_pod(pod)

    def replace_pod(self, old: str, new: str) -> float:
        """Hands the first device to a new pod, and returns the CPU seconds of its gate."""
        device_id = self.ids[0]
        self.subject.kubelet.delete(old)
        self.host.end_pod(old)
        self.admit(new, device_id)
        time.sleep(_STEP_SECONDS)  # a real kubelet makes the pod's sandbox now
        before = self.cpu_seconds()
        self.subject.plugin.pre_start([device_id])
        at_gate = self.cpu_seconds() - before
        time.sleep(_STEP_SECONDS)
        return at_gate

    def cpu_seconds(self) -> float:
        return subjects.cpu_seconds(self.subject.process.pid)

    def cpu_percent(self, seconds: float) -> float:
        """Waits that long, and returns the share of one core that `serve` has used meanwhile."""
        before = self.cpu_seconds()
        time.sleep(seconds)
        return (self.cpu_seconds() - before) / seconds * 100


def measure(idle: float) -> dict[str, float]:
    """The figures of this part. `idle` is how many seconds to watch an idle node; 0 skips that."""
    few, many = _start_costs()
    few_on_tmpfs, many_on_tmpfs = _start_costs(state_under="/dev/shm")
    results = {
        f"One pass of the gate with {_FEW_OWNERS} owners, ms": few.gate_ms,
        f"With {_MANY_OWNERS} owners ÷ with {_FEW_OWNERS}": many.gate_ms / few.gate_ms,
        f"A pod's whole start with {_FEW_OWNERS} owners and the state on tmpfs, ms": (
            few_on_tmpfs.whole_ms
        ),
        f"That with {_MANY_OWNERS} owners ÷ with {_FEW_OWNERS}": (
            many_on_tmpfs.whole_ms / few_on_tmpfs.whole_ms
        ),
        f"While {_WAITERS} pods wait at the gate, % of a core": _cpu_percent_while_pods_wait(),
    }
    if idle:
        with _node_with_owners(devices=4096, owners=200) as node:
            results["Idle with 200 owners on 4,096 devices, % of a core"] = node.cpu_percent(idle)
        no_rescans = ["--rescan-interval=3600"]
        with _node_with_owners(devices=4096, owners=200, options=no_rescans) as node:
            results["That between rescans, % of a core"] = node.cpu_percent(idle / 5)
    return results


def _first_owner(device_id: str) -> str:
    """The name and UID of the pod to which `_node_with_owners` gives the device."""
    return f"pod-{device_id}"


@contextmanager
def _node_with_owners(devices: int, owners: int, options: Sequence[str] = ()) -> Iterator[_Node]:
    """A node whose first devices have an owner each. Every eighth device is a retained drive."""
    with Rig() as rig:
        ids = subjects.populate(rig.host, devices)
        drives = ids[7::8]
        for device_id in drives:
            rig.host.set(device_id, "class", "0x010802")  # NVMe
        selectors = [{"address": drives}, {"id": "10de:2236"}]
        declared = {"name": "example.com/any", "selectors": selectors, "retainFor": "default"}
        rig.configure(json.dumps({"resources": [declared]}))
        with running(rig, [*OURS, *options], devices) as subject:
            node = _Node(rig.host, subject, ids)
            for device_id in ids[:owners]:
                node.admit(_first_owner(device_id), device_id)
                subject.plugin.pre_start([device_id])
            settle()
            yield node


def _start_costs(state_under: str | None = None) -> list[_StartCost]:
    """What a pod's start costs on a node with few owners, and then on one with many.

    The two nodes take turns, since the machine's speed drifts by more than they differ.
    """
    with ExitStack() as stack:
        state = stack.enter_context(tempfile.TemporaryDirectory(dir=state_under))
        nodes = []
        for owners in _FEW_OWNERS, _MANY_OWNERS:
            options = [f"--state-dir={state}/{owners}"]
            nodes.append(stack.enter_context(_node_with_owners(_DEVICES, owners, options)))

        cpu_before = {node: node.cpu_seconds() for node in nodes}
        gate_seconds: dict[_Node, list[float]] = {node: [] for node in nodes}
        old_pod = _first_owner(nodes[0].ids[0])  # both nodes have the same addresses
        for number in range(_POD_STARTS):
            new_pod = f"new-{number}"
            for node in nodes:
                gate_seconds[node].append(node.replace_pod(old_pod, new_pod))
            old_pod = new_pod
        return [
            _StartCost(
                gate_ms=fmean(gate_seconds[node]) * 1000,
                whole_ms=(node.cpu_seconds() - cpu_before[node]) / _POD_STARTS * 1000,
            )
            for node in nodes
        ]


def _cpu_percent_while_pods_wait() -> float:
    """The CPU that `serve` uses while new pods wait for owners that are deleted but still run."""
    with _node_with_owners(_DEVICES, _WAITERS) as node, ThreadPoolExecutor(_WAITERS) as pool:
        owned = node.ids[:_WAITERS]
        for device_id in owned:
            node.subject.kubelet.delete(_first_owner(device_id))
            node.admit(f"new-{device_id}", device_id)
        calls = [pool.submit(node.subject.plugin.pre_start, [device_id]) for device_id in owned]
        settle()
        percent = node.cpu_percent(_WAIT_SECONDS)
        if any(call.done() for call in calls):
            raise RuntimeError("a pod did not wait")
        for device_id in owned:
            node.host.end_pod(_first_owner(device_id))
        return percent
