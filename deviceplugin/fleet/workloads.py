"""Reads from the API server what a pod or a VM asks for, and how far it has come, for `why`."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from http import HTTPStatus

from msgspec.structs import replace

from deviceplugin.core.names import DOMAIN
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.fleet import claims, reports
from deviceplugin.fleet.explanation import VmDetails, Want, Workload
from deviceplugin.fleet.reported import Fleet
from deviceplugin.kube import podspec
from deviceplugin.kube.client import ApiClient, ClusterError, Json, as_cluster_error, segment
from deviceplugin.kube.podspec import CLASS_PREFIX
from deviceplugin.kubevirt import instancetypes

PLURALS = {
    **dict.fromkeys(["pod", "pods", "po"], "pods"),
    **dict.fromkeys(["vm", "vms", "virtualmachine", "virtualmachines"], "virtualmachines"),
    **dict.fromkeys(["vmi", "vmis", "virtualmachineinstance"], "virtualmachineinstances"),
}
"""The API's name for each kind of workload, by the spellings that a user may give."""

_CORE_API = "/api/v1"
_KUBEVIRT_API = "/apis/kubevirt.io/v1"
_KUBEVIRTS_OWN_RESOURCES = {
    "devices.kubevirt.io/kvm",
    "devices.kubevirt.io/mshv",
    "devices.kubevirt.io/tun",
    "devices.kubevirt.io/vhost-net",
    "devices.kubevirt.io/vhost-vsock",
    "devices.kubevirt.io/sev",
    "devices.kubevirt.io/tdx",
    "devices.kubevirt.io/pr-helper",
    "devices.kubevirt.io/iommufd",
}
"""Every VM's pod has some of these, and none is hardware to pass through."""
_FAILED_CLAIM_CREATION = "FailedResourceClaimCreation"
"""The reason of the Event on a pod whose claim was refused, as by our admission policy."""
_FAILED_CREATE = "FailedCreate"
"""The reason of KubeVirt's condition, and of its Event, for a pod that it could not make."""


async def read(
    api: ApiClient, plural: str, namespace: str, name: str, fleet: Fleet | None
) -> Workload:
    """Reads a pod, a VM or a VM's instance. The fleet tells which resources are ours."""
    with as_cluster_error():
        if plural == "pods":
            pod = await _get_existing(api, _CORE_API, namespace, plural, name)
            workload = await _from_pod(api, namespace, pod)
        else:
            workload = await _from_vm(api, namespace, plural, name)

        nodes = fleet.nodes if fleet else ()
        ours = {resource.name for node in nodes for resource in node.report.resources}
        ignored = _KUBEVIRTS_OWN_RESOURCES - ours
        wants = tuple(want for want in workload.wants if want.name not in ignored)
        not_ours = {want.name for want in wants if not want.is_class} - ours
        if fleet and not_ours:
            workload = replace(workload, served_by_others=await _on_some_node(api, not_ours))
        missing_classes = await claims.missing_classes(api, wants)
        return replace(workload, wants=wants, missing_classes=missing_classes)


def _path(root: str, namespace: str, plural: str, name: str = "") -> str:
    collection = f"{root}/namespaces/{segment(namespace)}/{plural}"
    return f"{collection}/{segment(name)}" if name else collection


async def _get_existing(api: ApiClient, root: str, namespace: str, plural: str, name: str) -> Json:
    """The object that the user has named. Raises Refused if there is none."""
    body = await api.get(_path(root, namespace, plural, name))
    if not body:
        problem = f"the namespace {namespace} has no {plural.removesuffix('s')} {name}"
        raise Refused(Reason(Cause.GONE, problem, "check the name, and give the namespace with -n"))
    return body


async def _from_pod(api: ApiClient, namespace: str, pod: Json) -> Workload:
    uid = pod["metadata"]["uid"]
    spec = pod["spec"]
    status = pod.get("status") or {}
    entries = claims.entries_of_pod(spec, status)
    claimed = await claims.read(api, namespace, entries, uid)
    events, unchecked = {}, list(claimed.unchecked)
    try:
        events = await _latest_events(api, namespace, uid)
    except ClusterError as error:
        unchecked.append(f"its Events cannot be read: {error}")
    problems = list(claimed.problems)
    # The Event outlasts its trouble, so it counts only while a claim has yet to be made.
    is_unmade = any(not entry["resourceClaimName"] for entry in entries)
    if is_unmade and claimed.wants and (refusal := events.get(_FAILED_CLAIM_CREATION)):
        problems.append(f"its claim could not be made: {refusal}")
    return Workload(
        namespace=namespace,
        name=pod["metadata"]["name"],
        wants=(*_wants_of_limits(spec), *claimed.wants),
        uid=uid,
        phase=status.get("phase", "Pending"),
        node=spec.get("nodeName"),
        candidates=await _nodes_allowed(api, spec),
        message=_pod_message(status),
        reason=_pod_reason(status),
        events=events,
        claim_problems=tuple(problems),
        unchecked=tuple(unchecked),
    )


def _waiting_states(status: Json) -> list[Json]:
    """The `waiting` state of each of a pod's containers. Empty for one that does not wait."""
    init_containers = status.get("initContainerStatuses") or []
    containers = status.get("containerStatuses") or []
    return [container["state"].get("waiting") or {} for container in init_containers + containers]


def _pod_message(status: Json) -> str | None:
    """What is said of the pod as a whole, or else of its scheduling, or else of a container."""
    conditions = status.get("conditions") or ()
    scheduling = [condition for condition in conditions if condition["type"] == "PodScheduled"]
    for source in status, *scheduling, *_waiting_states(status):
        if said := source.get("message") or source.get("reason"):
            return str(said)
    return None


def _pod_reason(status: Json) -> str:
    """The pod's own reason, or else that of the first container that waits with a message.

    A wait with no message, such as ContainerCreating, is routine. To count it would hide the Event
    about a claim that cannot be prepared, which `why` heeds only while there is no reason.
    """
    if status.get("reason"):
        return str(status["reason"])
    for waiting in _waiting_states(status):
        if waiting.get("message"):
            return str(waiting["reason"])
    return ""


async def _latest_events(api: ApiClient, namespace: str, uid: str) -> dict[str, str]:
    """The message of an object's latest Event, for each Event reason."""
    query = {"fieldSelector": f"involvedObject.uid={uid}"}
    events, _ = await api.items(_path(_CORE_API, namespace, "events"), query)
    events.sort(key=lambda event: event.get("lastTimestamp") or event.get("eventTime") or "")
    return {event.get("reason", ""): event.get("message", "") for event in events}


def _wants_of_limits(spec: Json) -> Iterator[Want]:
    """What a pod asks for by its containers' limits."""
    for name, count in podspec.peak(spec, _device_limits).items():
        yield Want(name.removeprefix(CLASS_PREFIX), count, is_class=name.startswith(CLASS_PREFIX))


def _device_limits(container: Json) -> Counter[str]:
    limits = (container.get("resources") or {}).get("limits") or {}
    counts: Counter[str] = Counter()
    for name, quantity in limits.items():
        if _may_be_ours(name) and str(quantity).isdigit():
            counts[name] = int(quantity)
    return counts


def _may_be_ours(limit_name: str) -> bool:
    """Whether a limit names one of our DeviceClasses, or any extended resource."""
    if limit_name.startswith(CLASS_PREFIX):
        return limit_name.endswith(f".{DOMAIN}")
    return "/" in limit_name and "kubernetes.io/" not in limit_name


async def _from_vm(api: ApiClient, namespace: str, plural: str, name: str) -> Workload:
    """A VM as far as it has come: its latest pod, or else its instance, or else its template."""
    named = await _get_existing(api, _KUBEVIRT_API, namespace, plural, name)
    is_vm = plural == "virtualmachines"
    instance: Json | None = named
    if is_vm:
        instance = await api.get(_path(_KUBEVIRT_API, namespace, "virtualmachineinstances", name))
    pod = await _latest_pod(api, namespace, instance) if instance else None
    if is_vm and instance and not pod and _has_ended(instance):
        instance = None  # the next start makes a new one, from the template as it is then

    unchecked: list[str] = []
    if instance:
        spec = instance["spec"]
    else:
        spec, unchecked = await instancetypes.instance_spec(api, named)
    if pod:
        workload = await _from_pod(api, namespace, pod)
    else:
        workload = await _without_pod(api, instance or named, spec)

    settings = await reports.kubevirt_or_why_not(api)
    if isinstance(settings, Reason):
        if not pod:  # with a pod, KubeVirt has permitted the VM's devices
            unchecked.append(f"KubeVirt's settings: {settings}")
        settings = None
    details = VmDetails(
        is_bare_instance=not is_vm and not named["metadata"].get("ownerReferences"),
        device_names=tuple(_vm_devices(spec)),
        has_host_devices=bool((spec["domain"].get("devices") or {}).get("hostDevices")),
        instance_version=instance["metadata"]["resourceVersion"] if instance else None,
        refusal=await _refusal(api, namespace, instance) if instance and not pod else None,
        settings=settings,
    )
    return replace(workload, name=name, vm=details, unchecked=(*workload.unchecked, *unchecked))


def _has_ended(instance: Json) -> bool:
    return (instance.get("status") or {}).get("phase") in ("Succeeded", "Failed")


async def _without_pod(api: ApiClient, vm_or_instance: Json, spec: Json) -> Workload:
    """What a pod would ask for, if KubeVirt made one from this spec of an instance."""
    metadata = vm_or_instance["metadata"]
    entries = spec.get("resourceClaims") or ()
    claimed = await claims.read(api, metadata["namespace"], entries, pod_uid=None)
    by_name = [Want(resource, count) for resource, count in _vm_devices(spec).items()]
    if vm_or_instance["kind"] == "VirtualMachine":
        phase = "not started"
    else:
        phase = vm_or_instance["status"]["phase"] if _has_ended(vm_or_instance) else "Pending"
    return Workload(
        namespace=metadata["namespace"],
        name=metadata["name"],
        wants=(*by_name, *claimed.wants),
        phase=phase,
        candidates=await _nodes_allowed(api, spec),
        message=_vm_message(vm_or_instance),
        claim_problems=tuple(claimed.problems),
        unchecked=tuple(claimed.unchecked),
    )


async def _refusal(api: ApiClient, namespace: str, instance: Json) -> str | None:
    """KubeVirt's latest words for why it could not make the instance's pod, if it could not.

    The condition keeps the words of the first failure, so an Event is preferred. Only a pod that
    the API server has refused gets one, and a name that is not permitted does not.
    """
    for condition in (instance.get("status") or {}).get("conditions") or ():
        if condition["type"] == "Synchronized" and condition.get("reason") == _FAILED_CREATE:
            events = {}
            with suppress(ClusterError):
                events = await _latest_events(api, namespace, instance["metadata"]["uid"])
            return events.get(_FAILED_CREATE) or condition.get("message")
    return None


def _vm_devices(spec: Json) -> Counter[str]:
    """How many GPUs and host devices a VM asks for, by their `deviceName`."""
    devices = spec["domain"].get("devices") or {}
    entries = [*devices.get("gpus", ()), *devices.get("hostDevices", ())]
    return Counter(entry["deviceName"] for entry in entries if entry.get("deviceName"))


def _vm_message(vm_or_instance: Json) -> str | None:
    conditions = (vm_or_instance.get("status") or {}).get("conditions") or ()
    messages = [condition["message"] for condition in conditions if condition.get("message")]
    return "; ".join(messages) or None


async def _latest_pod(api: ApiClient, namespace: str, instance: Json) -> Json | None:
    query = {"labelSelector": f"kubevirt.io/created-by={instance['metadata']['uid']}"}
    pods, _ = await api.items(_path(_CORE_API, namespace, "pods"), query)
    return max(pods, key=lambda pod: pod["metadata"]["creationTimestamp"], default=None)


async def _nodes_allowed(api: ApiClient, spec: Json) -> frozenset[str] | None:
    """The nodes that the nodeSelector allows. None if there is none, or we may not list Nodes."""
    if labels := spec.get("nodeSelector"):
        return await reports.nodes_labelled(api, labels)
    return None


async def _on_some_node(api: ApiClient, resources: set[str]) -> frozenset[str]:
    """Which of the resources some Node has in its capacity. Empty if we may not list Nodes.

    This reads whole Nodes, which are large, so ask only about resources that are not ours.
    """
    found: set[str] = set()
    try:
        async for page in api.pages("/api/v1/nodes"):
            for node in page["items"]:
                capacity = node["status"].get("capacity") or {}
                found |= {name for name in resources if capacity.get(name, "0") != "0"}
    except ClusterError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
    return frozenset(found)
