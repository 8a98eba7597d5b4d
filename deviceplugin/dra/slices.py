"""Keeps this node's ResourceSlices equal to the healthy devices. A starting kubelet wipes them."""

import asyncio
import logging
import time

from deviceplugin.core.devices.device import Device
from deviceplugin.core.names import DOMAIN, address_order
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.dra import describe
from deviceplugin.host.devices import pciids
from deviceplugin.host.io.threads import in_thread
from deviceplugin.kube.client import Backoff, ClusterError, Json
from deviceplugin.kube.resource import GROUP_VERSION, ResourceApi
from deviceplugin.logs import ProblemLog
from deviceplugin.node.node import Node
from deviceplugin.tasks import first_of

log = logging.getLogger(__name__)
_DEVICES_PER_SLICE = 128
_SETTLED_SECONDS = 60

_Offered = list[tuple[str, Device, str | None]]


class Slices:
    def __init__(self, node: Node, cluster: ResourceApi) -> None:
        self._node = node
        self._cluster = cluster
        self._name = node.settings.node_name
        self._problems = ProblemLog("ResourceSlices are published again")
        self._generation = 0
        self._written: tuple[object, object] = None, None
        """What we last sent, and what the server made of it."""

    async def run(self) -> None:
        backoff, before, settled_at = Backoff(), None, 0.0
        while True:
            offered = _offered(self._node.state)
            try:
                stored, version = await self._cluster.slices()
                if await self._write(await in_thread(self._pages, offered), stored):
                    # Where the same had to be written again, something else keeps changing it.
                    await (backoff.pause() if offered == before else asyncio.sleep(0.1))
                    before, settled_at = offered, time.monotonic() + _SETTLED_SECONDS
                    continue
                self._problems.report(None)
                await first_of(
                    self._cluster.slices_changed(version), self._devices_changed(offered)
                )
                if time.monotonic() > settled_at:
                    backoff.reset()
                    before = None
            except ClusterError as error:
                self._problems.report(f"cannot publish ResourceSlices: {error}")
                settled_at = time.monotonic() + _SETTLED_SECONDS
                await backoff.pause(error)

    async def _devices_changed(self, offered: _Offered) -> None:
        async for state in self._node.states.follow():
            if _offered(state) != offered:
                return

    def _pages(self, offered: _Offered) -> list[list[Json]]:
        models = pciids.names(self._node.machine, (device.pci_id for _, device, _ in offered))
        devices = [
            {
                "name": describe.device_name(device.id),
                "attributes": describe.attributes(
                    device, resource, pciids.model(device, models), tenant
                ),
            }
            for resource, device, tenant in offered
        ]
        step = _DEVICES_PER_SLICE
        return [devices[start : start + step] for start in range(0, len(devices), step)]

    async def _write(self, pages: list[list[Json]], stored: list[Json]) -> bool:
        """Returns whether anything had to be written."""
        stored.sort(key=_first_name)
        pools = [each["spec"]["pool"] for each in stored]
        # A pool counts only when all of its slices agree on their generation and their number.
        whole = all(p == pools[0] and p["resourceSliceCount"] == len(stored) for p in pools)
        has = [each["spec"].get("devices") for each in stored]
        if whole and (
            has == sorted(pages, key=lambda p: p[0]["name"]) or (pages, has) == self._written
        ):
            return False

        self._generation = 1 + max([self._generation, *(pool["generation"] for pool in pools)])
        pool = {
            "name": self._name,
            "generation": self._generation,
            "resourceSliceCount": len(pages),
        }
        owner = {"apiVersion": "v1", "kind": "Node", "name": self._name, "controller": True}
        fresh = {
            "generateName": f"{self._name[:200].rstrip('.-')}-{DOMAIN}-",
            "ownerReferences": [{**owner, "uid": await self._cluster.node_uid()}],
        }
        written = []
        for index, page in enumerate(pages):
            answer = await self._cluster.write_slice(
                {
                    "apiVersion": GROUP_VERSION,
                    "kind": "ResourceSlice",
                    "metadata": stored[index]["metadata"] if index < len(stored) else fresh,
                    "spec": {
                        "driver": DOMAIN,
                        "nodeName": self._name,
                        "pool": pool,
                        "devices": page,
                    },
                }
            )
            written.append(answer)
        self._written = (
            pages,
            [each["spec"].get("devices") for each in sorted(written, key=_first_name)],
        )
        if [each["spec"].get("devices") for each in written] != pages:
            log.warning("the API server has altered our ResourceSlices; they stay as it has them")
        for surplus in stored[len(pages) :]:
            await self._cluster.delete_slice(surplus["metadata"]["name"])
        log.info("published %d devices in %d ResourceSlices", sum(map(len, pages)), len(pages))
        return True


def _first_name(stored: Json) -> list[str]:
    return [device["name"] for device in stored["spec"].get("devices") or []][:1]


def _offered(state: NodeState) -> _Offered:
    """A slice has no health field, so an unhealthy device leaves it."""
    devices = ((name, o.device) for name, o in describe.offers(state) if not state.reason(o))
    healthy = [
        (name, d, state.status(d).retained_for if d.id in state.by_namespace else None)
        for name, d in devices
    ]
    return sorted(healthy, key=lambda each: address_order(each[1].id))
