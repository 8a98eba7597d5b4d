"""DRA's sockets: the service, and its registration through plugins_registry/."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Iterable
from contextlib import AsyncExitStack
from typing import Any

import grpc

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
_GATE_SECONDS = 40
"""Of kubelet's 45. It retries only after a minute or more, so waiting pays."""
_POLL_SECONDS = 1


async def run(node: Node) -> None:
    cluster = ResourceApi(in_cluster(node.settings.kubeconfig), node.settings.node_name)
    claims = Claims(node, cluster)
    await first_of(
        _Driver(node, claims).run(),
        Slices(node, cluster).run(),
        claims.run(),
        classes.run(node, cluster),
    )


class _Driver:
    def __init__(self, node: Node, claims: Claims) -> None:
        self._node = node
        self._claims = claims
        self._endpoint = f"{claimfiles.plugin_directory(node.machine)}/dra.sock"
        self._registration = f"{node.machine.kubelet_dir}/plugins_registry/{DOMAIN}-reg.sock"
        self._problems = ProblemLog("the DRA driver is served again")
        self._rejected = Wakeup()

    async def run(self) -> None:
        while True:
            self._node.registrations.trying(DOMAIN)
            await self._check_on_kubelet()
            try:
                await self._serve()
            except (OSError, sockets.CannotListen) as error:
                self._problems.report(f"cannot make the DRA driver's sockets: {error}")
            await asyncio.sleep(_POLL_SECONDS)

    async def _serve(self) -> None:
        paths = self._endpoint, self._registration  # kubelet dials the first on seeing the second
        async with AsyncExitStack() as servers:
            for path, handlers in zip(paths, self._handlers(), strict=True):
                await in_thread(os.makedirs, os.path.dirname(path), exist_ok=True)
                await servers.enter_async_context(sockets.serving(path, handlers))
            servers.callback(self._node.registrations.trying, DOMAIN)
            while await in_thread(lambda: all(map(os.path.exists, paths))):
                if await self._rejected.wait(_POLL_SECONDS):
                    break
                await self._check_on_kubelet()

    async def _check_on_kubelet(self) -> None:
        """Kubelet has to call us. Its silence is our fault only if it is at work, and has not
        shown with another name that it can reach us."""
        node, registrations = self._node, self._node.registrations
        if DOMAIN in registrations.accepted:
            return
        is_away = await in_thread(rights.listener, node.machine.kubelet_socket) is None
        if is_away or node.observe().kubelet.unknown or registrations.accepted:
            registrations.waiting_for_kubelet(DOMAIN)

    def _handlers(self) -> list[list[grpc.GenericRpcHandler]]:
        calls: dict[str, Any] = {
            "NodePrepareResources": self._prepare,
            "NodeUnprepareResources": self._unprepare,
        }
        watcher = {"GetInfo": self._get_info, "NotifyRegistrationStatus": self._notify}
        plugin = dra_pb2.DESCRIPTOR.services_by_name["DRAPlugin"]
        registration = pluginregistration_pb2.DESCRIPTOR.services_by_name["Registration"]
        return [
            [rpc.handlers(plugin, calls), *health.handlers(self._node)],
            [rpc.handlers(registration, watcher)],
        ]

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
        if request.plugin_registered:
            self._problems.report(None)
            log.info("the DRA driver %s is registered with kubelet", DOMAIN)
            self._node.registrations.succeeded(DOMAIN)
            self._node.meter.registered(DOMAIN)
        else:
            self._problems.report(f"kubelet refused the DRA driver: {request.error}")
            self._node.registrations.waiting_for_kubelet(DOMAIN)  # so it can reach us
            self._rejected.set()  # only a new socket makes it ask again
        return pluginregistration_pb2.RegistrationStatusResponse()

    async def _prepare(
        self, request: dra_pb2.NodePrepareResourcesRequest, context: rpc.Context
    ) -> object:
        allowed = context.time_remaining() or float("inf")
        deadline = time.monotonic() + min(_GATE_SECONDS, allowed * _GATE_SECONDS / 45)
        work = (self._claims.prepare(claim, deadline) for claim in request.claims)
        response = dra_pb2.NodePrepareResourcesResponse()
        for claim, result in await self._each("NodePrepareResources", request.claims, work):
            if isinstance(result, str):
                response.claims[claim.uid].error = result
            else:
                response.claims[claim.uid].devices.extend(result)
        return response

    async def _unprepare(
        self, request: dra_pb2.NodeUnprepareResourcesRequest, context: rpc.Context
    ) -> object:
        work = map(self._claims.unprepare, request.claims)
        response = dra_pb2.NodeUnprepareResourcesResponse()
        for claim, error in await self._each("NodeUnprepareResources", request.claims, work):
            response.claims[claim.uid].error = error or ""
        return response

    async def _each(
        self, method: str, claims: Iterable[dra_pb2.Claim], work: Iterable[Awaitable[Any]]
    ) -> list[tuple[dra_pb2.Claim, Any]]:
        """Each claim's result, or the text of its error, which fails no other claim."""

        async def outcome(
            claim: dra_pb2.Claim, pending: Awaitable[Any]
        ) -> tuple[dra_pb2.Claim, Any]:
            try:
                with self._node.meter.timing(DOMAIN, method):
                    return claim, await pending
            except Exception as error:
                expected = isinstance(error, Refused | ClusterError)
                name = f"{claim.namespace}/{claim.name}"
                log.warning(
                    "%s failed for claim %s: %s", method, name, error, exc_info=not expected
                )
                return claim, printable(str(error) or repr(error))

        return await asyncio.gather(*map(outcome, claims, work))
