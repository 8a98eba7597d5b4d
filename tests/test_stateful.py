import os
import re
import shutil

import pytest

from deviceplugin.sim.rig import COMMAND
from tests.history import explore
from tests.history_changes import HistoryWithChanges
from tests.history_demand import DemandHistory
from tests.history_drives import DriveHistory
from tests.history_fabric import FabricHistory
from tests.support import TOP


@pytest.mark.parametrize("seed", range(4))
def test_no_history_gives_a_group_two_owners_or_strands_a_restart(seed):
    explore(HistoryWithChanges, seed, 200)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4, 4 + int(os.environ.get("HISTORIES", 10))))
def test_longer_histories(seed):
    explore(HistoryWithChanges, seed, 500)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 10))]
)
def test_no_history_leaks_or_loses_a_tenants_data_or_takes_what_is_the_hosts(seed):
    explore(DriveHistory, seed, 80)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 12))]
)
def test_no_history_links_two_pods_or_changes_a_partition_under_a_live_one(seed):
    explore(FabricHistory, seed, 60)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 8))]
)
def test_no_history_changes_a_granted_card_or_changes_one_for_ever(demand, scheduler, seed):
    DemandHistory(demand, seed).play(120)


def planted(tmp_path, file, right, wrong):
    """The command that runs a copy of the source with that fault."""
    source = shutil.copytree(TOP / "deviceplugin", tmp_path / "deviceplugin") / file
    assert right in source.read_text()
    source.write_text(source.read_text().replace(right, wrong))
    return ["env", "-C", tmp_path, *COMMAND]


def first_complaint(kind, steps, command):
    """What the first of ten histories to fail says, with that history. Empty if none fails."""
    try:
        for seed in range(10):
            explore(kind, seed, steps, command)
    except AssertionError as error:
        return "\n".join([str(error), *getattr(error, "__notes__", ())])
    return ""


def expect_complaint(caught, complaint):
    if not re.match(caught, complaint):
        pytest.fail(f"expected {caught!r}, but got: {complaint}", pytrace=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "right", "wrong", "caught"),
    [
        ("core/retention/states.py", "tenant.namespace == retention.namespace", "True", "a start"),
        (
            "core/retention/states.py",
            "RETAINED: {**_FROM_ANY_STATE, Trigger.POD_TOOK: RETAINED,",
            "RETAINED: {**_FROM_ANY_STATE, Trigger.POD_TOOK: ERASING,",
            "erased without",
        ),
        (
            "core/selection/resources.py",
            "if excluded is None:",
            "if False:",
            "a write",
        ),
    ],
    ids=["any namespace", "consent under retain", "a doubt taken for a no"],
)
def test_the_drives_histories_catch_a_fault_too(tmp_path, file, right, wrong, caught):
    command = planted(tmp_path, file, right, wrong)
    expect_complaint(caught, first_complaint(DriveHistory, 80, command))


@pytest.mark.parametrize(
    ("file", "right", "wrong", "caught"),
    [
        (
            "plugin/servicer.py",
            "return api.AllocateResponse(",
            "[r.envs.update(responses[0].envs) for r in responses]; return api.AllocateResponse(",
            "a wrong grant",
        ),
        ("core/state/hostfacts.py", "elif granted:", "elif False:", "a write to a granted device"),
        ("core/handoff/rule.py", "if owner.pod == request.pod:", "if True:", "two owners"),
        (
            "core/handoff/rule.py",
            "if pod is None or process.pod != pod",
            "if process.pod and process.pod != pod",
            "two owners",
        ),
    ],
    ids=["a leaked variable", "a forgotten grant", "a skipped guard", "a forgotten host process"],
)
def test_it_catches_a_fault_that_is_put_in_on_purpose(tmp_path, file, right, wrong, caught):
    command = planted(tmp_path, file, right, wrong)
    expect_complaint(caught, first_complaint(HistoryWithChanges, 150, command))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "right", "wrong", "caught"),
    [
        ("core/fabric/changes.py", "if each.gpus.isdisjoint(held)", "", "a partition was changed"),
        ("core/handoff/rule.py", "if linking == facts.activated", "if True", "an old|a pod has"),
    ],
    ids=["a forgotten holder", "a skipped activation"],
)
def test_the_boards_histories_catch_a_fault_too(tmp_path, file, right, wrong, caught):
    command = planted(tmp_path, file, right, wrong)
    expect_complaint(caught, first_complaint(FabricHistory, 60, command))
