"""Reads devices card by card, so that a card which hangs costs no other.

A card is a PCI function with the VFs and mediated devices that are made of it. They share a driver,
and so the lock that hangs. Each card is read in two steps, each under its own `deadlines`:

1. What the kernel knows by itself (`sysfs`): the IDs, the links and the error counts.
2. What it has to ask the driver or the hardware (`driveranswers`), such as a vGPU's type.

A device that cannot be read has not left. It keeps what is known of it, and gets a `problem`.

`usb` reads its devices in the same two steps, and each of those counts as a card of its own.
"""

from collections.abc import Callable, Collection, Mapping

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
    """Reads these PCI functions and mediated devices, and returns them in the same order.

    `known` has the devices as they were last read. A mediated device has to follow its parent,
    unless that is `known`. The drivers of `hung` cards are not asked.
    """
    functions: dict[str, Device] = {}

    def find_parent(address: str) -> Device | None:
        return functions.get(address) or known.get(address)

    def from_kernel(device_id: str) -> Device:
        if ":" not in device_id:  # a UUID, and no PCI address
            return reader.mdev(device_id, find_parent)
        functions[device_id] = reader.pci(device_id)
        return functions[device_id]

    devices = read_in_two_steps(
        {device_id: reader.card_of(device_id) for device_id in device_ids},
        from_kernel=from_kernel,
        from_driver=answers.add_to,
        without_reading=lambda device_id: reader.links_only(device_id, _NO_ANSWER),
        known=known,
        hung=hung,
    )
    for device_id, device in devices.items():
        if device.problem:
            devices[device_id] = _as_last_read(device, known)
    return devices


def read_in_two_steps(
    cards: Mapping[str, str],
    *,
    from_kernel: Callable[[str], Device | None],
    from_driver: Callable[[Device, Device | None], Device],
    without_reading: Callable[[str], Device],
    known: Mapping[str, Device],
    hung: Collection[str] = (),
) -> dict[str, Device]:
    """Reads each device under its card's deadlines, and marks those that miss one as unresponsive.

    `cards` gives the card of each device ID, and the order of the result.

    - `from_kernel` is step 1. It returns None for a device that has gone, which is left out.
    - `from_driver` is step 2. It gets the result of step 1, and the device as it is `known`. The
      step is skipped if the device has a problem already, or if its card is `hung`.
    - `without_reading` gives what can still be said of a device when step 1 does not return.
    """

    def ask_driver(device_id: str) -> Device:
        device = begun[device_id]
        assert device
        try:
            return from_driver(device, known.get(device_id))
        except ReadFailed as error:
            return replace(device, problem=str(error))

    begun = deadlines.KERNEL.each(from_kernel, cards)
    to_ask = {
        device_id: cards[device_id]
        for device_id, device in begun.items()
        if device and not device.problem and cards[device_id] not in hung
    }
    finished = deadlines.DRIVERS.each(ask_driver, to_ask)

    devices = {}
    for device_id, card in cards.items():
        if device := finished.get(device_id):
            devices[device_id] = device
        elif device_id not in begun:
            devices[device_id] = unresponsive(without_reading(device_id), card)
        elif device := begun[device_id]:  # step 2 was skipped, or has missed its deadline
            has_own_problem = device.problem and card not in hung
            devices[device_id] = device if has_own_problem else unresponsive(device, card)
    return devices


def unresponsive(device: Device, card: str) -> Device:
    """The device, with the problem that a read of its card has missed the deadline."""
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
