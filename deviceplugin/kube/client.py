"""Calls to the API server. lightkube finds it and logs in; the objects stay plain JSON."""

import asyncio
import random
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager, suppress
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
MERGE, APPLY = "application/merge-patch+json", "application/apply-patch+yaml"
JSON_PATCH = "application/json-patch+json"
METADATA = "application/json;as=PartialObjectMetadata{};g=meta.k8s.io;v=v1,application/json"
TABLE = "application/json;as=Table;g=meta.k8s.io;v=v1"

_CALL_SECONDS = 10
_THROTTLED_SECONDS = 20
_WATCH_SECONDS = 300
_PAGE = "500"
_FAILURES = (
    *(httpx2.HTTPError, httpx2.InvalidURL, lightkube.ConfigError, yaml.YAMLError),
    *(OSError, LookupError, ValueError, RecursionError, msgspec.MsgspecError),
)


class ClusterError(Exception):
    """The API server is away, or said no. Trying again may help."""

    def __init__(self, text: str, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(text)
        self.status = status
        self.retry_after = retry_after


class Backoff:
    """Pauses that double, with jitter, so that a fleet does not come back all at once."""

    def __init__(self, longest: float = 30) -> None:
        self._longest = longest
        self._next = self._first = 0.5

    def reset(self) -> None:
        self._next = self._first

    async def pause(self, error: ClusterError | None = None) -> None:
        least, self._next = self._next, min(self._next * 2, self._longest)
        await asyncio.sleep(max(least, error.retry_after if error else 0) * random.uniform(1, 1.5))


def segment(name: str) -> str:
    return quote(name, safe="")


def in_cluster(kubeconfig: str | None) -> "ApiClient":
    """As `serve` logs in: by its service account, and never through a proxy."""

    def connect() -> httpx2.AsyncClient:
        kind = lightkube.KubeConfig
        config = (kind.from_file(kubeconfig) if kubeconfig else kind.from_service_account()).get()
        if not config or not config.user:
            raise ValueError("the kubeconfig names no user")
        parameters = client_adapter.ConnectionParams(httpx2.Timeout(_CALL_SECONDS), trust_env=False)
        return client_adapter.AsyncClient(config, parameters)

    return ApiClient(connect)


def through(socket: str) -> "ApiClient":
    """For `kubectl proxy`, which may first have a person log in."""
    transport = httpx2.AsyncHTTPTransport(uds=socket, verify=False)  # it is plain HTTP
    return ApiClient(
        lambda: httpx2.AsyncClient(
            base_url="http://localhost", transport=transport, timeout=120, trust_env=False
        )
    )


@contextmanager
def translated() -> Iterator[None]:
    """Also for code that picks an answer apart, since that may not have the expected shape."""
    try:
        yield
    except _FAILURES as error:
        cause = str(error) or type(error).__name__
        raise ClusterError(f"cannot use the API server ({cause})") from error


class ApiClient:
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
            self._client = self._client or client
        return self._client

    async def call(
        self,
        method: str,
        path: str,
        body: object = None,
        query: Query | None = None,
        kind: str = "application/json",
    ) -> Json:
        answer = await self.raw(method, path, body, query, kind)
        with translated():
            return msgspec.json.decode(answer, type=dict)

    async def raw(
        self,
        method: str,
        path: str,
        body: object = None,
        query: Query | None = None,
        kind: str = "application/json",
    ) -> bytes:
        """`kind` is that of the body, or with none, that of the answer. It waits out a 429."""
        headers = {"Accept" if body is None else "Content-Type": kind}
        query = {
            **(query or {}),
            **({} if method in ("GET", "DELETE") else {"fieldManager": DOMAIN}),
        }
        content = None if body is None else msgspec.json.encode(body)
        deadline, backoff = time.monotonic() + _THROTTLED_SECONDS, Backoff()
        while True:
            with translated():
                http = await self._http()
                response = await http.request(
                    method, path, params=query, headers=headers, content=content
                )
                if response.is_success:
                    return response.content
            error = _refusal(response)
            if error.status != 429 or time.monotonic() + error.retry_after > deadline:
                raise error
            await backoff.pause(error)

    async def get(self, path: str) -> Json | None:
        try:
            return await self.call("GET", path)
        except ClusterError as error:
            if error.status == 404:
                return None
            raise

    async def pages(
        self, path: str, query: Query | None = None, kind: str = "application/json"
    ) -> AsyncIterator[Json]:
        token = None
        while token != "":
            asked = {**(query or {}), "limit": _PAGE, **({"continue": token} if token else {})}
            yield (page := await self.call("GET", path, query=asked, kind=kind))
            token = page.get("metadata", {}).get("continue", "")

    async def items(
        self, path: str, query: Query | None = None, kind: str = "application/json"
    ) -> tuple[list[Json], str]:
        """The objects, and the version from which to watch them."""
        pages = [page async for page in self.pages(path, query, kind)]
        with translated():
            found = [item for page in pages for item in page.get("items") or ()]
            return found, pages[-1]["metadata"]["resourceVersion"]

    async def events(
        self, path: str, query: Query, version: str, kind: str = "application/json"
    ) -> AsyncGenerator[Json]:
        """Resumes a watch that the server ends. It stops once `version` has become too old."""
        backoff = Backoff()
        while True:
            began, seconds = time.monotonic(), random.randrange(_WATCH_SECONDS, 2 * _WATCH_SECONDS)
            asked = {
                **query,
                "watch": "1",
                "allowWatchBookmarks": "true",
                "resourceVersion": version,
            }
            try:
                async with aclosing(self._stream(path, asked, kind, seconds)) as stream:
                    async for event in stream:
                        version = event["object"]["metadata"]["resourceVersion"]
                        if event["type"] != "BOOKMARK":
                            yield event
            except ClusterError as error:
                if error.status != 410:
                    raise
                await backoff.pause()
                return
            if time.monotonic() - began > _CALL_SECONDS:
                backoff.reset()
            else:
                await backoff.pause()

    async def _stream(
        self, path: str, query: Query, kind: str, seconds: int
    ) -> AsyncGenerator[Json]:
        # A connection can die without a word, so we stop listening soon after the server should.
        timeout = httpx2.Timeout(_CALL_SECONDS, read=seconds + _CALL_SECONDS)
        query = {**query, "timeoutSeconds": str(seconds)}
        with translated(), suppress(httpx2.ReadTimeout, httpx2.RemoteProtocolError):
            http = await self._http()
            async with http.stream(
                "GET", path, params=query, headers={"Accept": kind}, timeout=timeout
            ) as response:
                if not response.is_success:
                    await response.aread()
                    raise _refusal(response)
                async for line in _lines(response):
                    event = msgspec.json.decode(line, type=dict)
                    if event["type"] == "ERROR":
                        status = event["object"]
                        raise ClusterError(
                            f"the API server said: {status.get('message')}", status.get("code")
                        )
                    yield event


async def _lines(response: httpx2.Response) -> AsyncIterator[bytes]:
    """Not `aiter_lines`, which also splits at the line separators of Unicode."""
    rest = b""
    async for chunk in response.aiter_bytes():
        *whole, rest = (rest + chunk).split(b"\n")
        for line in filter(None, whole):
            yield line


def _refusal(response: httpx2.Response) -> ClusterError:
    if response.is_server_error and not response.content.startswith(b"{"):  # as a proxy answers
        said = response.text[:300].strip() or response.reason_phrase
        return ClusterError(f"cannot use the API server ({said})")
    said = response.text[:300].strip() or response.reason_phrase
    with suppress(msgspec.DecodeError, LookupError):
        said = msgspec.json.decode(response.content, type=dict)["message"]
    wait = response.headers.get("Retry-After", "")
    seconds = min(int(wait), _WATCH_SECONDS) if wait.isascii() and wait.isdigit() else 0
    return ClusterError(f"the API server said: {said}", response.status_code, seconds)
