"""Each "no" that is about the IDs in a request, or about a grant that has gone stale."""

from collections.abc import Iterable

from deviceplugin.core.reasons import Cause, Reason, run

_MAX_ID_SHOWN = 80
"""An unknown ID can be any text of any length, so a message cuts it short."""


def unknown_id(device_id: str, resource: str) -> Reason:
    problem = f"{device_id[:_MAX_ID_SHOWN]!r} is not a device of {resource}"
    remedy = f"re-create the pod, so that it gets one that is; to see those, {run('list')}"
    return Reason(Cause.BAD_REQUEST, problem, remedy)


def repeated_id(device_id: str) -> Reason:
    problem = f"{device_id} is repeated within one container's request"
    return Reason(Cause.BAD_REQUEST, problem, "ask for each device once")


def stale_grant(device_ids: Iterable[str], nodes: Iterable[str]) -> Reason:
    """The device nodes that kubelet has stored for a container no longer fit its devices."""
    return Reason(
        Cause.BAD_REQUEST,
        f"kubelet replays an old grant of {', '.join(device_ids)} with {', '.join(nodes)}, "
        "which may now be another device's, as IOMMU groups have been renumbered",
        "re-create the pod (`cdi: true` avoids this)",
    )
