"""The HTTP server, and the probes. Its threads only read immutable states."""

import socket
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from wsgiref.simple_server import WSGIRequestHandler
from wsgiref.types import StartResponse, WSGIEnvironment

import prometheus_client as prometheus
from prometheus_client.exposition import ThreadingWSGIServer

from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.metrics.events import CountingMeter
from deviceplugin.metrics.states import NodeCollector
from deviceplugin.node.reconciler import Node

_STUCK_SECONDS = 10
"""A scan that is this much later than three intervals means that the loop is stuck."""


@contextmanager
def serving(node: Node, address: tuple[str, int]) -> Iterator[None]:
    registry = prometheus.CollectorRegistry()
    prometheus.ProcessCollector(registry=registry)
    registry.register(NodeCollector(node))
    node.gate.meter = CountingMeter(registry)
    metrics = prometheus.make_wsgi_app(registry)
    probes = {"/healthz": _why_not_alive, "/readyz": _why_not_ready}

    def application(environ: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        if probe := probes.get(environ["PATH_INFO"]):
            problem = probe(node)
            status = "503 Service Unavailable" if problem else "200 OK"
            respond(status, [("Content-Type", "text/plain")])
            return [f"{problem or 'ok'}\n".encode()]
        body: Iterable[bytes] = metrics(environ, respond)
        return body

    class Server(ThreadingWSGIServer):
        address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET

    try:
        server = Server(address, _QuietHandler)
    except OSError as error:
        problem = f"cannot listen on {address[0]}:{address[1]} ({error.strerror})"
        raise Refused(Reason(Cause.IN_USE, problem, "choose another --metrics-address")) from error
    server.set_app(application)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()


def _why_not_alive(node: Node) -> str | None:
    age = time.monotonic() - node.scanned_at
    stuck = age > 3 * node.settings.rescan_interval + _STUCK_SECONDS
    return f"the last scan was {age:.0f} s ago" if stuck else None


def _why_not_ready(node: Node) -> str | None:
    if not node.started:
        return "the first scan has not ended"
    waiting = [
        name for name, pool in node.state.pools.items() if not node.is_registered(pool.resource)
    ]
    return f"not registered with kubelet: {', '.join(waiting)}" if waiting else None


class _QuietHandler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: object) -> None:
        """A scrape is no change."""
