"""The metrics that are counted as things happen: calls, hand-offs and registrations."""

from collections.abc import Iterator
from contextlib import contextmanager

import prometheus_client as prometheus

from deviceplugin.metrics import PREFIX
from deviceplugin.node.reports.meter import Meter

_BUCKET_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 25, 45)


class CountingMeter(Meter):
    """A `Meter` that counts into a Prometheus registry. `Meter` says when each method is called."""

    def __init__(self, registry: prometheus.CollectorRegistry) -> None:
        def counter(name: str, meaning: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(PREFIX + name, meaning, labels, registry=registry)

        def seconds(name: str, meaning: str, *labels: str) -> prometheus.Histogram:
            return prometheus.Histogram(
                PREFIX + name, meaning, labels, registry=registry, buckets=_BUCKET_SECONDS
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
        self._refusals.labels(resource).inc(1 if refused else 0)
        if waited is not None:
            self._waits.labels(resource).observe(waited)

    def registered(self, resource: str) -> None:
        self._registrations.labels(resource).inc()
        # Naming a series creates it at 0. An alert on increase() would miss one that is born at 1.
        self._refusals.labels(resource)
        self._errors.labels(resource, "Allocate")
