"""Serial numbers, as far as they show without waking or opening a device."""

import struct

from deviceplugin.host.io import driverreads
from deviceplugin.host.io.failures import check_failure
from deviceplugin.host.io.files import attribute, entries

_FIRST_CAPABILITY, _DEVICE_SERIAL_NUMBER, CONFIG_BYTES = 0x100, 3, 4096
_POWERED = ("D0", "D3hot")


def of_drive(directory: str) -> str | None:
    """The nvme driver shows it some time after it has taken the drive."""
    found = (attribute(f"{directory}/nvme/{name}/serial") for name in entries(f"{directory}/nvme"))
    return next(filter(None, found), None)


def of_card(directory: str, *, from_config: bool) -> str | None:
    """Only newer kernels have `serial_number`. Reading `config` would wake a sleeping card."""
    state = attribute(f"{directory}/power_state")
    if state in _POWERED and (shown := driverreads.attribute(f"{directory}/serial_number")):
        return _meaningful(shown.lower())
    if from_config and state == "D0":
        try:
            return in_config(driverreads.read_bytes(f"{directory}/config", CONFIG_BYTES))
        except OSError as error:
            check_failure(error)
    return None


def in_config(config: bytes) -> str | None:
    """Empty if the card has none. Without privilege, the kernel shows only the first 64 bytes."""
    if len(config) < _FIRST_CAPABILITY or config[:4] == b"\xff" * 4:
        return None
    at, seen = _FIRST_CAPABILITY, set()
    while _FIRST_CAPABILITY <= at <= len(config) - 12 and at not in seen:
        seen.add(at)
        kind, following = struct.unpack_from("<HH", config, at)
        if kind == _DEVICE_SERIAL_NUMBER:
            return _meaningful(config[at + 4 : at + 12][::-1].hex("-"))
        at = following >> 4 & 0xFFC
    return ""


def _meaningful(serial: str) -> str:
    return "" if set(serial) in ({"0", "-"}, {"f", "-"}) else serial
