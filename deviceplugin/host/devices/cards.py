"""Reads devices card by card, so that a card which hangs costs no other.

A card is a PCI function with the VFs and mediated devices that are made of it. They share a driver,
and so the lock that hangs. Each card is read in two steps, each under its own `deadlines`:

1. What the kernel knows by itself (`sysfs`): the IDs, the links and the error counts.
2. What it has to ask the driver or the hardware (`driveranswers`), such as a vGPU's type.

A device that cannot be read has not left. It keeps what is known of it, and gets a `problem`.
"""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from deviceplugin.core.devices.device import Device
from deviceplugin.host.devices.driveranswers import DriverAnswers
from deviceplugin.host.devices.sysfs import Reader
from deviceplugin.host.io import deadlines
from deviceplugin.host.io.failures import ReadFailed

_NO_ANSWER = f"a read of it has taken over {deadlines.DEVICE_SECONDS} s"


def read(
    reader: Reader,
    answers: DriverAnswers,
    device_ids: Collection[str],
    known: Mapping[str, Device],
    hung: Collection[str] = (),
) -> dict[str, Device]:
    """The devices, in the same order. A mediated device has to follow its parent, or be `known`.

    `known` has the devices as they were last read. The drivers of `hung` cards are not asked.
    """
    cards = {i: reader.card_of(i) for i in device_ids}
    parents: dict[str, Device] = {}

    def from_kernel(device_id: str) -> Device:
        if ":" not in device_id:
            return reader.mdev(device_id, lambda i: parents.get(i) or known.get(i))
        parents[device_id] = reader.pci(device_id)
        return parents[device_id]

    def from_driver(device_id: str) -> Device:
        try:
            return answers.add_to(begun[device_id], known.get(device_id))
        except ReadFailed as error:
            return replace(begun[device_id], problem=str(error))

    begun = deadlines.KERNEL.each(from_kernel, cards)
    to_ask = {i: cards[i] for i, d in begun.items() if not d.problem and cards[i] not in hung}
    whole = deadlines.DRIVERS.each(from_driver, to_ask)

    devices = {}
    for device_id, card in cards.items():
        device = whole.get(device_id) or begun.get(device_id)
        if not device:
            device = unresponsive(reader.links_only(device_id, _NO_ANSWER), card)
        elif card in hung or (device_id in to_ask and device_id not in whole):
            device = unresponsive(device, card)
        devices[device_id] = _as_last_read(device, known) if device.problem else device
    return devices


def unresponsive(device: Device, card: str) -> Device:
    return replace(device, problem=_NO_ANSWER, unresponsive=card)


def _as_last_read(now: Device, known: Mapping[str, Device]) -> Device:
    """Completes a device that could not be read whole, if it is still the one that we knew."""
    was = known.get(now.id)
    if not was or not was.is_described:
        return now
    if (was.inode, was.driver, was.group) != (now.inode, now.driver, now.group):
        return now
    errors = now.fatal_errors if now.is_described else was.fatal_errors
    return replace(
        was, cdev=now.cdev, fatal_errors=errors, problem=now.problem, unresponsive=now.unresponsive
    )
