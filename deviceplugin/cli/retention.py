"""`retain` and `release`."""

from collections.abc import Callable
from typing import Any

import click
from msgspec.structs import replace

from deviceplugin.cli import options, output
from deviceplugin.core import names
from deviceplugin.core.hostfacts import HostFacts
from deviceplugin.core.retention import Action, Order
from deviceplugin.doctor import describe
from deviceplugin.node import facts, orders
from deviceplugin.node.settings import Settings

_address = click.argument(
    "address", callback=options.device_id, shell_complete=options.complete_address
)
yes: Callable[[Any], Any] = options.consent("-y", "--yes", help="Do not ask.")
for_namespace: Callable[[Any], Any] = click.option(
    "--for", "tenant", required=True, type=names.parse_namespace, metavar="NAMESPACE", help="Whose."
)


def how(command: Callable[..., Any]) -> Callable[..., Any]:
    erase = options.consent("--erase", help="Erase and check the NVMe drive first.")
    return erase(
        options.consent("--keep-data", help="The next VM can read what is on it.")(command)
    )


def release_action(erase: bool, keep_data: bool) -> Action:
    if erase == keep_data:
        raise click.UsageError("give either --erase or --keep-data")
    return Action.ERASE if erase else Action.KEEP_DATA


def plan(order: Order, described: dict[str, Any]) -> str:
    facts = filter(None, (described.get("serial"), describe.who(described)))
    outcome = {
        Action.RETAIN: f"goes to {order.namespace}, with all that is on it",
        Action.KEEP_DATA: "is freed, and any pod can then read what is on it",
        Action.ERASE: "is erased, which cannot be undone, and then freed",
    }[order.action]
    return f"{described['id']} ({', '.join(facts) or 'not retained'}) {outcome}"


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
@_address
@how
@yes
@options.host(snapshots=False)
def release(settings: Settings, address: str, erase: bool, keep_data: bool, yes: bool) -> None:
    """Free a retained device for any namespace.

    \b
    Example:
      vfio-device-plugin release 0000:82:00.0 --erase
    """
    order = Order(release_action(erase, keep_data), settings.user)
    if keep_data:
        _record(settings, address, order, yes)
        click.echo(f"{address} is free")
        return
    from deviceplugin.provision import erase as erasing

    order = _agreed(erasing.with_serial(settings, address), address, order, yes)
    method = erasing.on_order(settings, address, order, output.paragraph)
    click.echo(f"{address} has been erased by {method}, and is free")


def _record(settings: Settings, address: str, order: Order, yes: bool) -> None:
    order = _agreed(facts.look(settings, as_served=True), address, order, yes)
    with orders.locked(settings, address) as now:
        orders.record(settings, now, address, order)


def _agreed(now: HostFacts, address: str, order: Order, yes: bool) -> Order:
    """It then applies only to the state that the person has seen."""
    devices = orders.targets(now, address, order)
    for device in devices:
        output.paragraph(plan(order, describe.device(now.state.status(device), now.models)), "  ")
    if not yes:
        click.confirm("Go ahead?", abort=True, err=True)
    serial = now.state.inventory.devices[address].serial or None
    return replace(order, seen=now.state.usage.data_as_of, serial=serial)
