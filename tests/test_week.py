"""The controller's decision over the benchmark's simulated days."""

import pytest

from bench import week


@pytest.mark.parametrize("seed", range(2))
def test_over_shifting_days_it_serves_more_than_any_fixed_split(seed):
    figures = week.measure(seed, days=3)
    assert figures["Served on demand, %"] > figures["Served by the best fixed split, %"]
    assert figures["VMs that wait beside an idle card, once things have settled"] == 0
    assert figures["Changes that nobody had tried"] == 0
    assert figures["Cards opened for twelve vGPUs that fit on one"] == 1
