"""What `prepare` can do to a host, as values."""

from msgspec import Struct

from deviceplugin.core.devices.device import Device
from deviceplugin.core.reasons import Cause, Reason


class Move(Struct, frozen=True):
    device: Device
    driver: str | None
    """The one to end up on; None for no driver."""
    override: str | None = None
    """What `driver_override` holds afterwards."""
    kernel_chooses: bool = False
    giving_back: bool = False

    @property
    def takes(self) -> bool:
        """Whether a pod that had the device would lose it."""
        return self.device.vfio and self.driver != self.device.driver

    def __str__(self) -> str:
        target = "the kernel's choice" if self.kernel_chooses else self.driver or "no driver"
        device = self.device
        return f"{device.id} ({device.pci_id}): {device.driver or 'no driver'} -> {target}"


class Rebinding(Struct, frozen=True):
    moves: tuple[Move, ...]

    def __str__(self) -> str:
        return "\n".join(map(str, self.moves))


class VfChange(Struct, frozen=True):
    parent: str
    before: int
    after: int
    by_script: bool = False
    """NVIDIA's cards get their VFs from a script of its driver, and always all of them."""
    giving_back: bool = False
    kept_off: tuple[int, ...] = ()
    """The indexes of the VFs that must not go to the host's drivers afterwards."""

    def __str__(self) -> str:
        return f"{self.parent}: {self.before} VFs -> {self.after} VFs"


class VfProbe(Struct, frozen=True):
    parent: str

    def __str__(self) -> str:
        return f"{self.parent}: offering its other VFs to the host's drivers"


class Removal(Struct, frozen=True):
    """Of mediated devices, or of the profiles of VFs."""

    devices: tuple[Device, ...]

    def __str__(self) -> str:
        return "\n".join(f"{d.id} ({type_of(d)}): removing it" for d in self.devices)


class CreationPlan(Struct, frozen=True):
    card: str
    parents: tuple[str, ...]
    """The card itself, or its VFs, in the order in which they are filled."""
    mdev_type: str | None
    """The type's directory."""
    profile: tuple[int, str] | None
    count: int | None
    """How many more. None for as many as fit."""

    def __str__(self) -> str:
        kind = self.profile[1] if self.profile else self.mdev_type
        return f"{self.card}: making {self.count or 'as many as fit'} of {kind}"


class Identification(Struct, frozen=True):
    device: Device

    def __str__(self) -> str:
        return f"{self.device.id} ({self.device.pci_id}): reading its serial"


Change = Rebinding | VfChange | VfProbe | Removal | CreationPlan | Identification


class Step(Struct, frozen=True):
    subject: str
    """The device that it is about."""
    change: Change | None = None
    obstacles: tuple[Reason, ...] = ()
    takes: tuple[str, ...] = ()
    """The devices that it takes away from VFIO, and that no new pod must get meanwhile."""

    @property
    def only_waits(self) -> bool:
        passing = Cause.UNIDENTIFIED, Cause.UNRESPONSIVE
        return all(reason.is_about_holder or reason.cause in passing for reason in self.obstacles)

    @property
    def failed(self) -> bool:
        """What is left to a person on purpose is no failure."""
        return any(reason.cause is not Cause.NOT_SELECTED for reason in self.obstacles)

    @property
    def touches(self) -> set[str]:
        """The devices whose units are locked during the step.

        The subject is always one of them. So making something on a card keeps other commands off
        that card, and keeps the gate from judging one of its devices while it is half made.
        """
        moves = self.change.moves if isinstance(self.change, Rebinding) else ()
        return {self.subject, *self.takes, *(move.device.id for move in moves)}


def type_of(device: Device) -> str:
    if device.mdev:
        return device.mdev.name or device.mdev.directory
    return device.vgpu_name or f"vGPU type {device.vgpu_type}"
