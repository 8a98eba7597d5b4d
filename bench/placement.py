"""How often a VM gets a farther NIC than was free, in a seeded churn of VMs on one GPU server.

The VMs have 1, 2 or 4 GPUs. A third of them want no NIC, and the others one for each GPU. Kubelet
asks for the two resources in random order. The next VM comes as soon as another has ended.
"""

import random
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

from msgspec import Struct

from tests.sim import gpuserver
from tests.sim.gpuserver import GPU_RESOURCE, GPUS, NIC_RESOURCE, NICS
from tests.sim.rig import Rig

_VMS_WITH_NICS = 100
_SIZES = (1, 2, 4)
_SHARE_WITHOUT_NIC = 1 / 3
_CHANCE_TO_END = 0.2
"""The chance of each running VM to end before the next one comes."""
TITLE = f"Of {_VMS_WITH_NICS} VMs that want NICs, those that get a farther one than was free"


class _Server(Struct, frozen=True):
    """A server with eight GPUs and eight NICs."""

    gpus_per_switch: int = 1
    partitions: Sequence[Sequence[int]] = ()
    quarantined: Sequence[str] = ()


_SERVERS = {
    "One GPU and one NIC under each switch": _Server(),
    "The same, with partitions": _Server(partitions=gpuserver.PARTITIONS),
    "The same, with a GPU and another's NIC quarantined": _Server(quarantined=(GPUS[0], NICS[5])),
    "Two GPUs and two NICs under each switch": _Server(gpus_per_switch=2),
}


def measure(command: Sequence[str]) -> dict[str, float]:
    """The figure of each kind of server. `command` runs the plugin."""
    with ThreadPoolExecutor(len(_SERVERS)) as pool:  # nothing is timed
        counts = pool.map(lambda server: _count_farther(server, command), _SERVERS.values())
        return dict(zip(_SERVERS, counts, strict=True))


def _count_farther(server: _Server, command: Sequence[str]) -> int:
    generator = random.Random(0)
    with Rig() as rig:
        gpuserver.build(rig, server.gpus_per_switch, server.partitions)
        for address in server.quarantined:
            rig.run("quarantine", address, "--reason=benchmark").check_returncode()
        rig.kubelet.start()
        rig.serve(command=command)
        kubelet = gpuserver.Admitter(rig)

        with_nics = farther = 0
        while with_nics < _VMS_WITH_NICS:
            size = generator.choice(_SIZES)
            resources = [GPU_RESOURCE]
            if generator.random() >= _SHARE_WITHOUT_NIC:
                resources.insert(generator.randrange(2), NIC_RESOURCE)
            _make_room(kubelet, generator, resources, size)

            free_nics = kubelet.free(NIC_RESOURCE)
            got = kubelet.run(dict.fromkeys(resources, size))
            if NIC_RESOURCE in got:
                gpus, nics = got[GPU_RESOURCE], got[NIC_RESOURCE]
                with_nics += 1
                farther += _distance(server, gpus, nics) > _distance(server, gpus, free_nics)
        return farther


def _make_room(
    kubelet: gpuserver.Admitter, generator: random.Random, resources: Sequence[str], size: int
) -> None:
    """Ends some VMs by chance, and more until the next one fits."""
    ending = [pod for pod in kubelet.pods if generator.random() < _CHANCE_TO_END]
    for pod in ending:
        kubelet.end(pod)
    while any(len(kubelet.free(resource)) < size for resource in resources):
        kubelet.end(generator.choice(list(kubelet.pods)))


def _distance(server: _Server, gpus: Sequence[str], nics: Collection[str]) -> int:
    """The least sum of distances, if each GPU is given one of these NICs to itself."""

    def between(gpu: str, nic: str) -> int:
        gpu_place = gpuserver.place(GPUS.index(gpu), server.gpus_per_switch)
        nic_place = gpuserver.place(NICS.index(nic), server.gpus_per_switch)
        return sum(ours != theirs for ours, theirs in zip(gpu_place, nic_place, strict=True))

    return min(sum(map(between, gpus, paired)) for paired in permutations(nics, len(gpus)))
