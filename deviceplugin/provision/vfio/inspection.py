"""Asks an open NVMe drive for all that decides whether it can be erased. Nothing is written."""

from deviceplugin.core.devices.drivetraits import DriveTraits
from deviceplugin.core.reasons import Refused
from deviceplugin.provision.vfio import namespaces
from deviceplugin.provision.vfio.nvme import CommandFailed, Controller


def traits(drive: Controller) -> DriveTraits:
    """The drive's traits as they are now. Raises Refused if the drive misbehaves."""
    drive.reveal_all_namespaces()
    about = drive.about
    allocated = namespaces.allocated(drive)
    has_unallocated_room = about.has_namespace_management and about.unvmcap > 0
    return DriveTraits(
        model=about.mn,
        has_crypto_sanitize=about.has_crypto_sanitize,
        has_block_sanitize=about.has_block_sanitize,
        has_crypto_format=about.has_crypto_format,
        has_format=about.has_format,
        has_write_zeroes=about.has_write_zeroes,
        is_vf=about.is_vf,
        serves_other_controllers=_serves_other_controllers(drive, allocated),
        has_room_outside_namespaces=has_unallocated_room or drive.capabilities.pmrs,
        has_namespace=bool(allocated),
        unwritable_namespaces=tuple(
            nsid for nsid in namespaces.active(drive) if not namespaces.writable(drive, nsid)
        ),
    )


def traits_or_problem(drive: Controller) -> DriveTraits:
    """As `traits`, for a caller that is only curious, and goes on if the drive misbehaves."""
    try:
        return traits(drive)
    except Refused as refusal:
        return DriveTraits(problem=refusal.reasons[0].problem)


def _serves_other_controllers(drive: Controller, allocated: list[int]) -> bool | None:
    """Whether any namespace is attached to another controller. None if the drive does not tell.

    That the drive merely has another controller says nothing: a dual-port drive lists both of its
    own, even in a slot that has only one port.
    """
    if not drive.about.may_have_other_controllers:
        return False
    if not drive.about.has_namespace_management:  # only with that does it have to tell
        return None
    try:
        return any(namespaces.other_controllers(drive, nsid) for nsid in allocated)
    except CommandFailed:
        return None
