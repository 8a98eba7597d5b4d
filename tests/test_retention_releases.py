"""Retention across an upgrade and a rollback, with the real earlier releases."""

import json

import pytest

from deviceplugin.sim.rig import COMMAND, until
from tests import usb
from tests.lab.releases import BEFORE_RETENTION
from tests.nvme import plug
from tests.support import config, health_becomes, logged, report, resource, run
from tests.tenants import DRIVES, A, B, Tenants, declare

PORTS = {A: "00:01.0", B: "00:02.0"}


def serve(rig, command=COMMAND):
    rig.kill()
    rig.serve(command=command)
    return rig.plugin(DRIVES)


def by_old(rig, last, field):
    devices = json.loads(run(rig, last, "status", "-o", "json"))["devices"]
    return [each[field] for each in devices]


def states(rig):
    return [each["dataState"] for each in report(rig, "status").values()]


@pytest.fixture
def pool(rig, host, drives):
    made = {A: drives("S1"), B: drives("S2")}
    for group, (address, drive) in enumerate(made.items(), 1):
        plug(host, address, drive, group=group, port=PORTS[address])
    declare(rig, reclaimPolicy="erase", prepare=True)
    rig.kubelet.start()
    return made


def free_both(rig, command):
    for address in A, B:
        run(rig, command, "selftest", address, check=False)
        run(rig, command, "release", address, "--keep-data", "-y")


class TestUpgrade:
    @pytest.fixture
    def pod(self, rig, pool, last):
        """One that has borrowed the first drive under 0.3.0."""
        free_both(rig, last)
        serve(rig, last)
        return Tenants(rig).run("team-a")

    def test_the_loan_of_a_running_pod_carries_over(self, rig, pool, pod, watch):
        serve(rig)
        watch()
        rig.plugin(DRIVES).pre_start([A])
        assert states(rig) == ["lent", "free"]
        Tenants(rig).end(pod)
        logged(rig, f"{A} has been erased")

    @pytest.mark.parametrize("has_ended", [True, False], ids=["ended", "running"])
    @pytest.mark.parametrize("hidden_by", ["an edit", "a reboot", "a new binding"])
    def test_consent_that_was_only_hidden_does_not_come_back(
        self, rig, host, pool, last, pod, hidden_by, has_ended
    ):
        if hidden_by == "an edit":
            accepted = (file := rig.state_dir / "last-config.json").read_text()
            declare(rig, prepare=True)
            until(lambda: file.read_text() != accepted)
        else:
            rig.kill()
            host.reboot() if hidden_by == "a reboot" else host.bind(A, "vfio-pci")
            serve(rig, last)
        if has_ended:
            Tenants(rig).end(pod)
            until(lambda: '"due": true' in (rig.state_dir / "retention.json").read_text())
        rig.kill()
        assert '"erasure"' in (rig.state_dir / "retention.json").read_text()
        declare(rig, reclaimPolicy="erase", prepare=True)
        if hidden_by == "a reboot":
            for address in A, B:
                rig.run("selftest", address)
        serve(rig)
        assert states(rig) == ["retained", "free"] and report(rig)[A]["retainedFor"] == "team-a"

    def test_orders_failures_and_absent_drives_open_whole(self, rig, host, pool, drives, last):
        third = plug(host, "0000:03:00.0", drives("S3"), group=3, port="00:03.0")
        run(rig, last, "selftest", third, check=False)
        for address, namespace in (A, "team-a"), (B, "team-b"), (third, "team-c"):
            run(rig, last, "retain", address, f"--for={namespace}", "-y")
        pool[B].behaviour = "refuses"
        run(rig, last, "release", B, "--erase", "-y", check=False)
        run(rig, last, "snapshot", snapshot := rig.directory / "node.tar.gz")
        host.remove(third)
        found = json.loads(rig.run("status", "-o", "json").stdout)
        whose = [
            (each["dataState"], each["dataOf"]) for each in found["devices"] + found["records"]
        ]
        assert whose == [("retained", "team-a"), ("failed", "team-b"), ("retained", "team-c")]
        in_snapshot = report(rig, "status", f"--host-root={snapshot}").values()
        assert [(each["dataState"], each["dataOf"]) for each in in_snapshot] == whose


class TestRollback:
    def test_a_lent_drive_stays_retained_and_is_not_erased(self, rig, pool, last):
        free_both(rig, COMMAND)
        serve(rig)
        pod = Tenants(rig).run("team-a")
        serve(rig, last)
        rig.host.empty_pod(pod)
        logged(rig, f"has let go of {A}")
        assert by_old(rig, last, "retainedFor") == ["team-a", None]
        assert by_old(rig, last, "cause") == [None, None]
        serve(rig)
        assert states(rig) == ["lent", "free"]

    def test_a_guess_is_withheld(self, rig, host, pool, last):
        for address, namespace in (A, "team-a"), (B, "team-b"):
            rig.run("retain", address, f"--for={namespace}", "-y")
        host.remove(B)
        host.reboot()
        assert serve(rig).health == serve(rig, last).health == {A: False}

    def test_a_parent_is_withheld(self, rig, host, last):
        rig.configure(config(resource(DRIVES, {"usbId": usb.STICK})))
        usb.plug(host, "1-1", 2, usb.STICK, kind=8, serial="ONE")
        rig.run("retain", "1-1", "--for=team-a", "-y")
        usb.unplug(host, "1-1")
        host.bind(usb.CONTROLLER, "vfio-pci")
        declare(rig, {"address": usb.CONTROLLER})
        rig.kubelet.start()
        serve(rig)
        assert serve(rig, last).health == {usb.CONTROLLER: False}

    def test_what_the_older_release_has_changed_wins(self, rig, pool, last):
        free_both(rig, COMMAND)
        rig.run("retain", B, "--for=team-a", "-y")
        declare(rig)
        serve(rig, last)
        run(rig, last, "retain", B, "--for=team-b", "-y")
        Tenants(rig).visit("team-c")
        serve(rig)
        assert [each["retainedFor"] for each in report(rig).values()] == ["team-c", "team-b"]


@pytest.mark.parametrize("is_rebooted", [False, True])
def test_the_owners_of_0_2_0_count_only_within_their_boot(rig, host, pool, release, is_rebooted):
    declare(rig)
    serve(rig, release(BEFORE_RETENTION))
    for address, namespace in (A, "team-a"), (B, "team-b"):
        Tenants(rig).visit(namespace, address)
    rig.kill()
    if is_rebooted:  # and each drive gets the other's address
        host.reboot()
        for address in A, B:
            host.remove(address)
        for group, (old, new) in enumerate([(A, B), (B, A)], 1):
            plug(host, new, pool[old], group=group, port=PORTS[old])
    serve(rig)
    health_becomes(rig, DRIVES, dict.fromkeys([A, B], not is_rebooted))
    expected = [None, None] if is_rebooted else ["team-a", "team-b"]
    assert [each["retainedFor"] for each in report(rig).values()] == expected
