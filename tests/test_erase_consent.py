"""Under `erase`, a drive is erased once its borrower has ended for good, and at no other time."""

import pytest

from deviceplugin.sim.rig import until
from tests.drakubelet import Driver
from tests.history import VM
from tests.nvme import plug
from tests.support import config, health_becomes, logged, report, resource, start
from tests.tenants import DRIVES, A, B, Tenants, declare

NEIGHBOUR = "0000:01:00.1"


def free(rig, *addresses):
    for address in addresses:
        rig.run("selftest", address)
        assert rig.run("release", address, "--keep-data", "-y").returncode == 0


def state(rig, address=A):
    return report(rig, "status")[address].get("dataState")


def an_erase_goes_by(rig, tenants):
    """Another drive is lent, returned and erased. Whatever was due before has been seen by then."""
    erased = rig.log.count(f"{B} has been erased")
    tenants.visit("team-b", B)
    logged(rig, f"{B} has been erased", erased + 1)


@pytest.fixture
def drive(rig, host, drives):
    """One of two free drives in an `erase` pool."""
    plug(host, A, drive := drives("S1"), group=1, port="00:01.0")
    plug(host, B, drives("S2"), group=2, port="00:02.0")
    declare(rig, reclaimPolicy="erase", prepare=True)
    free(rig, A, B)
    return drive


@pytest.fixture
def tenants(rig, drive, watch):
    start(rig, DRIVES)
    watch()
    return Tenants(rig)


def test_an_erase_frees_that_drive_and_no_other(rig, drive, tenants):
    rig.run("retain", A, "--for=team-a", "-y")
    an_erase_goes_by(rig, tenants)
    assert (state(rig, A), state(rig, B)) == ("retained", "free")


@pytest.mark.parametrize("cgroup", ["empty_pod", "end_pod"])
def test_a_pod_that_kubelet_still_lists_keeps_its_data(rig, host, drive, tenants, cgroup):
    pod = tenants.run("team-a")
    getattr(host, cgroup)(pod)
    logged(rig, f"has let go of {A}")
    an_erase_goes_by(rig, tenants)
    host.start_pod(pod)
    rig.plugin(DRIVES).pre_start([A])
    assert drive.has_secret
    tenants.end(pod)
    logged(rig, f"{A} has been erased")


def test_consent_that_an_edit_has_ended_does_not_come_back(rig, drive, tenants):
    pod = tenants.run("team-a")
    declare(rig, prepare=True)
    logged(rig, "applying the edited configuration")
    tenants.end(pod)
    logged(rig, f"has let go of {A}")
    declare(rig, reclaimPolicy="erase", prepare=True)
    logged(rig, "applying the edited configuration", 2)
    an_erase_goes_by(rig, tenants)
    assert drive.has_secret and report(rig)[A]["retainedFor"] == "team-a"


def test_a_command_with_another_configuration_ends_no_loan(rig, drive, tenants, tmp_path):
    tenants.run("team-a")
    (other := tmp_path / "other.yaml").write_text(config(resource(DRIVES, {"id": "144d:a808"})))
    assert rig.run("retain", B, "--for=team-b", "-y", f"--config={other}").returncode == 0
    assert state(rig) == "lent"


def test_after_a_reboot_the_drive_is_erased_once_kubelet_has_synced(rig, host, drive, watch):
    start(rig, DRIVES)
    tenants = Tenants(rig)
    pod = tenants.run("team-a")
    rig.kill()
    tenants.end(pod)  # as far as a kubelet knows that has yet to hear from the API server
    rig.kubelet.claims = {"etcd-node-1": ("none", "")}  # a static pod
    host.reboot()
    rig.serve()
    watch()
    health_becomes(rig, DRIVES, {A: True, B: True})
    until(lambda: report(rig)[A]["serial"] and report(rig)[B]["serial"])
    assert (state(rig, A), state(rig, B)) == ("lent", "free") and drive.has_secret
    rig.kubelet.claims = {"proxy-x7k2p": ("none", "")}
    logged(rig, f"{A} has been erased")
    tenants.visit("team-b")


def test_a_half_erased_drive_is_not_retained_by_an_edit(rig, drive, tenants):
    drive.may_finish.clear()
    tenants.visit("team-a")
    logged(rig, f"erasing {A}")
    declare(rig, prepare=True)
    logged(rig, "applying the edited configuration")
    assert "is being erased" in tenants.is_barred("team-a")


@pytest.mark.parametrize("neighbours_policy", ["erase", "reuse"])
def test_no_drive_goes_by_the_policy_of_another_in_its_group(
    rig, host, drives, watch, neighbours_policy
):
    plug(host, A, drive := drives("S1"), group=1)
    plug(host, NEIGHBOUR, drives("S3"), group=1)
    plug(host, B, drives("S2"), group=2)
    rig.configure(
        config(
            resource(DRIVES, {"address": A}, unit="function"),
            resource(
                "a.io/n", {"address": NEIGHBOUR}, unit="function", reclaimPolicy=neighbours_policy
            ),
            resource("a.io/b", {"address": B}, reclaimPolicy="erase"),
        )
    )
    free(rig, A, NEIGHBOUR, B)
    start(rig, DRIVES)
    watch()
    Tenants(rig).visit("team-a")
    an_erase_goes_by(rig, Tenants(rig, "a.io/b"))
    assert drive.has_secret and report(rig)[A]["retainedFor"] == "team-a"


def test_under_dra_the_claim_has_the_drive_until_it_is_released(rig, host, drive, api, watch):
    declare(rig, reclaimPolicy="erase", prepare=True, api="dra")
    rig.kubelet.start()
    rig.serve(f"--kubeconfig={api.kubeconfig}")
    watch()
    driver = Driver(rig)
    for pod in "first", "second":
        api.allocate("disk", [A], pod)["reservedFor"].append(VM)
        host.empty_pod(pod)
        assert not driver.prepare("disk", 3).error
        host.end_pod(pod)
        api.claims["disk"]["status"]["reservedFor"] = [VM]
        assert not driver.unprepare("disk")
    assert drive.has_secret
    del api.claims["disk"]
    logged(rig, f"{A} has been erased")
