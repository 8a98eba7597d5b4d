"""`kubectl vfio kubevirt`: the patch for KubeVirt, which it can also apply, or an example VM.

Standard output has only the manifests, so that it can be piped to kubectl.
"""

from collections.abc import Iterable, Sequence
from http import HTTPStatus

import click
from msgspec import Struct

from deviceplugin.cli import kubevirt as printing
from deviceplugin.cli import options, output
from deviceplugin.cli.kubectl import flags, waiting
from deviceplugin.config import schema
from deviceplugin.config.errors import ConfigError
from deviceplugin.core import names
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.selection.resources import Api, Config, Resource
from deviceplugin.fleet import reports
from deviceplugin.fleet.reported import Fleet, Reported
from deviceplugin.kube.client import ApiClient, ClusterError, Json
from deviceplugin.kubevirt import calls, checks, manifests, patching, patchnotes
from deviceplugin.kubevirt.permits import KubeVirtSettings
from deviceplugin.kubevirt.supply import NodeSupply, Supply, from_report

_ATTEMPTS = 5
"""How often the patch is made anew because somebody else has changed the resource."""


class _Installed(Struct, frozen=True):
    """The configuration in a ConfigMap."""

    config: Config
    digest: str
    """The digest that a node reports once it has taken this configuration up."""


@click.command()
@click.option("--permit", is_flag=True, help="Show the patch, ask, and apply it.")
@click.option(
    "--config",
    "file",
    type=click.Path(allow_dash=True),
    metavar="FILE",
    help="Go by this Helm values file, and not by what is installed.",
)
@click.option(
    "--also",
    multiple=True,
    metavar="NAME",
    help="With --permit: another plugin's resource to permit too.",
)
@options.consent("-y", "--yes", help="With --permit: do not ask.")
@click.option("--dry-run", is_flag=True, help="With --permit: check and show, but apply nothing.")
@printing.example_options
@waiting.timeout
@options.output("yaml", "json")
@flags.with_api
async def kubevirt(
    api: ApiClient,
    permit: bool,
    file: str | None,
    also: Sequence[str],
    yes: bool,
    dry_run: bool,
    example: printing.ExampleOptions | None,
    seconds: int,
    output_format: str,
) -> None:
    """Permit our resources in KubeVirt, or print an example VM.

    With no flag, it prints the patch for the cluster's KubeVirt or HyperConverged resource. The
    patch keeps other plugins' entries. Permit new resources before you install them.

    \b
    Example:
      kubectl vfio kubevirt --permit --config values.yaml
      kubectl vfio kubevirt --vm RESOURCE --disk IMAGE | kubectl apply -f -
    """
    if permit and (printing.was_typed("vm") or printing.was_typed("pod")):
        raise click.UsageError("--permit cannot be combined with --vm or --pod")
    if (also or yes or dry_run) and not permit:
        raise click.UsageError("--also, --yes and --dry-run need --permit")
    if permit and file == "-" and not (yes or dry_run):
        raise click.UsageError("with `--config -` it cannot ask, so give --yes or --dry-run")
    if not all(name.strip() for name in also):
        raise click.UsageError("--also needs the name of a resource")
    planned = _read_planned(file) if file is not None else None

    if example and not permit:
        supply = await _supply(api, planned, seconds)
        await _print_example(api, example, supply, file, output_format)
        return
    settings = await _settings(api)  # first, since there is no use in waiting without KubeVirt
    if settings.manager == "HyperConverged":  # which would have been read in its place
        await calls.check_hyperconverged_is_readable(api)
    supply = await _supply(api, planned, seconds)
    if not supply.resources():
        # Most often the file exists and only the flag was forgotten, and `>` would overwrite it.
        remedy = (
            "give your values with `--config FILE`; if you have none yet, "
            "`kubectl vfio init` prints some to choose from"
        )
        raise Refused(Reason(Cause.GONE, "no node has any resource yet", remedy))
    if not supply.configured:
        output.note("this has only the devices that are bound now; run it again after a `bind`.")
    if permit:
        await _permit(api, supply, also, output_format, asks=not yes, dry_run=dry_run)
    else:
        printing.print_patch(supply, settings, output_format)
        if not settings.manager:
            output.note("`--permit` checks this patch against the cluster's VMs, and applies it.")


def _read_planned(file: str) -> Config:
    """The configuration that is about to be installed. Raises Refused if it has no resources."""
    config = schema.load(file)
    if not (config.resources or config.serve_all):
        remedy = "uncomment those that you want, under `resources`"
        raise Refused(Reason(Cause.BAD_REQUEST, f"{file} has no resources", remedy))
    return config


async def _supply(api: ApiClient, planned: Config | None, seconds: int) -> Supply:
    """What the cluster serves, or will under the `planned` configuration."""
    if planned and not planned.serve_all:
        fleet = await _reports_if_any(api)
    else:
        fleet = await waiting.current_fleet(api, seconds)
        printing.print_notes(fleet.gaps())
    installed = {} if planned else await _installed_configs(api, fleet)
    configs = [planned] if planned else [each.config for each in installed.values()]
    configured = [resource for config in configs for resource in config.resources]

    labels = await _node_labels(api, configured)
    nodes: list[NodeSupply] = []
    # Where several nodes would do for an example, the first counts.
    for node in sorted(fleet.nodes, key=lambda node: bool(node.stale)):
        if planned:
            config, is_in_force = planned, False
        elif followed := installed.get(node.config_source):
            config, is_in_force = followed.config, followed.digest == node.report.config
        else:
            config, is_in_force = _as_reported(node), True
        nodes.append(
            from_report(
                node.node,
                config.on_node(node.node, labels.get(node.node, {})),
                node.devices(),
                is_in_force=is_in_force,
                is_cut=bool(node.report.omitted),
            )
        )
    return Supply(configured, nodes)


async def _reports_if_any(api: ApiClient) -> Fleet:
    """The reports as they are. A patch for a file can do without, and may precede the chart."""
    try:
        return await reports.read(api)
    except Refused:
        return Fleet([])
    except ClusterError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        return Fleet([])


async def _installed_configs(api: ApiClient, fleet: Fleet) -> dict[str, _Installed]:
    """The configuration in each ConfigMap that nodes follow, by `namespace/name`."""
    configs = {}
    for source in sorted({node.config_source for node in fleet.nodes} - {""}):
        try:
            content = (await reports.config_text(api, source)).encode()
        except ClusterError as error:
            if error.status != HTTPStatus.NOT_FOUND:  # as when an old report names it
                raise
        else:
            config = schema.parse(content, f"the ConfigMap {source}")
            configs[source] = _Installed(config, names.digest(content))
    return configs


def _as_reported(node: Reported) -> Config:
    """The resources of a node that follows no ConfigMap, as under `serveAll`, less selectors."""
    resources = (
        Resource(
            each.name,
            api=Api(each.api),
            extended=each.extended,
            mdev_types=each.mdev_types,
            retain_for=each.retain_for,
        )
        for each in node.report.resources
        if each.api in list(Api)  # a later release may know another
    )
    return Config(tuple(resources))


async def _node_labels(api: ApiClient, resources: Iterable[Resource]) -> dict[str, dict[str, str]]:
    """The labels of each node, as far as the resources' `nodeSelector`s ask for them."""
    labels: dict[str, dict[str, str]] = {}
    for selector in {resource.node_selector for resource in resources if resource.node_selector}:
        for node in await reports.nodes_labelled(api, dict(selector)) or ():
            labels.setdefault(node, {}).update(selector)
    return labels


async def _print_example(
    api: ApiClient,
    example: printing.ExampleOptions,
    supply: Supply,
    file: str | None,
    output_format: str,
) -> None:
    """Prints the example. `file` has the values that it goes by, if not by what is installed."""
    if not (supply.resources() or file):
        remedy = "install your values with `helm upgrade` first"
        raise Refused(Reason(Cause.GONE, "no node has any resource yet", remedy))
    printing.check_resources(example, supply, file or "this cluster")
    settings = None
    if example.is_vm:
        try:
            settings = await _settings(api)
        except (Refused, ConfigError) as error:  # the VM is right all the same
            output.note(f"KubeVirt's settings were not checked: {error}.")
    # `--permit` cannot ask its question if the values come from standard input.
    patch_remedy = checks.cluster_remedy("FILE" if file == "-" else file)
    printing.print_example(example, supply, settings, patch_remedy, output_format)
    if example.is_vm and not example.disk:
        output.note(f"the VM's disk is {manifests.NO_DISK}; name a real one with `--disk IMAGE`.")


async def _settings(api: ApiClient) -> KubeVirtSettings:
    """KubeVirt's settings as they are now. Raises Refused if it has none, or they are forbidden."""
    with calls.needing("list kubevirts"):
        settings = await reports.kubevirt(api)
    if settings is None:
        remedy = "install KubeVirt first, or choose another cluster with --context"
        raise Refused(Reason(Cause.GONE, "this cluster has no KubeVirt resource", remedy))
    return settings


async def _permit(
    api: ApiClient,
    supply: Supply,
    also: Sequence[str],
    output_format: str,
    *,
    asks: bool,
    dry_run: bool,
) -> None:
    """Applies the patch. If the resource changes meanwhile, it begins again from the new one."""
    shown = None
    for _ in range(_ATTEMPTS):
        before = await _settings(api)
        subject = _subject(before)
        after = patching.patched(supply, before, also)
        notes = patchnotes.on_effects(supply, before, after)
        if patching.is_unchanged(before, after):
            printing.print_notes(notes)
            output.paragraph(f"Nothing to change: {subject} permits all of these.", err=True)
            return
        await calls.refuse_harm(api, supply, before, after)

        patch = patching.patch(supply, before, also)
        if before.manager:
            printing.print_notes(notes)
            raise Refused(_print_for_manager(before, patch, output_format))
        if patch != shown:  # a change elsewhere in the resource is no reason to ask again
            if shown:
                output.note("somebody has changed the resource meanwhile, so the patch is new.")
            shown = patch
            output.paragraph(f"The patch for {subject}:", err=True)
            printing.print_documents([patch], output_format)
            printing.print_notes(notes)
            if dry_run:
                output.paragraph("Nothing was applied, since this is a dry run.", err=True)
                return
            if asks:
                flags.confirm("Apply it?")
        if await calls.apply(api, before, patch):
            output.paragraph(f"Patched {subject}.", err=True)
            return
    remedy = "run this again once that has stopped"
    raise Refused(Reason(Cause.IN_USE, f"somebody keeps changing {subject}", remedy))


def _subject(settings: KubeVirtSettings) -> str:
    return f"the {settings.kind} {settings.namespace}/{settings.name}"


def _print_for_manager(settings: KubeVirtSettings, patch: Json, output_format: str) -> Reason:
    """Prints what to commit for a resource that a tool manages. Returns why it is not applied."""
    subject = _subject(settings)
    problem = f"{settings.manager} manages {subject} and would undo the patch, so none was applied"
    metadata = {"name": settings.name, "namespace": settings.namespace}
    header = {"apiVersion": settings.group_version, "kind": settings.kind, "metadata": metadata}
    printing.print_documents([header | patch], output_format)
    if settings.hyperconverged and settings.api_version == "v1":
        output.note("in a HyperConverged of version v1beta1, leave out the key `virtualization`.")
    remedy = "merge the printed settings into the source of that resource, and commit that"
    return Reason(Cause.IN_USE, problem, remedy)
