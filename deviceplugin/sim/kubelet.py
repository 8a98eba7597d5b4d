"""Kubelet's device manager and PodResources API, on real sockets, with its known habits."""

import base64
import json
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import Message

from deviceplugin.api import deviceplugin_pb2 as api
from deviceplugin.api import podresources_pb2, rpc

_PLUGIN = api.DESCRIPTOR.services_by_name["DevicePlugin"]


class Plugin:
    """Kubelet's connection to one registered resource."""

    def __init__(self, socket: Path) -> None:
        self.socket = socket
        self.channel = grpc.insecure_channel(rpc.address(str(socket)), rpc.CHANNEL_OPTIONS)
        self.options = self.call("GetDevicePluginOptions", api.Empty())
        self.lists: list[api.ListAndWatchResponse] = []
        self.listed_at: list[float] = []
        self.connected = True

    def call(self, method: str, request: Message, timeout: float | None = 30) -> Any:
        return rpc.call(self.channel, _PLUGIN, method, request, timeout)

    @property
    def health(self) -> dict[str, bool]:
        devices = self.lists[-1].devices if self.lists else ()
        return {device.ID: device.health == "Healthy" for device in devices}

    def allocate(self, *batch: Iterable[str]) -> list[api.ContainerAllocateResponse]:
        requests = [api.ContainerAllocateRequest(devices_ids=ids) for ids in batch]
        return list(
            self.call(
                "Allocate", api.AllocateRequest(container_requests=requests)
            ).container_responses
        )

    def prefer(
        self, size: int, available: Iterable[str], must_include: Iterable[str] = ()
    ) -> list[str]:
        request = api.PreferredAllocationRequest()
        request.container_requests.add(
            available_deviceIDs=available, must_include_deviceIDs=must_include, allocation_size=size
        )
        return list(self.call("GetPreferredAllocation", request).container_responses[0].deviceIDs)

    def pre_start(self, device_ids: Iterable[str], timeout: float = 30) -> None:
        if self.options.pre_start_required:
            self.call(
                "PreStartContainer", api.PreStartContainerRequest(devices_ids=device_ids), timeout
            )


class Kubelet:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.checkpoint = directory / "device-plugins/kubelet_internal_checkpoint"
        self.plugins: dict[str, Plugin] = {}
        self.registrations: list[str] = []
        self.watches = True
        """False: it accepts a registration, and then never asks for devices."""
        self.others: Mapping[str, list[str]] = {}
        """The healthy IDs of other plugins, by resource."""
        self.claims: Mapping[str, tuple[str, str]] = {}
        """By the name of a pod of another DRA driver: that driver, and a CDI name."""
        self._checkpointing = True
        self._entries: list[dict[str, Any]] = []
        self._pods: dict[str, str] = {}
        self._servers: list[grpc.Server] = []
        self._lock = threading.RLock()

    def start(self, *, wipe: bool = True) -> None:
        sockets = self.checkpoint.parent
        for directory in sockets, self.directory / "pod-resources":
            directory.mkdir(parents=True, exist_ok=True)
        for socket in sockets.glob("*.sock") if wipe else ():
            socket.unlink(missing_ok=True)
        self._save()
        self._serve(
            self.directory / "pod-resources/kubelet.sock",
            rpc.handlers(
                podresources_pb2.DESCRIPTOR.services_by_name["PodResourcesLister"],
                {"List": self._list_pods, "GetAllocatableResources": self._list_allocatable},
            ),
        )
        registration = api.DESCRIPTOR.services_by_name["Registration"]
        self._serve(
            sockets / "kubelet.sock", rpc.handlers(registration, {"Register": self._register})
        )

    def stop(self) -> None:
        while self._servers:
            self._servers.pop().stop(None).wait()
        with self._lock:
            plugins, self.plugins = self.plugins, {}
        for plugin in plugins.values():
            plugin.channel.close()

    def health(self, resource: str) -> dict[str, bool] | None:
        """None until the resource's first list, and again once its stream has ended."""
        plugin = self.plugins.get(resource)
        return plugin.health if plugin and plugin.connected and plugin.lists else None

    def admit(
        self, uid: str, name: str, wanted: Mapping[str, Sequence[str]]
    ) -> list[api.ContainerAllocateResponse]:
        """Allocate for a pod, resource by resource."""
        granted = []
        for resource, device_ids in wanted.items():
            granted += self.plugins[resource].allocate(device_ids)
            self.record(uid, name, resource, device_ids, granted[-1])
        return granted

    def record(
        self, uid: str, name: str, resource: str, device_ids: Sequence[str], grant: Message
    ) -> None:
        entry = {
            "PodUID": uid,
            "ContainerName": "main",
            "ResourceName": resource,
            "DeviceIDs": {"-1": list(device_ids)},
            "AllocResp": base64.b64encode(grant.SerializeToString()).decode(),
        }
        with self._lock:
            self._pods[uid] = name
            self._entries = [*(e for e in self._entries if e["PodUID"] in self._pods), entry]
            self._save()

    def delete(self, uid: str) -> None:
        """The pod leaves the API. The checkpoint keeps it until the next allocation."""
        with self._lock:
            self._pods.pop(uid, None)

    def stop_checkpointing(self, last_text: str) -> None:
        """As a kubelet with another format would look to us."""
        with self._lock:
            self._checkpointing = False
            self.checkpoint.write_text(last_text)

    def resume_checkpointing(self) -> None:
        with self._lock:
            self._checkpointing = True
            self._save()

    def forget_deleted(self) -> None:
        """As when any other pod is allocated a device."""
        with self._lock:
            self._entries = [entry for entry in self._entries if entry["PodUID"] in self._pods]
            self._save()

    def _serve(self, socket: Path, handlers: grpc.GenericRpcHandler) -> None:
        server = grpc.server(ThreadPoolExecutor(8), [handlers])
        server.add_insecure_port(rpc.address(str(socket)))
        server.start()
        self._servers.append(server)

    def _register(self, request: api.RegisterRequest, context: rpc.Context) -> api.Empty:
        if request.version != "v1beta1":
            context.abort(grpc.StatusCode.UNKNOWN, "unsupported version")
        try:
            plugin = Plugin(self.checkpoint.parent / request.endpoint)
        except grpc.RpcError:
            context.abort(grpc.StatusCode.UNKNOWN, "failed to dial device plugin")
        watches = self.watches
        with self._lock:
            self.plugins[request.resource_name] = plugin
            self.registrations.append(request.resource_name)
        if watches:
            threading.Thread(target=self._watch, args=[plugin], daemon=True).start()
        return api.Empty()

    def _watch(self, plugin: Plugin) -> None:
        with suppress(grpc.RpcError, ValueError):  # ValueError: the channel is closed already
            for message in plugin.call("ListAndWatch", api.Empty(), timeout=None):
                plugin.listed_at.append(time.monotonic())
                plugin.lists.append(message)
                self._save()
        plugin.connected = False
        plugin.channel.close()

    def _healthy(self) -> dict[str, list[str]]:
        with self._lock:
            live = {name: plugin for name, plugin in self.plugins.items() if plugin.connected}
        ours = {name: [i for i, ok in each.health.items() if ok] for name, each in live.items()}
        return {**self.others, **ours}

    def _save(self) -> None:
        with self._lock, suppress(FileNotFoundError):
            if not self._checkpointing:
                return
            data = {"PodDeviceEntries": self._entries or None, "RegisteredDevices": self._healthy()}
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
            for uid, name in self._pods.items():
                namespace, _, short = name.rpartition("/")
                pod = response.pod_resources.add(name=short, namespace=namespace or "default")
                container = pod.containers.add()
                for entry in self._entries:
                    if entry["PodUID"] == uid:
                        ids = entry["DeviceIDs"]["-1"]
                        container.devices.add(resource_name=entry["ResourceName"], device_ids=ids)
        return response

    def _list_allocatable(self, request: object, context: rpc.Context) -> Message:
        response = podresources_pb2.AllocatableResourcesResponse()
        for resource, device_ids in self._healthy().items():
            response.devices.add(resource_name=resource, device_ids=device_ids)
        return response
