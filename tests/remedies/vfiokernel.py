"""The kernel's side of VFIO, for a `selftest` that runs in the test's own process.

It answers the calls on the simulated host's /dev/vfio and on a simulated drive's registers, and
leaves all other files alone.
"""

import fcntl
import mmap
import os

from deviceplugin.provision.vfio import uapi


class VfioKernel:
    """A kernel on which every step works, unless a test says otherwise."""

    def __init__(self, host, monkeypatch):
        self.errors = {}
        """The errno with which a call fails: "open", "mmap", or the number of an ioctl."""
        self.is_viable = lambda: True
        """Whether the group has no member on a host driver, at the moment that it is asked."""
        self._nodes = f"{host.root}/dev/vfio/"
        self._registers = host.root.parent / "registers"
        self._registers.write_bytes(bytes(mmap.PAGESIZE))
        self._real_open, self._real_ioctl, self._real_mmap = os.open, fcntl.ioctl, mmap.mmap
        monkeypatch.setattr(os, "open", self._open)
        monkeypatch.setattr(fcntl, "ioctl", self._ioctl)
        monkeypatch.setattr(mmap, "mmap", self._mmap)

    def _fail_if_told(self, call):
        if number := self.errors.get(call):
            raise OSError(number, os.strerror(number))

    def _is_ours(self, descriptor):
        if not isinstance(descriptor, int) or descriptor < 0:
            return False
        path = os.readlink(f"/proc/self/fd/{descriptor}")
        return path.startswith(self._nodes) or path.endswith("/registers")

    def _open(self, path, flags, *arguments, **options):
        is_group_node = str(path).removeprefix(self._nodes).isdigit()
        if is_group_node and flags & os.O_RDWR:
            self._fail_if_told("open")
        return self._real_open(path, flags, *arguments, **options)

    def _mmap(self, descriptor, *arguments, **options):
        if self._is_ours(descriptor):
            self._fail_if_told("mmap")
        return self._real_mmap(descriptor, *arguments, **options)

    def _ioctl(self, descriptor, request, argument=0, *more):
        if not self._is_ours(descriptor):
            return self._real_ioctl(descriptor, request, argument, *more)
        self._fail_if_told(request)
        match request:
            case uapi.VFIO_GROUP_GET_STATUS:
                argument.flags = uapi.VFIO_GROUP_FLAGS_VIABLE if self.is_viable() else 0
            case uapi.VFIO_GROUP_GET_DEVICE_FD:
                return self._real_open(self._registers, os.O_RDWR)
            case uapi.VFIO_DEVICE_GET_REGION_INFO:
                argument.size = mmap.PAGESIZE
                argument.flags = uapi.VFIO_REGION_INFO_FLAG_MMAP
        return 0
