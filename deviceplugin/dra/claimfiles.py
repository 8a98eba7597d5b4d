"""What a prepared claim puts into its containers: a CDI spec, and KubeVirt's metadata files."""

import json
import shutil
from collections.abc import Iterable
from contextlib import suppress

from deviceplugin.core.devices.device import CONTROL_NODE
from deviceplugin.core.names import DOMAIN
from deviceplugin.core.offers import grants
from deviceplugin.core.pods.owners import Claim, Owner, by_value
from deviceplugin.core.selection.resources import Interface, Resource
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.dra import describe
from deviceplugin.host.io import files
from deviceplugin.host.io.paths import Paths
from deviceplugin.host.pods import cdi

_KIND = f"{DOMAIN}/claim"
_WHOLE = "whole"
_METADATA_VERSIONS = ("v1beta1", "v1alpha1")
"""Newest first. KubeVirt reads only the second."""
_IN_CONTAINER = "/var/run/kubernetes.io/dra-device-attributes"


def plugin_directory(paths: Paths) -> str:
    return f"{paths.kubelet_dir}/plugins/{DOMAIN}"


def cdi_id(claim: Claim, device_id: str) -> str:
    return f"{_KIND}={_cdi_name(claim, device_id)}"


def whole_claim_id(owner: Owner) -> str | None:
    """The entry whose variables name all of the claim's devices, if no request's own do.

    A runtime does not join variables of one name: the last wins. So each device carries its own
    request's value, and this entry comes last for a container that uses the whole claim.
    """
    assert owner.claim
    shares = {(request, owner.given[i]) for i, request in owner.claim.requests.items()}
    is_split = len(shares) > len({resource for _, resource in shares})
    return f"{_KIND}={owner.claim.uid}-{_WHOLE}" if is_split else None


def write(paths: Paths, node_name: str, owner: Owner, state: NodeState) -> None:
    claim, host = owner.claim, state.inventory
    assert claim
    given = {i: owner.given[i] for i in claim.requests}
    resources = {
        name: Resource(name, interface=_interface(paths, owner, name, state))
        for name in given.values()
    }
    if not given.keys() <= host.devices.keys():
        # The spec could by now name another device's group, and a restart must not get that.
        files.remove(_spec_path(paths, claim.uid))
        return

    def variables(device_ids: Iterable[str]) -> list[str]:
        by_resource = by_value({i: given[i] for i in device_ids}).items()
        granted = (grants.grant(resources[name], ids, host) for name, ids in by_resource)
        return [f"{key}={value}" for each in granted for key, value in each.variables.items()]

    by_request = by_value(claim.requests)
    mounts = {}
    for request, device_ids in by_request.items():
        devices = [
            {
                "driver": DOMAIN,
                "pool": node_name,
                "name": describe.device_name(i),
                "attributes": describe.attributes(host.devices[i], given[i], None),
            }
            for i in device_ids
        ]
        mounts[request] = _write_metadata(paths, claim, request, devices)
    edits = {
        _cdi_name(claim, i): {
            "env": variables(by_request[claim.requests[i]]),
            **cdi.node_edits(grants.grant(resources[name], [i], host).nodes),
            "mounts": [mounts[claim.requests[i]]],
        }
        for i, name in given.items()
    }
    if whole_claim_id(owner):
        edits[f"{claim.uid}-{_WHOLE}"] = {"env": variables(given)}
    files.ensure(_spec_path(paths, claim.uid), cdi.spec(_KIND, edits))


def _interface(paths: Paths, owner: Owner, resource: str, state: NodeState) -> Interface:
    """The grant stays as it was made. For a record of release 0.1.0, only its spec says how."""
    assert owner.claim
    if settings := owner.settings.get(resource):
        return settings.interface
    with suppress(FileNotFoundError):
        spec = files.read_all(_spec_path(paths, owner.claim.uid))
        has_group, has_cdev = f'"{CONTROL_NODE}"'.encode() in spec, b"/dev/vfio/devices/" in spec
        return (
            Interface.AUTO
            if has_group and has_cdev
            else Interface.GROUP
            if has_group
            else Interface.CDEV
        )
    return state.pools[resource].resource.interface if resource in state.pools else Interface.AUTO


def remove(paths: Paths, uid: str) -> None:
    files.remove(_spec_path(paths, uid))
    shutil.rmtree(_metadata_directory(paths, uid), ignore_errors=True)


def _write_metadata(paths: Paths, claim: Claim, request: str, devices: object) -> cdi.Edits:
    document = {
        "kind": "DeviceMetadata",
        "metadata": {
            "name": claim.name,
            "namespace": claim.namespace,
            "uid": claim.uid,
            "generation": 1,
        },
        **({"podClaimName": claim.pod_claim_name} if claim.pod_claim_name else {}),
        "requests": [{"name": request, "devices": devices}],
    }
    path = f"{_metadata_directory(paths, claim.uid)}/{request}.json"
    versions = (
        {"apiVersion": f"metadata.resource.k8s.io/{v}", **document} for v in _METADATA_VERSIONS
    )
    files.ensure(path, "".join(json.dumps(each) + "\n" for each in versions).encode())
    if claim.pod_claim_name:
        below = f"resourceclaimtemplates/{claim.pod_claim_name}"
    else:
        below = f"resourceclaims/{claim.name}"
    target = f"{_IN_CONTAINER}/{below}/{request}/{DOMAIN}-metadata.json"
    return {"hostPath": path, "containerPath": target, "options": ["ro", "bind"]}


def _cdi_name(claim: Claim, device_id: str) -> str:
    return f"{claim.uid}-{describe.device_name(device_id)}"  # runtimes cache specs by name


def _spec_path(paths: Paths, uid: str) -> str:
    return paths.host(f"{cdi.DIRECTORY}/{DOMAIN}-claim_{uid}.json")


def _metadata_directory(paths: Paths, uid: str) -> str:
    return f"{plugin_directory(paths)}/metadata/{uid}"
