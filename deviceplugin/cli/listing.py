"""`list`."""

from collections.abc import Mapping, Sequence

import click

from deviceplugin.cli import options, output, tree
from deviceplugin.core.selection.resources import Api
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
    seen = options.look(settings)
    statuses, models = remedies.statuses(seen, everything=everything), seen.models
    if output_format == "json":
        output.as_json({"devices": [describe.device(each, models) for each in statuses]})
    elif as_tree:
        tree.draw(seen.state, statuses, models)
    else:
        _tables(statuses, models)
    if not statuses:
        output.paragraph(f"No devices: {remedies.why_empty(seen)}.", err=output_format == "json")


def sections(statuses: Sequence[DeviceStatus]) -> list[tuple[str, list[DeviceStatus]]]:
    """By resource, and by kind, since a UUID needs a wider column than an address."""
    grouped: dict[tuple[bool, str, bool, bool], list[DeviceStatus]] = {}
    for each in statuses:
        title = each.resource.name if each.resource else "Not advertised"
        if each.resource and each.resource.api is Api.DRA:
            title += " (DRA)"
        kind = bool(each.device.mdev), bool(each.device.usb)
        grouped.setdefault((not each.resource, title, *kind), []).append(each)
    return [(key[1], grouped[key]) for key in sorted(grouped)]


def _tables(statuses: Sequence[DeviceStatus], models: Mapping[str, str | None]) -> None:
    for index, (title, members) in enumerate(sections(statuses)):
        click.echo("\n" * bool(index) + title)
        columns: dict[str, list[object]] = {
            "DEVICE": [each.device.id for each in members],
            "PCI ID": [each.device.pci_id for each in members],
            "GROUP": [each.device.group for each in members],
            "NUMA": [each.device.numa_node for each in members],
            "DRIVER": [each.device.driver for each in members],
            "OK": ["no" if each.reason else "yes" for each in members],
            "NAME": [models[each.device.id] for each in members],
        }
        if members[0].device.mdev:
            del columns["PCI ID"], columns["DRIVER"]
        if members[0].device.usb:
            kept = {key: columns[key] for key in ("NUMA", "OK", "NAME")}
            columns = {
                "PORT": columns["DEVICE"],
                "USB ID": [s.device.usb_id for s in members],
                **kept,
            }
        if any(each.device.serial for each in members):
            name = columns.pop("NAME")
            columns |= {"SERIAL": [each.device.serial or None for each in members], "NAME": name}
        rows = list(zip(*columns.values(), strict=True))
        output.table(list(columns), rows, [each.reason for each in members])
