"""As much of an NVMe driver as it takes to identify and erase a drive: one command at a time.

A controller takes commands from a submission queue and answers in a completion queue. Both are
rings in our memory, which it reaches by DMA. We write a command into the ring, and say so in a
register called a doorbell. Then we poll for the completion, so no interrupt is needed. One pair
of queues is for admin commands, such as Identify and Format, and a second is for reads and writes.

A controller is brought up, and a command retried, as Linux's driver does it. That is what makers
test their drives against.

The pages of the memory that the controller can reach:

    0, 1   the admin queues: submission, completion
    2, 3   the I/O queues: submission, completion
    4, 5   the data of the current command
    6      its metadata
"""

import struct
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Self

from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.provision.vfio import nvmespec, uapi
from deviceplugin.provision.vfio.nvmespec import (
    PAGE,
    ControllerCapabilities,
    IdentifyController,
    NvmeCommand,
    NvmeCompletion,
)
from deviceplugin.provision.vfio.opening import OpenDevice

DATA_BYTES = 2 * PAGE
"""The most data that a command can have: what its two page pointers reach without a list."""
METADATA_BYTES = PAGE
COMMAND_SECONDS = 60

_DATA_OFFSET = 4 * PAGE
_METADATA_OFFSET = _DATA_OFFSET + DATA_BYTES
_QUEUE_ENTRIES = 2
"""The smallest queue that NVMe allows. One entry always stays empty, so it takes one command."""
_COMMAND_IDS = 0x8000
_REGISTER_BYTES = 4
_NO_ANSWER = 0xFFFFFFFF
"""How a register reads if the drive is off the bus."""
_RETRY_PAUSES = 0.1, 0.5, 1, 2, 4
"""The least seconds before each retry of a command."""

_SLOW_TO_DISABLE = {
    "144d:a821",  # Samsung PM1725
    "144d:a822",  # Samsung PM1725a
    "1bb1:0100",  # Seagate Nytro
    "1c58:0003",  # HGST
    "1c58:0023",  # WD SN200
    "1c5f:0540",  # Memblaze PBlaze4
}
"""The models whose status must not be read too soon after they are disabled.

They have NVME_QUIRK_DELAY_BEFORE_CHK_RDY in Linux.
"""
_DISABLE_DELAY_SECONDS = 2.3

# The command register of PCI's config space, as in linux/pci_regs.h.
_PCI_COMMAND = 0x04
_PCI_COMMAND_MEMORY = 0x2
_PCI_COMMAND_MASTER = 0x4  # allows DMA
_PCI_COMMAND_INTX_DISABLE = 0x400


class CommandFailed(Refused):
    """The drive has completed a command with a status other than success."""

    def __init__(self, what: str, status: int) -> None:
        problem = f"the drive has refused {what} (NVMe status {status:#x})"
        super().__init__(_misbehaves(problem))
        self.status = status


class _QueuePair:
    """A submission queue and its completion queue. The two move in step."""

    def __init__(self, qid: int) -> None:
        self.qid = qid
        self.submission_offset = 2 * qid * PAGE
        self.completion_offset = self.submission_offset + PAGE
        self.submission_doorbell = 2 * qid
        self.completion_doorbell = 2 * qid + 1
        self.sent = 0
        """How many commands have been sent so far."""


class Controller(AbstractContextManager["Controller"]):
    """The NVMe controller of an open device. It is enabled for the length of the `with` block.

    Wherever a method takes `what`, that is the command's name in the message of a failure.
    """

    capabilities: ControllerCapabilities
    about: IdentifyController
    """What the controller said of itself when it was enabled."""

    def __init__(self, device: OpenDevice) -> None:
        self.device = device
        self._admin = _QueuePair(0)
        self._io = _QueuePair(1)
        self._has_io_queues = False
        self._retry_delays: tuple[int, ...] = ()

    def __enter__(self) -> Self:
        device = self.device
        pci_command = _PCI_COMMAND_MEMORY | _PCI_COMMAND_MASTER | _PCI_COMMAND_INTX_DISABLE
        device.write(
            uapi.VFIO_PCI_CONFIG_REGION_INDEX, _PCI_COMMAND, struct.pack("<H", pci_command)
        )
        self._read_capabilities()
        if self.capabilities.mpsmin:  # a drive that does not answer reads as all ones
            raise failure("the drive does not answer, or needs pages of more than 4 KiB")
        self._disable()
        device.memory[:_DATA_OFFSET] = bytes(_DATA_OFFSET)  # empties the queues
        self.set_register(nvmespec.AQA, nvmespec.admin_queue_attributes(_QUEUE_ENTRIES))
        self._set_wide_register(nvmespec.ASQ, device.iova + self._admin.submission_offset)
        self._set_wide_register(nvmespec.ACQ, device.iova + self._admin.completion_offset)
        self._enable()
        self.about = IdentifyController.parse(self.identify(nvmespec.CNS_CONTROLLER))
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(Refused):  # VFIO's reset follows
            self._disable()

    def register(self, offset: int) -> int:
        """Reads a register of 32 bits."""
        data = self.device.read(uapi.VFIO_PCI_BAR0_REGION_INDEX, offset, _REGISTER_BYTES)
        return int.from_bytes(data, "little")

    def set_register(self, offset: int, value: int) -> None:
        data = value.to_bytes(_REGISTER_BYTES, "little")
        self.device.write(uapi.VFIO_PCI_BAR0_REGION_INDEX, offset, data)

    def _wide_register(self, offset: int) -> int:
        """Reads a register of 64 bits, in two halves."""
        low = self.register(offset)
        high = self.register(offset + _REGISTER_BYTES)
        return high << 32 | low

    def _set_wide_register(self, offset: int, value: int) -> None:
        high, low = divmod(value, 1 << 32)
        self.set_register(offset, low)
        self.set_register(offset + _REGISTER_BYTES, high)

    def _read_capabilities(self) -> None:
        self.capabilities = ControllerCapabilities.parse(self._wide_register(nvmespec.CAP))

    def _disable(self) -> None:
        """Disables the controller, which resets it."""
        self.set_register(nvmespec.CC, 0)
        if self.device.pci_id in _SLOW_TO_DISABLE:
            time.sleep(_DISABLE_DELAY_SECONDS)
        self._await_readiness(False, self.capabilities.to)

    def _enable(self) -> None:
        configuration = nvmespec.CC_IOSQES | nvmespec.CC_IOCQES
        if self.capabilities.has_other_command_sets:  # or their namespaces would stay hidden
            configuration |= nvmespec.CC_CSS_ALL
        self.set_register(nvmespec.CC, configuration)
        self._read_capabilities()  # the timeout can depend on that configuration
        timeout = self.capabilities.to
        if self.capabilities.crwms:
            timeout = max(timeout, nvmespec.ready_timeout(self.register(nvmespec.CRTO)))
        self.set_register(nvmespec.CC, configuration | nvmespec.CC_EN)
        self._await_readiness(True, timeout)

    def _await_readiness(self, is_ready: bool, half_seconds: int) -> None:
        def has_followed() -> bool:
            status = self.register(nvmespec.CSTS)
            if status == _NO_ANSWER:
                raise failure("the drive has gone during its reset")
            return bool(status & nvmespec.CSTS_RDY) == is_ready

        _wait_until(has_followed, max(half_seconds / 2, 1), "its reset")

    def reveal_all_namespaces(self) -> None:
        """Tells the controller what we can deal with. Call it before namespaces are listed."""
        behavior = nvmespec.host_behavior(self.about)
        if any(behavior):
            self.admin("Host Behavior Support", nvmespec.set_host_behavior(), data=behavior)
            self._retry_delays = self.about.crdt

    def identify(self, cns: int, nsid: int = 0) -> bytes:
        """The page that Identify returns. `cns` says which one."""
        command = NvmeCommand(nvmespec.ADMIN_IDENTIFY, nsid, cdw10=cns)
        return self.admin("Identify", command)[:PAGE]

    def admin(
        self,
        what: str,
        command: NvmeCommand,
        *,
        data: bytes = b"",
        seconds: float = COMMAND_SECONDS,
    ) -> bytes:
        """Runs an admin command, and returns what is in the data buffer afterwards."""
        return self._run(self._admin, what, command, data=data, seconds=seconds)

    def io(self, what: str, command: NvmeCommand, *, data: bytes = b"") -> bytes:
        """Runs an I/O command, and returns what is in the data buffer afterwards."""
        if not self._has_io_queues:
            self._create_io_queues()
        return self._run(self._io, what, command, data=data)

    def _create_io_queues(self) -> None:
        """The completion queue comes first, since the submission queue refers to it."""
        queues = self._io
        self.admin("the number of queues", nvmespec.set_one_io_queue())
        command = nvmespec.create_completion_queue(queues.qid, _QUEUE_ENTRIES)
        self._run(self._admin, "a queue", command, points_at=queues.completion_offset)
        command = nvmespec.create_submission_queue(queues.qid, _QUEUE_ENTRIES)
        self._run(self._admin, "a queue", command, points_at=queues.submission_offset)
        self._has_io_queues = True

    def _run(
        self,
        queues: _QueuePair,
        what: str,
        command: NvmeCommand,
        *,
        data: bytes = b"",
        seconds: float = COMMAND_SECONDS,
        points_at: int = _DATA_OFFSET,
    ) -> bytes:
        """Runs a command, and returns what is in the data buffer afterwards.

        It raises CommandFailed if the drive refuses for good, or each time. `points_at` is the
        offset in our memory that the command's data pointer gets.
        """
        pauses = list(_RETRY_PAUSES)
        while True:
            answer = self._send(queues, what, command, data, seconds, points_at)
            if not answer.status:
                return self.device.memory[_DATA_OFFSET:_METADATA_OFFSET]
            is_final = answer.dnr or answer.status == nvmespec.STATUS_UNWRITTEN_BLOCK
            if is_final or not pauses:
                raise CommandFailed(what, answer.status)
            time.sleep(max(pauses.pop(0), self._seconds_asked_for(answer)))

    def _seconds_asked_for(self, answer: NvmeCompletion) -> float:
        """How long the controller wants us to wait before a retry."""
        if not (answer.crd and self._retry_delays):
            return 0
        return self._retry_delays[answer.crd - 1] / 10

    def _send(
        self,
        queues: _QueuePair,
        what: str,
        command: NvmeCommand,
        data: bytes,
        seconds: float,
        points_at: int,
    ) -> NvmeCompletion:
        """Sends a command once, and waits for its completion."""
        memory, iova = self.device.memory, self.device.iova
        lap, slot = divmod(queues.sent, _QUEUE_ENTRIES)
        queues.sent += 1
        buffer_bytes = DATA_BYTES + METADATA_BYTES
        memory[_DATA_OFFSET : _DATA_OFFSET + buffer_bytes] = data.ljust(buffer_bytes, b"\0")
        entry = command.pack(
            cid=queues.sent % _COMMAND_IDS,
            mptr=iova + _METADATA_OFFSET if queues is self._io else 0,
            prp1=iova + points_at,
            prp2=iova + points_at + PAGE,
        )
        start = queues.submission_offset + slot * nvmespec.COMMAND_BYTES
        memory[start : start + nvmespec.COMMAND_BYTES] = entry

        def is_done() -> bool:
            if self.register(nvmespec.CSTS) & nvmespec.CSTS_CFS:
                raise failure(f"the drive has failed, or gone, during {what}")
            phase_of_this_lap = (lap + 1) % 2
            return self._completion(queues, slot).phase == phase_of_this_lap

        next_slot = queues.sent % _QUEUE_ENTRIES
        self._ring(queues.submission_doorbell, next_slot)
        _wait_until(is_done, seconds, what)
        self._ring(queues.completion_doorbell, next_slot)
        return self._completion(queues, slot)

    def _completion(self, queues: _QueuePair, slot: int) -> NvmeCompletion:
        start = queues.completion_offset + slot * nvmespec.COMPLETION_BYTES
        return NvmeCompletion.parse(self.device.memory[start : start + nvmespec.COMPLETION_BYTES])

    def _ring(self, doorbell: int, next_slot: int) -> None:
        """Tells the controller up to where we have written a queue, or read it."""
        stride = _REGISTER_BYTES << self.capabilities.dstrd
        self.set_register(nvmespec.DOORBELLS + doorbell * stride, next_slot)


def failure(problem: str) -> Refused:
    """The exception to raise for a drive that misbehaves."""
    return Refused(_misbehaves(problem))


def _misbehaves(problem: str) -> Reason:
    remedy = "try again; if that fails too, switch the node off and on, or else replace the drive"
    return Reason(Cause.FAULT, problem, remedy)


def _wait_until(condition: Callable[[], bool], seconds: float, what: str) -> None:
    """Polls ever more slowly, since a read is done at once and a Format can take an hour."""
    began = time.monotonic()
    while not condition():
        waited = time.monotonic() - began
        if waited > seconds:
            raise failure(f"the drive has not finished {what} within {seconds:.0f} s")
        time.sleep(min(waited / 10, 0.5))
