"""`doctor`'s checks of Fabric Manager, and of the NVLink partitions of running pods.

A GPU that could get no partition is withheld, and `devicechecks` quotes the reason for that.
"""

from collections.abc import Iterator

from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.doctor.findings import FAULT, Finding

UNDER_A_POD = "nvlink"
"""The check of the findings that are about one running pod's partition."""


def examine(host: HostFacts) -> Iterator[Finding]:
    state = host.state
    if not (report := state.usage.fabric):
        return
    for reason in (report.unreachable, *report.failures):
        if reason:
            yield Finding(FAULT, "fabric", reason.problem, reason.remedy)
    for gpu, reason in state.link_troubles.items():
        owner = state.usage.holders.owners_by_device[gpu][0]
        problem = f"pod {owner.name or owner.pod}: {reason.problem}"
        yield Finding(FAULT, UNDER_A_POD, problem, reason.remedy, gpu)
