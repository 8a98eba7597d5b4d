"""`why`, from a workload and the reports alone."""

import pytest

from deviceplugin.fleet import why
from deviceplugin.fleet.explanation import Want, Workload
from deviceplugin.fleet.nodereport import AsOf, NodeReport
from deviceplugin.fleet.reported import Fleet, Reported


@pytest.mark.parametrize(
    ("cut", "gaps"),
    [
        ({"more_records": 3}, []),
        ({"omitted": "it leaves out 9 others"}, ["on one, it leaves out 9 others"]),
    ],
    ids=["records of absent drives", "devices that pods may have"],
)
def test_only_a_device_that_is_left_out_can_hide_a_running_pods_trouble(cut, gaps):
    wants = (Want("a.io/gpu", 1),)
    running = Workload("default", "vm", wants, uid="vm", phase="Running", node="one")
    fleet = Fleet([Reported("one", NodeReport(as_of=AsOf(), **cut))])
    assert [
        gap for gap in why.explain(running, fleet).unchecked if gap.startswith("on one")
    ] == gaps
