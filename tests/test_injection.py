"""One fault at each step of a story. See `tests.injection`."""

import random
from collections import Counter

import pytest

from tests.injection import search
from tests.injection.search import HELD, NOT_REACHED
from tests.injection.site.steps import LASTING, ONCE

SAMPLE = 24


def check(chosen, workers=None):
    results = dict(search.outcomes(chosen, workers=workers))
    print(counts := Counter(results.values()))
    broken = {fault: why for fault, why in results.items() if why not in (HELD, NOT_REACHED)}
    assert not broken, "\n\n".join(f"{fault}: {why}" for fault, why in broken.items())
    # Which stage a rescan falls into differs from run to run.
    assert counts[HELD] > 0.7 * len(chosen)


def test_a_sample_of_the_faults():
    check(random.Random(0).sample(search.faults(), SAMPLE), workers=3)


@pytest.mark.slow
def test_every_fault():
    check(search.faults())


@pytest.mark.slow
def test_it_finds_what_0_3_0_gets_wrong(last):
    """It tries each call that fails once, and each write that fails through two restarts."""
    failures = [
        fault
        for fault in search.faults(last)
        if (fault.step.kind, fault.mode) == ("call", ONCE)
        or (fault.step.kind, fault.mode, fault.restarts) == ("write", LASTING, 2)
    ]
    sought = {"has two owners", "'driver': 'vfio-pci'"}
    for fault, outcome in search.outcomes(failures, last):
        print(fault, outcome.partition("\n")[0])
        if not (sought := {each for each in sought if each not in outcome}):
            break
    assert not sought
