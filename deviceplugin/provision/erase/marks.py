"""Checks an erase by random marks, since a drive can report success and have done nothing."""

import os
import random

from msgspec import Struct

from deviceplugin.provision.vfio import nvmespec
from deviceplugin.provision.vfio.nvme import CommandFailed, Controller, failure
from deviceplugin.provision.vfio.nvmespec import IdentifyNamespace

_RANDOM_MARKS = 32
"""How many blocks of a namespace are drawn for a mark. Its first and last block get one too."""
_COMPARED_BYTES = 32
"""A mark has survived if this much of its beginning is still there."""


class EraseMark(Struct, frozen=True):
    """Random bytes that we have written into one block, and that the erase has to destroy."""

    nsid: int
    block: int
    content: bytes


def write(drive: Controller, namespace: IdentifyNamespace) -> list[EraseMark]:
    """Marks some blocks of the namespace, and checks that each mark can be read back."""
    drawn = random.SystemRandom().choices(range(namespace.nsze), k=_RANDOM_MARKS)
    marks = []
    for block in sorted({0, namespace.nsze - 1, *drawn}):
        mark = EraseMark(namespace.nsid, block, os.urandom(namespace.block_bytes))
        command = nvmespec.block_command(nvmespec.IO_WRITE, mark.nsid, mark.block)
        drive.io("to take our marks", command, data=mark.content)
        if not survives(drive, mark):
            raise failure("the drive does not keep our marks, so an erase could not be checked")
        marks.append(mark)
    drive.io("a flush", nvmespec.flush(namespace.nsid))
    return marks


def survives(drive: Controller, mark: EraseMark) -> bool:
    """Whether the mark can still be read from its block."""
    try:
        found = drive.io("a read", nvmespec.block_command(nvmespec.IO_READ, mark.nsid, mark.block))
    except CommandFailed as error:
        if error.status == nvmespec.STATUS_UNWRITTEN_BLOCK:
            return False
        raise
    return found.startswith(mark.content[:_COMPARED_BYTES])
