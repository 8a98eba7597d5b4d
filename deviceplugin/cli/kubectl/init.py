"""`kubectl vfio init`: writes the chart's values from what the nodes have."""

from collections.abc import Mapping, Sequence

import click

from deviceplugin.cli import init as node_init
from deviceplugin.cli import output
from deviceplugin.cli.kubectl import flags, waiting
from deviceplugin.config import schema
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.doctor.findings import short_list
from deviceplugin.fleet import questions, reports
from deviceplugin.fleet.reported import Reported
from deviceplugin.importers import configfile, modules, smi
from deviceplugin.importers.configfile import Configured
from deviceplugin.importers.entrylist import ThisNode
from deviceplugin.kube.client import ApiClient
from deviceplugin.suggestions import merging
from deviceplugin.suggestions.entries import NodeSuggestions

_MIN_SECONDS_TO_ANSWER = 30
"""A node gets this long to look at its devices, even if no report is to be waited for."""


@click.command()
@click.argument("node", required=False, type=flags.parse_node)
@node_init.for_namespace
@node_init.modules_file
@waiting.timeout
@flags.with_api
async def init(
    api: ApiClient, node: str | None, tenant: str | None, smi_output: str | None, seconds: int
) -> None:
    """Write Helm values from the devices that the nodes have.

    Each device that a node can spare gets an entry, as a comment: uncomment those that you want.
    The resources that are configured already are kept. Nothing in the cluster is changed.

    \b
    Example:
      kubectl vfio init --for default > values.yaml
    """
    module_ids = smi.module_ids(smi_output) if smi_output else None
    fleet = await waiting.current_fleet(api, seconds, node)
    kept = await _configured(api, fleet.nodes)
    if kept.serves_all and node:
        problem = f"the chart has `serveAll`, which values for {node} alone would end on every node"
        raise Refused(Reason(Cause.BAD_REQUEST, problem, "run `kubectl vfio init` with no node"))

    patience = max(seconds, _MIN_SECONDS_TO_ANSWER)
    answers = await questions.suggestions(api, fleet.nodes, tenant, patience)
    answered = {name: answer for name, answer in answers.items() if not answer.error}
    gaps = _gaps(answers)
    # Under `serveAll`, a file that lacks a node's devices would withdraw them.
    if gaps and (kept.serves_all or not answered):
        remedy = "see `kubectl vfio doctor`, and try again once that is mended"
        raise Refused(*(Reason(Cause.UNREADABLE, gap, remedy) for gap in gaps))

    if module_ids:
        labels = await _labels(api, kept)
        by_node = [(ThisNode(name, labels.get(name, {})), each) for name, each in answered.items()]
        kept, answered = modules.with_module_ids(module_ids, kept, by_node)

    is_whole_cluster = not (node or gaps or fleet.unchecked)
    found = merging.merged(answered, kept.names, is_whole_cluster=is_whole_cluster)
    click.echo(configfile.render(kept, found, as_values=True), nl=False)
    for note in *found.notes, *gaps:
        output.note(f"{note}.")
    node_init.print_next_steps(kept, found, "values.yaml", as_values=True)


async def _configured(api: ApiClient, nodes: Sequence[Reported]) -> Configured:
    """The configuration that these nodes follow. Raises rather than lose a resource of it."""
    reporting = [node for node in nodes if node.report.version]
    sources = sorted({node.config_source for node in reporting})
    if len(sources) > 1:
        named = short_list([source or "none" for source in sources])
        problem = f"the nodes follow different ConfigMaps ({named}), and each needs its own values"
        raise Refused(Reason(Cause.BAD_REQUEST, problem, "name a node: `kubectl vfio init NODE`"))
    if source := sources[0]:
        content = (await reports.config_text(api, source)).encode()
        schema.parse(content, source)
        return configfile.configured(content, source)

    with_file = [node for node in reporting if node.report.config]
    if any(node.report.resources for node in with_file):
        problem = "the nodes' resources are in no ConfigMap of the chart, so they cannot be kept"
        remedy = "run `vfio-device-plugin init` in a plugin's pod, which has that file"
        raise Refused(Reason(Cause.UNREADABLE, problem, remedy))
    return Configured(serves_all=not with_file)


async def _labels(api: ApiClient, kept: Configured) -> dict[str, dict[str, str]]:
    """Each node's labels, by its name, if a configured entry goes by labels."""
    if not any("nodeSelector" in entry for entry in kept.resources):
        return {}
    nodes, _ = await api.items("/api/v1/nodes")
    return {node["metadata"]["name"]: node["metadata"].get("labels", {}) for node in nodes}


def _gaps(answers: Mapping[str, NodeSuggestions]) -> list[str]:
    """A sentence for each reason why some nodes have not answered."""
    nodes_by_error: dict[str, list[str]] = {}
    for node, answer in answers.items():
        if answer.error:
            nodes_by_error.setdefault(answer.error, []).append(node)
    return [
        f"the devices of {short_list(nodes)} are unknown: {error}"
        for error, nodes in nodes_by_error.items()
    ]
