"""Why a pod or a VM does not run. Devices are cleared only where that has been shown."""

import difflib
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum

from msgspec import Struct

from deviceplugin.core.names import DOMAIN, device_class
from deviceplugin.core.selection.resources import Api
from deviceplugin.core.state.nodestate import BROKEN_CAUSES
from deviceplugin.doctor import describe
from deviceplugin.doctor.findings import some
from deviceplugin.fleet.nodereport import BROKEN, WAITING, ResourceReport
from deviceplugin.fleet.reported import Fleet, Reported
from deviceplugin.kubevirt import checks
from deviceplugin.kubevirt.permits import KubeVirtSettings

_MAX_DEVICES = 20
_NO_CLAIM = "cannot allocate all claims"
_OF_DEVICES = re.compile(rf"PreStartContainer|CDI|/dev/vfio|/dev/bus/usb|{re.escape(DOMAIN)}")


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
    reason: str = ""
    message: str | None = None
    """What Kubernetes or KubeVirt says of it."""
    events: Mapping[str, str] = {}
    """The latest message for each reason."""
    problems: tuple[str, ...] = ()
    served_by_others: frozenset[str] = frozenset()
    device_names: tuple[str, ...] = ()
    kubevirt: KubeVirtSettings | None = None
    unchecked: tuple[str, ...] = ()


class Fit(StrEnum):
    CAUSE = "cause"
    NOT_THE_CAUSE = "not-the-cause"
    UNCHECKED = "unchecked"


class Explanation(Struct, rename="camel"):
    asks: Mapping[str, int]
    causes: list[str] = []
    unchecked: list[str] = []
    devices: list[str] = []
    remarks: list[str] = []
    verdict: Fit = Fit.CAUSE


def explain(workload: Workload, fleet: Fleet | None) -> Explanation:
    """`fleet` is None for somebody who may not read the reports, as a tenant may not."""
    asks, unmet = Counter[str](), Counter[str]()
    for want in (w for w in workload.wants if w.name not in workload.served_by_others):
        asks[want.name] += want.count
        unmet[want.name] += want.count * (not want.allocated)
    found = Explanation(asks, list(workload.problems), list(workload.unchecked))
    is_pending = workload.phase not in ("Running", "Succeeded", "Failed")
    if workload.node:
        _on_its_node(workload, fleet, found)
    elif is_pending:
        found.causes += _not_permitted(workload)
        _unscheduled(+unmet, workload, fleet, found)
    for name in sorted(workload.served_by_others) if workload.phase != "Running" else ():
        found.unchecked.append(f"{name} is another plugin's")
    if workload.message and not found.causes:
        found.remarks.append(f"Kubernetes says: {workload.message}")
    if (more := len(found.devices) - _MAX_DEVICES) > 0:
        found.devices[_MAX_DEVICES:] = [f"and {more} more"]
    if not found.causes:
        found.verdict = Fit.UNCHECKED if found.unchecked else Fit.NOT_THE_CAUSE
    return found


def _resource(node: Reported, name: str) -> ResourceReport | None:
    """The one that serves that name, or that DeviceClass, on that node."""
    for each in node.report.resources:
        if name == each.name and (each.extended or each.api != Api.DRA):
            return each
        if each.api == Api.DRA and name.replace(".unretained.", ".") == device_class(each.name):
            return each
    return None


def _free(node: Reported, name: str) -> int:
    resource = _resource(node, name)
    return resource.free - resource.retained * (".unretained." in name) if resource else 0


def _on_its_node(workload: Workload, fleet: Fleet | None, found: Explanation) -> None:
    if not workload.wants or workload.phase == "Succeeded":
        return
    node = next((n for n in fleet.nodes if n.node == workload.node), None) if fleet else None
    found.causes += _by_kubelet(workload)
    if node and not node.stale:
        found.causes += _by_report(workload, node, found.asks)
        if node.hides_taken_devices and workload.phase == "Running":
            found.unchecked.append(f"on {node.node}, {node.report.omitted}")
        if not node.report.as_of:
            found.unchecked.append(f"the plugin on {node.node} is older, and reports too little")
        return
    if workload.phase == "Pending" and (told := workload.events.get(WAITING)):
        found.causes.append(f"it has been kept at the gate on {workload.node}: {told}")
    if told := workload.events.get(BROKEN):
        found.causes.append(f"it has been told: {told}")
    if fleet is None:
        found.unchecked.append("you may not read the nodes' reports, and Events come late")
    else:
        why = f"is stale: {node.stale}" if node else "is missing, so the plugin may not run there"
        found.unchecked.append(f"the report of {workload.node} {why}")


def _by_kubelet(workload: Workload) -> Iterator[str]:
    said, anew = workload.message or "", "so it has to be made anew"
    if workload.reason == "TopologyAffinityError":
        yield f"kubelet found no NUMA node with its devices and all else that it needs, {anew}"
    elif workload.phase == "Failed":
        lacked = any(workload.reason == f"OutOf{want.name}" for want in workload.wants)
        if (
            lacked
            or "Allocate" in said
            or (workload.reason == "UnexpectedAdmissionError" and "device" in said)
        ):
            yield f"kubelet could not give it a device, {anew}: {said}"
    elif workload.phase == "Pending" and _OF_DEVICES.search(said):
        yield f"its container cannot be made: {said}"
    elif workload.phase == "Pending" and not workload.reason:
        yield from filter(None, [workload.events.get("FailedPrepareDynamicResources")])


def _by_report(workload: Workload, node: Reported, asks: Mapping[str, int]) -> Iterator[str]:
    gate = f"it waits at the gate on {node.node}"
    for wait in (wait for wait in node.report.waits if wait.pod == workload.uid):
        yield f"{gate}: {wait.problem}; {wait.remedy}"
    if workload.uid in node.report.more_waits:
        yield f"{gate}: {workload.events.get(WAITING, 'see `status` there')}"
    own = [each for each in node.devices() if (each["pod"] or {}).get("uid") == workload.uid]
    if broken := [each["reason"] for each in own if each["cause"] in BROKEN_CAUSES]:
        yield from (f"its device is broken: {why}" for why in broken)
    elif "needs a restart" in (told := workload.events.get(BROKEN, "")):
        yield told  # a replugged device is sound, and lost to this pod all the same
    for name in asks if workload.phase == "Pending" and not own else ():
        if not (resource := _resource(node, name)) or not resource.devices:
            yield f"{name} is no longer served on {node.node}"


def _not_permitted(workload: Workload) -> Iterator[str]:
    if not (cluster := workload.kubevirt):
        return
    remedy = "apply the patch of `vfio-device-plugin kubevirt`"
    for name in workload.device_names:
        if not checks.is_permitted(name, cluster):
            yield f"KubeVirt does not permit {name} in its permittedHostDevices; {remedy}"
    if any(want.is_class for want in workload.wants):
        yield from (f"{each.problem}; {each.remedy}" for each in checks.claims(cluster))


def _unscheduled(
    unmet: Mapping[str, int], workload: Workload, fleet: Fleet | None, found: Explanation
) -> None:
    if not unmet:
        return
    fitting: list[str] = []
    if fleet:
        nodes = [node for node in fleet.nodes if any(_resource(node, name) for name in unmet)]
        allowed = workload.candidates
        usable = [
            n
            for n in nodes
            if not (n.cordoned or n.stale) and (allowed is None or n.node in allowed)
        ]
        fitting = [n.node for n in usable if all(_free(n, r) >= c for r, c in unmet.items())]
        if not fitting:
            stale = [n for n in fleet.nodes if n.stale and (n in nodes or not n.report.version)]
            found.unchecked += (
                f"the report of {n.node} is stale: {n.stale}" for n in stale[:_MAX_DEVICES]
            )
            where = " on the nodes that can take it" * (len(usable) < len(nodes))
            lacks = list(_unknown_names(unmet, fleet.nodes))
            lacks = lacks or _shortages(unmet, usable, where, found)
            is_certain = not stale or _lacking(workload, unmet, 0)
            (found.causes if is_certain else found.remarks).extend(lacks)
            return
        found.remarks.append(f"enough is free on {some(fitting)}, by the reports")
    if _lacking(workload, unmet, max(len(fitting) - 1, 0)):
        found.causes.append(f"the scheduler finds too few devices for it: {workload.message}")
    elif fleet is None:
        found.unchecked.append(
            "you may not read the nodes' reports, and the scheduler names no lack on all nodes"
        )
    elif any(want.narrowed for want in workload.wants):
        found.unchecked.append(
            "its claim narrows the choice further, which only the scheduler weighs"
        )
    elif any(r.api == Api.DRA for n in usable for name in unmet if (r := _resource(n, name))):
        found.unchecked.append(
            "a report does not show a claim that is allocated, but not yet prepared"
        )


def _lacking(workload: Workload, unmet: Mapping[str, int], spared: int) -> bool:
    """Whether the scheduler lacks a device on all nodes, but for that many at most."""
    said = workload.message or ""
    if not (total := re.match(r"0/(\d+) nodes", said)):
        return False
    lacks = "|".join([_NO_CLAIM, *(f"Insufficient {re.escape(name)}(?![-\\w])" for name in unmet)])
    counts = re.findall(rf"(\d+) (?:{lacks})", said.partition("preemption:")[0])
    return any(int(count) >= int(total[1]) - spared for count in counts)


def _unknown_names(unmet: Mapping[str, int], fleet: Sequence[Reported]) -> Iterator[str]:
    known = {each.name: each for node in fleet for each in node.report.resources}
    classes = [device_class(name) for name, each in known.items() if each.api == Api.DRA]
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
        yield f"no node has {name}; {hint}"


def _shortages(
    unmet: Mapping[str, int], usable: Sequence[Reported], where: str, found: Explanation
) -> list[str]:
    causes = []
    for name, count in unmet.items():
        free = {node.node: _free(node, name) for node in usable}
        if max(free.values(), default=0) >= count:
            continue
        having = [(node, each) for node in usable if (each := _resource(node, name))]
        if (total := sum(free.values())) >= count:
            best = max(free, key=free.__getitem__)
            causes.append(
                f"{total} of {name} are free{where}, but no one node has {count}; "
                f"the most is {free[best]}, on {best}"
            )
        else:
            owned, withheld = (sum(getattr(r, f) for _, r in having) for f in ("owned", "withheld"))
            retained = sum(r.free for _, r in having) - total
            causes.append(
                f"it needs {count} of {name}, but{where} {total} are free, "
                f"{owned} owned and {withheld} withheld"
                + f", and {retained} retained"
                * bool(retained)
            )
        found.devices += (line for node, each in having for line in _taken(node, each.name))
    found.devices.sort(key=lambda line: " is owned" in line)
    return causes or [
        f"each of {', '.join(unmet)} is free somewhere{where}, but no one node has them all"
    ]


def _taken(node: Reported, resource: str) -> Iterator[str]:
    for each in node.devices():
        if each["resource"] == resource and each["state"] != "free":
            owned = f"is owned{' by' if each['pod'] else ':'} {describe.who(each)}"
            withheld = f"is withheld: {each['reason'] or describe.who(each)}"
            yield f"{each['id']} on {node.node} {owned if each['state'] == 'owned' else withheld}"
