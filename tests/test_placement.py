"""The advice that a real `serve` gives kubelet. See also `decisions/test_choice.py`."""

import pytest

from deviceplugin.api import dra_pb2, rpc
from deviceplugin.sim.rig import until
from tests.drakubelet import SERVICE, Driver
from tests.fleet import address
from tests.sim import gpuserver
from tests.sim.gpuserver import GPU_RESOURCE as GPU
from tests.sim.gpuserver import GPUS, NICS, PARTITIONS, Admitter
from tests.sim.gpuserver import NIC_RESOURCE as NIC
from tests.support import admit, findings, logged, resource, run_pod, start

NO_PARTITION = "no partition of a.io/gpu"


def serve(rig, **server):
    gpuserver.build(rig, **server)
    start(rig, GPU)
    rig.plugin(NIC)
    return Admitter(rig)


def pick(devices, *numbers):
    return [devices[number] for number in numbers]


def pairs(*numbers):
    return {GPU: pick(GPUS, *numbers), NIC: pick(NICS, *numbers)}


@pytest.mark.parametrize("order", [(NIC, GPU), (GPU, NIC)])
@pytest.mark.parametrize("quarantined", [GPUS[0], NICS[0]])
def test_each_gpu_gets_its_own_nic_beside_a_quarantined_device(rig, order, quarantined):
    kubelet = serve(rig)
    rig.run("quarantine", quarantined, "--reason=rma").check_returncode()
    until(lambda: len(kubelet.free(GPU) + kubelet.free(NIC)) == 15)
    assert kubelet.run(dict.fromkeys(order, 4)) == pairs(4, 5, 6, 7)


def test_nics_follow_their_gpus_across_numa_nodes(rig):
    serve(rig)
    rig.kubelet.admit("vm", "vm", {GPU: pick(GPUS, 2, 3, 5, 6)})
    assert rig.plugin(NIC).prefer(4, NICS) == pick(NICS, 2, 3, 5, 6)


def test_nics_that_come_first_follow_the_partitions_of_the_gpus_and_an_edit_of_them(rig):
    kubelet = serve(rig, partitions=PARTITIONS)
    assert kubelet.run({NIC: 2, GPU: 2}) == pairs(0, 2)
    gpuserver.configure(rig, [pick(GPUS, 4, 7)])
    logged(rig, "applying the edited configuration")
    assert kubelet.run({NIC: 2, GPU: 2}) == pairs(4, 7)


@pytest.mark.parametrize("order", [(GPU,), (NIC, GPU)])
def test_single_gpus_share_a_pair(rig, order):
    kubelet = serve(rig, partitions=PARTITIONS)
    got = [kubelet.run(dict.fromkeys(order, size))[GPU] for size in (1, 1, 2, 4)]
    assert got == [pick(GPUS, 0), pick(GPUS, 2), pick(GPUS, 1, 3), GPUS[4:]]
    assert NO_PARTITION not in rig.log


def test_the_gpus_of_a_pod_that_has_only_just_passed_the_gate_are_not_free(rig):
    """The node's state follows the gate after some milliseconds, so this takes several tries."""
    kubelet = serve(rig)
    for _ in range(len(GPUS) - 1):
        kubelet.run({GPU: 1})
        (nic,) = rig.plugin(NIC).prefer(1, NICS)
        assert GPUS[NICS.index(nic)] in kubelet.free(GPU)


def test_the_gpus_of_a_pod_that_has_only_just_ended_are_free(rig):
    """A poll notices a pod's end, and may come first by chance. So this takes several tries."""
    kubelet = serve(rig)
    kubelet.run({GPU: 2, NIC: 2})
    for _ in range(3):
        assert kubelet.run({GPU: 2}) == {GPU: pick(GPUS, 2, 3)}
        kubelet.end(list(kubelet.pods)[-1])
        assert rig.plugin(NIC).prefer(2, kubelet.free(NIC)) == pick(NICS, 2, 3)


def test_in_a_burst_a_pod_is_not_placed_beside_the_one_before(rig):
    kubelet = serve(rig)
    kubelet.admit({NIC: 1, GPU: 1})
    assert kubelet.pods[kubelet.admit({NIC: 4, GPU: 4})] == pairs(4, 5, 6, 7)
    rig.host.start_pod(kubelet.admit({GPU: 1}))
    assert kubelet.pods[kubelet.admit({NIC: 2, GPU: 2})] == pairs(2, 3)


def test_an_earlier_pod_in_the_checkpoint_does_not_part_a_gpu_from_its_nic(rig):
    serve(rig)
    run_pod(rig, "old", {GPU: [GPUS[6]]})
    rig.kubelet.delete("old")
    rig.plugin(GPU).allocate([GPUS[6]])
    assert rig.plugin(NIC).prefer(1, NICS) == [NICS[6]]


def test_a_grant_that_is_no_partition_is_told_to_its_pod_alone(fleet):
    rig = fleet.node("one", 0)
    gpuserver.build(rig, partitions=PARTITIONS)
    until(lambda: len(rig.plugin(GPU).health) == 8)
    # Each of this pod's containers has a partition, though together they have none.
    rig.kubelet.admit("two-pairs", "name-of-two-pairs", {GPU: pick(GPUS, 0, 2)})
    run_pod(rig, "two-pairs", {GPU: pick(GPUS, 4, 6)})
    run_pod(rig, "odd", {GPU: pick(GPUS, 1, 5)})
    told = until(lambda: fleet.events().get(("name-of-odd", "NoPartition")))
    assert f"{GPUS[1]}, {GPUS[5]} were granted together, but are {NO_PARTITION}" in told
    assert rig.log.count(NO_PARTITION) == 1

    # The next pod's grant is no concern of the pod that still has one of its GPUs.
    admit(rig, "next", {GPU: pick(GPUS, 0, 3)})
    run_pod(rig, "last", {GPU: pick(GPUS, 7)})
    rig.run("quarantine", NICS[0], "--reason=rma").check_returncode()
    until(lambda: ("one", "DeviceUnhealthy") in fleet.events())
    assert [pod for pod, reason in fleet.events() if reason == "NoPartition"] == ["name-of-odd"]


def test_a_claim_that_is_no_partition_is_told_to_its_pod(fleet):
    claims = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims"
    gpus = resource(GPU, {"id": "10de:2236"}, api="dra", partitions=[[address(1), address(2)]])
    rig = fleet.node("one", 3, [gpus])
    request = {"name": "r", "exactly": {"deviceClassName": "any", "count": 2}}
    claim = {"metadata": {"name": "odd"}, "spec": {"devices": {"requests": [request]}}}
    uid = fleet.plane.api("POST", claims, claim)["metadata"]["uid"]
    results = [
        {"request": "r", "driver": "vfio.local", "pool": "one", "device": f"pci-0000-0{n}-00-0"}
        for n in (2, 3)
    ]
    pod = {"resource": "pods", "name": "vm", "uid": "vm-uid"}
    status = {"allocation": {"devices": {"results": results}}, "reservedFor": [pod]}
    fleet.plane.merge(f"{claims}/odd/status", {"status": status})
    prepare = dra_pb2.NodePrepareResourcesRequest(
        claims=[{"namespace": "default", "name": "odd", "uid": uid}]
    )
    with Driver(rig).channel() as channel:
        assert not rpc.call(channel, SERVICE, "NodePrepareResources", prepare, 45).claims[uid].error
    assert NO_PARTITION in until(lambda: fleet.events().get(("vm", "NoPartition")))
    fleet.plane.api("DELETE", f"{claims}/odd")


def test_doctor_points_out_what_a_partition_names_in_vain(rig, host):
    gpuserver.build(rig, partitions=PARTITIONS)
    host.bind(GPUS[0], "nouveau")  # which has a finding of its own
    assert not findings(rig, "partition")
    audio = host.add(GPUS[1].replace(".0", ".1"), "10de:22ba", group=1)
    gpuserver.configure(rig, [[GPUS[0], NICS[0]], [GPUS[1], audio], [GPUS[2], "0000:ff:00.0"]])
    assert [each.partition(";")[0] for each in findings(rig, "partition")] == [
        f"warning: a partition of {GPU} names {NICS[0]}, which is no device of that resource",
        f"warning: a partition of {GPU} names {audio}, which only comes along with {GPUS[1]}",
        f"warning: a partition of {GPU} names 0000:ff:00.0, which this host lacks",
    ]


def test_it_never_returns_an_error(rig, host):
    known = host.add("01:00.0", group=1)
    plugin = start(rig)
    assert plugin.prefer(5, [known, "unknown", known], ["another"]) == [known]
    assert plugin.prefer(-1, [known]) == plugin.prefer(1, []) == []
