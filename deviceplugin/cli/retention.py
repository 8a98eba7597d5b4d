"""`retain` and `release`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click
from msgspec.structs import replace

from deviceplugin.cli import options, output
from deviceplugin.core import names
from deviceplugin.core.reasons import Refused
from deviceplugin.core.retention import retentionreasons
from deviceplugin.core.retention.orders import Action, Order, absent_by_name
from deviceplugin.core.retention.records import DataState
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.doctor import describe
from deviceplugin.look import facts, orders
from deviceplugin.look.settings import Settings

_address = click.argument(
    "address", callback=options.device_id, shell_complete=options.complete_address
)
yes: Callable[[Any], Any] = options.consent("-y", "--yes", help="Do not ask.")
for_namespace: Callable[[Any], Any] = click.option(
    "--for", "tenant", required=True, type=names.parse_namespace, metavar="NAMESPACE", help="Whose."
)


def how(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in (
        options.consent("--forget", help="Drop the record of an absent drive, by serial or ID."),
        options.consent("--keep-data", help="The next VM can read what is on it."),
        options.consent("--erase", help="Erase and check the NVMe drive first."),
    ):
        command = option(command)
    return command


def release_action(erase: bool, keep_data: bool, forget: bool) -> Action:
    given = {Action.ERASE: erase, Action.KEEP_DATA: keep_data, Action.FORGET: forget}
    chosen = [action for action, is_given in given.items() if is_given]
    if len(chosen) != 1:
        raise click.UsageError("give either --erase or --keep-data; for an absent drive, --forget")
    return chosen[0]


def plan(order: Order, described: Mapping[str, Any]) -> str:
    """What the order would do to that device or record, for the person to confirm."""
    holder, whose = describe.who(described), describe.whose(described)
    if whose and not holder:
        holder = f"{described['dataState']}, with the data of {whose}"
    facts = ", ".join(filter(None, (described.get("serial"), holder))) or "not retained"
    outcome = {
        Action.RETAIN: f"goes to {order.namespace}, with all that is on it",
        Action.KEEP_DATA: "is freed, and any pod can then read what is on it",
        Action.ERASE: "is erased, which cannot be undone, and then freed",
        Action.FORGET: "is dropped. If that drive ever returns, it passes for a new one",
    }[order.action]
    text = f"{describe.subject(described)} ({facts}) {outcome}"
    for record, namespaces in (described.get("leftoverRecords") or {}).items():
        of_whom = f" ({', '.join(namespaces)})" if namespaces else ""
        text += f". The record {record}{of_whom} is dropped too: only this drive might be that one"
    return text


def print_records(records: Sequence[Mapping[str, Any]], first: Sequence[str] = ()) -> None:
    """A table of `describe.records`. `first` names more fields, which come before the others."""
    # The host's own disks have records too, and would only be noise here.
    telling = [each for each in records if not each["id"] or each["dataState"] != DataState.NEW]
    rows = [
        (
            *(each[key] for key in first),
            each["record"],
            each["id"] or "absent",
            each["serial"],
            each["dataState"],
            describe.whose(each),
        )
        for each in telling
    ]
    if rows:
        click.echo("\nAbsent, or selected by no resource")
        headers = *map(str.upper, first), "RECORD", "DEVICE", "SERIAL", "DATA", "OF"
        output.table(headers, rows, cut=False)


@click.command()
@_address
@for_namespace
@yes
@options.host(snapshots=False)
def retain(settings: Settings, address: str, tenant: str, yes: bool) -> None:
    """Give a device, with what is on it, to a namespace.

    \b
    Example:
      vfio-device-plugin retain 0000:82:00.0 --for team-a
    """
    _record(settings, address, Order(Action.RETAIN, settings.user, tenant), yes)
    click.echo(f"{address} is retained for {tenant}")


@click.command()
@click.argument("address", shell_complete=options.complete_address)
@how
@yes
@options.host(snapshots=False)
def release(
    settings: Settings, address: str, erase: bool, keep_data: bool, forget: bool, yes: bool
) -> None:
    """Free a retained device for any namespace.

    With --forget, ADDRESS is the serial of a drive that is gone for good, or the ID of its record.

    \b
    Example:
      vfio-device-plugin release 0000:82:00.0 --erase
    """
    order = Order(release_action(erase, keep_data, forget), settings.user)
    if forget:
        _forget(settings, address, order, yes)
        return
    address = parse_address(address)
    if keep_data:
        _record(settings, address, order, yes)
        click.echo(f"{address} is free")
        return
    from deviceplugin.provision.erase import eraser as erasing

    order = _agreed(erasing.with_serial(settings, address), address, order, yes)
    method = erasing.on_order(settings, address, order, output.paragraph)
    click.echo(f"{address} has been erased by {method}, and is free")


def _record(settings: Settings, address: str, order: Order, yes: bool) -> None:
    shown = facts.look(settings, as_served=True)
    order = _agreed(shown, address, order, yes)
    with orders.locked(settings, [address], shown.state.inventory) as now:
        orders.carry_out(settings, now, address, order)


def parse_address(typed: str) -> str:
    try:
        return names.parse_device_id(typed)
    except ValueError as error:
        raise click.BadParameter(f"{typed!r}: {error}", param_hint="'ADDRESS'") from error


def _forget(settings: Settings, name: str, order: Order, yes: bool) -> None:
    now = facts.look(settings, as_served=True)
    found = absent_by_name(now.state.usage.absent, name)
    if not found:
        raise Refused(retentionreasons.not_absent(name))
    if len(found) > 1:
        raise Refused(
            retentionreasons.several_absent(name, (each.standing.record for each in found))
        )
    (absent,) = found
    output.paragraph(plan(order, describe.record(None, absent.identity, absent.standing)), "  ")
    _confirm(yes)
    orders.forget(
        settings, now, absent, replace(order, versions=frozenset([absent.standing.version]))
    )
    click.echo(f"the record {absent.standing.record} is dropped")


def _agreed(now: HostFacts, address: str, order: Order, yes: bool) -> Order:
    """The order once the person has agreed. It then applies only to the state that they saw."""
    statuses = [now.state.status(device) for device in orders.targets(now, address, order)]
    for status in statuses:
        described = describe.device(status, now.models) | describe.data(status.standing)
        output.paragraph(plan(order, described), "  ")
    _confirm(yes)
    versions = frozenset(status.standing.version for status in statuses if status.standing)
    serial = now.state.inventory.devices[address].serial or None
    return replace(order, versions=versions, serial=serial)


def _confirm(yes: bool) -> None:
    if not yes:
        click.confirm("Go ahead?", abort=True, err=True)
