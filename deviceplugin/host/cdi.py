"""CDI specs, through which the container runtime learns a device's nodes at each start."""

import json
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from deviceplugin.host import files
from deviceplugin.host.paths import Paths

DIRECTORY = "/var/run/cdi"
_RESOURCE_FILES = "vfio-device-plugin_"

Edits = dict[str, Any]


def node_edits(nodes: Iterable[str]) -> Edits:
    """With only a path, the runtime gives the node to the container's user."""
    return {"deviceNodes": [{"path": node} for node in nodes]}


def spec(kind: str, devices: Mapping[str, Edits]) -> bytes:
    # Older runtimes reject a newer version, so it is the lowest that allows these names.
    version = "0.6.0" if "." in kind.partition("/")[2] else "0.5.0"
    listed = [{"name": name, "containerEdits": edits} for name, edits in devices.items()]
    return json.dumps({"cdiVersion": version, "kind": kind, "devices": listed}).encode() + b"\n"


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
    for name in files.entries(directory):
        if name.startswith(_RESOURCE_FILES) and name not in wanted:
            with suppress(OSError):
                files.remove(f"{directory}/{name}")
    return failures
