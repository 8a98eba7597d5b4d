"""What depends on a USB controller, and so keeps it on the host's driver.

A controller that goes to VFIO takes all of its USB devices along. Those may be off the bus for a
moment, as while one restarts with new firmware. A passing state frees nothing, so a device that a
pod has, or that `serve` advertises, counts even while its port is empty.
"""

from collections.abc import Iterator, Mapping

from deviceplugin.core.devices import usbreasons
from deviceplugin.core.devices.device import Device
from deviceplugin.core.handoff import holderreasons
from deviceplugin.core.reasons import Reason
from deviceplugin.core.state.nodestate import NodeState


def why_needed(
    controller: Device, state: NodeState, vanished: Mapping[str, str]
) -> Iterator[Reason]:
    """Each USB device behind the controller that a resource selects, or that the host uses.

    `vanished` has the devices that `serve` advertises and that are gone, with their resources.
    """
    for plugged in state.inventory.behind_controller(controller.id):
        assert plugged.usb
        if resource := state.config.resource_for(plugged):
            yield usbreasons.selected_behind(controller, plugged.id, resource.name)
        elif plugged.usb.host_use:
            yield usbreasons.used_behind(controller, plugged.id, plugged.usb.host_use)
        elif plugged.usb.is_keyboard:
            yield usbreasons.used_behind(controller, plugged.id, usbreasons.KEYBOARD)
    for port, name in vanished.items():
        if name in state.pools and _is_empty_port_of(controller, port, state):
            yield usbreasons.expected_behind(controller, port, name)


def why_empty_ports_are_held(controller: Device, state: NodeState) -> Iterator[Reason]:
    """Each pod that has a device of this controller, which is off the bus just now."""
    for owner in state.usage.owners:
        for port in owner.given:
            if _is_empty_port_of(controller, port, state):
                yield holderreasons.owned(port, owner)
    for port, pod in state.usage.granted_to.items():
        if _is_empty_port_of(controller, port, state):
            yield holderreasons.granted(port, pod)


def _is_empty_port_of(controller: Device, device_id: str, state: NodeState) -> bool:
    host = state.inventory
    return device_id not in host.devices and host.controller_of(device_id) == controller.id
