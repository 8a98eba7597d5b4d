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
    """Ends each loan whose policy is no longer `erase`, and each "free" under `reuse`."""
    # A record that is only a candidate goes by all the devices that it might be.
    here = (each for each in node.records if each.whereabouts is Whereabouts.PRESENT)
    addresses = {record.id: [record.address] for record in here}
    for guess in guessing.guesses(node):
        guessed = [stand_in.address for stand_in in guess.stand_ins]
        for candidate in guess.candidates:
            addresses.setdefault(candidate.id, []).extend(guessed)

    changed = []
    for record in (each for each in node.records if each.id in addresses):
        for vf, before in record.parts():
            declared = (_policy_of(record, vf, host, config, i) for i in addresses[record.id])
            if (after := _after_policies(before, declared, now)) != before:
                changed.append(record := record.with_part(vf, after))
    return guessing.revise_guesses(node.with_records(changed), now)


def _after_policies(before: Retention, declared: Iterable[Policy | None], now: float) -> Retention:
    if states.next_state(before, Trigger.POLICY_IS_NOT_ERASE) and Policy.ERASE not in declared:
        return states.after(before, Happening(Trigger.POLICY_IS_NOT_ERASE, now))
    if before.state is DataState.FREE and all(each is Policy.REUSE for each in declared):
        return states.after(before, Happening(Trigger.POLICY_IS_REUSE, now))
    return before


def _policy_of(
    record: Record, vf: int | None, host: Inventory, config: Config, address: str
) -> Policy | None:
    """The policy that this record would have, if the card at that address were its device."""
    device = card = host.devices[address]
    if vf is not None and not standing.is_passed_whole(card):
        vfs = [each for each in host.children(address) if each.vf_index == vf]
        if not vfs:
            return None
        device = vfs[0]
    if device.problem:
        return Policy.ERASE  # nothing lapses on a look that has failed
    if device.serial is None:  # a selector may hang on it
        device = replace(device, serial=record.identity.serial)
    return policies.declared_policy(device, config)


def at_risk_from_the_host(node: NodeRecords, host: Inventory) -> list[Device]:
    """The drives on a host driver whose record would change if the host used them."""
    possible = guessing.by_address(guessing.guesses(node))
    found = []
    for device in (each for each in host.storage if not each.vfio):
        if record := node.of(device):
            guess, vf = possible.get(record.address), device.vf_index
            retentions = guess.possible(vf) if guess else [record.part(vf)]
            if any(states.next_state(each, Trigger.HOST_USED) for each in retentions):
                found.append(device)
    return found


class DiskUse(Struct, frozen=True):
    """What the host does with a drive through its own driver."""

    use: str | None = None
    """A mount, an array or a process."""
    writes: int = 0
    """The sectors written since that driver took the drive. They tell of a use that has ended."""


def with_host_use(node: NodeRecords, device: Device, seen: DiskUse, now: float) -> NodeRecords:
    has_written = seen.writes not in (0, node.retention_of(device).host_writes)
    if not (seen.use or has_written):
        return node
    used = Happening(Trigger.HOST_USED, now, detail=seen.use or "it has written to it")
    return updates.with_event(node, device, used)


def with_namespace(
    node: NodeRecords, name: str, uid: str | None, asked_about: Collection[Retention], now: float
) -> NodeRecords:
    """Notes a namespace's UID, or with None, that it is gone. A later one of its name is another.

    The answer may be older than a record, so it counts only for those that it was asked about.
    """

    def checked(retention: Retention) -> Retention:
        if retention.namespace != name or retention not in asked_about:
            return retention
        if uid and retention.namespace_uid in (None, uid):
            return replace(retention, namespace_uid=uid)
        return states.after(retention, Happening(Trigger.NAMESPACE_DELETED, now))

    return node.map_parts(checked)
