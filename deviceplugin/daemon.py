"""Runs `serve`: builds the node, and starts its loops and its front ends.

Every long-lived task starts from here, and if one of them ends, the process ends. A dead watcher
behind a live gRPC server would advertise stale devices for ever.

The metrics, the cluster and DRA are imported only where they are used, to keep the start quick.
"""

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
"""The bytes that Linux allows in the path of a Unix socket."""
_STOP_SECONDS = 3
"""After a signal, the tasks have this long to end before the process exits without them."""


async def serve(settings: Settings) -> None:
    """Runs the plugin until SIGTERM or SIGINT comes, or one of its tasks ends."""
    stop = asyncio.Event()
    loop = asyncio.get_running_loop()
    for signal_number in signal.SIGTERM, signal.SIGINT:
        loop.add_signal_handler(signal_number, stop.set)

    async def stopped() -> None:
        await stop.wait()
        log.info("stopping; running pods keep their devices")
        loop.call_later(_STOP_SECONDS, _exit_now)

    await first_of(stopped(), _run(settings))


def _exit_now() -> None:
    """Ends the process. Nothing that we store needs an orderly end, and a disk may hang."""
    driverreads.kill_children()
    os._exit(0)


async def _run(settings: Settings) -> None:
    """Takes the first look at the node, and then runs its loops and the front ends."""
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
        # `__main__` has turned the collector off. It need never search what the start has made.
        gc.freeze()
        gc.enable()
        host = node.state.inventory
        serves_usb = any(resource.is_usb for resource in node.state.config.resources)
        if not host.groups and not serves_usb:
            log.info("idle: %s", devicereasons.iommu_off(host))
        await first_of(_front_ends(node), node.run())


async def _front_ends(node: Node) -> None:
    """Runs the device plugin API, DRA, and with `--cluster` the publisher, until one ends."""
    optional = []
    if node.settings.cluster:
        await _preload("deviceplugin.cluster.frontend")
        from deviceplugin.cluster.frontend import Publisher

        publisher = await in_thread(Publisher, node)
        await publisher.catch_up()
        optional.append(publisher.run())
    await first_of(frontend.run(node), _dra_when_needed(node), *optional)


async def _dra_when_needed(node: Node) -> None:
    """Starts the DRA front end once a resource or a claim needs it."""
    async for state in node.states.follow():
        is_configured = any(pool.resource.api is Api.DRA for pool in state.pools.values())
        # A claim that is still in the ledger must be unprepared, even if its resource has left DRA.
        if is_configured or any(owner.claim for owner in state.usage.owners):
            break
    await _preload("deviceplugin.dra.frontend")
    from deviceplugin.dra import frontend as dra

    await dra.run(node)


async def _preload(module: str) -> None:
    """Imports a module in a thread, so that the `import` after this does not stall the loop."""
    await in_thread(__import__, module)


def _check_socket_room(directory: str) -> None:
    """Raises Refused if the paths of our sockets in this directory would be too long."""
    example = f"{directory}/{socket_prefix('')}000000.sock"  # each resource's is just as long
    if len(os.fsencode(example)) > _MAX_SOCKET_PATH:
        problem = f"a socket in {directory} would be past Linux's {_MAX_SOCKET_PATH} bytes"
        remedy = "give --kubelet-dir a shorter path to kubelet's directory, such as a symbolic link"
        raise Refused(Reason(Cause.UNSUPPORTED, problem, remedy))
