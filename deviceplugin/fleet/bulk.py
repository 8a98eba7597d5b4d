"""Which drives a `retain` or a `release` is about, where filters choose many at once.

Whoever runs such a command takes its success to mean that all those drives are dealt with. So a
drive that fits the filters and cannot be reached is named, as is a report that may not show it.
"""

from collections.abc import Iterator

from msgspec import Struct

from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.retention.orders import Action
from deviceplugin.core.retention.records import DataState
from deviceplugin.core.selection.resources import Policy
from deviceplugin.fleet import targets
from deviceplugin.fleet.reported import Described, Fleet, Reported, has_data_of
from deviceplugin.fleet.targets import Choice


class DriveFilter(Struct, frozen=True):
    """The flags that choose many drives. A drive has to meet all that are given."""

    retained_for: str | None = None
    resource: str | None = None
    unknown: bool = False

    def __str__(self) -> str:
        """The end of a sentence that begins "No reported device"."""
        of_resource = f"of {self.resource} " if self.resource else ""
        wanted = ["new or unknown"] if self.unknown else []
        if self.retained_for:
            wanted.append(f"retained for {self.retained_for}")
        return f"{of_resource}is {' and '.join(wanted) or 'a drive that this would change'}"

    def is_met_by(self, described: Described) -> bool:
        """Whether a reported device or record is among those that are meant, or may be."""
        if self.retained_for and not has_data_of(described, self.retained_for):
            return False
        if self.unknown and described["dataState"] not in (DataState.NEW, DataState.UNKNOWN):
            return False
        if not described["id"]:  # there is no telling which resource an absent drive was of
            return bool(self.retained_for) and not self.unknown
        if self.resource not in (None, described.get("selectedBy") or described.get("resource")):
            return False
        if self.retained_for and not self.unknown:
            return True
        # Without a tenant to go by, this must never reach the host's disks, or those under `reuse`.
        return described.get("reclaimPolicy") in (Policy.RETAIN, Policy.ERASE)


def choose(fleet: Fleet, wanted: DriveFilter, action: Action) -> Choice:
    """The devices and records that meet the filter. Raises Refused for an unknown resource."""
    if wanted.resource:
        fleet = _serving(fleet, wanted.resource)
    chosen, left_out, needless = [], [], 0
    for node in fleet.nodes:
        reported = [*node.devices(), *node.records()]
        for described in filter(wanted.is_met_by, reported):
            if action is Action.FORGET and described["id"]:
                continue  # only an absent drive can be forgotten
            if not wanted.retained_for and _needs_no_release(described, action):
                needless += 1
            elif why := _why_left_out(node, described, wanted.retained_for, action):
                left_out.append(why)
            else:
                chosen.append(targets.target_of(node, described, reported))
        if not wanted.retained_for:
            left_out += _unidentified(node, reported)

    doubt = f"{wanted.retained_for} may have more" if wanted.retained_for else "there may be more"
    left_out += targets.gaps(fleet, doubt, lambda node: _omission(node, wanted))
    remark = f"drives that are free, lent or being erased are left as they are ({needless})"
    return Choice(chosen, left_out, remark if needless else "")


def _serving(fleet: Fleet, resource: str) -> Fleet:
    """The nodes that serve this resource, or may: one that has never reported may serve any."""
    nodes = [
        node
        for node in fleet.nodes
        if not node.report.version or any(each.name == resource for each in node.report.resources)
    ]
    if not nodes:
        problem = f"none of those nodes has the resource {resource}"
        raise Refused(Reason(Cause.GONE, problem, "name one that `kubectl vfio list` shows"))
    return Fleet(nodes, fleet.unchecked)


def _needs_no_release(described: Described, action: Action) -> bool:
    """Whether a drive is free, or is on its way there by itself."""
    on_its_way = DataState.FREE, DataState.LENT, DataState.ERASING
    return action is not Action.RETAIN and described["dataState"] in on_its_way


def _why_left_out(
    node: Reported, described: Described, namespace: str | None, action: Action
) -> Reason | None:
    """Why an order for many devices must not reach this one."""
    name = targets.name_of(node, described)
    if not described["id"] and action is not Action.FORGET:
        problem = f"{name} is left out: that device is absent, and may have data of {namespace}"
        forget = f"kubectl vfio release {node.node} {described['record']} --forget"
        remedy = f"put it back; or if it is gone for good, run `{forget}`"
        return Reason(Cause.GONE, problem, remedy)
    if namespace and described["dataOf"] != namespace:
        others = ", ".join(other for other in described["mayHoldDataOf"] if other != namespace)
        problem = f"{name} is left out: it may also hold the data of {others or 'others'}"
        singly = f"{node.node} {described['id'] or described['record']}"
        remedy = f"if you mean it all the same, give `{singly}` in the place of --retained-for"
        return Reason(Cause.UNKNOWN_DATA, problem, remedy)
    if action is Action.ERASE and described["dataState"] == DataState.ERASING:
        # Its record will have changed by the time that the node could take another order.
        problem = f"{name} is being erased already, and may yet fail"
        remedy = "run this again once `kubectl vfio list` no longer shows that"
        return Reason(Cause.ERASING, problem, remedy)
    return targets.why_not_possible(node, described, action)


def _unidentified(node: Reported, reported: list[Described]) -> Iterator[Reason]:
    """The drives that a resource may select, once their serials have been read."""
    for described in reported:
        is_in_doubt = described.get("cause") == Cause.UNIDENTIFIED and not described["selectedBy"]
        if is_in_doubt and described["dataState"]:
            name = targets.name_of(node, described)
            problem = f"{name} is left out: only its serial will show which resource it is of"
            remedy = targets.remedy_in_prepare(node, f"selftest {described['id']}")
            yield Reason(Cause.UNIDENTIFIED, problem, remedy)


def _omission(node: Reported, wanted: DriveFilter) -> str | None:
    """Why a report that was cut to size may lack a device or a record that meets the filter."""
    report = node.report
    if report.omits_taken_devices:
        return report.omitted
    if not wanted.retained_for:  # which alone reaches the records, and never a free drive
        return None if wanted.unknown else report.omitted
    if report.more_records_of is None or wanted.retained_for in report.more_records_of:
        return targets.omitted_records(node)
    return None
