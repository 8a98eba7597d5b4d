"""All that differs between a running kernel and a tree of plain files. `at` chooses, once."""

import errno
import glob
import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from deviceplugin.core.reasons import Reason
from deviceplugin.core.selection.resources import Guard
from deviceplugin.host import rights
from deviceplugin.host.io import driverreads
from deviceplugin.host.io.failures import check_shortage
from deviceplugin.host.io.files import READ, NodeNumber, node_number
from deviceplugin.host.io.paths import MDEV_DEVICES, PCI_DEVICES, USB_DEVICES, Paths
from deviceplugin.host.pods import cgroups

_MODPROBE_DIRECTORIES = ("/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib")


class Machine(Paths, frozen=True):
    def proc(self, name: str) -> str:
        """A file of the kernel's that reads the same in any container."""
        return f"/proc/{name}"

    def release_glob(self) -> str:
        return glob.escape(os.uname().release)

    def buses_without_uevents(self) -> list[str]:
        return []

    def node_number(self, node: str, number: int) -> NodeNumber | None:
        """By number, since a pod has no such node, and a container may name it as it likes."""
        return number

    def config_root(self) -> str:
        """In a pod, only the host's PID 1 leads to the host's /etc."""
        return "/proc/1/root" if self.host_root == "/" else self.host_root

    def stand_in(self, address: str) -> str | None:
        """The plain file that simulates the device's registers."""
        return None

    def is_claimed(self, block_node: str) -> bool:
        """Whether the disk is open exclusively. Opening a disk that is dying can hang."""
        try:
            driverreads.read_bytes(self.host(block_node), 0, READ | os.O_EXCL)
        except OSError as error:
            check_shortage(error)
            return error.errno == errno.EBUSY
        return False

    def missing_rights(self, guards: Collection[Guard]) -> list[Reason]:
        return rights.missing(self, guards)

    def sees_processes(self) -> bool:
        return rights.sees_host_processes(self)

    def own_pids(self, unreadable: Iterable[int]) -> Iterable[int]:
        """Of the processes that we cannot look into, those that run on this machine."""
        return unreadable

    def pods_by_pid(self) -> Mapping[int, str]:
        """Those that /proc does not tell."""
        return {}

    def modprobe(self, module: str) -> list[str] | None:
        root = self.config_root()
        directories = (f"{root}{each}/modprobe.d" for each in _MODPROBE_DIRECTORIES)
        options = [f"--config={each}" for each in directories if os.path.isdir(each)]
        return ["modprobe", "-d", self.host_root, *options, "--", module]

    def program(self, root: str, path: str) -> list[str] | None:
        """The command that runs the host's program under that root, if it is there."""
        command = ["nsenter", "--target=1", "--mount", "chroot", root or "/", path]
        return command if os.access(f"/proc/1/root{root}{path}", os.X_OK) else None


class SimulatedMachine(Machine, frozen=True):
    """A snapshot, or the host of the demo and the tests."""

    def proc(self, name: str) -> str:
        return self.host(f"/proc/{name}")

    def release_glob(self) -> str:
        return "*"

    def buses_without_uevents(self) -> list[str]:
        # Unlike in sysfs, inotify sees them.
        return list(map(self.host, (PCI_DEVICES, MDEV_DEVICES, USB_DEVICES)))

    def stand_in(self, address: str) -> str | None:
        return (
            file
            if os.path.exists(file := self.host(f"{PCI_DEVICES}/{address}/registers"))
            else None
        )

    def node_number(self, node: str, number: int) -> NodeNumber | None:
        with suppress(OSError):
            return node_number(os.stat(self.host(node)))
        return None

    def is_claimed(self, block_node: str) -> bool:
        return False

    def missing_rights(self, guards: Collection[Guard]) -> list[Reason]:
        return []

    def sees_processes(self) -> bool:
        return True

    def own_pids(self, unreadable: Iterable[int]) -> Iterable[int]:
        return ()

    def pods_by_pid(self) -> Mapping[int, str]:
        return cgroups.members(self)

    def modprobe(self, module: str) -> list[str] | None:
        return None

    def program(self, root: str, path: str) -> list[str] | None:
        return [file] if os.access(file := self.host(root + path), os.X_OK) else None


def at(host_root: str, kubelet_dir: str) -> Machine:
    try:
        is_sysfs = os.statvfs(f"{host_root}/sys/bus").f_blocks == 0
    except OSError:
        is_sysfs = host_root == "/"
    return (Machine if is_sysfs else SimulatedMachine)(host_root, kubelet_dir)
