"""disk.py ADDRESS write|read: a tenant of both namespaces of a drive, and of its memory buffer."""

import ctypes
import fcntl
import mmap
import os
import struct
import sys

from holder import open_device

from deviceplugin.provision.vfio.nvme import Controller
from deviceplugin.provision.vfio.nvmespec import NvmeCommand

SECRET = b"a tenant's secret".ljust(512, b".")
MAP_DMA, REGION_BITS = 0x3B71, 40


class Device:
    iova, pci_id = 1 << 24, "8086:5845"

    def __init__(self, address):
        self.container, _, self.descriptor = open_device(address)
        self.memory = mmap.mmap(-1, 1 << 16, flags=mmap.MAP_PRIVATE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        fcntl.ioctl(self.container, MAP_DMA, struct.pack("IIQQQ", 32, 3, start, self.iova, 1 << 16))

    def read(self, region, offset, size):
        return os.pread(self.descriptor, size, region << REGION_BITS | offset)

    def write(self, region, offset, data):
        os.pwrite(self.descriptor, data, region << REGION_BITS | offset)


address, action = sys.argv[1:]
with Controller(device := Device(address)) as drive:

    def attach(detach=False):
        drive.admin(
            "attach", NvmeCommand(0x15, 2, cdw10=int(detach)), data=struct.pack("<HH", 1, 0)
        )

    if 2 not in struct.unpack_from("<2I", drive.identify(2)):
        attach()
    drive.set_register(0x50, 1)
    if action == "write":
        for namespace in 1, 2:
            drive.io("a write", NvmeCommand(1, namespace, cdw10=4000), data=SECRET)
        device.write(2, 0, SECRET)
    found = [drive.io("a read", NvmeCommand(2, namespace, cdw10=4000)) for namespace in (1, 2)]
    found.append(device.read(2, 0, 512))
    print("secrets:", *(int(each.startswith(SECRET)) for each in found))
    attach(detach=True)
