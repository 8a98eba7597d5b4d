"""Finds the processes that hold isolation units, through /proc.

Opening a group's node to see whether it is busy would make a real opener fail, so it is never done.
"""

import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import chain

from deviceplugin.core.devices.device import IsolationUnit
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.offers import kinds
from deviceplugin.core.pods.processes import Evidence, Process, Processes, holders_among
from deviceplugin.host.io import deadlines
from deviceplugin.host.io.failures import check_failure, check_shortage
from deviceplugin.host.io.files import NodeNumber, attribute, integer, node_number, readable
from deviceplugin.host.io.paths import PCI_DEVICES
from deviceplugin.host.machine import Machine
from deviceplugin.host.pods import cgroups, procfs

_UNITS_PER_PROCESS = 10
"""That many `enable` files cost as much to read as one process's descriptors and mappings."""


def scan(machine: Machine, inventory: Inventory, known: Processes) -> Processes:
    """Look at every process. `known` is the last result, for what only memory can tell."""
    return _Scan(machine, inventory, inventory.devices, known).holders(procfs.every_pid())


def still_holding(machine: Machine, inventory: Inventory, known: Processes) -> bool:
    """Whether `known` still stands, going by those processes alone. Cheap enough to poll."""
    pids = sorted({process.pid for held in known.values() for process in held})
    return _Scan(machine, inventory, known, known).holders(pids) == known


def openers() -> dict[NodeNumber, list[int]]:
    """The PIDs that have each file open."""
    found: dict[NodeNumber, list[int]] = {}
    for pid in procfs.every_pid():
        with suppress(PermissionError):
            for each in _open_files(pid):
                found.setdefault(each, []).append(pid)
    return found


def describe(machine: Machine, pids: Iterable[int]) -> list[Process]:
    return _Scan(machine, Inventory({}, {}), (), {}).describe(dict.fromkeys(pids, Evidence.OPEN))


def _open_files(pid: int) -> set[NodeNumber]:
    found = set()
    for directory, name in procfs.descriptors(pid):
        try:
            found.add(node_number(os.stat(name, dir_fd=directory)))
        except PermissionError:
            os.readlink(name, dir_fd=directory)  # raises if it is the process that is closed
        except OSError as error:
            check_shortage(error)
    return found


class _Scan:
    def __init__(
        self, machine: Machine, inventory: Inventory, device_ids: Iterable[str], known: Processes
    ) -> None:
        self._machine = machine
        self._inventory = inventory
        self._known = known
        self._units = [unit for unit in kinds.units_of(device_ids, inventory) if unit.nodes]
        self._nodes: dict[NodeNumber, IsolationUnit] = {}
        root = machine.host("")
        for unit in self._units:
            for node, number in unit.numbers:
                if known_by := machine.node_number(node, number):
                    self._nodes[known_by] = unit
            for node in () if unit.numbers else unit.nodes:
                try:
                    self._nodes[node_number(os.stat(root + node))] = unit
                except OSError as error:
                    check_failure(error)  # otherwise it has gone since the inventory was read

    def holders(self, pids: Iterable[int]) -> Processes:
        if not self._nodes:
            return {}
        opened: dict[int, set[IsolationUnit]] = {}
        openers: dict[IsolationUnit, list[Process]] = {}
        closed_to_us = set()
        for pid in pids:
            try:
                opened[pid] = {self._nodes[each] for each in _open_files(pid) & self._nodes.keys()}
            except PermissionError:
                closed_to_us.add(pid)
                continue
            # At once: if it has exited by now, any child of it is still to come in `pids`.
            for process in self.describe({pid: Evidence.OPEN} if opened[pid] else {}):
                for unit in opened[pid]:
                    openers.setdefault(unit, []).append(process)

        enabled, candidates = self._unexplained(
            [unit for unit in self._units if unit not in openers], opened, closed_to_us
        )
        found = {}
        for unit in self._units:
            before = self._known.get(unit.members[0], ())
            if not (before or unit in openers or unit in enabled):
                continue
            certain = openers.get(unit, [])
            # A dying holder's descriptors vanish from /proc before it has let go of them.
            certain += [p for p in before if p not in certain and procfs.is_dying(p.pid, p.started)]
            # A process with another unit open has the descriptor from that one, unless we
            # have seen it hold this one.
            likely = {
                pid: evidence
                for pid, evidence in candidates.items()
                if not opened.get(pid) or any(process.pid == pid for process in before)
            }
            certain.sort(key=lambda process: process.pid)
            if held := holders_among(certain, self.describe(likely), unit in enabled):
                found.update(dict.fromkeys(unit.members, held))
        return found

    def _unexplained(
        self,
        unopened: Collection[IsolationUnit],
        readable: Collection[int],
        closed: Collection[int],
    ) -> tuple[set[IsolationUnit], dict[int, Evidence]]:
        """The units in use, and the candidates. Each needs the other, so the cheaper is first."""
        candidates = None
        if len(readable) * _UNITS_PER_PROCESS < len(unopened):
            candidates = self._candidates(readable, closed)
            if not candidates:
                return set(), {}
        enabled = self._enabled(unopened)
        return enabled, (candidates or self._candidates(readable, closed)) if enabled else {}

    def _enabled(self, among: Iterable[IsolationUnit]) -> set[IsolationUnit]:
        """The units with a member that is enabled, or of which that cannot be read."""

        def count(address: str) -> int | None:
            return integer(attribute(self._machine.host(f"{PCI_DEVICES}/{address}/enable")))

        host = self._inventory
        telling = {
            member.id: unit
            for unit in among
            for member in filter(None, map(host.devices.get, unit.members))
            # The vendor's driver keeps a vGPU's VF enabled, in use or not.
            if member.vfio and not member.vgpu_type
        }
        counts = deadlines.KERNEL.each(count, {i: host.card_of(i) for i in telling})
        return {unit for i, unit in telling.items() if counts.get(i, 1)}

    def _candidates(
        self, readable: Collection[int], closed: Collection[int]
    ) -> dict[int, Evidence]:
        candidates = {pid: Evidence.DEVICE for pid in readable if procfs.has_device(pid)}
        unreadable = chain(closed, filter(procfs.is_dying, readable))
        return candidates | dict.fromkeys(self._machine.own_pids(unreadable), Evidence.UNREADABLE)

    @cached_property
    def _listed_pods(self) -> Mapping[int, str]:
        return self._machine.pods_by_pid()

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
                command = readable(psutil.Process(pid).name())
                if (started := procfs.started(pid)) is not None:
                    # A shell in our own pod was granted nothing, so it counts as the host's.
                    pod = self._listed_pods.get(pid) or (None if pod == own_pod else pod)
                    described.append(Process(pid, started, command, pod, evidence[pid]))
        return described
