"""Device-info files, from which Multus tells KubeVirt the address of a network device."""

import json
from collections.abc import Set

from deviceplugin.host.io import files
from deviceplugin.host.io.deadlines import FILES
from deviceplugin.host.io.paths import Paths

DIRECTORY = "/var/run/k8s.cni.cncf.io/devinfo/dp"


def publish(paths: Paths, wanted: Set[tuple[str, str]], before: Set[tuple[str, str]]) -> None:
    """Writes a file for each `wanted` pair of a resource and an address.

    Other plugins' files share the directory, so only files that we wrote `before` are removed.
    """
    if wanted or before:  # one thread for all, since there may be thousands
        FILES.one(paths.host(DIRECTORY), lambda: _publish(paths, wanted, before))


def _publish(paths: Paths, wanted: Set[tuple[str, str]], before: Set[tuple[str, str]]) -> None:
    for resource, address in before - wanted:
        files.remove(_path(paths, resource, address))
    for resource, address in wanted:
        info = {"type": "pci", "version": "1.1.0", "pci": {"pci-address": address}}
        files.ensure(_path(paths, resource, address), json.dumps(info).encode())


def _path(paths: Paths, resource: str, address: str) -> str:
    return paths.host(f"{DIRECTORY}/{resource.replace('/', '-')}-{address}-device.json")
