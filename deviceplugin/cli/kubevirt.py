"""`kubevirt`."""

import click
import yaml

from deviceplugin.cli import options, output
from deviceplugin.config import schema
from deviceplugin.node.settings import Settings
from deviceplugin.report import foreign, kubevirt, manifests


@click.command("kubevirt")
@click.argument("existing", required=False, type=click.Path(), metavar="[FILE]")
@options.kubevirt("The same as the argument.")
@options.option("--vm", metavar="RESOURCE", help="Print a VirtualMachine that uses it instead.")
@options.option("--pod", metavar="RESOURCE", help="Print a plain pod that uses it instead.")
@options.host(snapshots=True)
@options.output("yaml", "json")
def print_kubevirt(
    settings: Settings,
    existing: str | None,
    kubevirt_file: str | None,
    vm: str | None,
    pod: str | None,
    output_format: str,
) -> None:
    """Print the patch that lets KubeVirt use our resources.

    A patch replaces whole lists. Given FILE, the KubeVirt or HyperConverged resource as it is
    now, the patch keeps its other entries and adds the feature gate.

    \b
    Example:
      kubectl -n kubevirt get kubevirt kubevirt -o yaml > now.yaml
      vfio-device-plugin kubevirt now.yaml > patch.yaml
      kubectl -n kubevirt patch kubevirt kubevirt --type merge --patch-file patch.yaml
    """
    state = options.look(settings).state
    if wanted := vm or pod:
        if wanted not in state.pools:
            known = ", ".join(state.pools) or "none"
            raise click.UsageError(f"{wanted!r} is not a resource of this node, which has: {known}")
        documents = (manifests.virtual_machine if vm else manifests.pod)(state, wanted)
    else:
        file = existing or kubevirt_file
        cluster = foreign.kubevirt(file) if file else None
        # The patch is for the whole cluster, so other nodes' resources are in it too.
        elsewhere = schema.load(settings.config_file).resources if settings.config_file else ()
        documents = [kubevirt.patch(state, elsewhere, cluster)]
        if cluster is None:
            note = (
                "this replaces the lists that KubeVirt has now, and leaves the feature gate alone"
            )
            output.note(f"{note}; give it the KubeVirt resource to merge with.")
        for finding in kubevirt.rivals(state, cluster) if cluster else ():
            output.note(f"{finding.problem}; {finding.remedy}.")

    if output_format == "yaml":
        click.echo(yaml.safe_dump_all(documents, sort_keys=False), nl=False)
    else:
        listed = {"apiVersion": "v1", "kind": "List", "items": documents}
        output.as_json(documents[0] if len(documents) == 1 else listed)
