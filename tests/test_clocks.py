"""The clocks behind the liveness probe and the retries, where two things happen at one moment."""

import math
import time

import pytest

from deviceplugin.node.registrations import STUCK_SECONDS, Registrations
from deviceplugin.provision.prepare.watch import SpacedAttempts

NAME = "vfio.local"


class Clock:
    now = 1000.0


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    return clock


@pytest.mark.parametrize("end", [Registrations.succeeded, Registrations.withdrawn])
def test_a_late_look_at_kubelet_does_not_make_a_settled_name_stuck(clock, end):
    registrations = Registrations()
    registrations.trying(NAME)
    end(registrations, NAME)
    registrations.waiting_for_kubelet(NAME)
    clock.now += STUCK_SECONDS + 1
    assert registrations.stuck() == []


def test_a_name_is_stuck_only_once_kubelet_has_long_been_without_fault(clock):
    registrations = Registrations()
    registrations.trying(NAME)
    clock.now += STUCK_SECONDS
    registrations.waiting_for_kubelet(NAME)
    clock.now += STUCK_SECONDS
    assert registrations.stuck() == []
    clock.now += 1
    assert registrations.stuck() == [NAME]


def test_a_retry_that_falls_due_during_a_round_gets_one_more_round_at_once(clock):
    attempts = SpacedAttempts()
    attempts.made("a change", ())
    clock.now += 4
    round_began = clock.now
    assert attempts.seconds_to_next_retry(round_began) == 1
    clock.now += 2
    assert attempts.seconds_to_next_retry(round_began) == 0
    assert attempts.seconds_to_next_retry(clock.now) == math.inf
