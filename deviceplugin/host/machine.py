"""All that differs between a real host and a simulated one, which is a tree of plain files.

`at` chooses the class once, at start, so that no other code has to ask which kind of host it reads.
"""

import errno
import glob
import os
from collections.abc import Collection, Iterable, Mapping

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
    """A real host, with a running kernel."""

    def proc(self, name: str) -> str:
        """The path of a file in /proc that reads the same in any container, such as `cpuinfo`."""
        return f"/proc/{name}"

    def release_glob(self) -> str:
        """A pattern that matches the running kernel's directory in /lib/modules."""
        return glob.escape(os.uname().release)

    def buses_without_uevents(self) -> list[str]:
        """The bus directories that have to be watched by inotify, since no kernel tells of them."""
        return []

    def node_number(self, node: str, number: int) -> NodeNumber | None:
        """How to know the host's `node` among a process's open files. None if it cannot be open.

        A real node is known by its device number, since our pod does not have the node, and a
        container may name it as it likes.
        """
        return number

    def config_root(self) -> str:
        """The directory that has the host's /etc. In a pod, only the host's PID 1 leads there."""
        return "/proc/1/root" if self.host_root == "/" else self.host_root

    def simulated_registers(self, address: str) -> str | None:
        """The plain file that simulates the device's registers. A real device has none."""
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
        """The rights that these hand-off guards need, and that this process lacks."""
        return rights.missing(self, guards)

    def sees_processes(self) -> bool:
        """Whether our /proc shows the host's processes."""
        return rights.sees_host_processes(self)

    def own_pids(self, unreadable: Iterable[int]) -> Iterable[int]:
        """The PIDs among `unreadable` that belong to this host, and so may hold its devices."""
        return unreadable

    def pods_by_pid(self) -> Mapping[int, str]:
        """The pod of each process for which /proc/PID/cgroup does not name it."""
        return {}

    def modprobe(self, module: str) -> list[str] | None:
        """The command that loads a module with the host's own options. None if there is none."""
        root = self.config_root()
        directories = (f"{root}{prefix}/modprobe.d" for prefix in _MODPROBE_DIRECTORIES)
        options = [f"--config={path}" for path in directories if os.path.isdir(path)]
        return ["modprobe", "-d", self.host_root, *options, "--", module]

    def program(self, root: str, path: str) -> list[str] | None:
        """The command that runs the host's program under that root, if it is there."""
        command = ["nsenter", "--target=1", "--mount", "chroot", root or "/", path]
        return command if os.access(f"/proc/1/root{root}{path}", os.X_OK) else None


class SimulatedMachine(Machine, frozen=True):
    """A host made of plain files: a snapshot, or the host of the demo and the tests."""

    def proc(self, name: str) -> str:
        return self.host(f"/proc/{name}")

    def release_glob(self) -> str:
        return "*"

    def buses_without_uevents(self) -> list[str]:
        # inotify reports changes in plain directories, though not in the real sysfs.
        return [self.host(bus) for bus in (PCI_DEVICES, MDEV_DEVICES, USB_DEVICES)]

    def simulated_registers(self, address: str) -> str | None:
        file = self.host(f"{PCI_DEVICES}/{address}/registers")
        return file if os.path.exists(file) else None

    def node_number(self, node: str, number: int) -> NodeNumber | None:
        try:
            return node_number(os.stat(self.host(node)))
        except OSError:
            return None

    def is_claimed(self, block_node: str) -> bool:
        return False

    def missing_rights(self, guards: Collection[Guard]) -> list[Reason]:
        return []

    def sees_processes(self) -> bool:
        return True

    def own_pids(self, unreadable: Iterable[int]) -> Iterable[int]:
        # The machine that runs the simulation has many that are nothing to this host.
        in_its_pods = self.pods_by_pid()
        return [pid for pid in unreadable if pid in in_its_pods]

    def pods_by_pid(self) -> Mapping[int, str]:
        return cgroups.members(self)

    def modprobe(self, module: str) -> list[str] | None:
        return None

    def program(self, root: str, path: str) -> list[str] | None:
        file = self.host(root + path)
        return [file] if os.access(file, os.X_OK) else None


def at(host_root: str, kubelet_dir: str) -> Machine:
    """The host under `host_root`, which is a real one only if its /sys is the kernel's."""
    try:
        # Unlike a file system that stores files, sysfs has no blocks.
        is_sysfs = os.statvfs(f"{host_root}/sys/bus").f_blocks == 0
    except OSError:
        is_sysfs = host_root == "/"
    if is_sysfs:
        return Machine(host_root, kubelet_dir)
    return SimulatedMachine(host_root, kubelet_dir)
