"""The health stream, through which a pod's status shows why its device is unwell."""

import time
from collections.abc import AsyncIterator, Mapping
from functools import partial

import grpc

from deviceplugin.api import drahealth_pb2, rpc
from deviceplugin.core.names import printable
from deviceplugin.core.reasons import Reason
from deviceplugin.dra import describe
from deviceplugin.node.node import Node

SERVICES = ("v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth")
"""The names of the one service. Kubelet 1.34 to 1.36 knows only the second."""
_REPEAT_SECONDS = 10
"""How often an unchanged report is repeated. After 30 seconds without one, kubelet calls the
devices Unknown."""


def handlers(node: Node) -> list[grpc.GenericRpcHandler]:
    """The gRPC handlers of the health service, under each of its names."""
    service = drahealth_pb2.DESCRIPTOR.services_by_name["DRAResourceHealth"]
    methods = {"NodeWatchResources": partial(_watch, node)}
    return [rpc.handlers(service, methods, name) for name in SERVICES]


async def _watch(node: Node, request: object, context: rpc.Context) -> AsyncIterator[object]:
    """Streams the health of all DRA devices: at each change, and whenever a repeat is due."""
    last_sent = None
    repeat_at = 0.0
    while True:
        state = node.state
        reasons = {offer.device.id: state.reason(offer) for _, offer in describe.offers(state)}
        if reasons == last_sent and time.monotonic() < repeat_at:
            await node.states.changed(within=repeat_at - time.monotonic())
            continue
        last_sent = reasons
        repeat_at = time.monotonic() + _REPEAT_SECONDS
        yield _report(node.settings.node_name, reasons)


def _report(node_name: str, reasons: Mapping[str, Reason | None]) -> object:
    """A message of the stream. `reasons` says for each device why it is unhealthy, if it is."""
    message = drahealth_pb2.NodeWatchResourcesResponse()
    for device_id, reason in reasons.items():
        message.devices.add(
            device={"pool_name": node_name, "device_name": describe.device_name(device_id)},
            health=drahealth_pb2.UNHEALTHY if reason else drahealth_pb2.HEALTHY,
            last_updated_time=int(time.time()),
            message=printable(str(reason.told_to(None))) if reason else "",
        )
    return message
