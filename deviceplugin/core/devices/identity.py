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
    """What we store of a device in order to know it again."""

    place: str
    """The device's path from the root complex, or its ID if it has none."""
    model: str | None = None
    """The vendor and the product, as `vvvv:dddd`."""
    serial: str | None = None
    """The serial, or None while it has not been read. A VF has its PF's."""

    @property
    def function(self) -> str:
        """Which function or VF of its card this is. All of those show the card's one serial."""
        return "usb" if self.is_usb else self.place.rpartition(".")[2]

    @property
    def path(self) -> str | None:
        """The place, unless that is only an ID."""
        return self.place if "/" in self.place else None

    @property
    def is_usb(self) -> bool:
        return "/usb" in self.place

    @property
    def is_vf(self) -> bool:
        return "/virtfn" in self.place


class Likeness(Enum):
    """How much two identities have in common, from least to most."""

    DIFFERENT = auto()
    """The two are seen to differ, in model or in serial."""
    SAME_MODEL = auto()
    """Nothing tells the two apart, but they are in different places."""
    SAME_PLACE = auto()
    """Nothing tells the two apart, and they are in one place."""
    SAME_SERIAL = auto()
    """The two have one serial, and are the same function of that card, wherever it is."""


def compare(known: Identity, now: Identity) -> Likeness:
    """How much a device, as it is `now`, is like one that is `known` from earlier.

    A device that cannot be read just now shows no model, and so differs from nothing.
    """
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
    """Whether the card shows a serial that no other card of its model shows."""
    own = as_shown(card)
    shown = [as_shown(device) for device in host.with_serial(card.serial)]
    alike = [other for other in shown if compare(own, other) is Likeness.SAME_SERIAL]
    return len(alike) == 1  # the card itself


def find(known: Identity, host: Inventory) -> Device | None:
    """The device that has this serial, or else whatever is in its place, even another device."""
    for card in host.with_serial(known.serial):
        candidates = host.children(card.id) if known.is_vf else [card]
        for device in candidates:
            if compare(known, of(device, host)) is Likeness.SAME_SERIAL:
                return device
    return host.by_place.get(known.place)


def find_itself(known: Identity, host: Inventory) -> Device | None:
    """The device that `find` gives, unless it is seen to be another than the known one."""
    device = find(known, host)
    return device if device and passes_for(known, of(device, host)) else None


def renewed(known: Identity, device: Device, host: Inventory) -> Identity:
    """The known identity, completed by all that the device now shows, unless it is another."""
    now = of(device, host)
    if compare(known, now) is Likeness.DIFFERENT or device.problem:
        return known
    return replace(now, serial=now.serial or known.serial)
