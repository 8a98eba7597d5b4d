"""Prepare and Unprepare, each for one claim.

Prepare takes the claim's pod through the gate, writes the claim's files, and adds our entry to the
claim's `status.devices`. Unprepare takes all of that back, once the pod is really gone.

Kubelet's calls alone cannot keep a claim to one pod. It calls Prepare only for a claim's first pod,
and it calls Unprepare as soon as a pod is force-deleted, while the pod may still run. So our entry
in `status.devices` is a lock: the chart's admission policy lets no other pod have the claim while
it is there. We remove it only when the pod is gone.

Kubelet does not always tell us of a claim's end, so `Claims.run` also reviews each claim that is in
the ledger.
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
from deviceplugin.kube.resource import Consumer, ResourceApi, ResourceClaim, Result
from deviceplugin.logs import ProblemLog
from deviceplugin.node.node import Node

_REVIEW_SECONDS = 2
_LAST_PROCESS_SECONDS = 2
"""How long Unprepare waits for the pod's last process to end."""
_NO_REQUEST = "_whole_claim"
"""The name of a request that no claim has, since a real one is a DNS label."""
_PATH_SAFE = re.compile(r"[A-Za-z0-9][-A-Za-z0-9._]{0,127}")


class Claims:
    """Prepares and releases this node's claims.

    In its methods, `asked` is a claim as kubelet names it, and `stored` is that claim as the API
    server has it.
    """

    def __init__(self, node: Node, cluster: ResourceApi) -> None:
        self._node = node
        self._cluster = cluster
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def _lock(self, uid: str) -> asyncio.Lock:
        """The lock over one claim's files and status. It is not held while at the gate."""
        return self._locks.setdefault(uid, asyncio.Lock())

    async def prepare(self, asked: api.Claim, deadline: float) -> list[api.Device]:
        """Makes the claim's pod the owner of its devices, and returns the answer for kubelet."""
        stored, _ = await asyncio.gather(
            self._fetch(asked), self._node.askers.read_kubelet(deadline)
        )
        request = await self._pass_gate(stored, deadline)
        assert request.claim
        async with self._lock(asked.uid):
            # The pod may have been deleted while it waited. The owner that the gate has stored
            # then leaves the ledger when the claim ends.
            stored = await self._fetch(asked)
            is_unchanged = _same_pod_and_devices(self._gate_request(stored), request)
            owner = self._node.claims.by_uid.get(asked.uid)
            if not (owner and is_unchanged):
                raise Refused(holderreasons.superseded(request.starting))
            await self._write_files(owner)
            await self._cluster.apply_status(stored, _status_entries(stored))

        devices = [_prepared_device(request.claim, result) for result in stored.results]
        if whole_claim_id := claimfiles.whole_claim_id(owner):
            devices.append(_whole_claim_device(whole_claim_id, devices[-1]))
        return devices

    async def _pass_gate(self, stored: ResourceClaim, deadline: float) -> Request:
        """Takes the claim's pod through the gate, and returns the request with which it passed."""
        while True:
            request = self._gate_request(stored)
            try:
                await self._node.gate.enter(request, time.monotonic(), deadline)
                return request
            except Refused:
                # A claim names devices, not resources. So if an edit has renamed their resource
                # meanwhile, the pod tries again under the new name.
                if self._gate_request(stored) == request:
                    raise

    async def unprepare(self, asked: api.Claim) -> None:
        """Releases a claim. Raises Refused while its pod is not gone, and kubelet then retries."""
        _check_path_safe(asked.uid)
        async with self._lock(asked.uid):
            if owner := self._node.claims.by_uid.get(asked.uid):
                await self._node.claims.await_last_process(owner.pod, _LAST_PROCESS_SECONDS)
            try:
                stored = await self._cluster.claim(asked.namespace, asked.name, asked.uid)
            except ClusterError:
                if owner:
                    raise
                stored = None  # the claim is unknown to us, so there is no lock of ours to lift
            wait = await self._release(asked.uid, stored, unprepared=True)
            if wait and wait.reason:
                raise Refused(wait.reason.told_to(asked.namespace))

    async def run(self) -> None:
        """Reviews the claims in the ledger for ever, since kubelet may not tell us of their end."""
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
        """Tries to release a claim whose pod is gone. Keeps the files of any other up to date."""
        async with self._lock(uid):
            owner = self._node.claims.by_uid.get(uid)
            if not (owner and owner.claim):
                return
            claim = owner.claim
            if await self._node.claims.is_gone(owner.pod):
                stored = await self._cluster.claim(claim.namespace, claim.name, uid)
                await self._release(uid, stored, unprepared=False)
            elif claim.prepared:
                await self._write_files(owner)  # group numbers may have changed

    async def _release(
        self, uid: str, stored: ResourceClaim | None, *, unprepared: bool
    ) -> Wait | None:
        """Takes back what Prepare did, or returns what that has to wait for.

        `stored` is None for a deleted claim. `unprepared` says that kubelet has asked for this.
        """

        async def remove_files() -> None:
            try:
                await in_thread(claimfiles.remove, self._node.machine, uid)
            except OSError as error:
                raise Refused(reasons.unwritable(error.filename, error.strerror)) from error

        async def unlock() -> None:
            if stored and stored.has_our_status:
                await self._cluster.apply_status(stored, [])

        status = _claim_status(stored) if stored else ClaimStatus(uid)
        # The files go first. Without its CDI spec, no container can be made between the last
        # check for one and the unlocking.
        return await self._node.claims.release(status, remove_files, unlock, unprepared=unprepared)

    async def _fetch(self, asked: api.Claim) -> ResourceClaim:
        """Reads a claim from the API server. Raises Refused if it does not exist."""
        stored = await self._cluster.claim(asked.namespace, asked.name, asked.uid)
        if stored is None:
            raise _outdated_claim(
                f"claim {asked.namespace}/{asked.name} with UID {asked.uid} does not exist"
            )
        return stored

    def _gate_request(self, stored: ResourceClaim) -> Request:
        """Translates a claim for the gate. Raises Refused if it is not one that we can serve."""
        if not stored.results:
            raise _outdated_claim(f"{_title(stored)} is not allocated a device of {DOMAIN}")
        resources: dict[str, str] = {}
        requests: dict[str, str] = {}
        for result in stored.results:
            if result.admin_access:
                raise _bad_claim(
                    f"{_title(stored)} asks for adminAccess, but a VFIO device has only one owner"
                )
            device_id = describe.device_id(result.device)
            resource = self._resource_of(device_id, stored.uid)
            if not resource or result.pool != self._node.settings.node_name:
                raise Refused(grantreasons.unknown_id(f"{result.pool}/{result.device}", DOMAIN))
            resources[device_id] = resource
            requests[device_id] = _parent_request(result.request)
        _check_path_safe(stored.uid, stored.pod_claim_name or stored.uid, *requests.values())
        pod = _only_pod(stored)
        claim = Claim(
            uid=stored.uid,
            namespace=stored.namespace,
            name=stored.name,
            requests=requests,
            pod_claim_name=stored.pod_claim_name,
            prepared=True,
            non_pods=_consumers_other_than_pods(stored),
        )
        return Request(resources, pod.uid, name=f"{stored.namespace}/{pod.name}", claim=claim)

    def _resource_of(self, device_id: str, claim_uid: str) -> str | None:
        """The resource under which a claim can have the device, if there is one."""
        pool = self._node.state.pool_of(device_id)
        if pool and pool.resource.api is Api.DRA:
            return pool.resource.name
        # A prepared claim keeps its devices when they leave the configuration.
        owner = self._node.claims.by_uid.get(claim_uid)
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


def _title(stored: ResourceClaim) -> str:
    """The claim as messages name it."""
    return f"claim {stored.namespace}/{stored.name}"


def _only_pod(stored: ResourceClaim) -> Consumer:
    """The one pod for which a claim is reserved. Raises Refused if there is none, or several."""
    pods = [consumer for consumer in stored.consumers if consumer.is_pod]
    # One entry for a pod group admits every pod of that group.
    groups = [consumer for consumer in stored.consumers if consumer.resource == "podgroups"]
    if len(pods) > 1 or groups:
        who = ", ".join(map(str, (*pods, *groups)))
        raise _bad_claim(
            f"{_title(stored)} is reserved for several pods ({who}), but can serve only one"
        )
    if not pods:
        raise _outdated_claim(f"{_title(stored)} is reserved for no pod")
    return pods[0]


def _consumers_other_than_pods(stored: ResourceClaim) -> tuple[str, ...]:
    return tuple(str(consumer) for consumer in stored.consumers if not consumer.is_pod)


def _same_pod_and_devices(now: Request, before: Request) -> bool:
    return now.pod == before.pod and now.starting.keys() == before.starting.keys()


def _claim_status(stored: ResourceClaim) -> ClaimStatus:
    """What the hand-off rule has to know of a claim, to decide on its release."""
    return ClaimStatus(
        uid=stored.uid,
        devices=frozenset(describe.device_id(result.device) for result in stored.results),
        pods=frozenset(consumer.uid for consumer in stored.consumers),
        non_pods=_consumers_other_than_pods(stored),
        locked=stored.has_our_status,
    )


def _parent_request(request: str) -> str:
    """The request's name as a container gives it. An allocation may say `request/subrequest`."""
    return request.partition("/")[0]


def _prepared_device(claim: Claim, result: Result) -> api.Device:
    """The entry of Prepare's answer for one allocated device."""
    return api.Device(
        request_names=[_parent_request(result.request)],
        pool_name=result.pool,
        device_name=result.device,
        cdi_device_ids=[claimfiles.cdi_id(claim, describe.device_id(result.device))],
        share_id=result.share_id,
    )


def _whole_claim_device(cdi_id: str, named_after: api.Device) -> api.Device:
    """An extra entry for Prepare's answer, which only a container that uses the whole claim gets.

    Kubelet gives an entry to the containers that name its request, and to those that name none.
    No container can name this entry's request.

    Kubelet lists the entry in the pod's status like a device, and looks up its health by name. So
    the entry borrows the name of a real device, `named_after`, or its health would be Unknown.
    """
    return api.Device(
        request_names=[_NO_REQUEST],
        pool_name=named_after.pool_name,
        device_name=named_after.device_name,
        cdi_device_ids=[cdi_id],
    )


def _status_entries(stored: ResourceClaim) -> list[Mapping[str, object]]:
    """Our entries for the claim's `status.devices`: the lock of this module's docstring."""
    entries: list[Mapping[str, object]] = []
    for result in stored.results:
        entry: Json = {"driver": DOMAIN, "pool": result.pool, "device": result.device}
        if result.share_id:  # part of an entry's key, so only there if the allocation has one
            entry["shareID"] = result.share_id
        entries.append({**entry, "data": {"id": describe.device_id(result.device)}})
    return entries


def _check_path_safe(*texts: str) -> None:
    """Raises Refused unless each text can safely be part of a file's path."""
    for text in texts:
        if not _PATH_SAFE.fullmatch(text):
            raise _bad_claim(f"{text[:80]!r} cannot be part of a file name")


def _bad_claim(problem: str) -> Refused:
    """A refusal of what the claim asks for. Kubernetes lets nobody edit that, or a pod's claims."""
    remedy = "re-create the pod with an ordinary claim of its own"
    return Refused(Reason(Cause.BAD_REQUEST, problem, remedy))


def _outdated_claim(problem: str) -> Refused:
    """A refusal of a claim that may be sound, but has moved on since kubelet read it."""
    remedy = "if the pod still exists, re-create it, and its claim if that is gone"
    return Refused(Reason(Cause.BAD_REQUEST, problem, remedy))
