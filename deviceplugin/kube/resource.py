"""The API group resource.k8s.io, as far as our DRA driver uses it."""

from collections.abc import Mapping, Sequence
from contextlib import aclosing
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Struct

from deviceplugin.core.names import DOMAIN
from deviceplugin.kube.client import APPLY, ApiClient, Json, translated

GROUP_VERSION = "resource.k8s.io/v1"
_ROOT = f"/apis/{GROUP_VERSION}"
_SLICES = f"{_ROOT}/resourceslices"


class Result(Struct, frozen=True, rename="camel"):
    request: str
    driver: str
    pool: str
    device: str
    admin_access: bool | None = None
    share_id: str | None = msgspec.field(default=None, name="shareID")


class Consumer(Struct, frozen=True, rename="camel"):
    resource: str
    name: str
    uid: str
    api_group: str = ""

    @property
    def is_pod(self) -> bool:
        return not self.api_group and self.resource == "pods"

    def __str__(self) -> str:
        return f"{self.resource}{self.api_group and '.'}{self.api_group}/{self.name}"


class ResourceClaim(Struct, frozen=True):
    namespace: str
    name: str
    uid: str
    pod_claim_name: str | None
    results: tuple[Result, ...]
    """Our driver's alone."""
    consumers: tuple[Consumer, ...]
    has_our_status: bool


def claim_path(namespace: str, name: str, plural: str = "resourceclaims") -> str:
    return f"{_ROOT}/namespaces/{quote(namespace, safe='')}/{plural}/{quote(name, safe='')}"


class ResourceApi:
    def __init__(self, api: ApiClient, node_name: str) -> None:
        self._api = api
        self._node_name = node_name
        self._ours = {"fieldSelector": f"spec.nodeName={node_name},spec.driver={DOMAIN}"}

    async def node_uid(self) -> str:
        with translated():
            node = await self._api.call("GET", f"/api/v1/nodes/{self._node_name}")
            return str(node["metadata"]["uid"])

    async def device_class(self, name: str) -> Json | None:
        return await self._api.get(f"{_ROOT}/deviceclasses/{name}")

    async def slices(self) -> tuple[list[Json], str]:
        """Ours on this node, and the version from which to watch them."""
        return await self._api.items(_SLICES, self._ours)

    async def slices_changed(self, version: str) -> None:
        async with aclosing(self._api.events(_SLICES, self._ours, version)) as events:
            await anext(events, None)

    async def write_slice(self, body: Json) -> Json:
        if name := body["metadata"].get("name"):
            return await self._api.call("PUT", f"{_SLICES}/{name}", body)
        return await self._api.call("POST", _SLICES, body)

    async def delete_slice(self, name: str) -> None:
        await self._api.call("DELETE", f"{_SLICES}/{name}")

    async def claim(self, namespace: str, name: str, uid: str) -> ResourceClaim | None:
        """None if it is gone, even where another has taken its name."""
        body = await self._api.get(claim_path(namespace, name))
        with translated():
            is_it = body and body["metadata"]["uid"] == uid
            return _parse_claim(namespace, name, body) if body and is_it else None

    async def apply_status(
        self, claim: ResourceClaim, entries: Sequence[Mapping[str, Any]]
    ) -> None:
        """Server-side apply of our own entries alone: any other write drops another driver's."""
        body = {
            "apiVersion": GROUP_VERSION,
            "kind": "ResourceClaim",
            "metadata": {"name": claim.name, "namespace": claim.namespace, "uid": claim.uid},
            "status": {"devices": entries} if entries else {},
        }
        path = f"{claim_path(claim.namespace, claim.name)}/status"
        await self._api.call("PATCH", path, body, {"force": "true"}, APPLY)


def _parse_claim(namespace: str, name: str, body: Json) -> ResourceClaim:
    status = body.get("status") or {}
    allocated = ((status.get("allocation") or {}).get("devices") or {}).get("results") or []
    annotations = body["metadata"].get("annotations") or {}
    return ResourceClaim(
        namespace,
        name,
        body["metadata"]["uid"],
        annotations.get("resource.kubernetes.io/pod-claim-name"),
        tuple(each for each in msgspec.convert(allocated, list[Result]) if each.driver == DOMAIN),
        msgspec.convert(status.get("reservedFor") or [], tuple[Consumer, ...]),
        any(entry["driver"] == DOMAIN for entry in status.get("devices") or []),
    )
