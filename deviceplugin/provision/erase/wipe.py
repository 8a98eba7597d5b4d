"""Erases an NVMe drive by one technique, and checks that it has worked.

1. Attach every namespace. (A namespace is here NVMe's word for a volume, and not Kubernetes'.)
2. Write random marks into each.
3. Erase: Sanitize, Format or Write Zeroes.
4. Check that no mark is left, and that no namespace has turned up meanwhile.
5. Clear the controller's memory buffer.

`core/retention/erasemethods.py` has chosen the technique. There is no falling back on a weaker one:
any failure ends the erase.
"""

import time
from collections.abc import Callable, Sequence

from deviceplugin.core.devices.drivetraits import DriveTraits
from deviceplugin.core.reasons import Cause, Reason, Refused, run
from deviceplugin.core.retention import erasemethods
from deviceplugin.core.retention.erasemethods import EraseObstacle, Technique
from deviceplugin.core.selection.resources import EraseMethod
from deviceplugin.provision.erase import marks
from deviceplugin.provision.vfio import namespaces, nvmespec
from deviceplugin.provision.vfio.nvme import Controller, failure
from deviceplugin.provision.vfio.nvmespec import (
    PAGE,
    ControllerMemoryBuffer,
    IdentifyNamespace,
    NvmeCommand,
    SanitizeLog,
)

PATIENCE_SECONDS = 3600
"""How long one Format may take, and how long a sanitize may show no progress."""
_BLOCKS_PER_WRITE_ZEROES = 8192
_DONE = nvmespec.SSTAT_COMPLETED, nvmespec.SSTAT_COMPLETED_WITHOUT_DEALLOCATING
_SANITIZE_ACTIONS = {
    Technique.CRYPTO_SANITIZE: nvmespec.SANACT_CRYPTO_ERASE,
    Technique.BLOCK_SANITIZE: nvmespec.SANACT_BLOCK_ERASE,
}
_FORMAT_SETTINGS = {
    Technique.CRYPTO_FORMAT: nvmespec.SES_CRYPTO_ERASE,
    Technique.USER_DATA_FORMAT: nvmespec.SES_USER_DATA_ERASE,
}

_Tell = Callable[[str], None]


def wipe(
    drive: Controller, technique: Technique, tell: _Tell, patience: float = PATIENCE_SECONDS
) -> int:
    """Erases the drive, and returns the number of marks by which that was checked.

    `tell` is called before the first write, and then with the progress.
    """
    tell("preparing")
    if drive.about.has_crypto_sanitize or drive.about.has_block_sanitize:
        _finish_earlier_sanitize(drive, technique, tell, patience)
    nsids = namespaces.attach_all(drive)
    writable = _writable(drive, nsids, technique)
    written = [mark for namespace in writable for mark in marks.write(drive, namespace)]

    match technique.method:
        case EraseMethod.SANITIZE:
            _sanitize(drive, technique, tell, patience)
        case EraseMethod.FORMAT:
            _format(drive, technique, writable, tell, patience)
        case _:
            _write_zeroes(drive, writable, tell)

    if left := sum(marks.survives(drive, mark) for mark in written):
        problem = f"the drive reports that {technique} is done, but {left} of our marks are left"
        raise failure(problem)
    if missed := set(namespaces.allocated(drive)) - set(nsids):
        raise failure(f"its namespace {min(missed)} was out of sight when the erase began")
    _clear_memory_buffer(drive)
    return len(written)


def _writable(
    drive: Controller, nsids: Sequence[int], technique: Technique
) -> list[IdentifyNamespace]:
    """The namespaces that take our marks. Raises Refused if the technique would miss another.

    Of a namespace that was detached, that could not be told when the technique was chosen.
    """
    described = {nsid: namespaces.writable(drive, nsid) for nsid in nsids}
    unwritable = tuple(nsid for nsid, namespace in described.items() if not namespace)
    if why := erasemethods.why_not_whole(technique, DriveTraits(unwritable_namespaces=unwritable)):
        raise Refused(EraseObstacle(why).as_reason(drive.device.address))
    return [namespace for namespace in described.values() if namespace]


def _finish_earlier_sanitize(
    drive: Controller, technique: Technique, tell: _Tell, patience: float
) -> None:
    """A drive takes no marks while a sanitize runs, nor after one has failed until one succeeds."""
    if _await_sanitize(drive, "an earlier sanitize", tell, patience) != nvmespec.SSTAT_FAILED:
        return
    if technique.method is not EraseMethod.SANITIZE:
        problem = "an earlier sanitize has failed, and the drive takes nothing but another"
        remedy = run(f"release {drive.device.address} --erase --method sanitize")
        raise Refused(Reason(Cause.UNSUPPORTED, problem, remedy))
    _sanitize(drive, technique, tell, patience)


def _sanitize(drive: Controller, technique: Technique, tell: _Tell, patience: float) -> None:
    command = NvmeCommand(nvmespec.ADMIN_SANITIZE, cdw10=_SANITIZE_ACTIONS[technique])
    drive.admin(technique, command)
    if _await_sanitize(drive, technique, tell, patience) not in _DONE:
        raise failure(f"the drive's log says that {technique} has not succeeded")


def _await_sanitize(drive: Controller, what: str, tell: _Tell, patience: float) -> int:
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
    technique: Technique,
    writable: Sequence[IdentifyNamespace],
    tell: _Tell,
    patience: float,
) -> None:
    """Formats each namespace with a secure erase."""
    tell(technique.value)
    for namespace in writable:
        command = nvmespec.format_nvm(namespace, _FORMAT_SETTINGS[technique])
        drive.admin(technique, command, seconds=patience)


def _write_zeroes(drive: Controller, writable: Sequence[IdentifyNamespace], tell: _Tell) -> None:
    """Overwrites every block.

    The command's option to deallocate stays off, since that can succeed and erase nothing.
    """
    total = sum(namespace.nsze for namespace in writable)
    done = 0
    for namespace in writable:
        for first in range(0, namespace.nsze, _BLOCKS_PER_WRITE_ZEROES):
            tell(f"{Technique.WRITE_ZEROES}, {done * 100 // total}%")
            count = min(_BLOCKS_PER_WRITE_ZEROES, namespace.nsze - first)
            command = nvmespec.block_command(nvmespec.IO_WRITE_ZEROES, namespace.nsid, first, count)
            drive.io(Technique.WRITE_ZEROES, command)
            done += count
        drive.io("a flush", nvmespec.flush(namespace.nsid))


def _clear_memory_buffer(drive: Controller) -> None:
    """Zeroes the controller's memory buffer, whose content outlasts a reset and a Format."""
    if drive.capabilities.cmbs:
        drive.set_register(nvmespec.CMBMSC, nvmespec.CMBMSC_CRE)
        # Any command would do: once it is complete, the drive has seen the write before it.
        drive.identify(nvmespec.CNS_CONTROLLER)
    buffer = ControllerMemoryBuffer.parse(
        cmbloc=drive.register(nvmespec.CMBLOC), cmbsz=drive.register(nvmespec.CMBSZ)
    )
    if not buffer.size:
        return
    # A drive may claim more than its BAR shows, and no VM can have reached the rest.
    end = min(buffer.offset + buffer.size, drive.device.region(buffer.bar).size)
    for offset in range(buffer.offset, end, PAGE):
        drive.device.write(buffer.bar, offset, bytes(PAGE))
        if any(drive.device.read(buffer.bar, offset, PAGE)):
            raise failure("the drive's memory buffer cannot be cleared")
