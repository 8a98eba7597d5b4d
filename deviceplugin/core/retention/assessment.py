"""Works out, from the stored records, whose data each device holds and which ones to withhold.

`serve`, the gate and the commands all come to their answers through this module.
"""

from collections.abc import Iterable, Mapping

from msgspec import Struct

from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.holds import Hold, PendingChange
from deviceplugin.core.retention import (
    evidence,
    export,
    retentionreasons,
    standing,
    visits,
)
from deviceplugin.core.retention.policies import ReclaimRules
from deviceplugin.core.retention.records import AbsentDevice, NodeRecords
from deviceplugin.core.retention.standing import StandingReader, Standings
from deviceplugin.core.retention.visits import Users
from deviceplugin.core.selection.resources import Config


class Situation(Struct, frozen=True):
    """All that bears on the records, apart from the records themselves."""

    host: Inventory
    config: Config
    rules: ReclaimRules
    users: Users = Users()
    to_be_read: frozenset[str] = frozenset()
    """The drives whose serial `prepare --watch` has yet to try."""


class Assessment(Struct, frozen=True):
    standings: Standings = {}
    holds: Mapping[str, Hold | None] = {}
    absent: tuple[AbsentDevice, ...] = ()


def to_be_read(
    host: Inventory, is_preparing: bool, pending: Iterable[PendingChange]
) -> frozenset[str]:
    """What `prepare --watch` reports as pending, it has tried already."""
    unread = (d.id for d in host.storage if d.is_nvme and d.vfio and d.serial is None)
    return frozenset(unread if is_preparing else ()) - {each.subject for each in pending}


def followed(node: NodeRecords, situation: Situation, now: float) -> NodeRecords:
    """Records that are matched to the host, with what follows from the policies and the users.

    Only `serve` stores this, since a command may have been given another configuration.
    """
    node = evidence.with_policies(node, situation.host, situation.config, now)
    return visits.with_users(node, situation.host, situation.rules, situation.users, now)


def read_standings(node: NodeRecords, situation: Situation) -> Standings:
    return StandingReader(node, situation.host, situation.rules, situation.to_be_read).all()


def ready_to_store(
    node: NodeRecords, situation: Situation, standings: Standings | None = None
) -> NodeRecords:
    """The records with what a rollback needs. `standings` are theirs, if those are at hand."""
    if standings is None:
        standings = read_standings(node, situation)
    return export.with_cautions(node, situation.host, standings)


def assess(node: NodeRecords | None, situation: Situation) -> Assessment:
    """What records that have been matched to the host say. None stands for unreadable ones."""
    if node is None:
        standings = standing.while_unreadable(situation.host, situation.rules)
        return Assessment(standings, _holds(standings))
    standings = read_standings(node, situation)
    return Assessment(
        standings, _holds(standings), tuple(standing.absent_devices(node, situation.host))
    )


def _holds(standings: Standings) -> dict[str, Hold | None]:
    return {i: retentionreasons.hold(i, each) for i, each in standings.items()}
