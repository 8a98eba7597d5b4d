"""CDI specs, through which the container runtime learns a device's nodes at each start.

We write specs for our own devices, and read other drivers' specs to see which nodes they grant.
"""

import json
import zlib
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct

from deviceplugin.core.names import DOMAIN
from deviceplugin.host.io import files
from deviceplugin.host.io.deadlines import FILES
from deviceplugin.host.io.failures import ReadFailed, check_failure
from deviceplugin.host.io.paths import Paths

DIRECTORY = "/var/run/cdi"
_STATIC_DIRECTORY = "/etc/cdi"
_RESOURCE_PREFIX = "vfio-device-plugin_"
"""How the name of each resource's spec begins. The specs of our DRA claims begin with DOMAIN."""
_MAX_SPEC_BYTES = 4 << 20

Edits = dict[str, Any]
"""A spec's `containerEdits`: what the runtime adds to a container."""


def node_edits(nodes: Iterable[str]) -> Edits:
    """The edits that give a container these nodes.

    Each has only a path, since the runtime then gives the node to the container's user.
    """
    return {"deviceNodes": [{"path": node} for node in nodes]}


def kind_of(resource: str) -> str:
    """The `vendor/class` of a resource's spec. That is its name, where Kata Containers looks.

    But the runtimes' CDI parser crashes on a vendor or a class of one character. Such a name goes
    whole into the vendor, joined by an underscore, which no other resource's domain can have.
    """
    domain, _, short_name = resource.partition("/")
    if len(domain) == 1 or len(short_name) == 1:
        return f"{domain}_{short_name}/device"
    return resource


def spec(kind: str, devices: Mapping[str, Edits]) -> bytes:
    """The content of a spec file. `kind` is `vendor/class`, and `devices` is by name."""
    # Older runtimes reject a newer version, so it is the lowest that allows these names.
    has_dot_in_class = "." in kind.partition("/")[2]
    version = "0.6.0" if has_dot_in_class else "0.5.0"
    listed = [{"name": name, "containerEdits": edits} for name, edits in devices.items()]
    return json.dumps({"cdiVersion": version, "kind": kind, "devices": listed}).encode() + b"\n"


class _CdiNode(Struct, rename="camel"):
    """A device node in a spec. Without a `host_path`, it has the same path on the host."""

    path: str
    host_path: str | None = None


class _CdiEdits(Struct, rename="camel"):
    """The part of `containerEdits` that can give a container a device."""

    device_nodes: list[_CdiNode] | None = None


class _CdiDevice(Struct, rename="camel"):
    """A device in a spec, which a container asks for as `kind=name`."""

    name: str
    container_edits: _CdiEdits | None = None


class _CdiSpec(Struct, rename="camel"):
    """Another driver's spec. Its own `container_edits` come with each of its devices."""

    kind: str
    devices: list[_CdiDevice]
    container_edits: _CdiEdits | None = None


def is_foreign(name: str) -> bool:
    """Whether a file of this name is a spec that somebody else has written."""
    return name.endswith((".json", ".yaml")) and not name.startswith((_RESOURCE_PREFIX, DOMAIN))


def vfio_nodes(paths: Paths) -> dict[str, frozenset[str]]:
    """The host's nodes that other drivers' CDI devices grant, by each device's CDI name.

    PodResources gives only the CDI names in another driver's claim, so these nodes tell which of
    our devices the claim has. Only the specs that mention /dev/vfio/ count. Raises ReadFailed if a
    spec cannot be read just now, since it may name any of our devices.
    """
    found = {}
    for directory in (paths.host(_STATIC_DIRECTORY), paths.host(DIRECTORY)):
        for name in filter(is_foreign, files.entries(directory)):
            if foreign := _spec_with_vfio(f"{directory}/{name}"):
                shared = _host_paths(foreign.container_edits)
                for device in foreign.devices:
                    own = _host_paths(device.container_edits)
                    found[f"{foreign.kind}={device.name}"] = shared | own
    return found


def _host_paths(edits: _CdiEdits | None) -> frozenset[str]:
    if not edits or not edits.device_nodes:
        return frozenset()
    return frozenset(node.host_path or node.path for node in edits.device_nodes)


def _spec_with_vfio(path: str) -> _CdiSpec | None:
    """The spec in a file, if it mentions /dev/vfio/ and is valid.

    The runtime passes over a spec that is not valid, so such a spec grants nothing.
    """
    try:
        data = FILES.one(path, partial(files.read_bytes, path, _MAX_SPEC_BYTES))
        return msgspec.yaml.decode(data, type=_CdiSpec) if b"/dev/vfio/" in data else None
    except OSError as error:
        check_failure(error)
        return None
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None


def publish(paths: Paths, nodes: Mapping[str, Mapping[str, Iterable[str]]]) -> dict[str, OSError]:
    """Writes a spec for each resource, and removes those of any other resource of ours.

    `nodes` has each device's nodes, by resource and then by the device's name in the spec. Returns
    the error of each resource whose spec could not be written. Such a resource is left with no
    spec, so no container could start with its devices.
    """
    directory = paths.host(DIRECTORY)
    failures = {}
    written = set()
    for resource, by_device in nodes.items():
        if not by_device:
            continue  # a spec with no device is invalid
        name = _file_name(resource)
        edits = {device: node_edits(device_nodes) for device, device_nodes in by_device.items()}
        try:
            files.ensure(f"{directory}/{name}", spec(kind_of(resource), edits))
            written.add(name)
        except OSError as error:
            # The old spec is then removed below, since it may name another device's group.
            failures[resource] = error
    _remove_other_specs(directory, written)
    return failures


def _file_name(resource: str) -> str:
    """The name of a resource's spec. A long resource name is cut, so a hash keeps it unique."""
    short = resource.replace("/", "_")[-100:]
    return f"{_RESOURCE_PREFIX}{short}_{zlib.crc32(resource.encode()):08x}.json"


def _remove_other_specs(directory: str, kept: Container[str]) -> None:
    """Removes our resources' specs, but for the `kept`. After a failure the next rescan retries."""
    with suppress(ReadFailed):
        for name in files.entries(directory):
            if name.startswith(_RESOURCE_PREFIX) and name not in kept:
                with suppress(OSError):
                    files.remove(f"{directory}/{name}")
