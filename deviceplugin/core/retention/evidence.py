"""What policies, the host's use and deleted namespaces do to the records.

Each function here turns an observation into events for the table in `states`. All are safe to
repeat: the same observation a second time changes nothing.
"""

from collections.abc import Collection, Iterable

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.retention import guessing, policies, standing, states, updates
from deviceplugin.core.retention.records import (
    DataState,
    NodeRecords,
    Record,
    Retention,
    Whereabouts,
)
from deviceplugin.core.retention.states import Happening, Trigger
from deviceplugin.core.selection.resources import Config, Policy


def with_policies(node: NodeRecords, host: Inventory, config: Config, now: float) -> NodeRecords:
    """The records after a change of policy.

    A loan ends once its policy is no longer `erase`, and a free drive becomes new under `reuse`.
    """
    addresses = _possible_addresses(node)
    changed = []
    for record in node.records:
        if record.id not in addresses:
            continue
        for vf, before in record.parts():
            declared = (
                _policy_of(record, vf, host, config, address) for address in addresses[record.id]
            )
            after = _after_policies(before, declared, now)
            if after != before:
                record = record.with_part(vf, after)
                changed.append(record)
    return guessing.revise_guesses(node.with_records(changed), now)


def _possible_addresses(node: NodeRecords) -> dict[str, list[str]]:
    """Where each record's device may be, by the record's ID. A candidate can have several."""
    present = (record for record in node.records if record.whereabouts is Whereabouts.PRESENT)
    addresses = {record.id: [record.address] for record in present}
    for guess in guessing.guesses(node):
        guessed = [stand_in.address for stand_in in guess.stand_ins]
        for candidate in guess.candidates:
            addresses.setdefault(candidate.id, []).extend(guessed)
    return addresses


def _after_policies(before: Retention, declared: Iterable[Policy | None], now: float) -> Retention:
    """The retention under the policies of all the devices that its record might be."""
    if states.next_state(before, Trigger.POLICY_IS_NOT_ERASE) and Policy.ERASE not in declared:
        return states.after(before, Happening(Trigger.POLICY_IS_NOT_ERASE, now))
    if before.state is DataState.FREE and all(policy is Policy.REUSE for policy in declared):
        return states.after(before, Happening(Trigger.POLICY_IS_REUSE, now))
    return before


def _policy_of(
    record: Record, vf: int | None, host: Inventory, config: Config, address: str
) -> Policy | None:
    """The policy that this record would have, if the card at that address were its device."""
    device = host.devices[address]
    if vf is not None and not standing.is_passed_whole(device):
        vfs = [child for child in host.children(address) if child.vf_index == vf]
        if not vfs:
            return None
        device = vfs[0]
    if device.problem:
        return Policy.ERASE  # nothing lapses on a look that has failed
    if device.serial is None:  # a selector may name the serial, so the record supplies it
        device = replace(device, serial=record.identity.serial)
    return policies.declared_policy(device, config)


def at_risk_from_the_host(node: NodeRecords, host: Inventory) -> list[Device]:
    """The drives on a host driver whose record would change if the host used them."""
    guesses = guessing.by_address(guessing.guesses(node))
    found = []
    for device in host.storage:
        record = node.of(device)
        if device.vfio or not record:
            continue
        guess = guesses.get(record.address)
        possible = guess.possible(device.vf_index) if guess else [record.part(device.vf_index)]
        if any(states.next_state(retention, Trigger.HOST_USED) for retention in possible):
            found.append(device)
    return found


class DiskUse(Struct, frozen=True):
    """What the host does with a drive through its own driver."""

    use: str | None = None
    """What uses the drive now, in words: a mount, an array or a process."""
    writes: int = 0
    """The sectors written since that driver took the drive. They tell of a use that has ended."""


def with_host_use(node: NodeRecords, device: Device, seen: DiskUse, now: float) -> NodeRecords:
    """The records after the host's use of a drive, if `seen` shows any.

    Writes that a person's order has already taken into account do not count.
    """
    has_written = seen.writes not in (0, node.retention_of(device).host_writes)
    if not (seen.use or has_written):
        return node
    used = Happening(Trigger.HOST_USED, now, detail=seen.use or "it has written to it")
    return updates.with_event(node, device, used)


def with_namespace(
    node: NodeRecords, name: str, uid: str | None, asked_about: Collection[Retention], now: float
) -> NodeRecords:
    """The records after the API server has told a namespace's UID. `uid` is None if it is gone.

    A later namespace of the same name has another UID, so the earlier one then counts as deleted.
    The answer may be older than a record, so it applies only to the retentions in `asked_about`.
    """

    def checked(retention: Retention) -> Retention:
        if retention.namespace != name or retention not in asked_about:
            return retention
        if uid and retention.namespace_uid in (None, uid):
            return replace(retention, namespace_uid=uid)
        return states.after(retention, Happening(Trigger.NAMESPACE_DELETED, now))

    return node.map_parts(checked)
