"""Hold, confirm, lock, look again: each step of the one way to change hardware."""

import json
import shutil
import signal

import pytest

from deviceplugin.core.holds import PendingChange
from deviceplugin.core.offers import kinds
from deviceplugin.core.reasons import Refused
from deviceplugin.core.selection.resources import Guard
from deviceplugin.look.settings import Settings
from deviceplugin.provision import change as changing
from deviceplugin.sim.rig import until
from deviceplugin.store import announcements, locks
from deviceplugin.store.documents import Bindings, Served
from tests.support import (
    GPUS,
    admit,
    background,
    config,
    flat,
    health_becomes,
    machine_of,
    read_host,
    refusal,
    resource,
    start,
    store_of,
)

GPU, OTHER = "0000:01:00.0", "0000:02:00.0"
DECLARED = resource(GPUS, {"id": "10de:2236"}, prepare=True)
GIVING_BACK = pytest.mark.parametrize(
    "command", [("unbind", "--yes", GPU), ("prepare", "--restore")], ids=lambda each: each[0]
)


@pytest.fixture
def bound(rig, host, stepped):
    """`prepare` has bound the GPU, and would now give it back. `serve` still offers it."""
    host.add(GPU, group=1, driver="nouveau")
    rig.configure(config(DECLARED))
    assert rig.run("prepare").returncode == 0
    (kept := rig.directory / "kept.yaml").write_text(config(DECLARED))
    plugin = start(rig, GPUS, f"--config={kept}")
    rig.configure(config())
    stepped.writes.clear()
    return plugin


def announced(rig):
    return until(lambda: announcements.read(store_of(rig)))


def unit_of(rig, address):
    return kinds.units_of([address], read_host(machine_of(rig.host.root)))


def locked(rig, address):
    return locks.Lock(store_of(rig), locks.of_units(unit_of(rig, address))).take(None)


@GIVING_BACK
def test_nothing_is_written_before_serve_has_confirmed(rig, host, stepped, bound, command):
    rig.process.send_signal(signal.SIGSTOP)
    running = background(rig.run, *command)
    announced(rig)
    assert rig.run("list").returncode == 0  # which takes as long as the change would
    assert not running.done() and not stepped.writes
    rig.process.send_signal(signal.SIGCONT)
    assert (running.result().returncode, host.driver(GPU)) == (0, "nouveau")


@GIVING_BACK
def test_a_grant_that_kubelet_does_not_show_yet_stops_the_change(rig, stepped, bound, command):
    bound.allocate([GPU])
    result = rig.run(*command)
    assert result.returncode == 1 and "just being admitted" in flat(result.stderr)
    assert not stepped.writes


@GIVING_BACK
def test_under_the_hold_allocate_is_refused_and_the_lock_is_waited_for(
    rig, host, stepped, bound, command
):
    with locked(rig, GPU):
        running = background(rig.run, *command)
        health_becomes(rig, GPUS, {GPU: False})
        assert "kept from new pods" in refusal(bound.allocate, [GPU])
        assert rig.run("list").returncode == 0
        assert not running.done() and not stepped.writes
    assert (running.result().returncode, host.driver(GPU)) == (0, "nouveau")


@GIVING_BACK
def test_it_looks_again_under_the_lock(rig, host, stepped, bound, holders, command):
    with locked(rig, GPU):
        running = background(rig.run, *command)
        announced(rig)
        holder = holders.hold(host.node(1))
    assert f"PID {holder.pid}" in flat(running.result().stderr) and not stepped.writes


def test_a_granted_pod_starts_after_an_edit_and_the_change_waits_for_its_end(
    rig, host, stepped, watch
):
    host.add(GPU, group=1, driver="nouveau")
    host.add(OTHER, group=2, driver="nouveau")
    rig.configure(config(DECLARED))
    plugin = start(rig)
    watch("--restore")
    health_becomes(rig, GPUS, {GPU: True, OTHER: True})
    admit(rig, "vm", {GPUS: [GPU]})
    rig.configure(config({**DECLARED, "exclude": [{"address": GPU}]}))
    health_becomes(rig, GPUS, {OTHER: True})
    until(lambda: json.loads(rig.run("status", "-o", "json").stdout)["pending"])
    plugin.pre_start([GPU])
    assert host.driver(GPU) == "vfio-pci"
    host.end_pod("vm")
    rig.kubelet.delete("vm")
    until(lambda: host.driver(GPU) == "nouveau")


def test_an_edit_applies_after_the_state_directory_was_deleted(rig, host, stepped, watch):
    host.add(GPU, group=1, driver="nouveau")
    rig.configure(config(DECLARED))
    start(rig)
    watch("--restore")
    health_becomes(rig, GPUS, {GPU: True})
    until(lambda: not store_of(rig).load(Bindings).devices[GPU].unfinished)
    rig.state_dir.rename(rig.directory / "deleted")
    shutil.rmtree(rig.directory / "deleted")
    rig.configure(config())
    until(lambda: host.driver(GPU) == "nouveau", 60)


class TestChange:
    """Without `serve`, whose lock and file the test stands in for."""

    @pytest.fixture
    def settings(self, rig, host):
        host.add(GPU, group=1)
        return Settings(machine_of(host.root), store_of(rig), None, "node", Guard.FULL)

    def test_the_hold_and_the_lock_last_as_long_as_the_change(self, rig, settings):
        rival = locks.Lock(settings.store, locks.of_units(unit_of(rig, GPU)))
        with changing.change(settings, unit_of(rig, GPU), "unbind", {GPU: "what"}) as now:
            (hold,) = now.notes(GPU).holds
            assert (hold.kind, hold.device, hold.reason, hold.by) == (
                "change",
                GPU,
                "what",
                "unbind",
            )
            assert hold.since and not rival.attempt()
        with rival:
            assert rival.attempt() and not announcements.read(settings.store)

    def test_a_unit_that_has_become_another_is_refused(self, rig, host, settings):
        before = unit_of(rig, GPU)
        host.renumber(1, 2)
        with pytest.raises(Refused, match="changed meanwhile"):
            changing.change(settings, before, "bind", {}).__enter__()

    def test_what_serve_has_just_granted_counts(self, rig, settings):
        def confirm():
            settings.store.save(Served(confirmed=tuple(announced(rig)), just_granted=(GPU,)))

        with locks.Lock(settings.store, [locks.SERVE]).take(None):
            background(confirm)
            with changing.change(settings, unit_of(rig, GPU), "bind", {}) as now:
                assert now.scan.granted == {GPU: "(just being admitted)"}

    def test_a_serve_that_never_confirms_stops_the_change(self, rig, settings, monkeypatch):
        monkeypatch.setattr(changing, "_CONFIRM_SECONDS", 0)
        serve = locks.Lock(settings.store, [locks.SERVE])
        with serve.take(None), pytest.raises(Refused, match="has not confirmed"):
            changing.change(settings, unit_of(rig, GPU), "bind", {}).__enter__()

    def test_standing_holds_begin_beside_another_commands_change(self, rig, settings):
        with (
            changing.change(settings, unit_of(rig, GPU), "bind", {}),
            changing.StandingHolds(settings.store, "prepare", False) as standing,
        ):
            standing.keep({OTHER: "what"}, ())
            assert len(announcements.read(settings.store)) == 2

    def test_standing_holds_follow_what_is_waited_for(self, settings):
        def held():
            running = announcements.read(settings.store).values()
            return [(h.device, h.by) for a in running for h in a.holds], [
                a.pending for a in running
            ]

        waiting = (PendingChange(GPU, "problem", "remedy", True, False),)
        with changing.StandingHolds(settings.store, "prepare", True) as standing:
            standing.keep({GPU: "what"}, waiting)
            first = announcements.read(settings.store)
            assert [each.restores for each in first.values()] == [True]
            standing.keep({GPU: "what"}, waiting)
            assert announcements.read(settings.store) == first
            shutil.rmtree(settings.store.directory)
            standing.keep({GPU: "what"}, waiting)
            assert held() == ([(GPU, "prepare")], [waiting])
            standing.keep({}, ())
            assert held() == ([], [()])
        assert held() == ([], [])
