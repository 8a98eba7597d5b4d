"""The DRA driver's two sockets: its service, and its registration with kubelet.

Unlike a device plugin, a DRA driver does not call kubelet to register. It puts a socket into
`plugins_registry/`, which kubelet watches. Kubelet calls GetInfo there to learn where the service
is, and then NotifyRegistrationStatus to say whether it has accepted the driver.
"""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable
from contextlib import AsyncExitStack
from typing import Any, TypeVar

import grpc
from msgspec import Struct

from deviceplugin.api import dra_pb2, pluginregistration_pb2, rpc
from deviceplugin.core.names import DOMAIN, printable
from deviceplugin.core.reasons import Refused
from deviceplugin.dra import claimfiles, classes, health
from deviceplugin.dra.claims import Claims
from deviceplugin.dra.slices import Slices
from deviceplugin.host import rights
from deviceplugin.host.io.threads import in_thread
from deviceplugin.kube.client import ClusterError, in_cluster
from deviceplugin.kube.resource import ResourceApi
from deviceplugin.logs import ProblemLog
from deviceplugin.node import sockets
from deviceplugin.node.node import Node
from deviceplugin.tasks import Wakeup, first_of

log = logging.getLogger(__name__)

_KUBELET_TIMEOUT_SECONDS = 45
"""How long kubelet waits for the answer to a Prepare."""
_GATE_SECONDS = 40
"""How long a pod may wait at the gate. Kubelet retries only after a minute or more, so it pays to
use most of the call's time."""
_POLL_SECONDS = 1

_T = TypeVar("_T")


class _ClaimFailure(Struct, frozen=True):
    """The outcome for a claim that could not be prepared or unprepared."""

    message: str


async def run(node: Node) -> None:
    """Runs all the parts of the DRA front end, until one of them raises.

    `serve` starts this once a resource uses DRA, or the ledger has a claim. Missing credentials or
    an unreachable API server do not end it: the parts report that, and try again.
    """
    cluster = ResourceApi(in_cluster(node.settings.kubeconfig), node.settings.node_name)
    claims = Claims(node, cluster)
    await first_of(
        _Driver(node, claims).run(),
        Slices(node, cluster).run(),
        claims.run(),
        classes.run(node, cluster),
    )


class _Driver:
    """Serves both sockets, and answers kubelet's calls on them."""

    def __init__(self, node: Node, claims: Claims) -> None:
        self._node = node
        self._claims = claims
        self._endpoint = f"{claimfiles.plugin_directory(node.machine)}/dra.sock"
        self._registration = f"{node.machine.kubelet_dir}/plugins_registry/{DOMAIN}-reg.sock"
        self._problems = ProblemLog("the DRA driver is served again")
        self._rejected = Wakeup()

    async def run(self) -> None:
        """Serves for ever. Makes the sockets anew if one vanishes, or if kubelet rejects us."""
        while True:
            self._node.registrations.trying(DOMAIN)
            await self._check_on_kubelet()
            try:
                await self._serve()
            except (OSError, sockets.CannotListen) as error:
                self._problems.report(f"cannot make the DRA driver's sockets: {error}")
            await asyncio.sleep(_POLL_SECONDS)

    async def _serve(self) -> None:
        """An attempt at serving. Returns when a socket is gone, or kubelet has rejected us."""
        # The service comes first, since kubelet dials it as soon as it sees the registration.
        handlers_by_socket = {
            self._endpoint: self._service_handlers(),
            self._registration: self._registration_handlers(),
        }
        async with AsyncExitStack() as servers:
            for path, handlers in handlers_by_socket.items():
                await in_thread(os.makedirs, os.path.dirname(path), exist_ok=True)
                await servers.enter_async_context(sockets.serving(path, handlers))
            servers.callback(self._node.registrations.trying, DOMAIN)
            while await in_thread(self._sockets_exist):
                if await self._rejected.wait(_POLL_SECONDS):
                    break
                await self._check_on_kubelet()

    def _sockets_exist(self) -> bool:
        return os.path.exists(self._endpoint) and os.path.exists(self._registration)

    async def _check_on_kubelet(self) -> None:
        """Keeps the driver from counting as stuck while kubelet's silence is not our fault.

        We cannot call kubelet, and have to wait for its call. Its silence is our fault only if it
        is at work, and has not shown that it can reach us by accepting another of our names.
        """
        node, registrations = self._node, self._node.registrations
        if DOMAIN in registrations.accepted:
            return
        is_away = await in_thread(rights.listener, node.machine.kubelet_socket) is None
        if is_away or node.observe().kubelet.unknown or registrations.accepted:
            registrations.waiting_for_kubelet(DOMAIN)

    def _service_handlers(self) -> list[grpc.GenericRpcHandler]:
        service = dra_pb2.DESCRIPTOR.services_by_name["DRAPlugin"]
        methods: dict[str, Any] = {
            "NodePrepareResources": self._prepare,
            "NodeUnprepareResources": self._unprepare,
        }
        return [rpc.handlers(service, methods), *health.handlers(self._node)]

    def _registration_handlers(self) -> list[grpc.GenericRpcHandler]:
        service = pluginregistration_pb2.DESCRIPTOR.services_by_name["Registration"]
        methods = {"GetInfo": self._get_info, "NotifyRegistrationStatus": self._notify}
        return [rpc.handlers(service, methods)]

    async def _get_info(self, request: object, context: rpc.Context) -> object:
        return pluginregistration_pb2.PluginInfo(
            type="DRAPlugin",
            name=DOMAIN,
            endpoint=self._endpoint,
            supported_versions=["v1.DRAPlugin", *health.SERVICES],
        )

    async def _notify(
        self, request: pluginregistration_pb2.RegistrationStatus, context: rpc.Context
    ) -> object:
        """Takes kubelet's word on whether it has accepted the driver."""
        if request.plugin_registered:
            self._problems.report(None)
            self._node.registrations.succeeded(DOMAIN)
            self._node.meter.registered(DOMAIN)
            log.info("the DRA driver %s is registered with kubelet", DOMAIN)
        else:
            self._problems.report(f"kubelet refused the DRA driver: {request.error}")
            self._node.registrations.waiting_for_kubelet(DOMAIN)  # it has shown it can reach us
            self._rejected.set()  # only a new socket makes kubelet ask again
        return pluginregistration_pb2.RegistrationStatusResponse()

    async def _prepare(
        self, request: dra_pb2.NodePrepareResourcesRequest, context: rpc.Context
    ) -> object:
        deadline = _gate_deadline(context)
        work = (
            self._outcome("NodePrepareResources", claim, self._claims.prepare(claim, deadline))
            for claim in request.claims
        )
        outcomes = await asyncio.gather(*work)
        response = dra_pb2.NodePrepareResourcesResponse()
        for claim, outcome in zip(request.claims, outcomes, strict=True):
            if isinstance(outcome, _ClaimFailure):
                response.claims[claim.uid].error = outcome.message
            else:
                response.claims[claim.uid].devices.extend(outcome)
        return response

    async def _unprepare(
        self, request: dra_pb2.NodeUnprepareResourcesRequest, context: rpc.Context
    ) -> object:
        work = (
            self._outcome("NodeUnprepareResources", claim, self._claims.unprepare(claim))
            for claim in request.claims
        )
        outcomes = await asyncio.gather(*work)
        response = dra_pb2.NodeUnprepareResourcesResponse()
        for claim, outcome in zip(request.claims, outcomes, strict=True):
            # Kubelet needs an entry for every claim, and setting an empty error makes one.
            error = outcome.message if isinstance(outcome, _ClaimFailure) else ""
            response.claims[claim.uid].error = error
        return response

    async def _outcome(
        self, method: str, claim: dra_pb2.Claim, work: Awaitable[_T]
    ) -> _T | _ClaimFailure:
        """Awaits the work on one claim. A failure is returned, so that it fails no other claim."""
        try:
            with self._node.meter.timing(DOMAIN, method):
                return await work
        except Exception as error:
            is_expected = isinstance(error, Refused | ClusterError)
            name = f"{claim.namespace}/{claim.name}"
            log.warning("%s failed for claim %s: %s", method, name, error, exc_info=not is_expected)
            return _ClaimFailure(printable(str(error) or repr(error)))


def _gate_deadline(context: rpc.Context) -> float:
    """When the gate has to give up. Of a call with less time than usual, it gets the same share."""
    allowed = context.time_remaining() or float("inf")
    share = allowed * _GATE_SECONDS / _KUBELET_TIMEOUT_SECONDS
    return time.monotonic() + min(_GATE_SECONDS, share)
