"""`list`: shows the devices as tables. `status` divides its own into the same sections."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import click

from deviceplugin.cli import options, output, tree
from deviceplugin.core.devices.device import Device
from deviceplugin.core.selection.resources import Api, Resource
from deviceplugin.core.state.nodestate import DeviceStatus
from deviceplugin.doctor import describe, remedies
from deviceplugin.look.settings import Settings


@click.command("list")
@options.host(snapshots=True)
@options.option("--all", "everything", is_flag=True, help="Every device, bridges included.")
@options.option("--tree", "as_tree", is_flag=True, help="Draw the PCIe tree, by NUMA node.")
@options.output()
def list_devices(settings: Settings, everything: bool, as_tree: bool, output_format: str) -> None:
    """Show the devices, and why a pod could not get one.

    \b
    Example:
      vfio-device-plugin list --all --tree
    """
    host = options.look(settings)
    statuses = remedies.with_absent(host, everything=everything)
    if output_format == "json":
        output.as_json({"devices": [describe.device(status, host.models) for status in statuses]})
    elif as_tree:
        present = host.state.inventory.devices
        tree.draw(host.state, [each for each in statuses if each.device.id in present], host.models)
        for status in statuses:
            if status.device.id not in present:
                output.paragraph(status.reason, "Absent: ")
    else:
        print_sections(statuses, lambda section: _print_table(section, host.models))
    if not statuses:
        output.paragraph(f"No devices: {remedies.why_empty(host)}.", err=output_format == "json")


class _SectionKey(NamedTuple):
    """What the devices of one section have in common. The sections are sorted by these fields."""

    is_unadvertised: bool
    title: str
    is_mdev: bool
    is_usb: bool


def print_sections(
    statuses: Sequence[DeviceStatus], print_table: Callable[[Sequence[DeviceStatus]], None]
) -> None:
    """Divides the devices into sections, and prints the title and the table of each.

    There is a section for each resource and kind of device, since a UUID needs a wider column than
    an address.
    """
    sections: dict[_SectionKey, list[DeviceStatus]] = {}
    for status in statuses:
        key = _SectionKey(
            is_unadvertised=not status.resource,
            title=_title(status.resource),
            is_mdev=bool(status.device.mdev),
            is_usb=bool(status.device.usb),
        )
        sections.setdefault(key, []).append(status)
    for index, key in enumerate(sorted(sections)):
        if index > 0:
            click.echo()
        click.echo(key.title)
        print_table(sections[key])


def _title(resource: Resource | None) -> str:
    if not resource:
        return "Not advertised"
    return f"{resource.name} (DRA)" if resource.api is Api.DRA else resource.name


def _print_table(section: Sequence[DeviceStatus], models: Mapping[str, str | None]) -> None:
    headers = _headers([status.device for status in section])
    rows = []
    for status in section:
        cells = _cells(status, models)
        rows.append([cells[header] for header in headers])
    output.table(headers, rows, [status.reasons for status in section], cut=True)


def _headers(devices: Sequence[Device]) -> list[str]:
    """The columns for these devices, which are all of one kind."""
    if devices[0].usb:
        headers = ["PORT", "USB ID", "NUMA", "OK"]
    elif devices[0].mdev:
        headers = ["DEVICE", "GROUP", "NUMA", "OK"]
    else:
        headers = ["DEVICE", "PCI ID", "GROUP", "NUMA", "DRIVER", "OK"]
    if any(device.serial for device in devices):
        headers.append("SERIAL")
    return [*headers, "NAME"]  # the last column is the one that is cut to fit


def _cells(status: DeviceStatus, models: Mapping[str, str | None]) -> dict[str, object]:
    """What a device shows under each header that a table can have."""
    device = status.device
    return {
        "DEVICE": device.id,
        "PORT": device.id,
        "PCI ID": device.pci_id,
        "USB ID": device.usb_id,
        "GROUP": device.group,
        "NUMA": device.numa_node,
        "DRIVER": device.driver,
        "OK": "no" if status.reason else "yes",
        "SERIAL": device.serial or None,
        "NAME": models.get(device.id),
    }
