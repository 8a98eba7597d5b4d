"""`quarantine` keeps new pods off a device, and leaves a running one alone."""

import json

import pytest

from tests.remedies.table import command
from tests.support import GPUS, config, flat, health_becomes, refusal, resource, run_pod, start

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


def cleared(rig, *addresses):
    return flat(command(rig, "quarantine", "--clear", *addresses).output)


def history(rig):
    return json.loads(command(rig, "history", "-o", "json").stdout)["history"]


def test_a_clear_says_that_a_dead_gpu_stays_out_of_service(rig, host):
    host.set(A, "power_state", "D0")
    (host.directory(A) / "config").write_bytes(b"\xff" * 64)
    start(rig)
    health_becomes(rig, GPUS, {A: False, B: True})
    command(rig, "quarantine", A, "--reason=dead")
    why = f"stays out of service: {A} has fallen off the bus"
    assert cleared(rig, A).startswith(f"{A} is no longer quarantined, but {why}")
    assert cleared(rig, A).startswith(f"{A} {why}")


@pytest.mark.parametrize("unit", ["group", "function"])
def test_a_clear_of_the_audio_of_a_quarantined_gpu_clears_nothing(rig, host, unit):
    audio = host.add("01:00.1", "10de:1aef", group=1, pci_class="040300")
    rig.configure(config(resource(GPUS, {"vendor": "10de"}, unit=unit)))
    command(rig, "quarantine", A, "--reason=fan")
    said = cleared(rig, audio)
    assert f"has no quarantine of its own, and stays out of service: {A} is quarantined" in said
    assert f"--clear {A}" in said and "no longer" not in said
    assert [entry["event"] for entry in history(rig)] == ["quarantine"]
    assert cleared(rig, audio, A) == f"{audio} was not quarantined {A} is no longer quarantined"


def test_the_history_has_the_end_of_each_quarantine(rig):
    command(rig, "quarantine", A, B, "--reason=first")
    command(rig, "quarantine", A, "--reason=second")
    cleared(rig, A)
    first, of_other, second, clear = history(rig)
    assert (first["until"], second["until"]) == (second["since"], clear["since"])
    assert of_other["until"] is None


def test_a_clear_needs_no_configuration(rig):
    command(rig, "quarantine", A, "--reason=fan")
    rig.configure("resources: 3")
    assert f"{A} is no longer quarantined" in cleared(rig, A)
