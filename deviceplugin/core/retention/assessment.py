"""Works out, from the stored records, whose data each device holds and which ones to withhold.

`serve`, the gate and the commands all come to their answers through this module. It takes
records that `matching` has already matched to the host.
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
    """What a node's records say of its devices, present and absent."""

    standings: Standings = {}
    holds: Mapping[str, Hold | None] = {}
    """The hold that follows from each device's standing, or None if any pod may have the device."""
    absent: tuple[AbsentDevice, ...] = ()


def to_be_read(
    host: Inventory, is_preparing: bool, pending: Iterable[PendingChange]
) -> frozenset[str]:
    """The NVMe drives on VFIO whose serial `prepare --watch` has yet to try to read.

    A drive that it reports as pending has been tried already.
    """
    if not is_preparing:
        return frozenset()
    unread = frozenset(
        drive.id for drive in host.storage if drive.is_nvme and drive.vfio and drive.serial is None
    )
    return unread - {change.subject for change in pending}


def with_policies_and_users(node: NodeRecords, situation: Situation, now: float) -> NodeRecords:
    """The records with what follows from the policies, and from who has used the devices.

    Only `serve` and its gate call this, since a command may have been given another configuration.
    A command calls `visits.with_users` alone, and does not store the result.
    """
    node = evidence.with_policies(node, situation.host, situation.config, now)
    return visits.with_users(node, situation.host, situation.rules, situation.users, now)


def read_standings(node: NodeRecords, situation: Situation) -> Standings:
    return StandingReader(node, situation.host, situation.rules, situation.to_be_read).all()


def ready_to_store(
    node: NodeRecords, situation: Situation, standings: Standings | None = None
) -> NodeRecords:
    """The records with the cautions that 0.3.0 needs after a rollback.

    A caller that has read the standings of these records can pass them, to save the work.
    """
    if standings is None:
        standings = read_standings(node, situation)
    return export.with_cautions(node, situation.host, standings)


def assess(node: NodeRecords | None, situation: Situation) -> Assessment:
    """The standings and holds that follow from the records. `node` is None if unreadable."""
    if node is None:
        standings = standing.while_unreadable(situation.host, situation.rules)
        return Assessment(standings, _holds(standings))
    standings = read_standings(node, situation)
    absent = tuple(standing.absent_devices(node, situation.host))
    return Assessment(standings, _holds(standings), absent)


def _holds(standings: Standings) -> dict[str, Hold | None]:
    return {
        device_id: retentionreasons.hold(device_id, standings[device_id]) for device_id in standings
    }
