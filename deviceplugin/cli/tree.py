"""`list --tree`: what is near what, and what travels together."""

from collections.abc import Mapping, Sequence

import click

from deviceplugin.cli import output
from deviceplugin.core.names import address_order, printable
from deviceplugin.core.state.nodestate import DeviceStatus, NodeState

_Branches = dict[str, "_Branches"]


def draw(
    state: NodeState, statuses: Sequence[DeviceStatus], models: Mapping[str, str | None]
) -> None:
    inventory = state.inventory
    by_node: dict[int | None, _Branches] = {}
    for status in statuses:
        for device in inventory.members(status.device):
            branches = by_node.setdefault(device.numa_node, {})
            for step in (*device.upstream, device.id):
                branches = branches.setdefault(step, {})

    def label(step: str) -> str:
        if not (device := inventory.devices.get(step)):
            return step
        group = (
            "USB" if device.usb else "no group" if device.group is None else f"group {device.group}"
        )
        if device.is_bridge:
            return f"{step}  {group}  bridge"
        status = state.status(device)
        word = status.reason.cause if status.reason else status.state
        return f"{step}  {group}  {word}  {models[step] or device.model or ''}"

    def walk(branches: _Branches, indent: str) -> None:
        for index, step in enumerate(sorted(branches, key=address_order), 1):
            last = index == len(branches)
            line = printable(f"{indent}{'`- ' if last else '|- '}{label(step)}")
            click.echo(line[: output.width()].rstrip())
            walk(branches[step], indent + ("   " if last else "|  "))

    for node in sorted(by_node, key=lambda node: (node is None, node)):
        click.echo("NUMA node unknown" if node is None else f"NUMA node {node}")
        walk(by_node[node], "")
