"""The remedies for a grant that is no partition, and for a partition that cannot be granted."""

from tests.remedies import pci
from tests.remedies.table import Trouble, doctor, row
from tests.sim import gpuserver
from tests.sim.gpuserver import GPU_RESOURCE, GPUS, NICS, PARTITIONS
from tests.support import logged, start

GRANT = "core.state.partitions.why_no_partition"


def _serve(rig):
    gpuserver.build(rig, partitions=PARTITIONS)
    start(rig, GPU_RESOURCE)
    return gpuserver.Admitter(rig)


def _run(rig, kubelet, size):
    """Runs a pod with that many GPUs, and returns its UID."""
    kubelet.run({GPU_RESOURCE: size})
    uid = list(kubelet.pods)[-1]
    logged(rig, f"{uid} may start with")
    return uid


def _log_of_last_pod(rig):
    """A `look` at what was logged between the last pod's start and that of the pod before."""
    return lambda: rig.log.split("may start with")[-2]


def _end(rig, kubelet, *pods):
    for uid in pods:
        kubelet.end(uid)
    for uid in pods:
        logged(rig, f"({uid}) has let go of")


@row(
    GRANT,
    problem="are no partition of a.io/gpu",
    remedy="re-create the pod when a partition of 2 devices is free",
)
def only_halves_of_pairs_are_free(rig):
    kubelet = _serve(rig)
    singles = [_run(rig, kubelet, 1) for _ in range(7)]
    _end(rig, kubelet, singles[0])
    odd = _run(rig, kubelet, 2)

    def follow(_):
        _end(rig, kubelet, singles[1], odd)
        _run(rig, kubelet, 2)

    return Trouble(_log_of_last_pod(rig), follow)


@row(
    GRANT,
    problem="are no partition of a.io/gpu",
    remedy="ask for as many devices as a partition has: 2 or 4",
)
def no_partition_has_that_size(rig):
    kubelet = _serve(rig)
    _run(rig, kubelet, 3)
    return Trouble(_log_of_last_pod(rig), lambda remedy: _run(rig, kubelet, int(remedy[-1])))


@row(
    "doctor.declaration._stray_partition_members",
    problem="a partition of a.io/gpu names",
    remedy="run `vfio-device-plugin list`, and name only that resource's devices in `partitions`",
)
def partition_with_a_nic(rig):
    gpuserver.build(rig)
    named = [GPUS[0], GPUS[1], NICS[0]]
    gpuserver.configure(rig, [named])

    def follow(_):
        listed = pci.listed(rig)
        gpuserver.configure(rig, [[i for i in named if listed[i]["resource"] == GPU_RESOURCE]])

    return Trouble(doctor(rig), follow)
