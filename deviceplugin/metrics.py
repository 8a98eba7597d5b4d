"""Prometheus metrics and the probes, over HTTP. Its threads only read immutable pictures."""

import asyncio
import socket
import threading
import time
from collections import Counter as Tally
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from wsgiref.simple_server import WSGIRequestHandler
from wsgiref.types import StartResponse, WSGIEnvironment

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import ThreadingWSGIServer
from prometheus_client.registry import Collector

from deviceplugin.core.names import printable
from deviceplugin.core.picture import Standing, State
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.host import pciids, sysfs
from deviceplugin.host.paths import PCI_DEVICES, Paths
from deviceplugin.node.meter import Meter
from deviceplugin.node.reconciler import Node

_PREFIX = "vfio_dp_"
_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 25, 45)
_HEALTH_CAUSES = sorted(
    set(Cause) - {Cause.NOT_SELECTED, Cause.COMPANION, Cause.BAD_REQUEST, Cause.IN_USE}
)
_DEVICE_LABELS = ("address", "pci_id", "model", "iommu_group", "state")
_OWNER_LABELS = ("pod_namespace", "pod_name", "pod_uid", "claim")
_STUCK_SECONDS = 10
"""A scan that is this much later than three intervals means that the loop is stuck."""


@contextmanager
def serving(node: Node, address: tuple[str, int]) -> Iterator[None]:
    registry = prometheus.CollectorRegistry()
    prometheus.ProcessCollector(registry=registry)
    registry.register(_NodeCollector(node))
    node.meter = _CountingMeter(registry)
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
        name for name, pool in node.picture.pools.items() if not node.is_registered(pool.resource)
    ]
    return f"not registered with kubelet: {', '.join(waiting)}" if waiting else None


class _QuietHandler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: object) -> None:
        """A scrape is no change."""


class _CountingMeter(Meter):
    def __init__(self, registry: prometheus.CollectorRegistry) -> None:
        def counter(name: str, meaning: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(_PREFIX + name, meaning, labels, registry=registry)

        def seconds(name: str, meaning: str, *labels: str) -> prometheus.Histogram:
            return prometheus.Histogram(
                _PREFIX + name, meaning, labels, registry=registry, buckets=_SECONDS
            )

        self._calls = counter("rpc_calls", "Calls from kubelet.", "resource", "method")
        self._errors = counter("rpc_errors", "Calls that failed.", "resource", "method")
        self._durations = seconds("rpc_duration_seconds", "Time in a call.", "resource", "method")
        self._waits = seconds("handoff_wait_seconds", "Waits for an earlier holder.", "resource")
        self._refusals = counter("handoff_refusals", "Starts that the gate refused.", "resource")
        self._registrations = counter("registrations", "Registrations with kubelet.", "resource")

    @contextmanager
    def timing(self, resource: str, method: str) -> Iterator[None]:
        labels = resource, method
        self._calls.labels(*labels).inc()
        with (
            self._errors.labels(*labels).count_exceptions(),
            self._durations.labels(*labels).time(),
        ):
            yield

    def handoff(self, resource: str, waited: float | None, refused: bool) -> None:
        self._refusals.labels(resource).inc(refused)
        if waited is not None:
            self._waits.labels(resource).observe(waited)

    def registered(self, resource: str) -> None:
        self._registrations.labels(resource).inc()
        # An alert on increase() misses a series that is born at 1.
        self._refusals.labels(resource)
        self._errors.labels(resource, "Allocate")


class _NodeCollector(Collector):
    def __init__(self, node: Node) -> None:
        self._node = node
        self._loop = asyncio.get_running_loop()

    def collect(self) -> Iterator[Metric]:
        node, picture = self._node, self._node.picture
        offered = [(each.resource.name, each) for each in picture.offered() if each.resource]
        states = Tally((name, each.state) for name, each in offered)
        causes = Tally((name, each.reason.cause) for name, each in offered if each.reason)
        yield _gauge(
            "devices",
            "Advertised devices.",
            ["resource", "state"],
            (((name, state), states[name, state]) for name in picture.pools for state in State),
        )
        yield _gauge(
            "unhealthy_devices",
            "Devices that are advertised as Unhealthy.",
            ["resource", "cause"],
            (((name, c), causes[name, c]) for name in picture.pools for c in _HEALTH_CAUSES),
        )
        models = _models(node.paths, frozenset(each.device.pci_id for _, each in offered))
        yield _gauge(
            "device_info",
            "Always 1; for joins on the device or on its pod.",
            ["resource", *_DEVICE_LABELS, *_OWNER_LABELS],
            (((name, *_describe(each, models)), 1) for name, each in offered),
        )
        correctable = CounterMetricFamily(
            _PREFIX + "pcie_correctable_errors", "Routine; never a fault.", labels=["address"]
        )
        for _, each in offered:
            directory = node.paths.host(f"{PCI_DEVICES}/{each.device.id}")
            correctable.add_metric(
                [each.device.id], sysfs.aer_total(f"{directory}/aer_dev_correctable")
            )
        yield correctable
        yield _gauge(
            "registered",
            "Whether kubelet is listening to the resource.",
            ["resource"],
            (((name,), node.is_registered(pool.resource)) for name, pool in picture.pools.items()),
        )
        for name, meaning, value in (
            (
                "last_scan_age_seconds",
                "Since the host was read.",
                time.monotonic() - node.scanned_at,
            ),
            ("tasks", "asyncio tasks; growth is a leak.", len(asyncio.all_tasks(self._loop))),
            ("config_accepted", "Whether the last edit was.", not node.live_config.notice.problem),
            (
                "state_usable",
                "Whether the state file is in order.",
                not node.ownership.notice.problem,
            ),
        ):
            yield GaugeMetricFamily(_PREFIX + name, meaning, value)


def _gauge(
    name: str, meaning: str, labels: list[str], samples: Iterable[tuple[Iterable[str], float]]
) -> Metric:
    family = GaugeMetricFamily(_PREFIX + name, meaning, labels=labels)
    for values, value in samples:
        family.add_metric([printable(str(text)) for text in values], value)
    return family


@lru_cache(maxsize=1)
def _models(paths: Paths, pci_ids: frozenset[str | None]) -> dict[str | None, str]:
    return pciids.names(paths, pci_ids)


def _describe(standing: Standing, models: dict[str | None, str]) -> list[str]:
    device, owner = standing.device, standing.owner
    namespace, _, pod = ((owner and owner.name) or "").rpartition("/")
    return [
        device.id,
        device.pci_id or "",
        pciids.model(device, models) or "",
        "" if device.group is None else str(device.group),
        standing.state,
        namespace,
        pod,
        owner.pod if owner else "",
        owner.claim.name if owner and owner.claim else "",
    ]
