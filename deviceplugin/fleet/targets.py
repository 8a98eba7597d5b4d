"""Which of the reported devices a `retain` or a `release` is about, and which it must leave out."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.retention import retentionreasons
from deviceplugin.core.retention.orders import Action, is_called
from deviceplugin.doctor import describe
from deviceplugin.fleet.reported import Described, Fleet, Reported, has_data_of


class Target(Struct, frozen=True):
    node: str
    described: Described
    version: str
    """As `NodeRequest.version`."""

    @property
    def key(self) -> str:
        """The device's address, or the ID of an absent one's record."""
        return str(self.described["id"] or self.described["record"])


class Choice(Struct, frozen=True):
    targets: Sequence[Target]
    left_out: Sequence[Reason] = ()
    """What the order does not reach, though its author may think that it does."""


def at_addresses(node: Reported, addresses: Sequence[str], action: Action) -> Choice:
    reported = [*node.records(), *node.devices()]
    by_address = {each["id"]: each for each in reported}
    chosen = [by_address.get(i, {**describe.EMPTY, "id": i}) for i in addresses]
    if problems := [why for each in chosen if (why := _why_not_possible(node, each, action))]:
        raise Refused(*problems)
    return Choice([_target(node, each, reported) for each in chosen])


def absent(fleet: Fleet, serials_or_ids: Sequence[str]) -> Choice:
    records = [(node, each) for node in fleet.nodes for each in node.records() if not each["id"]]
    targets = []
    for name in serials_or_ids:
        found = [
            _target(node, each, ())
            for node, each in records
            if is_called(name, each["record"], each["serial"])
        ]
        if not found:
            raise Refused(retentionreasons.not_absent(name))
        if len(found) > 1:
            raise Refused(
                retentionreasons.several_absent(name, (f"{t.node} {t.key}" for t in found))
            )
        targets += found
    return Choice(targets)


def of_namespace(fleet: Fleet, namespace: str, action: Action) -> Choice:
    """All that holds this namespace's data and no other's."""
    targets, left_out = [], []
    for node in fleet.nodes:
        reported = [*node.devices(), *node.records()]
        for each in (each for each in reported if has_data_of(each, namespace)):
            if action is Action.FORGET and each["id"]:
                continue  # only absent ones are meant
            if why := _why_left_out(node, each, namespace, action):
                left_out.append(why)
            else:
                targets.append(_target(node, each, reported))
    return Choice(targets, [*left_out, *_gaps(fleet, namespace)])


def _target(node: Reported, described: Described, reported: Sequence[Described]) -> Target:
    """An order about a card reaches the drives of its IOMMU group, so it names their versions."""
    group = described.get("iommuGroup")
    members = [each for each in reported if group is not None and each.get("iommuGroup") == group]
    versions = dict.fromkeys(filter(None, (each["dataVersion"] for each in (described, *members))))
    return Target(node.node, described, ",".join(versions))


def _name(node: Reported, described: Described) -> str:
    serial = f" ({described['serial']})" if described["serial"] else ""
    return f"{describe.subject(described)}{serial} on {node.node}"


def _why_left_out(
    node: Reported, described: Described, namespace: str, action: Action
) -> Reason | None:
    name = _name(node, described)
    if not described["id"] and action is not Action.FORGET:
        problem = f"{name} is left out: that device is absent, and may have data of {namespace}"
        forget = f"kubectl vfio release {node.node} {described['record']} --forget"
        return Reason(
            Cause.GONE, problem, f"put it back; or if it is gone for good, run `{forget}`"
        )
    if described["dataOf"] != namespace:
        others = [each for each in described["mayHoldDataOf"] if each != namespace]
        problem = (
            f"{name} is left out: it may also hold the data of {', '.join(others) or 'others'}"
        )
        return Reason(Cause.UNKNOWN_DATA, problem, "look at it, and name it singly if you mean it")
    return _why_not_possible(node, described, action)


def _why_not_possible(node: Reported, described: Described, action: Action) -> Reason | None:
    name = _name(node, described)
    if node.report.more_records is None:
        problem = f"{name} is left as it is: that node's plugin is of an older release"
        return Reason(Cause.UNSUPPORTED, problem, "run this again once it has been upgraded")
    if action is not Action.ERASE:
        return None
    driver = described["driver"]
    if "record" in described and "vfio" not in (driver or ""):
        problem = f"{name} is not on VFIO, through which we erase, but on {driver or 'no driver'}"
        remedy = f"on that node, run `vfio-device-plugin bind {described['id']}`; then ask again"
        return Reason(Cause.NOT_BOUND, problem, remedy)
    if not described["serial"]:
        problem = f"the report shows no serial of {name}, which an erase names"
        remedy = "only an NVMe drive can be erased; `prepare` reads its serial"
        return Reason(Cause.UNIDENTIFIED, problem, remedy)
    return None


def _gaps(fleet: Fleet, namespace: str) -> Iterator[Reason]:
    gaps = [
        f"{node.node}: {node.stale or node.report.omitted or 'it has too many records to report'}"
        for node in fleet.nodes
        if node.stale or node.hides_taken_devices
    ]
    for gap in filter(None, [*gaps, fleet.unchecked]):
        yield Reason(Cause.UNREADABLE, f"{namespace} may have more ({gap})", "run it again later")
