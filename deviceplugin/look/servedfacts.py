"""The facts that a command would find, made from what `serve` knows, for its report and metrics."""

import time

from msgspec.structs import replace

from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.core.state.nodestate import NodeState
from deviceplugin.host.devices import details
from deviceplugin.look import survey
from deviceplugin.look.observations import Observations
from deviceplugin.look.settings import Settings

_DETAILS_SECONDS = 300


class ServedFacts:
    """Keeps the devices' details for a while, since they cost a dozen reads for each device."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._detailed: HostFacts | None = None
        self._detailed_host: Inventory | None = None
        self._expires = 0.0

    def of(self, seen: Observations, state: NodeState) -> HostFacts:
        scan = survey.of(self._settings, seen, state, state.vanished())
        is_current = self._detailed_host is state.inventory and time.monotonic() < self._expires
        if not (self._detailed and is_current):
            self._detailed = details.add_to(self._settings.machine, self._with_usb(state), scan)
            self._detailed_host = state.inventory
            self._expires = time.monotonic() + _DETAILS_SECONDS
        detailed_state = replace(state, inventory=self._detailed.state.inventory)
        return replace(self._detailed, state=detailed_state, scan=scan)

    def _with_usb(self, state: NodeState) -> NodeState:
        """The state with the USB devices, if a selector may mean one and `serve` has read none.

        It reads them only for a USB resource. A selector by `serial` or `path` alone makes no such
        resource, and that is a mistake which `doctor` points out.
        """
        host, config = state.inventory, state.config
        may_mean_one = config.selects_by("serial") or config.selects_by("path")
        if not may_mean_one or any(device.usb for device in host.devices.values()):
            return state
        from deviceplugin.host.devices import usb

        machine = self._settings.machine
        plugged_in = usb.read(machine, usb.ports(machine), pci=host.devices, last={})
        return replace(state, inventory=replace(host, devices={**host.devices, **plugged_in}))
