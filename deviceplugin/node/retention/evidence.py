"""Looks for the three things that change a record of retention, and of which no event tells.

- A pod that has borrowed a drive has ended for good, so the drive is to be erased.
- The host uses a free drive, so that is no longer free.
- A namespace has been deleted, so a new one of its name must not get its drives.

Each loop sleeps for as long as no record could be affected.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

from deviceplugin.core.reasons import Refused
from deviceplugin.core.retention import evidence, loans
from deviceplugin.core.retention.loans import PodListing
from deviceplugin.core.retention.records import DataState, Loan, NodeRecords, Retention
from deviceplugin.core.selection.resources import Api
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.host.io.failures import ReadFailed
from deviceplugin.host.io.threads import in_thread
from deviceplugin.host.pods import kubelet, podscan
from deviceplugin.look import retention
from deviceplugin.look.settings import Settings
from deviceplugin.node.retention.tracker import RetentionTracker
from deviceplugin.tasks import Latest, first_of

if TYPE_CHECKING:
    from deviceplugin.kube.client import ApiClient

# Kubelet usually lets go of an ended pod within a second, so the pause begins short and doubles.
_FIRST_BORROWER_POLL_SECONDS = 0.1
_LONGEST_BORROWER_POLL_SECONDS = 2
_HOST_POLL_SECONDS = 1
_HOST_POLL_SHARE = 0.002
"""The part of a core that the looks at the host's use may take."""
_API_SECONDS = 3
_RESCANS_BETWEEN_NAMESPACE_CHECKS = 4
_UID_OF_DELETED = "gone"
"""Stands for the UID of a namespace that does not exist. No stored UID equals it."""
_UID_UNANSWERED = ""


class RetentionEvidence:
    """The loops that bring such news to the tracker."""

    def __init__(
        self, settings: Settings, states: Latest[NodeState], tracker: RetentionTracker
    ) -> None:
        self._settings, self._states, self._tracker = settings, states, tracker
        self._api: ApiClient | None = None

    async def run(self) -> None:
        await first_of(self._follow_borrowers(), self._follow_host(), self._follow_namespaces())

    async def _follow_borrowers(self) -> None:
        pause = _FIRST_BORROWER_POLL_SECONDS
        while True:
            state, by_pod = self._states.value, loans.pod_loans(self._tracker.records)
            running = {owner.pod for owner in state.usage.owners} if by_pod else set()
            gone = {pod: loan for pod, loan in by_pod.items() if pod not in running}
            if not gone:
                pause = _FIRST_BORROWER_POLL_SECONDS
                await self._states.replaced(state)
                continue
            with suppress(Refused):
                await self._tracker.end_loans(await in_thread(self._ended_for_good, gone))
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_BORROWER_POLL_SECONDS)

    def _ended_for_good(self, by_pod: Mapping[str, Loan]) -> set[str]:
        machine, listing = self._settings.machine, None
        with suppress(ReadFailed):
            if listed := kubelet.list_pod_resources(machine):
                with_devices = listed.contested.union(listed.pods.values())
                listing = PodListing(listed.names, with_devices, self._settings.node_name)
        seen = podscan.scan(machine, by_pod, ())
        return {pod for pod, loan in by_pod.items() if loans.has_ended(pod, loan, seen, listing)}

    async def _follow_host(self) -> None:
        """Looks quickly each second, and once in a rescan interval at the processes too."""
        thorough_due = 0.0
        while True:
            state, before = self._states.value, self._tracker.records
            situation = self._tracker.situation
            if not evidence.at_risk_from_the_host(before, situation.host):
                await self._states.replaced(state)
                continue
            began = time.monotonic()
            is_quick = began < thorough_due
            after = await in_thread(
                retention.with_host_use,
                self._settings,
                before,
                situation,
                time.time(),
                quick=is_quick,
            )
            pause: float = _HOST_POLL_SECONDS
            if is_quick:
                pause = max(pause, (time.monotonic() - began) / _HOST_POLL_SHARE)
            else:
                thorough_due = began + self._settings.rescan_interval
            if after != before:
                await self._tracker.note_host_use(before, after)
            await asyncio.sleep(pause)

    async def _follow_namespaces(self) -> None:
        pause = self._settings.rescan_interval * _RESCANS_BETWEEN_NAMESPACE_CHECKS
        while True:
            kept = self._kept_for_a_namespace()
            for name in {each.namespace for each in kept if each.namespace}:
                asked_about = list(self._tracker.records.retentions())
                if uid := await self.namespace_uid(name):
                    await self._note_namespace(name, uid, asked_about)
            await first_of(asyncio.sleep(pause), self._await_new_namespace(_without_uid(kept)))

    def _kept_for_a_namespace(self) -> list[Retention]:
        retentions = self._tracker.records.retentions()
        return [each for each in retentions if each.state in (DataState.RETAINED, DataState.LENT)]

    async def _await_new_namespace(self, asked: set[str]) -> None:
        """Returns once a drive is kept for a namespace with no UID that is not in `asked`."""
        async for _ in self._states.follow():
            if _without_uid(self._kept_for_a_namespace()) - asked:
                return

    async def _note_namespace(self, name: str, uid: str, asked_about: Sequence[Retention]) -> None:
        present = None if uid == _UID_OF_DELETED else uid

        def checked(node: NodeRecords) -> NodeRecords:
            return evidence.with_namespace(node, name, present, asked_about, time.time())

        if checked(self._tracker.records) != self._tracker.records:
            with suppress(Refused):
                await self._tracker.write(checked)

    async def namespace_uid(self, name: str) -> str | None:
        """The UID that tells a namespace from a later one of its name.

        None where we have no API server, or no right to ask. Empty if the server does not answer.
        """
        resources = self._states.value.config.resources
        if not (self._settings.cluster or any(each.api is Api.DRA for each in resources)):
            return None
        await in_thread(import_module, "deviceplugin.kube.client")  # which takes a while
        from deviceplugin.kube import client

        self._api = self._api or client.in_cluster(self._settings.kubeconfig)
        try:
            async with asyncio.timeout(_API_SECONDS):
                body = await self._api.get(f"/api/v1/namespaces/{client.segment(name)}")
            with client.as_cluster_error():
                return str(body["metadata"]["uid"]) if body else _UID_OF_DELETED
        except TimeoutError:
            return _UID_UNANSWERED
        except client.ClusterError as error:
            return None if error.status == 403 else _UID_UNANSWERED


def _without_uid(retentions: Sequence[Retention]) -> set[str]:
    """The namespaces of these retentions for which no UID is stored."""
    return {each.namespace for each in retentions if each.namespace and not each.namespace_uid}
