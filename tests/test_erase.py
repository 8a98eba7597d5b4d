"""A drive is erased only with consent, and is free only once that has been checked."""

import pytest

from deviceplugin.core.reasons import Refused
from deviceplugin.core.retention.erasemethods import Technique
from deviceplugin.look import facts
from deviceplugin.look.settings import Settings
from deviceplugin.provision.erase import wipe
from deviceplugin.provision.vfio.nvme import Controller
from deviceplugin.provision.vfio.opening import OpenDevice
from deviceplugin.sim.rig import until
from tests.nvme import BUFFER, METHODS, SECRET, plug
from tests.support import (
    background,
    findings,
    flat,
    health_becomes,
    logged,
    machine_of,
    report,
    start,
    store_of,
)
from tests.tenants import DRIVES, A, B, Tenants, declare


@pytest.fixture
def drive(rig, host, drives):
    plug(host, A, drive := drives("S1"), group=1, port="00:01.0")
    declare(rig)
    return drive


def erase(rig):
    return rig.run("release", A, "--erase", "-y")


@pytest.mark.parametrize("first", range(len(METHODS)), ids=METHODS)
def test_the_strongest_method_covers_detached_namespaces_and_the_buffer(rig, host, drive, first):
    drive.methods, drive.has_buffer = METHODS[first:], True
    drive.namespaces[2], drive.detached = {5: SECRET}, {2}
    drive.attach(host.directory(A))
    assert erase(rig).returncode == 0
    assert set(drive.erases) == {METHODS[first]} and not any(drive.namespaces.values())
    assert SECRET not in drive.memory[BUFFER : BUFFER + 4096]
    assert report(rig)[A]["healthy"] and host.driver(A) == "vfio-pci"


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"behaviour": "lies"}, "of our marks are left"),
        ({"behaviour": "lies", "methods": ["format 1"]}, "of our marks are left"),
        ({"behaviour": "lies", "methods": ["write zeroes"]}, "of our marks are left"),
        ({"behaviour": "refuses"}, "has refused crypto sanitize"),
        ({"behaviour": "fails"}, "has not succeeded"),
        ({"behaviour": "dies"}, "the drive has failed, or gone, during crypto sanitize"),
        ({"is_write_protected": True}, "has refused to take our marks"),
        ({"at_other_port": {1}}, "share its storage with another controller"),
        ({"methods": []}, "has neither"),
        ({"methods": ["format 2"], "unallocated": 4096}, "room outside its namespaces"),
    ],
)
def test_a_failure_leaves_it_withheld_with_the_reason(rig, drive, settings, said):
    vars(drive).update(settings)
    result = erase(rig)
    assert result.returncode == 1 and said in flat(result.stderr)
    assert (seen := report(rig)[A])["cause"] == "failed-erase" and said in seen["reason"]


def test_it_can_be_tried_again_after_a_failed_sanitize(rig, drive):
    drive.behaviour = "fails"
    erase(rig)
    drive.behaviour = None
    assert erase(rig).returncode == 0 and not drive.has_secret


@pytest.mark.parametrize("technique", [Technique.BLOCK_SANITIZE, Technique.USER_DATA_FORMAT])
def test_a_drive_that_hangs_is_given_up(rig, host, drive, technique):
    drive.may_finish.clear()
    now = facts.look(Settings(machine := machine_of(host.root), store_of(rig), None, "node"))
    with OpenDevice(machine, now.state.inventory.devices[A], now) as opened:
        opened.open()
        with Controller(opened) as controller, pytest.raises(Refused, match=r"progress|finished"):
            wipe.wipe(controller, technique, print, patience=0.2)


def test_another_drive_than_the_one_that_was_meant_is_left_alone(rig, drive):
    rig.run("selftest", A)
    drive.serial = "S2"
    assert "another drive" in erase(rig).stderr and drive.has_secret and not drive.erases


def test_nothing_else_is_erased(rig, host, drive):
    host.add(B, group=2)
    host.bind(A, "nvme")
    assert "is not on VFIO" in flat(erase(rig).stderr)
    vf = host.add_vf(A, 0, "01:00.1", group=3)
    for address, said in (B, "is no NVMe drive"), (vf, "is a VF"), (A, "has VFs"):
        assert said in flat(rig.run("release", address, "--erase", "-y").stderr)
    assert drive.has_secret


def test_it_asks_first_and_no_variable_consents(rig, drive, monkeypatch):
    environment = {**rig.environment, "VFIO_DP_YES": "1", "VFIO_DP_ERASE": "1"}
    monkeypatch.setattr(type(rig), "environment", environment)
    assert rig.run("release", A).returncode == 2
    asked = rig.run("release", A, "--erase")
    assert asked.returncode == 1 and "(S1) is erased" in asked.stdout and drive.has_secret


class TestUnderThePolicy:
    @pytest.fixture
    def tenants(self, rig, drive):
        declare(rig, reclaimPolicy="erase", prepare=True)
        rig.run("selftest", A)
        rig.run("release", A, "--keep-data", "-y")
        start(rig, DRIVES)
        return Tenants(rig)

    def test_tenants_take_turns_with_no_command(self, rig, drive, tenants, watch):
        assert findings(rig, "erase")
        watch()
        for turn, namespace in enumerate(["team-a", "team-b", "team-b"]):
            pod = tenants.run(namespace)
            assert len(drive.erases) == turn and (not turn or not drive.has_secret)
            drive.namespaces[1][9] = SECRET
            tenants.end(pod)
            logged(rig, "has been erased by", turn + 1)

    def test_a_pod_that_passes_the_gate_does_not_seem_to_have_ended(self, rig, tenants):
        tenants.run("team-a")
        logged(rig, "may start with")
        assert "being erased" not in rig.log

    def test_a_pod_that_is_scheduled_as_the_erase_begins_waits_and_does_not_fail(
        self, rig, drive, tenants, watch
    ):
        tenants.visit("team-a")
        logged(rig, "is being erased")
        tenants.admit("team-b")
        waiting = background(rig.plugin(DRIVES).pre_start, [A], 60)
        logged(rig, f"waits: {A} is being erased")
        watch()
        waiting.result()
        assert len(drive.erases) == 1
        assert {each.devices[0].health for each in rig.plugin(DRIVES).lists} == {"Healthy"}

    def test_a_new_pod_is_steered_past_a_drive_that_is_to_be_erased(
        self, rig, host, drives, tenants
    ):
        plug(host, B, drives("S2"), group=2, port="00:02.0")
        rig.run("selftest", B)
        rig.run("release", B, "--keep-data", "-y")
        health_becomes(rig, DRIVES, {A: True, B: True})
        assert rig.plugin(DRIVES).prefer(1, [A, B]) == [A]
        pod = tenants.run("team-a")
        host.end_pod(pod)
        until(lambda: rig.plugin(DRIVES).prefer(1, [A, B]) == [B])
        assert "is being erased" not in rig.log  # kubelet may yet give the pod a new sandbox

        rig.kubelet.delete(pod)
        logged(rig, "is being erased")
        assert rig.plugin(DRIVES).prefer(1, [A, B]) == [B]

    @pytest.mark.slow
    def test_a_long_erase_turns_the_drive_unhealthy_with_no_event(self, rig, tenants):
        tenants.visit("team-a")
        logged(rig, "is being erased")
        assert rig.kubelet.health(DRIVES) == {A: True}
        until(lambda: rig.kubelet.health(DRIVES) == {A: False}, 120)

    def test_it_starts_again_after_a_kill_and_holds_up_no_other_device(
        self, rig, host, drive, drives, tenants, watch
    ):
        drive.may_finish.clear()
        eraser = watch()
        first = tenants.run("team-a")
        rig.kubelet.delete(first)
        tenants.admit("team-b")
        waiting = background(rig.plugin(DRIVES).pre_start, [A], 60)
        host.end_pod(first)
        until(lambda: "sanitize, 50%" in (report(rig)[A]["reason"] or ""))
        plug(host, B, drives("S2"), group=2, port="00:02.0")
        until(lambda: report(rig)[B]["serial"] == "S2")
        eraser.kill()
        eraser.wait()
        drive.may_finish.set()
        assert report(rig)[A]["cause"] == "erasing" and not waiting.done()
        watch()
        waiting.result()
        assert len(drive.erases) == 2 and not drive.has_secret

    def test_a_retained_drive_is_not_erased_when_the_policy_comes(self, rig, drive, tenants, watch):
        declare(rig, prepare=True)
        logged(rig, "applying the edited configuration")
        tenants.visit("team-a")
        declare(rig, reclaimPolicy="erase", prepare=True)
        logged(rig, "applying the edited configuration", 2)
        watch()
        tenants.visit("team-a")
        assert "another namespace's data" in tenants.is_barred("team-b") and drive.has_secret

    def test_consent_outlasts_a_host_driver_that_does_not_use_the_drive(
        self, rig, host, drive, tenants, watch
    ):
        tenants.visit("team-a")
        host.bind(A, "nvme")
        watch()  # which binds it again
        logged(rig, "has been erased by")
        assert not drive.has_secret
