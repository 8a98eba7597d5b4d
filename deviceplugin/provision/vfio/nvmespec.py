"""The registers, commands and data layouts of NVMe that we use. Nothing here does I/O.

Short names such as CAP, `oacs` and `cdw10` are those of the NVMe base specification and of
linux/nvme.h, so that they can be looked up there. All numbers are little-endian.
"""

import struct
from collections.abc import Sequence
from typing import Self

from msgspec import Struct

PAGE = 4096
"""The controller's page size, which is the smallest that NVMe has. Identify returns one page."""

# The controller's registers, by their offset in BAR 0.
CAP = 0x00  # Controller Capabilities, 64 bits
VS = 0x08  # Version
CC = 0x14  # Controller Configuration
CSTS = 0x1C  # Controller Status
AQA = 0x24  # Admin Queue Attributes
ASQ = 0x28  # the address of the admin submission queue, 64 bits
ACQ = 0x30  # the address of the admin completion queue, 64 bits
CMBLOC = 0x38  # where the controller memory buffer (CMB) is
CMBSZ = 0x3C  # how large that buffer is
CMBMSC = 0x50  # that buffer's Memory Space Control
CRTO = 0x68  # Controller Ready Timeouts
DOORBELLS = 0x1000

CC_EN = 1 << 0  # enables the controller
CC_CSS_ALL = 6 << 4  # selects every I/O command set that it has, and not only NVM
CC_IOSQES = 6 << 16  # an I/O command has the standard size, 2**6 bytes
CC_IOCQES = 4 << 20  # and so has its completion, 2**4 bytes
CSTS_RDY = 1 << 0  # ready
CSTS_CFS = 1 << 1  # Controller Fatal Status
VS_1_1 = 1 << 16 | 1 << 8  # NVMe 1.1
CMBMSC_CRE = 1 << 0  # makes CMBLOC and CMBSZ show

# The opcodes of admin commands.
ADMIN_CREATE_SQ = 0x01
ADMIN_GET_LOG_PAGE = 0x02
ADMIN_CREATE_CQ = 0x05
ADMIN_IDENTIFY = 0x06
ADMIN_SET_FEATURES = 0x09
ADMIN_NS_ATTACH = 0x15
ADMIN_FORMAT_NVM = 0x80
ADMIN_SANITIZE = 0x84

# The opcodes of I/O commands.
IO_FLUSH = 0x00
IO_WRITE = 0x01
IO_READ = 0x02
IO_WRITE_ZEROES = 0x08

# What Identify is to return: its Controller or Namespace Structure (CNS).
CNS_NAMESPACE = 0x00
CNS_CONTROLLER = 0x01
CNS_ACTIVE_NAMESPACES = 0x02
CNS_NAMESPACE_DESCRIPTORS = 0x03
CNS_ALLOCATED_NAMESPACES = 0x10
CNS_CONTROLLERS_OF_NAMESPACE = 0x12

CSI_NVM = 0
"""The Command Set Identifier of a plain namespace, whose blocks can be written in any order."""

# Format's Secure Erase Settings (SES), and Sanitize's actions (SANACT).
SES_USER_DATA_ERASE = 1
SES_CRYPTO_ERASE = 2
SANACT_BLOCK_ERASE = 2
SANACT_CRYPTO_ERASE = 4

# How the latest sanitize stands, in its log's SSTAT.
SSTAT_COMPLETED = 1
SSTAT_IN_PROGRESS = 2
SSTAT_FAILED = 3
SSTAT_COMPLETED_WITHOUT_DEALLOCATING = 4

STATUS_NAMESPACE_IS_PRIVATE = 0x119
"""The namespace can be attached to only one controller, and another has it."""
STATUS_UNWRITTEN_BLOCK = 0x287
"""How a drive may answer a read of a block that is deallocated, or was never written."""
NAMESPACES_PER_LIST = 1024
COMMAND_BYTES = 64
COMPLETION_BYTES = 16

_NSID_ALL = 0xFFFFFFFF
_LID_SANITIZE_STATUS = 0x81
_SANITIZE_LOG_DWORDS = 128
_PHYSICALLY_CONTIGUOUS = 1 << 0
_FID_NUMBER_OF_QUEUES = 0x07
_FID_HOST_BEHAVIOR = 0x16
_NIDT_CSI = 4
_DESCRIPTOR_HEAD_BYTES = 4
_SEL_ATTACH = 0
_SEL_DETACH = 1


def _number(data: bytes, *, offset: int, size: int) -> int:
    return int.from_bytes(data[offset : offset + size], "little")


def _text(data: bytes, *, offset: int, size: int) -> str:
    return data[offset : offset + size].decode(errors="replace").strip(" \0")


def _bits(value: int, high: int, low: int) -> int:
    """The field that the specification writes as "bits high:low". Both ends belong to it."""
    width = high - low + 1
    return (value >> low) & ((1 << width) - 1)


def _bit(value: int, position: int) -> bool:
    return bool(value & (1 << position))


class ControllerCapabilities(Struct, frozen=True):
    """The register CAP."""

    to: int
    """Timeout: how long the controller may take to be enabled or disabled, in half seconds."""
    dstrd: int
    """Doorbell Stride: the doorbells are `4 << dstrd` bytes apart."""
    has_other_command_sets: bool
    """From CSS: the controller can have namespaces that are not plain, such as zoned ones."""
    mpsmin: int
    """Memory Page Size Minimum: the controller's smallest page has `PAGE << mpsmin` bytes."""
    pmrs: bool
    """The controller has a persistent memory region."""
    cmbs: bool
    """The controller has a memory buffer, which shows only once CMBMSC_CRE is set."""
    crwms: bool
    """The register CRTO says how long the controller may take to be enabled."""

    @classmethod
    def parse(cls, cap: int) -> Self:
        return cls(
            to=_bits(cap, 31, 24),
            dstrd=_bits(cap, 35, 32),
            has_other_command_sets=_bit(cap, 43),
            mpsmin=_bits(cap, 51, 48),
            pmrs=_bit(cap, 56),
            cmbs=_bit(cap, 57),
            crwms=_bit(cap, 59),
        )


def ready_timeout(crto: int) -> int:
    """CRWMT: how long the controller may take to be ready with its media, in half seconds."""
    return _bits(crto, 15, 0)


class ControllerMemoryBuffer(Struct, frozen=True):
    """Where the controller's memory buffer lies, in bytes. The size is 0 if there is none."""

    bar: int
    offset: int
    size: int

    @classmethod
    def parse(cls, cmbloc: int, cmbsz: int) -> Self:
        bir, ofst = _bits(cmbloc, 2, 0), _bits(cmbloc, 31, 12)
        szu, sz = _bits(cmbsz, 11, 8), _bits(cmbsz, 31, 12)
        unit = PAGE * 16**szu
        return cls(bar=bir, offset=ofst * unit, size=sz * unit)


class IdentifyController(Struct, frozen=True):
    """What a controller says of itself."""

    sn: str
    """Serial Number."""
    mn: str
    """Model Number, which is a name."""
    cmic: int
    """Controller Multi-Path I/O and Namespace Sharing Capabilities."""
    cntlid: int
    """Controller ID."""
    ctratt: int
    """Controller Attributes."""
    crdt: tuple[int, ...]
    """The three Command Retry Delay Times, in tenths of a second."""
    oacs: int
    """Optional Admin Command Support."""
    unvmcap: int
    """Unallocated NVM Capacity: the bytes that belong to no namespace."""
    sanicap: int
    """Sanitize Capabilities."""
    nn: int
    """Number of Namespaces: the highest ID that one can have."""
    oncs: int
    """Optional NVM Command Support."""
    fna: int
    """Format NVM Attributes."""

    @classmethod
    def parse(cls, data: bytes) -> Self:
        return cls(
            sn=_text(data, offset=4, size=20),
            mn=_text(data, offset=24, size=40),
            cmic=_number(data, offset=76, size=1),
            cntlid=_number(data, offset=78, size=2),
            ctratt=_number(data, offset=96, size=4),
            crdt=tuple(_number(data, offset=offset, size=2) for offset in (128, 130, 132)),
            oacs=_number(data, offset=256, size=2),
            unvmcap=_number(data, offset=296, size=8),  # the lower half of 16 bytes
            sanicap=_number(data, offset=328, size=4),
            nn=_number(data, offset=516, size=4),
            oncs=_number(data, offset=520, size=2),
            fna=_number(data, offset=524, size=1),
        )

    @property
    def may_have_other_controllers(self) -> bool:
        return _bit(self.cmic, 1)

    @property
    def is_vf(self) -> bool:
        return _bit(self.cmic, 2)

    @property
    def has_extended_formats(self) -> bool:
        return _bit(self.ctratt, 15)

    @property
    def has_format(self) -> bool:
        return _bit(self.oacs, 1)

    @property
    def has_namespace_management(self) -> bool:
        return _bit(self.oacs, 3)

    @property
    def has_crypto_sanitize(self) -> bool:
        return _bit(self.sanicap, 0)

    @property
    def has_block_sanitize(self) -> bool:
        return _bit(self.sanicap, 1)

    @property
    def has_write_zeroes(self) -> bool:
        return _bit(self.oncs, 3)

    @property
    def has_crypto_format(self) -> bool:
        return _bit(self.fna, 2)


class IdentifyNamespace(Struct, frozen=True):
    """What a controller says of one namespace, and of the block format (LBAF) that it is in."""

    nsid: int
    """Namespace ID."""
    nsze: int
    """Namespace Size, in blocks."""
    lbaf: int
    """The index of the block format. It comes from FLBAS, as does `mset`."""
    mset: int
    """Metadata Settings: 1 if a block's metadata travels at the end of its data."""
    pi: int
    """The type of Protection Information. It comes from DPS, as does `pil`."""
    pil: int
    """Protection Information Location: 1 if that comes first in the metadata."""
    ms: int
    """Metadata Size: the bytes of metadata for each block."""
    lbads: int
    """LBA Data Size: a block has 2**lbads bytes."""

    @classmethod
    def parse(cls, nsid: int, data: bytes) -> Self:
        flbas = _number(data, offset=26, size=1)
        dps = _number(data, offset=29, size=1)
        lbaf = _bits(flbas, 6, 5) << 4 | _bits(flbas, 3, 0)
        format_entry = 128 + 4 * lbaf  # the table of formats begins at byte 128
        return cls(
            nsid=nsid,
            nsze=_number(data, offset=0, size=8),
            lbaf=lbaf,
            mset=_bits(flbas, 4, 4),
            pi=_bits(dps, 2, 0),
            pil=_bits(dps, 3, 3),
            ms=_number(data, offset=format_entry, size=2),
            lbads=_number(data, offset=format_entry + 2, size=1),
        )

    @property
    def block_bytes(self) -> int:
        return 1 << self.lbads


class SanitizeLog(Struct, frozen=True):
    """The Sanitize Status log page."""

    sprog: int
    """Sanitize Progress, in parts of 65536."""
    status: int
    """The part of SSTAT that says how the latest sanitize stands."""

    @classmethod
    def parse(cls, data: bytes) -> Self:
        sstat = _number(data, offset=2, size=2)
        return cls(sprog=_number(data, offset=0, size=2), status=_bits(sstat, 2, 0))

    @property
    def percent(self) -> int:
        return self.sprog * 100 // 65536


class NvmeCompletion(Struct, frozen=True):
    """An entry of a completion queue."""

    phase: int
    """Phase Tag: 1 on the controller's first lap of the queue, 0 on the next, and so on."""
    status: int
    """The Status Code, with its type in the bits above it. 0 is success."""
    crd: int
    """Command Retry Delay: which of the controller's three delays applies, or 0 for none."""
    dnr: bool
    """Do Not Retry: the same command would fail again."""

    @classmethod
    def parse(cls, entry: bytes) -> Self:
        status_field = _number(entry, offset=14, size=2)
        return cls(
            phase=_bits(status_field, 0, 0),
            status=_bits(status_field, 11, 1),
            crd=_bits(status_field, 13, 12),
            dnr=_bit(status_field, 15),
        )


def parse_namespace_list(data: bytes) -> list[int]:
    """The IDs in a list of namespaces, with the zeroes that fill it up."""
    return [nsid for (nsid,) in struct.iter_unpack("<I", data)]


def parse_command_set(descriptors: bytes) -> int | None:
    """The CSI among a namespace's descriptors, each of which begins with its type and length."""
    offset = 0
    while offset + _DESCRIPTOR_HEAD_BYTES < len(descriptors):
        nidt, nidl = descriptors[offset], descriptors[offset + 1]
        if not nidl:
            break
        if nidt == _NIDT_CSI:
            return descriptors[offset + _DESCRIPTOR_HEAD_BYTES]
        offset += _DESCRIPTOR_HEAD_BYTES + nidl
    return None


def parse_controller_list(data: bytes) -> list[int]:
    """A list of controllers is their count, followed by their IDs."""
    count, *cntlids = (number for (number,) in struct.iter_unpack("<H", data))
    return cntlids[:count]


def controller_list(cntlids: Sequence[int]) -> bytes:
    return struct.pack(f"<H{len(cntlids)}H", len(cntlids), *cntlids)


def host_behavior(about: IdentifyController) -> bytes:
    """The data of `set_host_behavior`. It turns on what this controller has, of two features."""
    acre = bool(about.crdt[0])  # the controller may ask for a delay before a retry
    etdas = False  # about telemetry
    lbafee = about.has_extended_formats  # without it, a namespace in such a format stays hidden
    return bytes([acre, etdas, lbafee])


class NvmeCommand(Struct, frozen=True):
    """What a command asks for. The meaning of its command dwords (CDW) depends on the opcode."""

    opcode: int
    nsid: int = 0
    cdw10: int = 0
    cdw11: int = 0
    cdw12: int = 0

    def pack(self, *, cid: int, mptr: int, prp1: int, prp2: int) -> bytes:
        """The entry for a submission queue. Every field that is not named here is 0.

        `cid` is the command's ID. The others are the addresses of its metadata, and of the first
        and second page of its data.
        """
        entry = bytearray(COMMAND_BYTES)
        struct.pack_into("<B", entry, 0, self.opcode)
        struct.pack_into("<H", entry, 2, cid)
        struct.pack_into("<I", entry, 4, self.nsid)
        struct.pack_into("<Q", entry, 16, mptr)
        struct.pack_into("<QQ", entry, 24, prp1, prp2)
        struct.pack_into("<III", entry, 40, self.cdw10, self.cdw11, self.cdw12)
        return bytes(entry)


def admin_queue_attributes(entries: int) -> int:
    """The value of AQA for two queues of that size. NVMe counts sizes from 0, here and below."""
    asqs = acqs = entries - 1
    return acqs << 16 | asqs


def create_completion_queue(qid: int, entries: int) -> NvmeCommand:
    qsize = entries - 1
    return NvmeCommand(ADMIN_CREATE_CQ, cdw10=qsize << 16 | qid, cdw11=_PHYSICALLY_CONTIGUOUS)


def create_submission_queue(qid: int, entries: int) -> NvmeCommand:
    """Creates a queue whose commands complete in the completion queue with the same ID."""
    qsize, cqid = entries - 1, qid
    cdw11 = cqid << 16 | _PHYSICALLY_CONTIGUOUS
    return NvmeCommand(ADMIN_CREATE_SQ, cdw10=qsize << 16 | qid, cdw11=cdw11)


def set_one_io_queue() -> NvmeCommand:
    """Asks for one pair of I/O queues, which a controller has to hear before any is created."""
    return NvmeCommand(ADMIN_SET_FEATURES, cdw10=_FID_NUMBER_OF_QUEUES, cdw11=0)


def set_host_behavior() -> NvmeCommand:
    return NvmeCommand(ADMIN_SET_FEATURES, cdw10=_FID_HOST_BEHAVIOR)


def attach_namespace(nsid: int) -> NvmeCommand:
    """Attaches a namespace to the controllers that the command's data lists."""
    return NvmeCommand(ADMIN_NS_ATTACH, nsid, cdw10=_SEL_ATTACH)


def detach_namespace(nsid: int) -> NvmeCommand:
    return NvmeCommand(ADMIN_NS_ATTACH, nsid, cdw10=_SEL_DETACH)


def get_sanitize_log() -> NvmeCommand:
    numdl = _SANITIZE_LOG_DWORDS - 1
    return NvmeCommand(ADMIN_GET_LOG_PAGE, _NSID_ALL, cdw10=numdl << 16 | _LID_SANITIZE_STATUS)


def format_nvm(namespace: IdentifyNamespace, ses: int) -> NvmeCommand:
    """Erases a namespace as `ses` says, and keeps its block format and protection as they are."""
    cdw10 = _bits(namespace.lbaf, 3, 0)  # LBAFL
    cdw10 |= namespace.mset << 4
    cdw10 |= namespace.pi << 5
    cdw10 |= namespace.pil << 8
    cdw10 |= ses << 9
    cdw10 |= _bits(namespace.lbaf, 5, 4) << 12  # LBAFU
    return NvmeCommand(ADMIN_FORMAT_NVM, namespace.nsid, cdw10=cdw10)


def block_command(opcode: int, nsid: int, slba: int, blocks: int = 1) -> NvmeCommand:
    """A Read, Write or Write Zeroes that starts at the block `slba`, with none of its options."""
    nlb = blocks - 1
    return NvmeCommand(opcode, nsid, cdw10=_bits(slba, 31, 0), cdw11=_bits(slba, 63, 32), cdw12=nlb)


def flush(nsid: int) -> NvmeCommand:
    return NvmeCommand(IO_FLUSH, nsid)
