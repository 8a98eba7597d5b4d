"""Waits for the nodes' reports, for the commands that people type right after `helm`.

Helm's `--wait` can return before any pod is ready, as Helm 3 does on a cluster of one node. And it
never waits for kubelet to pass an edited ConfigMap on, which can take a minute.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import click

from deviceplugin.cli import output
from deviceplugin.cli.kubectl import flags
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.doctor.findings import short_list
from deviceplugin.fleet import reports
from deviceplugin.fleet.reported import Fleet
from deviceplugin.kube.client import ApiClient

_POLL_SECONDS = 1

timeout: Callable[[Any], Any] = click.option(
    "--timeout",
    "seconds",
    default=120,
    type=flags.parse_seconds,
    metavar="DURATION",
    show_default=True,
    help="How long to wait for the nodes' reports: seconds, or as in 2m.",
)


async def current_fleet(api: ApiClient, seconds: float, node: str | None = None) -> Fleet:
    """The reports of all nodes, or of one, once they are of the current configuration.

    After `seconds`, a note names the nodes that are late, and the reports are taken as they are.
    Raises Refused if no node has reported at all by then.
    """
    deadline = time.monotonic() + seconds
    shown = None
    while True:
        fleet = await reports.read(api, node)
        awaited = fleet.awaited(await reports.config_digests(api, fleet.nodes))
        if (fleet.nodes and not awaited) or time.monotonic() >= deadline:
            break
        whom = short_list(awaited) or node or "the plugin's pods"
        if whom != shown:
            left = round(deadline - time.monotonic())
            output.paragraph(f"Waiting up to {left} s for {whom} to report...", err=True)
            shown = whom
        await asyncio.sleep(_POLL_SECONDS)

    if not any(reported.report.version for reported in fleet.nodes):
        raise Refused(_no_report(node))
    if awaited:
        output.note(
            f"{short_list(awaited)} did not report on the current configuration within "
            f"{seconds:g} s. `kubectl vfio doctor` says why."
        )
    return fleet


def _no_report(node: str | None) -> Reason:
    problem = f"no node {node} has reported" if node else "no node of this cluster has reported"
    remedy = (
        "try again once `kubectl get pods -A -l vfio.local/reports -o wide` shows a ready plugin "
        "there; the chart needs `cluster.enabled: true` for that"
    )
    return Reason(Cause.GONE, problem, remedy)
