"""`list --tree`: draws the PCIe tree, to show which devices share a bridge or an IOMMU group."""

from collections.abc import Iterator, Mapping, Sequence

import click

from deviceplugin.cli import output
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.names import address_order, printable
from deviceplugin.core.state.nodestate import DeviceStatus, NodeState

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
            line = printable(prefix + _label(device_id, state, models))
            click.echo(line[: output.width()].rstrip())


def _trees_by_numa_node(
    inventory: Inventory, statuses: Sequence[DeviceStatus]
) -> dict[int | None, _Branches]:
    trees: dict[int | None, _Branches] = {}
    for status in statuses:
        for device in inventory.members(status.device):
            branches = trees.setdefault(device.numa_node, {})
            for device_id in (*device.upstream, device.id):
                branches = branches.setdefault(device_id, {})
    return trees


def _walk(branches: _Branches, indent: str) -> Iterator[tuple[str, str]]:
    """Yields each line of a tree from the top, as the drawing at its start and the ID after it."""
    device_ids = sorted(branches, key=address_order)
    for device_id in device_ids:
        is_last = device_id == device_ids[-1]
        yield indent + ("`- " if is_last else "|- "), device_id
        yield from _walk(branches[device_id], indent + ("   " if is_last else "|  "))


def _label(device_id: str, state: NodeState, models: Mapping[str, str | None]) -> str:
    device = state.inventory.devices.get(device_id)
    if not device:  # such as a root complex
        return device_id
    if device.is_bridge:
        return f"{device_id}  {_unit_label(device)}  bridge"
    status = state.status(device)
    condition = status.reason.cause if status.reason else status.state
    model = models[device_id] or device.model or ""
    return f"{device_id}  {_unit_label(device)}  {condition}  {model}"


def _unit_label(device: Device) -> str:
    if device.usb:
        return "USB"
    return "no group" if device.group is None else f"group {device.group}"
