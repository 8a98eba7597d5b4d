"""Keeps a summary of each object of one kind current, by a list and then a watch."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing
from http import HTTPStatus
from typing import Generic, TypeVar

from deviceplugin.kube.client import ApiClient, Backoff, ClusterError, Json, Query, as_cluster_error
from deviceplugin.logs import ProblemLog

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_NO_SUCH_KIND_SECONDS = 60
"""How often to look whether the cluster has come to have a kind that it lacked."""


class Mirror(Generic[_T]):
    """The objects at one path of the API server."""

    def __init__(
        self,
        api: ApiClient,
        path: str,
        summarize: Callable[[Json], _T | None],
        on_change: Callable[[], None],
        query: Query | None = None,
    ) -> None:
        """`summarize` may return None for an object that is of no interest."""
        self._api, self._path, self._query = api, path, dict(query or {})
        self._summarize, self._on_change = summarize, on_change
        self._kind = path.rpartition("/")[2]
        self._problems = ProblemLog(f"the controller can read {self._kind} again")
        self.objects: dict[str, _T] = {}
        """The summaries, by `namespace/name`, or by name where the kind has no namespaces."""
        self.why_behind: str | None = f"the {self._kind} have yet to be read"
        """Why `objects` may be out of date, if so."""

    async def run(self) -> None:
        """Follows the objects for ever."""
        backoff = Backoff()
        while True:
            try:
                await self._follow(backoff)
            except ClusterError as error:
                if error.status == HTTPStatus.NOT_FOUND:  # as for claims, on a cluster without DRA
                    self._replace_all({})
                    await asyncio.sleep(_NO_SUCH_KIND_SECONDS)
                    continue
                self.why_behind = f"cannot read {self._kind}: {error}"
                self._problems.report(self.why_behind)
                await backoff.pause(error)

    async def _follow(self, backoff: Backoff) -> None:
        """Lists the objects and watches them, until they have to be listed again."""
        listed: dict[str, _T | None] = {}
        version = ""
        async for page in self._api.pages(self._path, self._query):
            with as_cluster_error():
                version = page["metadata"]["resourceVersion"]
                listed |= {_key(body): self._summary(body) for body in page.get("items") or ()}
        self._replace_all({key: summary for key, summary in listed.items() if summary is not None})

        watched = {key: value for key, value in self._query.items() if key != "limit"}
        async with aclosing(self._api.watch(self._path, watched, version)) as events:
            async for event in events:
                backoff.reset()
                is_gone = event["type"] == "DELETED"
                self._set(
                    _key(event["object"]), None if is_gone else self._summary(event["object"])
                )
        self.why_behind = f"the {self._kind} are being read anew"

    def _summary(self, body: Json) -> _T | None:
        """The object's summary. One that cannot be read is left out, so that it stops no other."""
        try:
            with as_cluster_error():
                return self._summarize(body)
        except (ClusterError, TypeError, ArithmeticError) as error:
            log.warning(
                "%s/%s is passed over: %s", self._kind, _key(body), error.__cause__ or error
            )
            return None

    def _replace_all(self, objects: dict[str, _T]) -> None:
        self.objects, self.why_behind = objects, None
        self._problems.report(None)
        self._on_change()

    def _set(self, key: str, summary: _T | None) -> None:
        if self.objects.get(key) == summary:
            return
        if summary is None:
            del self.objects[key]
        else:
            self.objects[key] = summary
        self._on_change()


def _key(body: Json) -> str:
    metadata = body["metadata"]
    return "/".join(filter(None, (metadata.get("namespace"), metadata["name"])))
