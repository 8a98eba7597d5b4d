"""`kubevirt`: prints the patch for KubeVirt, or an example of a VM or a pod."""

from collections.abc import Sequence

import click

from deviceplugin.cli import options, output
from deviceplugin.config import document
from deviceplugin.kubevirt import checks, manifests, permits, reader
from deviceplugin.look.settings import Settings


@click.command("kubevirt")
@click.argument("file", required=False, type=click.Path(allow_dash=True), metavar="[FILE]")
@options.option("--vm", metavar="RESOURCE", help="Print a VirtualMachine that uses it instead.")
@options.option("--pod", metavar="RESOURCE", help="Print a plain pod that uses it instead.")
@options.option("--serial", help="With --vm or --pod: the drive that it is always to get.")
@options.host(snapshots=True)
@options.output("yaml", "json")
def print_kubevirt(
    settings: Settings,
    file: str | None,
    vm: str | None,
    pod: str | None,
    serial: str | None,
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
    kubevirt = reader.read(file) if file else None
    resource = vm or pod
    notes: list[str] = []
    if resource:
        if resource not in state.pools:
            known = ", ".join(state.pools) or "none"
            raise click.UsageError(
                f"{resource!r} is not a resource of this node, which has: {known}"
            )
        serial = manifests.pinned_serial(state, resource, serial)
        make_example = manifests.virtual_machine if vm else manifests.pod
        documents = make_example(state, resource, serial)
        if vm and kubevirt:
            findings = checks.for_vm(state.pools[resource].resource, kubevirt)
            notes += (f"{finding.problem}; {finding.remedy}" for finding in findings)
    else:
        declared = settings.declared_resources()
        documents = [permits.patch(state, declared, kubevirt)]
        notes += checks.patch_notes(state, declared, kubevirt)

    for note in dict.fromkeys(notes):
        output.note(f"{note}.")
    _print_documents(documents, output_format)


def _print_documents(documents: Sequence[object], output_format: str) -> None:
    """Prints Kubernetes objects. JSON has room for one only, so several go into a List."""
    if output_format == "yaml":
        click.echo(document.dump(*documents), nl=False)
    elif len(documents) == 1:
        output.as_json(documents[0])
    else:
        output.as_json({"apiVersion": "v1", "kind": "List", "items": documents})
