"""The demo's kubelet, with pods, a checkpoint, the PodResources API and kubelet's known habits."""

import base64
import json
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import Message

from deviceplugin.api import deviceplugin_pb2 as api
from deviceplugin.api import podresources_pb2, rpc
from deviceplugin.sim.kubelet import DemoKubelet, DemoPlugin

_POD_RESOURCES = podresources_pb2.DESCRIPTOR.services_by_name["PodResourcesLister"]
_NO_NUMA_NODE = "-1"
"""The checkpoint groups a container's device IDs by NUMA node. Here they all go under this key."""


class Plugin(DemoPlugin):
    """Kubelet's connection to the plugin of one resource, with all the calls that kubelet makes."""

    def __init__(self, socket: Path, after_list: Callable[[], None]) -> None:
        super().__init__(socket)
        self.options = self.call("GetDevicePluginOptions", api.Empty())
        self.listed_at: list[float] = []
        """When each of `lists` came, by `time.monotonic`."""
        self._after_list = after_list

    def receive(self, devices: api.ListAndWatchResponse) -> None:
        # The time comes first, so that a thread which sees the list finds its time too.
        self.listed_at.append(time.monotonic())
        super().receive(devices)
        self._after_list()

    def prefer(
        self, size: int, available: Iterable[str], must_include: Iterable[str] = ()
    ) -> list[str]:
        """Calls GetPreferredAllocation for one container, and returns the plugin's choice."""
        request = api.PreferredAllocationRequest()
        request.container_requests.add(
            available_deviceIDs=available, must_include_deviceIDs=must_include, allocation_size=size
        )
        return list(self.call("GetPreferredAllocation", request).container_responses[0].deviceIDs)

    def pre_start(self, device_ids: Iterable[str], timeout: float = 30) -> None:
        """Calls PreStartContainer, which is the gate, if the plugin has asked for that call."""
        if self.options.pre_start_required:
            request = api.PreStartContainerRequest(devices_ids=device_ids)
            self.call("PreStartContainer", request, timeout)


class Kubelet(DemoKubelet):
    """A kubelet that also admits pods, and tells of them in its checkpoint and in PodResources."""

    plugins: Mapping[str, Plugin]

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self.checkpoint = self._socket_directory / "kubelet_internal_checkpoint"
        self.registrations: list[str] = []
        """The resource of each accepted registration, the oldest first."""
        self.watches = True
        """If False, kubelet accepts a registration and then never asks for devices."""
        self.others: Mapping[str, list[str]] = {}
        """The healthy IDs of other plugins, by resource."""
        self.claims: Mapping[str, tuple[str, str]] = {}
        """The pods of other DRA drivers, by name. Each has its driver and its device's CDI name."""
        self._is_checkpointing = True
        self._entries: list[dict[str, Any]] = []
        """The checkpoint's PodDeviceEntries."""
        self._pod_names: dict[str, str] = {}
        """The name of each pod that has not been deleted, by its UID."""

    def start(self, *, wipe: bool = True) -> None:
        """Starts to serve. With `wipe`, it first deletes the plugins' sockets, as kubelet does."""
        self._socket_directory.mkdir(parents=True, exist_ok=True)
        if wipe:
            for socket in self._socket_directory.glob("*.sock"):
                socket.unlink(missing_ok=True)
        self._save_checkpoint()
        methods = {"List": self._list_pods, "GetAllocatableResources": self._list_allocatable}
        handlers = rpc.handlers(_POD_RESOURCES, methods)
        self._serve(self.directory / "pod-resources/kubelet.sock", handlers)
        super().start()

    def admit(
        self, uid: str, name: str, wanted: Mapping[str, Sequence[str]]
    ) -> list[api.ContainerAllocateResponse]:
        """Allocates the wanted devices to a pod, resource by resource, and returns the grants."""
        grants = []
        for resource, device_ids in wanted.items():
            (grant,) = self.plugins[resource].allocate(device_ids)
            self.record(uid, name, resource, device_ids, grant)
            grants.append(grant)
        return grants

    def record(
        self, uid: str, name: str, resource: str, device_ids: Sequence[str], grant: Message
    ) -> None:
        """Enters a pod's devices in the checkpoint and in PodResources, without calling a plugin.

        `name` is `namespace/name`, or the name alone for a pod in `default`.
        """
        entry = {
            "PodUID": uid,
            "ContainerName": "main",
            "ResourceName": resource,
            "DeviceIDs": {_NO_NUMA_NODE: list(device_ids)},
            "AllocResp": base64.b64encode(grant.SerializeToString()).decode(),
        }
        with self._lock:
            self._pod_names[uid] = name
            self._entries.append(entry)
            self.forget_deleted()

    def delete(self, uid: str) -> None:
        """Takes a pod out of PodResources. The checkpoint keeps it until the next allocation."""
        with self._lock:
            self._pod_names.pop(uid, None)

    def forget_deleted(self) -> None:
        """Saves the checkpoint without the deleted pods, as kubelet does at any allocation."""
        with self._lock:
            self._entries = [entry for entry in self._entries if entry["PodUID"] in self._pod_names]
            self._save_checkpoint()

    def stop_checkpointing(self, last_text: str) -> None:
        """Leaves this text in the checkpoint, for instance to play a kubelet of another format."""
        with self._lock:
            self._is_checkpointing = False
            self.checkpoint.write_text(last_text)

    def resume_checkpointing(self) -> None:
        with self._lock:
            self._is_checkpointing = True
            self._save_checkpoint()

    def _register(self, request: api.RegisterRequest, context: rpc.Context) -> api.Empty:
        if request.version != "v1beta1":
            context.abort(grpc.StatusCode.UNKNOWN, "unsupported version")
        try:
            plugin = Plugin(self._socket_directory / request.endpoint, self._save_checkpoint)
        except grpc.RpcError:
            context.abort(grpc.StatusCode.UNKNOWN, "failed to dial device plugin")
        # A test may change `watches` as soon as it sees this registration, so read it before.
        watches = self.watches
        with self._lock:
            self._add_plugin(request.resource_name, plugin)
            self.registrations.append(request.resource_name)
        if watches:
            self._start_watching(plugin)
        return api.Empty()

    def _healthy_ids(self) -> dict[str, list[str]]:
        """The healthy devices of the other plugins and of the connected ones, by resource."""
        healthy = dict(self.others)
        for resource, plugin in self.plugins.items():
            if plugin.connected:
                healthy[resource] = [device_id for device_id, ok in plugin.health.items() if ok]
        return healthy

    def _save_checkpoint(self) -> None:
        # A list can still come in after the directory has been removed.
        with self._lock, suppress(FileNotFoundError):
            if not self._is_checkpointing:
                return
            data = {
                "PodDeviceEntries": self._entries or None,
                "RegisteredDevices": self._healthy_ids(),
            }
            temporary = self.checkpoint.with_name(".checkpoint")
            temporary.write_text(json.dumps({"Data": data, "Checksum": 0}))
            temporary.rename(self.checkpoint)

    def _list_pods(self, request: object, context: rpc.Context) -> Message:
        response = podresources_pb2.ListPodResourcesResponse()
        for name, (driver, cdi_name) in self.claims.items():
            pod = response.pod_resources.add(name=name, namespace="default")
            claimed = pod.containers.add().dynamic_resources.add().claim_resources
            claimed.add(driver_name=driver, cdi_devices=[{"name": cdi_name}])
        with self._lock:
            for uid, full_name in self._pod_names.items():
                namespace, _, name = full_name.rpartition("/")
                pod = response.pod_resources.add(name=name, namespace=namespace or "default")
                container = pod.containers.add()
                for entry in self._entries:
                    if entry["PodUID"] == uid:
                        ids = entry["DeviceIDs"][_NO_NUMA_NODE]
                        container.devices.add(resource_name=entry["ResourceName"], device_ids=ids)
        return response

    def _list_allocatable(self, request: object, context: rpc.Context) -> Message:
        response = podresources_pb2.AllocatableResourcesResponse()
        for resource, device_ids in self._healthy_ids().items():
            response.devices.add(resource_name=resource, device_ids=device_ids)
        return response
