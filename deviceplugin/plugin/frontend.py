"""Keeps one registration running for each resource. A change to one disturbs no other."""

import asyncio
import re
from contextlib import suppress

from deviceplugin.host import rights
from deviceplugin.host.io import files
from deviceplugin.host.io.failures import ReadFailed
from deviceplugin.host.io.threads import in_thread
from deviceplugin.node.node import Node
from deviceplugin.plugin.registration import Registration

_OUR_SOCKET = re.compile(r"vfio-[0-9a-f]{8}-[0-9a-f]{6}\.sock")
"""The names that `Registration` gives its sockets."""


async def run(node: Node) -> None:
    """Serves the device plugin API for the node's resources, until it is cancelled.

    The daemon always runs this, even while there is no resource to register.
    """
    await in_thread(_remove_dead_sockets, node.machine.device_plugins)
    running: dict[tuple[str, bool], asyncio.Task[None]] = {}
    async with asyncio.TaskGroup() as group:
        async for state in node.states.follow():
            # Kubelet asks only once whether it should call the gate. So that answer is part of the
            # key, and a resource registers anew when it changes.
            wanted = {(resource, state.is_gated(resource)) for resource in state.registrations()}
            dropped = [running.pop(key) for key in running.keys() - wanted]
            if dropped:
                for task in dropped:
                    task.cancel()
                await asyncio.wait(dropped)
            for resource, is_gated in wanted - running.keys():
                registration = Registration(node, resource, is_gated)
                running[resource, is_gated] = group.create_task(registration.run())


def _remove_dead_sockets(directory: str) -> None:
    """Removes the sockets that a killed instance has left. They do no harm if they have to stay."""
    with suppress(OSError, ReadFailed):
        for name in files.entries(directory):
            path = f"{directory}/{name}"
            if _OUR_SOCKET.fullmatch(name) and rights.listener(path) is None:
                files.remove(path)
