"""The calls by which `kubectl vfio kubevirt --permit` checks a patch, and applies it."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from http import HTTPStatus

from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.kube.client import MERGE, ApiClient, ClusterError, Json, as_cluster_error, segment
from deviceplugin.kubevirt import harm, instancetypes
from deviceplugin.kubevirt.harm import VmDevices
from deviceplugin.kubevirt.permits import KubeVirtSettings
from deviceplugin.kubevirt.supply import Supply

_KUBEVIRT = "/apis/kubevirt.io/v1"


@contextmanager
def needing(right: str) -> Iterator[None]:
    """Names the right that a call lacked. The chart's roles do not have all that is needed here."""
    try:
        yield
    except ClusterError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        remedy = f"have an administrator run this, or ask for the right to {right}"
        raise Refused(Reason(Cause.UNREADABLE, str(error), remedy)) from error


async def check_hyperconverged_is_readable(api: ApiClient) -> None:
    """Raises the error that hides a HyperConverged, whose operator would undo a patch of KubeVirt.

    Other commands pass over that error, since the KubeVirt resource tells them enough.
    """
    with needing("list and patch hyperconvergeds, since one of those manages KubeVirt"):
        await api.get("/apis/hco.kubevirt.io/v1beta1/hyperconvergeds")


async def apply(api: ApiClient, cluster: KubeVirtSettings, patch: Json) -> bool:
    """Patches the resource, unless it has changed since it was read. Returns whether it did.

    The patch repeats whole lists, so it would undo another's edit of them.
    """
    plural = f"{cluster.kind.lower()}s"
    namespace = segment(cluster.namespace)
    path = f"/apis/{cluster.group_version}/namespaces/{namespace}/{plural}/{segment(cluster.name)}"
    body = {"metadata": {"resourceVersion": cluster.resource_version}, **patch}
    # By default the server would drop a list that an older KubeVirt lacks, and report success.
    query = {"fieldValidation": "Strict"}
    try:
        with needing(f"patch {plural} in the namespace {cluster.namespace}"):
            await api.call("PATCH", path, body, query, MERGE)
    except ClusterError as error:
        if error.status == HTTPStatus.CONFLICT:
            return False
        if error.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY):
            remedy = "nothing was changed; if that is about an unknown field, upgrade KubeVirt"
            raise Refused(Reason(Cause.BAD_REQUEST, str(error), remedy)) from error
        raise
    return True


async def refuse_harm(
    api: ApiClient, supply: Supply, before: KubeVirtSettings, after: KubeVirtSettings
) -> None:
    """Raises Refused if the patch would stop a VM, or if we may not look whether it would."""
    if not harm.is_possible(before, after):
        return
    with needing("read the VMs and instancetypes of all namespaces, which this patch could stop"):
        vms = await _vms_with_devices(api)
    if reasons := list(harm.reasons(supply, before, after, vms)):
        raise Refused(*reasons)


async def _vms_with_devices(api: ApiClient) -> list[VmDevices]:
    """The VMs of all namespaces that ask for devices, whether they run or not."""
    running = {}
    with as_cluster_error():
        async for instance in _objects(api, f"{_KUBEVIRT}/virtualmachineinstances"):
            node = (instance.get("status") or {}).get("nodeName")
            running[_full_name(instance)] = _asked(instance, _devices(instance.get("spec")), node)

        found = list(running.values())
        async for vm in _objects(api, f"{_KUBEVIRT}/virtualmachines"):
            spec = vm.get("spec") or {}
            instance_of_vm = running.get(_full_name(vm))
            node = instance_of_vm.node if instance_of_vm else None
            found.append(_asked(vm, _devices((spec.get("template") or {}).get("spec")), node))
            if spec.get("instancetype") and (named := await instancetypes.of_vm(api, vm)):
                found.append(_asked(vm, named.get("spec") or {}, node))
    return [vm for vm in found if vm.names or vm.has_claimed_host_device]


async def _objects(api: ApiClient, path: str) -> AsyncIterator[Json]:
    """Each object of a list, a page at a time. None if the cluster has no such resource."""
    try:
        async for page in api.pages(path):
            for item in page.get("items") or ():
                yield item
    except ClusterError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise


def _full_name(body: Json) -> str:
    return f"{body['metadata']['namespace']}/{body['metadata']['name']}"


def _devices(instance_spec: Json | None) -> Json:
    return ((instance_spec or {}).get("domain") or {}).get("devices") or {}


def _asked(vm: Json, devices: Json, node: str | None) -> VmDevices:
    """What the `gpus` and `hostDevices` in `devices` ask for."""
    host_devices = devices.get("hostDevices") or []
    entries = [*host_devices, *(devices.get("gpus") or ())]
    names = frozenset(entry["deviceName"] for entry in entries if entry.get("deviceName"))
    by_claim = any(entry.get("claimName") for entry in host_devices)
    return VmDevices(_full_name(vm), names, by_claim, node)
