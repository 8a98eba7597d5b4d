"""Erases an NVMe drive by the strongest method that it has, and checks that.

A drive can report success and have done nothing. So random marks are written first, and sought
afterwards. There is no falling back on a weaker method: any failure ends the erase.
"""

import os
import random
import struct
import time
from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct

from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.provision.vfio.nvme import (
    DATA_BYTES,
    PAGE,
    CommandFailed,
    Controller,
    Description,
    failure,
)

PATIENCE_SECONDS = 3600
"""For one Format, and for a sanitize that shows no progress."""
_MARKS = 32
_ZEROES_AT_ONCE = 8192
_GET_LOG, _ATTACH, _FORMAT, _SANITIZE = 0x02, 0x15, 0x80, 0x84
_FLUSH, _WRITE, _READ, _WRITE_ZEROES = 0x00, 0x01, 0x02, 0x08
_NAMESPACE, _ACTIVE, _ALLOCATED, _CONTROLLERS = 0x00, 0x02, 0x10, 0x13
_SANITIZE_LOG, _RUNNING, _FAILED, _DONE = 0x81, 2, 3, (1, 4)
_UNWRITTEN_BLOCK = 0x287
_HAS_FORMAT, _HAS_NAMESPACE_MANAGEMENT, _HAS_WRITE_ZEROES, _HAS_CRYPTO_FORMAT = 2, 8, 8, 4
_MAY_SHARE, _IS_VF = 2, 4
_HAS_PERSISTENT_MEMORY, _HIDES_BUFFER = 1 << 56, 1 << 57
_CMBLOC, _CMBSZ, _CMBMSC = 0x38, 0x3C, 0x50
_SANITIZES = {1: ("crypto sanitize", 4), 2: ("block sanitize", 2)}
"""By its bit in SANICAP: its name, and its action."""


class _Namespace(Struct, frozen=True):
    number: int
    blocks: int
    block_bytes: int
    layout: int
    """The bits of a Format that keep its blocks as they are."""


def wipe(
    drive: Controller, serial: str, tell: Callable[[str], None], patience: float = PATIENCE_SECONDS
) -> str:
    """Returns the method. `tell` is called before the first write, and then with the progress."""
    about = drive.describe()
    sanitize = next((how for bit, how in _SANITIZES.items() if about.sanitizes & bit), None)
    _check(drive, about, serial, bool(sanitize))
    tell("preparing")
    if sanitize and _await_sanitize(drive, "an earlier sanitize", tell, patience) == _FAILED:
        _sanitize(drive, *sanitize, tell, patience)  # until one succeeds, it takes no marks
    namespaces = _attach_all(drive, about)
    if not (namespaces or sanitize):
        raise _cannot("it has no namespace to erase through, and no sanitize")
    marks = [mark for namespace in namespaces for mark in _mark(drive, namespace)]
    if sanitize:
        _sanitize(drive, method := sanitize[0], sanitize[1], tell, patience)
    elif about.admin_commands & _HAS_FORMAT:
        setting = 2 if about.formats & _HAS_CRYPTO_FORMAT else 1
        tell(method := f"Format with setting {setting}")
        for each in namespaces:
            drive.admin(method, _FORMAT, each.number, each.layout | setting << 9, seconds=patience)
    else:
        _write_zeroes(drive, namespaces, method := "Write Zeroes", tell)
    if left := sum(_survives(drive, *mark) for mark in marks):
        raise failure(f"the drive reports that {method} is done, but {left} of our marks are left")
    _clear_memory_buffer(drive)
    return method


def _cannot(why: str) -> Refused:
    remedy = "erase it with its vendor's tool, and then release it with `--keep-data`"
    return Refused(Reason(Cause.UNSUPPORTED, why, remedy))


def _check(drive: Controller, about: Description, serial: str, sanitizes: bool) -> None:
    if about.serial != serial:
        problem = "it is another drive than the one that was to be erased"
        raise Refused(Reason(Cause.GONE, problem, "look at it again, and ask anew"))
    manages = about.admin_commands & _HAS_NAMESPACE_MANAGEMENT
    is_alone = not about.sharing & _MAY_SHARE or (
        manages and drive.identify(_CONTROLLERS)[:2] == b"\1\0"
    )
    if about.sharing & _IS_VF or not is_alone:
        raise _cannot("it may share its storage with another controller")
    if sanitizes:
        return
    if not (about.admin_commands & _HAS_FORMAT or about.commands & _HAS_WRITE_ZEROES):
        raise _cannot("it has neither sanitize, Format nor Write Zeroes")
    if (manages and about.unallocated) or drive.capabilities & _HAS_PERSISTENT_MEMORY:
        raise _cannot("it has room outside its namespaces, which only a sanitize would reach")


def _await_sanitize(
    drive: Controller, what: str, tell: Callable[[str], None], patience: float
) -> int:
    last, began = None, (moved := time.monotonic())
    while True:
        log = drive.admin("its log", _GET_LOG, 0xFFFFFFFF, _SANITIZE_LOG | 127 << 16)
        progress, status = struct.unpack_from("<HH", log)
        if status & 7 != _RUNNING:
            return int(status & 7)
        if progress != last:
            last, moved = progress, time.monotonic()
        tell(f"{what}, {progress * 100 >> 16}%")
        if time.monotonic() - moved > patience:
            raise failure(f"{what} has made no progress for {patience:.0f} s")
        time.sleep(min((time.monotonic() - began) / 10, 2))


def _sanitize(
    drive: Controller, method: str, action: int, tell: Callable[[str], None], patience: float
) -> None:
    drive.admin(method, _SANITIZE, 0, action)
    if _await_sanitize(drive, method, tell, patience) not in _DONE:
        raise failure(f"the drive's log says that {method} has not succeeded")


def _attach_all(drive: Controller, about: Description) -> list[_Namespace]:
    """A detached namespace keeps its data, and the next VM could attach it."""
    active = list(_listed(drive, _ACTIVE))
    manages = about.admin_commands & _HAS_NAMESPACE_MANAGEMENT
    detached = [n for n in _listed(drive, _ALLOCATED) if n not in active] if manages else []
    for number in detached:
        ourselves = struct.pack("<HH", 1, about.number)
        drive.admin(f"to attach namespace {number}", _ATTACH, number, data=ourselves)
    return [_describe(drive, number) for number in sorted(active + detached)]


def _listed(drive: Controller, which: int) -> Iterator[int]:
    last = 0
    while later := [
        n for (n,) in struct.iter_unpack("<I", drive.identify(which, last)) if n > last
    ]:
        yield from later
        if len(later) < PAGE // 4:
            return
        last = later[-1]


def _describe(drive: Controller, number: int) -> _Namespace:
    data = drive.identify(_NAMESPACE, number)
    blocks, chosen, protection = struct.unpack_from("<Q18xB2xB", data)
    index = chosen & 0xF | chosen >> 1 & 0x30
    metadata, shift = struct.unpack_from("<HB", data, 128 + 4 * index)
    if not blocks or shift < 9 or (1 << shift) + metadata > DATA_BYTES or metadata > PAGE:
        raise _cannot(f"its namespace {number} has blocks that we cannot read and write")
    layout = chosen & 0x1F | (protection & 0xF) << 5 | (index >> 4) << 12
    return _Namespace(number, blocks, 1 << shift, layout)


def _at(block: int) -> tuple[int, int]:
    return block & 0xFFFFFFFF, block >> 32


def _mark(drive: Controller, namespace: _Namespace) -> Iterator[tuple[int, int, bytes]]:
    chosen = random.SystemRandom().choices(range(namespace.blocks), k=_MARKS)
    for block in sorted({0, namespace.blocks - 1, *chosen}):
        mark = namespace.number, block, os.urandom(namespace.block_bytes)
        drive.io("to take our marks", _WRITE, namespace.number, *_at(block), data=mark[2])
        if not _survives(drive, *mark):
            raise failure("the drive does not keep our marks, so an erase could not be checked")
        yield mark
    drive.io("a flush", _FLUSH, namespace.number)


def _survives(drive: Controller, namespace: int, block: int, mark: bytes) -> bool:
    try:
        return drive.io("a read", _READ, namespace, *_at(block)).startswith(mark[:32])
    except CommandFailed as error:
        if error.status == _UNWRITTEN_BLOCK:
            return False
        raise


def _write_zeroes(
    drive: Controller, namespaces: Sequence[_Namespace], method: str, tell: Callable[[str], None]
) -> None:
    """Without the bit that deallocates, which can succeed and erase nothing."""
    total, done = sum(each.blocks for each in namespaces), 0
    for each in namespaces:
        for block in range(0, each.blocks, _ZEROES_AT_ONCE):
            tell(f"{method}, {done * 100 // total}%")
            count = min(_ZEROES_AT_ONCE, each.blocks - block)
            drive.io(method, _WRITE_ZEROES, each.number, *_at(block), count - 1)
            done += count
        drive.io("a flush", _FLUSH, each.number)


def _clear_memory_buffer(drive: Controller) -> None:
    """It outlasts a reset and a Format."""
    if drive.capabilities & _HIDES_BUFFER:
        drive.set_register(_CMBMSC, 1)
        drive.identify(_ACTIVE)  # by whose end the drive has seen that
    place, size = drive.register(_CMBLOC), drive.register(_CMBSZ)
    unit = PAGE << 4 * (size >> 8 & 0xF)
    for offset in range((place >> 12) * unit, ((place >> 12) + (size >> 12)) * unit, PAGE):
        drive.device.write(place & 7, offset, bytes(PAGE))
        if any(drive.device.read(place & 7, offset, PAGE)):
            raise failure("the drive's memory buffer cannot be cleared")
