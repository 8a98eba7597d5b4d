"""The part of `why` about a workload that has no node: whether a lack of devices is the cause.

The reports and the scheduler's message are weighed against each other:

- By the reports, no node has enough. That is a cause, unless a stale report may hide a node that
  does. It then takes the scheduler's agreement, and is only a remark without that.
- By the reports, some nodes have enough. The scheduler is believed over them, so it is a cause all
  the same if the scheduler finds too few devices on one of those. Otherwise devices are not the
  cause, except that under DRA this is unchecked, since the scheduler knows more than the reports.
- We may not read the reports. It is a cause only if the scheduler finds too few on every node.

Throughout, `unmet` is how many free devices the workload needs, by resource or DeviceClass. A
device that is kept for another namespace does not count as free. The scheduler does count it, but
the pod would then wait at the gate for ever.
"""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import Struct

from deviceplugin.core.names import device_class
from deviceplugin.core.reasons import Cause, Reason
from deviceplugin.core.selection.resources import Api
from deviceplugin.core.state.nodestate import State
from deviceplugin.doctor import describe
from deviceplugin.doctor.findings import short_list
from deviceplugin.fleet import advice, demand
from deviceplugin.fleet.explanation import MAX_LISTED, Explanation, Workload
from deviceplugin.fleet.reported import Described, Fleet, Reported, is_unretained_class

_CLAIMS_UNMET = "cannot allocate all claims"
"""The scheduler's words for a node that lacks the devices of a claim."""


class _CandidateNodes(Struct, frozen=True):
    """The nodes that come into question for a workload."""

    serving: Sequence[Reported]
    """The nodes that serve any of the unmet names."""
    usable: Sequence[Reported]
    """The serving nodes that are neither cordoned, stale nor ruled out by the nodeSelector."""
    namespace: str
    """The workload's namespace."""

    def count_free(self, node: Reported, name: str) -> int:
        """How many devices of a resource or DeviceClass the workload could start on."""
        resource = node.resource_serving(name)
        if not resource or resource.retain_for not in (None, self.namespace):
            return 0
        if not resource.retained:
            return resource.free
        own = [d for d in _free_but_retained(name, node) if d["retainedFor"] == self.namespace]
        # An unretained DeviceClass leaves out even the namespace's own.
        return min(node.count_free(name), resource.free - resource.retained + len(own))

    def have_enough(self, unmet: Mapping[str, int]) -> list[Reported]:
        """The usable nodes that have all that the workload needs."""
        return [
            node
            for node in self.usable
            if all(self.count_free(node, name) >= count for name, count in unmet.items())
        ]

    def most_free(self, name: str) -> int:
        return max((self.count_free(node, name) for node in self.usable), default=0)

    @property
    def where(self) -> str:
        """The words to put beside a count, if that leaves out some of the serving nodes."""
        return " on the nodes that can take it" if len(self.usable) < len(self.serving) else ""


def check(
    workload: Workload, unmet: Mapping[str, int], fleet: Fleet | None, answer: Explanation
) -> None:
    """Adds to the answer whether the workload has no node because devices are short."""
    if not unmet:
        return
    by_scheduler = f"the scheduler finds too few devices for it: {workload.message}"
    if fleet is None:
        if _scheduler_lacks_devices(workload, unmet):
            answer.causes.append(by_scheduler)
            if workload.controller_says:
                answer.causes.append(workload.controller_says)
        else:
            answer.unchecked.append(
                "you may not read the nodes' reports, and the scheduler names no lack on all nodes"
            )
        return

    nodes = _candidates(workload, unmet, fleet)
    answer.causes += _missing_classes(workload, nodes)
    fitting = [node.node for node in nodes.have_enough(unmet)]
    if not fitting:
        _explain_lack(workload, unmet, fleet, nodes, answer)
        return

    answer.remarks.append(f"enough is free on {short_list(fitting)}, by the reports")
    answer.remarks += _risks_of_retained(unmet, nodes)
    # The scheduler counts nodes, and names none. If it spares fewer nodes than the reports do, it
    # must disagree with them about at least one.
    if _scheduler_lacks_devices(workload, unmet, spared_nodes=len(fitting) - 1):
        answer.causes.append(by_scheduler)
    elif any(want.is_narrowed for want in workload.wants):
        answer.unchecked.append(
            "its claim narrows the choice further, which only the scheduler weighs"
        )
    elif any(_serves_through_dra(node, unmet) for node in nodes.usable):
        answer.unchecked.append(
            "a report does not show a claim that is allocated, but not yet prepared"
        )


def _candidates(workload: Workload, unmet: Mapping[str, int], fleet: Fleet) -> _CandidateNodes:
    serving = [node for node in fleet.nodes if any(node.resource_serving(name) for name in unmet)]
    usable = [node for node in serving if not (node.cordoned or node.stale)]
    if workload.candidates is not None:
        usable = [node for node in usable if node.node in workload.candidates]
    return _CandidateNodes(serving, usable, workload.namespace)


def _missing_classes(workload: Workload, nodes: _CandidateNodes) -> Iterator[str]:
    """The DeviceClasses that a node serves, but the cluster lacks. Any other is a misspelling."""
    for name in sorted(workload.missing_classes):
        if any(node.resource_serving(name) for node in nodes.serving):
            remedy = "run `helm upgrade` with its resource in the chart's values"
            yield f"the DeviceClass {name} does not exist; {remedy}"


def _serves_through_dra(node: Reported, names: Iterable[str]) -> bool:
    resources = (node.resource_serving(name) for name in names)
    return any(resource and resource.api == Api.DRA for resource in resources)


def _scheduler_lacks_devices(
    workload: Workload, unmet: Mapping[str, int], spared_nodes: int = 0
) -> bool:
    """Whether the scheduler finds too few devices on all nodes, but for `spared_nodes` at most.

    The scheduler has no code for that, so this reads its message, which looks like this:

        0/3 nodes are available: 1 Insufficient cpu, 2 Insufficient a.io/gpu. preemption: 0/3 ...
    """
    message = workload.message or ""
    heading = re.match(r"0/(\d+) nodes", message)
    if not heading:
        return False
    node_count = int(heading[1])
    # The lookahead keeps a.io/gpu from matching a.io/gpu-large.
    lacks = [_CLAIMS_UNMET, *(rf"Insufficient {re.escape(name)}(?![-\w])" for name in unmet)]
    before_preemption = message.partition("preemption:")[0]
    counts = re.findall(rf"(\d+) (?:{'|'.join(lacks)})", before_preemption)
    return any(int(count) >= node_count - spared_nodes for count in counts)


def _explain_lack(
    workload: Workload,
    unmet: Mapping[str, int],
    fleet: Fleet,
    nodes: _CandidateNodes,
    answer: Explanation,
) -> None:
    """Adds to the answer what is lacking, where by the reports no usable node has enough."""
    # A node whose report is missing or unreadable has no version, and might serve anything.
    relevant = [node for node in fleet.nodes if node in nodes.serving or not node.report.version]
    stale = [node for node in relevant if node.stale]
    for node in stale[:MAX_LISTED]:
        answer.unchecked.append(f"the report of {node.node} is stale: {node.stale}")

    unknown = [name for name in unmet if not any(n.resource_serving(name) for n in fleet.nodes)]
    short = [name for name, count in unmet.items() if nodes.most_free(name) < count]
    if unknown:
        lacks = [str(no_such_resource(name, fleet)) for name in unknown]
    elif short:
        lacks = [_shortage(name, unmet[name], nodes) for name in short]
        lacks += filter(
            None, (demand.explain(name, workload, nodes.usable, fleet) for name in short)
        )
        lacks += (way_out for name in short if (way_out := _kept_for_others(name, nodes)))
        lacks += _strangers_in_the_way(short, nodes.usable)
        answer.devices += _taken_devices(short, nodes.usable)
    else:
        names = ", ".join(unmet)
        lacks = [f"each of {names} is free somewhere{nodes.where}, but no one node has them all"]
        if workload.controller_says:
            lacks.append(workload.controller_says)

    if stale and not _scheduler_lacks_devices(workload, unmet):
        answer.remarks += lacks
    else:
        answer.causes += lacks


def no_such_resource(name: str, fleet: Fleet) -> Reason:
    """The reason for a resource or a DeviceClass that no node serves."""
    return Reason(Cause.NOT_SELECTED, f"no node has {name}", _hint_for_unknown(name, fleet))


def _hint_for_unknown(name: str, fleet: Fleet) -> str:
    """What to try instead of a resource or a DeviceClass that no node serves."""
    known = {resource.name: resource for node in fleet.nodes for resource in node.report.resources}
    if name in known:
        return (
            "it is served through DRA, so ask for it by a claim of the class "
            f"{device_class(name)}, or set `extendedResource: true`"
        )
    if "/" in name:  # which the name of a DeviceClass never has
        choices = list(known)
    else:
        choices = [device_class(r.name) for r in known.values() if r.api == Api.DRA]
    by_lower_case = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.4)
    return f"did you mean {by_lower_case[near[0]]}?" if near else "see `kubectl vfio list`"


def _shortage(name: str, needed: int, nodes: _CandidateNodes) -> str:
    """The words for a name of which no usable node has enough free devices."""
    free = sum(nodes.count_free(node, name) for node in nodes.usable)
    if free >= needed:
        best = max(nodes.usable, key=lambda node: nodes.count_free(node, name))
        return (
            f"{free} of {name} are free{nodes.where}, but no one node has {needed}; "
            f"the most is {nodes.most_free(name)}, on {best.node}"
        )

    resources = [resource for node in nodes.usable if (resource := node.resource_serving(name))]
    owned = sum(resource.owned for resource in resources)
    withheld = sum(resource.withheld for resource in resources)
    words = (
        f"it needs {needed} of {name}, but{nodes.where} {free} are free, "
        f"{owned} owned and {withheld} withheld"
    )
    # A report counts retained devices as free, also those that this workload cannot have.
    retained = sum(resource.free for resource in resources) - free
    return f"{words}, and {retained} retained" if retained else words


def _kept_for_others(name: str, nodes: _CandidateNodes) -> str | None:
    """Why the workload would never start on a device that looks free, and how to change that."""
    for node in nodes.usable:
        resource = node.resource_serving(name)
        if resource and resource.retain_for not in (None, nodes.namespace):
            problem = f"{resource.name} is kept for the namespace {resource.retain_for}"
            # To change `retainFor` is no remedy, since the devices stay retained as they are.
            remedy = "start it in that namespace, or have it ask for another resource"
            return f"it would never start, since {problem}; {remedy}"
        for device in _retained_for_others(name, node, nodes.namespace):
            problem = f"{device['id']} on {node.node} is retained for {device['retainedFor']}"
            remedy = _remedy_for_retained(device, name, nodes.namespace)
            return f"it would never start on another namespace's data, and {problem}; {remedy}"
    return None


def _remedy_for_retained(device: Described, name: str, namespace: str) -> str:
    """How to get another namespace's device to a workload that asks for it by this name."""
    target = f"{device['node']} {device['id']}"
    owner = device["retainedFor"]
    remedy = f"have it ask for another resource. Only if {owner} is done with that device: "
    if is_unretained_class(name):
        remedy += f"to free it with its data, run `kubectl vfio release {target} --keep-data`"
    else:
        remedy += (
            f"to pass it on with its data, run `kubectl vfio retain {target} --for {namespace}`"
        )
    if advice.may_be_nvme(device):
        remedy += f"; to erase it, run `kubectl vfio release {target} --erase`"
    return remedy


def _risks_of_retained(names: Iterable[str], nodes: _CandidateNodes) -> Iterator[str]:
    """A remark for each name under which the workload may be given another namespace's device."""
    for name in names:
        for node in nodes.usable:
            if node.count_free(name) > nodes.count_free(node, name):
                yield (
                    f"some of {name} on {node.node} are kept for another namespace; Kubernetes "
                    "may pick one of those, and it would then wait at the gate"
                )
                break


def _free_but_retained(name: str, node: Reported) -> list[Described]:
    devices = _devices_under(name, node)
    return [device for device in devices if device["state"] == State.FREE and device["retainedFor"]]


def _retained_for_others(name: str, node: Reported, namespace: str) -> list[Described]:
    return [d for d in _free_but_retained(name, node) if d["retainedFor"] != namespace]


def _taken_devices(names: Iterable[str], nodes: Sequence[Reported]) -> list[str]:
    """A line for each device under these names that is not free for every namespace.

    The withheld ones come first, since the list may be cut short.
    """
    withheld, owned = [], []
    for name in names:
        for node in nodes:
            for device in _devices_under(name, node):
                subject = f"{device['id']} on {node.node}"
                holder = describe.who(device)
                reason = advice.with_kubectl(device["reason"] or "", node.node)
                if device["state"] == State.OWNED:
                    is_owned = "is owned by" if device["pod"] else "is owned:"
                    line = f"{subject} {is_owned} {holder}"
                    if reason and device["cause"] not in (Cause.OWNED, Cause.HELD):
                        line += f". It would not be free after that pod either, since {reason}"
                    owned.append(line)
                elif device["state"] != State.FREE:
                    withheld.append(f"{subject} is withheld: {reason or holder}")
                elif device["retainedFor"]:
                    withheld.append(f"{subject} is retained for {device['retainedFor']}")
    return withheld + owned


def _strangers_in_the_way(names: Sequence[str], nodes: Sequence[Reported]) -> Iterator[str]:
    """The pods that kubelet keeps such devices for, though the gate will never let them pass."""
    for node in nodes:
        if node.report.waits:
            wanted = {device["id"] for name in names for device in _devices_under(name, node)}
            for finding in node.stranger_findings(wanted):
                yield f"on {node.node}, {finding.problem}; {finding.remedy}"


def _devices_under(name: str, node: Reported) -> list[Described]:
    """The node's devices that are served under the name of a resource or a DeviceClass."""
    resource = node.resource_serving(name)
    if not resource:
        return []
    return [device for device in node.devices() if device["resource"] == resource.name]
