"""The HTTP server: /healthz and /readyz are the probes, and any other path gives the metrics.

Each request is answered in a thread of its own. `serve` and the controller both use it.
"""

import logging
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import prometheus_client as prometheus
from prometheus_client.exposition import ThreadingWSGIServer

from deviceplugin.core.names import printable
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.host.io.failures import CannotLook

log = logging.getLogger(__name__)

_OK = "200 OK"
_UNAVAILABLE = "503 Service Unavailable"
_MAX_CONNECTIONS = 32
_RETRY_SECONDS = 0.1

Probe = Callable[[], str | None]
"""Says why a probe fails, or None if it does not."""


@contextmanager
def serving(
    address: tuple[str, int],
    registry: prometheus.CollectorRegistry,
    liveness: Probe,
    readiness: Probe,
) -> Iterator[None]:
    """Answers requests for as long as the context lasts. Raises Refused if it cannot listen."""
    try:
        server = _BoundedServer(address, _QuietHandler)
    except OSError as error:
        host, port = address
        problem = f"cannot listen on {host}:{port} ({error.strerror})"
        raise Refused(Reason(Cause.IN_USE, problem, "choose another --metrics-address")) from error
    server.set_app(_application(registry, {"/healthz": liveness, "/readyz": readiness}))
    server.accepting_thread.start()
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()


def _application(
    registry: prometheus.CollectorRegistry, probes: Mapping[str, Probe]
) -> WSGIApplication:
    metrics: WSGIApplication = prometheus.make_wsgi_app(registry)

    def application(environ: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        if probe := probes.get(environ["PATH_INFO"]):
            if problem := probe():
                return _plain_text(respond, _UNAVAILABLE, printable(problem))
            return _plain_text(respond, _OK, "ok")
        try:
            return metrics(environ, respond)
        except CannotLook as error:
            return _plain_text(respond, _UNAVAILABLE, str(error))

    return application


def _plain_text(respond: StartResponse, status: str, line: str) -> list[bytes]:
    respond(status, [("Content-Type", "text/plain")])
    return [f"{line}\n".encode()]


class _BoundedServer(ThreadingWSGIServer):
    """A server with a thread for each connection, and at most `_MAX_CONNECTIONS` of them.

    Past the limit the oldest connection is cut, so that idle ones cannot keep a probe out.
    """

    request_queue_size = 1024

    def __init__(self, address: tuple[str, int], handler: type[WSGIRequestHandler]) -> None:
        host, _port = address
        # With no host, both families: a pod may have an IPv4 address, an IPv6 one, or both.
        self._is_dual_stack = not host and socket.has_dualstack_ipv6()
        if self._is_dual_stack or ":" in host:
            self.address_family = socket.AF_INET6
        super().__init__(address, handler)
        self._connections: dict[socket.socket, None] = {}
        """The open connections, oldest first."""
        self._free_slots = threading.Semaphore(_MAX_CONNECTIONS)
        self.accepting_thread = threading.Thread(target=self.serve_forever, daemon=True)

    def server_bind(self) -> None:
        if self._is_dual_stack:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        super().server_bind()

    def get_request(self) -> tuple[socket.socket, object]:
        if not self._free_slots.acquire(blocking=False):
            self._cut_oldest_connection()
            self._free_slots.acquire()  # its thread gives the slot back in `close_request`
        try:
            connection, peer = super().get_request()
        except OSError:
            self._free_slots.release()
            time.sleep(_RETRY_SECONDS)  # the socket stays readable while we lack a descriptor
            raise
        self._connections[connection] = None
        return connection, peer

    def _cut_oldest_connection(self) -> None:
        connections = list(self._connections)  # a copy, since other threads remove theirs
        if connections:
            with suppress(OSError):
                connections[0].shutdown(socket.SHUT_RDWR)

    def close_request(self, request: Any) -> None:
        del self._connections[request]
        request.close()
        self._free_slots.release()

    def handle_error(self, request: object, client_address: object) -> None:
        if isinstance(sys.exception(), OSError):
            return  # a client that is slow or has left is no news
        if threading.current_thread() is self.accepting_thread:
            return  # no thread could be started, and the node's loops tell of that shortage
        log.exception("a request for metrics failed")


class _QuietHandler(WSGIRequestHandler):
    """A handler that logs no request, and gives up on a client that stays silent."""

    timeout = 10

    def log_message(self, format: str, *args: object) -> None:
        """Logs nothing: the log has one line for each change, and a scrape is no change."""
