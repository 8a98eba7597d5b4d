"""Answers the five calls of kubelet's device plugin API, for one resource.

Kubelet makes two of them when we register:

- GetDevicePluginOptions asks which of the optional calls we want.
- ListAndWatch opens a stream, on which we send the whole list of devices after each change.

It makes the other three for each container that asks for the resource:

- GetPreferredAllocation asks which of the free devices to take. `core/offers/placement/` chooses.
- Allocate asks for the container's grant, which `node/granting.py` makes. An error here, or in the
  call before, fails the pod for good.
- PreStartContainer comes before each start of the container, and is our gate. The pod waits in
  `node/handoff/gate.py` while its devices have another holder. After an error, kubelet asks again.
"""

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
from deviceplugin.core.offers import grants
from deviceplugin.core.offers.placement import choice
from deviceplugin.core.offers.placement.tree import Tree
from deviceplugin.core.reasons import Cause, Refused
from deviceplugin.core.state import availability
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.host.pods import cdi
from deviceplugin.node.node import Node
from deviceplugin.plugin import prestart
from deviceplugin.plugin.grace import GracePeriods
from deviceplugin.tasks import Latest

log = logging.getLogger(__name__)
_KUBELET_PRE_START_SECONDS = 30
"""Kubelet's deadline for PreStartContainer."""
_GATE_SECONDS = 25
"""The gate answers within this time. Past its own deadline, kubelet would not show our reason."""
_MAX_ERROR_LENGTH = 2000

_Listing = list[tuple[str, bool, int | None]]
"""Each device's ID, health and NUMA node. Plain tuples are quickest to build by the thousand."""
_UnaryMethod = Callable[[Any, rpc.Context], Awaitable[object]]


def options(is_gated: bool) -> api.DevicePluginOptions:
    """The optional calls that we want from kubelet."""
    return api.DevicePluginOptions(
        pre_start_required=is_gated, get_preferred_allocation_available=True
    )


class Servicer:
    """The DevicePlugin service of one resource, for as long as one registration lasts."""

    def __init__(self, node: Node, resource: str, is_gated: bool) -> None:
        self._node = node
        self._resource = resource
        self._is_gated = is_gated
        """Whether this registration has asked kubelet to call PreStartContainer."""
        self._trees: dict[str, Tree] = {}
        """Each resource's PCIe tree, as of the last call of GetPreferredAllocation."""
        self.streams: Latest[int | None] = Latest(None)
        """How many ListAndWatch streams are open. None until kubelet opens the first."""

    def handlers(self) -> grpc.GenericRpcHandler:
        """The five methods, in the form that a gRPC server takes."""
        unary: dict[str, _UnaryMethod] = {
            "GetDevicePluginOptions": self._get_options,
            "GetPreferredAllocation": self._get_preferred_allocation,
            "Allocate": self._allocate,
            "PreStartContainer": self._pre_start_container,
        }
        methods = {name: self._as_handler(name, method) for name, method in unary.items()}
        service = api.DESCRIPTOR.services_by_name["DevicePlugin"]
        return rpc.handlers(service, {**methods, "ListAndWatch": self._list_and_watch})

    def _as_handler(self, method_name: str, method: _UnaryMethod) -> _UnaryMethod:
        """Wraps a method so that it is timed, and so that a refusal becomes a gRPC error."""

        async def handler(request: Any, context: rpc.Context) -> object:
            try:
                with self._node.meter.timing(self._resource, method_name):
                    return await method(request, context)
            except Refused as refusal:
                code = grpc.StatusCode.FAILED_PRECONDITION
                if method_name == "Allocate" and refusal.reasons[0].cause is Cause.BAD_REQUEST:
                    code = grpc.StatusCode.INVALID_ARGUMENT
                return await context.abort(code, names.printable(str(refusal))[:_MAX_ERROR_LENGTH])

        return handler

    async def _get_options(
        self, request: api.Empty, context: rpc.Context
    ) -> api.DevicePluginOptions:
        return options(self._is_gated)

    async def _list_and_watch(
        self, request: api.Empty, context: rpc.Context
    ) -> AsyncIterator[api.ListAndWatchResponse]:
        """Sends the list of devices at once, and again whenever it has changed."""
        self._count_streams(+1)
        sent: _Listing | None = None
        message = api.ListAndWatchResponse()
        grace = GracePeriods()
        try:
            with self._node.meter.timing(self._resource, "ListAndWatch"):
                while True:
                    state = self._node.state
                    now = time.monotonic()
                    were_healthy = (device_id for device_id, healthy, _ in sent or () if healthy)
                    listing = self._listing(state, grace.covered(state, were_healthy, now))
                    if listing != sent:  # kubelet rewrites its checkpoint on every message
                        _update_message(message, sent or [], listing)
                        sent = listing
                        yield message
                    await self._node.states.replaced(state, within=grace.next_end_in(now))
        finally:
            self._count_streams(-1)

    def _count_streams(self, change: int) -> None:
        self.streams.set((self.streams.value or 0) + change)

    def _listing(self, state: NodeState, in_grace: Set[str]) -> _Listing:
        """The devices that kubelet is to see, sorted by ID.

        A device is Unhealthy if no pod could open it (`offer.reason`), or if it must not be handed
        out now (`state.withheld`). The drives `in_grace` are withheld, but stay Healthy.

        An earlier plugin's IDs that pods still have, the aliases, are listed too. The scheduler
        counts those pods against the resource, so the node would otherwise seem short of devices.
        """
        offers = state.offers_of(self._resource)
        withheld: Set[str] = state.withheld.keys() - in_grace
        if state.is_gated(self._resource) and not self._is_gated:
            # The resource needs the gate now, and kubelet will skip it until we register anew.
            withheld = offers.keys()
        listing = [
            (device_id, not offer.reason and device_id not in withheld, offer.device.numa_node)
            for device_id, offer in offers.items()
        ]
        for alias, device_ids in state.aliases_of(self._resource).items():
            offer = offers[device_ids[0]]
            reason = state.reason(offer)
            # An alias is listed only while a pod has it, so a holder is no cause for alarm.
            healthy = not reason or reason.is_about_holder
            listing.append((alias, healthy, offer.device.numa_node))
        return sorted(listing)

    async def _get_preferred_allocation(
        self, request: api.PreferredAllocationRequest, context: rpc.Context
    ) -> api.PreferredAllocationResponse:
        """Advises kubelet which devices each container should get."""
        response = api.PreferredAllocationResponse()
        for container in request.container_requests:
            try:
                chosen = await self._choose(container)
            except Exception:
                # An error would fail the pod for good; with no advice, kubelet chooses by itself.
                log.exception(
                    "cannot advise kubelet which devices of %s to take, so it chooses by itself",
                    self._resource,
                )
                chosen = []
            response.container_responses.add(deviceIDs=chosen)
        return response

    async def _choose(self, container: api.ContainerPreferredAllocationRequest) -> list[str]:
        available = list(container.available_deviceIDs)
        granted = await self._node.advice.of_the_same_pod(self._resource, available)
        usage = await self._node.advice.usage()
        state = self._node.state
        self._trees = availability.trees(state, self._trees)
        if self._resource not in self._trees:
            return []

        busy = state.busy(usage)
        taken = busy.union(usage.given)
        others = [
            availability.remaining(state, tree, taken)
            for name, tree in self._trees.items()
            if name != self._resource and name not in granted
        ]
        request = choice.PlacementRequest(
            size=container.allocation_size,
            must_include=container.must_include_deviceIDs,
            granted=list(granted.values()),
            busy=busy,
            retained=state.retained_in_shared_pools(),
        )
        own = availability.of(state, self._trees[self._resource], available)
        return choice.choose(request, own, others)

    async def _allocate(
        self, request: api.AllocateRequest, context: rpc.Context
    ) -> api.AllocateResponse:
        """Returns each container's grant: its variables, and its device nodes or CDI names."""
        batch = [list(container.devices_ids) for container in request.container_requests]
        try:
            granted = await self._node.granting.allocate(self._resource, batch)
        except Refused as refusal:
            log.warning("refused to allocate %s: %s", self._resource, refusal)
            # Kubelet shows the error on the pod, and Allocate does not say whose pod that is.
            # So the error gets each reason's public wording, which names no tenant.
            for_any_tenant = [reason.told_to(None) for reason in refusal.reasons]
            raise Refused(*for_any_tenant) from None
        responses = [self._container_response(grant) for grant in granted]
        return api.AllocateResponse(container_responses=responses)

    def _container_response(self, grant: grants.Grant) -> api.ContainerAllocateResponse:
        resource = self._node.state.pools[self._resource].resource
        response = api.ContainerAllocateResponse(envs=grant.variables)
        if resource.cdi:
            for name in grant.cdi_names:
                response.cdi_devices.add(name=f"{cdi.kind_of(resource.name)}={name}")
        else:
            for path in grant.nodes:
                response.devices.add(container_path=path, host_path=path, permissions="rwm")
        return response

    async def _pre_start_container(
        self, request: api.PreStartContainerRequest, context: rpc.Context
    ) -> api.PreStartContainerResponse:
        """Returns once the pod has passed the gate. Raises Refused if it may not start yet."""
        called_at = time.monotonic()
        their_ids = request.devices_ids
        if self._is_gated and their_ids:
            deadline = called_at + _gate_seconds(context)
            gate_request = await prestart.request(self._node, self._resource, their_ids, deadline)
            await self._node.gate.enter(gate_request, called_at, deadline)
        return api.PreStartContainerResponse()


def _gate_seconds(context: rpc.Context) -> float:
    """How long the gate may take. A caller with less time than kubelet gets the same share."""
    remaining: float | None = context.time_remaining()
    if not remaining:
        return _GATE_SECONDS
    return min(_GATE_SECONDS, remaining * _GATE_SECONDS / _KUBELET_PRE_START_SECONDS)


def _update_message(message: api.ListAndWatchResponse, old: _Listing, new: _Listing) -> None:
    """Changes a message that lists `old` so that it lists `new`.

    Building thousands of protobuf entries is slow. So an entry is copied from a template, and only
    the entries that differ are touched, unless the length has changed.
    """
    if len(old) != len(new):
        del message.devices[:]
        message.devices.extend(_template(healthy, numa_node) for _, healthy, numa_node in new)
        for entry, (device_id, _, _) in zip(message.devices, new, strict=True):
            entry.ID = device_id
        return
    # This finds the indexes at which the two differ, with no loop in Python over all the others.
    changed_indexes = compress(count(), map(ne, old, new))
    for index in changed_indexes:
        device_id, healthy, numa_node = new[index]
        message.devices[index].CopyFrom(_template(healthy, numa_node))
        message.devices[index].ID = device_id


@cache
def _template(healthy: bool, numa_node: int | None) -> api.Device:
    """An entry of the list that lacks only its ID. It is shared, so change only a copy."""
    device = api.Device(health="Healthy" if healthy else "Unhealthy")
    if numa_node is not None:
        device.topology.nodes.add(ID=numa_node)
    return device
