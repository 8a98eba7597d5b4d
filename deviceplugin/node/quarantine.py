"""Takes a device out of service, or puts it back. `serve` follows the file."""

import time

from deviceplugin.core import reasons
from deviceplugin.core.reasons import Refused
from deviceplugin.core.resources import Config
from deviceplugin.host import inventory, state
from deviceplugin.host.paths import Paths


def change(paths: Paths, address: str, reason: str | None) -> None:
    """None clears it."""
    with state.editing(paths, state.Quarantine) as stored:
        devices, cleared = dict(stored.devices), dict(stored.cleared)
        if address not in devices and address not in inventory.read(paths, Config()).devices:
            raise Refused(reasons.no_such_device(address))
        if reason is None:
            devices.pop(address, None)
            cleared[address] = time.time()
        else:
            devices[address] = reason
        state.save(paths, state.Quarantine(devices, cleared))
