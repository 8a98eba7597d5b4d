"""How long kubelet sees a drive as Healthy once its erase has begun."""

from deviceplugin.core.devices import devicereasons
from deviceplugin.core.retention import retentionreasons
from deviceplugin.core.selection.resources import Config
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.core.state.usage import Usage
from deviceplugin.plugin.grace import GracePeriods
from tests.decisions.facts import GRANTED
from tests.decisions.hosts import GPU, HOST, SOLO

WITHHELD = {SOLO: retentionreasons.to_be_erased(SOLO), GPU: devicereasons.gone(GPU)}
ERASING = NodeState(HOST, Config(), {}, Usage(), WITHHELD)


def test_for_a_minute_of_each_erase():
    grace = GracePeriods()
    for began in 0, 1000:
        assert grace.covered(ERASING, [SOLO, GPU], began) == {SOLO}
        assert grace.covered(ERASING, [SOLO], began + 59) == {SOLO}
        assert grace.next_end_in(began + 59) == 1
        assert not grace.covered(ERASING, [SOLO], began + 60)
        assert grace.next_end_in(began + 60) is None
        assert not grace.covered(NodeState(HOST, Config(), {}, Usage(), {}), [], began + 99)


def test_not_if_it_was_unhealthy_before():
    assert not GracePeriods().covered(ERASING, [], 0)


def test_for_as_long_as_a_pod_waits_for_it():
    granted = NodeState(HOST, Config(), {}, Usage(grants={SOLO: GRANTED}), WITHHELD)
    assert GracePeriods().covered(granted, [], 0) == {SOLO}
