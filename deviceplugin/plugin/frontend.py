"""Keeps one registration running for each resource, and disturbs none of the others."""

import asyncio
import re
from contextlib import suppress

from deviceplugin.host import rights
from deviceplugin.host.io import files
from deviceplugin.host.io.failures import ReadFailed
from deviceplugin.host.io.threads import in_thread
from deviceplugin.node.node import Node
from deviceplugin.plugin.registration import Registration


async def run(node: Node) -> None:
    await in_thread(_remove_dead_sockets, node.machine.device_plugins)
    running: dict[tuple[str, bool], asyncio.Task[None]] = {}
    async with asyncio.TaskGroup() as group:
        async for state in node.states.follow():
            # Kubelet asks only once whether it should call the gate.
            wanted = {(name, state.is_gated(name)) for name in state.registrations()}
            if dropped := [running.pop(key) for key in running.keys() - wanted]:
                for task in dropped:
                    task.cancel()
                await asyncio.wait(dropped)
            for key in wanted - running.keys():
                running[key] = group.create_task(Registration(node, *key).run())


def _remove_dead_sockets(directory: str) -> None:
    """A killed instance leaves them behind. They do no harm if they have to stay."""
    with suppress(OSError, ReadFailed):
        for name in files.entries(directory):
            ours = re.fullmatch(r"vfio-[0-9a-f]{8}-[0-9a-f]{6}\.sock", name)
            if ours and rights.listener(f"{directory}/{name}") is None:
                files.remove(f"{directory}/{name}")
