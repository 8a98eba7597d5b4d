"""Which of the reported devices a `retain` or a `release` is about, where they are named.

`bulk.py` chooses many at once.
"""

from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import names
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.retention import retentionreasons
from deviceplugin.core.retention.orders import Action, matches_typed_name
from deviceplugin.doctor import describe
from deviceplugin.fleet import advice
from deviceplugin.fleet.reported import Described, Fleet, Reported


class Target(Struct, frozen=True):
    """A device or a record that an order is about."""

    node: str
    described: Described
    version: str
    """What the request gives as its `NodeRequest.version`."""

    @property
    def key(self) -> str:
        """The device's address, or the ID of an absent one's record."""
        return str(self.described["id"] or self.described["record"])


class Choice(Struct, frozen=True):
    """The targets of one order."""

    targets: Sequence[Target]
    left_out: Sequence[Reason] = ()
    """What the order does not reach, though its author may think that it does."""
    remark: str = ""
    """What the order does not reach because it need not."""


def at_addresses(node: Reported, addresses: Sequence[str], action: Action) -> Choice:
    """The devices at these addresses. Raises Refused unless the action is possible for all.

    An address that the report does not show is still a target, since a report can be cut short.
    That will not do for an erase, which has to name the drive's serial.
    """
    reported = [*node.records(), *node.devices()]
    by_address = {described["id"]: described for described in reported}
    targets, problems = [], []
    for address in addresses:
        if action is Action.ERASE and address not in by_address:
            problems += _why_not_reported(node, address)
            continue
        described = by_address.get(address, {**describe.EMPTY, "id": address})
        targets.append(target_of(node, described, reported))
        if problem := why_not_possible(node, described, action):
            problems.append(problem)
    if problems:
        raise Refused(*problems)
    return Choice(targets)


def _why_not_reported(node: Reported, address: str) -> list[Reason]:
    """Why the report has no drive at this address. Only a whole report shows that there is none."""
    problem = f"the report of {node.node} has no drive {address}"
    if doubts := list(gaps(Fleet([node]), f"{problem}, but the node may", _omitted_drives)):
        return doubts
    remedy = f"name one that `kubectl vfio list --node {node.node}` shows"
    return [Reason(Cause.GONE, problem, remedy)]


def absent(fleet: Fleet, serials_or_ids: Sequence[str]) -> Choice:
    """The targets of `release --forget`: the records of absent drives, by serial, address or ID.

    Raises Refused unless each name matches exactly one record in the fleet.
    """
    records = [
        target_of(node, record, reported=())
        for node in fleet.nodes
        for record in node.records()
        if not record["id"]
    ]
    targets = []
    for name in serials_or_ids:
        found = [
            target
            for target in records
            if matches_typed_name(name, target.described["record"], target.described["serial"])
        ]
        found = found or _last_seen_at(name, fleet, records)
        if not found:
            raise Refused(*_why_not_found(fleet, name))
        if len(found) > 1:
            choices = [f"{target.node} {target.key}" for target in found]
            raise Refused(retentionreasons.several_absent(name, choices))
        targets += found
    return Choice(targets)


def _last_seen_at(typed: str, fleet: Fleet, records: Sequence[Target]) -> list[Target]:
    """The records of the device that a report shows as gone from this address."""
    try:
        address = names.parse_device_id(typed)
    except ValueError:
        return []
    gone = {
        (node.node, device["path"], device["serial"])
        for node in fleet.nodes
        for device in node.devices()
        if device["id"] == address and device["cause"] == Cause.GONE
    }
    return [r for r in records if (r.node, r.described["path"], r.described["serial"]) in gone]


def _why_not_found(fleet: Fleet, name: str) -> list[Reason]:
    """Why no record has this name. That there is none can be said only of whole reports."""
    doubt = f"no report has a record {name}, but a node may"
    if doubts := list(gaps(fleet, doubt, omitted_records)):
        return doubts
    remedy = "name one that `kubectl vfio list` shows as absent"
    return [replace(retentionreasons.not_absent(name), remedy=remedy)]


def target_of(node: Reported, described: Described, reported: Sequence[Described]) -> Target:
    """The target for one device or record. `reported` is all that its node reports.

    An order about a card reaches the drives of its IOMMU group, so it names their versions too.
    """
    members = [described]
    if (group := described.get("iommuGroup")) is not None:
        members += [other for other in reported if other.get("iommuGroup") == group]
    versions = [member["dataVersion"] for member in members if member["dataVersion"]]
    return Target(node.node, described, version=",".join(dict.fromkeys(versions)))


def name_of(node: Reported, described: Described) -> str:
    """What a message calls the device or the record."""
    serial = f" ({described['serial']})" if described["serial"] else ""
    return f"{describe.subject(described)}{serial} on {node.node}"


def why_not_possible(node: Reported, described: Described, action: Action) -> Reason | None:
    """Why the node could not carry the action out, as far as its report shows."""
    name = name_of(node, described)
    if _is_older(node):
        problem = f"{name} is left as it is: that node's plugin is of an older release"
        return Reason(Cause.UNSUPPORTED, problem, "run this again once it has been upgraded")
    if action is not Action.ERASE:
        return None
    address, driver = described["id"], described["driver"]
    if not advice.may_be_nvme(described):
        problem = f"{name} is no NVMe drive, and we can erase nothing else"
        # No VM gets a device whose data is unknown, or another namespace's, until it is retained.
        remedy = (
            f"run `kubectl vfio retain {node.node} {address} --for NAMESPACE` for a namespace that "
            "may read its data, erase it from a VM there, stop that VM, and then run "
            f"`kubectl vfio release {node.node} {address} --keep-data`"
        )
        return Reason(Cause.UNSUPPORTED, problem, remedy)
    if "vfio" not in (driver or ""):
        problem = f"{name} is not on VFIO, through which we erase, but on {driver or 'no driver'}"
        return Reason(Cause.NOT_BOUND, problem, remedy_in_prepare(node, f"bind {address} --yes"))
    if not described["serial"]:
        problem = f"the report shows no serial of {name}, which an erase names"
        return Reason(Cause.UNIDENTIFIED, problem, remedy_in_prepare(node, f"selftest {address}"))
    return None


def remedy_in_prepare(node: Reported, arguments: str) -> str:
    """The remedy that is a command for the container `prepare`, which an erase needs anyway."""
    command = advice.on_node(node, arguments, "prepare")
    return f"with `prepare.watch: true`, run {command}; then ask again"


def _is_older(node: Reported) -> bool:
    """Whether the node's release is from before 0.4.0, and so reports no records or versions."""
    return node.report.more_records is None


def omitted_records(node: Reported) -> str | None:
    """Why the report may lack a record, if it may."""
    return "it has too many records to report" if node.report.more_records else None


def _omitted_drives(node: Reported) -> str | None:
    """Why the report may lack a drive that is present. An unselected one is among the records."""
    return node.report.omitted or omitted_records(node)


def gaps(fleet: Fleet, doubt: str, omitted: Callable[[Reported], str | None]) -> Iterator[Reason]:
    """Why the reports may not show what is looked for. `doubt` says what follows from that.

    `omitted` tells whether a report that was cut to size may lack it.
    """
    for node in fleet.nodes:
        if node.stale:
            why = node.stale
            remedy = f"{advice.remedy_for_stale(node)}; then run this again"
        elif _is_older(node):
            why = "its plugin is of an older release"
            remedy = "run this again once it has been upgraded"
        elif omission := omitted(node):
            why = omission
            remedy = (
                f"see them all with {advice.on_node(node, 'status')}, and run `retain` or "
                "`release` in the same way, but an erase with `-c prepare`"
            )
        else:
            continue
        yield Reason(Cause.UNREADABLE, f"{doubt} ({node.node}: {why})", remedy)
    if fleet.unchecked:
        yield Reason(Cause.UNREADABLE, f"{doubt} ({fleet.unchecked})", advice.remedy_for_rights())
