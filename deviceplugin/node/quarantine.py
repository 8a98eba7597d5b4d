"""Takes a device out of service, or puts it back. `serve` follows the file."""

import logging
import time

from deviceplugin.core import reasons
from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.core.resources import Config
from deviceplugin.host import inventory, state
from deviceplugin.host.paths import Paths

log = logging.getLogger(__name__)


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


def read(paths: Paths, known: state.Quarantine | None) -> tuple[state.Quarantine, Reason | None]:
    """Only `--clear` ends a quarantine, so one that was lost with its file is written again."""
    stored, problem = state.recover(paths, state.Quarantine)
    if not known or (whole := _with_lost(stored, known)) == stored:
        return stored, problem
    try:
        with state.editing(paths, state.Quarantine) as stored:
            state.save(paths, whole := _with_lost(stored, known))
    except Refused as refusal:
        return whole, refusal.reasons[0]
    log.warning("the quarantine file was missing or behind, and has been written again")
    return whole, None


def _with_lost(stored: state.Quarantine, known: state.Quarantine) -> state.Quarantine:
    cleared = {**known.cleared, **stored.cleared}
    lost = {i: why for i, why in known.devices.items() if cleared.get(i) == known.cleared.get(i)}
    return state.Quarantine({**lost, **stored.devices}, cleared)
