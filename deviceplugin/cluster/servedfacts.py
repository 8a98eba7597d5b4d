"""The facts that a command would find, made from what `serve` knows, for the node's report."""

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
            self._detailed = details.add_to(self._settings.machine, state, scan)
            self._detailed_host = state.inventory
            self._expires = time.monotonic() + _DETAILS_SECONDS
        detailed_state = replace(state, inventory=self._detailed.state.inventory)
        return replace(self._detailed, state=detailed_state, scan=scan)
