"""`prepare` never forgets what is its own, wherever it is interrupted and whichever write fails."""

import resource as limits
import signal

import pytest

from deviceplugin.sim.rig import until
from tests.injection.site.steps import ANY, HANG, ONCE, Step
from tests.support import GPUS, config, logged, resource

GPU, PF = "0000:01:00.0", "0000:02:00.0"
DECLARED = config(
    resource(GPUS, {"id": "10de:2236"}, prepare=True),
    resource("a.io/vf", {"parent": PF}, prepare={"vfs": {PF: 2}}),
)


@pytest.fixture
def rig(sick_rig):
    sriov = {"sriov_totalvfs": 2, "sriov_numvfs": 0, "sriov_drivers_autoprobe": 1}
    sick_rig.host.add(GPU, group=1, driver="nouveau")
    sick_rig.host.add(PF, "8086:0b25", group=2, driver="idxd", pci_class="088000", attributes=sriov)
    sick_rig.configure(DECLARED)
    return sick_rig


def is_given_back(rig):
    return rig.host.driver(GPU) == "nouveau" and not rig.kernel.vfs(PF)


def spoil(rig, write, mode):
    rig.injector.arm(Step(ANY, ANY, "call", write), mode)


@pytest.mark.parametrize(
    "write", [f"sys/bus/pci/drivers_probe < {GPU}", f"{PF}/sriov_numvfs < 0"], ids=["GPU", "VFs"]
)
def test_a_give_back_that_fails_once_is_finished_by_the_next_round(rig, write):
    assert rig.run("prepare").returncode == 0
    rig.configure(config())
    spoil(rig, write, ONCE)
    rig.watch("--restore")
    logged(rig, "the host is as declared")
    assert is_given_back(rig)


@pytest.mark.parametrize("writes", range(3))
def test_and_one_that_is_interrupted(rig, writes):
    assert rig.run("prepare").returncode == 0
    rig.configure(config())
    rig.kernel.end_at = writes, True, signal.SIGTERM
    assert "interrupted" in rig.run("prepare", "--restore").stderr
    assert rig.run("prepare", "--restore").returncode == 0 and is_given_back(rig)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("is_finished_first", [True, False])
def test_vfs_whose_making_was_interrupted_are_still_given_back(rig, number, is_finished_first):
    rig.kernel.end_at = 1, True, number
    assert rig.run("prepare").returncode and rig.kernel.vfs(PF)
    if is_finished_first:
        assert rig.run("prepare").returncode == 0
    rig.configure(config())
    assert rig.run("prepare", "--restore").returncode == 0 and is_given_back(rig)


def test_but_not_those_that_somebody_has_made_since(rig):
    rig.kernel.end_at = 1, True, signal.SIGKILL
    rig.run("prepare")
    assert rig.run("prepare").returncode == 0
    rig.kernel.set_vfs(PF, 0)
    rig.kernel.set_vfs(PF, 1)
    rig.configure(config())
    assert rig.run("prepare", "--restore").returncode == 0 and len(rig.kernel.vfs(PF)) == 1


def test_sigterm_during_a_roll_back_ends_the_watch_after_it(rig):
    rig.kernel.refuses.add(GPU)
    spoil(rig, f"{GPU}/driver_override < nouveau", HANG)
    watcher = rig.watch()
    until(lambda: rig.injector.has_struck)
    watcher.send_signal(signal.SIGTERM)
    rig.injector.lift()
    assert watcher.wait(20) == 0 and rig.host.driver(GPU) == "nouveau"


def test_the_watch_waits_out_a_shortage_of_descriptors(rig):
    watcher = rig.watch("--rescan-interval=0.2")
    until(lambda: rig.host.driver(GPU) == "vfio-pci")
    usual = limits.prlimit(watcher.pid, limits.RLIMIT_NOFILE)
    limits.prlimit(watcher.pid, limits.RLIMIT_NOFILE, (3, usual[1]))
    logged(rig, "Too many open files")
    other = rig.host.add("03:00.0", group=3, driver="nouveau")
    with pytest.raises(TimeoutError):
        until(lambda: watcher.poll() is not None, 1)
    limits.prlimit(watcher.pid, limits.RLIMIT_NOFILE, usual)
    until(lambda: rig.host.driver(other) == "vfio-pci")
