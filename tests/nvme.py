"""An NVMe controller behind a plain file. It checks each command, and can refuse, hang and lie.

It can also have the habits of real drives that Linux's driver allows for.
"""

import mmap
import struct
import threading
import time

from deviceplugin.provision.vfio.opening import STAND_IN_BYTES as REGION

IOVA, BAR0, BUFFER, CONFIG = 1 << 24, REGION, 3 * REGION, 8 * REGION
BLOCK, BLOCKS, BUFFER_BYTES = 512, 40_000, 8192
SECRET = b"a tenant's secret".ljust(BLOCK, b".")
DO_NOT_RETRY, FIRST_RETRY_DELAY = 0x4000, 0x800
INVALID_FIELD, OUT_OF_SEQUENCE = 0x2 | DO_NOT_RETRY, 0xC | DO_NOT_RETRY
SANITIZE_FAILED, SANITIZING, WRITE_PROTECTED = 0x1C | DO_NOT_RETRY, 0x1D, 0x20 | DO_NOT_RETRY
NOT_READY, PRIVATE = 0x82, 0x119 | DO_NOT_RETRY
OURS, OTHER_PORT = 0x41, 0x42
MODEL = "Simulated SSD"
READY, FATAL = 1, 2
METHODS = ("crypto sanitize", "block sanitize", "format 2", "format 1", "write zeroes")


class Drive:
    def __init__(self, serial, methods=METHODS):
        self.serial, self.methods = serial, methods
        self.namespaces = {1: {0: SECRET, 777: SECRET}}
        """The blocks that are not blank."""
        self.model, self.version = MODEL, (1, 4)
        self.detached, self.unallocated = set(), 0
        self.at_other_port = set()
        """The namespaces that are attached to the second controller, which it always has."""
        self.is_dual_port = self.manages_namespaces = self.lists_namespaces = True
        self.zoned, self.extended = set(), set()
        """The namespaces that show only with all command sets on, or with the extended formats."""
        self.hidden, self.appears_in_erase = set(), set()
        """The namespaces that never show, and those that show only once an erase has begun."""
        self.not_ready = 0
        """How many I/O commands it still answers with "not ready"."""
        self.retry_delay = self.start_seconds = self.rest_seconds = 0
        """How long it wants between two tries, takes to be ready, and needs after a disable."""
        self.buffer_bytes = BUFFER_BYTES
        self.has_buffer = self.is_write_protected = False
        self.erases, self.violations = [], []
        self.behaviour = None
        """How it takes an erase: "refuses", "dies", "lies" or "fails"."""
        self.may_finish = threading.Event()
        self.may_finish.set()
        self.sanitize_status, self._sanitizing, self._thread = 0, False, None

    @property
    def has_secret(self):
        return any(SECRET in blocks.values() for blocks in self.namespaces.values())

    def attach(self, directory):
        """Makes it the drive of that sysfs directory."""
        self.close()
        # Emptying the old file would end with SIGBUS whoever still has it mapped.
        (directory / "registers").unlink(missing_ok=True)
        with open(directory / "registers", "xb+") as file:
            file.truncate(9 * REGION)
            self.memory = mmap.mmap(file.fileno(), 0)
        capabilities = 1 | 2 << 24 | 1 << 37 | bool(self.zoned) << 43 | self.has_buffer << 57
        capabilities |= bool(self.start_seconds) << 59
        major, minor = self.version
        struct.pack_into("<QI", self.memory, BAR0, capabilities, major << 16 | minor << 8)
        struct.pack_into("<I", self.memory, BAR0 + 0x68, 120 * bool(self.start_seconds))
        self._disabled_at = self._retry_at = 0
        self.memory[BUFFER : BUFFER + BLOCK] = SECRET if self.has_buffer else bytes(BLOCK)
        self._stopped, self._queues = threading.Event(), {}
        self._thread = threading.Thread(target=self._run)
        self._thread.start()
        return self

    def close(self):
        if self._thread:
            self._stopped.set()
            self._thread.join()
        assert not self.violations

    def _register(self, offset, layout="<I"):
        return struct.unpack_from(layout, self.memory, BAR0 + offset)[0]

    def _run(self):
        while not self._stopped.wait(0.0002 if self._queues else 0.01):
            if self._sanitizing and self.may_finish.is_set():
                self._sanitizing = False
                self.sanitize_status = 3 if self.behaviour == "fails" else 1
                self._wipe(self.namespaces)
            if self.has_buffer and self._register(0x50) & 1:
                struct.pack_into(
                    "<II", self.memory, BAR0 + 0x38, 2, self.buffer_bytes // 4096 << 12
                )
            if bool(self._register(0x14) & 1) != bool(self._queues):
                self._switch()
            for number, queue in list(self._queues.items()):
                if self._register(0x1000 + 8 * number) != queue["taken"] % 2:
                    self._take(number, queue)

    def _switch(self):
        if self._queues:
            self._queues = {}
            self.memory[BAR0 + 0x1000 : BAR0 + 0x1010] = bytes(16)
            self._disabled_at = time.monotonic()
        else:
            self._stopped.wait(self.start_seconds)
            self._has_all_sets = bool(self.zoned) and self._register(0x14) & 0x70 == 0x60
            self._has_queue_count = self._knows_extended = self._honours_delays = False
            configuration = self._register(0x14) & ~(0x60 * self._has_all_sets)
            settings = configuration, self._register(0x24), self.memory[CONFIG + 4] & 6
            self._expect(settings == (0x460001, 0x10001, 6), "how it is enabled")
            self._expect(time.monotonic() - self._disabled_at >= self.rest_seconds, "its rest")
            places = (self._register(at, "<Q") - IOVA for at in (0x28, 0x30))
            self._queues = {0: dict(zip(("in", "out", "taken"), (*places, 0), strict=True))}
        struct.pack_into("<I", self.memory, BAR0 + 0x1C, bool(self._queues))

    def _expect(self, condition, what):
        if not condition:
            self.violations.append(what)

    def _take(self, number, queue):
        lap, slot = divmod(queue["taken"], 2)
        fields = struct.unpack_from("<BBHIQQQQ6I", self.memory, queue["in"] + 64 * slot)
        opcode, flags, _, namespace, reserved, _, self._data, _, *words = fields
        self._data -= IOVA
        self._expect(not (flags or reserved or self._data % 4096), "a command's head")
        status = (self._io if number else self._admin)(opcode, namespace, words)
        if status != "later":
            queue["taken"] += 1
            at = queue["out"] + 16 * slot + 14
            struct.pack_into("<H", self.memory, at, (status or 0) << 1 | (lap + 1) % 2)

    def _answer(self, *fields):
        page = bytearray(4096)
        for offset, layout, *values in fields:
            struct.pack_into(layout, page, offset, *values)
        self.memory[self._data : self._data + 4096] = page

    def _admin(self, opcode, namespace, words):
        match opcode, words:
            case 0x06, [what, 0, 0, 0, 0, 0]:
                return self._identify(what, namespace)
            case 0x09, [0x07, 0, 0, 0, 0, 0]:
                self._has_queue_count = True
            case 0x09, [0x16, 0, 0, 0, 0, 0] if self.extended or self.retry_delay:
                self._honours_delays, _, self._knows_extended = self.memory[
                    self._data : self._data + 3
                ]
            case 0x05, [0x10001, 1, 0, 0, 0, 0]:
                if not self._has_queue_count:
                    return OUT_OF_SEQUENCE
                self._completions = self._data
            case 0x01, [0x10001, 0x10001, 0, 0, 0, 0]:
                self._queues[1] = {"in": self._data, "out": self._completions, "taken": 0}
            case 0x02, [0x7F0081, 0, 0, 0, 0, 0] if namespace == 0xFFFFFFFF:
                self._answer((0, "<HH", 0x8000, 2 if self._sanitizing else self.sanitize_status))
            case _ if self._sanitizing:
                return SANITIZING
            case 0x15, [0, 0, 0, 0, 0, 0] if self.manages_namespaces:
                self._expect(struct.unpack_from("<HH", self.memory, self._data) == (1, OURS), "us")
                if namespace in self.at_other_port:
                    return PRIVATE
                self.detached.discard(namespace)
            case 0x15, [1, 0, 0, 0, 0, 0]:
                listed = struct.unpack_from("<HH", self.memory, self._data)
                self._expect(listed == (1, OTHER_PORT), "whom to detach from")
                self.at_other_port.remove(namespace)
            case 0x84, [2 | 4 as action, 0, 0, 0, 0, 0] if namespace == 0:
                return self._erase("crypto sanitize" if action == 4 else "block sanitize")
            case 0x80, [0x201 | 0x401 as setting, 0, 0, 0, 0, 0]:  # and its block size stays
                return self._erase(f"format {setting >> 9}", namespace)
            case _:
                self.violations.append(f"the command {opcode:#x} {words}")
                return INVALID_FIELD
        return 0

    def _allocated(self):
        return self.namespaces.keys() - self.appears_in_erase

    def _active(self):
        out_of_sight = self.detached | self.hidden
        out_of_sight |= set() if self._has_all_sets else self.zoned
        out_of_sight |= set() if self._knows_extended else self.extended
        return self._allocated() - out_of_sight

    def _identify(self, what, namespace):
        if self.version < (1, 1):
            what &= 1  # it has one bit for that, and takes any other page for one of those two
        if what == 1:
            self._identify_controller()
        elif what == 0:
            size = BLOCKS * (namespace in self._active())
            self._answer((0, "<Q", size), (26, "B", 1), (132, "<HB", 0, 9))
        elif what == 2 and not self.lists_namespaces:
            return INVALID_FIELD
        elif what == 2 or (what == 0x10 and self.manages_namespaces):
            listed = self._active() if what == 2 else self._allocated()
            later = sorted(each for each in listed if each > namespace)
            self._answer((0, f"<{len(later)}I", *later))
        elif what == 0x13:
            self._answer((0, "<3H", 2, OURS, OTHER_PORT))
        elif what == 3:  # a UUID comes before the command set
            self._answer((0, "BB", 3, 16), (20, "BBxxB", 4, 1, 2 * (namespace in self.zoned)))
        else:
            self._expect(what == 0x12 and self.manages_namespaces, "Identify")
            attached = [OURS] * (namespace not in self.detached)
            attached += [OTHER_PORT] * (namespace in self.at_other_port)
            self._answer((0, f"<{len(attached) + 1}H", len(attached), *attached))
        return 0

    def _identify_controller(self):
        has = self.methods.__contains__
        self._answer(
            (4, "20s40s", self.serial.encode().ljust(20), self.model.encode().ljust(40)),
            (76, "<BxH", 3 * self.is_dual_port, OURS),
            (96, "<I", bool(self.extended) << 15),
            (128, "<H", round(self.retry_delay * 10)),
            (256, "<H", 8 * self.manages_namespaces | 2 * (has("format 1") or has("format 2"))),
            (296, "<Q", self.unallocated),
            (328, "<I", has("crypto sanitize") | has("block sanitize") << 1),
            (516, "<IHxxB", 8, has("write zeroes") << 3, has("format 2") << 2),
        )

    def _erase(self, method, namespace=None):
        self._expect(method in self.methods, method)
        if self.behaviour == "refuses":
            return INVALID_FIELD
        if self.behaviour == "dies":  # it sets its fatal status, and yet completes the command
            struct.pack_into("<I", self.memory, BAR0 + 0x1C, READY | FATAL)
        if namespace and not self.may_finish.is_set():
            time.sleep(0.01)
            return "later"
        self.erases.append(method)
        self.appears_in_erase = set()
        self._sanitizing = not namespace
        self._wipe([namespace] if namespace else [])
        return 0

    def _wipe(self, namespaces):
        for namespace in () if self.behaviour in ("lies", "fails") else namespaces:
            self.namespaces[namespace].clear()

    def _io(self, opcode, namespace, words):
        if self._sanitizing or self.sanitize_status == 3:
            return SANITIZING if self._sanitizing else SANITIZE_FAILED
        self._expect(time.monotonic() >= self._retry_at, "the delay before a retry")
        if self.not_ready:
            self.not_ready -= 1
            if not self._honours_delays:
                return NOT_READY
            self._retry_at = time.monotonic() + self.retry_delay
            return NOT_READY | FIRST_RETRY_DELAY
        self._expect(namespace not in self.zoned, "a block of a zoned namespace")
        first, count, blocks = words[0] | words[1] << 32, words[2] + 1, self.namespaces[namespace]
        self._expect(first + count <= BLOCKS and namespace not in self.detached, "a range")
        self._expect(not any(words[3:]) and (count == 1 or opcode == 8), "a command's flags")
        if opcode == 2:
            self.memory[self._data : self._data + BLOCK] = blocks.get(first, bytes(BLOCK))
        elif self.is_write_protected:
            return WRITE_PROTECTED
        elif opcode == 1:
            blocks[first] = self.memory[self._data : self._data + BLOCK]
        elif opcode == 8:
            self.erases.append("write zeroes")
            for number in [n for n in blocks if first <= n < first + count]:
                if self.behaviour != "lies":
                    del blocks[number]
        else:
            self._expect(opcode == 0, f"the I/O command {opcode:#x}")
        return 0


def plug(
    host,
    address,
    drive,
    *,
    group,
    port=None,
    driver="vfio-pci",
    shows_serial=True,
    model="144d:a808",
):
    shown = {"nvme/nvme0/serial": drive.serial} if driver == "nvme" and shows_serial else {}
    address = host.add(
        address,
        model,
        group=group,
        driver=driver,
        pci_class="010802",
        under=[port] if port else [],
        attributes=shown,
    )
    drive.attach(host.directory(address))
    return address
