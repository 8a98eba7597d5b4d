"""Which device a stored record is about.

An address changes when buses are renumbered, so whatever we store about a device names it by an
`Identity`. `compare` is the one place that weighs two of them. Its callers differ only in how much
likeness they ask for: a quarantine applies in doubt, and a record of retention only on proof.
"""

from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory


class Identity(Struct, frozen=True, omit_defaults=True):
    place: str
    """The device's path from the root complex, or its ID if it has none."""
    model: str | None = None
    serial: str | None = None
    """None while it has not been read. A VF has its PF's."""

    @property
    def function(self) -> str:
        """Which function or VF of its card this is. All of those show the card's one serial."""
        return "usb" if self.is_usb else self.place.rpartition(".")[2]

    @property
    def is_usb(self) -> bool:
        return "/usb" in self.place

    @property
    def is_vf(self) -> bool:
        return "/virtfn" in self.place


class Likeness(Enum):
    DIFFERENT = auto()
    """The two are seen to differ, in model or in serial."""
    SAME_MODEL = auto()
    """Nothing tells the two apart, but they are in different places."""
    SAME_PLACE = auto()
    """Nothing tells the two apart, and they are in one place."""
    SAME_SERIAL = auto()


def compare(known: Identity, now: Identity) -> Likeness:
    """A device that cannot be read just now shows no model, and so differs from nothing."""
    if now.model and known.model != now.model:
        return Likeness.DIFFERENT
    if known.serial is not None and now.serial is not None and known.serial != now.serial:
        return Likeness.DIFFERENT
    if known.serial and now.serial and known.function == now.function:
        return Likeness.SAME_SERIAL
    return Likeness.SAME_PLACE if known.place == now.place else Likeness.SAME_MODEL


def passes_for(known: Identity, now: Identity) -> bool:
    """Whether the two count as one device where a serial, or else the place, is good enough."""
    return compare(known, now) in (Likeness.SAME_SERIAL, Likeness.SAME_PLACE)


def as_shown(device: Device) -> Identity:
    """The device's identity with its serial as it was read, even an empty or a shared one."""
    return Identity(device.path or device.id, device.model, device.serial)


def of(device: Device, host: Inventory) -> Identity:
    """The device's identity, with a serial only if no like card of this host shows it too."""
    card = None if device.mdev else host.devices.get(device.parent or device.id)
    serial = card.serial if card and _has_own_serial(card, host) else None
    return replace(as_shown(device), serial=serial)


def _has_own_serial(card: Device, host: Inventory) -> bool:
    own, showing_it = as_shown(card), host.showing(card.serial)
    twins = [d for d in showing_it if compare(own, as_shown(d)) is Likeness.SAME_SERIAL]
    return len(twins) == 1


def find(known: Identity, host: Inventory) -> Device | None:
    """The device that has this serial, or else whatever is in its place, even another device."""
    for card in host.showing(known.serial):
        for device in host.children(card.id) if known.is_vf else [card]:
            if compare(known, of(device, host)) is Likeness.SAME_SERIAL:
                return device
    return host.by_place.get(known.place)


def find_itself(known: Identity, host: Inventory) -> Device | None:
    """As `find`, but not a device that is seen to be another."""
    device = find(known, host)
    return device if device and passes_for(known, of(device, host)) else None


def renewed(known: Identity, device: Device, host: Inventory) -> Identity:
    """The known identity, completed by all that the device now shows, unless it is another."""
    now = of(device, host)
    if compare(known, now) is Likeness.DIFFERENT or device.problem:
        return known
    return replace(now, serial=now.serial or known.serial)
