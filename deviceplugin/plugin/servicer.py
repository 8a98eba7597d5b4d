"""The five calls of kubelet's device plugin API, for one resource."""

import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Set
from functools import cache
from itertools import compress, count
from operator import ne
from typing import Any

import grpc

from deviceplugin.api import deviceplugin_pb2 as api
from deviceplugin.api import rpc
from deviceplugin.core import names
from deviceplugin.core.offers import grants, placement
from deviceplugin.core.offers.pools import Pool
from deviceplugin.core.reasons import Cause, Refused
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.node.node import Node
from deviceplugin.plugin import prestart
from deviceplugin.plugin.grace import GracePeriods
from deviceplugin.tasks import Latest

log = logging.getLogger(__name__)
_GATE_SECONDS = 25
"""Kubelet gives up after 30, and would then show none of our words."""

_Listed = list[tuple[str, bool, int | None]]
"""Each device's ID, whether it is healthy, and its NUMA node."""


def options(is_gated: bool) -> api.DevicePluginOptions:
    return api.DevicePluginOptions(
        pre_start_required=is_gated, get_preferred_allocation_available=True
    )


class Servicer:
    def __init__(self, node: Node, name: str, is_gated: bool) -> None:
        self._node = node
        self._name = name
        self._options = options(is_gated)
        self._tree: tuple[Pool, placement.Tree] | None = None
        self.streams: Latest[int | None] = Latest(None)
        """How many ListAndWatch streams are open; None before the first."""

    def handlers(self) -> grpc.GenericRpcHandler:
        unary: dict[str, Callable[[Any, rpc.Context], Awaitable[object]]] = {
            "GetDevicePluginOptions": self._get_options,
            "GetPreferredAllocation": self._get_preferred_allocation,
            "Allocate": self._allocate,
            "PreStartContainer": self._pre_start_container,
        }
        methods = {name: self._answering(name, method) for name, method in unary.items()}
        service = api.DESCRIPTOR.services_by_name["DevicePlugin"]
        return rpc.handlers(service, {**methods, "ListAndWatch": self._list_and_watch})

    def _answering(
        self, name: str, method: Callable[[Any, rpc.Context], Awaitable[object]]
    ) -> Callable[[Any, rpc.Context], Awaitable[object]]:
        async def answer(request: Any, context: rpc.Context) -> object:
            try:
                with self._node.meter.timing(self._name, name):
                    return await method(request, context)
            except Refused as refusal:
                bad = refusal.reasons[0].cause is Cause.BAD_REQUEST and name == "Allocate"
                code = (
                    grpc.StatusCode.INVALID_ARGUMENT if bad else grpc.StatusCode.FAILED_PRECONDITION
                )
                return await context.abort(code, names.printable(str(refusal))[:2000])

        return answer

    async def _get_options(self, request: api.Empty, context: rpc.Context) -> object:
        return self._options

    async def _list_and_watch(
        self, request: api.Empty, context: rpc.Context
    ) -> AsyncIterator[object]:
        self._count_streams(1)
        sent: _Listed | None = None
        message, grace = api.ListAndWatchResponse(), GracePeriods()
        try:
            with self._node.meter.timing(self._name, "ListAndWatch"):
                while True:
                    state, now = self._node.state, time.monotonic()
                    were_healthy = (i for i, healthy, _ in sent or () if healthy)
                    listed = self._listed(state, grace.covered(state, were_healthy, now))
                    if listed != sent:  # kubelet rewrites its checkpoint on every message
                        _update(message, sent or [], sent := listed)
                        yield message
                    await self._node.states.replaced(state, grace.next_end_in(now))
        finally:
            self._count_streams(-1)

    def _count_streams(self, change: int) -> None:
        self.streams.set((self.streams.value or 0) + change)

    def _listed(self, state: NodeState, in_grace: Set[str]) -> _Listed:
        offers = state.offers_of(self._name)
        withheld: Set[str] = state.withheld.keys() - in_grace
        if state.is_gated(self._name) and not self._options.pre_start_required:
            withheld = offers.keys()  # until we have registered anew, and kubelet calls the gate
        listed = [
            (i, not (o.reason or i in withheld), o.device.numa_node) for i, o in offers.items()
        ]
        for alias, (device_id, *_) in state.aliases_of(self._name).items():
            reason = state.reason(offers[device_id])
            listed.append(
                (alias, not reason or reason.is_about_holder, offers[device_id].device.numa_node)
            )
        return sorted(listed)

    async def _get_preferred_allocation(
        self, request: api.PreferredAllocationRequest, context: rpc.Context
    ) -> object:
        response = api.PreferredAllocationResponse()
        for wanted in request.container_requests:
            try:
                chosen = self._prefer(wanted)
            except Exception:
                # An error would fail the pod for good; with no advice, kubelet chooses by itself.
                log.exception(
                    "cannot advise kubelet which devices of %s to take, so it chooses by itself",
                    self._name,
                )
                chosen = []
            response.container_responses.add(deviceIDs=chosen)
        return response

    def _prefer(self, wanted: api.ContainerPreferredAllocationRequest) -> list[str]:
        state = self._node.state
        if not (pool := state.pools.get(self._name)):
            return []
        if self._tree is None or self._tree[0] is not pool:
            self._tree = pool, placement.Tree(pool, state.inventory)
        return self._tree[1].choose(
            placement.PlacementRequest(
                wanted.allocation_size,
                wanted.available_deviceIDs,
                wanted.must_include_deviceIDs,
                self._node.allocations.of_the_same_pod(self._name),
                state.busy(),
            )
        )

    async def _allocate(self, request: api.AllocateRequest, context: rpc.Context) -> object:
        batch = [list(container.devices_ids) for container in request.container_requests]
        try:
            responses = list(
                map(self._answer_one, await self._node.granting.allocate(self._name, batch))
            )
        except Refused as refusal:
            log.warning("refused to allocate %s: %s", self._name, refusal)
            raise Refused(*(reason.told_to(None) for reason in refusal.reasons)) from None
        return api.AllocateResponse(container_responses=responses)

    def _answer_one(self, grant: grants.Grant) -> api.ContainerAllocateResponse:
        resource = self._node.state.pools[self._name].resource
        response = api.ContainerAllocateResponse(envs=grant.variables)
        if resource.cdi:
            for name in grant.cdi_names:
                response.cdi_devices.add(name=f"{resource.name}={name}")
        else:
            for node in grant.nodes:
                response.devices.add(container_path=node, host_path=node, permissions="rwm")
        return response

    async def _pre_start_container(
        self, request: api.PreStartContainerRequest, context: rpc.Context
    ) -> object:
        called = time.monotonic()
        if self._options.pre_start_required and request.devices_ids:
            allowed = context.time_remaining() or float("inf")
            deadline = called + min(_GATE_SECONDS, allowed * _GATE_SECONDS / 30)
            asked = await prestart.request(self._node, self._name, request.devices_ids, deadline)
            await self._node.gate.enter(asked, called, deadline)
        return api.PreStartContainerResponse()


def _update(message: api.ListAndWatchResponse, before: _Listed, now: _Listed) -> None:
    """From copies of a few finished entries, which is far quicker than to build each one."""
    if len(before) != len(now):
        del message.devices[:]
        message.devices.extend(_entry(healthy, numa_node) for _, healthy, numa_node in now)
        for device, (device_id, _, _) in zip(message.devices, now, strict=True):
            device.ID = device_id
        return
    for index in compress(count(), map(ne, before, now)):
        device_id, healthy, numa_node = now[index]
        message.devices[index].CopyFrom(_entry(healthy, numa_node))
        message.devices[index].ID = device_id


@cache
def _entry(healthy: bool, numa_node: int | None) -> api.Device:
    device = api.Device(health="Healthy" if healthy else "Unhealthy")
    if numa_node is not None:
        device.topology.nodes.add(ID=numa_node)
    return device
