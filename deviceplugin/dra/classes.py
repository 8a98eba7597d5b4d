"""Checks that our DeviceClasses have their `extendedResourceName`.

That field lets a pod ask for a DRA device in `limits`, with no claim. An API server on which the
feature is off drops the field without a word, so we read the classes back.
"""

import asyncio
from collections.abc import Mapping

from deviceplugin.core.names import device_class
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.kube.client import ClusterError, Json
from deviceplugin.kube.resource import ResourceApi
from deviceplugin.logs import ProblemLog
from deviceplugin.node.node import Node
from deviceplugin.tasks import first_of

_RECHECK_SECONDS = 600
_RETRY_SECONDS = 30


async def run(node: Node, cluster: ResourceApi) -> None:
    """Keeps the node informed of the extended resources that no DeviceClass serves."""
    problems = ProblemLog("our DeviceClasses have their extended resource names")
    while True:
        wanted = _extended_resources(node.state)
        try:
            classes = {name: await cluster.device_class(device_class(name)) for name in wanted}
        except ClusterError as error:
            problems.report(f"cannot read our DeviceClasses: {error}")
        else:
            unserved = _unserved(classes)
            node.set_not_extended(unserved, [name for name in unserved if classes[name] is None])
            if unserved:
                problems.report(f"no DeviceClass serves {', '.join(unserved)} in `limits`")
            else:
                problems.report(None)
        pause = _RETRY_SECONDS if problems.problem else _RECHECK_SECONDS
        await first_of(asyncio.sleep(pause), _extended_resources_changed(node, wanted))


def _unserved(classes: Mapping[str, Json | None]) -> list[str]:
    """The resources whose DeviceClass is missing, or does not have their name as extended."""
    return [
        name
        for name, stored in classes.items()
        if (stored or {}).get("spec", {}).get("extendedResourceName") != name
    ]


def _extended_resources(state: NodeState) -> list[str]:
    """The names of the resources that have `extendedResource: true`."""
    return [resource.name for resource in state.config.resources if resource.extended]


async def _extended_resources_changed(node: Node, before: list[str]) -> None:
    async for state in node.states.follow():
        if _extended_resources(state) != before:
            return
