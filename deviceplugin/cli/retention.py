"""`retain` and `release`: the commands by which a person says whose data is on a device.

Each makes an `Order`, shows what it would do, and asks. The order then notes the version of the
record that the person saw, so it is refused if the record has changed meanwhile.

`kubectl vfio` has the same commands, and shares the options and the wording that are public here.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click
from msgspec.structs import replace

from deviceplugin.cli import options, output, receipts
from deviceplugin.cli.history import parse_device
from deviceplugin.core import names
from deviceplugin.core.devices import identity
from deviceplugin.core.reasons import Refused
from deviceplugin.core.retention import retentionreasons
from deviceplugin.core.retention.orders import Action, Order, absent_by_name
from deviceplugin.core.retention.records import DataState
from deviceplugin.core.selection.resources import EraseMethod
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.doctor import describe
from deviceplugin.look import facts, orders
from deviceplugin.look.settings import Settings

yes: Callable[[Any], Any] = options.consent("-y", "--yes", help="Do not ask.")
# No variable sets `--for`. Naming the namespace is consent to its reading the data, and a variable
# that stayed exported would give the next tenant's drive to the last one.
for_namespace: Callable[[Any], Any] = click.option(
    "--for",
    "tenant",
    required=True,
    type=names.parse_namespace,
    metavar="NAMESPACE",
    help="Who gets the device, and may read what is on it.",
)
release_flags = options.stacked(
    options.consent("--erase", help="Erase and check the NVMe drive first."),
    # No variable sets it, since one that stayed exported would weaken every later erase.
    click.option(
        "--method",
        type=click.Choice(list(map(str, EraseMethod)), case_sensitive=False),
        help="How to erase. By default, as the resource's eraseMethod says.",
    ),
    options.consent("--keep-data", help="The next VM can read what is on it."),
    options.consent("--forget", help="Drop the record of an absent drive, by serial or ID."),
)
"""The flags that say how `release` is to free a device. `release_order` reads them."""


def release_order(by: str, erase: bool, keep_data: bool, forget: bool, method: str | None) -> Order:
    """The order that the flags ask for. Exactly one of the actions has to be given."""
    given = {Action.ERASE: erase, Action.KEEP_DATA: keep_data, Action.FORGET: forget}
    chosen = [action for action, is_given in given.items() if is_given]
    if len(chosen) != 1:
        raise click.UsageError("give either --erase or --keep-data; for an absent drive, --forget")
    if method and not erase:
        raise click.UsageError("--method goes only with --erase")
    return Order(chosen[0], by, method=EraseMethod(method) if method else None)


def parse_address(typed: str) -> str:
    """Parses `release`'s ADDRESS. click cannot, since with --forget it is a serial instead."""
    try:
        return names.parse_device_id(typed)
    except ValueError as error:
        raise click.BadParameter(f"{typed!r}: {error}", param_hint="'ADDRESS'") from error


def plan_in_words(order: Order, described: Mapping[str, Any]) -> str:
    """What the order would do to that device or record, for the person to confirm."""
    outcome = {
        Action.RETAIN: f"goes to {order.namespace}, with all that is on it",
        Action.KEEP_DATA: "is freed, and any pod can then read what is on it",
        Action.ERASE: "is erased, which cannot be undone, and then freed",
        Action.FORGET: "is dropped. If that drive ever returns, it passes for a new one",
    }[order.action]
    text = f"{describe.subject(described)} ({_particulars(described)}) {outcome}"
    for record, namespaces in (described.get("leftoverRecords") or {}).items():
        of_whom = f" ({', '.join(namespaces)})" if namespaces else ""
        text += f". The record {record}{of_whom} is dropped too: only this drive might be that one"
    return text


def _particulars(described: Mapping[str, Any]) -> str:
    """A device's serial, and who has it or its data, by which the person can recognise it."""
    particulars = []
    if serial := described.get("serial"):
        particulars.append(serial)
    if who := describe.who(described):
        particulars.append(who)
    elif whose := describe.whose(described):
        particulars.append(f"{described['dataState']}, with the data of {whose}")
    return ", ".join(particulars) or "not retained"


def print_records(records: Sequence[Mapping[str, Any]], first: Sequence[str] = ()) -> None:
    """Prints `describe.records` as a table. `first` names more fields, for the first columns."""
    rows = []
    for record in records:
        is_present = bool(record["id"])
        if is_present and record["dataState"] == DataState.NEW:
            continue  # the host's own disks have records too, and would only be noise here
        rows.append(
            [
                *(record[key] for key in first),
                record["record"],
                record["id"] or "absent",
                record["serial"],
                record["dataState"],
                describe.whose(record),
            ]
        )
    if rows:
        click.echo("\nAbsent, or selected by no resource")
        headers = [*map(str.upper, first), "RECORD", "DEVICE", "SERIAL", "DATA", "OF"]
        output.table(headers, rows, cut=False)


@click.command()
@click.argument("address", callback=options.device_id, shell_complete=options.complete_address)
@for_namespace
@yes
@options.host(snapshots=False)
def retain(settings: Settings, address: str, tenant: str, yes: bool) -> None:
    """Give a device, with what is on it, to a namespace.

    \b
    Example:
      vfio-device-plugin retain 0000:82:00.0 --for team-a
    """
    order = Order(Action.RETAIN, settings.user, namespace=tenant)
    _change_record(settings, address, order, yes)
    click.echo(f"{address} is retained for {tenant}")


@click.command()
@click.argument("address", shell_complete=options.complete_address)
@release_flags
@yes
@options.host(snapshots=False)
def release(settings: Settings, address: str, yes: bool, **flags: Any) -> None:
    """Free a retained device for any namespace.

    With --forget, ADDRESS is the serial of a drive that is gone for good, or the ID of its record.

    \b
    Example:
      vfio-device-plugin release 0000:82:00.0 --erase
    """
    order = release_order(settings.user, **flags)
    if order.action is Action.FORGET:
        _forget(settings, address, order, yes)
        return
    address = parse_address(address)
    if order.action is Action.KEEP_DATA:
        _change_record(settings, address, order, yes)
        click.echo(f"{address} is free")
    else:
        _erase(settings, address, order, yes)


def _change_record(settings: Settings, address: str, order: Order, yes: bool) -> None:
    """Asks, and carries out an order that changes a device's record and leaves its data alone."""
    shown = facts.look(settings, as_served=True)
    order = _confirmed_order(shown, address, order, yes)
    with orders.locked(settings, [address], shown.state.inventory) as now:
        orders.carry_out(settings, now, address, order)


def _erase(settings: Settings, address: str, order: Order, yes: bool) -> None:
    """Asks, erases the drive, and prints the receipt. The drive is free if the erase succeeds.

    A serial that is not known yet is read first, so that the question can name it. That resets the
    drive, even if the answer is then "no".
    """
    from deviceplugin.provision.erase import attempt, eraser

    shown = eraser.look_after_reading_serial(settings, address)
    order = _confirmed_order(shown, address, order, yes)
    try:
        done = eraser.on_order(settings, address, order, output.paragraph)
    except attempt.EraseFailed as failure:
        receipts.print_all([describe.receipt(failure.entry)])
        raise
    click.echo(f"{address} has been erased {done.detail}, and is free")
    receipts.print_all([describe.receipt(done)])


def _forget(settings: Settings, name: str, order: Order, yes: bool) -> None:
    """Asks, and drops the record of an absent device.

    `name` is the device's serial or last address, or the record's ID.
    """
    shown = facts.look(settings, as_served=True)
    records = shown.state.usage.absent
    matches = absent_by_name(records, name)
    if not matches and (known := shown.scan.last_seen.get(parse_device(name))):
        matches = [absent for absent in records if identity.passes_for(absent.identity, known)]
    if not matches:
        raise Refused(retentionreasons.not_absent(name))
    if len(matches) > 1:
        record_ids = [absent.standing.record for absent in matches]
        raise Refused(retentionreasons.several_absent(name, record_ids))
    (absent,) = matches

    described = describe.record(None, absent.identity, absent.standing)
    output.paragraph(plan_in_words(order, described), "  ")
    _confirm(yes)
    order = replace(order, versions=frozenset([absent.standing.version]))
    orders.forget(settings, shown, absent, order)
    click.echo(f"the record {absent.standing.record} is dropped")


def _confirmed_order(shown: HostFacts, address: str, order: Order, yes: bool) -> Order:
    """Shows the plan and asks. The order that is returned applies only to what the person saw."""
    statuses = [shown.state.status(device) for device in orders.targets(shown, address, order)]
    for status in statuses:
        described = describe.device(status, shown.models) | describe.data(status.standing)
        output.paragraph(plan_in_words(order, described), "  ")
    _confirm(yes)
    versions = frozenset(status.standing.version for status in statuses if status.standing)
    serial = shown.state.inventory.devices[address].serial or None
    return replace(order, versions=versions, serial=serial)


def _confirm(yes: bool) -> None:
    """Asks the person, unless --yes was given. A "no" ends the command."""
    if not yes:
        click.confirm("Go ahead?", abort=True, err=True)
