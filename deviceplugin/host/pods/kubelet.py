"""What kubelet knows: its checkpoint, and the PodResources API."""

import time
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

import grpc
import msgspec
from google.protobuf.message import DecodeError, Message
from msgspec import Struct

from deviceplugin.api import deviceplugin_pb2, podresources_pb2, rpc
from deviceplugin.core.names import DOMAIN
from deviceplugin.core.pods.scans import Assignment, RivalClaim
from deviceplugin.host.io.failures import ReadFailed, check_failure
from deviceplugin.host.io.files import entries, read_all
from deviceplugin.host.io.paths import Paths, socket_prefix

LISTING_SECONDS = 5
_THROTTLED_PAUSE_SECONDS = 0.05


class CheckpointError(Exception):
    """Kubelet has no checkpoint that we understand."""


class _PodDevices(Struct, rename="pascal"):
    pod: str = msgspec.field(name="PodUID")
    resource_name: str
    ids: dict[str, list[str]] | list[str] = msgspec.field(name="DeviceIDs")
    alloc_resp: bytes | None = None


class _Data(Struct, rename="pascal"):
    pod_device_entries: list[msgspec.Raw] | None
    registered_devices: msgspec.Raw = msgspec.Raw(b"null")


class _File(Struct, rename="pascal"):
    data: _Data


class Checkpoint(Struct, frozen=True):
    assignments: tuple[Assignment, ...] = ()
    offered: frozenset[tuple[str, str]] = frozenset()
    """As in `Listing`, but only as of kubelet's last write."""


class Listing(Struct, frozen=True):
    """PodResources. It may be briefly empty, or ahead of the truth, and has no UIDs."""

    offered: frozenset[tuple[str, str]]
    """Each healthy device of every plugin: resource and ID."""
    pods: Mapping[tuple[str, str], str]
    """By resource and ID: `namespace/name`."""
    rival_claims: Mapping[str, RivalClaim]
    """By the CDI name of each device that another DRA driver has prepared."""
    names: frozenset[str]
    """Every listed pod, with or without a device."""
    contested: frozenset[str]
    """The pods that are listed with a device which another is listed with too."""


def read_checkpoint(paths: Paths) -> Checkpoint:
    """The only place that names the pod which is starting. It is no API, and may change.

    Raises ReadFailed if it cannot be read just now.
    """
    try:
        return _parse(read_all(paths.checkpoint))
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        if isinstance(error, OSError):
            check_failure(error)
        raise CheckpointError(f"cannot read kubelet's checkpoint ({error})") from error


@lru_cache(maxsize=1)
def _parse(content: bytes) -> Checkpoint:
    data = msgspec.json.decode(content, type=_File).data
    entries = map(bytes, data.pod_device_entries or ())
    return Checkpoint(tuple(map(_assignment, entries)), _offered(bytes(data.registered_devices)))


@lru_cache(maxsize=1)
def _offered(content: bytes) -> frozenset[tuple[str, str]]:
    registered = msgspec.json.decode(content, type=dict[str, list[str] | None] | None) or {}
    return frozenset((resource, i) for resource, ids in registered.items() for i in ids or ())


@lru_cache(maxsize=1024)  # each new pod changes the file, but only one entry of it
def _assignment(content: bytes) -> Assignment:
    entry = msgspec.json.decode(content, type=_PodDevices)
    by_numa_node = entry.ids.values() if isinstance(entry.ids, dict) else [entry.ids]
    try:
        grant = deviceplugin_pb2.ContainerAllocateResponse.FromString(entry.alloc_resp or b"")
        nodes = frozenset(device.host_path for device in grant.devices)
        nodes = nodes.union(device.name.partition("=")[2] for device in grant.cdi_devices)
    except DecodeError:
        nodes = frozenset()  # the pod and its IDs are worth having without it
    return Assignment(entry.pod, entry.resource_name, frozenset().union(*by_numa_node), nodes)


def list_pod_resources(paths: Paths) -> Listing | None:
    """None if there is no such socket. Raises ReadFailed if kubelet does not answer on it."""
    if "kubelet.sock" not in entries(f"{paths.kubelet_dir}/pod-resources"):
        return None
    api, deadline = podresources_pb2, time.monotonic() + LISTING_SECONDS
    with grpc.insecure_channel(
        rpc.address(paths.pod_resources_socket), rpc.CHANNEL_OPTIONS
    ) as channel:
        pods = _call(channel, "List", api.ListPodResourcesRequest(), deadline)
        request = api.AllocatableResourcesRequest()
        offered = _call(channel, "GetAllocatableResources", request, deadline).devices
    listed = [
        ((each.resource_name, device_id), f"{pod.namespace}/{pod.name}")
        for pod in pods.pod_resources
        for container in pod.containers
        for each in container.devices
        for device_id in each.device_ids
    ]
    by_device = dict(listed)
    return Listing(
        frozenset((each.resource_name, i) for each in offered for i in each.device_ids),
        by_device,
        {
            device.name: RivalClaim(f"{pod.namespace}/{pod.name}", each.driver_name)
            for pod in pods.pod_resources
            for container in pod.containers
            for claim in container.dynamic_resources
            for each in claim.claim_resources
            for device in each.cdi_devices
            if not device.name.startswith(f"{DOMAIN}/")
        },
        frozenset(f"{pod.namespace}/{pod.name}" for pod in pods.pod_resources),
        frozenset(n for key, pod in listed if by_device[key] != pod for n in (pod, by_device[key])),
    )


def _call(channel: grpc.Channel, method: str, request: Message, deadline: float) -> Any:
    """Kubelet limits the rate of these calls, which many pods at the gate can reach."""
    service = podresources_pb2.DESCRIPTOR.services_by_name["PodResourcesLister"]
    while True:
        try:
            return rpc.call(channel, service, method, request, deadline - time.monotonic())
        except grpc.RpcError as error:
            if error.code() is not grpc.StatusCode.RESOURCE_EXHAUSTED:
                problem = f"kubelet's PodResources API does not answer: {error.code().name}"
                raise ReadFailed(problem) from error
        time.sleep(_THROTTLED_PAUSE_SECONDS)


def served_by_us(paths: Paths, resources: set[str]) -> set[str]:
    """Going by the sockets, so that a command without the daemon's configuration knows too."""
    sockets = entries(paths.device_plugins) if resources else []
    return {r for r in resources if any(name.startswith(socket_prefix(r)) for name in sockets)}


def served_by_kubevirt(paths: Paths, resources: Collection[str]) -> frozenset[str]:
    """Its socket for PCI devices has the whole name, and that for mdevs only the last part."""
    sockets = entries(paths.device_plugins) if resources else []
    return frozenset(
        resource
        for resource in resources
        for name in (resource.replace("/", "-"), resource.partition("/")[2])
        if f"kubevirt-{name}.sock" in sockets
    )
