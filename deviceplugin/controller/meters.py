"""The controller's metrics. docs/monitoring.md lists them."""

from collections import Counter

import prometheus_client as prometheus

from deviceplugin.controller.decision import Decision
from deviceplugin.controller.verdicts import WaitState
from deviceplugin.core.names import printable
from deviceplugin.metrics import PREFIX

_PREFIX = PREFIX + "controller_"


class ControllerMeters:
    """The metrics of one process, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self.assignments = prometheus.Counter(
            _PREFIX + "assignments", "Cards that it has asked for.", ["resource"], registry=registry
        )
        self.failed_writes = prometheus.Counter(
            _PREFIX + "failed_writes", "Assignments that it could not write.", registry=registry
        )
        self._waiting = prometheus.Gauge(
            _PREFIX + "waiting_pods", "Pods that wait for a card.", ["state"], registry=registry
        )
        self._stopped = prometheus.Gauge(
            _PREFIX + "model_stopped",
            "Always 1, for each model of card that it no longer changes.",
            ["pci_id"],
            registry=registry,
        )
        self._stopped_models: set[str] = set()
        self._seconds = prometheus.Histogram(
            _PREFIX + "decision_seconds", "How long each decision has taken.", registry=registry
        )

    def decided(self, decision: Decision, seconds: float) -> None:
        self._seconds.observe(seconds)
        states = Counter(verdict.state for _, verdict in decision.waiting)
        for state in WaitState:
            self._waiting.labels(state).set(states[state])
        stopped = set(map(printable, decision.stopped))
        for model in self._stopped_models - stopped:
            self._stopped.remove(model)
        for model in stopped:
            self._stopped.labels(model).set(1)
        self._stopped_models = stopped
