"""Puts a change of a present device's retention into the records, also where that is a guess."""

from msgspec.structs import replace

from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.retention import guessing, matching, states
from deviceplugin.core.retention.records import (
    NodeRecords,
    Record,
    Retention,
    card_of,
)
from deviceplugin.core.retention.states import Happening


def with_retention(
    node: NodeRecords, device: Device, host: Inventory, retention: Retention
) -> NodeRecords:
    """The records once that present device has this retention."""
    vf, card = device.vf_index, host.devices[card_of(device)]
    if card.id not in node.by_address:
        node = node.with_records([matching.first_record(node, card, host)])
    node = settle_unless_agreed(node, device, retention)
    if guess := guessing.guess_about(node, card_of(device)):
        # The candidates still tell the truth, but a request from before this is out of date.
        node = node.with_records(_with_new_version(record, vf) for record in guess.candidates)
    record = node.by_address[card.id].with_part(vf, retention)
    if vf is not None:
        record = replace(record, vf_model=device.model)
    return node.with_records([record])


def settle_unless_agreed(node: NodeRecords, device: Device, retention: Retention) -> NodeRecords:
    """Settles the guess about a device, unless all its candidates agree with `retention`."""
    guess = guessing.guess_about(node, card_of(device))
    possible = guess.possible(device.vf_index) if guess else []
    is_agreed = all(states.gist(other) == states.gist(retention) for other in possible)
    return node if is_agreed else guessing.settle(node, card_of(device))


def _with_new_version(record: Record, vf: int | None) -> Record:
    return record.with_part(vf, replace(record.part(vf), changes=record.part(vf).changes + 1))


def with_event(node: NodeRecords, device: Device, event: Happening) -> NodeRecords:
    """The records after an event on a device, applied to each record that it might be."""
    if not (own := node.of(device)):
        return node
    guess = guessing.guess_about(node, card_of(device))
    affected = guess.candidates if guess else [own]

    def changed(record: Record) -> Record:
        before = record.part(device.vf_index)
        after = states.after(before, event)
        return record if after == before else record.with_part(device.vf_index, after)

    return guessing.revise_guesses(node.with_records(map(changed, affected)), event.now)
