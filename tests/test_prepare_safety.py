"""`bind` and `prepare` take nothing that is in use, and lose nothing when they are stopped."""

import itertools
import signal
import subprocess

import pytest
from google.protobuf.empty_pb2 import Empty

from deviceplugin.core.offers import kinds
from deviceplugin.sim.rig import COMMAND
from deviceplugin.store import locks
from tests.support import (
    GPUS,
    admit,
    config,
    flat,
    machine_of,
    read_host,
    refusal,
    resource,
    run_pod,
    start,
    store_of,
)

GPU, AUDIO, PF = "0000:01:00.0", "0000:01:00.1", "0000:02:00.0"
OWN = {GPU: "nvidia", AUDIO: "snd_hda_intel"}
DECLARED = resource(GPUS, {"id": "10de:2236"}, prepare=True)
INFORMATION = f"proc/driver/nvidia/gpus/{GPU}/information"
SRIOV = {"sriov_totalvfs": 8, "sriov_drivers_autoprobe": 1, "net/eth0/flags": "0x1003"}


@pytest.fixture(autouse=True)
def _card(host, stepped):
    host.add(GPU, group=1, driver="nvidia", attributes={"drm/renderD128/dev": "226:128"})
    host.add(AUDIO, "10de:1aef", group=1, driver="snd_hda_intel", pci_class="040300")
    host.write(INFORMATION, "GPU UUID: \t GPU-aa\nDevice Minor: \t 0")


def drivers(host):
    return {address: host.driver(address) for address in OWN}


def overrides(host):
    return {
        (host.directory(a) / "driver_override").read_text().strip().replace("(null)", "")
        for a in OWN
    }


def refused(rig, *arguments):
    result = rig.run(*arguments)
    assert (result.returncode, drivers(rig.host)) == (1, OWN), result.stderr
    return flat(result.stderr)


def test_an_excluded_device_is_never_moved(rig):
    rig.configure(config({**DECLARED, "exclude": [{"address": AUDIO}]}))
    assert f"together with {AUDIO}, which {GPUS} excludes" in refused(rig, "prepare")
    rig.host.bind(AUDIO, None)
    assert rig.run("prepare").returncode == 0
    assert drivers(rig.host) == {GPU: "vfio-pci", AUDIO: None}


def test_the_bind_goes_to_the_driver_that_a_module_provides(rig, host):
    host.write(
        "lib/modules/6/modules.alias", "alias vfio_pci:v000010DEd00002236sv*sd*bc*sc*i* xe_vfio_pci"
    )
    host.write("sys/bus/pci/drivers/xe-vfio-pci/unbind", "")
    assert rig.run("bind", "--yes", GPU).returncode == 0
    assert host.driver(GPU) == "xe-vfio-pci"


@pytest.mark.parametrize("node", ["dev/nvidia0", "dev/dri/renderD128"])
def test_a_client_of_the_host_driver_is_named(rig, host, holders, node):
    rig.configure(config(DECLARED))
    for each in node, "dev/nvidia1":
        host.write(each, "")
    holders.hold(host.root / "dev/nvidia1")  # another card's
    client = holders.hold(host.root / node)
    for command in ["bind", "--yes", "--force", GPU], ["prepare"]:
        assert f"PID {client.pid} (python" in refused(rig, *command)
    holders.release(client)
    assert rig.run("prepare").returncode == 0


@pytest.mark.parametrize("their_id", ["GPU-aa", "GPU-aa::3", "MIG-cc", GPU])
def test_a_pod_that_has_the_gpu_from_another_plugin_is_named(rig, their_id):
    rig.kubelet.start()
    rig.kubelet.record("other", "elsewhere", "nvidia.com/gpu", ["GPU-bb"], Empty())
    rig.kubelet.record("uid", "training", "nvidia.com/gpu", [their_id], Empty())
    assert "to pod default/training" in refused(rig, "bind", "--yes", GPU)
    rig.kubelet.delete("uid")
    assert rig.run("bind", "--yes", GPU).returncode == 0


def test_nvidias_unbind_lock_is_taken_first_and_respected(rig, host, stepped):
    host.write(f"proc/driver/nvidia/gpus/{GPU}/unbindLock", 0)
    host.write(INFORMATION, "a client that we cannot see")
    assert "will not let go" in refused(rig, "bind", "--yes", GPU)
    assert ("unbind", GPU) not in stepped.writes
    host.write(INFORMATION, "")
    stepped.writes.clear()
    assert rig.run("bind", "--yes", GPU).returncode == 0
    assert stepped.writes[1:3] == [("unbindLock", "1"), ("unbind", GPU)]


@pytest.mark.parametrize("kubelet_is_up", [True, False])
@pytest.mark.parametrize("comes_up_bound", [None, GPU])
def test_after_a_reboot_the_devices_that_vms_used_are_bound(
    rig, host, kubelet_is_up, comes_up_bound
):
    rig.configure(config(DECLARED))
    host.write("proc/sys/kernel/random/boot_id", "first")
    rig.run("prepare")
    start(rig)
    run_pod(rig, "vm", {GPUS: [GPU]})
    rig.kill()
    host.write("proc/sys/kernel/random/boot_id", "second")
    for address, driver in OWN.items():
        host.bind(address, "vfio-pci" if address == comes_up_bound else driver)
    if not kubelet_is_up:
        host.end_pod("vm")
        rig.kubelet.stop()
    result = rig.run("prepare")
    assert (result.returncode, set(drivers(host).values())) == (0, {"vfio-pci"}), result.stderr


def ends(stepped, rig, *command, number=signal.SIGKILL):
    """Runs the command again and again, and ends it before, then after, each of its writes."""
    for count, takes_effect in itertools.product(
        range(99), [False, True][number != signal.SIGKILL :]
    ):
        stepped.end_at = count, takes_effect, number
        result = rig.run(*command)
        finished, stepped.end_at = stepped.end_at is not None, None
        yield result
        if finished:
            assert count > 3
            return


@pytest.mark.parametrize("then", [["bind", "--yes", GPU], ["prepare"], []], ids=str)
def test_a_bind_that_is_killed_loses_nothing(rig, host, stepped, then):
    rig.configure(config(DECLARED))
    for _ in ends(stepped, rig, "bind", "--yes", GPU):
        if then:
            assert rig.run(*then).returncode == 0 and set(drivers(host).values()) == {"vfio-pci"}
        assert rig.run("unbind", "--yes", GPU).returncode == 0
        assert (drivers(host), overrides(host)) == (OWN, {""})


def test_a_restore_that_is_killed_is_finished_even_by_a_plain_run(rig, host, stepped):
    def bind():
        rig.configure(config(DECLARED))
        assert rig.run("prepare").returncode == 0
        rig.configure(config())

    bind()
    for _ in ends(stepped, rig, "prepare", "--restore"):
        assert rig.run("prepare").returncode == 0
        assert (drivers(host), overrides(host)) == (OWN, {""})
        bind()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["kill", "term"])
def test_no_vf_of_the_host_is_left_without_a_driver(rig, host, stepped, number):
    host.add(PF, "8086:1572", group=2, driver="ice", attributes=SRIOV)
    half = resource("a.io/vf", {"parent": PF, "vfIndex": 0}, prepare={"vfs": {PF: 2}})
    rig.configure(config(half))
    for result in ends(stepped, rig, "prepare", number=number):
        assert "Traceback" not in result.stderr
        assert rig.run("prepare").returncode == 0
        assert list(map(host.driver, stepped.vfs(PF))) == ["vfio-pci", "host_vf"]
        assert (host.directory(PF) / "sriov_drivers_autoprobe").read_text() == "1\n"
        stepped.set_vfs(PF, 0)
        for file in rig.state_dir.glob("*.json*"):
            file.unlink()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_stops_prepare_and_not_only_one_group(rig, host, stepped, number):
    later = host.add(PF, group=2, driver="nouveau")
    rig.configure(config(DECLARED))
    stepped.end_at = 1, True, number
    result = rig.run("prepare", "--exit-zero")
    assert result.returncode == 1 and "interrupted" in result.stderr
    assert (drivers(host), host.driver(later)) == (OWN, "nouveau")


def test_a_pf_that_is_named_in_two_ways_is_one_pf(rig, host, stepped):
    host.add(PF, "8086:1572", group=2, driver="ice", attributes=SRIOV)
    named = [
        resource(f"a.io/r{n}", {"parent": PF}, prepare={"vfs": {pf: n}})
        for pf, n in [(PF, 3), ("eth0", 2)]
    ]
    rig.configure(config(*named))
    assert rig.run("prepare").returncode == 0 and len(stepped.vfs(PF)) == 3
    assert rig.run("prepare").stdout == "Nothing to do.\n"


def test_no_variable_consents(rig, host):
    def run(*arguments):
        environment = rig.environment | {"VFIO_DP_YES": "1", "VFIO_DP_FORCE": "1"}
        return subprocess.run([*COMMAND, *arguments], env=environment, input="", text=True)

    assert (run("bind", GPU).returncode, drivers(host)) == (1, OWN)
    host.set(GPU, "boot_vga", 1)
    assert (run("bind", "--yes", GPU).returncode, drivers(host)) == (1, OWN)
    (kept := rig.directory / "kept").write_text("mine")
    assert [run(command, kept).returncode for command in ("init", "snapshot")] == [1, 1]
    assert kept.read_text() == "mine"


def test_the_gate_waits_while_a_command_has_the_group(rig, host):
    rig.run("bind", "--yes", GPU)
    plugin = start(rig)
    admit(rig, "pod", {GPUS: [GPU]})
    card = kinds.units_of([AUDIO], read_host(machine_of(host.root)))
    with locks.Lock(store_of(rig), locks.of_units(card)) as lock:
        assert lock.attempt() and "is at work on" in refusal(plugin.pre_start, [GPU], 2)
    plugin.pre_start([GPU])


def test_selftest_refuses_what_is_held_or_granted_and_names_a_step_that_fails(rig, host, holders):
    def said():
        result = rig.run("selftest", GPU)
        assert result.returncode == 1 and "resets it" in result.stderr
        return flat(result.stderr)

    assert "not bound to vfio-pci" in said()
    rig.run("bind", "--yes", GPU)
    assert "cannot check that the group is viable (Inappropriate ioctl" in said()  # a plain file
    holder = holders.hold(host.node(1))
    assert f"PID {holder.pid}" in said()
    holders.release(holder)
    start(rig)
    rig.kubelet.admit("pod", "vm", {GPUS: [GPU]})
    assert "to pod default/vm" in said()
