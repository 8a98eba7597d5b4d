"""What `prepare` can do to a host, as values.

A `Change` is one thing to do, and its `str()` is what the user is told of it. A `Step` is a change
together with whatever stands in its way.
"""

from msgspec import Struct

from deviceplugin.core.devices.device import Device
from deviceplugin.core.reasons import Cause, Reason

_PASSING_CAUSES = Cause.UNIDENTIFIED, Cause.UNRESPONSIVE
"""The obstacles, other than a holder, that may end without anybody's help."""
_LEFT_TO_A_PERSON = Cause.NOT_SELECTED, Cause.RETAINED


class Move(Struct, frozen=True):
    """The change of one device's driver. `device` is as it was seen before the move."""

    device: Device
    driver: str | None
    """The driver to end up on; None for no driver."""
    override: str | None = None
    """What `driver_override` holds afterwards."""
    kernel_chooses: bool = False
    """The device goes to whichever driver the kernel finds for it."""
    giving_back: bool = False
    """The move undoes an earlier bind, so the device's note ends with it."""

    @property
    def takes(self) -> bool:
        """Whether a pod that had the device would lose it."""
        return self.device.vfio and self.driver != self.device.driver

    def __str__(self) -> str:
        source = self.device.driver or "no driver"
        target = "the kernel's choice" if self.kernel_chooses else (self.driver or "no driver")
        return f"{self.device.id} ({self.device.pci_id}): {source} -> {target}"


class Rebinding(Struct, frozen=True):
    """Moves that are made together: all of them, or none."""

    moves: tuple[Move, ...]

    def __str__(self) -> str:
        return "\n".join(map(str, self.moves))


class VfChange(Struct, frozen=True):
    """A new number of VFs for the PF `parent`. Any VFs that it has are destroyed."""

    parent: str
    before: int
    after: int
    by_script: bool = False
    """NVIDIA's cards get their VFs from a script of its driver, and always all of them."""
    giving_back: bool = False
    """The PF returns to the count that it had before `prepare`, so its note ends."""
    kept_off: tuple[int, ...] = ()
    """The indexes of the VFs that must not go to the host's drivers afterwards."""

    def __str__(self) -> str:
        return f"{self.parent}: {self.before} VFs -> {self.after} VFs"


class VfProbe(Struct, frozen=True):
    """The end of a `VfChange`: the VFs that still have no driver are offered to the host's."""

    parent: str

    def __str__(self) -> str:
        return f"{self.parent}: offering its other VFs to the host's drivers"


class Removal(Struct, frozen=True):
    """The removal of mediated devices, or of the vGPU profiles of VFs."""

    devices: tuple[Device, ...]

    def __str__(self) -> str:
        return "\n".join(f"{with_type(device)}: removing it" for device in self.devices)


class VgpuProfile(Struct, frozen=True):
    """A type of vGPU, as NVIDIA's driver lists it."""

    number: int
    name: str


class CreationPlan(Struct, frozen=True):
    """The making of mediated devices or of vGPUs on one card. It has `mdev_type` or `profile`."""

    card: str
    parents: tuple[str, ...]
    """The card itself, or its VFs, in the order in which they are filled."""
    mdev_type: str | None
    """The name of the type's directory in sysfs."""
    profile: VgpuProfile | None
    count: int | None
    """How many more to make. None for as many as fit."""

    @property
    def type_name(self) -> str:
        return self.profile.name if self.profile else (self.mdev_type or "")

    def __str__(self) -> str:
        return f"{self.card}: making {self.count or 'as many as fit'} of {self.type_name}"


class Identification(Struct, frozen=True):
    """The opening of a device on VFIO, to read its serial and whether it can be erased."""

    device: Device

    def __str__(self) -> str:
        what = "whether it can be erased" if self.device.serial else "its serial"
        return f"{self.device.id} ({self.device.pci_id}): reading {what}"


Change = Rebinding | VfChange | VfProbe | Removal | CreationPlan | Identification


class Step(Struct, frozen=True):
    """A piece of `prepare`'s work. It is carried out only if it has no obstacles."""

    subject: str
    """The device that the step is about, or the name of an interface or driver that is missing."""
    change: Change | None = None
    """None if the obstacles leave nothing to plan."""
    obstacles: tuple[Reason, ...] = ()
    takes: tuple[str, ...] = ()
    """The devices that the step takes off their VFIO driver. No new pod must get them meanwhile."""

    @property
    def only_waits(self) -> bool:
        """Whether each obstacle may end by itself, as when a pod ends."""
        return all(why.is_about_holder or why.cause in _PASSING_CAUSES for why in self.obstacles)

    @property
    def failed(self) -> bool:
        """Whether the step has an obstacle, other than being left to a person on purpose."""
        return any(reason.cause not in _LEFT_TO_A_PERSON for reason in self.obstacles)

    @property
    def touches(self) -> set[str]:
        """The devices whose units are locked during the step.

        The subject is always one of them. So making something on a card keeps other commands off
        that card, and keeps the gate from judging one of its devices while it is half made.
        """
        moves = self.change.moves if isinstance(self.change, Rebinding) else ()
        return {self.subject, *self.takes, *(move.device.id for move in moves)}


def with_type(device: Device) -> str:
    """How a message names a mediated device or a vGPU: its ID, and its type in brackets."""
    return f"{device.id} ({_type_name(device)})"


def _type_name(device: Device) -> str:
    if device.mdev:
        return device.mdev.name or device.mdev.directory
    return device.vgpu_name or f"vGPU type {device.vgpu_type}"
