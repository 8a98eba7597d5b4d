import os
import shutil

import pytest

from deviceplugin.sim.rig import COMMAND
from tests.history import explore
from tests.history_changes import HistoryWithChanges
from tests.support import TOP


@pytest.mark.parametrize("seed", range(4))
def test_no_history_gives_a_group_two_owners_or_strands_a_restart(seed):
    explore(HistoryWithChanges, seed, 200)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4, 4 + int(os.environ.get("HISTORIES", 10))))
def test_longer_histories(seed):
    explore(HistoryWithChanges, seed, 500)


@pytest.mark.parametrize(
    ("file", "right", "wrong", "caught"),
    [
        (
            "plugin/servicer.py",
            "return api.AllocateResponse(",
            "[r.envs.update(responses[0].envs) for r in responses]; return api.AllocateResponse(",
            "a wrong grant",
        ),
        ("core/hostfacts.py", "elif granted:", "elif False:", "a write to a granted device"),
        ("core/handoff.py", "if owner.pod != request.pod", "if False", "two owners"),
        (
            "core/handoff.py",
            "if pod is None or each.pod != pod",
            "if each.pod and each.pod != pod",
            "two owners",
        ),
    ],
    ids=["a leaked variable", "a forgotten grant", "a skipped guard", "a forgotten host process"],
)
def test_it_catches_a_fault_that_is_put_in_on_purpose(tmp_path, file, right, wrong, caught):
    source = shutil.copytree(TOP / "deviceplugin", tmp_path / "deviceplugin") / file
    assert right in source.read_text()
    source.write_text(source.read_text().replace(right, wrong))
    with pytest.raises(AssertionError, match=f"^{caught}"):
        for seed in range(10):
            explore(HistoryWithChanges, seed, 150, ["env", "-C", tmp_path, *COMMAND])
