"""The metrics and the probes of `serve`.

Each request is answered in a thread of its own, beside the event loop. Those threads change nothing
of the node, and take no lock on it. They read its last published state, which is immutable, and a
few of its attributes.
"""

import time
from contextlib import AbstractContextManager
from functools import partial

import prometheus_client as prometheus

from deviceplugin.metrics import http
from deviceplugin.metrics.events import CountingMeter
from deviceplugin.metrics.states import NodeCollector
from deviceplugin.node.node import Node

_STUCK_INTERVALS = 3
_STUCK_SECONDS = 10
"""The loop is stuck once its last scan is older than those rescan intervals and these seconds."""


def serving(node: Node, address: tuple[str, int]) -> AbstractContextManager[None]:
    """Answers requests for as long as the context lasts. Raises Refused if it cannot listen."""
    registry = prometheus.CollectorRegistry()
    prometheus.ProcessCollector(registry=registry)
    registry.register(NodeCollector(node))
    node.count_with(CountingMeter(registry))
    probes = partial(_why_not_alive, node), partial(_why_not_ready, node)
    return http.serving(address, registry, *probes)


def _why_not_alive(node: Node) -> str | None:
    """Why the liveness probe fails, if it does. Kubelet then restarts us.

    So only what a restart may mend counts: not a card or disk that hangs, nor an absent kubelet.
    """
    if names := node.registrations.stuck():
        return f"cannot register {', '.join(names)} with kubelet, which is there"
    age = time.monotonic() - node.scanned_at
    if age > _STUCK_INTERVALS * node.settings.rescan_interval + _STUCK_SECONDS:
        return f"the last scan was {age:.0f} s ago"
    return None


def _why_not_ready(node: Node) -> str | None:
    """Why the readiness probe fails, if it does."""
    if not node.started:
        return "the first scan has not ended"
    # A pod that starts on a broken configuration is not ready, which halts a rollout. After a bad
    # edit a running pod stays ready, or Kubernetes would feel free to replace every pod at once.
    if node.live_config.never_accepted:
        return str(node.live_config.problems.reason or "the configuration is broken")
    if failures := list(node.report_failures.values()):
        return failures[0]
    waiting = [
        name for name, pool in node.state.pools.items() if not node.is_registered(pool.resource)
    ]
    return f"not registered with kubelet: {', '.join(waiting)}" if waiting else None
