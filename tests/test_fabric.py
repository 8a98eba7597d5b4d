"""NVLink partitions follow their pods, with the real `serve` and a stand-in for Fabric Manager.

Partition 0 is the whole board, 1 and 2 its halves, 3 to 6 the pairs, and 7 to 14 single GPUs.
"""

import json
import subprocess
from pathlib import Path

import psutil
import pytest

from deviceplugin.sim.rig import until
from tests.fabric import manager
from tests.fabric.server import H100, MODULES, NAME, WHOLE_BOARD
from tests.support import (
    GPUS,
    background,
    findings,
    flat,
    health_becomes,
    logged,
    refusal,
    report,
    resource,
    run_pod,
    start,
)

HALF, OTHER_HALF, PAIR, NEXT_PAIR, SINGLE, NEXT_SINGLE = 1, 2, 3, 4, 7, 8
NIC, NICS = "0000:21:00.0", resource("a.io/nic", {"id": "15b3:1021"})
either_api = pytest.mark.parametrize("api_name", ["device-plugin", "dra"])


def active_becomes(server, *partitions):
    until(lambda: server.manager.active == set(partitions))


def has_been_listed_again(server):
    """Waits for two whole rounds of `serve`, which would have made any change that was due."""
    calls = server.manager.lists
    until(lambda: server.manager.lists >= calls + 3)


@either_api
def test_a_partition_is_active_from_before_its_pod_starts_until_its_last_process(server, api_name):
    server.start(api_name)
    server.run("old", PAIR)
    assert server.manager.changes == [("activate", PAIR)]

    server.force_delete("old")
    server.admit("new", server.gpus(HALF))
    assert "name-of-old" in server.refusal("new", server.gpus(HALF))
    assert server.manager.changes == [("activate", PAIR)]

    passing = background(server.passes, "new", server.gpus(HALF))
    server.host.end_pod("old")
    passing.result()
    assert server.manager.changes[1:] == [("deactivate", PAIR), ("activate", HALF)]

    server.end("new")
    active_becomes(server)


@either_api
def test_the_same_partition_is_activated_anew_for_the_next_pod(server, api_name):
    server.start(api_name)
    server.run("old", PAIR)
    server.manager.answers["deactivate"] = manager.LINK_FAILED  # so that only the gate can do it
    server.end("old")
    server.admit("new", server.gpus(PAIR))
    until(lambda: "could not deactivate partition 3" in server.refusal("new", server.gpus(PAIR)))
    del server.manager.answers["deactivate"]
    server.passes("new", server.gpus(PAIR))
    assert server.manager.changes == [("activate", PAIR), ("deactivate", PAIR), ("activate", PAIR)]


def test_a_process_that_has_one_gpu_open_keeps_the_whole_partition_active(server, holders):
    server.start()
    server.run("old", PAIR)
    kept, other = server.gpus(PAIR)
    process = holders.hold(server.host.node(server.host.group(kept)))
    server.end("old")
    server.admit("new", [other])
    why = server.refusal("new", [other], 3)
    assert "partition 3 has to be deactivated first, but" in why
    assert server.manager.changes == [("activate", PAIR)]
    holders.release(process)
    server.passes("new", [other])
    assert PAIR not in server.manager.active


def test_all_of_a_pods_sets_are_linked_at_its_first_call_even_if_that_is_for_its_nic(server):
    server.host.add(NIC, "15b3:1021", group=20, pci_class="020000")
    server.start("device-plugin", NICS)
    kubelet = server.rig.kubelet
    server.rig.plugin("a.io/nic")
    init_container = server.gpus(SINGLE)
    assert set(init_container) < set(server.gpus(PAIR))
    for gpus in init_container, server.gpus(PAIR), server.gpus(OTHER_HALF):
        kubelet.admit("pod", "name", {NAME: gpus})
    kubelet.admit("pod", "name", {"a.io/nic": [NIC]})
    server.host.start_pod("pod")

    server.rig.plugin("a.io/nic").pre_start([NIC])
    assert server.manager.active == {PAIR, OTHER_HALF}
    server.passes("pod", init_container)
    server.passes("pod", server.gpus(PAIR))
    assert len(server.manager.changes) == 2


def test_allocate_refuses_a_set_that_is_no_partition_and_says_which_sizes_are_free(server):
    server.start()
    server.run("vm", SINGLE)
    plugin = server.rig.plugin(NAME)
    server.manager.stop()  # neither call needs it
    crossed = [server.gpus(NEXT_SINGLE)[0], server.gpus(NEXT_PAIR)[0]]
    assert "a partition of 1 or 2 or 4 GPUs is free" in refusal(plugin.allocate, crossed)
    available = set(MODULES) - set(server.gpus(SINGLE))
    assert sorted(plugin.prefer(4, available)) == server.gpus(OTHER_HALF)
    assert sorted(plugin.prefer(2, available)) == server.gpus(NEXT_PAIR)


def test_under_dra_the_attributes_name_the_partitions_and_the_gate_refuses_any_other_set(server):
    server.start("dra")
    devices = until(lambda: server.api.devices).values()
    for size, partition in (1, SINGLE), (2, PAIR), (4, HALF), (8, WHOLE_BOARD):
        alike = [each for each in devices if each[f"partition{size}"] == {"int": partition}]
        assert sorted(each["address"]["string"] for each in alike) == server.gpus(partition)
    crossed = server.gpus(NEXT_SINGLE) + server.gpus(NEXT_PAIR)[:1]
    server.admit("pod", crossed)
    assert "matchAttribute" in server.refusal("pod", crossed)
    assert server.manager.changes == []


@either_api
def test_an_owner_restarts_without_fabric_manager_and_no_new_pod_passes(server, api_name):
    server.start(api_name)
    server.run("vm", PAIR)
    server.admit("new", server.gpus(NEXT_PAIR))
    server.manager.stop()
    assert "does not listen" in server.refusal("new", server.gpus(NEXT_PAIR))
    server.serve()
    server.passes("vm", server.gpus(PAIR))
    # There has been no list since, so only the GPUs of pods stay Healthy.
    until(lambda: set(server.gpus(PAIR)) <= server.offered <= set(server.gpus(HALF)))
    assert server.refusal("new", server.gpus(NEXT_PAIR))

    server.manager.resume()
    until(lambda: len(server.offered) == 8)
    server.passes("new", server.gpus(NEXT_PAIR))
    assert server.manager.changes == [("activate", PAIR), ("activate", NEXT_PAIR)]


@pytest.mark.parametrize("has_ever_answered", [False, True])
def test_doctor_says_once_that_fabric_manager_is_away(server, has_ever_answered):
    if has_ever_answered:
        server.start()
        server.manager.stop()
    else:
        server.manager.stop()
        server.start()
    (told,) = until(lambda: findings(server.rig))
    assert told.startswith("fault: Fabric Manager does not listen")


def test_with_no_list_a_successor_waits_at_the_gate_and_does_not_fail(server):
    server.start()
    server.run("old", PAIR)
    server.manager.stop()
    server.serve()
    server.force_delete("old")
    server.admit("new", server.gpus(PAIR))
    assert server.refusal("new", server.gpus(PAIR))


def test_two_pods_that_have_waited_through_our_restart_do_not_block_each_other(server):
    server.start()
    server.run("old", HALF)
    server.manager.stop()
    server.end("old")
    for pod, partition in ("one", PAIR), ("two", NEXT_PAIR):
        server.admit(pod, server.gpus(partition))
        assert server.refusal(pod, server.gpus(partition))
    server.serve()
    server.manager.resume()
    active_becomes(server)
    assert findings(server.rig, "nvlink") == []
    server.passes("one", server.gpus(PAIR))
    server.passes("two", server.gpus(NEXT_PAIR))


@pytest.mark.parametrize("was_deactivated", [True, False])
def test_an_owner_that_was_gone_is_new(server, was_deactivated):
    server.start()
    server.run("vm", PAIR)
    if not was_deactivated:
        server.manager.stop()
    server.host.end_pod("vm")  # as when its sandbox is made anew
    until(lambda: 'wasGone": true' in (server.rig.state_dir / "state.json").read_text())
    if was_deactivated:
        active_becomes(server)
    server.serve()
    server.host.start_pod("vm")
    if not was_deactivated:
        assert "does not listen" in server.refusal("vm", server.gpus(PAIR))
        server.manager.resume()
    server.passes("vm", server.gpus(PAIR))
    assert server.manager.changes == [("activate", PAIR), ("deactivate", PAIR), ("activate", PAIR)]


@either_api
def test_an_owner_that_returns_after_a_reboot_is_new(server, api_name):
    server.start(api_name)
    server.run("vm", PAIR)
    server.rig.kill()
    server.host.reboot()
    server.manager.start()
    server.serve()
    server.passes("vm", server.gpus(PAIR))
    assert server.manager.active == {PAIR}


@either_api
def test_after_a_restart_of_fabric_manager_nothing_changes_under_a_vm(server, api_name):
    server.start(api_name)
    server.run("vm", PAIR)
    server.manager.start()
    (told,) = until(lambda: findings(server.rig, "nvlink"))
    assert told.startswith("fault: pod default/name-of-vm") and "no active NVLink partition" in told
    server.passes("vm", server.gpus(PAIR))
    server.run("other", NEXT_PAIR)
    assert server.manager.changes == [("activate", PAIR), ("activate", NEXT_PAIR)]


def test_pods_from_before_the_key_are_left_alone_and_told_of(server):
    server.manager.active = {WHOLE_BOARD}
    server.start(fabric=False)
    server.run("one", PAIR)
    server.run("two", OTHER_HALF)
    server.edit()
    until(lambda: any("several pods" in each for each in findings(server.rig, "nvlink")))
    server.passes("one", server.gpus(PAIR))
    server.admit("new", server.gpus(NEXT_PAIR))
    assert "has to be deactivated first" in server.refusal("new", server.gpus(NEXT_PAIR), 3)
    server.end("one")
    has_been_listed_again(server)
    assert server.manager.changes == []

    server.end("two")
    server.passes("new", server.gpus(NEXT_PAIR))
    assert server.manager.changes == [("deactivate", WHOLE_BOARD), ("activate", NEXT_PAIR)]


@either_api
def test_a_partition_is_deactivated_even_if_the_key_has_been_removed_since(server, api_name):
    server.start(api_name)
    server.run("vm", PAIR)
    server.edit(fabric=False)
    server.manager.stop()
    server.end("vm")
    until(lambda: report(server.rig, "status")[server.gpus(PAIR)[0]]["state"] == "free")
    server.serve()

    server.admit("next", server.gpus(SINGLE))
    assert "may still be in an active" in server.refusal("next", server.gpus(SINGLE))
    server.manager.resume()
    server.passes("next", server.gpus(SINGLE))
    assert server.manager.changes == [("activate", PAIR), ("deactivate", PAIR)]

    until(lambda: not json.loads(server.rig.run("status", "-ojson").stdout)["partitions"])
    server.manager.stop()
    server.run("later", NEXT_SINGLE)


def test_a_pod_that_was_granted_under_the_key_is_linked_after_its_removal(server):
    server.start()
    server.admit("vm", server.gpus(PAIR))
    server.edit(fabric=False)
    server.passes("vm", server.gpus(PAIR))
    assert server.manager.active == {PAIR}
    server.end("vm")
    active_becomes(server)


@pytest.mark.parametrize("how", ["excluded", "on the host's driver"])
def test_a_partition_with_a_gpu_that_is_not_ours_is_never_changed(server, how):
    theirs, ours = server.gpus(PAIR)
    server.manager.active = {PAIR}
    if how == "excluded":
        server.start(exclude=[{"address": theirs}])
    else:
        server.host.bind(theirs, "nvidia")
        server.start()
    until(lambda: server.offered == set(MODULES) - {theirs, ours})
    assert "not all of its GPUs are served" in report(server.rig)[ours]["reason"]
    server.run("vm", NEXT_PAIR)
    has_been_listed_again(server)
    assert server.manager.changes == [("activate", NEXT_PAIR)]


def test_a_gpu_with_no_module_id_is_withheld_and_none_is_guessed(server):
    unknown = server.gpus(SINGLE)[0]
    server.start(fabric={"modules": {a: m for a, m in MODULES.items() if a != unknown}})
    until(lambda: server.offered == set(MODULES) - {unknown})
    assert refusal(server.rig.plugin(NAME).allocate, server.gpus(PAIR))
    assert "has no module ID" in report(server.rig)[unknown]["reason"]


def test_an_older_board_needs_no_modules_and_an_older_library_is_understood(server):
    server.manager.addresses = {m: f"0000{a}".upper() for a, m in MODULES.items()}
    server.manager.newest_connection = 1
    server.start(fabric=True)
    server.run("vm", PAIR)
    assert server.manager.active == {PAIR}


@pytest.mark.parametrize(
    ("verb", "answer", "told"),
    [
        ("activate", manager.IN_USE, "is in use"),
        ("activate", manager.LINK_FAILED, "a link has failed to train"),
        ("activate", 0, "its list says otherwise"),
        ("activate", manager.CRASH, "has crashed"),
        ("list", manager.CRASH, "has crashed"),
        ("list", manager.HANG, "has not answered in 4 s"),
    ],
)
def test_no_failure_counts_as_success_or_costs_another_resource(server, verb, answer, told):
    server.host.add(NIC, "15b3:1021", group=20, pci_class="020000")
    server.start("device-plugin", NICS)
    server.admit("vm", server.gpus(PAIR))
    server.manager.answers[verb] = answer
    waiting = background(server.passes, "vm", server.gpus(PAIR))
    logged(server.rig, told)
    run_pod(server.rig, "other", {"a.io/nic": [NIC]})
    assert not waiting.done()
    del server.manager.answers[verb]
    waiting.result()
    assert server.manager.active == {PAIR}


def test_an_activation_that_outlasts_its_call_and_its_pod_is_undone(server):
    server.start()
    server.admit("vm", server.gpus(PAIR))
    refused = []

    def after_the_gates_deadline(verb, _partition):
        until(lambda: refused)

    server.manager.before_change = after_the_gates_deadline
    refused.append(server.refusal("vm", server.gpus(PAIR)))
    assert refused[0]
    server.end("vm")
    until(lambda: server.manager.changes == [("activate", PAIR), ("deactivate", PAIR)])


def test_nothing_is_activated_while_that_cannot_be_noted_on_disk(server):
    server.start()
    server.admit("vm", server.gpus(PAIR))
    obstacle = server.rig.state_dir / ".state.json.copy.tmp"
    until(lambda: subprocess.run(["mkdir", obstacle]).returncode == 0)  # a write may be under way
    assert "cannot write" in server.refusal("vm", server.gpus(PAIR), 3)
    assert server.manager.changes == []
    obstacle.rmdir()
    server.passes("vm", server.gpus(PAIR))


def test_status_shows_each_partition_with_or_without_serve(server):
    server.start()
    server.run("vm", PAIR)
    expected = {
        "id": PAIR,
        "size": 2,
        "gpus": server.gpus(PAIR),
        "active": True,
        "served": True,
        "pods": ["default/name-of-vm"],
    }

    def listed():
        return json.loads(server.rig.run("status", "-ojson").stdout)["partitions"]

    until(lambda: listed()[PAIR] == expected)
    server.rig.kill()
    assert [each for each in listed() if each["active"]] == [expected] and len(listed()) == 15
    table = server.rig.run("status").stdout
    assert f"3 active default/name-of-vm {' '.join(server.gpus(PAIR))}" in flat(table)
    assert max(map(len, table.splitlines())) <= 80


def test_serve_loads_no_library_and_without_the_key_imports_none_of_this(server, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    server.host.add("01:00.0", group=30)
    server.rig.configure(json.dumps({"resources": [resource(GPUS, {"id": "10de:2236"})]}))
    start(server.rig)
    run_pod(server.rig, "vm", {GPUS: ["0000:01:00.0"]})
    assert "node.reconciler" in server.rig.log
    assert "fabrickeeper" not in server.rig.log and "host.fabric" not in server.rig.log
    assert server.manager.lists == 0

    server.edit()
    health_becomes(server.rig, NAME, dict.fromkeys(MODULES, True))
    assert "host.fabric" in server.rig.log
    mapped = psutil.Process(server.rig.process.pid).memory_maps()
    assert not any("nvfm" in Path(each.path).name for each in mapped)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"handoffGuard": False}, "`fabric` cannot go with `handoffGuard: false`"),
        ({"partitions": [["01:00.0"]]}, "`fabric` cannot go with `partitions`"),
        ({"selectors": [{"vgpuType": "1150"}]}, "only for whole GPUs"),
        ({"fabric": {"modules": {"01:00.0": 1, "02:00.0": 1}}}, "is given to two GPUs"),
        ({"fabric": {"modules": {"01:00.0": 1, "0000:01:00.0": 2}}}, "has two module IDs"),
        ({"fabric": {"socket": "127.0.0.1:6666"}}, "expected the absolute path"),
        ({"fabric": {"library": "/usr/../libnvfm.so"}}, "expected the absolute path"),
    ],
)
def test_validate_refuses(rig, settings, said):
    entry = {**resource(NAME, {"id": H100}, fabric=True), **settings}
    result = rig.run("validate", "--config=-", typed=json.dumps({"resources": [entry]}))
    assert result.returncode == 2 and said in result.stderr
