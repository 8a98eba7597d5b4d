"""As much of an NVMe driver as it takes to identify and erase a drive: one command at a time.

The numbers are those of the NVMe base specification, as linux/nvme.h has them.
"""

import struct
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Self

from msgspec import Struct

from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.provision.vfio.opening import CONFIG_REGION, OpenDevice

PAGE = 4096
DATA_BYTES = 2 * PAGE
"""What two page pointers reach, so that no list of pages is needed."""
COMMAND_SECONDS = 60

_CAP, _CC, _CSTS, _AQA, _ASQ, _ACQ, _DOORBELLS = 0, 0x14, 0x1C, 0x24, 0x28, 0x30, 0x1000
_ENABLED = 1 | 6 << 16 | 4 << 20  # with the standard sizes of a command and a completion
_READY, _FATAL = 1, 2
_PCI_COMMAND, _MEMORY_AND_DMA_WITHOUT_INTX = 4, 0x406
_CREATE_SUBMISSION_QUEUE, _CREATE_COMPLETION_QUEUE, _IDENTIFY = 0x01, 0x05, 0x06
_DEPTH = 2
# The pages of our memory. The first four are the queues.
_DATA, _METADATA = 4 * PAGE, 6 * PAGE
_COMMAND = struct.Struct("<BxHI8xQQQ6I")


class CommandFailed(Refused):
    def __init__(self, what: str, status: int) -> None:
        problem = f"the drive has refused {what} (NVMe status {status:#x})"
        super().__init__(Reason(Cause.FAULT, problem, "look that status up in the drive's manual"))
        self.status = status


class Description(Struct, frozen=True):
    """From Identify Controller."""

    serial: str
    sharing: int
    number: int
    admin_commands: int
    unallocated: int
    sanitizes: int
    commands: int
    formats: int


class _Queue:
    def __init__(self, number: int) -> None:
        self.number = number
        self.submissions, self.completions = 2 * number * PAGE, (2 * number + 1) * PAGE
        self.sent = 0


class Controller(AbstractContextManager["Controller"]):
    def __init__(self, device: OpenDevice) -> None:
        self.device = device
        self.capabilities = self.register(_CAP) | self.register(_CAP + 4) << 32
        self._admin, self._io = _Queue(0), _Queue(1)
        self._has_io_queue = False

    def __enter__(self) -> Self:
        device = self.device
        device.write(CONFIG_REGION, _PCI_COMMAND, struct.pack("<H", _MEMORY_AND_DMA_WITHOUT_INTX))
        if self.capabilities >> 48 & 0xF:
            raise failure("the drive does not answer, or needs pages of more than 4 KiB")
        self._switch(on=False)
        device.memory[:_DATA] = bytes(_DATA)
        self.set_register(_AQA, (_DEPTH - 1) * 0x10001)
        for register, queue in (_ASQ, self._admin.submissions), (_ACQ, self._admin.completions):
            high, low = divmod(device.iova + queue, 1 << 32)
            self.set_register(register, low)
            self.set_register(register + 4, high)
        self._switch(on=True)
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(Refused):  # VFIO's reset follows
            self._switch(on=False)

    def register(self, offset: int) -> int:
        return int.from_bytes(self.device.read(0, offset, 4), "little")

    def set_register(self, offset: int, value: int) -> None:
        self.device.write(0, offset, value.to_bytes(4, "little"))

    def _switch(self, *, on: bool) -> None:
        self.set_register(_CC, _ENABLED if on else 0)
        seconds = max(self.capabilities >> 24 & 0xFF, 2) / 2
        _wait(lambda: bool(self.register(_CSTS) & _READY) == on, seconds, "its reset")

    def describe(self) -> Description:
        data = self.identify(1)
        serial = data[4:24].decode(errors="replace").strip(" \0")
        return Description(serial, *struct.unpack_from("<76xBxH176xH38xQ24xI188xH2xB", data))

    def identify(self, what: int, namespace: int = 0) -> bytes:
        return self.admin("Identify", _IDENTIFY, namespace, what)[:PAGE]

    def admin(
        self,
        what: str,
        opcode: int,
        namespace: int,
        *words: int,
        data: bytes = b"",
        seconds: float = COMMAND_SECONDS,
    ) -> bytes:
        """`words` begin at the command's tenth. Returns what is in the data buffer afterwards."""
        return self._run(self._admin, what, (opcode, namespace, *words), data, seconds, _DATA)

    def io(self, what: str, opcode: int, namespace: int, *words: int, data: bytes = b"") -> bytes:
        if not self._has_io_queue:
            queue, sized = self._io, (_DEPTH - 1) << 16 | self._io.number
            for command, place in (
                ((_CREATE_COMPLETION_QUEUE, 0, sized, 1), queue.completions),
                ((_CREATE_SUBMISSION_QUEUE, 0, sized, queue.number << 16 | 1), queue.submissions),
            ):
                self._run(self._admin, "a queue", command, b"", COMMAND_SECONDS, place)
            self._has_io_queue = True
        return self._run(self._io, what, (opcode, namespace, *words), data, COMMAND_SECONDS, _DATA)

    def _run(
        self,
        queue: _Queue,
        what: str,
        command: tuple[int, ...],
        data: bytes,
        seconds: float,
        place: int,
    ) -> bytes:
        memory, iova = self.device.memory, self.device.iova
        opcode, namespace, *words = (*command, *[0] * (8 - len(command)))
        lap, slot = divmod(queue.sent, _DEPTH)
        queue.sent += 1
        memory[_DATA : _METADATA + PAGE] = data.ljust(DATA_BYTES + PAGE, b"\0")
        pointers = (iova + _METADATA) * queue.number, iova + place, iova + place + PAGE
        at = queue.submissions + slot * _COMMAND.size
        _COMMAND.pack_into(memory, at, opcode, queue.sent & 0x7FFF, namespace, *pointers, *words)

        def status() -> int:
            return int(struct.unpack_from("<H", memory, queue.completions + slot * 16 + 14)[0])

        def is_done() -> bool:
            if self.register(_CSTS) & _FATAL:
                raise failure(f"the drive has failed, or gone, during {what}")
            return status() & 1 != lap & 1  # the drive flips that bit with each lap

        self._ring(2 * queue.number, queue.sent)
        _wait(is_done, seconds, what)
        self._ring(2 * queue.number + 1, queue.sent)
        if code := status() >> 1 & 0x7FF:
            raise CommandFailed(what, code)
        return memory[_DATA:_METADATA]

    def _ring(self, doorbell: int, count: int) -> None:
        stride = 4 << (self.capabilities >> 32 & 0xF)
        self.set_register(_DOORBELLS + doorbell * stride, count % _DEPTH)


def failure(problem: str) -> Refused:
    return Refused(Reason(Cause.FAULT, problem, "see `dmesg`, and the drive's own log"))


def _wait(condition: Callable[[], bool], seconds: float, what: str) -> None:
    began = time.monotonic()
    while not condition():
        if (waited := time.monotonic() - began) > seconds:
            raise failure(f"the drive has not finished {what} within {seconds:.0f} s")
        time.sleep(min(waited / 10, 0.5))
