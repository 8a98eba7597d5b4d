"""Which device a record is about: by serial where there is one, and always by place."""

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core.devices import Device, Inventory


class Identity(Struct, frozen=True, omit_defaults=True):
    place: str
    model: str | None = None
    serial: str | None = None
    """Its PF's, for a VF. The model says where it is from, so only like ones are compared."""

    @property
    def function(self) -> str:
        """The functions of one card, and their VFs, all show one serial."""
        return "usb" if "/usb" in self.place else self.place.rpartition(".")[2]

    @property
    def is_vf(self) -> bool:
        return "/virtfn" in self.place


def of(device: Device, host: Inventory) -> Identity:
    card = None if device.mdev else host.devices.get(device.parent or device.id)
    serial = card.serial if card and len(_showing(card, host)) == 1 else None
    return Identity(device.path or device.id, device.model, serial)


def _showing(card: Device, host: Inventory) -> list[Device]:
    """Cheap cards share one number, which then identifies none of them."""
    alike = host.by_serial.get(card.serial or "", ())
    return [d for d in alike if d.model == card.model and (d.usb or d.id[-1] == card.id[-1])]


def by_serial(known: Identity, host: Inventory) -> Device | None:
    for card in host.by_serial.get(known.serial or "", ()):
        for device in host.children(card.id) if known.is_vf else [card]:
            now = of(device, host)
            if (now.serial, now.model, now.function) == (known.serial, known.model, known.function):
                return device
    return None


def find(known: Identity, host: Inventory) -> Device | None:
    """The device itself, or else whatever is in its place."""
    return by_serial(known, host) or host.by_place.get(known.place)


def is_another(known: Identity, now: Identity) -> bool:
    """Whether they are seen to differ. If not, they may still be two."""
    both = known.serial and now.serial
    return bool(now.model and known.model != now.model) or bool(both and known.serial != now.serial)


def renewed(known: Identity, device: Device, host: Inventory) -> Identity:
    """With all that the device now shows, unless it is another."""
    now = of(device, host)
    if is_another(known, now) or device.problem:
        return known
    return replace(now, serial=now.serial or known.serial)
