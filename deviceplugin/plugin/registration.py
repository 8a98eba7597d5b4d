"""Keeps one resource registered with kubelet, and starts over whenever kubelet may have lost us.

One attempt goes like this:

1. We serve the resource on a new socket in kubelet's directory.
2. We call Register on kubelet.sock, and name that socket.
3. Kubelet dials it and opens a ListAndWatch stream. Only now do we count as registered.

The attempt ends when a step fails, the stream ends, our socket is removed or kubelet.sock is
replaced. Kubelet never dials again by itself, so the next attempt follows. The first start, a
restart of kubelet and a failure all take this one path.

While the resource is not registered, a clock runs in `node.registrations`. If it runs too long, the
liveness probe fails and we are restarted. `trying` starts the clock unless it is running, and
`waiting_for_kubelet` sets it back, after a failure that a restart of ours would not mend.
"""

import asyncio
import logging
import os
from typing import NamedTuple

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
"""The deadline of Register. Inside that call, kubelet may spend 10 seconds dialling us."""
_RETRY_SECONDS = 0.25
"""Neither an attempt nor a call of Register is repeated sooner than this."""
_STREAM_SECONDS = 1.25
"""How long kubelet has, at first, to open its stream after Register."""
_MAX_STREAM_FACTOR = 10
"""The wait for the stream grows to no more than this many times `_STREAM_SECONDS`."""
_POLL_SECONDS = 1
"""The time between two looks at the sockets when no event comes, and the pause after a failure."""


class _SocketStamp(NamedTuple):
    """Tells a socket file from its successor, which can have the same inode number."""

    inode: int
    modified_ns: int


class Registration:
    """The attempts to register one resource, one after another."""

    def __init__(self, node: Node, resource: str, is_gated: bool) -> None:
        self._node = node
        self._resource = resource
        self._is_gated = is_gated
        self._registrations = node.registrations
        self._problems = ProblemLog(f"{resource} reaches kubelet again")
        self._missed_streams = 0
        """How often kubelet has accepted Register and opened no stream, since it last did."""

    async def run(self) -> None:
        """Keeps the resource registered, until it is cancelled."""
        self._registrations.trying(self._resource)
        try:
            while True:
                await self._attempt_or_wait()
        finally:
            self._registrations.withdrawn(self._resource)

    async def _attempt_or_wait(self) -> None:
        """Makes one attempt if kubelet.sock exists, and otherwise waits a while for it."""
        loop = asyncio.get_running_loop()
        began = loop.time()
        kubelet_socket = self._node.machine.kubelet_socket
        last_event = self._node.events.sockets.value
        if kubelet := await in_thread(_stamp, kubelet_socket):
            await self._attempt(kubelet)
            await asyncio.sleep(began + _RETRY_SECONDS - loop.time())
        else:
            self._registrations.waiting_for_kubelet(self._resource)
            self._complain(f"{kubelet_socket} does not exist")
            await self._node.events.sockets.replaced(last_event, within=_POLL_SECONDS)

    async def _attempt(self, kubelet: _SocketStamp) -> None:
        """Serves and registers, and returns once the registration is lost or has failed.

        The server has stopped by then. That has to come before the next attempt: when an old
        stream ends, older kubelets drop the newest client.
        """
        directory = self._node.machine.device_plugins
        # A new name each time: kubelet can go on refusing a path that it thinks is connected.
        endpoint = f"{socket_prefix(self._resource)}{os.urandom(3).hex()}.sock"
        path = f"{directory}/{endpoint}"
        servicer = Servicer(self._node, self._resource, self._is_gated)
        try:
            async with sockets.serving(path, [servicer.handlers()]):
                try:
                    why_ended = await first_of(
                        self._watch_sockets(path, kubelet),
                        self._register_and_stay(endpoint, servicer),
                    )
                    if self._resource in self._registrations.accepted:
                        log.info("%s will register again: %s", self._resource, why_ended)
                finally:
                    self._registrations.trying(self._resource)
        except sockets.CannotListen:
            self._complain(f"cannot make a socket in {directory}")
            await asyncio.sleep(_POLL_SECONDS)

    async def _watch_sockets(self, our_socket: str, kubelet: _SocketStamp) -> str:
        """Waits until our socket or kubelet's is lost, and says which, for the log."""

        def what_is_lost() -> str | None:
            if _stamp(our_socket) is None:
                return "its socket was removed"
            if _stamp(self._node.machine.kubelet_socket) != kubelet:
                return "kubelet.sock was replaced"
            return None

        while True:
            last_event = self._node.events.sockets.value
            if loss := await in_thread(what_is_lost):
                return loss
            await self._node.events.sockets.replaced(last_event, within=_POLL_SECONDS)

    async def _register_and_stay(self, endpoint: str, servicer: Servicer) -> str:
        """Registers, and waits while kubelet keeps a stream open. Says why it ends, for the log."""
        resource = self._resource
        if not await self._register(endpoint):
            await asyncio.sleep(_POLL_SECONDS)
            return "kubelet refused"
        if not await self._wait_for_stream(servicer):
            self._missed_streams += 1
            self._complain("it accepted the registration, but asked for no devices")
            return "no stream came"

        self._missed_streams = 0
        self._problems.report(None)
        self._registrations.succeeded(resource)
        self._node.meter.registered(resource)
        log.info("%s is registered with kubelet", resource, extra={"resource": resource})
        while servicer.streams.value:
            await servicer.streams.changed()
        return "kubelet ended the stream"

    async def _wait_for_stream(self, servicer: Servicer) -> bool:
        """Gives kubelet a while to call ListAndWatch, and says whether it has."""
        if servicer.streams.value is None:
            # After a few misses allow longer: a starved kubelet would never be quick enough.
            factor = min(max(self._missed_streams - 1, 1), _MAX_STREAM_FACTOR)
            await servicer.streams.changed(within=_STREAM_SECONDS * factor)
        return servicer.streams.value is not None

    async def _register(self, endpoint: str) -> bool:
        """Calls Register until it reaches kubelet, and says whether kubelet has accepted."""
        request = api.RegisterRequest(
            version="v1beta1",
            endpoint=endpoint,
            resource_name=self._resource,
            options=options(self._is_gated),
        )
        service = api.DESCRIPTOR.services_by_name["Registration"]
        address = rpc.address(self._node.machine.kubelet_socket)
        self._node.allocations.registering(self._resource)
        while True:
            try:
                async with grpc.aio.insecure_channel(address, rpc.CHANNEL_OPTIONS) as channel:
                    await rpc.call(channel, service, "Register", request, _REGISTER_SECONDS)
                return True
            except grpc.aio.AioRpcError as error:
                if error.code() is not grpc.StatusCode.UNAVAILABLE:
                    self._report_failure(error, endpoint)
                    return False
            self._complain("nothing listens on its socket")
            # gRPC also says UNAVAILABLE when it is we who cannot connect, so check without it.
            if await in_thread(rights.listener, self._node.machine.kubelet_socket) is None:
                self._registrations.waiting_for_kubelet(self._resource)
            await asyncio.sleep(_RETRY_SECONDS)

    def _report_failure(self, error: grpc.aio.AioRpcError, endpoint: str) -> None:
        """Logs a Register that has failed, and sets the clock back if no restart would help."""
        # The socket's name is new each time, and would make the same problem look new to the log.
        details = (error.details() or "").replace(endpoint, "our socket")
        self._complain(f"Register failed: {details}")
        kubelet_hangs = error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
        # If kubelet has accepted other resources, it is this name that it minds. DOMAIN is the DRA
        # driver, which registers in another way.
        accepted_resources = self._registrations.accepted - {DOMAIN}
        if kubelet_hangs or accepted_resources:
            self._registrations.waiting_for_kubelet(self._resource)

    def _complain(self, problem: str) -> None:
        self._problems.report(f"{self._resource} is waiting for kubelet: {problem}")


def _stamp(path: str) -> _SocketStamp | None:
    """The stamp of the socket at this path, or None if there is none."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return _SocketStamp(status.st_ino, status.st_mtime_ns)
