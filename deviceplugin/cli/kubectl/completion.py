"""`kubectl_complete-vfio`, which kubectl 1.26 and later run to complete `kubectl vfio`.

Its arguments are the words after `vfio`. The last is the one to complete, and may be empty. It
prints a choice on each line, perhaps with a tab and a description. A last line such as `:4` is a
directive of Cobra, the library that kubectl is built on. See kubectl's `plugin_completion.go`.
"""

import asyncio
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

import click

from deviceplugin.cli.kubectl import commands, flags
from deviceplugin.cli.kubectl.commandline import TypedLine
from deviceplugin.core.names import printable
from deviceplugin.core.reasons import Refused
from deviceplugin.fleet import nodereport, reports
from deviceplugin.kube import kubectl
from deviceplugin.kube.client import METADATA_LIST, ApiClient, ClusterError, segment

_OFFER_FILES = ":0"
_OFFER_NO_FILES = ":4"
_CLUSTER_SECONDS = 5
"""How long a person's shell may be kept waiting for the cluster."""
_WORKLOADS = {
    "pod": "/api/v1/namespaces/{}/pods",
    "vm": "/apis/kubevirt.io/v1/namespaces/{}/virtualmachines",
    "vmi": "/apis/kubevirt.io/v1/namespaces/{}/virtualmachineinstances",
}


class _TypedSoFar(NamedTuple):
    """What the earlier words say of where to look."""

    for_kubectl: list[str]
    node: str | None
    namespace: str | None


def main() -> None:
    *earlier, typed = sys.argv[1:] or [""]
    spelling, equals, value = typed.partition("=")
    if typed.startswith("-") and equals:  # the shell replaces only what follows the sign
        earlier.append(spelling)
        typed = value

    line = commands.read(earlier)
    command = commands.commands.get(line.arguments[0]) if line.arguments else None
    parameter = line.unfinished or _next_argument(command, line)
    choices: dict[str, str] = {}
    if typed.startswith("-") and not line.unfinished:
        choices = _flags_of(command)
    elif parameter and isinstance(parameter.type, click.Path | click.File):
        print(_OFFER_FILES)
        return
    elif parameter:
        choices = dict.fromkeys(_values_of(parameter, _typed_so_far(command, line)), "")
    elif not line.arguments:
        choices = commands.summaries(click.Context(commands))

    for choice, description in choices.items():
        if choice.startswith(typed):
            print(f"{printable(choice)}\t{description}".rstrip())
    print(_OFFER_NO_FILES)


def _arguments_of(command: click.Command | None) -> list[click.Argument]:
    parameters = command.params if command else []
    return [parameter for parameter in parameters if isinstance(parameter, click.Argument)]


def _next_argument(command: click.Command | None, line: TypedLine) -> click.Argument | None:
    """The command's argument that the next word would be."""
    given = len(line.arguments) - 1  # the first is the command's name
    for position, argument in enumerate(_arguments_of(command)):
        if position == given or argument.nargs < 0:
            return argument
    return None


def _flags_of(command: click.Command | None) -> dict[str, str]:
    """The flags to offer, each with its help. Before a command, they are those for logging in."""
    options = commands.options_of(command.name if command else None)
    return {
        spelling: option.help or ""
        for spelling, option in options.items()
        if not option.hidden and (command or flags.is_for_kubectl(spelling))
    }


def _typed_so_far(command: click.Command | None, line: TypedLine) -> _TypedSoFar:
    options = commands.options_of(command.name if command else None)
    names = (argument.name for argument in _arguments_of(command))
    values = dict(zip(names, line.arguments[1:], strict=False))
    for_kubectl = []
    for flag in line.flags[:-1] if line.unfinished else line.flags:
        if flags.is_for_kubectl(flag[0]):
            for_kubectl += flag
        elif option := options.get(flag[0]):
            values[option.name] = flag[-1]
    return _TypedSoFar(for_kubectl, values.get("node"), values.get("namespace"))


def _values_of(parameter: click.Parameter, typed: _TypedSoFar) -> Iterable[str]:
    """The values that a flag or an argument can have. None are offered if the cluster is away."""
    if isinstance(parameter.type, click.Choice):
        return map(str, parameter.type.choices)
    with suppress(ClusterError, Refused, OSError, subprocess.SubprocessError):
        if "--context" in parameter.opts:
            return kubectl.contexts(typed.for_kubectl)
        lookup = _LOOKUPS.get(parameter.metavar or "") or _LOOKUPS.get(parameter.name or "")
        if lookup:
            with kubectl.connected(typed.for_kubectl) as api:
                return sorted(asyncio.run(_in_time(lookup(api, typed))))
    return ()


async def _in_time(lookup: Awaitable[Iterable[str]]) -> Iterable[str]:
    return await asyncio.wait_for(lookup, _CLUSTER_SECONDS)


async def _names_at(api: ApiClient, path: str) -> list[str]:
    objects, _version = await api.items(path, media_type=METADATA_LIST)
    return [each["metadata"]["name"] for each in objects]


async def _nodes(api: ApiClient, _typed: _TypedSoFar) -> list[str]:
    return await _names_at(api, nodereport.PATH)


async def _namespaces(api: ApiClient, _typed: _TypedSoFar) -> list[str]:
    return await _names_at(api, "/api/v1/namespaces")


async def _resources(api: ApiClient, typed: _TypedSoFar) -> set[str]:
    fleet = await reports.read(api, typed.node)
    return {resource.name for node in fleet.nodes for resource in node.report.resources}


async def _device_ids(api: ApiClient, typed: _TypedSoFar) -> set[str]:
    fleet = await reports.read(api, typed.node)
    described = (each for node in fleet.nodes for each in (*node.devices(), *node.records()))
    return {each["id"] for each in described if each["id"]}


async def _workloads(api: ApiClient, typed: _TypedSoFar) -> list[str]:
    namespace = segment(typed.namespace or kubectl.namespace(typed.for_kubectl))
    found = []
    for kind, path in _WORKLOADS.items():
        with suppress(ClusterError):  # as where KubeVirt is not installed
            found += [f"{kind}/{name}" for name in await _names_at(api, path.format(namespace))]
    return found


_LOOKUPS: dict[str, Callable[[ApiClient, _TypedSoFar], Awaitable[Iterable[str]]]] = {
    "node": _nodes,
    "namespace": _namespaces,
    "NAMESPACE": _namespaces,
    "resource": _resources,
    "RESOURCE": _resources,
    "address": _device_ids,
    "addresses": _device_ids,
    "card": _device_ids,
    "needs": _resources,
    "target": _workloads,
}
"""How to ask the cluster for a parameter's values, by the parameter's name or its metavar."""
