"""`kubevirt`: prints the patch for KubeVirt, or an example of a VM or a pod.

`kubectl vfio kubevirt` shares the options for an example, and the functions that print.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import click
from click.core import ParameterSource
from msgspec import Struct

from deviceplugin.cli import options, output
from deviceplugin.config import document
from deviceplugin.core import names
from deviceplugin.doctor.findings import short_list
from deviceplugin.kubevirt import checks, examples, manifests, patching, patchnotes, reader
from deviceplugin.kubevirt.permits import KubeVirtSettings
from deviceplugin.kubevirt.supply import Supply, on_node
from deviceplugin.look.settings import Settings


class ExampleOptions(Struct, frozen=True):
    """The example that the command line asks for."""

    is_vm: bool
    resources: Sequence[str]
    name: str
    disk: str | None
    serial: str | None


def _check_name(context: object, parameter: object, text: str) -> str:
    try:
        return names.parse_namespace(text)  # a VM's name is its host name, so the rule is the same
    except ValueError:
        expected = "up to 63 lower-case letters, digits or '-'"
        raise click.BadParameter(f"{text!r}: expected {expected}") from None


def _check_image(context: object, parameter: object, text: str | None) -> str | None:
    if text is not None and (text.split() != [text] or "://" in text):
        expected = "a container image, such as registry.example.com/fedora:42"
        raise click.BadParameter(f"{text!r}: expected {expected}")
    return text


def example_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options for an example. The command gets them as `example`, which may be None."""

    @options.option(
        "--vm",
        multiple=True,
        metavar="RESOURCE",
        help="Print a VirtualMachine that uses it instead. Repeat it for each further device.",
    )
    @options.option(
        "--pod", multiple=True, metavar="RESOURCE", help="As --vm, but print a plain pod."
    )
    @options.option(
        "--disk",
        metavar="IMAGE",
        callback=_check_image,
        help="With --vm: the container disk that it boots from.",
    )
    @options.option(
        "--name",
        default=manifests.DEFAULT_NAME,
        callback=_check_name,
        help="With --vm or --pod: its name.",
    )
    @options.option("--serial", help="With --vm or --pod: the drive that it is always to get.")
    @functools.wraps(command)
    def with_example(
        *arguments: Any,
        vm: Sequence[str],
        pod: Sequence[str],
        disk: str | None,
        name: str,
        serial: str | None,
        **own_options: Any,
    ) -> Any:
        if was_typed("vm") and was_typed("pod"):
            raise click.UsageError("give either --vm or --pod")
        is_vm = bool(vm) and not was_typed("pod")
        if was_typed("disk") and not is_vm:
            raise click.UsageError("--disk needs --vm")
        example = None
        if resources := vm if is_vm else pod:
            example = ExampleOptions(is_vm, resources, name, disk, serial)
        elif was_typed("name") or was_typed("serial"):
            raise click.UsageError("--name and --serial need --vm or --pod")
        return command(*arguments, example=example, **own_options)

    return with_example


def was_typed(parameter: str) -> bool:
    """Whether an option is on the command line. A variable may be meant for other commands."""
    source = click.get_current_context().get_parameter_source(parameter)
    return source is ParameterSource.COMMANDLINE


@click.command("kubevirt")
@click.argument("file", required=False, type=click.Path(allow_dash=True), metavar="[FILE]")
@example_options
@options.host(snapshots=True)
@options.output("yaml", "json")
def print_kubevirt(
    settings: Settings, file: str | None, example: ExampleOptions | None, output_format: str
) -> None:
    """Print the patch for KubeVirt, or an example VM.

    A patch replaces whole lists. Given FILE, the KubeVirt or HyperConverged resource as it is
    now, the patch keeps its other entries and adds the feature gate. With `cluster.enabled` in the
    chart, `kubectl vfio kubevirt --permit` does all of this in one step.

    \b
    Example:
      kubectl -n kubevirt get kubevirt kubevirt -o yaml > now.yaml
      vfio-device-plugin kubevirt now.yaml > patch.yaml
      kubectl -n kubevirt patch kubevirt kubevirt --type merge \\
        --patch-file patch.yaml
    """
    state = options.look(settings).state
    kubevirt = reader.read(file) if file else None
    if example:
        supply = on_node(state, configured=())  # an example is for this node's resources alone
        check_resources(example, supply, "this node")
        print_example(example, supply, kubevirt, checks.node_remedy(), output_format)
        return
    supply = on_node(state, settings.declared_resources())
    if not supply.configured:
        output.note("with no `resources` configured, this has only the devices of this node.")
    print_patch(supply, kubevirt, output_format)


def check_resources(example: ExampleOptions, supply: Supply, owner: str) -> None:
    """Raises UsageError if the example names a resource that `owner` does not have."""
    known = list(dict.fromkeys(resource.name for resource in supply.resources()))
    for name in example.resources:
        if name not in known:
            has = short_list(known) or "none"
            raise click.UsageError(f"{name!r} is not a resource of {owner}, which has: {has}")


def print_example(
    asked: ExampleOptions,
    supply: Supply,
    kubevirt: KubeVirtSettings | None,
    patch_remedy: str,
    output_format: str,
) -> None:
    """Prints the example, and on standard error whatever would keep it from starting."""
    example = examples.choose(supply, asked.resources, asked.serial)
    notes = list(examples.notes(supply, example))
    if asked.is_vm and kubevirt:
        for function in example.functions():
            findings = checks.for_vm(function.resource, kubevirt, patch_remedy)
            notes += (f"{finding.problem}; {finding.remedy}" for finding in findings)
    print_notes(notes)
    if asked.is_vm:
        documents = manifests.virtual_machine(example, asked.name, asked.disk or manifests.NO_DISK)
    else:
        documents = manifests.pod(example, asked.name)
    print_documents(documents, output_format)


def print_patch(supply: Supply, kubevirt: KubeVirtSettings | None, output_format: str) -> None:
    print_notes(patchnotes.for_patching_by_hand(supply, kubevirt))
    print_documents([patching.patch(supply, kubevirt)], output_format)


def print_notes(notes: Iterable[str]) -> None:
    for note in dict.fromkeys(notes):
        output.note(f"{note}.")


def print_documents(documents: Sequence[object], output_format: str) -> None:
    """Prints Kubernetes objects. JSON has room for one only, so several go into a List."""
    if output_format == "yaml":
        click.echo(document.dump(*documents), nl=False)
    elif len(documents) == 1:
        output.as_json(documents[0])
    else:
        output.as_json({"apiVersion": "v1", "kind": "List", "items": documents})
