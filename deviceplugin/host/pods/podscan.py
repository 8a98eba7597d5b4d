"""Takes a look at some pods: at their cgroups, and at kubelet's checkpoint."""

import time
from collections.abc import Iterable
from contextlib import suppress

from deviceplugin.core.pods.owners import Owner
from deviceplugin.core.pods.scans import PodScan
from deviceplugin.host.io import files
from deviceplugin.host.io.failures import ReadFailed
from deviceplugin.host.io.paths import Paths
from deviceplugin.host.pods import cgroups, kubelet


def scan(paths: Paths, pods: Iterable[str], owners: Iterable[Owner]) -> PodScan:
    """Looks at these pods. The ledger's `owners` say where a pod's cgroup was last found."""
    last_found = {owner.pod: owner.admission.cgroup for owner in owners if owner.admission}
    found = cgroups.look(paths, {pod: last_found.get(pod) for pod in pods}, known=last_found)
    assignments = None
    with suppress(kubelet.CheckpointError, ReadFailed):
        assignments = kubelet.read_checkpoint(paths).assignments
    return PodScan(found, assignments, files.boot_id(paths), uptime())


def uptime() -> float:
    """The seconds since the node booted, which no setting of the clock changes."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
