"""What `serve` costs with many owners, in CPU time of its process."""

import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from statistics import fmean

from bench import subjects
from bench.subjects import OURS, Running, running
from tests.sim.rig import Rig

_SETTLE_SECONDS = 3
_PASSES = 60
_WAITERS = 32
_WAIT_SECONDS = 15


class _Node:
    def __init__(self, rig: Rig, subject: Running, ids: Sequence[str]) -> None:
        self.host, self.subject, self.ids = rig.host, subject, ids
        (self._resource,) = subject.kubelet.plugins

    def admit(self, pod: str, device_id: str) -> None:
        self.subject.kubelet.admit(pod, pod, {self._resource: [device_id]})
        self.host.start_pod(pod)

    def cpu(self) -> float:
        return subjects.cpu_seconds(self.subject.process.pid)

    def share(self, seconds: float) -> float:
        before = self.cpu()
        time.sleep(seconds)
        return (self.cpu() - before) / seconds * 100


@contextmanager
def _with_owners(size: int, count: int, *options: str) -> Iterator[_Node]:
    """Every eighth device is a drive, which is retained."""
    with Rig() as rig:
        ids = subjects.populate(rig.host, size)
        for device_id in (drives := ids[7::8]):
            rig.host.set(device_id, "class", "0x010802")
        selectors = [{"address": drives}, {"id": "10de:2236"}]
        declared = {"name": "example.com/any", "selectors": selectors, "retainFor": "default"}
        rig.configure(json.dumps({"resources": [declared]}))
        with running(rig, [*OURS, *options], size) as subject:
            node = _Node(rig, subject, ids)
            for device_id in ids[:count]:
                node.admit(f"pod-{device_id}", device_id)
                subject.plugin.pre_start([device_id])
            time.sleep(_SETTLE_SECONDS)
            yield node


def _replace_pod(node: _Node, old: str, new: str) -> float:
    """Returns what the gate spent on the new one."""
    node.subject.kubelet.delete(old)
    node.host.end_pod(old)
    node.admit(new, node.ids[0])
    time.sleep(0.2)  # for its sandbox
    before = node.cpu()
    node.subject.plugin.pre_start(node.ids[:1])
    at_gate = node.cpu() - before
    time.sleep(0.2)
    return at_gate


def _pod_starts(state_under: str | None = None) -> tuple[list[float], list[float]]:
    """Milliseconds at the gate, and from Allocate until all is quiet, with 32 and 250 owners.

    The two nodes take turns, since the machine's speed drifts by more than they differ.
    """
    with ExitStack() as stack:
        state = stack.enter_context(tempfile.TemporaryDirectory(dir=state_under))
        nodes = [
            stack.enter_context(_with_owners(256, count, f"--state-dir={state}/{count}"))
            for count in (32, 250)
        ]
        pods = f"pod-{nodes[0].ids[0]}", *(f"new-{number}" for number in range(_PASSES))
        began = [node.cpu() for node in nodes]
        turns = [[_replace_pod(node, *pair) for node in nodes] for pair in pairwise(pods)]
        return (
            [fmean(each) * 1000 for each in zip(*turns, strict=True)],
            [(node.cpu() - at) / _PASSES * 1000 for node, at in zip(nodes, began, strict=True)],
        )


def _waiting() -> float:
    with _with_owners(256, _WAITERS) as node, ThreadPoolExecutor(_WAITERS) as pool:
        held = node.ids[:_WAITERS]
        for device_id in held:
            node.subject.kubelet.delete(f"pod-{device_id}")
            node.admit(f"new-{device_id}", device_id)
        calls = [pool.submit(node.subject.plugin.pre_start, [device_id]) for device_id in held]
        time.sleep(_SETTLE_SECONDS)
        share = node.share(_WAIT_SECONDS)
        if any(call.done() for call in calls):
            raise RuntimeError("a pod did not wait")
        for device_id in held:
            node.host.end_pod(f"pod-{device_id}")
        return share


def measure(idle: float) -> dict[str, float]:
    (few, many), _ = _pod_starts()
    _, (few_in_all, many_in_all) = _pod_starts("/dev/shm")
    results = {
        "One pass of the gate with 32 owners, ms": few,
        "With 250 owners ÷ with 32": many / few,
        "A pod's whole start with 32 owners and the state on tmpfs, ms": few_in_all,
        "That with 250 owners ÷ with 32": many_in_all / few_in_all,
        f"While {_WAITERS} pods wait at the gate, % of a core": _waiting(),
    }
    if idle:
        with _with_owners(4096, 200) as node:
            results["Idle with 200 owners on 4,096 devices, % of a core"] = node.share(idle)
        with _with_owners(4096, 200, "--rescan-interval=3600") as node:
            results["That between rescans, % of a core"] = node.share(idle / 5)
    return results
