"""A simulated server with eight GPUs and eight NICs, and a kubelet that takes our advice."""

import json
from collections.abc import Mapping, Sequence
from itertools import count

from tests.sim.rig import Rig

GPU_RESOURCE, NIC_RESOURCE = "a.io/gpu", "a.io/nic"
GPUS = [f"0000:{0x18 + 0x10 * n:02x}:00.0" for n in range(8)]
NICS = [f"0000:{0x19 + 0x10 * n:02x}:00.0" for n in range(8)]
PARTITIONS = [[0, 2], [1, 3], [4, 6], [5, 7], [0, 1, 2, 3], [4, 5, 6, 7]]
"""The pairs do not follow the order of the addresses, as on a real board."""


def place(number: int, gpus_per_switch: int) -> tuple[int, int]:
    """The NUMA node and the switch of the GPU and the NIC with this number."""
    return number // 4, number // gpus_per_switch


def build(rig: Rig, gpus_per_switch: int = 1, partitions: Sequence[Sequence[int]] = ()) -> None:
    """Adds the devices and their two resources. Each switch has a root complex of its own."""
    for number, (gpu, nic) in enumerate(zip(GPUS, NICS, strict=True)):
        numa, switch = place(number, gpus_per_switch)
        bus = 0x10 + 0x10 * switch * gpus_per_switch
        above = [f"{bus:02x}:01.0", f"{bus + 1:02x}:00.0"]  # the root port, and the switch
        gpu_port, nic_port = (f"{bus + 2:02x}:{2 * number + n:02x}.0" for n in (0, 1))
        rig.host.add(gpu, "10de:2330", group=number, numa=numa, under=[*above, gpu_port])
        nic_way = [*above, nic_port]
        rig.host.add(nic, "15b3:1021", group=8 + number, numa=numa, under=nic_way)
    configure(rig, [[GPUS[number] for number in partition] for partition in partitions])


def configure(rig: Rig, partitions: Sequence[Sequence[str]]) -> None:
    settings = {"partitions": partitions} if partitions else {}
    gpus = {"name": GPU_RESOURCE, "selectors": [{"id": "10de:2330"}], **settings}
    nics = {"name": NIC_RESOURCE, "selectors": [{"id": "15b3:1021"}]}
    rig.configure(json.dumps({"resources": [gpus, nics]}))


class Admitter:
    """Admits pods as kubelet does: it asks for advice on each resource, and then allocates."""

    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._uids = (f"vm-{number}" for number in count())
        self.pods: dict[str, dict[str, list[str]]] = {}
        """The devices of each pod that has not ended, by resource."""

    def free(self, name: str) -> list[str]:
        """The resource's healthy devices that no pod has."""
        taken = {i for got in self.pods.values() for i in got.get(name, ())}
        health = self._rig.plugin(name).health
        return [i for i, is_healthy in health.items() if is_healthy and i not in taken]

    def admit(self, sizes: Mapping[str, int]) -> str:
        """Allocates that many devices of each resource, in that order. Returns the pod's UID."""
        uid = next(self._uids)
        got = {}
        for name, size in sizes.items():
            got[name] = self._rig.plugin(name).prefer(size, self.free(name))
            assert len(got[name]) == size, self._rig.log
            self._rig.kubelet.admit(uid, uid, {name: got[name]})
        self.pods[uid] = got
        return uid

    def run(self, sizes: Mapping[str, int]) -> dict[str, list[str]]:
        """Admits a pod and takes it through the gate. Returns its devices, by resource."""
        uid = self.admit(sizes)
        self._rig.host.start_pod(uid)
        for name, device_ids in self.pods[uid].items():
            self._rig.plugin(name).pre_start(device_ids)
        return self.pods[uid]

    def end(self, uid: str) -> None:
        del self.pods[uid]
        self._rig.host.end_pod(uid)
        self._rig.kubelet.delete(uid)
