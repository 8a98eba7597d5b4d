"""Tells a namespace from a later one of its name, where we may ask the API server."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

from deviceplugin.core.reasons import Refused
from deviceplugin.core.retention import evidence
from deviceplugin.core.retention.records import DataState, NodeRecords, Retention
from deviceplugin.core.selection.resources import Api
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.node.retentiontracker import RetentionTracker
from deviceplugin.node.settings import Settings
from deviceplugin.node.tasks import Latest, first_of, in_thread

if TYPE_CHECKING:
    from deviceplugin.kube.client import ApiClient

_ANSWER_SECONDS = 3
_RESCANS_BETWEEN_CHECKS = 4
_GONE = "gone"


class Namespaces:
    def __init__(
        self, settings: Settings, states: Latest[NodeState], tracker: RetentionTracker
    ) -> None:
        self._settings, self._states, self._tracker = settings, states, tracker
        self._api: ApiClient | None = None

    async def uid(self, name: str) -> str | None:
        """None where we have no API server, or no right. Empty if it does not answer."""
        resources = self._states.value.config.resources
        if not (self._settings.cluster or any(each.api is Api.DRA for each in resources)):
            return None
        await in_thread(import_module, "deviceplugin.kube.client")  # which takes a while
        from deviceplugin.kube import client

        self._api = self._api or client.in_cluster(self._settings.kubeconfig)
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                body = await self._api.get(f"/api/v1/namespaces/{client.segment(name)}")
            with client.translated():
                return str(body["metadata"]["uid"]) if body else _GONE
        except TimeoutError:
            return ""
        except client.ClusterError as error:
            return None if error.status == 403 else ""

    async def run(self) -> None:
        while True:
            asked = self._retaining()
            for name in {name for name, _ in asked}:
                records = list(self._tracker.records.retentions())
                if uid := await self.uid(name):
                    await self._note(name, uid, records)
            pause = self._settings.rescan_interval * _RESCANS_BETWEEN_CHECKS
            await first_of(asyncio.sleep(pause), self._another_than(asked))

    def _retaining(self) -> set[tuple[str, bool]]:
        retentions = self._tracker.records.retentions()
        kept = (each for each in retentions if each.state in (DataState.RETAINED, DataState.LENT))
        return {(each.namespace, bool(each.namespace_uid)) for each in kept if each.namespace}

    async def _another_than(self, asked: set[tuple[str, bool]]) -> None:
        async for _ in self._states.follow():
            if any(not has_uid for _, has_uid in self._retaining() - asked):
                return

    async def _note(self, name: str, uid: str, asked_about: Sequence[Retention]) -> None:
        def checked(node: NodeRecords) -> NodeRecords:
            present = None if uid == _GONE else uid
            return evidence.with_namespace(node, name, present, asked_about, time.time())

        if checked(self._tracker.records) != self._tracker.records:
            with suppress(Refused):
                await self._tracker.write(checked)
