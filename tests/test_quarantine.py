"""`quarantine` keeps new pods off a device, and leaves a running one alone."""

import pytest

from tests.support import GPUS, health_becomes, refusal, run_pod, start

A, B = "0000:01:00.0", "0000:02:00.0"
pytestmark = pytest.mark.usefixtures("two_gpus")


def test_a_quarantine_spares_the_running_pod_and_outlasts_a_restart(rig):
    start(rig, GPUS, "--rescan-interval=3600")
    run_pod(rig, "pod", {GPUS: [A]})
    assert rig.run("quarantine", "01:00.0", "--reason", "fan\nERROR forged").returncode == 0
    health_becomes(rig, GPUS, {A: False, B: True})
    assert "\nERROR" not in rig.log
    rig.kill()
    rig.serve("--rescan-interval=3600")
    plugin = rig.plugin(GPUS)
    assert plugin.health == {A: False, B: True}
    plugin.pre_start([A])
    assert "is quarantined; ask" in refusal(plugin.allocate, [A])
    assert rig.run("quarantine", A, "--clear").returncode == 0
    health_becomes(rig, GPUS, {A: True, B: True})


@pytest.mark.parametrize(
    ("arguments", "status"),
    [([A], 2), (["nonsense", "--clear"], 2), (["09:00.0", "--reason=x"], 1)],
)
def test_quarantine_refuses_what_it_cannot_mean(rig, arguments, status):
    assert rig.run("quarantine", *arguments).returncode == status
    assert not (rig.state_dir / "quarantine.json").exists()
