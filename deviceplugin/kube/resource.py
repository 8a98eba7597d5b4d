"""The API group resource.k8s.io, as far as our DRA driver uses it."""

from collections.abc import Mapping, Sequence
from contextlib import aclosing
from typing import Any

import msgspec
from msgspec import Struct

from deviceplugin.core.names import DOMAIN
from deviceplugin.kube.client import APPLY, ApiClient, Json, as_cluster_error, segment

GROUP_VERSION = "resource.k8s.io/v1"
_ROOT = f"/apis/{GROUP_VERSION}"
_SLICES = f"{_ROOT}/resourceslices"


class Result(Struct, frozen=True, rename="camel"):
    """A device that the scheduler has allocated to a claim, for one of its requests."""

    request: str
    driver: str
    pool: str
    device: str
    admin_access: bool | None = None
    share_id: str | None = msgspec.field(default=None, name="shareID")


class Consumer(Struct, frozen=True, rename="camel"):
    """An entry of a claim's `reservedFor`: a pod, or another object, that may use it."""

    resource: str
    name: str
    uid: str
    api_group: str = ""

    @property
    def is_pod(self) -> bool:
        return not self.api_group and self.resource == "pods"

    def __str__(self) -> str:
        kind = f"{self.resource}.{self.api_group}" if self.api_group else self.resource
        return f"{kind}/{self.name}"


class ResourceClaim(Struct, frozen=True):
    """What the driver needs of a ResourceClaim."""

    namespace: str
    name: str
    uid: str
    pod_claim_name: str | None
    """The pod's own name for the claim, if the claim was made from a template."""
    results: tuple[Result, ...]
    """The allocated devices of our driver. Other drivers' are left out."""
    consumers: tuple[Consumer, ...]
    has_our_status: bool
    """Whether `status.devices` has an entry of ours, which locks the claim for one pod."""


def claim_path(namespace: str, name: str, plural: str = "resourceclaims") -> str:
    """The path of a ResourceClaim, or with another `plural`, of a template for one."""
    return f"{_ROOT}/namespaces/{segment(namespace)}/{plural}/{segment(name)}"


class ResourceApi:
    """The calls that the DRA driver of one node makes."""

    def __init__(self, api: ApiClient, node_name: str) -> None:
        self._api = api
        self._node_name = node_name
        self._our_slices = {"fieldSelector": f"spec.nodeName={node_name},spec.driver={DOMAIN}"}

    async def node_uid(self) -> str:
        with as_cluster_error():
            node = await self._api.call("GET", f"/api/v1/nodes/{self._node_name}")
            return str(node["metadata"]["uid"])

    async def device_class(self, name: str) -> Json | None:
        return await self._api.get(f"{_ROOT}/deviceclasses/{name}")

    async def slices(self) -> tuple[list[Json], str]:
        """Our ResourceSlices on this node, and the version from which to watch them."""
        return await self._api.items(_SLICES, self._our_slices)

    async def slices_changed(self, version: str) -> None:
        """Returns once one of our slices has changed since `version`, or that is too old."""
        async with aclosing(self._api.watch(_SLICES, self._our_slices, version)) as events:
            await anext(events, None)

    async def write_slice(self, body: Json) -> Json:
        """Replaces the slice that the body names. If it names none, a new one is made."""
        if name := body["metadata"].get("name"):
            return await self._api.call("PUT", f"{_SLICES}/{name}", body)
        return await self._api.call("POST", _SLICES, body)

    async def delete_slice(self, name: str) -> None:
        await self._api.call("DELETE", f"{_SLICES}/{name}")

    async def claim(self, namespace: str, name: str, uid: str) -> ResourceClaim | None:
        """The claim with this UID. None if it is gone, even where another has taken its name."""
        body = await self._api.get(claim_path(namespace, name))
        with as_cluster_error():
            if not body or body["metadata"]["uid"] != uid:
                return None
            return _parse_claim(namespace, name, body)

    async def apply_status(
        self, claim: ResourceClaim, entries: Sequence[Mapping[str, Any]]
    ) -> None:
        """Sets our entries in the claim's `status.devices`. With none, it takes ours out.

        This is a server-side apply, since any other write would drop another driver's entries.
        """
        body = {
            "apiVersion": GROUP_VERSION,
            "kind": "ResourceClaim",
            "metadata": {"name": claim.name, "namespace": claim.namespace, "uid": claim.uid},
            "status": {"devices": entries} if entries else {},
        }
        path = f"{claim_path(claim.namespace, claim.name)}/status"
        await self._api.call("PATCH", path, body, query={"force": "true"}, media_type=APPLY)


def _parse_claim(namespace: str, name: str, body: Json) -> ResourceClaim:
    status = body.get("status") or {}
    allocation = status.get("allocation") or {}
    allocated = (allocation.get("devices") or {}).get("results") or []
    results = msgspec.convert(allocated, list[Result])
    annotations = body["metadata"].get("annotations") or {}
    return ResourceClaim(
        namespace=namespace,
        name=name,
        uid=body["metadata"]["uid"],
        pod_claim_name=annotations.get("resource.kubernetes.io/pod-claim-name"),
        results=tuple(result for result in results if result.driver == DOMAIN),
        consumers=msgspec.convert(status.get("reservedFor") or [], tuple[Consumer, ...]),
        has_our_status=any(entry["driver"] == DOMAIN for entry in status.get("devices") or []),
    )
