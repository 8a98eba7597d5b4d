"""CDI specs, through which the container runtime learns a device's nodes at each start."""

import json
import zlib
from collections.abc import Iterable, Mapping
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
_RESOURCE_FILES = "vfio-device-plugin_"
_MAX_SPEC = 4 << 20

Edits = dict[str, Any]


def node_edits(nodes: Iterable[str]) -> Edits:
    """With only a path, the runtime gives the node to the container's user."""
    return {"deviceNodes": [{"path": node} for node in nodes]}


def spec(kind: str, devices: Mapping[str, Edits]) -> bytes:
    # Older runtimes reject a newer version, so it is the lowest that allows these names.
    version = "0.6.0" if "." in kind.partition("/")[2] else "0.5.0"
    listed = [{"name": name, "containerEdits": edits} for name, edits in devices.items()]
    return json.dumps({"cdiVersion": version, "kind": kind, "devices": listed}).encode() + b"\n"


class _CdiNode(Struct, rename="camel"):
    path: str
    host_path: str | None = None


class _CdiEdits(Struct, rename="camel"):
    device_nodes: list[_CdiNode] | None = None


class _CdiDevice(Struct, rename="camel"):
    name: str
    container_edits: _CdiEdits | None = None


class _CdiSpec(Struct, rename="camel"):
    kind: str
    devices: list[_CdiDevice]
    container_edits: _CdiEdits | None = None


def is_foreign(name: str) -> bool:
    return name.endswith((".json", ".yaml")) and not name.startswith((_RESOURCE_FILES, DOMAIN))


def vfio_nodes(paths: Paths) -> dict[str, frozenset[str]]:
    """By CDI name, the nodes of the devices in others' specs that have to do with VFIO.

    Raises ReadFailed if a spec cannot be read just now, since it may name any of ours.
    """
    found = {}
    for directory in map(paths.host, ("/etc/cdi", DIRECTORY)):
        for name in filter(is_foreign, files.entries(directory)):
            if theirs := _spec_with_vfio(f"{directory}/{name}"):
                for device in theirs.devices:
                    edits = filter(None, (theirs.container_edits, device.container_edits))
                    found[f"{theirs.kind}={device.name}"] = frozenset(
                        node.host_path or node.path for e in edits for node in e.device_nodes or ()
                    )
    return found


def _spec_with_vfio(path: str) -> _CdiSpec | None:
    """The runtime passes over a spec that is not valid, so that grants nothing."""
    try:
        data = FILES.one(path, partial(files.read_bytes, path, _MAX_SPEC))
        return msgspec.yaml.decode(data, type=_CdiSpec) if b"/dev/vfio/" in data else None
    except OSError as error:
        check_failure(error)
        return None
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None


def publish(paths: Paths, nodes: Mapping[str, Mapping[str, Iterable[str]]]) -> dict[str, OSError]:
    """Write one spec for each resource and remove our others. Returns what failed, by resource."""
    directory = paths.host(DIRECTORY)
    failures, wanted = {}, set()
    for resource, by_id in nodes.items():
        if by_id:  # a spec with no device is invalid
            short = resource.replace("/", "_")[-100:]
            name = f"{_RESOURCE_FILES}{short}_{zlib.crc32(resource.encode()):08x}.json"
            edits = {device_id: node_edits(each) for device_id, each in by_id.items()}
            try:
                files.ensure(f"{directory}/{name}", spec(resource, edits))
                wanted.add(name)
            except OSError as error:
                failures[resource] = error  # and the old one goes: it may name another's group
    with suppress(ReadFailed):  # the next rescan tries again
        for name in files.entries(directory):
            if name.startswith(_RESOURCE_FILES) and name not in wanted:
                with suppress(OSError):
                    files.remove(f"{directory}/{name}")
    return failures
