"""`kubectl vfio why`, `doctor` and `diff`: the commands that answer a question."""

import sys
from collections.abc import Mapping, Sequence
from http import HTTPStatus

import click
import msgspec

from deviceplugin.cli import options, output
from deviceplugin.cli.kubectl import flags
from deviceplugin.core.reasons import Refused
from deviceplugin.doctor.findings import Severity, short_list
from deviceplugin.fleet import advice, checks, proposals, questions, reports, workloads
from deviceplugin.fleet.explanation import Explanation, WhyVerdict, Workload
from deviceplugin.fleet.reported import Reported
from deviceplugin.fleet.why import explain
from deviceplugin.kube import kubectl
from deviceplugin.kube.client import ApiClient, ClusterError

# The exit statuses of `diff` are those of `kubectl diff`.
_DIFF_FOUND = 1
_DIFF_FAILED = 2


@click.command()
@click.argument("target", metavar="pod/NAME|vm/NAME|vmi/NAME")
@click.option("-n", "--namespace", help="As for kubectl.")
@options.output()
@flags.with_api
async def why(api: ApiClient, target: str, namespace: str | None, output_format: str) -> None:
    """Say whether devices keep a pod or a VM from running."""
    plural, name = _parse_target(target)
    try:
        fleet = await reports.read(api)
    except ClusterError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        fleet = None  # a tenant may not read the reports, and still gets an answer
    namespace = namespace or kubectl.namespace(flags.for_kubectl())
    workload = await workloads.read(api, plural, namespace, name, fleet)
    explanation = explain(workload, fleet)
    if output_format == "json":
        output.as_json(msgspec.to_builtins(explanation))
    else:
        _print_explanation(target, workload, explanation)
        said = *explanation.causes, *explanation.devices
        if fleet and any(map(advice.quotes_node_command, said)):
            _note_on_node_commands(fleet.named(workload.node), fleet.nodes)


def _parse_target(target: str) -> tuple[str, str]:
    """The API's plural and the name in KIND/NAME. A bare name is a pod's."""
    kind, _, name = target.rpartition("/")
    without_group = kind.lower().partition(".")[0]  # kubectl also takes vm.kubevirt.io/NAME
    plural = workloads.PLURALS.get(without_group or "pod")
    if not plural or not name:
        raise click.UsageError(f"{target!r}: expected pod/NAME, vm/NAME or vmi/NAME")
    return plural, name


def _print_explanation(target: str, workload: Workload, explanation: Explanation) -> None:
    asks = ", ".join(f"{count} of {name}" for name, count in explanation.asks.items())
    where = f" on {workload.node}" if workload.node else ""
    heading = f"{target} is {workload.phase}{where}."
    if asks or not workload.unchecked:  # what could not be read may well ask for devices
        heading += f" It asks for {asks or 'no device of ours'}."
    output.paragraph(heading)
    if explanation.verdict is WhyVerdict.NOT_THE_CAUSE:
        click.echo("Devices are not the cause.")
    for label, texts in (
        ("Cause: ", explanation.causes),
        ("  - ", explanation.devices),
        ("Could not check: ", explanation.unchecked),
        ("Note: ", explanation.remarks),
    ):
        for text in texts:
            output.paragraph(text, label)


def _note_on_node_commands(example: Reported | None, nodes: Sequence[Reported]) -> None:
    """Says how to run the commands that nodes have advised, with no shell on a node."""
    with_pod = (node for node in (example, *nodes) if node and node.report.pod)
    if node := next(with_pod, None):
        output.note(advice.how_to_run(node))


@click.command()
@options.output()
@flags.with_api
async def doctor(api: ApiClient, output_format: str) -> None:
    """Check every node, and KubeVirt's settings.

    Exits with 1 on a fault.
    """
    fleet = await reports.read(api)
    kubevirt = await reports.kubevirt_or_why_not(api)
    config_digests = await reports.config_digests(api, fleet.nodes)
    found = checks.examine(fleet, config_digests, kubevirt)
    faults = sum(entry.finding.severity is Severity.FAULT for entry in found)
    if output_format == "json":
        listed = [{**msgspec.to_builtins(entry.finding), "nodes": entry.nodes} for entry in found]
        output.as_json({"findings": listed})
    else:
        for_nodes = []
        for entry in found:
            finding = entry.finding
            node = entry.nodes[0] if len(entry.nodes) == 1 else "NODE"
            remedy = advice.with_kubectl(finding.remedy, node)
            output.finding(finding.severity, finding.problem, remedy, short_list(entry.nodes))
            if advice.quotes_node_command(remedy):
                for_nodes.append(entry)
        click.echo(f"Faults: {faults}. Warnings: {len(found) - faults}. Nodes: {len(fleet.nodes)}.")
        if for_nodes:
            first_node = next(iter(for_nodes[0].nodes), None)
            _note_on_node_commands(fleet.named(first_node), fleet.nodes)
    sys.exit(1 if faults else 0)


class _AsKubectlDiff(click.Command):
    """A command that exits with 2 when it is refused, since its 1 means a difference."""

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
        except Refused as refusal:
            output.paragraph(refusal, "Error: ", err=True)
            sys.exit(_DIFF_FAILED)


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
    """Show what each node would do under new values.

    FILE is a configuration or a values file. Exits with 1 if there is a difference, and with 2 if a
    node could not be checked.
    """
    proposal = proposals.read(file)
    fleet = await reports.read(api, node, selector)
    previews = await questions.previews(api, fleet.nodes, proposal, seconds)
    changes = {name: preview.changes for name, preview in previews.items() if preview.changes}
    unchecked = [f"{name}: {preview.error}" for name, preview in previews.items() if preview.error]
    if not fleet.nodes:
        unchecked.append("no node reports its devices")
    elif fleet.unchecked:
        unchecked.append(fleet.unchecked)

    if output_format == "json":
        output.as_json({"changes": changes, "unchecked": unchecked})
    elif changes or unchecked:
        _print_differences(changes, unchecked)
    else:
        click.echo(f"No difference on {len(previews)} nodes.")
    if unchecked:
        sys.exit(_DIFF_FAILED)
    sys.exit(_DIFF_FOUND if changes else 0)


def _print_differences(changes: Mapping[str, Sequence[str]], unchecked: Sequence[str]) -> None:
    for node, lines in changes.items():
        click.echo(f"{node} would:")
        for line in lines:
            output.paragraph(line, "  ")
    for gap in unchecked:
        output.paragraph(gap, "Could not check ")
