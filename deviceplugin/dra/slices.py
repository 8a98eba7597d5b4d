"""Keeps this node's ResourceSlices equal to its healthy DRA devices.

The scheduler allocates from these slices. A slice has no field for health, so an unhealthy device
is left out. The devices are cut into *pages*, one for each slice. Together the slices make up one
DRA pool, which has the node's name.

Each round reads the slices, rewrites all of them if anything differs, and then waits for a change
of the devices or of the slices. The slices have to be watched since others change them too: a
starting kubelet deletes them all.
"""

import asyncio
import logging
import time

from msgspec import Struct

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
"""The most that the API allows."""
_REREAD_SECONDS = 0.1
"""The pause between a write and the round that reads it back."""
_SETTLED_SECONDS = 60
"""After this long with no write and no error, the backoff starts afresh."""
_MAX_NODE_NAME = 200
"""How much of the node's name goes into a slice's name, which has to stay within 253 characters."""

_Page = list[Json]
"""The `devices` of one slice."""


class _SliceDevice(Struct, frozen=True):
    """A device that belongs in the slices, with the other facts that its attributes show."""

    device: Device
    resource: str
    retained_for: str | None
    partitions: describe.Attributes


class Slices:
    """The publisher of this node's ResourceSlices."""

    def __init__(self, node: Node, cluster: ResourceApi) -> None:
        self._node = node
        self._cluster = cluster
        self._node_name = node.settings.node_name
        self._problems = ProblemLog("ResourceSlices are published again")
        self._generation = 0
        self._last_sent: list[_Page] | None = None
        self._last_accepted: list[_Page | None] | None = None
        """What the API server made of the pages that we last sent."""

    async def run(self) -> None:
        backoff = Backoff()
        last_published = None
        settled_at = 0.0
        while True:
            healthy = _healthy_devices(self._node.state)
            try:
                stored, version = await self._cluster.slices()
                pages = await in_thread(self._pages, healthy)
                stored.sort(key=_slice_order)
                if not self._is_up_to_date(stored, pages):
                    await self._write(pages, stored)
                    if healthy == last_published:
                        # The same had to be written again, so something else keeps changing it.
                        await backoff.pause()
                    else:
                        await asyncio.sleep(_REREAD_SECONDS)
                    last_published = healthy
                    settled_at = time.monotonic() + _SETTLED_SECONDS
                    continue
                self._problems.report(None)
                await first_of(
                    self._cluster.slices_changed(version), self._devices_changed(healthy)
                )
                if time.monotonic() > settled_at:
                    backoff.reset()
                    last_published = None
            except ClusterError as error:
                self._problems.report(f"cannot publish ResourceSlices: {error}")
                settled_at = time.monotonic() + _SETTLED_SECONDS
                await backoff.pause(error)

    async def _devices_changed(self, before: list[_SliceDevice]) -> None:
        async for state in self._node.states.follow():
            if _healthy_devices(state) != before:
                return

    def _pages(self, healthy: list[_SliceDevice]) -> list[_Page]:
        """Describes the devices, and cuts the list into pages. It may read pci.ids from disk."""
        models = pciids.names(self._node.machine, (entry.device.pci_id for entry in healthy))
        devices: list[Json] = []
        for entry in healthy:
            device = entry.device
            model = pciids.model(device, models)
            attributes = describe.attributes(device, entry.resource, model, entry.retained_for)
            attributes |= entry.partitions
            devices.append({"name": describe.device_name(device.id), "attributes": attributes})
        starts = range(0, len(devices), _DEVICES_PER_SLICE)
        return [devices[start : start + _DEVICES_PER_SLICE] for start in starts]

    def _is_up_to_date(self, stored: list[Json], pages: list[_Page]) -> bool:
        """Whether the stored slices, which are in `_slice_order`, need no write."""
        if not _is_whole_pool(stored):
            return False
        stored_pages = _pages_in(stored)
        if stored_pages == sorted(pages, key=lambda page: page[0]["name"]):
            return True
        # The server may alter what it is sent. To send the same again would then never end.
        return pages == self._last_sent and stored_pages == self._last_accepted

    async def _write(self, pages: list[_Page], stored: list[Json]) -> None:
        """Publishes the pages as the pool's next generation, in the stored slices where it can."""
        stored_generations = (pool["generation"] for pool in _pools_in(stored))
        self._generation = 1 + max([self._generation, *stored_generations])
        new_metadata = await self._metadata_for_new_slice() if len(pages) > len(stored) else {}
        accepted = []
        for index, page in enumerate(pages):
            metadata = stored[index]["metadata"] if index < len(stored) else new_metadata
            body = self._slice(metadata, page, slice_count=len(pages))
            accepted.append(await self._cluster.write_slice(body))

        self._last_sent = pages
        self._last_accepted = _pages_in(sorted(accepted, key=_slice_order))
        if _pages_in(accepted) != pages:
            log.warning("the API server has altered our ResourceSlices; they stay as it has them")
        for surplus in stored[len(pages) :]:
            await self._cluster.delete_slice(surplus["metadata"]["name"])
        log.info("published %d devices in %d ResourceSlices", sum(map(len, pages)), len(pages))

    async def _metadata_for_new_slice(self) -> Json:
        """The metadata of a slice that we create. It belongs to the Node, and so goes with it."""
        node = {
            "apiVersion": "v1",
            "kind": "Node",
            "name": self._node_name,
            "controller": True,
            "uid": await self._cluster.node_uid(),
        }
        short_name = self._node_name[:_MAX_NODE_NAME].rstrip(".-")
        return {"generateName": f"{short_name}-{DOMAIN}-", "ownerReferences": [node]}

    def _slice(self, metadata: Json, page: _Page, *, slice_count: int) -> Json:
        """The body of one ResourceSlice of the current generation."""
        pool = {
            "name": self._node_name,
            "generation": self._generation,
            "resourceSliceCount": slice_count,
        }
        return {
            "apiVersion": GROUP_VERSION,
            "kind": "ResourceSlice",
            "metadata": metadata,
            "spec": {"driver": DOMAIN, "nodeName": self._node_name, "pool": pool, "devices": page},
        }


def _pools_in(slices: list[Json]) -> list[Json]:
    return [resource_slice["spec"]["pool"] for resource_slice in slices]


def _pages_in(slices: list[Json]) -> list[_Page | None]:
    return [resource_slice["spec"].get("devices") for resource_slice in slices]


def _is_whole_pool(slices: list[Json]) -> bool:
    """Whether the slices agree on their generation and their number. Only such a pool is used."""
    pools = _pools_in(slices)
    return all(pool == pools[0] and pool["resourceSliceCount"] == len(slices) for pool in pools)


def _slice_order(resource_slice: Json) -> str:
    """The key by which slices are sorted: the name of the first device."""
    devices = resource_slice["spec"].get("devices")
    return str(devices[0]["name"]) if devices else ""


def _healthy_devices(state: NodeState) -> list[_SliceDevice]:
    """The devices that the slices should have, in the order of their addresses.

    The scheduler takes the first that fits. So a pool's retained drives come after its free ones.
    """
    last = state.retained_in_shared_pools()
    healthy = []
    for resource, offer in describe.offers(state):
        if state.reason(offer):
            continue
        device = offer.device
        is_under_retention = device.id in state.needing_namespace
        retained_for = state.status(device).retained_for if is_under_retention else None
        partitions = describe.partition_attributes(device.id, state.board)
        healthy.append(_SliceDevice(device, resource, retained_for, partitions))
    return sorted(healthy, key=lambda each: (each.device.id in last, address_order(each.device.id)))
