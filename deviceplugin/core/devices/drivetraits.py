"""What an NVMe drive says of itself that decides whether it can be erased, and how."""

from msgspec import Struct


class DriveTraits(Struct, frozen=True, rename="camel", omit_defaults=True):
    """The facts that `provision/vfio/inspection.py` reads from an open drive.

    A namespace is here NVMe's word for a volume, and not Kubernetes'.
    """

    model: str = ""
    """The model's name, as the drive gives it."""
    has_crypto_sanitize: bool = False
    has_block_sanitize: bool = False
    has_crypto_format: bool = False
    has_format: bool = False
    has_write_zeroes: bool = False

    is_vf: bool = False
    serves_other_controllers: bool | None = False
    """Whether a namespace is attached to another controller. None if the drive does not tell."""

    has_room_outside_namespaces: bool = False
    """Whether it has unallocated capacity, or a persistent memory region."""
    has_namespace: bool = True
    unwritable_namespaces: tuple[int, ...] = ()
    """The namespaces in which we cannot write single blocks, such as zoned ones."""

    problem: str | None = None
    """Why the drive could not be inspected. The other fields then mean nothing."""
