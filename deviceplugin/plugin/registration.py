"""Being a plugin: serve, register, and start over whenever kubelet may have lost us.

First start, a kubelet restart and a failure all take this one path.
"""

import asyncio
import logging
import os

import grpc

from deviceplugin.api import deviceplugin_pb2 as api
from deviceplugin.api import rpc
from deviceplugin.core.names import DOMAIN
from deviceplugin.host import rights
from deviceplugin.host.io.paths import socket_prefix
from deviceplugin.host.io.threads import in_thread
from deviceplugin.logs import ProblemLog
from deviceplugin.node import sockets
from deviceplugin.node.node import Node
from deviceplugin.plugin.servicer import Servicer, options
from deviceplugin.tasks import first_of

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
        self._registrations = node.registrations

    async def run(self) -> None:
        self._registrations.trying(self._name)
        try:
            while True:
                await self._attempt_or_wait()
        finally:
            self._registrations.withdrawn(self._name)

    async def _attempt_or_wait(self) -> None:
        loop, socket = asyncio.get_running_loop(), self._node.machine.kubelet_socket
        began, news = loop.time(), self._node.events.sockets.value
        if kubelet := await in_thread(_identity, socket):
            await self._attempt(kubelet)
            await asyncio.sleep(began + _RETRY_SECONDS - loop.time())
        else:
            self._registrations.waiting_for_kubelet(self._name)
            self._complain(f"{socket} does not exist")
            await self._node.events.sockets.replaced(news, within=_POLL_SECONDS)

    def _complain(self, problem: str) -> None:
        self._problems.report(f"{self._name} is waiting for kubelet: {problem}")

    async def _attempt(self, kubelet: object) -> None:
        """One attempt, whose server has stopped on return. That has to come before the next one:
        when an old stream ends, kubelet drops the newest client."""
        # A new name each time: kubelet can go on refusing a path that it thinks is connected.
        endpoint = f"{socket_prefix(self._name)}{os.urandom(3).hex()}.sock"
        path = f"{self._node.machine.device_plugins}/{endpoint}"
        servicer = Servicer(self._node, self._name, self._is_gated)
        try:
            async with sockets.serving(path, [servicer.handlers()]):
                try:
                    why = await first_of(
                        self._disturbance(path, kubelet), self._serve(endpoint, servicer)
                    )
                    if self._name in self._registrations.accepted:
                        log.info("%s will register again: %s", self._name, why)
                finally:
                    self._registrations.trying(self._name)
        except sockets.CannotListen:
            self._complain(f"cannot make a socket in {self._node.machine.device_plugins}")
            await asyncio.sleep(_POLL_SECONDS)

    async def _disturbance(self, path: str, kubelet: object) -> str:
        def look() -> str | None:
            if _identity(path) is None:
                return "its socket was removed"
            is_same = _identity(self._node.machine.kubelet_socket) == kubelet
            return None if is_same else "kubelet.sock was replaced"

        while True:
            news = self._node.events.sockets.value
            if disturbance := await in_thread(look):
                return disturbance
            await self._node.events.sockets.replaced(news, within=_POLL_SECONDS)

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
        self._registrations.succeeded(name)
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
        self._node.allocations.registering(self._name)
        while True:
            try:
                async with grpc.aio.insecure_channel(address, rpc.CHANNEL_OPTIONS) as channel:
                    await rpc.call(channel, service, "Register", request, _REGISTER_SECONDS)
                return True
            except grpc.aio.AioRpcError as error:
                if error.code() is not grpc.StatusCode.UNAVAILABLE:
                    details = (error.details() or "").replace(endpoint, "our socket")
                    self._complain(f"Register failed: {details}")
                    # Either kubelet hangs, or it has accepted other names and so minds this one.
                    is_silent = error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
                    if is_silent or self._registrations.accepted - {DOMAIN}:
                        self._registrations.waiting_for_kubelet(self._name)
                    return False
            self._complain("nothing listens on its socket")
            # gRPC says the same when it is we who cannot connect.
            if await in_thread(rights.listener, self._node.machine.kubelet_socket) is None:
                self._registrations.waiting_for_kubelet(self._name)
            await asyncio.sleep(_RETRY_SECONDS)


def _identity(path: str) -> object:
    """A new kubelet.sock can have the old one's inode number."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
