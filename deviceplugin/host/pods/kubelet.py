"""What kubelet knows of devices and pods: its checkpoint, PodResources, and the plugins' sockets.

The checkpoint names pods by UID, and is the only place that names the pod which is starting. But it
is no API, and its format may change. PodResources is an API, and names pods by namespace and name.
"""

import time
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any

import grpc
import msgspec
from google.protobuf.message import DecodeError, Message
from msgspec import Struct

from deviceplugin.api import deviceplugin_pb2, podresources_pb2, rpc
from deviceplugin.core.names import DOMAIN
from deviceplugin.core.pods.scans import Assignment, RivalClaim
from deviceplugin.host import rights
from deviceplugin.host.io.failures import ReadFailed, check_failure
from deviceplugin.host.io.files import entries, read_all
from deviceplugin.host.io.paths import Paths, socket_prefix

LISTING_SECONDS = 5
_THROTTLED_PAUSE_SECONDS = 0.05


class CheckpointError(Exception):
    """Kubelet has no checkpoint that we understand."""


class _PodDevices(Struct, rename="pascal"):
    """An entry of the checkpoint: the devices of one resource that one container has."""

    pod: str = msgspec.field(name="PodUID")
    resource_name: str
    ids: dict[str, list[str]] | list[str] = msgspec.field(name="DeviceIDs")
    """The device IDs, either by NUMA node or as one list."""
    alloc_resp: bytes | None = None
    """The plugin's answer to Allocate, as a serialized ContainerAllocateResponse."""


class _CheckpointData(Struct, rename="pascal"):
    """The checkpoint's `Data`. Its parts stay raw, so that only those that change are parsed."""

    pod_device_entries: list[msgspec.Raw] | None
    registered_devices: msgspec.Raw = msgspec.Raw(b"null")


class _CheckpointFile(Struct, rename="pascal"):
    """The checkpoint's outermost object."""

    data: _CheckpointData


class Checkpoint(Struct, frozen=True):
    """What kubelet's checkpoint says."""

    assignments: tuple[Assignment, ...] = ()
    offered: frozenset[tuple[str, str]] = frozenset()
    """The resource and ID of each healthy device of every plugin, as of kubelet's last write."""


class Listing(Struct, frozen=True):
    """What PodResources says. It may be briefly empty or ahead of the truth, and has no UIDs.

    Each pod is given as `namespace/name`.
    """

    offered: frozenset[tuple[str, str]]
    """The resource and ID of each healthy device of every plugin."""
    pods: Mapping[tuple[str, str], str]
    """The pod that has each device, by resource and ID."""
    rival_claims: Mapping[str, RivalClaim]
    """The claim on each device that another DRA driver has prepared, by the device's CDI name."""
    names: frozenset[str]
    """Every listed pod, with or without a device."""
    contested: frozenset[str]
    """The pods that are listed with the same device as another pod.

    `pods` has only the last of them, so a device does not tell which name goes with a UID.
    """


def read_checkpoint(paths: Paths) -> Checkpoint:
    """Reads kubelet's checkpoint.

    Raises CheckpointError if there is none that we understand, and ReadFailed if it cannot be read
    just now.
    """
    try:
        return _parse(read_all(paths.checkpoint))
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        if isinstance(error, OSError):
            check_failure(error)
        raise CheckpointError(f"cannot read kubelet's checkpoint ({error})") from error


@lru_cache(maxsize=1)
def _parse(content: bytes) -> Checkpoint:
    data = msgspec.json.decode(content, type=_CheckpointFile).data
    return Checkpoint(
        assignments=tuple(_assignment(bytes(entry)) for entry in data.pod_device_entries or ()),
        offered=_offered(bytes(data.registered_devices)),
    )


@lru_cache(maxsize=1)
def _offered(content: bytes) -> frozenset[tuple[str, str]]:
    registered = msgspec.json.decode(content, type=dict[str, list[str] | None] | None) or {}
    return frozenset(
        (resource, device_id) for resource, ids in registered.items() for device_id in ids or ()
    )


@lru_cache(maxsize=1024)  # each new pod changes the file, but only one entry of it
def _assignment(content: bytes) -> Assignment:
    entry = msgspec.json.decode(content, type=_PodDevices)
    by_numa_node = entry.ids.values() if isinstance(entry.ids, dict) else [entry.ids]
    ids = frozenset(device_id for listed in by_numa_node for device_id in listed)
    return Assignment(entry.pod, entry.resource_name, ids, _granted_nodes(entry.alloc_resp or b""))


def _granted_nodes(alloc_resp: bytes) -> frozenset[str]:
    """The host paths in a stored grant, and its CDI names without their `vendor/class=`.

    Kubelet replays the grant at each start of the container, so `grants.why_stale` checks that both
    still lead to the pod's devices. The paths also tell which devices another plugin has granted.
    """
    try:
        grant = deviceplugin_pb2.ContainerAllocateResponse.FromString(alloc_resp)
    except DecodeError:
        return frozenset()  # the pod and its IDs are worth having without the nodes
    nodes = frozenset(device.host_path for device in grant.devices)
    return nodes.union(device.name.partition("=")[2] for device in grant.cdi_devices)


def list_pod_resources(paths: Paths) -> Listing | None:
    """Asks kubelet's PodResources API.

    Returns None if there is no such socket. Raises ReadFailed if kubelet does not answer on it.
    """
    if "kubelet.sock" not in entries(f"{paths.kubelet_dir}/pod-resources"):
        return None
    deadline = time.monotonic() + LISTING_SECONDS
    address = rpc.address(paths.pod_resources_socket)
    with grpc.insecure_channel(address, rpc.CHANNEL_OPTIONS) as channel:
        list_request = podresources_pb2.ListPodResourcesRequest()
        pods = _call(channel, "List", list_request, deadline).pod_resources
        allocatable_request = podresources_pb2.AllocatableResourcesRequest()
        allocatable = _call(channel, "GetAllocatableResources", allocatable_request, deadline)
    pod_by_device, contested = _pods_by_device(pods)
    return Listing(
        offered=frozenset(
            (devices.resource_name, device_id)
            for devices in allocatable.devices
            for device_id in devices.device_ids
        ),
        pods=pod_by_device,
        rival_claims=_rival_claims(pods),
        names=frozenset(_name_of(pod) for pod in pods),
        contested=contested,
    )


def _name_of(pod: Any) -> str:
    return f"{pod.namespace}/{pod.name}"


def _pods_by_device(pods: Iterable[Any]) -> tuple[dict[tuple[str, str], str], frozenset[str]]:
    """The last pod that is listed with each device, and the pods that share one with another."""
    pod_by_device: dict[tuple[str, str], str] = {}
    contested: set[str] = set()
    for pod in pods:
        name = _name_of(pod)
        for container in pod.containers:
            for devices in container.devices:
                for device_id in devices.device_ids:
                    key = devices.resource_name, device_id
                    earlier = pod_by_device.get(key, name)
                    if earlier != name:
                        contested |= {earlier, name}
                    pod_by_device[key] = name
    return pod_by_device, frozenset(contested)


def _rival_claims(pods: Iterable[Any]) -> dict[str, RivalClaim]:
    return {
        device.name: RivalClaim(_name_of(pod), resource.driver_name)
        for pod in pods
        for container in pod.containers
        for claim in container.dynamic_resources
        for resource in claim.claim_resources
        for device in resource.cdi_devices
        if not device.name.startswith(f"{DOMAIN}/")
    }


def _call(channel: grpc.Channel, method: str, request: Message, deadline: float) -> Any:
    """Calls a method of PodResources, and tries again while kubelet throttles us.

    Kubelet limits the rate of these calls, and many pods that wait to start can reach that limit.
    """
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
    """The resources among these that `serve` has a socket for.

    A command that lacks the configuration of `serve` would otherwise take our own resources for
    another plugin's. Only the sockets' names are read, so one that was left behind counts too.
    """
    sockets = entries(paths.device_plugins) if resources else []
    return {
        resource
        for resource in resources
        if any(name.startswith(socket_prefix(resource)) for name in sockets)
    }


def kubevirts_sockets(paths: Paths, resources: Collection[str]) -> dict[str, list[str]]:
    """The sockets of KubeVirt's own plugin, for each of these resources that has any.

    NVIDIA's plugin names its sockets in the same way. One that was left behind counts too.
    """
    sockets = entries(paths.device_plugins) if resources else []
    found = {}
    for resource in resources:
        for_pci = f"kubevirt-{resource.replace('/', '-')}.sock"
        for_mdevs = f"kubevirt-{resource.partition('/')[2]}.sock"  # only what follows the slash
        if names := [name for name in (for_pci, for_mdevs) if name in sockets]:
            found[resource] = [f"{paths.device_plugins}/{name}" for name in names]
    return found


def served_by_kubevirt(paths: Paths, resources: Collection[str]) -> frozenset[str]:
    """The resources among these for which a plugin listens on a socket of KubeVirt's.

    NVIDIA's plugin handles no signal, so its sockets stay until kubelet next starts.
    """
    return frozenset(
        resource
        for resource, sockets in kubevirts_sockets(paths, resources).items()
        if any(rights.listener(socket) is not None for socket in sockets)
    )
