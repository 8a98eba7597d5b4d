"""`kubectl vfio`: the whole cluster's devices, from the nodes' VFIONode objects."""

import asyncio
import functools
import sys
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import click
import msgspec

from deviceplugin import __version__, cli
from deviceplugin.cli import options, output
from deviceplugin.cli.quarantine import reason_or_clear
from deviceplugin.core.nodestate import State
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.doctor import describe
from deviceplugin.doctor.findings import Severity, some
from deviceplugin.fleet import reports, workloads
from deviceplugin.fleet.nodereport import Reported
from deviceplugin.fleet.why import explain
from deviceplugin.kube import client
from deviceplugin.kube.client import ApiClient, ClusterError

_Command = Callable[..., Coroutine[Any, Any, None]]
_REMEDIES: dict[int | None, str] = {
    None: "check that `kubectl get nodes` works",
    401: "log in again",
    403: "ask for the chart's ClusterRole that ends in -viewer, or for `quarantine` in -operator",
}


def _with_api(command: _Command) -> Callable[..., None]:
    @click.option("--kubeconfig", type=click.Path(dir_okay=False), help="As for kubectl.")
    @click.option("--context", help="As for kubectl.")
    @functools.wraps(command)
    def run(kubeconfig: str | None, context: str | None, **rest: object) -> None:
        try:
            asyncio.run(command(client.as_kubectl(kubeconfig, context), **rest))
        except ClusterError as error:
            remedy = _REMEDIES.get(error.status, "try again")
            raise Refused(Reason(Cause.UNREADABLE, str(error), remedy)) from error

    return run


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="kubectl-vfio")
def commands() -> None:
    """See and manage the VFIO devices of a whole cluster.

    It needs `cluster.enabled: true` in the chart of vfio-device-plugin.
    """


@commands.command("list")
@click.option("--node", help="Only this node's.")
@click.option("--resource", help="Only this resource's.")
@click.option("--state", type=click.Choice([each.value for each in State]), help="Only these.")
@click.option("--pod", metavar="[NAMESPACE/]NAME", help="Only this pod's.")
@options.output()
@_with_api
async def list_devices(
    api: ApiClient,
    node: str | None,
    resource: str | None,
    state: str | None,
    pod: str | None,
    output_format: str,
) -> None:
    """Show every node's devices, who has them, and why one is withheld."""
    nodes = await reports.read(api, node)
    devices = reports.devices(nodes, resource, state, pod)
    if output_format == "json":
        output.as_json({"devices": devices})
    elif devices:
        rows = [
            (
                d["node"] + " (stale)" * d["stale"],
                d["id"],
                d["resource"],
                d["state"],
                describe.who(d) or d["reason"],
            )
            for d in devices
        ]
        output.table(
            ("NODE", "DEVICE", "RESOURCE", "STATE", "BY, OR WHY"),
            rows,
            [None] * len(rows),
            cut=False,
        )
    else:
        click.echo("No devices." if nodes else "No node reports its devices.", err=True)
    _note_gaps(nodes)


def _note_gaps(nodes: Sequence[Reported]) -> None:
    gaps: dict[str, list[str]] = {}
    for each in nodes:
        for gap in filter(None, (each.stale and f"stale, since {each.stale}", each.report.omitted)):
            gaps.setdefault(gap, []).append(each.node)
    for gap, names in gaps.items():
        output.note(f"{some(names)}: {gap}.")


@commands.command()
@click.argument("target", metavar="pod/NAME|vm/NAME|vmi/NAME")
@click.option("-n", "--namespace", help="As for kubectl.")
@options.output()
@_with_api
async def why(api: ApiClient, target: str, namespace: str | None, output_format: str) -> None:
    """Say why a pod or a VM is Pending, or waits for its device."""
    kind, _, name = target.rpartition("/")
    if not (plural := workloads.KINDS.get(kind.lower().partition(".")[0] or "pod")) or not name:
        raise click.UsageError(f"{target!r}: expected pod/NAME, vm/NAME or vmi/NAME")
    nodes = await reports.read(api)
    workload = await workloads.read(api, plural, namespace or api.namespace, name, nodes)
    found = explain(workload, nodes)
    if output_format == "json":
        output.as_json(msgspec.to_builtins(found))
        return
    asks = ", ".join(f"{count} of {name}" for name, count in found.asks.items())
    where = f" on {workload.node}" if workload.node else ""
    output.paragraph(
        f"{target} is {workload.phase}{where}. It asks for {asks or 'no device of ours'}."
    )
    for cause in found.causes:
        output.paragraph(cause, "Cause: ")
    for device in found.devices:
        output.paragraph(device, "  - ")
    if not found.causes:
        click.echo("Devices are not the cause.")
    for remark in found.remarks:
        output.paragraph(remark, "Note: ")


@commands.command()
@click.argument("node")
@click.argument("address", callback=options.device_id)
@click.option("--reason", help="Why it is taken out of service. It is shown beside the device.")
@click.option("--clear", is_flag=True, help="Put it back, and forget its hardware faults.")
@click.option(
    "--timeout",
    "seconds",
    default=30,
    type=click.IntRange(0, 3600),
    show_default=True,
    help="Seconds to wait for the node.",
)
@_with_api
async def quarantine(
    api: ApiClient, node: str, address: str, reason: str | None, clear: bool, seconds: int
) -> None:
    """Take a device out of service, or put it back. A VM that has it keeps it."""
    await reports.quarantine(api, node, address, reason_or_clear(reason, clear), seconds)
    output.paragraph(f"{address} on {node} is {'no longer ' if clear else ''}quarantined")


@commands.command()
@options.output()
@_with_api
async def doctor(api: ApiClient, output_format: str) -> None:
    """Show every node's findings, and check KubeVirt's settings. Exits with 1 on a fault."""
    nodes = await reports.read(api)
    found = await reports.findings(api, nodes)
    faults = sum(each.finding.severity is Severity.FAULT for each in found)
    if output_format == "json":
        output.as_json(
            {
                "findings": [
                    {**msgspec.to_builtins(each.finding), "nodes": each.nodes} for each in found
                ]
            }
        )
    else:
        for each in found:
            output.finding(
                each.finding.severity, each.finding.problem, each.finding.remedy, some(each.nodes)
            )
        click.echo(f"Faults: {faults}. Warnings: {len(found) - faults}. Nodes: {len(nodes)}.")
    sys.exit(1 if faults else 0)


def main() -> None:
    cli.run(commands, "kubectl vfio")


if __name__ == "__main__":
    main()
