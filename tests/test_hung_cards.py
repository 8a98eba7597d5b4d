"""A card whose sysfs files hang or fail is withheld, and costs nothing else."""

import signal

import psutil
import pytest

from deviceplugin.sim.rig import until
from tests import usb
from tests.drakubelet import Driver
from tests.injection.site.steps import ANY, HANG, LASTING, Step
from tests.nvme import plug
from tests.support import (
    GPUS,
    admit,
    background,
    cdi_specs,
    config,
    findings,
    free_address,
    get,
    health_becomes,
    logged,
    nodes,
    refusal,
    report,
    resource,
    run_pod,
    start,
)
from tests.tenants import DRIVES, Tenants, declare

GPU, SPARE, CARD = "0000:01:00.0", "0000:02:00.0", "0000:03:00.0"
VGPU, SIBLING = "0000:03:01.0", "0000:03:01.1"
VGPUS = "a.io/vgpu"
OFTEN = "--rescan-interval=0.2"


@pytest.fixture
def rig(sick_rig):
    return sick_rig


@pytest.fixture
def cards(rig, host):
    host.add(GPU, group=1)
    host.add(SPARE, group=2)
    host.add(CARD, "10de:26b9", group=3, driver="nvidia", attributes={"sriov_totalvfs": 2})
    for index, vf in enumerate([VGPU, SIBLING]):
        host.add_vf(CARD, index, vf, group=10 + index, driver="nvidia")
        rig.kernel.set_profile(vf, 1150)
    vgpus = resource(VGPUS, {"parent": CARD}, cdi=True)
    rig.configure(config(resource(GPUS, {"id": "10de:2236"}), vgpus))


def spoil(rig, path, mode=HANG):
    rig.injector.arm(Step(ANY, ANY, "read", path), mode)


def hang_the_card(rig):
    spoil(rig, f"{VGPU}/nvidia/current_vgpu_type")


def test_a_hung_card_is_withheld_and_all_else_goes_on(rig, host, cards):
    start(rig, GPUS, OFTEN, f"--metrics-address={(metrics := free_address())}")
    health_becomes(rig, VGPUS, {VGPU: True, SIBLING: True})
    hang_the_card(rig)
    health_becomes(rig, VGPUS, {VGPU: False, SIBLING: False})
    assert f'vfio_dp_card_unresponsive{{address="{CARD}"}} 1' in get(metrics, "/metrics")[1]
    assert get(metrics, "/healthz")[0] == 200

    run_pod(rig, "pod", {GPUS: [GPU]})
    host.remove(SPARE)
    health_becomes(rig, GPUS, {GPU: True, SPARE: False})
    assert report(rig, "status")[SIBLING]["cause"] == "unresponsive"
    assert any(f"{CARD} does not answer" in each for each in findings(rig, "unresponsive"))
    assert rig.run("quarantine", VGPU, "--reason=hangs").returncode == 0
    assert len(rig.injector.hung) == 1

    rig.injector.lift()
    health_becomes(rig, VGPUS, {VGPU: False, SIBLING: True})


def test_a_pod_that_was_just_given_it_waits_and_does_not_fail(rig, cards):
    plugin = start(rig, VGPUS, "--rescan-interval=3600")
    hang_the_card(rig)
    admit(rig, "before it is known", {VGPUS: [VGPU]})
    assert "does not answer" in refusal(plugin.pre_start, [VGPU])
    health_becomes(rig, VGPUS, {VGPU: False, SIBLING: False})
    admit(rig, "after", {VGPUS: [SIBLING]})
    assert "does not answer" in refusal(plugin.pre_start, [SIBLING])
    rig.injector.lift()
    health_becomes(rig, VGPUS, {VGPU: True, SIBLING: True})
    plugin.pre_start([SIBLING])


def test_without_a_gate_allocate_refuses_it_in_time(rig, cards):
    rig.configure(config(resource(VGPUS, {"parent": CARD}, handoffGuard=False)))
    plugin = start(rig, VGPUS, "--rescan-interval=3600")
    hang_the_card(rig)
    assert "does not answer" in refusal(plugin.allocate, [VGPU])


def test_serve_starts_and_stops_on_such_a_node_and_the_owner_restarts(rig, host, cards):
    start(rig, VGPUS)
    run_pod(rig, "vm", {VGPUS: [VGPU]})
    rig.kill()
    hang_the_card(rig)
    rig.serve()
    health_becomes(rig, GPUS, {GPU: True, SPARE: True})
    health_becomes(rig, VGPUS, {VGPU: False, SIBLING: False})
    rig.plugin(VGPUS).pre_start([VGPU])
    assert VGPU in [device["name"] for spec in cdi_specs(host) for device in spec["devices"]]

    # A process cannot exit while a thread of its own sleeps in a driver.
    assert rig.process.pid not in rig.injector.hung
    rig.process.send_signal(signal.SIGTERM)
    assert rig.process.wait(20) == 0


@pytest.mark.parametrize("file", ["nvidia/current_vgpu_type", "vendor"])
def test_the_commands_work_without_serve(rig, cards, file, tmp_path):
    spoil(rig, f"{VGPU}/{file}")
    saved = tmp_path / "node.tar.gz"
    commands = ["doctor"], ["quarantine", SPARE, "--reason=fan"], ["snapshot", saved], ["history"]
    results = [background(rig.run, *command) for command in commands]
    assert report(rig, "status")[SIBLING]["cause"] == "unresponsive"
    assert [each.result().returncode for each in results] == [1, 0, 0, 0]
    assert len(rig.injector.hung) <= len(commands) + 1
    assert report(rig, "list", f"--host-root={saved}")[SIBLING]["cause"] == "unresponsive"
    assert "does not answer" in rig.run("bind", "--yes", "--force", CARD).stderr


def test_a_hung_card_has_not_left_for_prepare(rig, cards):
    create = {"create": {"cards": [{"id": "10de:26b9"}]}}
    rig.configure(config(resource(VGPUS, {"vgpuType": 1151}, prepare=create)))
    hang_the_card(rig)
    result = rig.run("prepare", "--restore")
    assert result.returncode == 1 and f"{CARD} does not answer" in result.stderr
    assert not rig.kernel.writes


@pytest.mark.parametrize(
    ("file", "mode"), [("power_state", HANG), ("class", HANG), ("class", LASTING)]
)
def test_nor_for_retention(rig, host, drives, file, mode):
    plug(host, GPU, drives("S1"), group=1, port="00:01.0")
    declare(rig)
    start(rig, DRIVES, OFTEN)
    assert rig.run("release", GPU, "--keep-data", "-y").returncode == 0
    health_becomes(rig, DRIVES, {GPU: True})
    spoil(rig, f"{GPU}/{file}", mode)
    health_becomes(rig, DRIVES, {GPU: False})
    rig.kill()
    rig.serve(OFTEN)
    rig.plugin(DRIVES)
    rig.injector.lift()
    health_becomes(rig, DRIVES, {GPU: True})
    assert report(rig, "status")[GPU]["dataState"] == "free"
    Tenants(rig).run("team-a")


def test_a_claim_on_a_hung_card_waits_and_its_owner_keeps_its_files(rig, host, api, cards):
    rig.configure(config(resource(VGPUS, {"parent": CARD}, api="dra")))
    rig.kubelet.start()
    rig.serve(OFTEN, f"--kubeconfig={api.kubeconfig}")
    driver = Driver(rig)
    until(lambda: len(api.devices) == 2)
    for claim, device in ("old", VGPU), ("new", SIBLING):
        api.allocate(claim, [device], claim)
        host.empty_pod(claim)
    edits = driver.edits(driver.prepare("old"))
    hang_the_card(rig)
    until(lambda: not api.devices)
    assert "does not answer" in driver.prepare("new").error
    assert driver.edits(driver.prepare("old")) == edits
    rig.injector.lift()
    until(lambda: len(api.devices) == 2)
    assert not driver.prepare("new").error


def test_a_usb_device_that_hangs_is_withheld_and_keeps_its_controller_on_the_host(rig, host):
    usb.plug(host, "1-1", 2)
    rig.configure(config(resource("a.io/usb", {"usbId": usb.DONGLE})))
    spoil(rig, "sys/bus/usb/devices/1-1/descriptors")
    assert report(rig)["1-1"]["cause"] == "unresponsive"
    assert "1-1 does not answer" in rig.run("bind", "--yes", usb.CONTROLLER).stderr


def test_a_fault_is_not_forgotten_while_its_counter_cannot_be_read(rig, host, cards):
    start(rig, GPUS, OFTEN)
    host.set(GPU, "aer_dev_fatal", "TOTAL_ERR_FATAL 1")
    health_becomes(rig, GPUS, {GPU: False, SPARE: True})
    spoil(rig, f"{GPU}/aer_dev_fatal", LASTING)
    logged(rig, "cannot be read (aer_dev_fatal: Input/output error)")
    rig.injector.lift()
    logged(rig, "fatal PCIe error", times=2)
    assert len(rig.plugin(GPUS).lists) == 2


def test_an_error_while_serve_is_down_is_a_fault(rig, host, cards):
    host.set(SPARE, "aer_dev_fatal", "TOTAL_ERR_FATAL 3")
    start(rig)
    rig.kill()
    host.set(GPU, "aer_dev_fatal", "TOTAL_ERR_FATAL 1")
    rig.serve()
    assert rig.plugin(GPUS).health == {GPU: False, SPARE: True}


def test_a_hung_unbind_leaves_one_stuck_reader_and_prepare_says_so(rig, host):
    host.add(GPU, group=1, driver=None)
    rig.configure(config(resource(GPUS, {"id": "10de:2236"}, prepare=True)))
    spoil(rig, f"{GPU}/driver_override")
    watcher = rig.watch(OFTEN)
    logged(rig, f"{GPU} does not answer (the kernel keeps it locked")
    for group, address in enumerate([SPARE, CARD], 2):  # each takes another round
        host.add(address, group=group, driver="nouveau")
        until(lambda address=address: host.driver(address) == "vfio-pci")
    (stuck,) = rig.injector.hung
    assert psutil.Process(stuck).ppid() == watcher.pid and host.driver(GPU) is None
    rig.injector.lift()
    until(lambda: host.driver(GPU) == "vfio-pci")


def test_allocate_reads_nothing(rig, cards):
    plugin = start(rig, GPUS, "--rescan-interval=3600")
    assert nodes(plugin.allocate([GPU])[0]) == ["/dev/vfio/vfio", "/dev/vfio/1"]
    plugin.prefer(1, [GPU, SPARE])
    assert not rig.injector.on_the_loop


def test_a_quarantine_that_is_set_while_the_card_hangs_stays_when_it_answers(rig, cards):
    spoil(rig, f"{GPU}/vendor")
    assert rig.run("quarantine", GPU, "--reason=hangs").returncode == 0
    rig.injector.lift()
    assert start(rig).health == {GPU: False, SPARE: True}
