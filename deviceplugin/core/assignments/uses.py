"""What a resource makes of a card. Its `prepare` keys already say that."""

from enum import Enum, auto

from msgspec import Struct

from deviceplugin.core.devices.device import Device
from deviceplugin.core.selection.resources import Resource
from deviceplugin.core.selection.selectors import wants_mdev


class UseKind(Enum):
    """The four ways to use a card."""

    WHOLE = auto()
    VFS = auto()
    MDEVS = auto()
    VGPUS = auto()


class Use(Struct, frozen=True):
    """One resource's use of one card."""

    kind: UseKind
    vfs: int | None = None
    """How many VFs `prepare.vfs` gives the card, if it names the card."""
    type_name: str | None = None
    """The type of the mediated devices, or the profile of the vGPUs."""
    per_card: int | None = None
    """How many of those are made. None for as many as fit."""
    driver: str | None = None
    """The VFIO driver, if the resource chooses one."""

    def __str__(self) -> str:
        """The use in words. A trial is stored under this text, so it has all that makes a use."""
        on_driver = f" on {self.driver}" if self.driver else ""
        if self.kind is UseKind.WHOLE:
            return f"the whole card{on_driver}"
        if self.kind is UseKind.VFS:
            return f"{self.vfs} VFs{on_driver}"
        count = "" if self.per_card is None else f"{self.per_card} "
        what = "mdevs" if self.kind is UseKind.MDEVS else "vGPUs"
        on_vfs = f" on {self.vfs} VFs" if self.vfs else ""
        return f"{count}{what} of {self.type_name}{on_vfs}"

    @property
    def declared_devices(self) -> int | None:
        """How many devices the configuration promises. None where only the card can tell."""
        if self.kind is UseKind.WHOLE:
            return 1
        return self.vfs if self.kind is UseKind.VFS else self.per_card


def use_of(resource: Resource, card: Device) -> Use | None:
    """What `prepare` would make of the card for this resource. None if it does not name it."""
    prepare = resource.prepare
    if not prepare or card.parent or card.is_bridge or card.usb:
        return None
    vfs = prepare.vfs.get(card.id, prepare.vfs.get(card.path or ""))
    if prepare.create:
        if not resource.creates_on(card):
            return None
        kind = UseKind.MDEVS if any(map(wants_mdev, resource.selectors)) else UseKind.VGPUS
        return Use(kind, vfs, min(resource.types), prepare.create.per_card)
    if any(prepare.vfs.values()):
        is_named = vfs and resource.excludes(card) is False
        return Use(UseKind.VFS, vfs, driver=prepare.driver) if is_named else None
    return Use(UseKind.WHOLE, driver=prepare.driver) if resource.selects(card) else None
