"""Finds the processes that hold IOMMU groups, through /proc.

Opening a group's node to see whether it is busy would make a real opener fail, so it is never done.
"""

import os
import stat
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property

from deviceplugin.core.devices import Group, Inventory
from deviceplugin.core.usage import Evidence, Process, Processes, holders_among
from deviceplugin.host import cgroups, procfs
from deviceplugin.host.files import attribute, check_shortage, integer
from deviceplugin.host.paths import PCI_DEVICES, Paths

_GROUPS_PER_PROCESS = 10
"""That many `enable` files cost as much to read as one process's descriptors and mappings."""

Identity = int | tuple[int, int]


def scan(paths: Paths, inventory: Inventory, known: Processes) -> Processes:
    """Look at every process. `known` is the last result, for what only memory can tell."""
    return _Scan(paths, inventory, inventory.groups.values(), known).holders(procfs.every_pid())


def still_holding(paths: Paths, inventory: Inventory, known: Processes) -> bool:
    """Whether `known` still stands, going by those processes alone. Cheap enough to poll."""
    devices = filter(None, map(inventory.devices.get, known))
    groups = set(filter(None, map(inventory.group_of, devices)))
    pids = sorted({process.pid for held in known.values() for process in held})
    return _Scan(paths, inventory, groups, known).holders(pids) == known


def openers() -> dict[Identity, list[int]]:
    """The PIDs that have each file open."""
    found: dict[Identity, list[int]] = {}
    for pid in procfs.every_pid():
        with suppress(PermissionError):
            for each in _open_files(pid):
                found.setdefault(each, []).append(pid)
    return found


def describe(paths: Paths, pids: Iterable[int]) -> list[Process]:
    return _Scan(paths, Inventory({}, {}), (), {}).describe(dict.fromkeys(pids, Evidence.OPEN))


def _open_files(pid: int) -> set[Identity]:
    found = set()
    for directory, name in procfs.descriptors(pid):
        try:
            found.add(identity(os.stat(name, dir_fd=directory)))
        except PermissionError:
            os.readlink(name, dir_fd=directory)  # raises if it is the process that is closed
        except OSError as error:
            check_shortage(error)
    return found


class _Scan:
    def __init__(
        self, paths: Paths, inventory: Inventory, groups: Iterable[Group], known: Processes
    ) -> None:
        self._paths = paths
        self._inventory = inventory
        self._known = known
        self._simulated = paths.simulated
        self._groups: list[Group] = []
        self._nodes: dict[Identity, Group] = {}
        root, devices = paths.host(""), inventory.devices
        for group in groups:
            nodes = [group.node] if group.node else []
            for member in group.members:
                if member in devices and (cdev := devices[member].cdev):
                    nodes.append(cdev)
            if nodes:
                self._groups.append(group)
            for node in nodes:
                try:
                    self._nodes[identity(os.stat(root + node))] = group
                except OSError:
                    continue  # gone since the inventory was read

    def holders(self, pids: Iterable[int]) -> Processes:
        if not self._nodes:
            return {}
        opened: dict[int, set[Group]] = {}
        openers: dict[Group, list[Process]] = {}
        closed_to_us = set()
        for pid in pids:
            try:
                opened[pid] = {self._nodes[each] for each in _open_files(pid) & self._nodes.keys()}
            except PermissionError:
                closed_to_us.add(pid)
                continue
            # At once: if it has exited by now, any child of it is still to come in `pids`.
            for process in self.describe({pid: Evidence.OPEN} if opened[pid] else {}):
                for group in opened[pid]:
                    openers.setdefault(group, []).append(process)

        enabled, candidates = self._unexplained(
            [group for group in self._groups if group not in openers], opened, closed_to_us
        )
        found = {}
        for group in self._groups:
            before = self._known.get(group.members[0], ())
            if not (before or group in openers or group in enabled):
                continue
            certain = openers.get(group, [])
            # A dying holder's descriptors vanish from /proc before it has let go of them.
            certain += [p for p in before if p not in certain and procfs.is_dying(p.pid, p.started)]
            # A process with another group open has the descriptor from that one, unless we
            # have seen it hold this one.
            likely = {
                pid: evidence
                for pid, evidence in candidates.items()
                if not opened.get(pid) or any(process.pid == pid for process in before)
            }
            certain.sort(key=lambda process: process.pid)
            if held := holders_among(certain, self.describe(likely), group in enabled):
                found.update(dict.fromkeys(group.members, held))
        return found

    def _unexplained(
        self, groups: Collection[Group], readable: Collection[int], closed: Collection[int]
    ) -> tuple[set[Group], dict[int, Evidence]]:
        """The groups in use, and the candidates. Each needs the other, so the cheaper is first."""
        candidates = None
        if len(readable) * _GROUPS_PER_PROCESS < len(groups):
            candidates = self._candidates(readable, closed)
            if not candidates:
                return set(), {}
        enabled = set(filter(self._enabled, groups))
        return enabled, (candidates or self._candidates(readable, closed)) if enabled else {}

    def _enabled(self, group: Group) -> bool:
        return any(
            integer(attribute(self._paths.host(f"{PCI_DEVICES}/{member.id}/enable")))
            for member in filter(None, map(self._inventory.devices.get, group.members))
            # The vendor's driver keeps a vGPU's VF enabled, in use or not.
            if member.vfio and not member.vgpu_type
        )

    def _candidates(
        self, readable: Collection[int], closed: Collection[int]
    ) -> dict[int, Evidence]:
        candidates = {pid: Evidence.DEVICE for pid in readable if procfs.has_device(pid)}
        if not self._simulated:  # there, the processes that we may not read are another host's
            dying = (pid for pid in readable if procfs.is_dying(pid))
            candidates |= dict.fromkeys([*closed, *dying], Evidence.UNREADABLE)
        return candidates

    @cached_property
    def _listed_pods(self) -> Mapping[int, str]:
        """A simulated pod's processes are only written into its cgroup."""
        return cgroups.members(self._paths) if self._simulated else {}

    def describe(self, evidence: Mapping[int, Evidence]) -> list[Process]:
        if not evidence:
            return []
        import psutil

        own_pod = cgroups.pod_in(attribute("/proc/self/cgroup") or "")
        described = []
        for pid in sorted(evidence):
            # A process whose main thread has ended is in its cgroup through the others.
            pod = cgroups.pod_in(attribute(f"{procfs.live_task(pid)}/cgroup") or "")
            with suppress(psutil.Error):
                # The kernel cuts a name at 15 bytes, also inside a character.
                command = os.fsencode(psutil.Process(pid).name()).decode(errors="replace")
                if (started := procfs.started(pid)) is not None:
                    # A shell in our own pod was granted nothing, so it counts as the host's.
                    pod = self._listed_pods.get(pid) or (None if pod == own_pod else pod)
                    described.append(Process(pid, started, command, pod, evidence[pid]))
        return described


def identity(status: os.stat_result) -> Identity:
    """The device number, or for the plain file that simulates a node, the inode.

    Minors are reused, so a container's node can bear one group's name and open another. They are
    not reused while open, so a descriptor from before an unbind matches nothing.
    """
    return status.st_rdev if stat.S_ISCHR(status.st_mode) else (status.st_dev, status.st_ino)
