"""Each race ends with the new pod running, never Failed, and never beside the old holder."""

import pytest

from tests.lab.cluster import pod_spec
from tests.lab.conftest import EDU, ONE, SPARE, VALUES
from tests.lab.guest import INSIDE, PYTHON, eventually
from tests.support import resource

slow = pytest.mark.slow


def test_a_terminating_pod_of_uid_107_is_force_deleted(cluster):
    cluster.sh(f"chown 107 /dev/vfio/{cluster.group(EDU)}")
    old = cluster.pod("old", ONE, user=107)
    assert old.has_it_alone()
    old.force_while_terminating()
    new = cluster.pod("new", ONE).waits()
    eventually(lambda: f"{EDU} belongs to pod default/{old.name}" in new.events)
    print(new.events)
    old.end()
    assert new.has_it_alone()


def test_a_host_process_keeps_pods_off_until_it_exits(cluster):
    holder = cluster.hold("all", EDU)
    cluster.allocatable("example.com/edu", 0)
    assert f"held by PID {holder} (python3)" in cluster.log
    pod = cluster.pod("patient", ONE)
    eventually(lambda: "Insufficient example.com/edu" in pod.events)
    cluster.end(holder)
    assert pod.has_it_alone()


@slow
def test_a_restarted_container_does_not_wait(cluster):
    pod = cluster.pod("phoenix", ONE, restart="Always").started()
    pod.end()
    eventually(lambda: pod.output.count("started") == 2)
    assert pod.output.count("opened") == 2
    assert f"{pod.name} waits" not in cluster.log


@slow
def test_a_plain_force_delete(cluster):
    cluster.pod("old", ONE).started().delete(force=True)
    assert cluster.pod("new", ONE).has_it_alone()


@slow
def test_an_old_container_that_never_opened_the_device(cluster):
    cluster.hand_over(cluster.pod("old", ONE, opens=False).started(), ONE)


@slow
@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet"])
def test_a_controller_replaces_its_own_pod(cluster, kind):
    template = {"metadata": {"labels": {"app": "vm"}}, "spec": pod_spec(ONE)}
    cluster.make(
        "apps/v1", kind, "vm", {"selector": {"matchLabels": {"app": "vm"}}, "template": template}
    )
    (old,) = eventually(cluster.pods)
    old.started().force_while_terminating()
    (new,) = eventually(lambda: [pod for pod in cluster.pods() if pod.uid != old.uid])
    new.waits()
    old.end()
    assert new.has_it_alone()


@slow
def test_a_waiting_pod_is_deleted_and_replaced(cluster):
    old = cluster.pod("old", ONE).started()
    old.force_while_terminating()
    deleted = cluster.pod("deleted", ONE).waits()
    deleted.delete(force=True)
    new = cluster.pod("new", ONE).waits()
    old.end()
    assert new.has_it_alone()
    assert deleted.output == ""


@slow
def test_the_plugin_is_killed_in_the_middle_of_the_wait(cluster):
    old = cluster.pod("old", ONE, opens=False).started()
    old.force_while_terminating()
    new = cluster.pod("new", ONE).waits()
    cluster.end(cluster.plugin_pid)
    eventually(
        lambda: (
            f"{new.name} waits" in cluster.log.rpartition("is starting on")[2]
            and cluster.log.count("is starting on") > 1
        )
    )
    assert new.output == ""
    old.end()
    assert new.has_it_alone()


def earlier_plugin(cluster, name):
    pid = cluster.spawn(f"{PYTHON} {INSIDE}/earlier.py {name} {cluster.group(EDU)}", "/run/old.log")
    cluster.allocatable(name, 1)
    return pid


@slow
def test_a_group_that_another_plugin_offers_is_withheld_until_that_stops(cluster):
    rival = earlier_plugin(cluster, "example.com/theirs")
    cluster.allocatable("example.com/edu", 0)
    assert "example.com/theirs" in cluster.log
    cluster.end(rival)
    cluster.allocatable("example.com/edu", 1)


@slow
def test_a_switch_over_from_a_plugin_with_group_numbers_under_a_running_pod(cluster):
    cluster.stop_plugin()
    cluster.allocatable("example.com/edu", 0)
    earlier = earlier_plugin(cluster, "example.com/edu")
    # It opens nothing, so that only its cgroup can tell.
    old = cluster.pod("old", ONE, opens=False, restart="Always").started()
    cluster.end(earlier)
    cluster.sh(f"lab-bind vfio-pci {SPARE}")
    cluster.install({"resources": [resource("example.com/edu", {"id": "1234:11e8"})]})
    eventually(lambda: f"{EDU} belongs to pod default/{old.name}" in cluster.log)
    beside = cluster.pod("beside", ONE)
    assert beside.has_it_alone() and f"={SPARE}\n" in beside.output

    cluster.restart_kubelet("example.com/edu")
    cluster.allocatable("example.com/edu", 2)
    assert (old.status["phase"], old.output.count("started")) == ("Running", 1)
    old.end()
    eventually(lambda: old.output.count("started") == 2)
    assert f"={EDU}\n" in cluster.hand_over(old, ONE).output


@slow
def test_a_pod_restarts_with_a_device_whose_resource_has_left_the_configuration(cluster):
    pod = cluster.pod("phoenix", ONE, restart="Always").started()
    cluster.install({"resources": VALUES["resources"][2:]})
    cluster.allocatable("example.com/edu", 0)
    pod.end()
    eventually(lambda: pod.output.count("opened") == 2)


@slow
def test_with_the_guard_off_the_same_race_shows_the_overlap(cluster):
    registrations = cluster.log.count("example.com/edu is registered")
    cluster.install(
        {"resources": [resource("example.com/edu", {"address": EDU}, handoffGuard=False)]}
    )
    eventually(lambda: cluster.log.count("example.com/edu is registered") > registrations)
    cluster.pod("old", ONE).started().force_while_terminating()
    output = cluster.pod("new", ONE).started().output
    assert "OVERLAP" in output and "Device or resource busy" in output


@slow
def test_the_guard_for_pods_needs_no_privilege(cluster):
    cluster.install({**VALUES, "handoffGuard": "pods"})
    status = cluster.read(f"/proc/{cluster.plugin_pid}/status")
    assert "CapEff:\t0000000000000000" in status and "hostPID" not in cluster.plugin["spec"]
    assert "cri-containerd" in cluster.read(f"/proc/{cluster.plugin_pid}/attr/current")
    cluster.hand_over(cluster.pod("old", ONE).started(), ONE)


@slow
def test_a_pod_that_waits_while_kubelet_restarts_without_the_plugin_fails(cluster):
    old = cluster.pod("old", ONE, opens=False).started()
    old.force_while_terminating()
    new = cluster.pod("new", ONE).waits()
    cluster.sh(f"kill -STOP {(pid := cluster.plugin_pid)}")
    try:
        cluster.sh("lab-cluster stop-kubelet; lab-cluster start-kubelet")
        eventually(lambda: new.status["phase"] == "Failed")
    finally:
        cluster.run(f"kill -CONT {pid}")
    assert new.output == ""
