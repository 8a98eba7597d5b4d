"""The receipt of an erase: what an auditor asks for, kept in the erase's entry of the history."""

from msgspec import Struct


class Receipt(Struct, frozen=True, rename="camel", omit_defaults=True):
    """What an erase adds to its entry, which has the serial, who asked, the end and any failure."""

    asked: float
    """When the erase was ordered, or when its borrower was seen to have ended."""
    began: float
    data_of: tuple[str, ...] = ()
    """The namespaces whose data the drive held, or may have held."""
    model: str = ""
    """The model's name. Empty if the drive did not get as far as to say it."""
    method: str = ""
    """The name of the `Technique`. Empty if the erase ended before one was chosen."""
    marks: int = 0
    """How many marks were written beforehand, and then seen to be gone."""
    request: str = ""
    """The ID of the request, if the order came through the cluster."""
