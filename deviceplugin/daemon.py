"""`serve`: the wiring. Every long-lived task starts here, and if one ends, the process ends."""

import asyncio
import gc
import logging
import os
import signal
from contextlib import ExitStack

from deviceplugin import __version__
from deviceplugin.core.devices import devicereasons
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.selection.resources import Api
from deviceplugin.host.io import driverreads
from deviceplugin.host.io.paths import socket_prefix
from deviceplugin.host.io.threads import in_thread
from deviceplugin.look.settings import Settings
from deviceplugin.node import sockets
from deviceplugin.node.node import Node
from deviceplugin.plugin import frontend
from deviceplugin.tasks import first_of

log = logging.getLogger(__name__)
_MAX_SOCKET_PATH = 107
_STOP_SECONDS = 3


async def serve(settings: Settings) -> None:
    stop = asyncio.Event()
    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    async def stopped() -> None:
        await stop.wait()
        log.info("stopping; running pods keep their devices")
        asyncio.get_running_loop().call_later(_STOP_SECONDS, _exit_now)

    await first_of(stopped(), _run(settings))


def _exit_now() -> None:
    """Nothing that we store needs an orderly end, so a disk that hangs must not delay ours."""
    driverreads.kill_children()
    os._exit(0)


async def _run(settings: Settings) -> None:
    _check_socket_room(settings.machine.device_plugins)
    node = await in_thread(Node, settings)  # which reads the configuration
    await in_thread(node.lock_instance)
    log.info("vfio-device-plugin %s is starting on %s", __version__, settings.node_name)
    with ExitStack() as stack:
        stack.enter_context(sockets.grpc_kept_running())
        if settings.metrics_address:
            from deviceplugin.metrics import server

            stack.enter_context(server.serving(node, settings.metrics_address))
        await node.start()
        gc.freeze()
        gc.enable()
        if not (node.state.inventory.groups or any(r.is_usb for r in node.state.config.resources)):
            log.info("idle: %s", devicereasons.iommu_off(node.state.inventory))
        await first_of(_front_ends(node), node.run())


async def _front_ends(node: Node) -> None:
    others = []
    if node.settings.cluster:
        await in_thread(__import__, "deviceplugin.cluster.frontend")
        from deviceplugin.cluster.frontend import Publisher

        publisher = await in_thread(Publisher, node)
        await publisher.catch_up()
        others.append(publisher.run())
    await first_of(frontend.run(node), _dra_when_needed(node), *others)


async def _dra_when_needed(node: Node) -> None:
    # A claim that is still on record must be unprepared, even if its resource has left DRA.
    async for state in node.states.follow():
        asked = any(pool.resource.api is Api.DRA for pool in state.pools.values())
        if asked or any(owner.claim for owner in state.usage.owners):
            break
    await in_thread(__import__, "deviceplugin.dra.frontend")
    from deviceplugin.dra import frontend as dra

    await dra.run(node)


def _check_socket_room(directory: str) -> None:
    if len(os.fsencode(f"{directory}/{socket_prefix('')}000000.sock")) > _MAX_SOCKET_PATH:
        problem = f"a socket in {directory} would be past Linux's {_MAX_SOCKET_PATH} bytes"
        raise Refused(Reason(Cause.UNSUPPORTED, problem, "give --kubelet-dir a shorter path to it"))
