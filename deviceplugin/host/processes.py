"""Finds the processes that hold IOMMU groups, through /proc.

Opening a group's node to see whether it is busy would make a real opener fail, so it is never done.
"""

import os
import stat
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress

from msgspec.structs import replace

from deviceplugin.core import handoff
from deviceplugin.core.devices import Group, Inventory
from deviceplugin.core.usage import Evidence, Process, Processes
from deviceplugin.host import cgroups
from deviceplugin.host.files import attribute, entries, integer
from deviceplugin.host.paths import PCI_DEVICES, Paths

_DEVICE_DESCRIPTOR = "anon_inode:[vfio-device]"
_PF_EXITING = 0x4
_MAX_ROUNDS = 4

_Identity = int | tuple[int, int]


def scan(paths: Paths, inventory: Inventory, known: Processes) -> Processes:
    """Look at every process. `known` is the last result, for what only memory can tell."""
    return _Scan(paths, inventory, inventory.groups.values(), known).holders(_every_pid())


def still_holding(paths: Paths, inventory: Inventory, known: Processes) -> bool:
    """Whether `known` still stands, going by those processes alone. Cheap enough to poll."""
    devices = filter(None, map(inventory.devices.get, known))
    groups = set(filter(None, map(inventory.group_of, devices)))
    pids = sorted({process.pid for held in known.values() for process in held})
    return _Scan(paths, inventory, groups, known).holders(pids) == known


class _Scan:
    def __init__(
        self, paths: Paths, inventory: Inventory, groups: Iterable[Group], known: Processes
    ) -> None:
        self._paths = paths
        self._inventory = inventory
        self._known = known
        self._simulated = paths.simulated
        self._groups: list[Group] = []
        self._nodes: dict[_Identity, Group] = {}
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
                    self._nodes[_identity(os.stat(root + node))] = group
                except OSError:
                    continue  # gone since the inventory was read

    def holders(self, pids: Iterable[int]) -> Processes:
        if not self._nodes:
            return {}
        opened: dict[int, set[Group]] = {}
        closed_to_us = set()
        for pid in pids:
            try:
                opened[pid] = self._groups_open_in(pid)
            except PermissionError:
                closed_to_us.add(pid)
        openers: dict[Group, list[int]] = {}
        for pid, groups in opened.items():
            for group in groups:
                openers.setdefault(group, []).append(pid)

        enabled, suspects = self._unexplained(
            [group for group in self._groups if group not in openers], opened, closed_to_us
        )
        found = {}
        for group in self._groups:
            before = self._known.get(group.members[0], ())
            if not (before or group in openers or group in enabled):
                continue
            certain = self._describe(dict.fromkeys(openers.get(group, ()), Evidence.OPEN))
            # A dying holder's descriptors vanish from /proc before it has let go of them.
            certain += [p for p in before if p not in certain and _is_dying(p.pid, p.started)]
            # A process with another group open has the descriptor from that one, unless we
            # have seen it hold this one.
            likely = {
                pid: evidence
                for pid, evidence in suspects.items()
                if not opened.get(pid) or any(process.pid == pid for process in before)
            }
            certain.sort(key=lambda process: process.pid)
            if held := handoff.holders_among(certain, self._describe(likely), group in enabled):
                found.update(dict.fromkeys(group.members, held))
        return found

    def _groups_open_in(self, pid: int) -> set[Group]:
        groups = set()
        for directory, name in _descriptors(pid):
            try:
                status = os.stat(name, dir_fd=directory)
            except PermissionError:
                os.readlink(name, dir_fd=directory)  # raises if it is the process that is closed
                continue
            except OSError:
                continue
            if group := self._nodes.get(_identity(status)):
                groups.add(group)
        return groups

    def _unexplained(
        self, groups: Collection[Group], readable: Collection[int], closed: Collection[int]
    ) -> tuple[set[Group], dict[int, Evidence]]:
        """The groups in use, and the suspects. Neither counts alone, so the cheaper goes first."""
        suspects = None
        if len(readable) < len(groups) and not (suspects := self._suspects(readable, closed)):
            return set(), {}
        enabled = set(filter(self._enabled, groups))
        return enabled, (suspects or self._suspects(readable, closed)) if enabled else {}

    def _enabled(self, group: Group) -> bool:
        return any(
            integer(attribute(self._paths.host(f"{PCI_DEVICES}/{member.id}/enable")))
            for member in filter(None, map(self._inventory.devices.get, group.members))
            # The vendor's driver keeps a vGPU's VF enabled, in use or not.
            if member.vfio and not member.vgpu_type
        )

    def _suspects(self, readable: Collection[int], closed: Collection[int]) -> dict[int, Evidence]:
        suspects = {pid: Evidence.DEVICE for pid in readable if _has_device(pid)}
        if not self._simulated:  # there, the processes that we may not read are another host's
            dying = (pid for pid in readable if _is_dying(pid))
            suspects |= dict.fromkeys([*closed, *dying], Evidence.UNREADABLE)
        return suspects

    def _describe(self, evidence: Mapping[int, Evidence]) -> list[Process]:
        if not evidence:
            return []
        import psutil

        listed = cgroups.members(self._paths) if self._simulated else {}
        own_pod = cgroups.pod_in(attribute("/proc/self/cgroup") or "")
        described = []
        for pid in sorted(evidence):
            # A process whose main thread has ended is in its cgroup through the others.
            pod = cgroups.pod_in(attribute(f"{_live_task(pid)}/cgroup") or "")
            with suppress(psutil.Error):
                command = psutil.Process(pid).name()
                if fields := _stat(f"/proc/{pid}"):
                    process = Process(pid, int(fields[19]), command, None, evidence[pid])
                    # A shell in our own pod was granted nothing, so it counts as the host's.
                    pod = listed.get(pid) or (None if pod == own_pod else pod)
                    described.append(replace(process, pod=pod))
        return described


def _identity(status: os.stat_result) -> _Identity:
    """The device number, or for the plain file that simulates a node, the inode.

    Minors are reused, so a container's node can bear one group's name and open another. They are
    not reused while open, so a descriptor from before an unbind matches nothing.
    """
    return status.st_rdev if stat.S_ISCHR(status.st_mode) else (status.st_dev, status.st_ino)


def _every_pid() -> Iterator[int]:
    """Lists again until nobody is new: a holder may fork and exit while we look elsewhere."""
    seen: set[str] = set()
    for _ in range(_MAX_ROUNDS):
        if not (new := {name for name in os.listdir("/proc") if name.isdigit()} - seen):
            return
        seen |= new
        yield from sorted(map(int, new))


def _descriptors(pid: int) -> Iterator[tuple[int, str]]:
    """Once the main thread has exited, /proc/PID/fd is empty and another thread has them."""
    for task in _tasks(pid):
        try:
            directory = os.open(f"{task}/fd", os.O_RDONLY | os.O_DIRECTORY)
        except (FileNotFoundError, ProcessLookupError):
            continue
        try:
            names = os.listdir(directory)
            yield from ((directory, name) for name in names)
            if names:
                return
        except (FileNotFoundError, ProcessLookupError):
            continue
        finally:
            os.close(directory)


def _tasks(pid: int) -> Iterator[str]:
    yield f"/proc/{pid}"
    yield from (
        f"/proc/{pid}/task/{tid}" for tid in entries(f"/proc/{pid}/task") if tid != str(pid)
    )


def _stat(task: str) -> list[str]:
    """The fields of `stat` from the state on. The command before them may hold anything."""
    return (attribute(f"{task}/stat") or "").rpartition(")")[2].split()


def _live_task(pid: int) -> str:
    return next((task for task in _tasks(pid) if _stat(task)[:1] != ["Z"]), f"/proc/{pid}")


def _is_dying(pid: int, started: int | None = None) -> bool:
    """On its way out, but not yet a zombie, which is when its last file has been released."""
    unfinished = False
    for index, fields in enumerate(filter(None, map(_stat, _tasks(pid)))):
        if not int(fields[6]) & _PF_EXITING or (
            index == 0 and started not in (None, int(fields[19]))
        ):
            return False
        unfinished |= fields[0] not in "ZX"
    return unfinished


def _has_device(pid: int) -> bool:
    with suppress(OSError):
        for directory, name in _descriptors(pid):
            with suppress(FileNotFoundError):
                if os.readlink(name, dir_fd=directory) == _DEVICE_DESCRIPTOR:
                    return True
        with open(f"{_live_task(pid)}/maps", "rb") as maps:
            return _DEVICE_DESCRIPTOR.encode() in maps.read()
    return False
