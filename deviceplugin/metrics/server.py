"""The HTTP server, and the probes. Its threads only read immutable states."""

import logging
import socket
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler
from wsgiref.types import StartResponse, WSGIEnvironment

import prometheus_client as prometheus
from prometheus_client.exposition import ThreadingWSGIServer

from deviceplugin.core.names import printable
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.host.io.failures import CannotLook
from deviceplugin.metrics.events import CountingMeter
from deviceplugin.metrics.states import NodeCollector
from deviceplugin.node.node import Node

log = logging.getLogger(__name__)
_MAX_CONNECTIONS = 32
_RETRY_SECONDS = 0.1
_STUCK_SECONDS = 10
"""A scan that is this much later than three intervals means that the loop is stuck."""


@contextmanager
def serving(node: Node, address: tuple[str, int]) -> Iterator[None]:
    registry = prometheus.CollectorRegistry()
    prometheus.ProcessCollector(registry=registry)
    registry.register(NodeCollector(node))
    node.count_with(CountingMeter(registry))
    metrics = prometheus.make_wsgi_app(registry)
    probes = {"/healthz": _why_not_alive, "/readyz": _why_not_ready}

    def application(environ: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        if probe := probes.get(environ["PATH_INFO"]):
            problem = probe(node)
            status = "503 Service Unavailable" if problem else "200 OK"
            respond(status, [("Content-Type", "text/plain")])
            return [f"{problem or 'ok'}\n".encode()]
        try:
            body: Iterable[bytes] = metrics(environ, respond)
        except CannotLook as error:
            respond("503 Service Unavailable", [("Content-Type", "text/plain")])
            return [f"{error}\n".encode()]
        return body

    try:
        server = _BoundedServer(address, _QuietHandler)
    except OSError as error:
        problem = f"cannot listen on {address[0]}:{address[1]} ({error.strerror})"
        raise Refused(Reason(Cause.IN_USE, problem, "choose another --metrics-address")) from error
    server.set_app(application)
    server.thread.start()
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()


def _why_not_alive(node: Node) -> str | None:
    """Only what a restart may mend counts, so no card or disk that hangs, and no absent kubelet."""
    if names := node.registrations.stuck():
        return printable(f"cannot register {', '.join(names)} with kubelet, which is there")
    age = time.monotonic() - node.scanned_at
    stuck = age > 3 * node.settings.rescan_interval + _STUCK_SECONDS
    return f"the last scan was {age:.0f} s ago" if stuck else None


def _why_not_ready(node: Node) -> str | None:
    if not node.started:
        return "the first scan has not ended"
    # This halts a rollout. After a mere edit we stay ready, or Kubernetes would feel free to
    # replace the pods of all nodes at once.
    if node.live_config.never_accepted:
        return printable(str(node.live_config.problems.reason or "the configuration is broken"))
    if failures := list(node.report_failures.values()):
        return printable(failures[0])
    waiting = [
        name for name, pool in node.state.pools.items() if not node.is_registered(pool.resource)
    ]
    return f"not registered with kubelet: {', '.join(waiting)}" if waiting else None


class _BoundedServer(ThreadingWSGIServer):
    """Past the limit the oldest connection is cut, so that idle ones cannot keep a probe out."""

    request_queue_size = 1024

    def __init__(self, address: tuple[str, int], handler: type[WSGIRequestHandler]) -> None:
        # With no host, both families: a pod may have an IPv4 address, an IPv6 one, or both.
        self._is_dual_stack = not address[0] and socket.has_dualstack_ipv6()
        if self._is_dual_stack or ":" in address[0]:
            self.address_family = socket.AF_INET6
        super().__init__(address, handler)
        self._connections: dict[socket.socket, None] = {}
        self._room = threading.Semaphore(_MAX_CONNECTIONS)
        self.thread = threading.Thread(target=self.serve_forever, daemon=True)

    def server_bind(self) -> None:
        if self._is_dual_stack:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        super().server_bind()

    def get_request(self) -> tuple[socket.socket, object]:
        if not self._room.acquire(blocking=False):
            for oldest in list(self._connections)[:1]:
                with suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)
            self._room.acquire()
        try:
            connection, peer = super().get_request()
        except OSError:
            self._room.release()
            time.sleep(_RETRY_SECONDS)  # the socket stays readable while we lack a descriptor
            raise
        self._connections[connection] = None
        return connection, peer

    def close_request(self, request: Any) -> None:
        del self._connections[request]
        request.close()
        self._room.release()

    def handle_error(self, request: object, client_address: object) -> None:
        # A client that is slow or has left is no news. The loops tell of a shortage of threads.
        if (
            not isinstance(sys.exception(), OSError)
            and threading.current_thread() is not self.thread
        ):
            log.exception("a request for metrics failed")


class _QuietHandler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: object) -> None:
        """A scrape is no change."""
