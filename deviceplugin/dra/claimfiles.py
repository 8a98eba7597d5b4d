"""What a prepared claim puts into its containers: a CDI spec, and KubeVirt's metadata files."""

import json
import shutil

from deviceplugin.core import grants, viability
from deviceplugin.core.names import DOMAIN
from deviceplugin.core.nodestate import NodeState
from deviceplugin.core.resources import Resource
from deviceplugin.core.usage import Claim, Owner, by_value
from deviceplugin.dra import describe
from deviceplugin.host import cdi, files
from deviceplugin.host.paths import Paths

_KIND = f"{DOMAIN}/claim"
_IN_CONTAINER = "/var/run/kubernetes.io/dra-device-attributes"


def plugin_directory(paths: Paths) -> str:
    return f"{paths.kubelet_dir}/plugins/{DOMAIN}"


def cdi_id(claim: Claim, device_id: str) -> str:
    return f"{_KIND}={_cdi_name(claim, device_id)}"


def write(paths: Paths, node_name: str, owner: Owner, state: NodeState) -> None:
    claim, host = owner.claim, state.inventory
    assert claim
    given = {i: owner.given[i] for i in claim.requests}
    # The grant stays as it was made. A record of release 0.1.0 does not say how that was.
    resources = {name: pool.resource for name, pool in state.pools.items()}
    resources |= {name: Resource(name, interface=t.interface) for name, t in owner.terms.items()}
    resources |= {name: Resource(name) for name in given.values() if name not in resources}
    if not given.keys() <= host.devices.keys():
        # The spec could by now name another device's group, and a restart must not get that.
        files.remove(_spec_path(paths, claim.uid))
        return

    # A runtime does not join variables of one name, so each device carries the claim's whole value.
    variables = {
        name: grants.grant(resources[name], device_ids, host).variables
        for name, device_ids in by_value(given).items()
    }
    mounts = {}
    for request, device_ids in by_value(claim.requests).items():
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
            "env": [f"{key}={value}" for key, value in variables[name].items()],
            **cdi.node_edits(viability.nodes_for(host.devices[i], host, resources[name].interface)),
            "mounts": [mounts[claim.requests[i]]],
        }
        for i, name in given.items()
    }
    files.ensure(_spec_path(paths, claim.uid), cdi.spec(_KIND, edits))


def remove(paths: Paths, uid: str) -> None:
    files.remove(_spec_path(paths, uid))
    shutil.rmtree(_metadata_directory(paths, uid), ignore_errors=True)


def _write_metadata(paths: Paths, claim: Claim, request: str, devices: object) -> cdi.Edits:
    document = {
        "apiVersion": "metadata.resource.k8s.io/v1alpha1",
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
    files.ensure(path, json.dumps(document).encode() + b"\n")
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
