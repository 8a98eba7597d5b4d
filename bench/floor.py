"""The floor: the least that a device plugin in Python can cost.

It loads our dependencies, lists the devices and checks nothing. The unused imports are there to
be paid for, in start-up time and memory.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from typing import Any

import click  # noqa: F401
import grpc
import psutil  # noqa: F401
import pyudev  # noqa: F401

from deviceplugin.api import deviceplugin_pb2 as api
from deviceplugin.api import rpc


async def main() -> None:
    sockets = f"{os.environ['VFIO_DP_KUBELET_DIR']}/device-plugins"
    ids = os.listdir(f"{os.environ['VFIO_DP_HOST_ROOT']}/sys/bus/pci/devices")

    async def options(request: object, context: object) -> object:
        return api.DevicePluginOptions()

    async def watch(request: object, context: object) -> AsyncIterator[object]:
        devices = [api.Device(ID=device_id, health="Healthy") for device_id in ids]
        yield api.ListAndWatchResponse(devices=devices)
        await asyncio.Future()  # never done, which keeps the stream open

    async def allocate(request: object, context: object) -> object:
        return api.AllocateResponse(container_responses=[{}])

    services = api.DESCRIPTOR.services_by_name
    # Every method needs a handler. `options` stands in for those that are never called.
    methods: dict[str, Any] = dict.fromkeys(services["DevicePlugin"].methods_by_name, options)
    methods |= {"ListAndWatch": watch, "Allocate": allocate}
    server = grpc.aio.server(handlers=[rpc.handlers(services["DevicePlugin"], methods)])
    server.add_insecure_port(rpc.address(f"{sockets}/floor.sock"))
    await server.start()
    async with grpc.aio.insecure_channel(rpc.address(f"{sockets}/kubelet.sock")) as channel:
        request = api.RegisterRequest(
            version="v1beta1", endpoint="floor.sock", resource_name="a.io/floor"
        )
        await rpc.call(channel, services["Registration"], "Register", request, timeout=15)
    await server.wait_for_termination()


asyncio.run(main())
