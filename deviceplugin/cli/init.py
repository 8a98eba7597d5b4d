"""`init`: writes a first configuration, as `deviceplugin.importers` drafts it."""

import click

from deviceplugin.cli import options, output
from deviceplugin.importers import drafts, plugins, sriovconfig
from deviceplugin.kubevirt import reader
from deviceplugin.look.settings import Settings

_INPUT = click.Path(exists=True, dir_okay=False, allow_dash=True)


@click.command()
@click.argument("file", required=False, type=click.Path(dir_okay=False))
@options.option("--values", is_flag=True, help="Write the Helm chart's values.")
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
@options.consent("--force", help="Overwrite FILE.")
@options.host(snapshots=True)
def init(
    settings: Settings,
    file: str | None,
    values: bool,
    from_kubevirt: str | None,
    from_sriov: str | None,
    resource_prefix: str | None,
    nvidia_names: bool,
    pci_ids: str | None,
    force: bool,
) -> None:
    """Write a configuration from what this host has, or from another plugin's.

    It goes to FILE, or to standard output. A file to import may be `-`, for standard input.

    \b
    Example:
      vfio-device-plugin init --values values.yaml
      vfio-device-plugin init --from-sriov /etc/pcidp/config.json
    """
    host = options.look(settings)
    kubevirt = reader.read(from_kubevirt) if from_kubevirt else None
    sriov = None
    if from_sriov:
        sriov = sriovconfig.read(from_sriov, settings.node_name, resource_prefix)
    draft = plugins.draft(host, kubevirt, sriov, nvidia_names=nvidia_names, pci_ids=pci_ids)

    text = draft.render(as_values=values)
    if file is None:
        click.echo(text, nl=False)
    else:
        output.save(file, text.encode(), force=force)
    for note in dict.fromkeys(draft.notes):
        output.note(note)

    is_saved = file not in (None, "-")
    if is_saved or draft.to_stop or from_kubevirt:
        output.paragraph(
            f"Wrote {file}. Next:" if is_saved else "Save that as FILE. Next:", err=True
        )
        steps = drafts.next_steps(draft, file if file and is_saved else "FILE", as_values=values)
        for number, step in enumerate(steps, start=1):
            output.paragraph(step, f"  {number}. ", err=True)
