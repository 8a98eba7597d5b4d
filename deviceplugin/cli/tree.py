"""`list --tree`: draws the PCIe tree, to show which devices share a bridge or an IOMMU group."""

from collections.abc import Iterator, Mapping, Sequence

import click

from deviceplugin.cli import output, tables
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.names import address_order, printable
from deviceplugin.core.state.nodestate import DeviceStatus, NodeState

_MIN_MODEL = 8
"""A model that has less room than this is left out."""
_Branches = dict[str, "_Branches"]
"""What hangs directly on one point of the tree, by ID, each with what hangs on it in turn."""


def draw(
    state: NodeState, statuses: Sequence[DeviceStatus], models: Mapping[str, str | None]
) -> None:
    """Prints a tree for each NUMA node, with these devices and the other members of their units."""
    trees = _trees_by_numa_node(state.inventory, statuses)
    unknown_last = sorted(trees, key=lambda numa_node: (numa_node is None, numa_node))
    for numa_node in unknown_last:
        click.echo("NUMA node unknown" if numa_node is None else f"NUMA node {numa_node}")
        for prefix, device_id in _walk(trees[numa_node], indent=""):
            details, model = _description(device_id, state, models)
            for line in _lines(prefix, device_id, details, printable(model)):
                click.echo(line.rstrip())


def _lines(prefix: str, device_id: str, details: str, model: str) -> list[str]:
    """A device's line. Only the model is ever cut, and details that do not fit go underneath."""
    lines = [f"{prefix}{device_id}  {details}"]
    if output.is_wide():
        return [f"{lines[0]}  {model}"]
    if len(lines[0]) > output.width():
        under_prefix = prefix.replace("|- ", "|  ").replace("`- ", "   ")
        lines = [prefix + device_id, f"{under_prefix}  {details}"]
    room = output.width() - len(lines[-1]) - len("  ")
    if room >= min(len(model), _MIN_MODEL):
        lines[-1] += f"  {tables.shortened(model, room)}"
    return lines


def _trees_by_numa_node(
    inventory: Inventory, statuses: Sequence[DeviceStatus]
) -> dict[int | None, _Branches]:
    trees: dict[int | None, _Branches] = {}
    for status in statuses:
        for device in inventory.members(status.device):
            branches = trees.setdefault(device.numa_node, {})
            for device_id in (*device.upstream, *_hubs_above(device), device.id):
                branches = branches.setdefault(device_id, {})
    return trees


def _hubs_above(device: Device) -> list[str]:
    """The ports of the hubs on the way to a USB device: `1-2` and `1-2.3` for `1-2.3.4`."""
    steps = device.id.split(".") if device.usb else []
    return [".".join(steps[:count]) for count in range(1, len(steps))]


def _walk(branches: _Branches, indent: str) -> Iterator[tuple[str, str]]:
    """Yields each line of a tree from the top, as the drawing at its start and the ID after it."""
    device_ids = sorted(branches, key=address_order)
    for device_id in device_ids:
        is_last = device_id == device_ids[-1]
        yield indent + ("`- " if is_last else "|- "), device_id
        yield from _walk(branches[device_id], indent + ("   " if is_last else "|  "))


def _description(
    device_id: str, state: NodeState, models: Mapping[str, str | None]
) -> tuple[str, str]:
    """What follows a device's ID: its unit with its condition, and its model."""
    device = state.inventory.devices.get(device_id)
    if not device:  # such as a root complex
        return "", ""
    if device.is_bridge:
        return f"{_unit_label(device)}  bridge", ""
    if device.usb and device.usb.is_hub:
        return "USB  hub", ""
    status = state.status(device)
    condition = status.reason.cause if status.reason else status.state
    return f"{_unit_label(device)}  {condition}", models[device_id] or device.model or ""


def _unit_label(device: Device) -> str:
    if device.usb:
        return "USB"
    return "no group" if device.group is None else f"group {device.group}"
