"""Erases an NVMe drive by the strongest method that it has, and checks that the method has worked.

1. Refuse a drive that is not the expected one, or that we could not erase whole and alone.
2. Attach every namespace. (A namespace is here NVMe's word for a volume, and not Kubernetes'.)
3. Write random marks into each, since a drive can report success and have done nothing.
4. Erase. The methods, strongest first: crypto sanitize, block sanitize, Format, Write Zeroes.
5. Check that no mark is left.
6. Clear the controller's memory buffer.

There is no falling back on a weaker method: any failure ends the erase.
"""

import os
import random
import time
from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct

from deviceplugin.core.reasons import Cause, Reason, Refused, run
from deviceplugin.core.retention import retentionreasons
from deviceplugin.provision.vfio import nvmespec
from deviceplugin.provision.vfio.nvme import (
    DATA_BYTES,
    METADATA_BYTES,
    CommandFailed,
    Controller,
    failure,
)
from deviceplugin.provision.vfio.nvmespec import (
    PAGE,
    ControllerMemoryBuffer,
    IdentifyController,
    IdentifyNamespace,
    NvmeCommand,
    SanitizeLog,
)

PATIENCE_SECONDS = 3600
"""How long one Format may take, and how long a sanitize may show no progress."""
_RANDOM_MARKS = 32
"""How many blocks of a namespace are drawn for a mark. Its first and last block get one too."""
_COMPARED_BYTES = 32
"""A mark has survived if this much of its beginning is still there."""
_SMALLEST_BLOCK_BYTES = 512
_BLOCKS_PER_WRITE_ZEROES = 8192
_DONE = nvmespec.SSTAT_COMPLETED, nvmespec.SSTAT_COMPLETED_WITHOUT_DEALLOCATING


class _SanitizeMethod(Struct, frozen=True):
    """A kind of Sanitize: its name in our messages, and its action in the command."""

    name: str
    sanact: int


class _EraseMark(Struct, frozen=True):
    """Random bytes that we have written into one block, and that the erase has to destroy."""

    nsid: int
    block: int
    content: bytes


def wipe(
    drive: Controller, serial: str, tell: Callable[[str], None], patience: float = PATIENCE_SECONDS
) -> str:
    """Erases the drive if it has that serial, and returns the name of the method.

    `tell` is called before the first write, and then with the progress.
    """
    about = drive.describe()
    sanitize = _strongest_sanitize(about)
    _check_serial(drive, about, serial)
    _check_not_shared(drive, about)
    if not sanitize:
        _check_erasable_without_sanitize(drive, about)

    tell("preparing")
    if sanitize:
        _finish_earlier_sanitize(drive, sanitize, tell, patience)
    namespaces = _attach_all(drive, about)
    if not (namespaces or sanitize):
        raise _cannot_erase(drive, "it has no namespace to erase through, and no sanitize")
    marks = [mark for namespace in namespaces for mark in _write_marks(drive, namespace)]

    if sanitize:
        method = _sanitize(drive, sanitize, tell, patience)
    elif about.has_format:
        method = _format(drive, about, namespaces, tell, patience)
    else:
        method = _write_zeroes(drive, namespaces, tell)

    if left := sum(_survives(drive, mark) for mark in marks):
        raise failure(f"the drive reports that {method} is done, but {left} of our marks are left")
    _clear_memory_buffer(drive)
    return method


def _strongest_sanitize(about: IdentifyController) -> _SanitizeMethod | None:
    if about.has_crypto_sanitize:
        return _SanitizeMethod("crypto sanitize", nvmespec.SANACT_CRYPTO_ERASE)
    if about.has_block_sanitize:
        return _SanitizeMethod("block sanitize", nvmespec.SANACT_BLOCK_ERASE)
    return None


def _cannot_erase(drive: Controller, why: str) -> Refused:
    remedy = retentionreasons.remedy_without_our_erase(drive.device.address)
    return Refused(Reason(Cause.UNSUPPORTED, why, remedy))


def _check_serial(drive: Controller, about: IdentifyController, serial: str) -> None:
    if about.sn != serial:
        problem = "it is another drive than the one that was to be erased"
        read_again = run(f"selftest {drive.device.address}")
        remedy = f"{read_again}, which shows its serial, and ask anew only if you mean that drive"
        raise Refused(Reason(Cause.GONE, problem, remedy))


def _check_not_shared(drive: Controller, about: IdentifyController) -> None:
    """An erase through one controller can destroy the data that another one serves."""
    is_alone = _is_only_controller(drive, about)
    if about.is_vf or not is_alone:
        raise _cannot_erase(drive, "it may share its storage with another controller")


def _is_only_controller(drive: Controller, about: IdentifyController) -> bool:
    if not about.may_have_other_controllers:
        return True
    if not about.has_namespace_management:  # only with that does a drive have to list them
        return False
    return nvmespec.count_controllers(drive.identify(nvmespec.CNS_CONTROLLER_LIST)) == 1


def _check_erasable_without_sanitize(drive: Controller, about: IdentifyController) -> None:
    if not (about.has_format or about.has_write_zeroes):
        raise _cannot_erase(drive, "it has neither sanitize, Format nor Write Zeroes")
    has_unallocated_room = about.has_namespace_management and about.unvmcap > 0
    has_persistent_memory = drive.capabilities.pmrs
    if has_unallocated_room or has_persistent_memory:
        raise _cannot_erase(
            drive, "it has room outside its namespaces, which only a sanitize would reach"
        )


def _finish_earlier_sanitize(
    drive: Controller, sanitize: _SanitizeMethod, tell: Callable[[str], None], patience: float
) -> None:
    """A drive takes no marks while a sanitize runs, nor after one has failed until one succeeds."""
    if _await_sanitize(drive, "an earlier sanitize", tell, patience) == nvmespec.SSTAT_FAILED:
        _sanitize(drive, sanitize, tell, patience)


def _sanitize(
    drive: Controller, sanitize: _SanitizeMethod, tell: Callable[[str], None], patience: float
) -> str:
    """Sanitizes the whole drive, and returns the name of the method."""
    method = sanitize.name
    drive.admin(method, NvmeCommand(nvmespec.ADMIN_SANITIZE, cdw10=sanitize.sanact))
    if _await_sanitize(drive, method, tell, patience) not in _DONE:
        raise failure(f"the drive's log says that {method} has not succeeded")
    return method


def _await_sanitize(
    drive: Controller, what: str, tell: Callable[[str], None], patience: float
) -> int:
    """Waits until no sanitize runs, and returns the status that the drive's log then gives."""
    began = progressed_at = time.monotonic()
    last_progress = None
    while True:
        log = SanitizeLog.parse(drive.admin("its log", nvmespec.get_sanitize_log()))
        if log.status != nvmespec.SSTAT_IN_PROGRESS:
            return log.status
        if log.sprog != last_progress:
            last_progress = log.sprog
            progressed_at = time.monotonic()
        tell(f"{what}, {log.percent}%")
        if time.monotonic() - progressed_at > patience:
            raise failure(f"{what} has made no progress for {patience:.0f} s")
        waited = time.monotonic() - began
        time.sleep(min(waited / 10, 2))


def _format(
    drive: Controller,
    about: IdentifyController,
    namespaces: Sequence[IdentifyNamespace],
    tell: Callable[[str], None],
    patience: float,
) -> str:
    """Formats each namespace with a secure erase, and returns the name of the method."""
    ses = nvmespec.SES_CRYPTO_ERASE if about.has_crypto_format else nvmespec.SES_USER_DATA_ERASE
    method = f"Format with setting {ses}"
    tell(method)
    for namespace in namespaces:
        drive.admin(method, nvmespec.format_nvm(namespace, ses), seconds=patience)
    return method


def _write_zeroes(
    drive: Controller, namespaces: Sequence[IdentifyNamespace], tell: Callable[[str], None]
) -> str:
    """Overwrites every block, and returns the name of the method.

    The command's option to deallocate stays off, since that can succeed and erase nothing.
    """
    method = "Write Zeroes"
    total = sum(namespace.nsze for namespace in namespaces)
    done = 0
    for namespace in namespaces:
        for first in range(0, namespace.nsze, _BLOCKS_PER_WRITE_ZEROES):
            tell(f"{method}, {done * 100 // total}%")
            count = min(_BLOCKS_PER_WRITE_ZEROES, namespace.nsze - first)
            command = nvmespec.block_command(nvmespec.IO_WRITE_ZEROES, namespace.nsid, first, count)
            drive.io(method, command)
            done += count
        _flush(drive, namespace)
    return method


def _attach_all(drive: Controller, about: IdentifyController) -> list[IdentifyNamespace]:
    """Attaches the namespaces that are detached, and returns all of the drive's namespaces.

    A detached namespace keeps its data, and the next VM could attach it.
    """
    active = list(_list_namespaces(drive, nvmespec.CNS_ACTIVE_NAMESPACES))
    detached = []
    if about.has_namespace_management:
        allocated = _list_namespaces(drive, nvmespec.CNS_ALLOCATED_NAMESPACES)
        detached = [nsid for nsid in allocated if nsid not in active]
    this_controller = nvmespec.list_of_one_controller(about.cntlid)
    for nsid in detached:
        command = NvmeCommand(nvmespec.ADMIN_NS_ATTACH, nsid)
        drive.admin(f"to attach namespace {nsid}", command, data=this_controller)
    return [_describe_namespace(drive, nsid) for nsid in sorted(active + detached)]


def _list_namespaces(drive: Controller, cns: int) -> Iterator[int]:
    """The IDs in the list that `cns` names. Identify gives a page of those after a given ID."""
    last = 0
    while True:
        page = nvmespec.parse_namespace_list(drive.identify(cns, last))
        later = [nsid for nsid in page if nsid > last]
        yield from later
        if len(later) < nvmespec.NAMESPACES_PER_LIST:
            return
        last = later[-1]


def _describe_namespace(drive: Controller, nsid: int) -> IdentifyNamespace:
    """Identifies a namespace, and refuses one whose blocks could not take our marks."""
    namespace = IdentifyNamespace.parse(nsid, drive.identify(nvmespec.CNS_NAMESPACE, nsid))
    has_blocks = namespace.nsze > 0 and namespace.block_bytes >= _SMALLEST_BLOCK_BYTES
    # A block's metadata goes into one buffer or the other, as the namespace is formatted.
    fits = namespace.block_bytes + namespace.ms <= DATA_BYTES and namespace.ms <= METADATA_BYTES
    if not (has_blocks and fits):
        raise _cannot_erase(drive, f"its namespace {nsid} has blocks that we cannot read and write")
    return namespace


def _write_marks(drive: Controller, namespace: IdentifyNamespace) -> list[_EraseMark]:
    """Marks some blocks of the namespace, and checks that each mark can be read back."""
    drawn = random.SystemRandom().choices(range(namespace.nsze), k=_RANDOM_MARKS)
    marks = []
    for block in sorted({0, namespace.nsze - 1, *drawn}):
        mark = _EraseMark(namespace.nsid, block, os.urandom(namespace.block_bytes))
        command = nvmespec.block_command(nvmespec.IO_WRITE, mark.nsid, mark.block)
        drive.io("to take our marks", command, data=mark.content)
        if not _survives(drive, mark):
            raise failure("the drive does not keep our marks, so an erase could not be checked")
        marks.append(mark)
    _flush(drive, namespace)
    return marks


def _survives(drive: Controller, mark: _EraseMark) -> bool:
    """Whether the mark can still be read from its block."""
    try:
        found = drive.io("a read", nvmespec.block_command(nvmespec.IO_READ, mark.nsid, mark.block))
    except CommandFailed as error:
        if error.status == nvmespec.STATUS_UNWRITTEN_BLOCK:
            return False
        raise
    return found.startswith(mark.content[:_COMPARED_BYTES])


def _flush(drive: Controller, namespace: IdentifyNamespace) -> None:
    drive.io("a flush", NvmeCommand(nvmespec.IO_FLUSH, namespace.nsid))


def _clear_memory_buffer(drive: Controller) -> None:
    """Zeroes the controller's memory buffer, whose content outlasts a reset and a Format."""
    if drive.capabilities.cmbs:
        drive.set_register(nvmespec.CMBMSC, nvmespec.CMBMSC_CRE)
        # Any command would do: once it is complete, the drive has seen the write before it.
        drive.identify(nvmespec.CNS_ACTIVE_NAMESPACES)
    buffer = ControllerMemoryBuffer.parse(
        cmbloc=drive.register(nvmespec.CMBLOC), cmbsz=drive.register(nvmespec.CMBSZ)
    )
    for offset in range(buffer.offset, buffer.offset + buffer.size, PAGE):
        drive.device.write(buffer.bar, offset, bytes(PAGE))
        if any(drive.device.read(buffer.bar, offset, PAGE)):
            raise failure("the drive's memory buffer cannot be cleared")
