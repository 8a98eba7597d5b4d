"""What kubelet does with pods, for the rows in which a pod meets a trouble."""

import grpc

from tests.remedies.pci import GPU
from tests.support import admit

GPUS = "a.io/gpu"
_PATIENCE_SECONDS = 2
"""How long kubelet lets a call wait here. The plugin gives its reason a little earlier."""


def error_of(call, *arguments):
    """The text with which a call from kubelet fails, or no text if it succeeds."""
    try:
        call(*arguments)
    except grpc.RpcError as error:
        return error.details()
    return ""


def events_of_start(rig, device=GPU, resource=GPUS):
    """A `look` at a pod's events, after kubelet has tried to start its container."""
    return lambda: error_of(rig.plugin(resource).pre_start, [device], _PATIENCE_SECONDS)


def starts(rig, device=GPU, resource=GPUS):
    """Kubelet starts the container of the pod that has the device. Raises if that is refused."""
    rig.plugin(resource).pre_start([device])


def delete(rig, uid):
    """A pod is deleted, and its processes end."""
    rig.kubelet.delete(uid)
    rig.host.end_pod(uid)


def recreate(rig, uid, device=GPU, resource=GPUS):
    """A pod is deleted, and its successor starts with this device."""
    delete(rig, uid)
    admit(rig, f"after-{uid}", {resource: [device]})
    starts(rig, device, resource)
