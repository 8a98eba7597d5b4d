"""holder.py HOW TARGET: use a real VFIO device as a VM would, keep a part of it, and wait."""

import ctypes
import fcntl
import mmap
import os
import signal
import struct
import sys
import threading

SET_IOMMU, GROUP_GET_STATUS, SET_CONTAINER, GET_DEVICE_FD = 0x3B66, 0x3B67, 0x3B68, 0x3B6A
BIND_IOMMUFD = 0x3B76
TYPE1_IOMMU = 1


def group_node(address):
    return "/dev/vfio/" + os.path.basename(
        os.readlink(f"/sys/bus/pci/devices/{address}/iommu_group")
    )


def is_viable(node):
    with open(node, "rb") as group:
        return bool(
            struct.unpack("II", fcntl.ioctl(group, GROUP_GET_STATUS, struct.pack("II", 8, 0)))[1]
            & 1
        )


def open_device(address):
    container, group = os.open("/dev/vfio/vfio", os.O_RDWR), os.open(group_node(address), os.O_RDWR)
    fcntl.ioctl(group, SET_CONTAINER, struct.pack("i", container))
    fcntl.ioctl(container, SET_IOMMU, TYPE1_IOMMU)
    return container, group, fcntl.ioctl(group, GET_DEVICE_FD, bytearray(address.encode() + b"\0"))


def hold(how, target):
    if how in ("node", "cdev"):
        node = os.open(target, os.O_RDWR)
        if how == "cdev":
            fcntl.ioctl(
                node, BIND_IOMMUFD, struct.pack("IIiI", 16, 0, os.open("/dev/iommu", os.O_RDWR), 0)
            )
        return
    _, group, device = open_device(target)
    if how in ("device", "mapping"):
        os.close(group)
    if how == "mapping":
        # Not Python's mmap, which would keep a descriptor of its own.
        assert (
            ctypes.CDLL(None).mmap(
                None, 4096, mmap.PROT_READ, mmap.MAP_SHARED, device, ctypes.c_long(0)
            )
            != -1
        )
        os.close(device)


if __name__ == "__main__":
    how, target = sys.argv[1:]
    if how == "viable":
        sys.exit(not is_viable(target))
    hold(how, target)
    print("holding", flush=True)
    if how == "thread":
        threading.Thread(target=signal.pause).start()
        ctypes.CDLL(None).pthread_exit(None)
    signal.pause()
