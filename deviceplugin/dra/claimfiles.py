"""What a prepared claim puts into its containers: a CDI spec, and KubeVirt's metadata files.

Under DRA, a driver can only give kubelet CDI IDs. So each claim has one CDI spec, with an entry for
each device. The entry has the device's nodes, the variables of the device's request, and a mount of
that request's metadata file, in which KubeVirt finds the device's address.
"""

import json
import shutil
from collections.abc import Iterable, Mapping

from deviceplugin.core.devices.device import CONTROL_NODE
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.names import DOMAIN
from deviceplugin.core.offers import grants
from deviceplugin.core.pods.owners import Claim, Owner, by_value
from deviceplugin.core.selection.resources import Interface, Resource
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.dra import describe
from deviceplugin.host.io import files
from deviceplugin.host.io.paths import Paths
from deviceplugin.host.pods import cdi

_CDI_KIND = f"{DOMAIN}/claim"
_METADATA_VERSIONS = ("v1beta1", "v1alpha1")
"""A metadata file has one document in each version, newest first. KubeVirt reads only v1alpha1."""
_METADATA_IN_CONTAINER = "/var/run/kubernetes.io/dra-device-attributes"


def plugin_directory(paths: Paths) -> str:
    """The DRA driver's own directory under kubelet's, for its socket and the metadata files."""
    return f"{paths.kubelet_dir}/plugins/{DOMAIN}"


def cdi_id(claim: Claim, device_id: str) -> str:
    """The CDI ID of one device's entry in the claim's spec."""
    return f"{_CDI_KIND}={_device_entry_name(claim, device_id)}"


def whole_claim_id(owner: Owner) -> str | None:
    """The CDI ID of the entry whose variables name all of the claim's devices, if it needs one.

    It does if several requests have devices of one resource, and so set the same variable. A
    runtime does not join variables of one name: the last wins. So each device carries its own
    request's value, and this entry comes last for a container that uses the whole claim.
    """
    claim = owner.claim
    assert claim
    pairs = {(request, owner.given[device_id]) for device_id, request in claim.requests.items()}
    resources = {resource for _, resource in pairs}
    requests_share_a_resource = len(pairs) > len(resources)
    return f"{_CDI_KIND}={_whole_entry_name(claim)}" if requests_share_a_resource else None


def write(paths: Paths, node_name: str, owner: Owner, state: NodeState) -> None:
    """Brings the files of the owner's claim up to date. If a device is gone, so is the spec."""
    claim, host = owner.claim, state.inventory
    assert claim
    given = {device_id: owner.given[device_id] for device_id in claim.requests}
    resources = {
        name: Resource(name, interface=_granted_interface(paths, owner, name, state))
        for name in given.values()
    }
    if not given.keys() <= host.devices.keys():
        # The spec could by now name another device's group, and a restart must not get that.
        files.remove(_spec_path(paths, claim.uid))
        return

    def variables(device_ids: Iterable[str]) -> list[str]:
        """The variables that name these devices, each as `NAME=value`."""
        assignments: list[str] = []
        by_resource = by_value({device_id: given[device_id] for device_id in device_ids})
        for name, ids in by_resource.items():
            grant = grants.grant(resources[name], ids, host)
            assignments += (f"{key}={value}" for key, value in grant.variables.items())
        return assignments

    by_request = by_value(claim.requests)
    mounts = {}
    for request, device_ids in by_request.items():
        devices = _metadata_devices(device_ids, given, node_name, host)
        path = _write_metadata(paths, claim, request, devices)
        mounts[request] = _metadata_mount(path, claim, request)

    entries: dict[str, cdi.Edits] = {}
    for device_id, request in claim.requests.items():
        nodes = grants.grant(resources[given[device_id]], [device_id], host).nodes
        entries[_device_entry_name(claim, device_id)] = {
            "env": variables(by_request[request]),
            **cdi.node_edits(nodes),
            "mounts": [mounts[request]],
        }
    if whole_claim_id(owner):
        entries[_whole_entry_name(claim)] = {"env": variables(given)}
    files.ensure(_spec_path(paths, claim.uid), cdi.spec(_CDI_KIND, entries))


def remove(paths: Paths, uid: str) -> None:
    """Removes the CDI spec and the metadata files of the claim with this UID."""
    files.remove(_spec_path(paths, uid))
    shutil.rmtree(_metadata_directory(paths, uid), ignore_errors=True)


def _granted_interface(paths: Paths, owner: Owner, resource: str, state: NodeState) -> Interface:
    """The `interface` under which the owner was granted a resource. No later edit changes it."""
    assert owner.claim
    if settings := owner.settings.get(resource):
        return settings.interface
    # Release 0.1.0 stored no settings with an owner, so only the spec that it wrote can tell.
    try:
        spec = files.read_all(_spec_path(paths, owner.claim.uid))
    except FileNotFoundError:
        pool = state.pools.get(resource)
        return pool.resource.interface if pool else Interface.AUTO
    return _interface_in_spec(spec)


def _interface_in_spec(spec: bytes) -> Interface:
    """The `interface` that gives the kinds of device node that a CDI spec has."""
    has_group = f'"{CONTROL_NODE}"'.encode() in spec
    has_cdev = b"/dev/vfio/devices/" in spec
    if has_group and has_cdev:
        return Interface.AUTO
    return Interface.GROUP if has_group else Interface.CDEV


def _metadata_devices(
    device_ids: Iterable[str], given: Mapping[str, str], node_name: str, host: Inventory
) -> list[dict[str, object]]:
    """The devices as a metadata file lists them. `given` has each device's resource."""
    return [
        {
            "driver": DOMAIN,
            "pool": node_name,
            "name": describe.device_name(device_id),
            "attributes": describe.attributes(
                host.devices[device_id], given[device_id], model=None
            ),
        }
        for device_id in device_ids
    ]


def _write_metadata(
    paths: Paths, claim: Claim, request: str, devices: list[dict[str, object]]
) -> str:
    """Writes one request's metadata file unless it is up to date, and returns its host path."""
    document: dict[str, object] = {
        "kind": "DeviceMetadata",
        "metadata": {
            "name": claim.name,
            "namespace": claim.namespace,
            "uid": claim.uid,
            "generation": 1,
        },
    }
    if claim.pod_claim_name:
        document["podClaimName"] = claim.pod_claim_name
    document["requests"] = [{"name": request, "devices": devices}]

    lines = (
        json.dumps({"apiVersion": f"metadata.resource.k8s.io/{version}", **document}) + "\n"
        for version in _METADATA_VERSIONS
    )
    path = f"{_metadata_directory(paths, claim.uid)}/{request}.json"
    files.ensure(path, "".join(lines).encode())
    return path


def _metadata_mount(host_path: str, claim: Claim, request: str) -> cdi.Edits:
    """The mount that puts a request's metadata file where KubeVirt looks for it."""
    if claim.pod_claim_name:  # the claim was made from a template
        directory = f"resourceclaimtemplates/{claim.pod_claim_name}"
    else:
        directory = f"resourceclaims/{claim.name}"
    target = f"{_METADATA_IN_CONTAINER}/{directory}/{request}/{DOMAIN}-metadata.json"
    return {"hostPath": host_path, "containerPath": target, "options": ["ro", "bind"]}


def _device_entry_name(claim: Claim, device_id: str) -> str:
    # The name has the claim's UID, since runtimes cache specs by name.
    return f"{claim.uid}-{describe.device_name(device_id)}"


def _whole_entry_name(claim: Claim) -> str:
    return f"{claim.uid}-whole"


def _spec_path(paths: Paths, uid: str) -> str:
    return paths.host(f"{cdi.DIRECTORY}/{DOMAIN}-claim_{uid}.json")


def _metadata_directory(paths: Paths, uid: str) -> str:
    return f"{plugin_directory(paths)}/metadata/{uid}"
