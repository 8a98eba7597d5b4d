"""The measurements. Times are in milliseconds."""

import math
import os
import random
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from statistics import median, quantiles

from bench import subjects
from bench.subjects import OURS, Running, running
from deviceplugin.api import deviceplugin_pb2 as api
from deviceplugin.sim.rig import until
from tests.sim.host import Host
from tests.sim.kubelet import Plugin
from tests.sim.rig import Rig

START, ALLOCATE, MEMORY = (
    "Start to first list, ms",
    "Allocate of 8, median, ms",
    "Resident memory, MiB",
)
REMOVAL = "A removed node is reported, median, ms"
_REMOVALS = 7
_BETWEEN_EVENTS = 0.6
_STARTS = 15
_CALLS = 1000
_SETTLE_SECONDS = 3


def compare(
    rig: Rig, ids: Sequence[str], commands: Mapping[str, Sequence[str]]
) -> dict[str, dict[str, float]]:
    """Turn by turn, so that a change in the machine's speed falls on all alike."""
    starts: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(_STARTS):
        for name, command in commands.items():
            with running(rig, command, len(ids)) as subject:
                starts[name].append(subject.start_seconds * 1000)
    calls: dict[str, list[float]] = {name: [] for name in commands}
    with ExitStack() as stack:
        live = {
            name: stack.enter_context(running(rig, c, len(ids))) for name, c in commands.items()
        }
        time.sleep(_SETTLE_SECONDS)
        for chosen in _requests(ids, _CALLS):
            for name, subject in live.items():
                calls[name].append(_allocate(subject.plugin, chosen))
        memory = {name: each.process.memory_info().rss / 2**20 for name, each in live.items()}
    return {
        START: {name: median(times) for name, times in starts.items()},
        ALLOCATE: {name: median(times) for name, times in calls.items()},
        MEMORY: memory,
        REMOVAL: {
            name: math.nan if name == "floor" else median(_withdrawal(rig, command, len(ids)))
            for name, command in commands.items()
        },
    }


def _withdrawal(rig: Rig, command: Sequence[str], size: int) -> list[float]:
    """Each removal is of another device, since a peer may never list one as healthy again."""
    host, delays = rig.host, []
    with running(rig, command, size) as subject:
        time.sleep(_SETTLE_SECONDS)
        for group in range(_REMOVALS):
            lists, began = len(subject.plugin.lists), time.monotonic()
            host.node(group).unlink()
            time.sleep(_BETWEEN_EVENTS)
            until(lambda: len(subject.plugin.lists) > lists)  # noqa: B023
            delays.append((subject.plugin.listed_at[lists] - began) * 1000)
    for group in range(_REMOVALS):
        host.node(group).touch()
    return delays


def reactions(rig: Rig, ids: Sequence[str]) -> dict[str, float]:
    host, results = rig.host, {}
    with running(rig, OURS, len(ids)) as subject:
        plugin, choices = subject.plugin, []
        time.sleep(_SETTLE_SECONDS)
        generator = random.Random(0)
        for _ in range(21):
            available, began = generator.sample(ids, max(8, len(ids) * 3 // 4)), time.monotonic()
            plugin.prefer(8, available)
            choices.append((time.monotonic() - began) * 1000)
        results["Preferred allocation of 8, median, ms"] = median(choices)

        lists, burst = len(plugin.lists), range(min(len(ids), 256))
        for group in burst:
            host.node(group).unlink()
        until(lambda: sum(plugin.health.values()) == len(ids) - len(burst))
        results["Messages for a burst of up to 256 changes"] = len(plugin.lists) - lists
        for group in burst:
            host.node(group).touch()

    with running(rig, [*OURS, "--rescan-interval=0.01"], len(ids)) as subject:
        times = [_allocate(subject.plugin, chosen) for chosen in _requests(ids, _CALLS)]
        results["Allocate during constant rescans, p99, ms"] = quantiles(times, n=100)[98]

    def seconds(*arguments: str) -> float:
        began = time.monotonic()
        rig.run(*arguments).check_returncode()
        return time.monotonic() - began

    listing = min(seconds("list", "--all") for _ in range(3))
    saving = min(seconds("snapshot", "--force", f"{rig.directory}/snapshot") for _ in range(3))
    results |= {"`list --all`, s": listing, "`snapshot` ÷ `list --all`": saving / listing}
    return results


def busy_host(seconds: float) -> dict[str, float]:
    with Rig() as rig, _crowd(2000, 25):
        ids = subjects.populate(rig.host, 256)
        with running(rig, OURS, len(ids)) as subject:
            time.sleep(_SETTLE_SECONDS)
            before = sum(subject.process.cpu_times()[:2])
            time.sleep(seconds)
            share = (sum(subject.process.cpu_times()[:2]) - before) / seconds
            lists, began = len(subject.plugin.lists), time.monotonic()
            with rig.host.node(0).open():
                until(lambda: len(subject.plugin.lists) > lists)
            return {
                START: subject.start_seconds * 1000,
                f"Idle CPU over {seconds:.0f} s, % of a core": share * 100,
                "A new holder is reported, ms": (subject.plugin.listed_at[lists] - began) * 1000,
                "A waiting pod starts after the release, worst of 5, ms": max(
                    _hand_over(rig.host, subject, device_id) for device_id in ids[1:6]
                ),
            }


def _hand_over(host: Host, subject: Running, device_id: str) -> float:
    (resource,) = subject.kubelet.plugins

    def run(pod: str) -> None:
        subject.kubelet.admit(pod, pod, {resource: [device_id]})
        host.start_pod(pod)
        subject.plugin.pre_start([device_id])

    run(old := f"old-{device_id}")
    subject.kubelet.delete(old)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(run, f"new-{device_id}")
        time.sleep(_SETTLE_SECONDS)
        if waiting.done():
            raise RuntimeError("the new pod did not wait") from waiting.exception()
        released = time.monotonic()
        host.end_pod(old)
        waiting.result()
    return (time.monotonic() - released) * 1000


def _requests(ids: Sequence[str], count: int) -> Iterator[list[str]]:
    generator = random.Random(0)
    return (generator.sample(ids, 8) for _ in range(count))


def _allocate(plugin: Plugin, ids: Sequence[str]) -> float:
    request = api.AllocateRequest(container_requests=[{"devices_ids": ids}])
    began = time.perf_counter()
    plugin.call("Allocate", request)
    return (time.perf_counter() - began) * 1000


@contextmanager
def _crowd(processes: int, descriptors: int) -> Iterator[None]:
    extra = [os.open(__file__, os.O_RDONLY) for _ in range(descriptors - 3)]
    children = []
    try:
        for _ in range(processes):
            children.append(subprocess.Popen(["sleep", "900"], pass_fds=extra))
        yield
    finally:
        for child in children:
            child.kill()
            child.wait()
        for descriptor in extra:
            os.close(descriptor)
