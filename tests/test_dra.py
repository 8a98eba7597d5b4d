"""DRA keeps the same promise, and has none of the four reported faults."""

import json
import shutil
import time
from pathlib import Path

import pytest

from deviceplugin.api import drahealth_pb2
from deviceplugin.sim.rig import until
from tests.drakubelet import Driver
from tests.support import (
    GPUS,
    admit,
    background,
    cdi_specs,
    config,
    health_becomes,
    logged,
    refusal,
    report,
    resource,
    run_pod,
)

A, B = "0000:01:00.0", "0000:02:00.0"
VM = {"apiGroup": "kubevirt.io", "resource": "virtualmachines", "name": "vm", "uid": "vm-uid"}
SHORT = 3


def configure(rig, api_name, **settings):
    rig.configure(config(resource(GPUS, {"id": "10de:2236"}, api=api_name, **settings)))


def serve(rig, api):
    rig.serve(f"--kubeconfig={api.kubeconfig}")
    return Driver(rig)


@pytest.fixture
def driver(rig, host, api):
    host.add(A, group=1, numa=1, under=["00:01.0"])
    host.add(B, group=2)
    configure(rig, "dra")
    rig.kubelet.start()
    return serve(rig, api)


def run_claim(rig, api, driver, name, *addresses):
    status = api.allocate(name, addresses, f"pod-{name}")
    assert not driver.prepare(name).error
    rig.host.start_pod(f"pod-{name}")
    return status


def test_slices_replace_the_device_plugin_list(rig, host, api, driver):
    assert (driver.info.type, driver.info.name, driver.info.supported_versions[0]) == (
        "DRAPlugin",
        "vfio.local",
        "v1.DRAPlugin",
    )
    devices = until(lambda: api.devices)
    assert {
        "resource.kubernetes.io/pciBusID": {"string": A},
        "resource.kubernetes.io/pcieRoot": {"string": "pci0000:00"},
        "resource.kubernetes.io/numaNode": {"int": 1},
        "resource": {"string": GPUS},
        "iommuGroup": {"int": 1},
    }.items() <= devices["pci-0000-01-00-0"].items()
    assert "resource.kubernetes.io/numaNode" not in devices["pci-0000-02-00-0"]
    run_claim(rig, api, driver, "c", A)
    assert (api.writes, rig.kubelet.registrations) == (["POST"], [])
    api.wipe()
    until(lambda: api.devices == devices)


def test_a_change_of_a_stored_slice_does_not_read_the_node(host, api, driver):
    until(lambda: len(api.devices) == 2)
    began = time.monotonic()
    host.remove(B)
    until(lambda: len(api.devices) == 1)
    assert [path for at, path in api.calls if at > began and "/nodes/" in path] == []


def test_slices_are_split_at_the_limit_and_agree_on_their_pool(rig, host, api, driver):
    def pools():
        return [
            (s["spec"]["pool"]["generation"], s["spec"]["pool"]["resourceSliceCount"])
            for s in list(api.slices.values())
        ]

    extra = [host.add(f"{n + 3:02x}:00.0", group=n + 3) for n in range(128)]
    until(lambda: len(api.devices) == 130 and len(set(pools())) == 1)
    ((generation, count),) = set(pools())
    assert count == 2
    for address in extra[:2]:
        host.remove(address)
    until(lambda: len(api.devices) == 128 and len(pools()) == 1)
    assert pools()[0][0] > generation and pools()[0][1] == 1


@pytest.mark.parametrize("version", ["v1", "v1alpha1"])
def test_an_unhealthy_device_leaves_the_slice_and_the_stream_says_why(host, api, driver, version):
    host.node(2).unlink()
    with driver.channel() as channel:
        watch = channel.unary_stream(f"/{version}.DRAResourceHealth/NodeWatchResources")
        messages = map(drahealth_pb2.NodeWatchResourcesResponse.FromString, watch(b"", timeout=20))
        sick = next(d for m in messages for d in m.devices if d.health == drahealth_pb2.UNHEALTHY)
    assert sick.device.device_name == "pci-0000-02-00-0" and "/dev/vfio/2" in sick.message
    until(lambda: list(api.devices) == ["pci-0000-01-00-0"])


@pytest.mark.parametrize(
    ("annotations", "below"),
    [
        (None, "resourceclaims/c"),
        ({"resource.kubernetes.io/pod-claim-name": "gpu"}, "resourceclaimtemplates/gpu"),
    ],
)
def test_prepare_gives_the_nodes_variables_and_kubevirts_file(rig, api, driver, annotations, below):
    api.allocate("c", [A], "pod", annotations=annotations, request="card/first-choice")
    (edits,) = driver.edits(driver.prepare("c"))
    assert edits["deviceNodes"] == [{"path": "/dev/vfio/vfio"}, {"path": "/dev/vfio/1"}]
    assert f"PCI_RESOURCE_VFIO_LOCAL_10DE_2236={A}" in edits["env"]
    (mount,) = edits["mounts"]
    assert (
        mount["containerPath"]
        == f"/var/run/kubernetes.io/dra-device-attributes/{below}/card/vfio.local-metadata.json"
    )
    newer, older = map(json.loads, Path(mount["hostPath"]).read_text().splitlines())
    assert newer == {**older, "apiVersion": "metadata.resource.k8s.io/v1beta1"}
    assert older["apiVersion"] == "metadata.resource.k8s.io/v1alpha1"
    (request,) = older["requests"]
    assert request["devices"][0]["attributes"]["resource.kubernetes.io/pciBusID"] == {"string": A}
    assert report(rig, "status")[A]["claim"]["name"] == "default/c"

    assert driver.unprepare("c") == driver.unprepare("c") == driver.unprepare("unknown") == ""
    assert not Path(mount["hostPath"]).exists() and not list(rig.host.root.glob("var/run/cdi/*"))


def test_one_claims_error_fails_no_other(api, driver):
    api.allocate("good", [A], "p1")
    api.allocate("admin", [B], "p2", adminAccess=True)
    api.allocate("shared", [B], "p3", "p4")
    api.allocate("strange", ["0000:09:00.0"], "p5")
    api.allocate("escape", [B], "p6", request="..")
    api.allocate("recreated", [B], "p7")
    api.claims["recreated"]["metadata"]["uid"] = "another"
    good, *bad = driver.call("NodePrepareResources", list(api.claims))
    assert len(driver.edits(good)) == 1
    causes = ["adminAccess", "several pods", "is not a device of", "file name", "does not exist"]
    assert [cause in answer.error for cause, answer in zip(causes, bad, strict=True)] == [True] * 5


def test_prepare_after_a_reboot_reads_group_numbers_afresh(rig, host, api, driver):
    run_claim(rig, api, driver, "c", A)
    rig.kill()
    host.end_pod("pod-c")
    shutil.rmtree(host.root / "var/run")
    host.renumber(1, 7)
    driver = serve(rig, api)
    assert driver.edits(driver.prepare("c"))[0]["deviceNodes"][1] == {"path": "/dev/vfio/7"}


def test_a_running_pods_spec_follows_its_group_even_once_its_resource_is_gone(
    rig, host, api, driver
):
    run_claim(rig, api, driver, "c", A)
    rig.configure("resources: []")
    until(lambda: not api.devices)
    host.renumber(1, 7)
    until(lambda: '"/dev/vfio/7"' in json.dumps(cdi_specs(host)))


def test_a_new_claim_waits_for_the_force_deleted_pod_and_holds_up_nobody(rig, host, api, driver):
    run_claim(rig, api, driver, "old", A)
    del api.claims["old"]
    api.allocate("new", [A], "pod-new")
    assert "name-of-pod-old" in driver.prepare("new", SHORT).error
    call = background(driver.prepare, "new")
    logged(rig, "name-of-pod-new waits", 2)
    run_claim(rig, api, driver, "bystander", B)
    assert "name-of-pod-old" in driver.unprepare("old")
    assert not call.done()
    host.end_pod("pod-old")  # and kubelet never calls Unprepare again
    assert not call.result().error


def test_a_waiting_claim_follows_its_device_to_a_renamed_resource(rig, host, api, driver):
    run_claim(rig, api, driver, "old", A)
    del api.claims["old"]
    api.allocate("new", [A], "pod-new")
    call = background(driver.prepare, "new")
    logged(rig, "name-of-pod-new waits")
    rig.configure(config(resource("a.io/renamed", {"id": "10de:2236"}, api="dra")))
    logged(rig, "a.io/renamed has 2 devices")
    host.end_pod("pod-old")
    assert not call.result().error
    assert f"PCI_RESOURCE_A_IO_RENAMED={A}" in driver.edits(call.result())[0]["env"]


def test_a_claim_that_is_still_prepared_holds_the_rest_of_its_group(rig, host, api, driver):
    host.add("01:00.1", group=1)
    configure(rig, "dra", unit="function")
    until(lambda: len(api.devices) == 3)
    run_claim(rig, api, driver, "first", A)
    api.allocate("same-pod", ["0000:01:00.1"], "pod-first")
    assert not driver.prepare("same-pod").error
    host.end_pod("pod-first")
    assert driver.unprepare("same-pod") == ""
    api.allocate("rival", ["0000:01:00.1"], "pod-rival")
    assert "claim default/first" in driver.prepare("rival", SHORT).error
    assert driver.unprepare("first") == ""
    assert not driver.prepare("rival").error


def test_our_status_entry_is_there_until_the_pod_is_gone_and_spares_the_others(host, api, driver):
    theirs = {"driver": "other.io", "pool": "p", "device": "d"}
    status = api.allocate("c", [A], "pod", shareID="7c1f")
    status["devices"] = [theirs]
    api.refuses_status = True
    assert "status 403" in driver.prepare("c").error
    api.refuses_status = False
    assert not driver.prepare("c").error
    host.start_pod("pod")
    ours = {
        "driver": "vfio.local",
        "pool": "node-1",
        "device": "pci-0000-01-00-0",
        "shareID": "7c1f",
        "data": {"id": A},
    }
    assert driver.unprepare("c") and status["devices"] == [theirs, ours]
    host.end_pod("pod")
    assert driver.unprepare("c") == "" and status["devices"] == [theirs]


def test_a_consumer_that_is_no_pod_holds_the_device_on_both_apis(rig, host, api, driver):
    status = run_claim(rig, api, driver, "c", A)
    status["reservedFor"] = [VM]
    host.end_pod("pod-c")
    assert driver.unprepare("c") == ""
    assert "virtualmachines.kubevirt.io/vm" in rig.run("doctor").stdout
    assert report(rig)[A]["claim"]["consumers"] == ["virtualmachines.kubevirt.io/vm"]
    api.allocate("next", [A], "pod-next")
    assert "virtualmachines.kubevirt.io/vm" in driver.prepare("next", SHORT).error

    rig.kill()
    configure(rig, "device-plugin")
    serve(rig, api)
    assert rig.plugin(GPUS).health == {A: False, B: True}
    admit(rig, "plain", {GPUS: [A]})
    assert "virtualmachines.kubevirt.io/vm" in refusal(rig.plugin(GPUS).pre_start, [A], SHORT)
    status["reservedFor"] = []
    rig.plugin(GPUS).pre_start([A])


def test_moving_a_resource_under_a_pod_is_a_hand_off(rig, host, api):
    host.add(A, group=1)
    host.add(B, group=2)
    configure(rig, "device-plugin")
    rig.kubelet.start()
    rig.serve(f"--kubeconfig={api.kubeconfig}")
    rig.plugin(GPUS)
    run_pod(rig, "plain", {GPUS: [A]})
    configure(rig, "dra")
    driver = Driver(rig)
    health_becomes(rig, GPUS, {})
    rig.plugin(GPUS).pre_start([A])
    assert list(until(lambda: api.devices)) == ["pci-0000-02-00-0"]
    api.allocate("c", [A], "pod-c")
    assert "name-of-plain" in driver.prepare("c", SHORT).error
    host.end_pod("plain")
    assert not driver.prepare("c").error
    health_becomes(rig, GPUS, None)


def test_an_absent_api_server_frees_nothing_and_disturbs_no_device_plugin(rig, host, api, driver):
    run_claim(rig, api, driver, "c", A)
    api.away = True
    host.end_pod("pod-c")
    del api.claims["c"]
    rig.configure(
        config(resource("a.io/plain", {"address": B}), resource(GPUS, {"address": A}, api="dra"))
    )
    rig.plugin("a.io/plain")
    run_pod(rig, "plain", {"a.io/plain": [B]})
    logged(rig, "cannot publish ResourceSlices")
    logged(rig, "so they stay held")
    assert report(rig, "status")[A]["state"] == "owned"
    api.away = False
    until(lambda: list(api.devices) == ["pci-0000-01-00-0"])
    until(lambda: report(rig, "status")[A]["state"] == "free")


def test_an_empty_cgroup_ends_a_prepared_claim_only_with_unprepare(rig, host, api, driver):
    api.allocate("old", [A], "pod-old")
    host.empty_pod("pod-old")  # its sandbox is slow to come, or is being made again
    assert not driver.prepare("old").error
    del api.claims["old"]
    api.allocate("new", [A], "pod-new")
    assert "name-of-pod-old" in driver.prepare("new", 5).error
    assert driver.unprepare("old") == ""
    assert not list(host.root.glob("var/run/cdi/*"))
    assert not driver.prepare("new").error


def test_a_claim_is_prepared_again_on_its_first_terms_after_an_edit(rig, host, api, driver):
    host.cdevs = True
    host.add(card := "0000:03:00.0", group=3)
    configure(rig, "dra", interface="cdev")
    until(lambda: list(api.devices) == ["pci-0000-03-00-0"])
    run_claim(rig, api, driver, "c", card)
    before = driver.edits(driver.prepare("c"))
    rig.configure("resources: []")
    until(lambda: not api.devices)
    assert driver.edits(driver.prepare("c")) == before


def test_a_pod_of_another_driver_that_has_the_group_is_a_holder(rig, host, api, driver):
    host.write(
        "var/run/cdi/theirs.yaml",
        "kind: gpu.b.io/claim\n"
        "devices: [{name: x, containerEdits: {deviceNodes: [{path: /dev/vfio/1}]}}]",
    )
    rig.kubelet.claims = {"theirs": ("gpu.b.io", "gpu.b.io/claim=x")}
    api.allocate("c", [A], "pod")
    assert "pod default/theirs has the IOMMU group" in driver.prepare("c", SHORT).error
    until(lambda: list(api.devices) == ["pci-0000-02-00-0"])
    rig.kubelet.claims = {}
    assert not driver.prepare("c").error


def test_a_containers_variables_name_exactly_its_own_devices(rig, host, api, driver):
    third = host.add("03:00.0", group=3)
    until(lambda: len(api.devices) == 3)
    results = api.allocate("c", [A, B, third], "pod")["allocation"]["devices"]["results"]
    results[2]["request"] = "r0"
    prepared = driver.prepare("c")

    def told(*requests):
        (value,) = set(driver.variables(prepared, *requests).values())
        return value.split(",")

    assert (told("r0"), told("r1"), told()) == ([A, third], [B], [A, B, third])
    assert set(told("r0", "r1")) <= {A, B, third}


@pytest.mark.parametrize("stored_by", ["this release", "0.1.0"])
def test_a_rename_does_not_widen_a_prepared_claims_grant(rig, host, api, driver, stored_by):
    host.cdevs = True
    host.add(card := "0000:03:00.0", group=3)
    configure(rig, "dra", interface="cdev")
    until(lambda: list(api.devices) == ["pci-0000-03-00-0"])
    run_claim(rig, api, driver, "c", card)
    rig.kill()
    ledger = json.loads((rig.state_dir / "state.json").read_text())
    if stored_by == "0.1.0":
        del ledger["owners"][0]["terms"]
    (rig.state_dir / "state.json").write_text(json.dumps(ledger))
    rig.configure(config(resource("a.io/renamed", {"id": "10de:2236"}, api="dra")))
    host.bind(card, "vfio-pci")  # which renumbers its cdev, so the spec is written again
    serve(rig, api)
    (spec,) = host.root.glob("var/run/cdi/*.json")
    until(
        lambda: (
            f"/dev/vfio/devices/{next(host.directory(card).glob('vfio-dev/*')).name}"
            in spec.read_text()
        )
    )
    assert "/dev/vfio/3" not in spec.read_text()


def test_a_network_device_has_what_multus_reads(rig, host, api, driver):
    nic = host.add("03:00.0", group=3, pci_class="020000")
    attributes = until(lambda: api.devices.get("pci-0000-03-00-0"))
    assert attributes["k8s.cni.cncf.io/deviceID"] == {"string": nic}
    assert attributes["k8s.cni.cncf.io/resourceName"] == {"string": GPUS}
    assert "k8s.cni.cncf.io/deviceID" not in api.devices["pci-0000-01-00-0"]
    (file,) = host.root.glob("var/run/k8s.cni.cncf.io/devinfo/dp/*")
    assert json.loads(file.read_text())["pci"] == {"pci-address": nic}


def test_prepare_waits_out_a_429_for_as_long_as_the_server_asks(api, driver):
    api.allocate("c", [A], "pod")
    api.throttled = 1
    assert not driver.prepare("c").error
    first, second = [at for at, path in api.calls if "resourceclaims" in path][:2]
    assert second - first >= 1


@pytest.mark.parametrize("ending", [b"", b'{"type": "ERROR", "object": {"code": 410}}'])
def test_a_watch_that_ends_at_once_is_paced_and_is_no_warning(rig, api, driver, ending):
    def watches():
        return [at for at, path in api.calls if "watch" in path and at > began]

    until(lambda: api.devices)
    api.watch_ends_with, began = ending, time.monotonic()
    api.wipe()
    times = until(lambda: len(watches()) >= 4 and watches())
    assert times[3] - times[1] >= 1 and "WARNING" not in rig.log


def test_owners_outlast_the_state_file_and_its_copy(rig, api, driver):
    run_claim(rig, api, driver, "old", A)
    rig.kill()
    for file in rig.state_dir.glob("state.json*"):
        file.unlink()
    del api.claims["old"]
    assert "name-of-pod-old" in rig.run("unbind", "--dry-run", A).stderr
    api.allocate("new", [A], "pod-new")
    assert "name-of-pod-old" in serve(rig, api).prepare("new", SHORT).error


@pytest.mark.parametrize(("devices", "pod"), [([A], "another"), ([B], "pod-new")])
def test_a_claim_that_changes_while_it_waits_is_not_prepared(rig, host, api, driver, devices, pod):
    run_claim(rig, api, driver, "old", A)
    api.allocate("new", [A], "pod-new")
    host.empty_pod("pod-new")
    call = background(driver.prepare, "new")
    logged(rig, "name-of-pod-new waits")
    api.allocate("new", devices, pod)
    host.end_pod("pod-old")
    assert driver.unprepare("old") == ""
    assert "allocated again" in call.result().error


def test_the_cdi_spec_of_a_claim_goes_with_its_device(rig, host, api, driver):
    run_claim(rig, api, driver, "c", A)
    (spec,) = (host.root / "var/run/cdi").glob("*.json")
    host.remove(A)
    until(lambda: not spec.exists())
