"""`kubectl vfio why`, `doctor` and `diff`."""

import sys

import click
import msgspec

from deviceplugin.cli import options, output
from deviceplugin.cli.kubectl import flags
from deviceplugin.core.reasons import Refused
from deviceplugin.doctor.findings import Severity, some
from deviceplugin.fleet import asking, checks, proposals, reports, workloads
from deviceplugin.fleet.why import Fit, explain
from deviceplugin.kube import kubectl
from deviceplugin.kube.client import ApiClient, ClusterError
from deviceplugin.kubevirt.permits import KubeVirtSettings


@click.command()
@click.argument("target", metavar="pod/NAME|vm/NAME|vmi/NAME")
@click.option("-n", "--namespace", help="As for kubectl.")
@options.output()
@flags.with_api
async def why(api: ApiClient, target: str, namespace: str | None, output_format: str) -> None:
    """Say why a pod or a VM is Pending, or waits for its device."""
    kind, _, name = target.rpartition("/")
    if not (plural := workloads.KINDS.get(kind.lower().partition(".")[0] or "pod")) or not name:
        raise click.UsageError(f"{target!r}: expected pod/NAME, vm/NAME or vmi/NAME")
    try:
        fleet = await reports.read(api)
    except ClusterError as error:
        if error.status != 403:
            raise
        fleet = None
    namespace = namespace or kubectl.namespace(flags.given())
    workload = await workloads.read(api, plural, namespace, name, fleet)
    found = explain(workload, fleet)
    if output_format == "json":
        output.as_json(msgspec.to_builtins(found))
        return
    asks = ", ".join(f"{count} of {name}" for name, count in found.asks.items())
    where = f" on {workload.node}" if workload.node else ""
    output.paragraph(
        f"{target} is {workload.phase}{where}. It asks for {asks or 'no device of ours'}."
    )
    if found.verdict is Fit.NOT_THE_CAUSE:
        click.echo("Devices are not the cause.")
    for label, texts in (
        ("Cause: ", found.causes),
        ("  - ", found.devices),
        ("Could not check: ", found.unchecked),
        ("Note: ", found.remarks),
    ):
        for text in texts:
            output.paragraph(text, label)


@click.command()
@options.output()
@flags.with_api
async def doctor(api: ApiClient, output_format: str) -> None:
    """Show every node's findings, and check KubeVirt's settings. Exits with 1 on a fault."""
    fleet = await reports.read(api)
    try:
        cluster: KubeVirtSettings | str | None = await reports.kubevirt(api)
    except ClusterError as error:
        cluster = str(error)
    found = checks.examine(fleet, cluster, await reports.declared(api, fleet.nodes))
    faults = sum(each.finding.severity is Severity.FAULT for each in found)
    if output_format == "json":
        listed = [{**msgspec.to_builtins(each.finding), "nodes": each.nodes} for each in found]
        output.as_json({"findings": listed})
    else:
        for each in found:
            output.finding(
                each.finding.severity, each.finding.problem, each.finding.remedy, some(each.nodes)
            )
        click.echo(f"Faults: {faults}. Warnings: {len(found) - faults}. Nodes: {len(fleet.nodes)}.")
    sys.exit(1 if faults else 0)


class _AsKubectlDiff(click.Command):
    """There, 1 means a difference, so an error has to be more."""

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
        except Refused as refusal:
            output.paragraph(refusal, "Error: ", err=True)
            sys.exit(2)


@click.command(cls=_AsKubectlDiff)
@click.argument("file", type=click.Path(allow_dash=True))
@flags.node
@flags.selector
@flags.timeout
@options.output()
@flags.with_api
async def diff(
    api: ApiClient,
    file: str,
    node: str | None,
    selector: str | None,
    seconds: int,
    output_format: str,
) -> None:
    """Show what each node would do under a configuration or values file.

    Exits with 1 if there is a difference, and with 2 if a node could not be checked.
    """
    proposal, fleet = proposals.read(file), await reports.read(api, node, selector)
    answers = await asking.previews(api, fleet.nodes, proposal, seconds)
    changes = {name: each.changes for name, each in answers.items() if each.changes}
    unchecked = [f"{name}: {each.error}" for name, each in answers.items() if each.error]
    unchecked += filter(None, [fleet.unchecked if fleet.nodes else "no node reports its devices"])
    if output_format == "json":
        output.as_json({"changes": changes, "unchecked": unchecked})
    else:
        for name, lines in changes.items():
            click.echo(f"{name} would:")
            for line in lines:
                output.paragraph(line, "  ")
        for gap in unchecked:
            output.paragraph(gap, "Could not check ")
        if not (changes or unchecked):
            click.echo(f"No difference on {len(answers)} nodes.")
    sys.exit(2 if unchecked else 1 if changes else 0)
