"""An NVMe controller behind a plain file. It checks each command, and can refuse, hang and lie."""

import mmap
import struct
import threading
import time

from deviceplugin.provision.vfio.opening import STAND_IN_BYTES as REGION

IOVA, BAR0, BUFFER, CONFIG = 1 << 24, REGION, 3 * REGION, 8 * REGION
BLOCK, BLOCKS, BUFFER_BYTES = 512, 40_000, 8192
SECRET = b"a tenant's secret".ljust(BLOCK, b".")
INVALID_FIELD, SANITIZE_FAILED, SANITIZING, WRITE_PROTECTED = 0x2, 0x1C, 0x1D, 0x20
READY, FATAL = 1, 2
METHODS = ("crypto sanitize", "block sanitize", "format 2", "format 1", "write zeroes")


class Drive:
    def __init__(self, serial, methods=METHODS):
        self.serial, self.methods = serial, methods
        self.namespaces = {1: {0: SECRET, 777: SECRET}}
        """The blocks that are not blank."""
        self.detached, self.controllers, self.unallocated = set(), [1], 0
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
        capabilities = 1 | 2 << 24 | 1 << 37 | self.has_buffer << 57
        struct.pack_into("<Q", self.memory, BAR0, capabilities)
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
                struct.pack_into("<II", self.memory, BAR0 + 0x38, 2, BUFFER_BYTES // 4096 << 12)
            if bool(self._register(0x14) & 1) != bool(self._queues):
                self._switch()
            for number, queue in list(self._queues.items()):
                if self._register(0x1000 + 8 * number) != queue["taken"] % 2:
                    self._take(number, queue)

    def _switch(self):
        if self._queues:
            self._queues = {}
            self.memory[BAR0 + 0x1000 : BAR0 + 0x1010] = bytes(16)
        else:
            settings = self._register(0x14), self._register(0x24), self.memory[CONFIG + 4] & 6
            self._expect(settings == (0x460001, 0x10001, 6), "how it is enabled")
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
            case 0x05, [0x10001, 1, 0, 0, 0, 0]:
                self._completions = self._data
            case 0x01, [0x10001, 0x10001, 0, 0, 0, 0]:
                self._queues[1] = {"in": self._data, "out": self._completions, "taken": 0}
            case 0x02, [0x7F0081, 0, 0, 0, 0, 0] if namespace == 0xFFFFFFFF:
                self._answer((0, "<HH", 0x8000, 2 if self._sanitizing else self.sanitize_status))
            case _ if self._sanitizing:
                return SANITIZING
            case 0x15, [0, 0, 0, 0, 0, 0]:
                self._expect(struct.unpack_from("<HH", self.memory, self._data) == (1, 1), "attach")
                self.detached.remove(namespace)
            case 0x84, [2 | 4 as action, 0, 0, 0, 0, 0] if namespace == 0:
                return self._erase("crypto sanitize" if action == 4 else "block sanitize")
            case 0x80, [0x201 | 0x401 as setting, 0, 0, 0, 0, 0]:  # and its block size stays
                return self._erase(f"format {setting >> 9}", namespace)
            case _:
                self.violations.append(f"the command {opcode:#x} {words}")
                return INVALID_FIELD
        return 0

    def _identify(self, what, namespace):
        has = self.methods.__contains__
        if what == 1:
            self._answer(
                (4, "20s", self.serial.encode().ljust(20)),
                (76, "<BxH", 2, 1),
                (256, "<H", 8 | 2 * (has("format 1") or has("format 2"))),
                (296, "<Q", self.unallocated),
                (328, "<I", has("crypto sanitize") | has("block sanitize") << 1),
                (520, "<HxxB", has("write zeroes") << 3, has("format 2") << 2),
            )
        elif what == 0:
            is_active = namespace in self.namespaces.keys() - self.detached
            self._answer((0, "<Q", BLOCKS * is_active), (26, "B", 1), (132, "<HB", 0, 9))
        elif what in (2, 0x10):
            listed = self.namespaces.keys() - (self.detached if what == 2 else set())
            later = sorted(each for each in listed if each > namespace)
            self._answer((0, f"<{len(later)}I", *later))
        else:
            self._expect(what == 0x13, "Identify")
            self._answer(
                (0, f"<{len(self.controllers) + 1}H", len(self.controllers), *self.controllers)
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
        self._sanitizing = not namespace
        self._wipe([namespace] if namespace else [])
        return 0

    def _wipe(self, namespaces):
        for namespace in () if self.behaviour in ("lies", "fails") else namespaces:
            self.namespaces[namespace].clear()

    def _io(self, opcode, namespace, words):
        if self._sanitizing or self.sanitize_status == 3:
            return SANITIZING if self._sanitizing else SANITIZE_FAILED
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


def plug(host, address, drive, *, group, port=None, driver="vfio-pci", shows_serial=True):
    shown = {"nvme/nvme0/serial": drive.serial} if driver == "nvme" and shows_serial else {}
    address = host.add(
        address,
        "144d:a808",
        group=group,
        driver=driver,
        pci_class="010802",
        under=[port] if port else [],
        attributes=shown,
    )
    drive.attach(host.directory(address))
    return address
