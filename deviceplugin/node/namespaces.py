"""Tells a namespace from a later one of its name, where we may ask the API server."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

from msgspec.structs import replace

from deviceplugin.core import datareasons
from deviceplugin.core.nodestate import NodeState
from deviceplugin.core.reasons import Refused
from deviceplugin.core.records import Tenancy
from deviceplugin.core.resources import Api
from deviceplugin.node.settings import Settings
from deviceplugin.node.tasks import Latest, first_of, in_thread
from deviceplugin.node.tenancybook import TenancyBook

if TYPE_CHECKING:
    from deviceplugin.kube.client import ApiClient

_ANSWER_SECONDS = 3
_RESCANS_BETWEEN_CHECKS = 4
_GONE = "gone"


class Namespaces:
    def __init__(self, settings: Settings, states: Latest[NodeState], book: TenancyBook) -> None:
        self._settings, self._states, self._book = settings, states, book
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
                records = self._book.records or ()
                if uid := await self.uid(name):
                    await self._note(name, uid, records)
            pause = self._settings.rescan_interval * _RESCANS_BETWEEN_CHECKS
            await first_of(asyncio.sleep(pause), self._another_than(asked))

    def _retaining(self) -> set[tuple[str, bool]]:
        records = (each for each in self._book.records or () if not each.doubt)
        return {(t.namespace, bool(t.namespace_uid)) for t in records if t.namespace}

    async def _another_than(self, asked: set[tuple[str, bool]]) -> None:
        async for _ in self._states.follow():
            if any(not has_uid for _, has_uid in self._retaining() - asked):
                return

    async def _note(self, name: str, uid: str, before: Sequence[Tenancy]) -> None:
        """Only in the records from before the question: the answer may be older than the others."""

        def checked(record: Tenancy) -> Tenancy:
            if record.namespace != name or record.doubt or record.erasure or record not in before:
                return record
            if uid != _GONE and record.namespace_uid in (None, uid):
                return replace(record, namespace_uid=uid)
            return replace(record, doubt=datareasons.orphaned(name))

        if any(checked(record) != record for record in before):
            with suppress(Refused):
                await self._book.write(lambda stored: tuple(map(checked, stored)))
