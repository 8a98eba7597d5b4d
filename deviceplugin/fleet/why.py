"""Why a pod or a VM does not run: what it asks for, and what keeps each device from it."""

import difflib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from deviceplugin.core.names import device_class
from deviceplugin.core.resources import Api
from deviceplugin.doctor import describe
from deviceplugin.doctor.findings import some
from deviceplugin.fleet.nodereport import Reported, ResourceReport
from deviceplugin.kubevirt import checks
from deviceplugin.kubevirt.permits import KubeVirtSettings

_MAX_DEVICES = 20


class Want(Struct, frozen=True):
    name: str
    """A resource, or for a claim a DeviceClass."""
    count: int
    is_class: bool = False
    narrowed: bool = False
    """The claim has selectors, constraints or alternatives, which only the scheduler weighs."""
    allocated: bool = False


class Workload(Struct, frozen=True):
    wants: tuple[Want, ...]
    uid: str = ""
    phase: str = "Pending"
    node: str | None = None
    candidates: frozenset[str] | None = None
    """The nodes that its nodeSelector allows; None for all."""
    message: str | None = None
    """What Kubernetes or KubeVirt says of it."""
    problems: tuple[str, ...] = ()
    served_by_others: frozenset[str] = frozenset()
    device_names: tuple[str, ...] = ()
    kubevirt: KubeVirtSettings | None = None
    remarks: tuple[str, ...] = ()


class Explanation(Struct, frozen=True, rename="camel"):
    asks: Mapping[str, int]
    causes: tuple[str, ...]
    """Empty where devices are not the cause."""
    devices: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()


def explain(workload: Workload, fleet: Sequence[Reported]) -> Explanation:
    wants = [w for w in workload.wants if w.name not in workload.served_by_others]
    asks = Counter[str]()
    for want in wants:
        asks[want.name] += want.count
    others = sorted(workload.served_by_others)
    remarks = [
        *workload.remarks,
        *(f"{name} is another plugin's, so it was not looked into" for name in others),
    ]
    causes, devices, consulted = list(workload.problems), list[str](), list[Reported]()
    if workload.node:
        consulted = [each for each in fleet if each.node == workload.node]
        causes += _on_its_node(workload, consulted, bool(asks))
    elif workload.phase not in ("Succeeded", "Failed"):
        causes += _not_permitted(workload)
        unmet = Counter({w.name: asks[w.name] for w in wants if not w.allocated})
        consulted = [each for each in fleet if any(_resource(each, name) for name in unmet)]
        causes += _unknown_names(unmet, fleet) or _shortages(
            unmet, workload, consulted, devices, remarks
        )
        if any(want.narrowed for want in wants) and not causes:
            remarks.append("its claim narrows the choice further, which may leave no device")
    remarks += (
        f"the report of {each.node} is stale: {each.stale}"
        for each in consulted[:_MAX_DEVICES]
        if each.stale
    )
    if workload.message and not causes:
        remarks.append(f"Kubernetes says: {workload.message}")
    more = [f"and {len(devices) - _MAX_DEVICES} more"] if len(devices) > _MAX_DEVICES else []
    return Explanation(asks, tuple(causes), (*devices[:_MAX_DEVICES], *more), tuple(remarks))


def _resource(node: Reported, name: str) -> ResourceReport | None:
    """The one that serves that name, or that DeviceClass, on that node."""
    for each in node.report.resources:
        by_claim = each.api == Api.DRA
        if name == each.name and (each.extended or not by_claim):
            return each
        if by_claim and "/" not in name and name == device_class(each.name):
            return each
    return None


def _on_its_node(workload: Workload, node: Sequence[Reported], asks: bool) -> Iterator[str]:
    for wait in (w for each in node for w in each.report.waits if w.pod == workload.uid):
        yield f"it waits at the gate on {workload.node}: {wait.problem}; {wait.remedy}"
    if asks and workload.phase == "Failed" and "Allocate" in (workload.message or ""):
        yield f"kubelet could not give it a device, so it has to be made anew: {workload.message}"
    elif asks and workload.phase == "Pending" and not node:
        yield f"its node {workload.node} reports no devices, so the plugin may not be running there"


def _not_permitted(workload: Workload) -> Iterator[str]:
    if not (cluster := workload.kubevirt):
        return
    remedy = "apply the patch of `vfio-device-plugin kubevirt`"
    for name in workload.device_names:
        if not checks.is_permitted(name, cluster):
            yield f"KubeVirt does not permit {name} in its permittedHostDevices; {remedy}"
    if any(want.is_class for want in workload.wants):
        yield from (f"{each.problem}; {each.remedy}" for each in checks.claims(cluster))


def _unknown_names(unmet: Mapping[str, int], fleet: Sequence[Reported]) -> list[str]:
    known = {each.name: each for node in fleet for each in node.report.resources}
    classes = [device_class(name) for name, each in known.items() if each.api == Api.DRA]
    causes = []
    for name in (name for name in unmet if not any(_resource(node, name) for node in fleet)):
        if name in known:
            hint = (
                "it is served through DRA, so ask for it by a claim of the class "
                f"{device_class(name)}, or set `extendedResource: true`"
            )
        else:
            spellings = {each.lower(): each for each in (known if "/" in name else classes)}
            near = difflib.get_close_matches(name.lower(), spellings, n=1, cutoff=0.4)
            hint = f"did you mean {spellings[near[0]]}?" if near else "see `kubectl vfio list`"
        causes.append(f"no node has {name}; {hint}")
    return causes


def _shortages(
    unmet: Mapping[str, int],
    workload: Workload,
    nodes: Sequence[Reported],
    devices: list[str],
    remarks: list[str],
) -> list[str]:
    def free(node: Reported, name: str) -> int:
        return resource.free if (resource := _resource(node, name)) else 0

    allowed = workload.candidates
    usable = [n for n in nodes if not n.cordoned and (allowed is None or n.node in allowed)]
    if not unmet:
        return []
    if fitting := [n.node for n in usable if all(free(n, name) >= c for name, c in unmet.items())]:
        remarks.append(f"enough is free on {some(fitting)}")
        return []
    where = (
        ""
        if len(usable) == len(nodes)
        else " on the nodes that its nodeSelector allows and that are not cordoned"
    )
    causes = []
    for name, count in unmet.items():
        best = max(usable, key=lambda node: free(node, name), default=None)
        if best and free(best, name) >= count:
            continue
        having = [(node, each) for node in usable if (each := _resource(node, name))]
        total, owned, withheld = (
            sum(getattr(r, f) for _, r in having) for f in ("free", "owned", "withheld")
        )
        if best and total >= count:
            causes.append(
                f"{total} of {name} are free{where}, but no one node has {count}; "
                f"the most is {free(best, name)}, on {best.node}"
            )
        else:
            causes.append(
                f"it needs {count} of {name}, but{where} {total} are free, "
                f"{owned} owned and {withheld} withheld"
            )
        devices += (line for node, each in having for line in _taken(node, each.name))
    devices.sort(key=lambda line: " is owned by " in line)
    return causes or [
        f"each of {', '.join(unmet)} is free somewhere{where}, but no one node has them all"
    ]


def _taken(node: Reported, resource: str) -> Iterator[str]:
    for each in node.report.devices:
        if each.get("resource") == resource and each["state"] != "free":
            owned = f"is owned by {describe.who(each)}"
            withheld = f"is withheld: {each.get('reason') or describe.who(each)}"
            yield f"{each['id']} on {node.node} {owned if each['state'] == 'owned' else withheld}"
