"""Serial numbers, as far as they show without waking or opening a device."""

from deviceplugin.host.io import driverreads
from deviceplugin.host.io.failures import check_failure
from deviceplugin.host.io.files import attribute, entries

CONFIG_BYTES = 4096
"""The size of a PCI Express function's configuration space."""
_POWERED = ("D0", "D3hot")

# The layouts are those of the PCI Express Base Specification. All fields are little-endian.
_VENDOR_AND_DEVICE_ID = slice(0x00, 0x04)
_NO_RESPONSE = b"\xff\xff\xff\xff"

# The Extended Capabilities are a linked list. Each begins with a header of 32 bits.
_FIRST_EXTENDED_CAPABILITY = 0x100
_HEADER = slice(0x00, 0x04)
_CAPABILITY_ID_MASK = 0xFFFF  # bits 15:0
_NEXT_CAPABILITY_OFFSET_SHIFT = 20  # bits 31:20
_NEXT_CAPABILITY_OFFSET_MASK = 0xFFC  # the lowest two bits of the offset are reserved

# The Device Serial Number Extended Capability.
_DEVICE_SERIAL_NUMBER_ID = 0x0003
_DEVICE_SERIAL_NUMBER_BYTES = 12
_SERIAL_NUMBER_REGISTER = slice(0x04, 0x0C)


def of_drive(directory: str) -> str | None:
    """An NVMe drive's own serial. The nvme driver shows it some time after it takes the drive."""
    for controller in entries(f"{directory}/nvme"):
        if serial := attribute(f"{directory}/nvme/{controller}/serial"):
            return serial
    return None


def of_card(directory: str, *, from_config: bool) -> str | None:
    """A card's PCIe serial. Empty if the card has none, and None if that cannot be told just now.

    Only newer kernels have `serial_number`. `from_config` allows a search of the configuration
    space in its place, though only while the card is awake, since that read would wake it.
    """
    state = attribute(f"{directory}/power_state")
    if state in _POWERED and (shown := driverreads.attribute(f"{directory}/serial_number")):
        return _unless_placeholder(shown.lower())
    if from_config and state == "D0":
        try:
            return in_config(driverreads.read_bytes(f"{directory}/config", CONFIG_BYTES))
        except OSError as error:
            check_failure(error)
    return None


def in_config(config: bytes) -> str | None:
    """The serial in a configuration space. Empty if the card has none, and None if we cannot tell.

    We cannot tell if the card does not respond, or if we lack the privilege: the kernel then shows
    only the first 64 bytes.
    """
    if len(config) < _FIRST_EXTENDED_CAPABILITY or config[_VENDOR_AND_DEVICE_ID] == _NO_RESPONSE:
        return None
    offset = _FIRST_EXTENDED_CAPABILITY
    last_possible = len(config) - _DEVICE_SERIAL_NUMBER_BYTES
    visited = set()  # a faulty card's list can run in a circle
    while _FIRST_EXTENDED_CAPABILITY <= offset <= last_possible and offset not in visited:
        visited.add(offset)
        capability = config[offset : offset + _DEVICE_SERIAL_NUMBER_BYTES]
        header = int.from_bytes(capability[_HEADER], "little")
        if header & _CAPABILITY_ID_MASK == _DEVICE_SERIAL_NUMBER_ID:
            highest_byte_first = bytes(reversed(capability[_SERIAL_NUMBER_REGISTER]))
            return _unless_placeholder(highest_byte_first.hex("-"))
        offset = (header >> _NEXT_CAPABILITY_OFFSET_SHIFT) & _NEXT_CAPABILITY_OFFSET_MASK
    return ""


def _unless_placeholder(serial: str) -> str:
    """The serial, or an empty one if its bits are all zeros or all ones, which names no card."""
    return "" if set(serial) in ({"0", "-"}, {"f", "-"}) else serial
