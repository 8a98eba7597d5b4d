"""The remedies for files that cannot be read or written: the state, and the configuration."""

import builtins
import errno
import os
import re
import shlex
import subprocess

from deviceplugin.sim.rig import until
from tests.injection.site.steps import ANY, LASTING, Step
from tests.remedies import pci
from tests.remedies.pci import GPU, OTHER, declare, gpus
from tests.remedies.sick import new_pod
from tests.remedies.table import Trouble, doctor, output_of, row
from tests.support import health_becomes, start


def _quarantined(rig):
    """Two cards, of which one is quarantined. Returns the file that says so."""
    rig.host.add(GPU, group=1)
    rig.host.add(OTHER, group=2)
    declare(rig, gpus())
    pci.succeed(rig, "quarantine", OTHER, "--reason=fan")
    return rig.state_dir / "quarantine.json"


def _cut_short(file):
    file.write_text("{")


@row(
    "core.reasons.damaged_state",
    problem="so its copy stands in",
    remedy="nothing is lost; to mend it, run `cp ...`",
)
def state_file_with_a_whole_copy(rig):
    _cut_short(_quarantined(rig))

    def copy(remedy):
        subprocess.run(shlex.split(remedy.split("`")[1]), check=True)

    return pci.mended_by(rig, doctor(rig), copy, offers=1)


@row(
    "core.reasons.unreadable_state",
    problem="cannot read the state file",
    remedy="it is left as it is: repair it, or move it away, which forgets all that it says",
)
def state_file_whose_copy_is_damaged_too(rig):
    file = _quarantined(rig)
    _cut_short(file)
    _cut_short(file.with_suffix(".json.copy"))
    start(rig, "a.io/gpu")
    health_becomes(rig, "a.io/gpu", {GPU: False, OTHER: False})

    def move_it_away(_):
        named = re.search(r"the state file (\S+)", doctor(rig)())[1]
        os.rename(named, rig.directory / "damaged.json")
        health_becomes(rig, "a.io/gpu", {GPU: True, OTHER: True})

    return Trouble(doctor(rig), move_it_away)


@row(
    "core.reasons.barred_state",
    problem="(Permission denied)",
    remedy="run as root, or let this user read it",
)
def state_file_that_is_closed_to_the_user(rig, monkeypatch):
    """Root reads any file, so `open` here goes by the mode as it would for another user."""
    file = _quarantined(rig)
    closed = [file, file.with_suffix(".json.copy")]
    for each in closed:
        each.chmod(0o600)
    real_open = open

    def open_as_another_user(path, *arguments, **options):
        if str(path) in map(str, closed) and not os.stat(path).st_mode & 0o004:
            raise OSError(errno.EACCES, os.strerror(errno.EACCES), path)
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(builtins, "open", open_as_another_user)
    return pci.mended_by(rig, doctor(rig), lambda _: file.chmod(0o644), offers=1)


@row(
    "core.reasons.barred_from_writing",
    problem="(Permission denied)",
    remedy="run this as root, as with `sudo`",
)
def quarantine_by_a_user_who_is_not_root(rig, monkeypatch):
    """Root writes anywhere, so `os.open` here refuses as it would for another user."""
    rig.host.add(GPU, group=1)
    real_open = os.open

    def open_as_the_user(path, flags, *arguments, **options):
        if os.geteuid() and flags & os.O_WRONLY and str(path).startswith(str(rig.state_dir)):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES), path)
        return real_open(path, flags, *arguments, **options)

    monkeypatch.setattr(os, "open", open_as_the_user)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    look = output_of(rig, "quarantine", GPU, "--reason=fan")
    return Trouble(look, lambda _: monkeypatch.setattr(os, "geteuid", lambda: 0))


@row(
    "core.reasons.failed_read_of_state",
    problem="Input/output error",
    remedy="leave it there, and mend its disk; no restart is needed",
)
def state_disk_that_fails_a_read(sick_rig):
    rig = sick_rig
    _quarantined(rig).with_suffix(".json.copy").unlink()
    rig.injector.arm(Step(ANY, ANY, "read", "state/quarantine.json"), LASTING)
    start(rig, "a.io/gpu", "--rescan-interval=0.2")
    health_becomes(rig, "a.io/gpu", {GPU: False, OTHER: False})

    def mend_the_disk(_):
        rig.injector.lift()
        health_becomes(rig, "a.io/gpu", {GPU: True, OTHER: False})

    return Trouble(lambda: rig.run("doctor").stdout, mend_the_disk)


@row(
    "core.reasons.unwritable",
    problem="No space left on device",
    remedy="make room there, or make it writable; no restart is needed",
)
def state_disk_that_is_full(sick_rig):
    rig = sick_rig
    rig.host.add(GPU, group=1)
    start(rig)
    rig.injector.arm(Step(ANY, ANY, "write", "state/state.json.copy"), LASTING)
    return new_pod(rig, lambda _: rig.injector.lift())


@row(
    "core.reasons.last_good_config",
    problem="keeping the last good configuration",
    remedy="correct the file, which needs no restart",
)
def edit_with_a_mistake(rig):
    rig.host.add(GPU, group=1)
    declare(rig, gpus())
    start(rig, "a.io/gpu")
    declare(rig, gpus(expcet=1) | {"name": "a.io/renamed"})
    until(lambda: "keeping the last good" in rig.log)

    def correct(_):
        declare(rig, gpus(expect=1) | {"name": "a.io/renamed"})
        health_becomes(rig, "a.io/renamed", {GPU: True})

    return Trouble(doctor(rig), correct)


@row("core.reasons.exists", problem="exists", remedy="choose another name, or give --force")
def snapshot_onto_an_existing_file(rig):
    rig.host.add(GPU, group=1)
    file = rig.directory / "node.tar.gz"
    file.touch()
    typed = ["snapshot", str(file)]

    def force(_):
        typed.append("--force")
        pci.succeed(rig, *typed)
        assert file.read_bytes()

    return Trouble(lambda: output_of(rig, *typed)(), force)
