"""What comes in from the cluster: the node's labels, and requests to set or clear a quarantine.

The node's own record stays the one authority. A request is applied once; its absence means nothing.
"""

import asyncio
import logging
from collections.abc import Mapping

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import names
from deviceplugin.core.reasons import Refused
from deviceplugin.fleet.nodereport import Acknowledgement
from deviceplugin.kube.client import Json, translated
from deviceplugin.node.reconciler import Node
from deviceplugin.node.tasks import in_thread
from deviceplugin.store import quarantine
from deviceplugin.store.documents import FromCluster

log = logging.getLogger(__name__)

_REMEMBERED = 1024


class _QuarantineRequest(Struct):
    id: str
    reason: str | None = None
    clear: bool = False


class Requests:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._lock = asyncio.Lock()
        self._known = node.settings.store.peek(FromCluster)
        self.acknowledged: Mapping[str, Acknowledgement] = {}

    async def relabel(self, labels: Mapping[str, str]) -> None:
        self._node.relabel(labels)
        await self._store(labels=labels)

    async def apply(self, body: Json) -> None:
        with translated():
            asked = msgspec.convert(
                (body.get("spec") or {}).get("quarantine") or {}, dict[str, _QuarantineRequest]
            )
            stored = (body.get("status") or {}).get("quarantine") or {}
            answered = msgspec.convert(stored, dict[str, Acknowledgement]) | dict(self.acknowledged)
        acknowledged = {}
        for device, request in asked.items():
            if device in answered and answered[device].id == request.id:
                acknowledged[device] = answered[device]
            elif (key := f"{device} {request.id}") in self._known.applied:
                acknowledged[device] = Acknowledgement(request.id)
            else:
                error = await in_thread(self._change, device, request)
                if not error:
                    await self._store(applied=(*self._known.applied, key)[-_REMEMBERED:])
                acknowledged[device] = Acknowledgement(request.id, error)
        self.acknowledged = acknowledged

    def _change(self, device: str, request: _QuarantineRequest) -> str:
        try:
            if request.clear == bool(request.reason):
                raise ValueError("expected either a reason or `clear: true`")
            store, address = self._node.settings.store, names.parse_device_id(device)
            host = self._node.state.inventory
            if request.reason:
                quarantine.impose(store, host, address, request.reason, "kubectl vfio")
            else:
                quarantine.lift(store, host, address)
        except (Refused, ValueError) as error:
            return str(error)
        log.info(
            "the quarantine of %s is %s on request", device, "cleared" if request.clear else "set"
        )
        return ""

    async def _store(self, **changes: object) -> None:
        async with self._lock:
            self._known = replace(self._known, **changes)
            await in_thread(self._node.settings.store.offer, self._known)
