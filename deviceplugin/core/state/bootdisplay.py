"""The boot display: the card with the host's console, which the host keeps until told otherwise.

Many a small host has no other GPU, and no shell. So every command gives the same remedy, which is a
piece of configuration that can be pasted.
"""

import json

from deviceplugin.core.devices.device import Device
from deviceplugin.core.reasons import Cause, Reason, run
from deviceplugin.core.selection.resources import Config, Preparation, default_name
from deviceplugin.core.state.nodestate import NodeState


def why_kept(display: Device, state: NodeState) -> Reason | None:
    """Why the host keeps its boot display. None if an `allowBootDisplay` names the card."""
    if _is_allowed(display, state.config):
        return None
    problem = f"{display.id} is the boot display: on vfio-pci the host loses its console"
    if state.config.serve_all and display.vfio:
        remedy = "to have a console, make another card primary in the firmware"
    else:
        remedy = f"if the host can do without a console, {_remedy_that_allows(display, state)}"
    return Reason(Cause.IN_USE, problem, remedy)


def _is_allowed(display: Device, config: Config) -> bool:
    declared = (resource.prepare for resource in config.resources if resource.prepare)
    return any(display.id in preparation.allow_boot_display for preparation in declared)


def _remedy_that_allows(display: Device, state: NodeState) -> str:
    """What to write, and where. A resource that selects only the card's audio takes the GPU too."""
    if state.config.serve_all:  # there is no configuration to write the key in
        return run(f"bind --force {display.id}")
    members = display, *state.inventory.members(display)
    resource = next(filter(None, map(state.config.resource_for, members)), None)
    declared = resource.prepare if resource else None
    addresses = sorted({display.id, *(declared.allow_boot_display if declared else ())})
    key = f"allowBootDisplay: {json.dumps(addresses)}"
    if not resource:
        selector = f'{{address: "{display.id}", id: "{display.pci_id}"}}'
        entry = f"{{name: {default_name(display)}, selectors: [{selector}], prepare: {{{key}}}}}"
        return f"add `{entry}` to `resources`, with `prepare.watch: true` in the chart"
    if not declared:
        return (
            f"write `prepare: {{{key}}}` in the resource {resource.name}, "
            "with `prepare.watch: true` in the chart"
        )
    if declared == Preparation():  # which is written `prepare: true`, and so has no keys to add to
        return f"write `prepare: {{{key}}}` in the resource {resource.name}"
    return f"write `{key}` under `prepare` in the resource {resource.name}"
