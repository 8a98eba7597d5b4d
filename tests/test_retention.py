"""What one namespace has left on a device reaches no other."""

import json
import shutil

import pytest

from deviceplugin.sim.rig import until
from tests.drakubelet import Driver
from tests.nvme import plug
from tests.support import (
    GPUS,
    background,
    config,
    findings,
    flat,
    free_address,
    get,
    health_becomes,
    logged,
    refusal,
    report,
    resource,
    start,
)
from tests.tenants import DRIVES, A, B, Tenants, declare


@pytest.fixture
def tenants(rig, host, drives):
    """A drive that a person has declared free."""
    plug(host, A, drives("S1"), group=1, port="00:01.0")
    declare(rig)
    start(rig, DRIVES)
    assert rig.run("release", A, "--keep-data", "-y").returncode == 0
    health_becomes(rig, DRIVES, {A: True})
    return Tenants(rig)


def retained(rig, address=A):
    return report(rig, "status")[address]["retainedFor"]


def restart(rig, *, reboot=False):
    rig.kill()
    if reboot:
        rig.host.reboot()
    rig.serve()
    rig.plugin(DRIVES)


def test_a_drive_stays_its_namespaces_through_restarts_and_reboots(rig, tenants):
    tenants.visit("team-a")
    for reboot in False, True:
        restart(rig, reboot=reboot)
        said = tenants.is_barred("team-b")
        assert "holds another namespace's data" in said and "team-a" not in said
        tenants.visit("team-a")
    assert retained(rig) == "team-a" and rig.kubelet.health(DRIVES) == {A: True}
    assert "retained for team-a" in rig.run("status").stdout


def test_storage_with_no_record_is_withheld_until_a_person_says_whose_it_is(rig, host, drives):
    plug(host, A, drives("S1"), group=1)
    declare(rig, reclaimPolicy="erase")
    start(rig, DRIVES)
    assert rig.kubelet.health(DRIVES) == {A: False}
    assert f"retain {A} --for NAMESPACE" in report(rig)[A]["reason"]
    assert rig.run("retain", A, "--for=team-a", typed="n\n").returncode == 1 and not retained(rig)
    assert rig.run("retain", A, "--for=team-a", typed="y\n").returncode == 0
    health_becomes(rig, DRIVES, {A: True})
    Tenants(rig).visit("team-a")


@pytest.mark.parametrize(("selector", "is_advised"), [({"address": A}, True), (None, False)])
def test_doctor_advises_retain_for_only_where_it_would_apply(rig, host, selector, is_advised):
    host.add(A, "144d:a808", group=1, pci_class="010802")
    declare(rig, selector)
    findings = json.loads(rig.run("doctor", "-o", "json").stdout)["findings"]
    (remedy,) = (each["remedy"] for each in findings if each["check"] == "unknown-data")
    advice = "add `retainFor: NAMESPACE` to its resource"
    assert (advice in remedy) == is_advised


def test_retain_for_says_whose_it_is_only_where_it_names_that_very_drive(rig, host, drives):
    plug(host, A, drives("S1"), group=1)
    declare(rig, retainFor="team-a")
    start(rig, DRIVES)
    assert rig.kubelet.health(DRIVES) == {A: False}
    declare(rig, {"address": A}, retainFor="team-a")
    health_becomes(rig, DRIVES, {A: True})
    tenants = Tenants(rig)
    assert "is kept for another namespace" in tenants.is_barred("team-b")
    tenants.visit("team-a")
    declare(rig, {"address": A}, retainFor="team-b")
    logged(rig, "applying the edited configuration", 2)
    assert "another namespace's data" in tenants.is_barred("team-b")


@pytest.mark.parametrize("edit", [{"reclaimPolicy": "reuse"}, {"handoffGuard": False}])
def test_no_edit_ends_a_retention(rig, tenants, edit):
    tenants.visit("team-a")
    rig.kill()
    declare(rig, **edit)
    restart(rig)
    assert tenants.is_barred("team-b")


def test_reuse_keeps_no_record(rig, host, drives):
    plug(host, A, drives("S1"), group=1)
    declare(rig, reclaimPolicy="reuse")
    start(rig, DRIVES)
    tenants = Tenants(rig)
    tenants.visit("team-a")
    tenants.visit("team-b")
    declare(rig)
    until(lambda: retained(rig) == "team-b")
    assert tenants.is_barred("team-a")


def test_an_order_is_refused_under_a_pod_and_goes_ahead_of_one_that_waits(rig, tenants):
    first = tenants.run("team-a")
    for order in ("retain", A, "--for=team-b"), ("release", A, "--keep-data"):
        result = rig.run(*order, "-y")
        assert result.returncode == 1 and "belongs to pod team-a/" in flat(result.stderr)
    tenants.end(first)
    tenants.admit("team-b")
    waiting = background(rig.plugin(DRIVES).pre_start, [A])
    logged(rig, "is retained for the namespace team-a")
    assert not waiting.done() and rig.run("release", A, "--keep-data", "-y").returncode == 0
    waiting.result()
    assert retained(rig) == "team-b"


def test_the_refusal_behind_a_live_pod_names_it_only_to_its_own_namespace(rig, host):
    host.add(A, group=1)
    plugin, tenants = start(rig), Tenants(rig, GPUS)
    rig.kubelet.delete(first := tenants.run("team-a"))
    assert f"team-a/{first}" in tenants.is_barred("team-a")
    said = tenants.is_barred("team-b")
    assert "belongs to another pod" in said and "team-a" not in said and first not in said
    assert plugin.health == {A: True}


def test_a_pod_whose_namespace_cannot_be_told_does_not_start(rig, tenants):
    rig.kubelet.delete(tenants.admit("team-b"))  # as kubelet hides an init container's devices
    assert "kubelet does not say" in refusal(rig.plugin(DRIVES).pre_start, [A], 3)
    assert not retained(rig)


def test_a_stranger_is_not_taken_for_the_pod_that_a_late_checkpoint_names(rig, tenants):
    first = tenants.run("team-a")
    rig.kubelet.stop_checkpointing(rig.kubelet.checkpoint.read_text())
    rig.kubelet.delete(first)
    assert tenants.is_barred("team-b") and retained(rig) == "team-a"


def test_no_pod_starts_unless_its_record_is_on_disk(rig, tenants):
    (blocker := rig.state_dir / "retention.json.copy").unlink()
    (blocker / "in-the-way").mkdir(parents=True)
    tenants.admit("team-a")
    assert "cannot write" in refusal(rig.plugin(DRIVES).pre_start, [A], 3)
    shutil.rmtree(blocker)
    rig.plugin(DRIVES).pre_start([A])
    assert retained(rig) == "team-a"


def test_records_that_cannot_be_written_are_one_lasting_problem(rig, host, drives):
    plug(host, A, drives("S1"), group=1, driver="nvme")
    (blocker := rig.state_dir / "retained-data.json.copy/in-the-way").mkdir(parents=True)
    host.add(B, group=2)
    start(rig, GPUS, "--rescan-interval=1")
    Tenants(rig, GPUS, B).visit("team-a")
    assert "cannot write" in rig.log and "in order again" not in rig.log
    shutil.rmtree(blocker.parent)
    logged(rig, "retained devices is in order again")


def test_a_record_that_is_lost_comes_back_or_else_withholds(rig, tenants):
    tenants.visit("team-a")
    (rig.state_dir / "retention.json").unlink()
    logged(rig, "has been written again")
    assert tenants.is_barred("team-b")
    rig.kill()
    rig.host.reboot()
    shutil.rmtree(rig.state_dir)
    restart(rig)
    assert rig.kubelet.health(DRIVES) == {A: False}


def as_the_last_release_left_it(rig, *owners):
    stored = [
        {"pod": name.replace("/", "-"), "given": {A: DRIVES}, "reach": [A], "name": name}
        for name in owners
    ]
    rig.state_dir.mkdir(exist_ok=True)
    (rig.state_dir / "state.json").write_text(json.dumps({"version": 1, "owners": stored}))


def test_an_upgrade_keeps_a_stopped_vms_drive_for_it(rig, host, drives):
    plug(host, A, drives("S1"), group=1)
    declare(rig)
    as_the_last_release_left_it(rig, "team-a/vm")
    start(rig, DRIVES)
    assert Tenants(rig).is_barred("team-b") and retained(rig) == "team-a"


@pytest.mark.parametrize(("last", "is_healthy"), [("team-a/vm", True), ("team-b/vm", False)])
def test_a_stranger_during_a_rollback_leaves_the_drive_withheld(rig, tenants, last, is_healthy):
    tenants.visit("team-a")
    rig.kill()
    as_the_last_release_left_it(rig, last)
    restart(rig)
    assert rig.kubelet.health(DRIVES) == {A: is_healthy}


def test_a_pod_that_kubelet_merely_lists_is_not_adopted(rig, host, drives):
    plug(host, A, drives("S1"), group=1)
    declare(rig, reclaimPolicy="reuse")
    start(rig, DRIVES)
    Tenants(rig).admit("team-b")
    rig.kill()
    shutil.rmtree(rig.state_dir)
    shutil.rmtree(host.root / "var/run/vfio-device-plugin", ignore_errors=True)
    declare(rig)
    restart(rig)
    assert "may hold somebody's data" in refusal(rig.plugin(DRIVES).pre_start, [A], 2)
    assert not retained(rig)


def test_a_drive_that_was_swapped_is_not_its_predecessors(rig, host, drives, tenants):
    tenants.visit("team-a")
    host.remove(A)
    plug(host, A, drives("S2"), group=1, port="00:01.0")
    until(lambda: report(rig)[A]["cause"] == "unknown-data")
    health_becomes(rig, DRIVES, {A: False})


def test_like_drives_of_two_parties_wait_for_their_serials_after_a_reboot(rig, host, drives):
    one, two = drives("S1"), drives("S2")
    for address, drive, group in (A, one, 1), (B, two, 2):
        plug(host, address, drive, group=group, port=f"00:0{group}.0")
    declare(rig)
    for address, namespace in (A, "team-a"), (B, "team-b"):
        rig.run("selftest", address)
        rig.run("retain", address, f"--for={namespace}", "-y")
    assert findings(rig, "like-drives") and '"serial": "S2"' in findings(rig, "drive-pool")[0]
    host.reboot()
    one.attach(host.directory(B))
    two.attach(host.directory(A))
    assert {each["cause"] for each in report(rig).values()} == {"unidentified"}
    for address in A, B:
        rig.run("selftest", address)
    assert (retained(rig, A), retained(rig, B)) == ("team-b", "team-a")


def test_a_card_that_nothing_resets_is_retained_until_a_reboot(rig, host):
    host.add(A, group=1, attributes={"reset_method": ""})
    (host.directory(A) / "reset").unlink()
    start(rig)
    tenants = Tenants(rig, GPUS)
    tenants.visit("team-a")
    assert tenants.is_barred("team-b")
    rig.kill()
    host.reboot()
    rig.serve()
    tenants.visit("team-b")


def test_a_pf_is_retained_for_the_namespace_of_a_vf_that_it_had(rig, host, drives):
    plug(host, A, drives("S1"), group=1, driver="nvme")
    vf = host.add_vf(A, 0, "01:00.1", group=2)
    declare(rig, reclaimPolicy="reuse")
    assert rig.run("retain", vf, "--for=team-a", "-y").returncode == 0
    host.remove(vf)
    host.set(A, "sriov_numvfs", 0)
    host.bind(A, "vfio-pci")
    start(rig, DRIVES)
    assert retained(rig) == "team-a" and "another namespace's data" in Tenants(rig).is_barred("b")


def test_operators_see_it_in_the_metrics(rig, tenants):
    tenants.visit("team-a")
    rig.kill()
    rig.serve(f"--metrics-address={(address := free_address())}")
    rig.plugin(DRIVES)
    sample = f'vfio_dp_retained_devices{{resource="{DRIVES}",retained_for="team-a"}} 1.0'
    assert sample in get(address, "/metrics")[1]


def test_a_name_for_a_drive_of_another_node_is_no_warning(rig, host, drives):
    plug(host, A, drives("S1"), group=1)
    rig.configure(config(*(resource(f"a.io/d{n}", {"serial": f"S{n}"}) for n in range(1, 5))))
    rig.run("selftest", A)
    assert not [each for each in findings(rig) if "a.io/d" in each]


class TestUnderDra:
    @pytest.fixture
    def visit(self, rig, host, drives, api):
        plug(host, A, drives("S1"), group=1)
        declare(rig, api="dra")
        rig.run("release", A, "--keep-data", "-y")
        rig.kubelet.start()
        rig.serve(f"--kubeconfig={api.kubeconfig}")
        driver = Driver(rig)

        def visit(name, namespace):
            api.allocate(name, [A], f"pod-{name}", namespace=namespace)
            host.empty_pod(f"pod-{name}")
            error = driver.prepare(name, 3, namespace).error
            host.end_pod(f"pod-{name}")
            del api.claims[name]
            assert not driver.unprepare(name)
            return error

        return visit

    def test_a_strangers_claim_is_not_prepared(self, api, visit):
        assert not visit("one", "team-a")
        until(lambda: api.devices["pci-0000-01-00-0"].get("retainedFor") == {"string": "team-a"})
        said = visit("two", "team-b")
        assert "another namespace's data" in said and "team-a" not in said
        assert not visit("three", "team-a")

    def test_a_namespace_that_is_made_again_inherits_nothing(self, rig, api, visit):
        assert not visit("one", "team-a")
        api.namespaces["team-a"] = "another-uid"
        assert "may hold somebody's data" in visit("two", "team-a")
        rig.kill()
        rig.serve(f"--kubeconfig={api.kubeconfig}")
        until(lambda: "team-a, which is gone" in "".join(findings(rig)))


@pytest.mark.parametrize("parent_is_pci", [True, False], ids=["on a card", "on no PCI device"])
def test_a_mediated_device_stays_retained_through_a_reboot(rig, host, parent_is_pci):
    host.add(A, group=1, driver="vendor")
    uuid = host.add_mdev("f715f63c-0d00-4007-9c5a-b07b0c6c05de", A, "mtty-1", "Serial", group=2)
    if not parent_is_pci:
        (host.root / "sys/bus/pci/devices" / A).unlink()
    declare(rig, {"mdevType": "mtty-1"}, reclaimPolicy="retain")
    start(rig, DRIVES)
    tenants = Tenants(rig, device=uuid)
    tenants.visit("team-a")
    rig.kill()
    host.reboot()
    rig.serve()
    assert "another namespace's data" in tenants.is_barred("team-b")
    tenants.admit("team-a")
    rig.plugin(DRIVES).pre_start([uuid], 5)
