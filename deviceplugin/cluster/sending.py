"""Sends one Event to the API server, and names the objects that Events are about."""

import time
from http import HTTPStatus

from msgspec import Struct

from deviceplugin.core.names import PROGRAM, printable, timestamp
from deviceplugin.kube.client import ApiClient, ClusterError, Json, segment

_MAX_MESSAGE = 1000
_MAX_NAME_PREFIX = 200
"""An Event is named after its object, whose own name may leave no room for a suffix."""


class KubernetesEvent(Struct, frozen=True):
    """An Event that is to be sent. A tenant can read it, so its words name no other tenant."""

    involved_object: Json
    reason: str
    message: str
    type: str = "Warning"
    key: str | None = None
    """Ends the Event's name, so that it is stored once however often it is sent."""


def node_reference(name: str) -> Json:
    # Kubelet gives its name as the UID, and `kubectl describe node` looks for that.
    return {"apiVersion": "v1", "kind": "Node", "name": name, "uid": name}


def pod_reference(full_name: str | None, uid: str) -> Json:
    namespace, _, name = (full_name or "").partition("/")
    return {"apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": name, "uid": uid}


def instance_reference(namespace: str, name: str, uid: str) -> Json:
    where = {"apiVersion": "kubevirt.io/v1", "kind": "VirtualMachineInstance"}
    return where | {"namespace": namespace, "name": name, "uid": uid}


async def send(api: ApiClient, node_name: str, event: KubernetesEvent) -> None:
    """Sends the Event as coming from that node, or from none if it is "". Raises ClusterError."""
    about = event.involved_object
    prefix = about["name"][:_MAX_NAME_PREFIX].rstrip(".-") + "-"
    now = timestamp(time.time())
    body = {
        "metadata": {"name": prefix + event.key} if event.key else {"generateName": prefix},
        "involvedObject": about,
        "type": event.type,
        "reason": event.reason,
        "message": printable(event.message)[:_MAX_MESSAGE],
        "source": {"component": PROGRAM, "host": node_name},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    namespace = segment(about.get("namespace", "default"))
    try:
        await api.call("POST", f"/api/v1/namespaces/{namespace}/events", body)
    except ClusterError as error:
        was_sent_before = event.key and error.status == HTTPStatus.CONFLICT
        # A tenant's namespace may be on its way out, which must not hold the other Events up.
        may_be_leaving = error.status in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)
        if not (was_sent_before or ("namespace" in about and may_be_leaving)):
            raise
