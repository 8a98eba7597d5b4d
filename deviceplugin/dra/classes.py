"""Checks that our DeviceClasses have their `extendedResourceName`: a server drops it unasked."""

import asyncio

from deviceplugin.core.names import device_class
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.kube.client import ClusterError
from deviceplugin.kube.resource import ResourceApi
from deviceplugin.logs import ProblemLog
from deviceplugin.node.node import Node
from deviceplugin.tasks import first_of

_RECHECK_SECONDS = 600
_RETRY_SECONDS = 30


async def run(node: Node, cluster: ResourceApi) -> None:
    problems = ProblemLog("our DeviceClasses have their extended resource names")
    while True:
        wanted = _extended(node.state)
        try:
            classes = {
                name: await cluster.device_class(device_class(name)) or {} for name in wanted
            }
            lacking = [
                n for n, c in classes.items() if c.get("spec", {}).get("extendedResourceName") != n
            ]
            node.set_not_extended(lacking)
            problems.report(
                f"no DeviceClass serves {', '.join(lacking)} in `limits`" if lacking else None
            )
        except ClusterError as error:
            problems.report(f"cannot read our DeviceClasses: {error}")
        pause = _RETRY_SECONDS if problems.problem else _RECHECK_SECONDS
        await first_of(asyncio.sleep(pause), _changed(node, wanted))


def _extended(state: NodeState) -> list[str]:
    return [resource.name for resource in state.config.resources if resource.extended]


async def _changed(node: Node, wanted: list[str]) -> None:
    async for state in node.states.follow():
        if _extended(state) != wanted:
            return
