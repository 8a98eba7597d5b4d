"""Nothing grows with use."""

import re

import psutil
import pytest

from deviceplugin.sim.rig import until
from tests.support import GPUS, config, free_address, get, health_becomes, resource, run_pod, start


@pytest.mark.slow
def test_allocations_hot_plugs_and_kubelet_restarts_leave_it_flat(rig, host):
    cards = [host.add(f"0{n}:00.0", group=n) for n in range(1, 9)]
    address = free_address()
    start(rig, GPUS, f"--metrics-address={address}")
    process = psutil.Process(rig.process.pid)

    def use(allocations, hot_plugs, restarts):
        for n in range(allocations):
            if n % 10:
                rig.plugin(GPUS).allocate([cards[n % 8]])
            else:
                run_pod(rig, f"pod-{allocations}-{n}", {GPUS: [cards[n % 8]]})
                rig.kubelet.delete(f"pod-{allocations}-{n}")
                host.end_pod(f"pod-{allocations}-{n}")
        for n in range(hot_plugs):
            host.add(cards[0], group=100 + n) if n % 2 else host.remove(cards[0])
            health_becomes(rig, GPUS, {**dict.fromkeys(cards, True), cards[0]: bool(n % 2)})
        for _ in range(restarts):
            rig.kubelet.stop()
            rig.kubelet.start()
            rig.plugin(GPUS)

    def counts():
        (tasks,) = [
            line
            for line in get(address, "/metrics")[1].splitlines()
            if line.startswith("vfio_dp_tasks")
        ]
        return {
            "descriptors": process.num_fds(),
            "tasks": int(float(tasks.split()[1])),
            "sockets": len(list(rig.kubelet.checkpoint.parent.glob("vfio-*"))),
        }

    use(1000, 100, 20)
    before, memory = counts(), process.memory_info().rss
    use(10_000, 1000, 200)
    after = until(lambda: (now := counts()) and all(now[key] <= before[key] for key in now) and now)
    grown = process.memory_info().rss
    print(f"soak: {before}, {memory / 2**20:.1f} MiB -> {after}, {grown / 2**20:.1f} MiB")
    assert all(re.match(r"\S+Z (INFO|WARNING) ", line) for line in rig.log.splitlines())
    assert grown < memory + (4 << 20)


def test_the_rounds_of_prepare_leave_it_flat(rig, host, watch):
    for number in range(1, 9):
        host.add(f"0{number}:00.0", group=number)
    rig.configure(config(resource(GPUS, {"vendor": "10de"}, prepare=True)))
    process = psutil.Process(watch("--rescan-interval=0.001").pid)

    def memory_after(reads):
        until(lambda: process.io_counters().read_count > reads, 120)
        return process.memory_info().rss

    warm = memory_after(30_000)
    assert memory_after(90_000) < warm + (8 << 20)
