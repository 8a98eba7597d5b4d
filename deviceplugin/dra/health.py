"""The health stream, through which a pod's status shows why its device is unwell."""

import time
from collections.abc import AsyncIterator
from functools import partial

import grpc

from deviceplugin.api import drahealth_pb2, rpc
from deviceplugin.core.names import printable
from deviceplugin.dra import describe
from deviceplugin.node.node import Node

SERVICES = ("v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth")
_HEALTH_SECONDS = 10
"""Kubelet calls a device Unknown after 30 without a report."""


def handlers(node: Node) -> list[grpc.GenericRpcHandler]:
    service = drahealth_pb2.DESCRIPTOR.services_by_name["DRAResourceHealth"]
    methods = {"NodeWatchResources": partial(_watch, node)}
    return [rpc.handlers(service, methods, name) for name in SERVICES]


async def _watch(node: Node, request: object, context: rpc.Context) -> AsyncIterator[object]:
    sent, due = None, 0.0
    while True:
        state = node.state
        health = {o.device.id: state.reason(o) for _, o in describe.offers(state)}
        if health == sent and time.monotonic() < due:
            await node.states.changed(within=due - time.monotonic())
            continue
        sent, due = health, time.monotonic() + _HEALTH_SECONDS
        message = drahealth_pb2.NodeWatchResourcesResponse()
        for device_id, reason in health.items():
            message.devices.add(
                device={
                    "pool_name": node.settings.node_name,
                    "device_name": describe.device_name(device_id),
                },
                health=drahealth_pb2.UNHEALTHY if reason else drahealth_pb2.HEALTHY,
                last_updated_time=int(time.time()),
                message=printable(str(reason.told_to(None))) if reason else "",
            )
        yield message
