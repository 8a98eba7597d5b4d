"""The API server, as far as we use it. The only module that knows the Kubernetes client."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import httpx2
import lightkube
import msgspec
from lightkube import generic_resource
from lightkube.core.exceptions import ConfigError
from lightkube.types import PatchType
from msgspec import Struct

from deviceplugin.core.names import DOMAIN

Json = dict[str, Any]
GROUP_VERSION = "resource.k8s.io/v1"

# Untyped objects: the client's models are large, and follow one Kubernetes version.
_Slice: Any = generic_resource.create_global_resource(
    "resource.k8s.io", "v1", "ResourceSlice", "resourceslices"
)
_Claim: Any = generic_resource.create_namespaced_resource(
    "resource.k8s.io", "v1", "ResourceClaim", "resourceclaims"
)
_Node: Any = generic_resource.create_global_resource("", "v1", "Node", "nodes")
_WATCH_SECONDS = 300
_FAILURES = httpx2.HTTPError, ConfigError, OSError, LookupError, ValueError, msgspec.MsgspecError


class ClusterError(Exception):
    """The API server is away, or said no. Trying again may help."""

    def __init__(self, text: str, status: int | None = None) -> None:
        super().__init__(text)
        self.status = status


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


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except lightkube.ApiError as error:
        raise ClusterError(f"the API server said: {error}", error.status.code) from error
    except _FAILURES as error:
        cause = str(error) or type(error).__name__
        raise ClusterError(f"cannot use the API server ({cause})") from error


class Cluster:
    def __init__(self, kubeconfig: str | None, node_name: str) -> None:
        self._kubeconfig = kubeconfig
        self._node_name = node_name
        self._connection: lightkube.AsyncClient | None = None
        self._ours = {"spec.nodeName": node_name, "spec.driver": DOMAIN}

    @property
    def _client(self) -> Any:
        if self._connection is None:
            if self._kubeconfig:
                config = lightkube.KubeConfig.from_file(self._kubeconfig)
            else:
                config = lightkube.KubeConfig.from_service_account()
            self._connection = lightkube.AsyncClient(config, field_manager=DOMAIN, trust_env=False)
        return self._connection

    async def node_uid(self) -> str:
        with _translated():
            return str((await self._client.get(_Node, self._node_name))["metadata"]["uid"])

    async def slices(self) -> tuple[list[Json], str]:
        """Ours on this node, and the version from which to watch them."""
        with _translated():
            listing = self._client.list(_Slice, fields=self._ours)
            return [dict(each) async for each in listing], listing.resourceVersion

    async def slices_changed(self, version: str) -> None:
        with _translated():
            events = self._client.watch(
                _Slice, fields=self._ours, resource_version=version, server_timeout=_WATCH_SECONDS
            )
            try:
                await anext(events)
            finally:
                await events.aclose()

    async def write_slice(self, body: Json) -> Json:
        with _translated():
            exists = "resourceVersion" in body["metadata"]
            write = self._client.replace if exists else self._client.create
            return dict(await write(_Slice(body)))

    async def delete_slice(self, name: str) -> None:
        with _translated():
            await self._client.delete(_Slice, name)

    async def claim(self, namespace: str, name: str, uid: str) -> ResourceClaim | None:
        """None if it is gone, even where another has taken its name."""
        try:
            with _translated():
                body = await self._client.get(_Claim, name, namespace=namespace)
                return (
                    _parse_claim(namespace, name, body) if body["metadata"]["uid"] == uid else None
                )
        except ClusterError as error:
            if error.status == 404:
                return None
            raise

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
        with _translated():
            await self._client.patch(
                _Claim.Status,
                claim.name,
                body,
                namespace=claim.namespace,
                patch_type=PatchType.APPLY,
                force=True,
            )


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
