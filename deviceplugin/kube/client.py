"""Calls to the API server. Objects are plain JSON, and every failure is a `ClusterError`.

lightkube finds the server and logs in. The paging and the watch are our own, since those of
lightkube 1.0.2 cannot do the following:

- Ask for metadata only, as `serve` does to follow its Node's labels. That takes an Accept header.
  lightkube's `list` and `watch` take no headers, and its watch drops any that it is handed.
- Return a Table, as `kubectl vfio` needs for a fleet's Nodes and pods. Besides the header, that
  takes reading `rows`, and lightkube refuses a page that has no `items`.
- Split a watch into events safely. lightkube uses `aiter_lines`, which also splits at Unicode's
  line separators. JSON need not escape those, so a U+0085 in an annotation would fail the watch.
- Pause before it resumes a watch that the server has ended. lightkube can pause after an error,
  but otherwise reconnects at once, and so spins against a server that ends each watch early.
- Notice a connection that has died silently. lightkube's watch has no read timeout.
"""

import asyncio
import random
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager, suppress
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import httpx2
import lightkube
import msgspec
import yaml
from lightkube.config import client_adapter

from deviceplugin import __version__
from deviceplugin.core.names import DOMAIN, PROGRAM

Json = dict[str, Any]
Query = Mapping[str, str]

PLAIN_JSON = "application/json"
# The media types of the three kinds of patch.
MERGE = "application/merge-patch+json"
APPLY = "application/apply-patch+yaml"
JSON_PATCH = "application/json-patch+json"
# The media types that ask for less than whole objects.
METADATA = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json"
METADATA_LIST = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"
TABLE = "application/json;as=Table;g=meta.k8s.io;v=v1"

_CALL_SECONDS = 10
_PROXY_CALL_SECONDS = 120
"""A call through `kubectl proxy` may first have a person log in."""
_THROTTLED_SECONDS = 20
"""The time for which a call is tried again while the server answers "too many requests"."""
_MAX_RETRY_AFTER_SECONDS = 300
_WATCH_SECONDS = 300
"""A watch asks to last between this and twice this, so that nodes do not all resume together."""
_STEADY_WATCH_SECONDS = 10
"""A watch that has lasted longer than this is resumed with no pause."""
_FIRST_PAUSE_SECONDS = 0.5
_OBJECTS_PER_PAGE = 500
_MAX_ERROR_TEXT = 300
_FAILURES = (
    # The connection, or the kubeconfig, is at fault.
    httpx2.HTTPError,
    httpx2.InvalidURL,
    lightkube.ConfigError,
    yaml.YAMLError,
    OSError,
    # An answer does not have the expected shape.
    LookupError,
    ValueError,
    RecursionError,
    msgspec.MsgspecError,
)


class ClusterError(Exception):
    """The API server is away, or said no. Trying again may help."""

    def __init__(self, text: str, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(text)
        self.status = status
        """The HTTP status with which the API server refused. None if it gave no usable answer."""
        self.retry_after = retry_after
        """The seconds for which the server has asked to be left alone."""


class Backoff:
    """Pauses that double, with jitter, so that a fleet does not come back all at once."""

    def __init__(self, longest: float = 30) -> None:
        self._longest = longest
        self._next = _FIRST_PAUSE_SECONDS

    def reset(self) -> None:
        self._next = _FIRST_PAUSE_SECONDS

    async def pause(self, error: ClusterError | None = None) -> None:
        """Sleeps for the next pause, or for as long as the error asks, if that is longer."""
        seconds = max(self._next, error.retry_after if error else 0)
        self._next = min(self._next * 2, self._longest)
        await asyncio.sleep(seconds * random.uniform(1, 1.5))


def segment(name: str) -> str:
    """The name, escaped so that it stays one segment of a URL's path."""
    return quote(name, safe="")


def in_cluster(kubeconfig: str | None) -> "ApiClient":
    """The client of `serve` and the controller. With no kubeconfig, it is the pod's account.

    It never goes through a proxy that the environment names.
    """

    def connect() -> httpx2.AsyncClient:
        if kubeconfig:
            config = lightkube.KubeConfig.from_file(kubeconfig).get()
        else:
            config = lightkube.KubeConfig.from_service_account().get()
        if not config or not config.user:
            raise ValueError("the kubeconfig names no user")
        parameters = client_adapter.ConnectionParams(httpx2.Timeout(_CALL_SECONDS), trust_env=False)
        return client_adapter.AsyncClient(config, parameters)

    return ApiClient(connect)


def through_proxy(socket: str, call_seconds: float = 0) -> "ApiClient":
    """A client for the `kubectl proxy` that listens on this Unix socket.

    `call_seconds` is how long to wait for an answer, or 0 for the default.
    """
    transport = httpx2.AsyncHTTPTransport(uds=socket, verify=False)  # it is plain HTTP

    def connect() -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            base_url="http://localhost",
            transport=transport,
            timeout=call_seconds or _PROXY_CALL_SECONDS,
            trust_env=False,
        )

    return ApiClient(connect)


@contextmanager
def as_cluster_error() -> Iterator[None]:
    """Turns the failures of a call into a `ClusterError`.

    Also put it around code that picks an answer apart, since that may not have the expected shape.
    """
    try:
        yield
    except _FAILURES as error:
        cause = str(error) or type(error).__name__
        raise ClusterError(f"cannot use the API server ({cause})") from error


class ApiClient:
    """The API server. `connect` is not called before the first request, and again if it failed."""

    def __init__(self, connect: Callable[[], httpx2.AsyncClient]) -> None:
        self._connect = connect
        self._client: httpx2.AsyncClient | None = None

    async def _http(self) -> httpx2.AsyncClient:
        if self._client is None:
            try:
                client = await asyncio.to_thread(self._connect)  # which reads the credentials
            except RuntimeError as error:  # there is no thread to spare
                raise OSError(error) from error
            client.headers["User-Agent"] = f"{PROGRAM}/{__version__}"
            self._client = self._client or client  # another task may have been quicker
        return self._client

    async def call(
        self,
        method: str,
        path: str,
        body: object = None,
        query: Query | None = None,
        media_type: str = PLAIN_JSON,
    ) -> Json:
        """Makes one request as `raw` does, and decodes the answer."""
        answer = await self.raw(method, path, body, query, media_type)
        with as_cluster_error():
            return msgspec.json.decode(answer, type=dict)

    async def raw(
        self,
        method: str,
        path: str,
        body: object = None,
        query: Query | None = None,
        media_type: str = PLAIN_JSON,
    ) -> bytes:
        """Makes one request, and returns the answer's bytes. It waits out a short throttling.

        `media_type` is that of the body. With no body, it is the one that the answer should have.
        """
        if body is None:
            content = None
            headers = {"Accept": media_type}
        else:
            content = msgspec.json.encode(body)
            headers = {"Content-Type": media_type}
        params = dict(query or {})
        if method not in ("GET", "DELETE"):
            params["fieldManager"] = DOMAIN

        deadline = time.monotonic() + _THROTTLED_SECONDS
        backoff = Backoff()
        while True:
            with as_cluster_error():
                http = await self._http()
                response = await http.request(
                    method, path, params=params, headers=headers, content=content
                )
                if response.is_success:
                    return response.content
            error = _error_from(response)
            is_throttled = error.status == HTTPStatus.TOO_MANY_REQUESTS
            if not is_throttled or time.monotonic() + error.retry_after > deadline:
                raise error
            await backoff.pause(error)

    async def get(self, path: str) -> Json | None:
        """The object at the path, or None if there is none."""
        try:
            return await self.call("GET", path)
        except ClusterError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def pages(
        self, path: str, query: Query | None = None, media_type: str = PLAIN_JSON
    ) -> AsyncIterator[Json]:
        """Each page of a list, as the server has sent it."""
        page_query = {"limit": str(_OBJECTS_PER_PAGE), **(query or {})}
        while True:
            page = await self.call("GET", path, query=page_query, media_type=media_type)
            yield page
            token = page.get("metadata", {}).get("continue")
            if not token:
                return
            page_query["continue"] = token

    async def items(
        self, path: str, query: Query | None = None, media_type: str = PLAIN_JSON
    ) -> tuple[list[Json], str]:
        """All the objects of a list, and the version from which to watch them."""
        pages = [page async for page in self.pages(path, query, media_type)]
        with as_cluster_error():
            objects = [item for page in pages for item in page.get("items") or ()]
            return objects, pages[-1]["metadata"]["resourceVersion"]

    async def watch(
        self, path: str, query: Query, version: str, media_type: str = PLAIN_JSON
    ) -> AsyncGenerator[Json]:
        """Each change to a list's objects after `version`, as a watch event.

        A watch that the server ends is resumed. The events stop only once the server no longer has
        the version to resume from, and the caller must then list the objects again.
        """
        backoff = Backoff()
        while True:
            began = time.monotonic()
            try:
                async with aclosing(self._watch_once(path, query, version, media_type)) as events:
                    async for event in events:
                        version = event["object"]["metadata"]["resourceVersion"]
                        if event["type"] != "BOOKMARK":  # which brings only a newer version
                            yield event
            except ClusterError as error:
                if error.status != HTTPStatus.GONE:
                    raise
                await backoff.pause()
                return
            if time.monotonic() - began > _STEADY_WATCH_SECONDS:
                backoff.reset()
            else:
                await backoff.pause()

    async def _watch_once(
        self, path: str, query: Query, version: str, media_type: str
    ) -> AsyncGenerator[Json]:
        """The events of one watch request, until its connection ends or falls silent."""
        seconds = random.randrange(_WATCH_SECONDS, 2 * _WATCH_SECONDS)
        params = {
            **query,
            "watch": "1",
            "allowWatchBookmarks": "true",
            "resourceVersion": version,
            "timeoutSeconds": str(seconds),
        }
        # A connection can die without a word, so we stop listening soon after the server should.
        timeout = httpx2.Timeout(_CALL_SECONDS, read=seconds + _CALL_SECONDS)
        with as_cluster_error(), suppress(httpx2.ReadTimeout, httpx2.RemoteProtocolError):
            http = await self._http()
            async with http.stream(
                "GET", path, params=params, headers={"Accept": media_type}, timeout=timeout
            ) as response:
                if not response.is_success:
                    await response.aread()
                    raise _error_from(response)
                async for line in _lines(response):
                    event = msgspec.json.decode(line, type=dict)
                    if event["type"] == "ERROR":
                        status = event["object"]
                        text = f"the API server said: {status.get('message')}"
                        raise ClusterError(text, status.get("code"))
                    yield event


async def _lines(response: httpx2.Response) -> AsyncIterator[bytes]:
    """The lines of a stream that are not empty. Unlike in `aiter_lines`, only LF ends a line."""
    unfinished = b""
    async for chunk in response.aiter_bytes():
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        for line in lines:
            if line:
                yield line


def _error_from(response: httpx2.Response) -> ClusterError:
    """The error for an answer that is not a success."""
    said = response.text[:_MAX_ERROR_TEXT].strip() or response.reason_phrase
    if response.is_server_error and not response.content.startswith(b"{"):
        # The API server would have answered in JSON, so this is a proxy that cannot reach it.
        return ClusterError(f"cannot use the API server ({said})")
    with suppress(msgspec.DecodeError, LookupError):
        said = msgspec.json.decode(response.content, type=dict)["message"]
    header = response.headers.get("Retry-After", "")
    seconds = int(header) if header.isascii() and header.isdigit() else 0
    retry_after = min(seconds, _MAX_RETRY_AFTER_SECONDS)
    return ClusterError(f"the API server said: {said}", response.status_code, retry_after)
