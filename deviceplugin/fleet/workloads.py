"""Reads what a pod or a VM asks for, and how far it has come."""

from collections import Counter
from collections.abc import Iterable, Iterator
from urllib.parse import quote

from msgspec.structs import replace

from deviceplugin.core.names import DOMAIN
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.fleet import reports
from deviceplugin.fleet.reported import Fleet
from deviceplugin.fleet.why import Want, Workload
from deviceplugin.kube.client import ApiClient, ClusterError, Json, translated
from deviceplugin.kube.resource import claim_path

KINDS = {
    **dict.fromkeys(["pod", "pods", "po"], "pods"),
    **dict.fromkeys(["vm", "vms", "virtualmachine", "virtualmachines"], "virtualmachines"),
    **dict.fromkeys(["vmi", "vmis", "virtualmachineinstance"], "virtualmachineinstances"),
}
_KUBEVIRTS = {
    f"devices.kubevirt.io/{name}"
    for name in (
        "kvm",
        "mshv",
        "tun",
        "vhost-net",
        "vhost-vsock",
        "sev",
        "tdx",
        "pr-helper",
        "iommufd",
    )
}
"""Every VM's pod has some of these, and none is hardware to pass through."""
_BY_CLASS = "deviceclass.resource.kubernetes.io/"


async def read(
    api: ApiClient, plural: str, namespace: str, name: str, fleet: Fleet | None
) -> Workload:
    with translated():
        if plural == "pods":
            found = await _pod(
                api, namespace, await _existing(api, "/api/v1", namespace, plural, name)
            )
        else:
            found = await _vm(api, namespace, plural, name)
        ours = {r.name for each in (fleet.nodes if fleet else ()) for r in each.report.resources}
        wants = tuple(
            want for want in found.wants if want.name in ours or want.name not in _KUBEVIRTS
        )
        strange = {want.name for want in wants if not want.is_class} - ours if fleet else set()
        return replace(found, wants=wants, served_by_others=await _allocatable(api, strange))


def _path(root: str, namespace: str, plural: str, name: str = "") -> str:
    return f"{root}/namespaces/{quote(namespace, safe='')}/{plural}/{quote(name, safe='')}".rstrip(
        "/"
    )


async def _existing(api: ApiClient, root: str, namespace: str, plural: str, name: str) -> Json:
    if not (body := await api.get(_path(root, namespace, plural, name))):
        problem = f"the namespace {namespace} has no {plural[:-1]} {name}"
        raise Refused(Reason(Cause.GONE, problem, "check the name, and give the namespace with -n"))
    return body


async def _pod(api: ApiClient, namespace: str, pod: Json) -> Workload:
    spec, status = pod["spec"], pod.get("status") or {}
    generated = {
        s["name"]: s.get("resourceClaimName") for s in status.get("resourceClaimStatuses") or ()
    }
    entries = [
        {**each, "resourceClaimName": each.get("resourceClaimName") or generated.get(each["name"])}
        for each in spec.get("resourceClaims") or ()
    ]
    claimed, problems = await _claims(api, namespace, entries, pod["metadata"]["uid"])
    unscheduled = (c for c in status.get("conditions") or () if c["type"] == "PodScheduled")
    containers = (
        *(status.get("initContainerStatuses") or ()),
        *(status.get("containerStatuses") or ()),
    )
    states = [each["state"].get("waiting") or {} for each in containers]
    said = [status, *unscheduled, *states]
    limited = (
        Want(name.removeprefix(_BY_CLASS), count, name.startswith(_BY_CLASS))
        for name, count in _limits(spec).items()
    )
    events, unchecked = await _events(api, namespace, pod["metadata"]["uid"])
    return Workload(
        (*limited, *claimed),
        uid=pod["metadata"]["uid"],
        phase=status.get("phase", "Pending"),
        node=spec.get("nodeName"),
        candidates=await _candidates(api, spec),
        message=next(
            filter(None, (each.get("message") or each.get("reason") for each in said)), None
        ),
        reason=status.get("reason") or next((s["reason"] for s in states if s.get("message")), ""),
        events=events,
        problems=problems,
        unchecked=unchecked,
    )


async def _events(
    api: ApiClient, namespace: str, uid: str
) -> tuple[dict[str, str], tuple[str, ...]]:
    query = {"fieldSelector": f"involvedObject.uid={uid}"}
    try:
        found, _ = await api.items(_path("/api/v1", namespace, "events"), query)
    except ClusterError as error:
        return {}, (f"its Events cannot be read: {error}",)
    found.sort(key=lambda event: event.get("lastTimestamp") or event.get("eventTime") or "")
    return {event.get("reason", ""): event.get("message", "") for event in found}, ()


def _limits(spec: Json) -> Counter[str]:
    """As the scheduler counts: a plain init container's devices are used again by the others."""

    def of(container: Json) -> Counter[str]:
        limits = (container.get("resources") or {}).get("limits") or {}
        return Counter(
            {k: int(v) for k, v in limits.items() if _may_be_ours(k) and str(v).isdigit()}
        )

    first = spec.get("initContainers") or ()
    lasting = [*spec["containers"], *(each for each in first if each.get("restartPolicy"))]
    total = sum(map(of, lasting), Counter[str]())
    for container in first:
        total |= of(container)
    return total


def _may_be_ours(name: str) -> bool:
    if name.startswith(_BY_CLASS):
        return name.endswith(f".{DOMAIN}")
    return "/" in name and "kubernetes.io/" not in name


async def _vm(api: ApiClient, namespace: str, plural: str, name: str) -> Workload:
    root = "/apis/kubevirt.io/v1"
    body = await _existing(api, root, namespace, plural, name)
    instance = await api.get(_path(root, namespace, "virtualmachineinstances", name))
    spec = instance["spec"] if instance else body["spec"]["template"]["spec"]
    devices = spec["domain"].get("devices") or {}
    entries = [*devices.get("gpus", ()), *devices.get("hostDevices", ())]
    named = Counter(each["deviceName"] for each in entries if each.get("deviceName"))
    pods: list[Json] = []
    if instance:
        query = {"labelSelector": f"kubevirt.io/created-by={instance['metadata']['uid']}"}
        pods, _ = await api.items(_path("/api/v1", namespace, "pods"), query)
    if pods:
        found = await _pod(
            api, namespace, max(pods, key=lambda p: p["metadata"]["creationTimestamp"])
        )
    else:
        claimed, problems = await _claims(api, namespace, spec.get("resourceClaims") or (), None)
        conditions = ((instance or body).get("status") or {}).get("conditions") or ()
        found = Workload(
            (*(Want(name, count) for name, count in named.items()), *claimed),
            phase="Pending" if instance else "not started",
            candidates=await _candidates(api, spec),
            message="; ".join(each["message"] for each in conditions if each.get("message"))
            or None,
            problems=problems,
        )
    try:
        return replace(found, device_names=tuple(named), kubevirt=await reports.kubevirt(api))
    except ClusterError as error:
        unchecked = [f"KubeVirt's settings: {error}"] * (not pods)  # or it has permitted the VM
        return replace(found, unchecked=(*found.unchecked, *unchecked))


async def _claims(
    api: ApiClient, namespace: str, entries: Iterable[Json], pod: str | None
) -> tuple[list[Want], tuple[str, ...]]:
    wants, problems = [], []
    for entry in entries:
        kind, name = "resourceclaims", entry.get("resourceClaimName")
        if not name:
            kind, name = "resourceclaimtemplates", entry["resourceClaimTemplateName"]
        if not (body := await api.get(claim_path(namespace, name, kind))):
            problems.append(f"{kind}/{name} does not exist")
            continue
        status = body.get("status") or {}
        ours = list(_requests(body["spec"].get("spec", body["spec"])))
        others = [
            c
            for c in status.get("reservedFor") or ()
            if c["uid"] != pod and c["resource"] == "pods"
        ]
        locked = any(each["driver"] == DOMAIN for each in status.get("devices") or ())
        if ours and others:
            problems.append(
                f"the claim {name} serves one pod at a time, and pod {others[0]['name']} has it"
            )
        elif locked and not status.get("reservedFor"):
            problems.append(f"the claim {name} is locked until its node has seen its last pod end")
        wants += [replace(want, allocated=bool(status.get("allocation"))) for want in ours]
    return wants, tuple(problems)


def _requests(spec: Json) -> Iterator[Want]:
    for request in (spec.get("devices") or {}).get("requests") or ():
        first, *others = request.get("firstAvailable") or [request["exactly"]]
        if first["deviceClassName"].endswith(f".{DOMAIN}"):
            narrowed = bool(others or first.get("selectors") or spec["devices"].get("constraints"))
            yield Want(
                first["deviceClassName"], first.get("count") or 1, is_class=True, narrowed=narrowed
            )


async def _candidates(api: ApiClient, spec: Json) -> frozenset[str] | None:
    found = (
        await reports.nodes_labelled(api, spec["nodeSelector"])
        if spec.get("nodeSelector")
        else None
    )
    return None if found is None else frozenset(found)


async def _allocatable(api: ApiClient, names: set[str]) -> frozenset[str]:
    """Whole Nodes are large, so they are read only about a name that is not ours."""
    found: set[str] = set()
    try:
        if names:
            async for page in api.pages("/api/v1/nodes"):
                for node in page["items"]:
                    capacity = (node["status"].get("capacity") or {}).items()
                    found |= names & {name for name, count in capacity if count != "0"}
    except ClusterError as error:
        if error.status != 403:
            raise
    return frozenset(found)
