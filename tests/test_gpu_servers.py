"""The two values files of docs/gpu-servers.md, and NVLink as the chart and the cluster show it."""

import pytest
import yaml

from deviceplugin.core.selection.resources import Fabric
from deviceplugin.sim.rig import until
from tests import kubectl
from tests.fabric import manager
from tests.fabric.server import H100, MODULES, NAME, WHOLE_BOARD, GpuServer
from tests.fleet import pod_manifest
from tests.lab.releases import blocks
from tests.support import TOP, config, free_address, get, render, resource, start

PAIR = 3
SWITCHES = [f"0000:{bus:02x}:00.0" for bus in range(0x31, 0x35)]
WHOLE, SHARED = (
    (TOP / f"examples/gpu-{kind}-board.yaml").read_text() for kind in ("whole", "shared")
)


def nic_of(gpu):
    return gpu.replace("0000:1", "0000:2")


def prepared_with(server, values):
    """Adds the rest of the server, leaves all on the host's drivers, and runs `prepare`."""
    host, rig = server.host, server.rig
    for number, gpu in enumerate(MODULES, start=1):
        host.bind(gpu, "nouveau")
        nic = {"pci_class": "020700", "attributes": {"net/ib0/flags": "0x1002"}}
        port = [f"00:{number:02x}.0"]
        host.add(nic_of(gpu), "15b3:1021", group=10 + number, driver="mlx5", under=port, **nic)
    for switch in SWITCHES:
        host.add(switch, "10de:22a3", group=30, driver="nvidia-nvswitch", pci_class="068000")
    (config_map,) = [each for each in render(values) if each["kind"] == "ConfigMap"]
    rig.configure(config_map["data"]["config.yaml"])
    rig.kubelet.start()
    prepared = rig.run("prepare")
    assert prepared.returncode == 0, prepared.stderr
    return start(rig, NAME)


def asked_for(rig, *names):
    printed = rig.run("kubevirt", *(f"--vm={name}" for name in names)).stdout
    *templates, vm = yaml.safe_load_all(printed)
    return templates, vm["spec"]["template"]["spec"]["domain"]["devices"]["hostDevices"]


def test_the_manual_shows_both_files():
    assert blocks("docs/gpu-servers.md", "yaml") == [WHOLE, SHARED]


def test_a_whole_board(server, stepped):
    server.manager.stop()
    prepared_with(server, WHOLE)
    rig = server.rig
    _, devices = asked_for(rig, *[NAME] * 8, "nvidia.com/NVSwitch")
    assert [each["deviceName"] for each in devices] == [NAME] * 8 + ["nvidia.com/NVSwitch"] * 4
    rig.plugin("nvidia.com/NVSwitch")
    rig.kubelet.admit("vm", "vm", {"nvidia.com/NVSwitch": SWITCHES, NAME: list(MODULES)})
    server.host.start_pod("vm")
    server.passes("vm", list(MODULES))
    assert rig.run("doctor").returncode == 0


def test_a_shared_board_gives_a_vm_linked_gpus_each_with_its_nic(server, stepped):
    gpus_plugin = prepared_with(server, SHARED)
    assert server.host.driver(SWITCHES[0]) == "nvidia-nvswitch"
    until(lambda: server.offered == set(MODULES))
    server.run("small", 7)
    nics_plugin = server.rig.plugin("nvidia.com/CX7")
    nics = nics_plugin.prefer(4, map(nic_of, MODULES))  # kubelet asks for the NICs first
    server.rig.kubelet.admit("vm", "vm", {"nvidia.com/CX7": nics})
    gpus = gpus_plugin.prefer(4, set(MODULES) - set(server.gpus(7)))
    assert sorted(map(nic_of, gpus)) == sorted(nics)
    server.admit("vm", gpus)
    server.passes("vm", gpus)
    assert server.manager.active == {7, 2}
    assert server.rig.run("doctor").returncode == 0


def test_a_claim_for_several_gpus_is_printed_with_the_constraint_for_a_partition(server):
    server.configure(api="dra")
    (template,), _ = asked_for(server.rig, NAME, NAME)
    assert template["spec"]["spec"]["devices"]["constraints"] == [
        {"matchAttribute": "vfio.local/partition2", "requests": ["device0", "device1"]}
    ]


@pytest.mark.parametrize(
    ("values", "folders"),
    [
        ({"resources": [resource(NAME, {"id": H100}, fabric=False)]}, []),
        ({"resources": [resource(NAME, {"id": H100}, fabric=True)]}, "usual"),
        ({"resources": [resource(NAME, {"id": H100}, fabric={})]}, "usual"),
        ({"resources": [resource(NAME, {"id": H100})], "fabric": {"keep": True}}, "usual"),
        (
            {
                "resources": [
                    resource(NAME, {"id": H100}, fabric={"socket": "/a/s", "library": "/a/l.so"})
                ]
            },
            ["/a"],
        ),
    ],
)
def test_the_chart_mounts_the_two_folders_where_they_hide_nothing(values, folders):
    if folders == "usual":
        folders = [path.rpartition("/")[0] for path in (Fabric().socket, Fabric().library)]
    (daemon_set,) = [each for each in render(values) if each["kind"] == "DaemonSet"]
    pod = daemon_set["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    root = {each["name"]: each.get("value") for each in container["env"]}.get("VFIO_DP_FABRIC_ROOT")
    volumes = {each["name"]: each.get("hostPath") for each in pod["volumes"]}
    mounts = [each for each in container["volumeMounts"] if each["name"].startswith("fabric")]
    assert [(each["mountPath"], volumes[each["name"]], each["readOnly"]) for each in mounts] == [
        (root + folder, {"path": folder, "type": "DirectoryOrCreate"}, True) for folder in folders
    ]


def test_the_metrics_show_each_partition_and_whether_fabric_manager_answers(server):
    address = free_address()
    server.start(options=[f"--metrics-address={address}"])
    server.run("vm", PAIR)

    def shows(*endings):
        lines = [f"vfio_dp_fabric_{ending}" for ending in endings]
        until(lambda: all(line in get(address, "/metrics")[1] for line in lines))

    def series(partition):
        gpus = server.gpus(partition)
        labels = f'gpus="{" ".join(gpus)}",partition="{partition}",size="{len(gpus)}"'
        return f"partition_active{{{labels}}}"

    shows("up 1", "stuck_partitions 0", f"{series(PAIR)} 1", f"{series(WHOLE_BOARD)} 0")
    server.manager.answers["deactivate"] = manager.LINK_FAILED
    server.end("vm")
    shows("stuck_partitions 1")
    server.manager.stop()
    shows("up 0")


def test_why_shows_a_pods_partition_and_its_events_tell_of_a_lost_one(fleet):
    rig = fleet.node("one", 0)
    server = fleet.enter_context(GpuServer(rig))
    rig.configure(config(resource(NAME, {"id": H100}, fabric={"modules": MODULES})))
    fleet.shows("one", free=8)
    pod = fleet.plane.apply(pod_manifest("vm", limits={NAME: 2}, nodeName="one"))
    uid, gpus = pod["metadata"]["uid"], server.gpus(PAIR)
    rig.kubelet.admit(uid, "vm", {NAME: gpus})
    rig.host.start_pod(uid)
    server.passes(uid, gpus)

    def says(words):
        until(lambda: words in kubectl.said(fleet, "why", "vm"), pause=0.2)

    says(f"NVLink partition {PAIR} ({', '.join(gpus)}) is active")
    server.manager.start()
    says("Cause: pod default/vm: 0000:11:00.0 is in no active NVLink partition")
    says(f"NVLink partition {PAIR} ({', '.join(gpus)}) is not active")
    assert "no active NVLink" in until(lambda: fleet.events().get(("vm", "DeviceFault")), 30, 0.2)
