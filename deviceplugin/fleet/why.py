"""`kubectl vfio why`: whether devices keep a pod or a VM from running.

Theory of operation
-------------------

`explain` does no I/O. It gets a `Workload`, which `workloads.py` has read from the API server, and
the nodes' reports. Each check then adds to one `Explanation`: a *cause* where it shows that devices
stop the workload, or an *unchecked* line where it lacks the evidence. The verdict follows:

    any cause                      cause
    no cause, anything unchecked   unchecked
    neither                        not-the-cause

"Not the cause" sends the reader to look elsewhere, so it has to be shown. A check that cannot see
must say so, since its silence would count as an all-clear.

There are three sources of evidence, and none is enough alone:

- The nodes' reports know each device, and who has it. But one can be stale, missing or cut short,
  and a tenant may not read them at all. `fleet` is None then.
- The pod's status has the words of the scheduler or of kubelet. Those count devices at best, and do
  not say who has them.
- Our Events on the pod tell of long waits and of faults. A tenant can read them, but they come
  late, and they stay when the trouble is over. So a current report is preferred.

Which checks run depends on how far the workload has come:

1. It has no node yet. KubeVirt may refuse a VM over its devices, and then makes no pod, which is
   the subject of `refusals.py`. Or no node has enough devices, which is that of `unscheduled.py`.
2. It has a node. Kubelet may have failed it over a device, or be unable to make its container. The
   node's report shows whether it waits at the gate, whether its device is broken or lost, and
   whether its resource is still served. Without a current report our Events stand in. They can show
   a cause, but never that there is none.

At either stage, a claim that is missing, taken or locked is a cause. A resource of another plugin
is unchecked, unless the pod runs.

The *gate* is the plugin's check just before a container starts. A pod waits there while its device
cannot be handed over, as when another process still holds it.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from deviceplugin.core.names import DOMAIN
from deviceplugin.core.state.nodestate import BROKEN_CAUSES
from deviceplugin.doctor import fabricchecks
from deviceplugin.fleet import advice, refusals, unscheduled
from deviceplugin.fleet.explanation import MAX_LISTED, Explanation, WhyVerdict, Workload
from deviceplugin.fleet.nodereport import FAULT_EVENT, WAIT_EVENT
from deviceplugin.fleet.reported import Described, Fleet, Reported

_ABOUT_DEVICES = re.compile(rf"PreStartContainer|CDI|/dev/vfio|/dev/bus/usb|{re.escape(DOMAIN)}")
"""Words by which kubelet's message about a container is known to be about a device."""


def explain(workload: Workload, fleet: Fleet | None) -> Explanation:
    """Says whether devices stop the workload. `fleet` is None if we may not read the reports."""
    asks, unmet = _count_wants(workload)
    answer = Explanation(asks, unchecked=list(workload.unchecked))
    if workload.node:
        _check_on_node(workload, fleet, answer)
    elif workload.phase not in ("Running", "Succeeded", "Failed"):
        refusals.check(workload, fleet, answer)
        unscheduled.check(workload, unmet, fleet, answer)
    answer.causes += workload.claim_problems
    if workload.phase != "Running":
        for name in sorted(workload.served_by_others):
            answer.unchecked.append(f"{name} is another plugin's")

    if (excess := len(answer.devices) - MAX_LISTED) > 0:
        answer.devices = [*answer.devices[:MAX_LISTED], f"and {excess} more"]
    if not answer.causes:
        answer.verdict = WhyVerdict.UNCHECKED if answer.unchecked else WhyVerdict.NOT_THE_CAUSE
        if workload.message:
            answer.remarks.append(f"Kubernetes says: {workload.message}")
    return answer


def _count_wants(workload: Workload) -> tuple[Counter[str], Counter[str]]:
    """All that the workload asks us for, and the part of it that still needs free devices."""
    asks: Counter[str] = Counter()
    allocated: Counter[str] = Counter()
    for want in workload.wants:
        if want.name in workload.served_by_others:
            continue
        asks[want.name] += want.count
        if want.is_allocated:
            allocated[want.name] += want.count
    return asks, asks - allocated


def _check_on_node(workload: Workload, fleet: Fleet | None, answer: Explanation) -> None:
    """Adds to the answer what can be found out about a pod that is bound to a node."""
    if not workload.wants or workload.phase == "Succeeded":
        return
    if cause := _cause_from_kubelet(workload):
        answer.causes.append(cause)

    node = fleet.named(workload.node) if fleet else None
    if node and not node.stale:
        answer.causes += _waits_at_gate(workload, node)
        answer.causes += _device_troubles(workload, node, answer.asks)
        answer.causes += _link_troubles(workload, node)
        answer.remarks += _partitions(workload, node)
        answer.unchecked += _gaps_in_report(workload, node)
        return

    answer.causes += _causes_from_events(workload)
    if fleet is None:
        gap = "you may not read the nodes' reports, and Events come late"
    elif node is None:
        gap = f"the report of {workload.node} is missing, so the plugin may not run there"
    else:
        gap = f"the report of {workload.node} is stale: {node.stale}"
    answer.unchecked.append(gap)


def _cause_from_kubelet(workload: Workload) -> str | None:
    """What kubelet has said of the pod, if that is about a device."""
    message = workload.message or ""
    remedy = _remedy_for_failed(workload)
    if workload.reason == "TopologyAffinityError":
        return f"kubelet found no NUMA node with its devices and all else that it needs; {remedy}"
    if workload.phase == "Failed" and _has_failed_over_device(workload):
        return f"kubelet could not give it a device ({message}); {remedy}"
    if workload.phase == "Pending":
        if _ABOUT_DEVICES.search(message):
            return f"its container cannot be made: {message}"
        # An Event outlasts its trouble, so it counts only while the status gives no other reason.
        if not workload.reason:
            return workload.events.get("FailedPrepareDynamicResources")
    return None


def _remedy_for_failed(workload: Workload) -> str:
    """How to get a new pod, since kubelet never starts one that it has failed."""
    if not workload.vm or workload.vm.is_bare_instance:
        return "it has to be deleted and made anew"
    return (
        "it needs a new pod, which KubeVirt makes by itself under the runStrategy Always or "
        f"RerunOnFailure; under Manual, run `virtctl start {workload.name} -n {workload.namespace}`"
    )


def _has_failed_over_device(workload: Workload) -> bool:
    """Whether kubelet has failed the pod for lack of a device, or because Allocate refused it."""
    if any(workload.reason == f"OutOf{want.name}" for want in workload.wants):
        return True
    # Kubelet's other reason is a catch-all, so only the message tells.
    message = workload.message or ""
    if "Allocate" in message:
        return True
    return workload.reason == "UnexpectedAdmissionError" and "device" in message


def _waits_at_gate(workload: Workload, node: Reported) -> Iterator[str]:
    """Why the pod waits at the gate, if the report says that it does."""
    it_waits = f"it waits at the gate on {node.node}"
    for wait in node.report.waits:
        if wait.pod == workload.uid:
            said = next(node.stranger_findings(wait.granted), wait)
            yield f"{it_waits}: {said.problem}; {advice.with_kubectl(said.remedy, node.node)}"
    if workload.uid in node.report.more_waits:  # the report has had room for its UID alone
        why = workload.events.get(WAIT_EVENT) or f"{advice.on_node(node, 'doctor')} says why"
        yield f"{it_waits}: {why}"


def _device_troubles(workload: Workload, node: Reported, asked: Iterable[str]) -> Iterator[str]:
    """What is wrong with the devices that the pod owns, or with the resources that it waits for."""
    owned = [device for device in node.devices() if _owner_uid(device) == workload.uid]
    for device in owned:
        # A replugged device is sound for the next pod, but it is lost to this one all the same.
        if device["lost"]:
            yield device["lost"] + _remedy_for_lost(workload)
        elif device["cause"] in BROKEN_CAUSES:
            yield f"its device is broken: {advice.with_kubectl(device['reason'], node.node)}"

    if workload.phase == "Pending" and not owned:
        for name in asked:
            resource = node.resource_serving(name)
            if not resource or not resource.devices:
                remedy = "serve it there again, or delete the pod, so that a new one goes elsewhere"
                yield f"{name} is no longer served on {node.node}; {remedy}"


def _link_troubles(workload: Workload, node: Reported) -> Iterator[str]:
    """What `doctor` on the node finds wrong with the NVLink partition of the pod's GPUs."""
    own = _owned_ids(workload, node)
    for finding in node.report.findings:
        if finding.check == fabricchecks.UNDER_A_POD and own.intersection(finding.devices):
            yield f"{finding.problem}; {finding.remedy}"


def _partitions(workload: Workload, node: Reported) -> Iterator[str]:
    """The state of the NVLink partitions that the pod has or waits for, and of any in its way."""
    waits = (wait for wait in node.report.waits if wait.pod == workload.uid)
    gpus = _owned_ids(workload, node).union(*(wait.devices for wait in waits))
    for each in node.report.partitions:
        its_gpus = set(each["gpus"])
        is_just_its = its_gpus == gpus and len(gpus) == each["size"]
        if is_just_its or (each["active"] and its_gpus & gpus):
            state = "active" if each["active"] else "not active"
            yield f"NVLink partition {each['id']} ({', '.join(each['gpus'])}) is {state}"


def _owned_ids(workload: Workload, node: Reported) -> set[str]:
    return {device["id"] for device in node.devices() if _owner_uid(device) == workload.uid}


def _remedy_for_lost(workload: Workload) -> str:
    """The command that restarts a VM, to put after the node's own words."""
    if not workload.vm or workload.vm.is_bare_instance:
        return ""
    return f". To restart it, run `virtctl restart {workload.name} -n {workload.namespace}`"


def _owner_uid(device: Described) -> str | None:
    owner = device["pod"]
    return owner.get("uid") if owner else None


def _gaps_in_report(workload: Workload, node: Reported) -> Iterator[str]:
    """Why even a current report may fail to show the pod's trouble."""
    if node.report.omits_taken_devices and workload.phase == "Running":
        yield f"on {node.node}, {node.report.omitted}"
    shows_lost_devices = node.report.more_records is not None  # both came with 0.4.0
    if not node.report.as_of or (workload.phase == "Running" and not shows_lost_devices):
        yield f"the plugin on {node.node} is older, and reports too little"


def _causes_from_events(workload: Workload) -> Iterator[str]:
    """The waits and faults that our Events have told the pod of. They may be over by now."""
    if workload.phase == "Pending" and (wait := workload.events.get(WAIT_EVENT)):
        yield f"it has been kept at the gate on {workload.node}: {wait}"
    if fault := workload.events.get(FAULT_EVENT):
        yield f"it has been told: {fault}"
