"""Earlier releases, taken from the repository's history, on the same host and state as this one."""

import json

import pytest

from deviceplugin.sim.rig import COMMAND
from tests.lab.releases import BEFORE_RETENTION, LAST_COMMIT
from tests.support import GPUS, admit, config, refusal, resource, run, run_pod

A, B, C = (f"0000:0{n}:00.0" for n in (1, 2, 3))


def states(rig, command, *options):
    devices = json.loads(run(rig, command, "status", "-o", "json", *options))["devices"]
    return [(each["state"], each["cause"]) for each in devices]


@pytest.mark.parametrize("upgrade", [True, False], ids=["upgrade", "rollback"])
@pytest.mark.parametrize("commit", [LAST_COMMIT, BEFORE_RETENTION])
def test_owners_quarantines_and_notes_are_found_by_the_other(
    rig, host, stepped, release, commit, upgrade
):
    writer, reader = (release(commit), COMMAND) if upgrade else (COMMAND, release(commit))
    for group, address in enumerate([A, B, C]):
        host.add(address, group=group, driver="nouveau")
    rig.configure(config(resource(GPUS, {"id": "10de:2236"}, prepare=True)))
    run(rig, writer, "prepare")
    rig.kubelet.start()
    rig.serve(command=writer)
    rig.plugin(GPUS)
    run_pod(rig, "old", {GPUS: [A]})
    run(rig, writer, "quarantine", B, "--reason=fan")
    run(rig, writer, "snapshot", snapshot := rig.directory / "node.tar.gz")
    rig.kubelet.delete("old")
    admit(rig, "new", {GPUS: [A]})
    rig.kill()

    rig.serve(command=reader)
    assert "name-of-old" in refusal(rig.plugin(GPUS).pre_start, [A], 2)
    expected = [("owned", None), ("withheld", "quarantined"), ("free", None)]
    assert states(rig, reader) == states(rig, COMMAND, f"--host-root={snapshot}") == expected
    run(rig, reader, "unbind", "--yes", C)
    assert host.driver(C) == "nouveau"
