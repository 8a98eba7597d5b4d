"""What `bind` and `prepare` note before they change the host: the way back, and what is ours."""

from collections.abc import Mapping

from msgspec import Struct


class Note(Struct, frozen=True, rename="camel"):
    instance: str
    """Of the device. It changes with a reboot or a hot-swap, which ends the note."""


class Binding(Note, frozen=True):
    """What a device showed before it was bound."""

    driver: str | None
    override: str | None
    serial: str | None
    kernel_chooses: bool = False
    """It was never offered to the host's drivers, or we do not know which one had it."""
    by_prepare: bool = False
    unfinished: bool = False


class VfCount(Note, frozen=True):
    """How many VFs a PF had before `prepare` changed that."""

    before: int
    unprobed: bool = False
    """We have turned autoprobe off, and still owe the host's drivers their turn."""


class Notes(Struct, frozen=True):
    bindings: Mapping[str, Binding] = {}
    vf_counts: Mapping[str, VfCount] = {}
    profiles: Mapping[str, Note] = {}
    """The VFs that `prepare` has given a vGPU profile."""
