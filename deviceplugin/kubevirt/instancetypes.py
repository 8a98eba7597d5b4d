"""Reads what a stopped VM's instance will ask for: its template, and its instancetype.

An instancetype can add GPUs, host devices and a nodeSelector. A preference adds none of those, so
it is not read. When KubeVirt first sees a VM, it copies the instancetype into a ControllerRevision,
and the VM keeps to that copy even if the instancetype is edited later.
"""

from deviceplugin.kube.client import ApiClient, ClusterError, Json, segment

_API = "/apis/instancetype.kubevirt.io/v1beta1"
_NAMESPACED_KINDS = "virtualmachineinstancetype", "virtualmachineinstancetypes"
"""KubeVirt takes both spellings, in any letter case. A VM that names no kind means a cluster's."""
_COPIED_FROM = "instancetype.kubevirt.io/object-name"
"""The label of a revision that names its instancetype."""


async def instance_spec(api: ApiClient, vm: Json) -> tuple[Json, list[str]]:
    """The spec that the VM's instance would have, and why that may lack some of its devices."""
    template: Json = vm["spec"]["template"]["spec"]
    if not vm["spec"].get("instancetype"):
        return template, []
    try:
        instancetype = await of_vm(api, vm)
    except ClusterError as error:
        return template, [f"its instancetype, which may have devices, cannot be read: {error}"]
    if not instancetype:
        return template, ["its instancetype, which may have devices, does not exist"]
    return _applied(instancetype.get("spec") or {}, template), []


async def of_vm(api: ApiClient, vm: Json) -> Json | None:
    """The instancetype that a VM names, from the copy that it keeps to if there is one."""
    namespace = segment(vm["metadata"]["namespace"])
    matcher = vm["spec"]["instancetype"]
    noted = (vm.get("status") or {}).get("instancetypeRef") or {}
    # An instancetype that is inferred from a volume may be named only in the status.
    named = matcher if matcher.get("name") else noted

    revisions = f"/apis/apps/v1/namespaces/{namespace}/controllerrevisions"
    if pinned := matcher.get("revisionName"):
        return (await api.get(f"{revisions}/{segment(pinned)}") or {}).get("data")
    if copy := (noted.get("controllerRevisionRef") or {}).get("name"):
        revision = await api.get(f"{revisions}/{segment(copy)}")
        # The status lags for a moment after the VM has been given another instancetype.
        if revision and revision["metadata"].get("labels", {}).get(_COPIED_FROM) == named["name"]:
            return revision.get("data")

    if not named.get("name"):
        return None
    collection = f"{_API}/virtualmachineclusterinstancetypes"
    if named.get("kind", "").lower() in _NAMESPACED_KINDS:
        collection = f"{_API}/namespaces/{namespace}/virtualmachineinstancetypes"
    return await api.get(f"{collection}/{segment(named['name'])}")


def _applied(instancetype: Json, template: Json) -> Json:
    """The template with the instancetype's settings. KubeVirt refuses a VM where both have one."""
    domain = template.get("domain") or {}
    devices = dict(domain.get("devices") or {})
    for key in "gpus", "hostDevices":
        if instancetype.get(key):
            devices[key] = instancetype[key]
    return {
        **template,
        "domain": {**domain, "devices": devices},
        "nodeSelector": instancetype.get("nodeSelector") or template.get("nodeSelector"),
    }
