"""Finds all the namespaces of an open NVMe drive. A namespace is here NVMe's word for a volume.

A namespace can be out of sight in three ways, and keeps its data in each. It may be detached from
our controller. It may be of a command set that is not enabled, or in a block format that the host
has not said that it knows. `nvme.Controller` rules out the last two, and `attach_all` the first.
"""

from collections.abc import Iterator

from deviceplugin.provision.vfio import nvmespec
from deviceplugin.provision.vfio.nvme import (
    DATA_BYTES,
    METADATA_BYTES,
    CommandFailed,
    Controller,
    failure,
)
from deviceplugin.provision.vfio.nvmespec import IdentifyNamespace

_SMALLEST_BLOCK_BYTES = 512
_MAX_WALKED = 4096
"""The most IDs that we ask about one by one, on a drive that does not list its namespaces."""


def active(drive: Controller) -> list[int]:
    """The IDs of the namespaces that are attached to our controller."""
    # NVMe 1.0 has no such list, and might answer with another page in its place.
    if drive.register(nvmespec.VS) < nvmespec.VS_1_1:
        return _walked(drive)
    try:
        return list(_listed(drive, nvmespec.CNS_ACTIVE_NAMESPACES))
    except CommandFailed:  # some drives lack it whatever their version
        return _walked(drive)


def allocated(drive: Controller) -> list[int]:
    """The IDs of all the drive's namespaces, attached or not."""
    found = set(active(drive))
    if drive.about.has_namespace_management:  # without that, none can have been detached
        found.update(_listed(drive, nvmespec.CNS_ALLOCATED_NAMESPACES))
    return sorted(found)


def _listed(drive: Controller, cns: int) -> Iterator[int]:
    """The IDs in the list that `cns` names. Identify gives a page of those after a given ID."""
    last = 0
    while True:
        page = nvmespec.parse_namespace_list(drive.identify(cns, last))
        later = [nsid for nsid in page if nsid > last]
        yield from later
        if len(later) < nvmespec.NAMESPACES_PER_LIST:
            return
        last = later[-1]


def _walked(drive: Controller) -> list[int]:
    """The active namespaces, found by asking about each ID. An inactive one has the size 0."""
    highest = drive.about.nn
    if highest > _MAX_WALKED:
        raise failure(f"the drive does not list its namespaces, and may have {highest} of them")
    return [nsid for nsid in range(1, highest + 1) if _identify(drive, nsid).nsze]


def _identify(drive: Controller, nsid: int) -> IdentifyNamespace:
    return IdentifyNamespace.parse(nsid, drive.identify(nvmespec.CNS_NAMESPACE, nsid))


def writable(drive: Controller, nsid: int) -> IdentifyNamespace | None:
    """An active namespace's description, or None unless we can write and read any block of it."""
    if drive.capabilities.has_other_command_sets:
        descriptors = drive.identify(nvmespec.CNS_NAMESPACE_DESCRIPTORS, nsid)
        if nvmespec.parse_command_set(descriptors) != nvmespec.CSI_NVM:
            return None
    namespace = _identify(drive, nsid)
    has_blocks = namespace.nsze > 0 and namespace.block_bytes >= _SMALLEST_BLOCK_BYTES
    # A block's metadata goes into one buffer or the other, as the namespace is formatted.
    fits = namespace.block_bytes + namespace.ms <= DATA_BYTES and namespace.ms <= METADATA_BYTES
    return namespace if has_blocks and fits else None


def other_controllers(drive: Controller, nsid: int) -> list[int]:
    """The IDs of the other controllers that a namespace is attached to."""
    page = drive.identify(nvmespec.CNS_CONTROLLERS_OF_NAMESPACE, nsid)
    return [each for each in nvmespec.parse_controller_list(page) if each != drive.about.cntlid]


def attach_all(drive: Controller) -> list[int]:
    """Attaches the detached namespaces, as the next VM could, and returns the IDs of all."""
    everything = allocated(drive)
    for nsid in sorted(set(everything) - set(active(drive))):
        _attach(drive, nsid)
    if hidden := set(everything) - set(active(drive)):
        raise failure(f"its namespace {min(hidden)} stays out of sight, though it was attached")
    return everything


def _attach(drive: Controller, nsid: int) -> None:
    what, ours = f"to attach namespace {nsid}", nvmespec.controller_list([drive.about.cntlid])
    try:
        drive.admin(what, nvmespec.attach_namespace(nsid), data=ours)
    except CommandFailed as error:
        if error.status != nvmespec.STATUS_NAMESPACE_IS_PRIVATE:
            raise
        # A tenant has handed it to the other port. An erase gets here only under `singlePort`.
        theirs = nvmespec.controller_list(other_controllers(drive, nsid))
        drive.admin(f"to detach namespace {nsid}", nvmespec.detach_namespace(nsid), data=theirs)
        drive.admin(what, nvmespec.attach_namespace(nsid), data=ours)
