"""`init`: writes a configuration from this host's devices, or from another plugin's."""

from collections.abc import Callable, Sequence
from typing import Any

import click

from deviceplugin.cli import options, output
from deviceplugin.core import names
from deviceplugin.importers import (
    combining,
    configfile,
    drafts,
    modules,
    plugins,
    smi,
    sriovconfig,
    today,
)
from deviceplugin.importers.configfile import Configured
from deviceplugin.importers.entrylist import ThisNode
from deviceplugin.kubevirt import reader
from deviceplugin.look.settings import Settings
from deviceplugin.suggestions import choosing
from deviceplugin.suggestions.entries import NodeSuggestions

_INPUT = click.Path(exists=True, dir_okay=False, allow_dash=True)

# No variable sets this one, since it gives data away.
for_namespace: Callable[[Any], Any] = click.option(
    "--for",
    "tenant",
    type=names.parse_namespace,
    metavar="NAMESPACE",
    help="The namespace whose VMs are to get the drives, with what is stored on them.",
)

modules_file: Callable[[Any], Any] = options.option(
    "--modules",
    "smi_output",
    type=_INPUT,
    help="The saved output of `nvidia-smi -q`, whose module IDs go into the GPUs' `fabric`.",
)


@click.command()
@click.argument("file", required=False, type=click.Path(dir_okay=False))
@options.option("--values", is_flag=True, help="Write the Helm chart's values.")
@for_namespace
@options.option(
    "--from-kubevirt", type=_INPUT, help="Import a KubeVirt or HyperConverged resource."
)
@options.option(
    "--from-sriov", type=_INPUT, help="Import the SR-IOV plugin's config.json, or its ConfigMap."
)
@options.option(
    "--resource-prefix",
    metavar="DOMAIN",
    help="The domain that the SR-IOV plugin puts before its names.  [default: intel.com; for "
    "its operator, openshift.io]",
)
@options.option("--nvidia-names", is_flag=True, help="Name NVIDIA's devices as its plugin does.")
@options.option(
    "--pci-ids",
    type=click.Path(exists=True, dir_okay=False),
    help="The pci.ids from the image of NVIDIA's plugin, which gives its names.",
)
@modules_file
@options.consent("--force", help="Overwrite FILE.")
@options.host(snapshots=True)
def init(
    settings: Settings,
    file: str | None,
    values: bool,
    tenant: str | None,
    from_kubevirt: str | None,
    from_sriov: str | None,
    resource_prefix: str | None,
    nvidia_names: bool,
    pci_ids: str | None,
    smi_output: str | None,
    force: bool,
) -> None:
    """Write a configuration for this host, or import one.

    It goes to FILE, or to standard output. Devices that are bound to VFIO are taken. The others
    that the host can spare get an entry as a comment. The resources that are configured already
    are kept. A file to import may be `-`, for standard input.

    \b
    Example:
      vfio-device-plugin init --values values.yaml
      vfio-device-plugin init --from-sriov /etc/pcidp/config.json
      vfio-device-plugin init --modules nvidia-smi.txt
    """
    host = options.look(settings)
    kept = configfile.configured(settings.read_config(), settings.config_file or "")
    node = ThisNode(settings.node_name, settings.labels(), settings.guard)
    is_import = bool(from_kubevirt or from_sriov or nvidia_names)
    to_stop: list[str] = []
    if is_import:
        if tenant:
            raise click.UsageError("--for cannot go with an import, which keeps today's pools")
        sources = plugins.Sources(
            reader.read(from_kubevirt) if from_kubevirt else None,
            sriovconfig.read(from_sriov, node.name, resource_prefix) if from_sriov else (),
            nvidia_names,
            pci_ids,
        )
        draft = plugins.draft(sources, host, today.read(settings, host, kept.names), kept.names)
        kept, found = combining.combined(draft, kept, host.state.inventory, node)
        to_stop = draft.to_stop
    else:
        found = choosing.of_host(host, tenant, takes_bound=True)
    if smi_output:
        kept, by_node = modules.with_module_ids(smi.module_ids(smi_output), kept, [(node, found)])
        found = by_node[node.name]

    text = configfile.render(kept, found, as_values=values)
    output.save(file or "-", text.encode(), force=force)
    for note in found.notes:
        output.note(note)
    if file not in (None, "-"):
        output.paragraph(f"Wrote {file}.", err=True)
        print_next_steps(kept, found, file or "", to_stop, as_values=values)
    elif is_import:
        output.paragraph("Save that as FILE.", err=True)
        print_next_steps(kept, found, "FILE", to_stop, as_values=values)


def print_next_steps(
    kept: Configured,
    found: NodeSuggestions,
    file: str,
    to_stop: Sequence[str] = (),
    *,
    as_values: bool,
) -> None:
    """Says on standard error what the file has, and what to do with it."""
    taken = [each for each in found.suggestions if each.is_taken]
    in_force = len(kept.resources) + sum(len(each.resources) for each in taken)
    choices = len(found.suggestions) - len(taken)
    output.paragraph(
        f"Resources in force: {in_force}. Suggestions: {choices}. "
        f"Devices left out: {len(found.left_out)}.",
        err=True,
    )
    if not (in_force or choices):
        return
    steps = [f"uncomment the entries that you want in {file}"] if choices else []
    if to_stop:  # a plugin that has stopped can no longer tell its names
        steps.append(f"if other nodes have other devices, run this there with `--config {file}`")
    steps += drafts.next_steps(to_stop, file, as_values=as_values)
    output.paragraph("Next:", err=True)
    for number, step in enumerate(steps, start=1):
        output.paragraph(step, f"  {number}. ", err=True)
