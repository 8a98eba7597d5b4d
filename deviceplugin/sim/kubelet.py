"""A stand-in for kubelet's device manager, which speaks to plugins over real sockets."""

import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import Message

from deviceplugin.api import deviceplugin_pb2 as api
from deviceplugin.api import rpc

_DEVICE_PLUGIN = api.DESCRIPTOR.services_by_name["DevicePlugin"]
_REGISTRATION = api.DESCRIPTOR.services_by_name["Registration"]


class DemoPlugin:
    """Kubelet's connection to the plugin of one resource."""

    def __init__(self, socket: Path) -> None:
        self.socket = socket
        self.channel = grpc.insecure_channel(rpc.address(str(socket)), rpc.CHANNEL_OPTIONS)
        self.lists: list[api.ListAndWatchResponse] = []
        """Every list of devices that the plugin has sent, the oldest first."""
        self.connected = True
        """False once the stream of lists has ended."""

    def call(self, method: str, request: Message, timeout: float | None = 30) -> Any:
        """Calls a method of the DevicePlugin service."""
        return rpc.call(self.channel, _DEVICE_PLUGIN, method, request, timeout)

    def receive(self, devices: api.ListAndWatchResponse) -> None:
        """Takes in one list from the plugin's stream."""
        self.lists.append(devices)

    @property
    def health(self) -> dict[str, bool]:
        """Whether each device of the latest list is Healthy, by its ID."""
        devices = self.lists[-1].devices if self.lists else ()
        return {device.ID: device.health == "Healthy" for device in devices}

    def allocate(self, *containers: Iterable[str]) -> list[api.ContainerAllocateResponse]:
        """Calls Allocate once, with each container's device IDs. Returns each container's grant."""
        requests = [api.ContainerAllocateRequest(devices_ids=ids) for ids in containers]
        response = self.call("Allocate", api.AllocateRequest(container_requests=requests))
        return list(response.container_responses)


class DemoKubelet:
    """A kubelet that accepts registrations, and follows each plugin's list of devices."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.plugins: Mapping[str, DemoPlugin] = {}
        """The newest connection of each resource.

        The mapping is replaced and never changed, so any thread may read it without the lock.
        """
        self._socket_directory = directory / "device-plugins"
        self._servers: list[grpc.Server] = []
        self._lock = threading.RLock()

    def start(self) -> None:
        handlers = rpc.handlers(_REGISTRATION, {"Register": self._register})
        self._serve(self._socket_directory / "kubelet.sock", handlers)

    def stop(self) -> None:
        while self._servers:
            self._servers.pop().stop(grace=None).wait()
        with self._lock:
            plugins = self.plugins
            self.plugins = {}
        for plugin in plugins.values():
            plugin.channel.close()

    def health(self, resource: str) -> dict[str, bool] | None:
        """Whether each device of the resource is Healthy, by its ID.

        None until the resource's first list, and again once its stream has ended.
        """
        plugin = self.plugins.get(resource)
        if plugin and plugin.connected and plugin.lists:
            return plugin.health
        return None

    def _serve(self, socket: Path, handlers: grpc.GenericRpcHandler) -> None:
        socket.parent.mkdir(parents=True, exist_ok=True)
        server = grpc.server(ThreadPoolExecutor(8), [handlers])
        server.add_insecure_port(rpc.address(str(socket)))
        server.start()
        self._servers.append(server)

    def _register(self, request: api.RegisterRequest, context: rpc.Context) -> api.Empty:
        plugin = DemoPlugin(self._socket_directory / request.endpoint)
        self._add_plugin(request.resource_name, plugin)
        self._start_watching(plugin)
        return api.Empty()

    def _add_plugin(self, resource: str, plugin: DemoPlugin) -> None:
        with self._lock:
            self.plugins = {**self.plugins, resource: plugin}

    def _start_watching(self, plugin: DemoPlugin) -> None:
        threading.Thread(target=self._watch, args=[plugin], daemon=True).start()

    def _watch(self, plugin: DemoPlugin) -> None:
        """Follows the plugin's ListAndWatch stream until that ends."""
        with suppress(grpc.RpcError, ValueError):  # ValueError: the channel is closed already
            for devices in plugin.call("ListAndWatch", api.Empty(), timeout=None):
                plugin.receive(devices)
        plugin.connected = False
        plugin.channel.close()
