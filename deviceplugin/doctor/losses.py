"""The devices that pods have lost, as `doctor` and `status` tell of them.

A device that leaves the bus and returns looks sound, and is offered again. But the VM that had it
does not get it back, and nothing in its pod's own status shows that.
"""

from collections.abc import Iterator

from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.doctor.findings import FAULT, Finding


def examine(host: HostFacts) -> Iterator[Finding]:
    """A finding for each lost device, which names the pod."""
    for device_id, owner, reason in host.state.losses():
        problem = f"pod {owner.name or owner.pod}: {reason.problem}"
        yield Finding(FAULT, "lost", problem, reason.remedy, device_id)
