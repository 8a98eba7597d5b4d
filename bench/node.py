"""How quickly one node's plugin starts, answers kubelet and reacts to its host.

`compare` measures ours beside other plugins. `reactions` and `busy_host` measure ours alone.
"""

import math
import os
import random
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from statistics import median, quantiles

import psutil

from bench import subjects
from bench.subjects import OURS, Running, running, settle
from deviceplugin.api import deviceplugin_pb2 as api
from deviceplugin.sim.rig import until
from tests.sim.host import Host
from tests.sim.kubelet import Plugin
from tests.sim.rig import Rig

_START_LABEL = "Start to first list, ms"
_STARTS = 15
_ALLOCATIONS = 1000
_DEVICES_PER_REQUEST = 8
_REMOVALS = 7
_SECONDS_BETWEEN_REMOVALS = 0.6
_PREFERENCES = 21
_LARGEST_BURST = 256
_COMMAND_RUNS = 3

_BUSY_DEVICES = 256
_BUSY_PROCESSES = 2000
_DESCRIPTORS_PER_PROCESS = 25
_HAND_OFFS = 5
BUSY_HOST = (
    f"{_BUSY_DEVICES} devices, {_BUSY_PROCESSES:,} processes, "
    f"{_BUSY_PROCESSES * _DESCRIPTORS_PER_PROCESS:,} descriptors"
)
"""The title for the figures of `busy_host`."""


def compare(
    rig: Rig, ids: Sequence[str], commands: Mapping[str, Sequence[str]]
) -> dict[str, dict[str, float]]:
    """Measures each plugin in `commands`. The figures are by label, and then by plugin.

    The plugins take turns at starting and at Allocate, so that a change in the machine's speed
    falls on all alike.
    """
    start_ms = _median_start_ms(rig, commands, len(ids))

    with ExitStack() as stack:
        live = {
            name: stack.enter_context(running(rig, command, len(ids)))
            for name, command in commands.items()
        }
        settle()
        allocate_ms = _median_allocate_ms(live, ids)
        memory = {name: subject.process.memory_info().rss / 2**20 for name, subject in live.items()}

    removal_ms = {}
    for name, command in commands.items():
        if name == "floor":  # it never looks at the host again
            removal_ms[name] = math.nan
        else:
            removal_ms[name] = _median_removal_ms(rig, command, len(ids))

    return {
        _START_LABEL: start_ms,
        f"Allocate of {_DEVICES_PER_REQUEST}, median, ms": allocate_ms,
        "Resident memory, MiB": memory,
        "A removed node is reported, median, ms": removal_ms,
    }


def _median_start_ms(
    rig: Rig, commands: Mapping[str, Sequence[str]], size: int
) -> dict[str, float]:
    starts: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(_STARTS):
        for name, command in commands.items():
            with running(rig, command, size) as subject:
                starts[name].append(subject.start_seconds * 1000)
    return {name: median(times) for name, times in starts.items()}


def _median_allocate_ms(live: Mapping[str, Running], ids: Sequence[str]) -> dict[str, float]:
    calls: dict[str, list[float]] = {name: [] for name in live}
    for chosen in _random_requests(ids):
        for name, subject in live.items():
            calls[name].append(_allocate_ms(subject.plugin, chosen))
    return {name: median(times) for name, times in calls.items()}


def _random_requests(ids: Sequence[str]) -> Iterator[list[str]]:
    """The devices to ask for in each Allocate. They are the same in every run."""
    generator = random.Random(0)
    return (generator.sample(ids, _DEVICES_PER_REQUEST) for _ in range(_ALLOCATIONS))


def _allocate_ms(plugin: Plugin, ids: Sequence[str]) -> float:
    request = api.AllocateRequest(container_requests=[{"devices_ids": ids}])
    began = time.perf_counter()
    plugin.call("Allocate", request)
    return (time.perf_counter() - began) * 1000


def _median_removal_ms(rig: Rig, command: Sequence[str], size: int) -> float:
    """The time from the removal of a device node until kubelet has a new list."""
    # Each removal is of another device, since a peer may never list one as healthy again.
    groups = range(_REMOVALS)
    delays = []
    with running(rig, command, size) as subject:
        settle()
        for group in groups:
            earlier_lists = len(subject.plugin.lists)
            began = time.monotonic()
            rig.host.node(group).unlink()
            time.sleep(_SECONDS_BETWEEN_REMOVALS)
            delays.append((_next_list_at(subject.plugin, earlier_lists) - began) * 1000)
    for group in groups:
        rig.host.node(group).touch()
    return median(delays)


def _next_list_at(plugin: Plugin, earlier_lists: int) -> float:
    """Waits for the list that follows that many earlier ones, and returns when it came."""
    until(lambda: len(plugin.lists) > earlier_lists)
    return plugin.listed_at[earlier_lists]


def reactions(rig: Rig, ids: Sequence[str]) -> dict[str, float]:
    """Measures our placement, a burst of changes, Allocate under load, and two commands."""
    with running(rig, OURS, len(ids)) as subject:
        settle()
        preference_ms = _median_preference_ms(subject.plugin, ids)
        messages = _messages_for_burst(rig.host, subject.plugin, len(ids))

    with running(rig, [*OURS, "--rescan-interval=0.01"], len(ids)) as subject:
        allocate_ms = [_allocate_ms(subject.plugin, chosen) for chosen in _random_requests(ids)]
    percentile_99 = quantiles(allocate_ms, n=100)[-1]

    list_seconds = _fastest_seconds(rig, "list", "--all")
    snapshot_seconds = _fastest_seconds(rig, "snapshot", "--force", f"{rig.directory}/snapshot")
    return {
        f"Preferred allocation of {_DEVICES_PER_REQUEST}, median, ms": preference_ms,
        f"Messages for a burst of up to {_LARGEST_BURST} changes": messages,
        "Allocate during constant rescans, p99, ms": percentile_99,
        "`list --all`, s": list_seconds,
        "`snapshot` ÷ `list --all`": snapshot_seconds / list_seconds,
    }


def _median_preference_ms(plugin: Plugin, ids: Sequence[str]) -> float:
    """The time of GetPreferredAllocation, with a random three quarters of the devices available."""
    generator = random.Random(0)
    available_count = max(_DEVICES_PER_REQUEST, len(ids) * 3 // 4)
    times = []
    for _ in range(_PREFERENCES):
        available = generator.sample(ids, available_count)
        began = time.monotonic()
        plugin.prefer(_DEVICES_PER_REQUEST, available)
        times.append((time.monotonic() - began) * 1000)
    return median(times)


def _messages_for_burst(host: Host, plugin: Plugin, size: int) -> int:
    """How many lists kubelet is sent when many device nodes go at once."""
    groups = range(min(size, _LARGEST_BURST))
    earlier_lists = len(plugin.lists)
    for group in groups:
        host.node(group).unlink()
    until(lambda: sum(plugin.health.values()) == size - len(groups))
    messages = len(plugin.lists) - earlier_lists
    for group in groups:
        host.node(group).touch()
    return messages


def _fastest_seconds(rig: Rig, *arguments: str) -> float:
    """The time of one of our commands, in the fastest of a few runs."""
    times = []
    for _ in range(_COMMAND_RUNS):
        began = time.monotonic()
        rig.run(*arguments).check_returncode()
        times.append(time.monotonic() - began)
    return min(times)


def busy_host(idle_seconds: float) -> dict[str, float]:
    """Measures our plugin among many processes, whose open files it has to search for holders."""
    with Rig() as rig, _crowd_of_processes():
        ids = subjects.populate(rig.host, _BUSY_DEVICES)
        with running(rig, OURS, len(ids)) as subject:
            settle()
            idle_percent = _idle_cpu_percent(subject.process, idle_seconds)
            new_holder_ms = _new_holder_ms(rig.host, subject.plugin)
            # The first device is left out, since it has just had a holder.
            hand_off_ms = max(
                _hand_off_ms(rig.host, subject, device_id) for device_id in ids[1 : 1 + _HAND_OFFS]
            )
    return {
        _START_LABEL: subject.start_seconds * 1000,
        f"Idle CPU over {idle_seconds:.0f} s, % of a core": idle_percent,
        "A new holder is reported, ms": new_holder_ms,
        f"A waiting pod starts after the release, worst of {_HAND_OFFS}, ms": hand_off_ms,
    }


def _idle_cpu_percent(process: psutil.Process, seconds: float) -> float:
    before = process.cpu_times()
    time.sleep(seconds)
    after = process.cpu_times()
    used = (after.user + after.system) - (before.user + before.system)
    return used / seconds * 100


def _new_holder_ms(host: Host, plugin: Plugin) -> float:
    """The time from our opening the first device's node until kubelet has a new list."""
    earlier_lists = len(plugin.lists)
    began = time.monotonic()
    with host.node(0).open():
        return (_next_list_at(plugin, earlier_lists) - began) * 1000


def _hand_off_ms(host: Host, subject: Running, device_id: str) -> float:
    """The time from the end of a device's owner until the pod that waits for it passes the gate."""
    (resource,) = subject.kubelet.plugins

    def start_pod(pod: str) -> None:
        subject.kubelet.admit(pod, pod, {resource: [device_id]})
        host.start_pod(pod)
        subject.plugin.pre_start([device_id])

    old_pod = f"old-{device_id}"
    start_pod(old_pod)
    subject.kubelet.delete(old_pod)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(start_pod, f"new-{device_id}")
        settle()
        if waiting.done():
            raise RuntimeError("the new pod did not wait") from waiting.exception()
        released = time.monotonic()
        host.end_pod(old_pod)
        waiting.result()
    return (time.monotonic() - released) * 1000


@contextmanager
def _crowd_of_processes() -> Iterator[None]:
    """Keeps the busy host's processes asleep, with their files open, until the block ends."""
    standard_streams = 3
    extra_count = _DESCRIPTORS_PER_PROCESS - standard_streams
    extra_descriptors = [os.open(__file__, os.O_RDONLY) for _ in range(extra_count)]
    children = []
    try:
        for _ in range(_BUSY_PROCESSES):
            children.append(subprocess.Popen(["sleep", "900"], pass_fds=extra_descriptors))
        yield
    finally:
        for child in children:
            child.kill()
            child.wait()
        for descriptor in extra_descriptors:
            os.close(descriptor)
