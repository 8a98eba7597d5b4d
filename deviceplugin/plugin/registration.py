"""Being a plugin: serve, register, and start over whenever kubelet may have lost us.

First start, a kubelet restart and a failure all take this one path.
"""

import asyncio
import logging
import os

import grpc

from deviceplugin.api import deviceplugin_pb2 as api
from deviceplugin.api import rpc
from deviceplugin.host import files
from deviceplugin.host.paths import socket_prefix
from deviceplugin.node.reconciler import Node
from deviceplugin.node.tasks import ProblemLog, first_of
from deviceplugin.plugin.servicer import Servicer, options

log = logging.getLogger(__name__)
_REGISTER_SECONDS = 15
"""Inside Register, kubelet may spend 10 dialling us."""
_RETRY_SECONDS = 0.25
_STREAM_SECONDS = 1.25
_POLL_SECONDS = 1


class Registration:
    def __init__(self, node: Node, name: str, is_gated: bool) -> None:
        self._node = node
        self._name, self._is_gated = name, is_gated
        self._problems = ProblemLog(f"{name} reaches kubelet again")
        self._silences = 0

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            began = loop.time()
            if kubelet := _identity(self._node.machine.kubelet_socket):
                await self._attempt(kubelet)
                await asyncio.sleep(began + _RETRY_SECONDS - loop.time())
            else:
                self._complain(f"{self._node.machine.kubelet_socket} does not exist")
                await self._node.sockets.changed(within=_POLL_SECONDS)

    def _complain(self, problem: str) -> None:
        self._problems.report(f"{self._name} is waiting for kubelet: {problem}")

    async def _attempt(self, kubelet: object) -> None:
        # A new name each time: kubelet can go on refusing a path that it thinks is connected.
        endpoint = f"{socket_prefix(self._name)}{os.urandom(3).hex()}.sock"
        path = f"{self._node.machine.device_plugins}/{endpoint}"
        servicer = Servicer(self._node, self._name, self._is_gated)
        server = grpc.aio.server(handlers=[servicer.handlers()])
        try:
            server.add_insecure_port(rpc.address(path))
        except RuntimeError:
            self._complain(f"cannot make a socket in {self._node.machine.device_plugins}")
            await asyncio.sleep(_POLL_SECONDS)
            return
        try:
            await server.start()
            why = await first_of(self._disturbance(path, kubelet), self._serve(endpoint, servicer))
            if self._name in self._node.registered:
                log.info("%s will register again: %s", self._name, why)
        finally:
            self._node.registered.discard(self._name)
            # Before any new registration: when an old stream ends, kubelet drops the newest client.
            await server.stop(None)
            files.remove(path)

    async def _disturbance(self, path: str, kubelet: object) -> str:
        while True:
            if _identity(path) is None:
                return "its socket was removed"
            if _identity(self._node.machine.kubelet_socket) != kubelet:
                return "kubelet.sock was replaced"
            await self._node.sockets.changed(within=_POLL_SECONDS)

    async def _serve(self, endpoint: str, servicer: Servicer) -> str:
        name = self._name
        if not await self._register(endpoint):
            await asyncio.sleep(_POLL_SECONDS)
            return "kubelet refused"
        if servicer.streams.value is None:
            # After a few silences allow longer: a starved kubelet would never be quick enough.
            await servicer.streams.changed(_STREAM_SECONDS * min(max(self._silences - 1, 1), 10))
        if servicer.streams.value is None:
            self._silences += 1
            self._complain("it accepted the registration, but asked for no devices")
            return "no stream came"

        self._silences = 0
        self._problems.report(None)
        log.info("%s is registered with kubelet", name, extra={"resource": name})
        self._node.registered.add(name)
        self._node.meter.registered(name)
        while servicer.streams.value:
            await servicer.streams.changed()
        return "kubelet ended the stream"

    async def _register(self, endpoint: str) -> bool:
        request = api.RegisterRequest(
            version="v1beta1",
            endpoint=endpoint,
            resource_name=self._name,
            options=options(self._is_gated),
        )
        service = api.DESCRIPTOR.services_by_name["Registration"]
        address = rpc.address(self._node.machine.kubelet_socket)
        self._node.registering(self._name)
        while True:
            try:
                async with grpc.aio.insecure_channel(address, rpc.CHANNEL_OPTIONS) as channel:
                    await rpc.call(channel, service, "Register", request, _REGISTER_SECONDS)
                return True
            except grpc.aio.AioRpcError as error:
                if error.code() is not grpc.StatusCode.UNAVAILABLE:
                    details = (error.details() or "").replace(endpoint, "our socket")
                    self._complain(f"Register failed: {details}")
                    return False
            self._complain("nothing listens on its socket")
            await asyncio.sleep(_RETRY_SECONDS)


def _identity(path: str) -> object:
    """A new kubelet.sock can have the old one's inode number."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
