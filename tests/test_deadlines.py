"""Work that never returns holds up neither its caller nor any other subject."""

import sys
import threading

import pytest

from deviceplugin.host.io import driverreads
from deviceplugin.host.io.deadlines import Deadlines
from deviceplugin.host.io.failures import ReadFailed
from deviceplugin.sim.rig import until


@pytest.fixture
def answer():
    answer = threading.Event()
    yield answer
    answer.set()


def test_cards_that_hang_wait_side_by_side_and_have_one_thread_each(answer):
    deadlines, stuck = Deadlines(2), []
    hung = [f"hung-{n}" for n in range(8)]
    cards = {f"{card}/{vf}": card for card in [*hung, "sound"] for vf in range(32)}
    overdue_when_sound_is_read = []

    def read(device):
        if cards[device] in hung:
            stuck.append(cards[device])
            answer.wait()
        overdue_when_sound_is_read.extend(deadlines.overdue())
        return device

    assert set(deadlines.each(read, cards)) == {f"sound/{vf}" for vf in range(32)}
    assert not overdue_when_sound_is_read
    assert len(deadlines.each(read, cards)) == 32
    assert stuck == hung and deadlines.overdue() == set(hung)
    answer.set()
    until(lambda: not deadlines.overdue())
    assert len(deadlines.each(read, cards)) == len(cards)


def test_a_write_that_was_given_up_never_lands_after_a_later_one(answer):
    deadlines, written = Deadlines(0.2), []
    with pytest.raises(TimeoutError):
        deadlines.one("file", lambda: answer.wait() and written.append("first"))
    with pytest.raises(TimeoutError):
        deadlines.one("file", lambda: written.append("second"))
    answer.set()
    until(lambda: not deadlines.overdue())
    deadlines.one("file", lambda: written.append("third"))
    assert written == ["first", "third"]


def test_a_failed_read_costs_its_own_result_and_any_other_error_is_raised():
    def read(device):
        if device == "failing":
            raise ReadFailed(device)
        return 1 / device

    deadlines = Deadlines(20)
    assert deadlines.each(read, {"failing": "card", 1: "card"}) == {1: 1}
    with pytest.raises(ReadFailed):
        deadlines.one("card", lambda: read("failing"))
    with pytest.raises(ZeroDivisionError):
        deadlines.each(read, {0: "card"})
    assert deadlines.one("card", lambda: deadlines.one("card", lambda: "nested")) == "nested"


def test_a_slow_start_of_the_reader_is_not_held_against_any_card(tmp_path, monkeypatch):
    slow_python = tmp_path / "python"
    slow_python.write_text(f'#!/bin/sh\nsleep 2\nexec {sys.executable} "$@"\n')
    slow_python.chmod(0o755)
    (attribute := tmp_path / "driver_override").write_text("vfio-pci\n")
    driverreads.end_idle_children()
    monkeypatch.setattr(sys, "executable", str(slow_python))
    assert Deadlines(1).one("card", lambda: driverreads.attribute(str(attribute))) == "vfio-pci"
    driverreads.end_idle_children()
