"""Prepare and Unprepare, each for one claim.

Kubelet calls Prepare only for a claim's first pod, and Unprepare as soon as a pod is force-deleted.
So our entry in the claim's `status.devices` is a lock: the chart's admission policy lets no other
pod have the claim while it is there, and only an Unprepare that finds the pod gone removes it.
"""

import asyncio
import re
import time
from collections.abc import Mapping
from weakref import WeakValueDictionary

from deviceplugin.api import dra_pb2 as api
from deviceplugin.core import reasons
from deviceplugin.core.handoff import holderreasons
from deviceplugin.core.handoff.gatefacts import ClaimStatus, Request
from deviceplugin.core.handoff.verdicts import Wait
from deviceplugin.core.names import DOMAIN
from deviceplugin.core.offers import grantreasons
from deviceplugin.core.pods.owners import Claim, Owner
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.selection.resources import Api
from deviceplugin.dra import claimfiles, describe
from deviceplugin.host.io.threads import in_thread
from deviceplugin.kube.client import ClusterError, Json
from deviceplugin.kube.resource import Consumer, ResourceApi, ResourceClaim
from deviceplugin.logs import ProblemLog
from deviceplugin.node.node import Node

_REVIEW_SECONDS = 2
_LAST_PROCESS_SECONDS = 2
_NO_REQUEST = "_whole_claim"
"""A request's name is a DNS label, so none has this one."""
_PATH_SAFE = re.compile(r"[A-Za-z0-9][-A-Za-z0-9._]{0,127}")


class Claims:
    def __init__(self, node: Node, cluster: ResourceApi) -> None:
        self._node = node
        self._cluster = cluster
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def _lock(self, uid: str) -> asyncio.Lock:
        """Held over a claim's files and status, but never while waiting for a holder."""
        return self._locks.setdefault(uid, asyncio.Lock())

    async def prepare(self, asked: api.Claim, deadline: float) -> list[api.Device]:
        stored, _ = await asyncio.gather(
            self._fetch(asked), self._node.askers.read_kubelet(deadline)
        )
        request = await self._pass_gate(stored, deadline)
        assert request.claim
        async with self._lock(asked.uid):
            # The pod may have been deleted while it waited. Its record then ends with the claim.
            now = self._request(stored := await self._fetch(asked))
            owner = self._node.claims.by_uid.get(asked.uid)
            if (
                not owner
                or now.pod != request.pod
                or now.starting.keys() != request.starting.keys()
            ):
                raise Refused(holderreasons.superseded(request.starting))
            await self._write_files(owner)
            await self._cluster.apply_status(stored, _status_entries(stored))
        devices = [
            api.Device(
                request_names=[_parent(result.request)],
                pool_name=result.pool,
                device_name=result.device,
                cdi_device_ids=[
                    claimfiles.cdi_id(request.claim, describe.device_id(result.device))
                ],
                share_id=result.share_id,
            )
            for result in stored.results
        ]
        if whole := claimfiles.whole_claim_id(owner):
            # Kubelet gives an entry to each container that names its request, or names none.
            pool, name = devices[-1].pool_name, devices[-1].device_name
            devices.append(
                api.Device(
                    request_names=[_NO_REQUEST],
                    pool_name=pool,
                    device_name=name,
                    cdi_device_ids=[whole],
                )
            )
        return devices

    async def _pass_gate(self, stored: ResourceClaim, deadline: float) -> Request:
        while True:
            request = self._request(stored)
            try:
                await self._node.gate.enter(request, time.monotonic(), deadline)
                return request
            except Refused:
                # A claim names devices, so it follows them when an edit renames their resource.
                if self._request(stored) == request:
                    raise

    async def unprepare(self, asked: api.Claim) -> None:
        _check_path_safe(asked.uid)
        async with self._lock(asked.uid):
            if owner := self._node.claims.by_uid.get(asked.uid):
                await self._node.claims.await_last_process(owner.pod, _LAST_PROCESS_SECONDS)
            try:
                stored = await self._cluster.claim(asked.namespace, asked.name, asked.uid)
            except ClusterError:
                if owner:
                    raise
                stored = None  # unknown to us, so there is no lock of ours to lift
            if (wait := await self._release(asked.uid, stored, unprepared=True)) and wait.reason:
                raise Refused(wait.reason.told_to(asked.namespace))

    async def run(self) -> None:
        """Follow the claims on record: kubelet will not always tell us of their end."""
        problems = ProblemLog("the API server answers about the claims in use again")
        while True:
            problem = None
            for uid in self._node.claims.by_uid:
                try:
                    await self._review(uid)
                except (ClusterError, Refused) as error:
                    problem = (
                        "cannot ask the API server whether the claims in use have ended, so "
                        f"they stay held: {error}"
                    )
            problems.report(problem)
            await self._node.states.changed(within=_REVIEW_SECONDS)

    async def _review(self, uid: str) -> None:
        async with self._lock(uid):
            if not ((owner := self._node.claims.by_uid.get(uid)) and (claim := owner.claim)):
                return
            if await self._node.claims.is_gone(owner.pod):
                stored = await self._cluster.claim(claim.namespace, claim.name, uid)
                await self._release(uid, stored, unprepared=False)
            elif claim.prepared:
                await self._write_files(owner)  # group numbers may have changed

    async def _release(
        self, uid: str, stored: ResourceClaim | None, *, unprepared: bool
    ) -> Wait | None:
        async def remove_files() -> None:
            try:
                await in_thread(claimfiles.remove, self._node.machine, uid)
            except OSError as error:
                raise Refused(reasons.unwritable(error.filename, error.strerror)) from error

        async def unlock() -> None:
            if stored and stored.has_our_status:
                await self._cluster.apply_status(stored, [])

        status = _status(stored) if stored else ClaimStatus(uid)
        # With the CDI spec gone before the last look, no container can be made in between.
        return await self._node.claims.release(status, remove_files, unlock, unprepared=unprepared)

    async def _fetch(self, asked: api.Claim) -> ResourceClaim:
        stored = await self._cluster.claim(asked.namespace, asked.name, asked.uid)
        if stored is None:
            raise _bad(f"claim {asked.namespace}/{asked.name} with UID {asked.uid} does not exist")
        return stored

    def _request(self, stored: ResourceClaim) -> Request:
        what = f"claim {stored.namespace}/{stored.name}"
        if not stored.results:
            raise _bad(f"{what} is not allocated a device of {DOMAIN}")
        starting, requests = {}, {}
        for result in stored.results:
            if result.admin_access:
                raise _bad(f"{what} asks for adminAccess, but a VFIO device has only one owner")
            device_id = describe.device_id(result.device)
            name = self._resource_of(device_id, stored.uid)
            if not name or result.pool != self._node.settings.node_name:
                raise Refused(grantreasons.unknown_id(f"{result.pool}/{result.device}", DOMAIN))
            starting[device_id], requests[device_id] = name, _parent(result.request)
        _check_path_safe(stored.uid, stored.pod_claim_name or stored.uid, *requests.values())
        pod = _the_pod(stored, what)
        claim = Claim(
            stored.uid,
            stored.namespace,
            stored.name,
            requests,
            stored.pod_claim_name,
            True,
            _not_pods(stored),
        )
        return Request(starting, pod.uid, name=f"{stored.namespace}/{pod.name}", claim=claim)

    def _resource_of(self, device_id: str, claim: str) -> str | None:
        """A prepared claim keeps its devices when they leave the configuration."""
        pool, owner = self._node.state.pool_of(device_id), self._node.claims.by_uid.get(claim)
        if pool and pool.resource.api is Api.DRA:
            return pool.resource.name
        return owner.given.get(device_id) if owner else None

    async def _write_files(self, owner: Owner) -> None:
        node = self._node
        try:
            await in_thread(
                claimfiles.write, node.machine, node.settings.node_name, owner, node.state
            )
        except OSError as error:
            raise Refused(
                reasons.unwritable(f"the files of {owner.claim}", error.strerror)
            ) from error


def _the_pod(stored: ResourceClaim, what: str) -> Consumer:
    pods = [consumer for consumer in stored.consumers if consumer.is_pod]
    groups = [consumer for consumer in stored.consumers if consumer.resource == "podgroups"]
    if len(pods) > 1 or groups:
        who = ", ".join(map(str, (*pods, *groups)))
        raise _bad(f"{what} is reserved for several pods ({who}), but can serve only one")
    if not pods:
        raise _bad(f"{what} is reserved for no pod")
    return pods[0]


def _not_pods(stored: ResourceClaim) -> tuple[str, ...]:
    return tuple(str(consumer) for consumer in stored.consumers if not consumer.is_pod)


def _status(stored: ResourceClaim) -> ClaimStatus:
    return ClaimStatus(
        stored.uid,
        frozenset(describe.device_id(result.device) for result in stored.results),
        frozenset(consumer.uid for consumer in stored.consumers),
        _not_pods(stored),
        stored.has_our_status,
    )


def _parent(request: str) -> str:
    return request.partition("/")[0]


def _status_entries(stored: ResourceClaim) -> list[Mapping[str, object]]:
    entries: list[Mapping[str, object]] = []
    for result in stored.results:
        entry: Json = {"driver": DOMAIN, "pool": result.pool, "device": result.device}
        if result.share_id:  # part of the key, so left out unless the allocation has one
            entry["shareID"] = result.share_id
        entries.append({**entry, "data": {"id": describe.device_id(result.device)}})
    return entries


def _check_path_safe(*texts: str) -> None:
    for text in texts:
        if not _PATH_SAFE.fullmatch(text):
            raise _bad(f"{text[:80]!r} cannot be part of a file name")


def _bad(problem: str) -> Refused:
    return Refused(Reason(Cause.BAD_REQUEST, problem, "give the pod an ordinary claim of its own"))
