"""Finds the processes that hold units, through /proc.

A *unit* is what one pod owns at a time: an IOMMU group, or a device that stands by itself.

The kernel does not say who has a device. Opening a group's node would tell whether it is busy, but
would make a real opener fail at that moment, so it is never done. A scan goes by three kinds of
evidence instead:

1. A process has one of the unit's nodes open. That is proof, and the usual case. Nodes are compared
   by device number, since a container may give them any name.
2. A process that held the unit at the last scan is dying. Its descriptors vanish from /proc before
   the kernel has released the device, so it remains a holder until it is a zombie.
3. Nobody has a node open, yet sysfs shows a member of the unit as enabled. A process may have
   closed the group's node and kept the device's own descriptor or a mapping, of which /proc does
   not say which device it is. Or we may be unable to read the holder's descriptors. Any process of
   either kind is a *candidate*. A candidate alone may be innocent, and `enable` alone may be
   stale, so only both together make a holder.

The scan gathers the evidence, and `holders_among` in `core/pods/processes.py` weighs it.
"""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain

from msgspec import Struct

from deviceplugin.core.devices.device import IsolationUnit
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.offers import kinds
from deviceplugin.core.pods.processes import Evidence, Process, Processes, holders_among
from deviceplugin.host.io import deadlines
from deviceplugin.host.io.failures import check_failure, check_shortage
from deviceplugin.host.io.files import NodeNumber, attribute, integer, node_number, valid_unicode
from deviceplugin.host.io.paths import PCI_DEVICES
from deviceplugin.host.machine import Machine
from deviceplugin.host.pods import cgroups, procfs

_UNITS_PER_PROCESS = 10
"""That many `enable` files cost as much to read as one process's descriptors and mappings."""


def scan(machine: Machine, inventory: Inventory, known: Processes) -> Processes:
    """The holders of each device, among all processes. `known` is the last scan's result."""
    return _Scan(machine, inventory, inventory.devices, known).holders(procfs.every_pid())


def still_holding(machine: Machine, inventory: Inventory, known: Processes) -> bool:
    """Whether the `known` holders still hold. Only they are read, so it is cheap enough to poll."""
    pids = sorted({process.pid for holders in known.values() for process in holders})
    return _Scan(machine, inventory, device_ids=known, known=known).holders(pids) == known


def openers() -> dict[NodeNumber, list[int]]:
    """The PIDs that have each file open, among the processes that we may look into."""
    found: dict[NodeNumber, list[int]] = {}
    for pid in procfs.every_pid():
        with suppress(PermissionError):
            for number in _open_files(pid):
                found.setdefault(number, []).append(pid)
    return found


def describe(machine: Machine, pids: Iterable[int]) -> list[Process]:
    """The processes behind these PIDs, which have a node open. Any that has ended is left out."""
    return _ProcessDescriber(machine).describe(dict.fromkeys(pids, Evidence.OPEN))


def _open_files(pid: int) -> set[NodeNumber]:
    """The files that a process has open. Raises PermissionError if we may not look into it."""
    found = set()
    for directory, name in procfs.descriptors(pid):
        try:
            found.add(node_number(os.stat(name, dir_fd=directory)))
        except PermissionError:
            # Either this one file is forbidden to us, or the whole process is. Reading the link
            # does not touch the file, so it raises the error again only in the second case.
            with suppress(FileNotFoundError, ProcessLookupError):  # it was closed just now
                os.readlink(name, dir_fd=directory)
        except OSError as error:
            check_shortage(error)
    return found


def _units_by_node(
    machine: Machine, units: Iterable[IsolationUnit]
) -> dict[NodeNumber, IsolationUnit]:
    """The unit that each node opens, by the number that `_open_files` gives for that node.

    That number is the device number, or on a simulated host the inode of a plain file.
    """
    found: dict[NodeNumber, IsolationUnit] = {}
    root = machine.host("")
    for unit in units:
        if unit.numbers:  # sysfs has told us the numbers, so we need not have the nodes
            for node, number in unit.numbers:
                if known_by := machine.node_number(node, number):
                    found[known_by] = unit
        else:
            for node in unit.nodes:
                try:
                    found[node_number(os.stat(root + node))] = unit
                except OSError as error:
                    check_failure(error)  # otherwise it has gone since the inventory was read
    return found


class _OpenNodes(Struct):
    """What the processes' descriptors show of the units' nodes."""

    units_by_pid: dict[int, set[IsolationUnit]] = {}
    """The units that each readable process has open. Most have none."""
    openers: dict[IsolationUnit, list[Process]] = {}
    """The processes that have each unit open. A unit that nobody has open is left out."""
    forbidden_pids: set[int] = set()
    """The processes that we may not look into."""


class _Scan:
    """A search for the holders of some devices' units. `known` has the last search's holders."""

    def __init__(
        self, machine: Machine, inventory: Inventory, device_ids: Iterable[str], known: Processes
    ) -> None:
        self._machine = machine
        self._inventory = inventory
        self._known = known
        self._units = [unit for unit in kinds.units_of(device_ids, inventory) if unit.nodes]
        self._units_by_node = _units_by_node(machine, self._units)
        self._describer = _ProcessDescriber(machine)

    def holders(self, pids: Iterable[int]) -> Processes:
        """The holders of each device, among these processes. A free device is left out."""
        if not self._units_by_node:
            return {}
        seen = self._read_descriptors(pids)
        unopened = [unit for unit in self._units if unit not in seen.openers]
        enabled, candidates = self._enabled_and_candidates(unopened, seen)
        found = {}
        for unit in self._units:
            before = self._known.get(unit.members[0], ())
            if not (before or unit in seen.openers or unit in enabled):
                continue
            certain = _with_dying(seen.openers.get(unit, []), before)
            likely = self._describer.describe(_not_explained(candidates, seen, before))
            if holders := holders_among(certain, likely, unit in enabled):
                found.update(dict.fromkeys(unit.members, holders))
        return found

    def _read_descriptors(self, pids: Iterable[int]) -> _OpenNodes:
        """Evidence 1: who has a unit's node open."""
        seen = _OpenNodes()
        for pid in pids:
            try:
                numbers = _open_files(pid) & self._units_by_node.keys()
            except PermissionError:
                seen.forbidden_pids.add(pid)
                continue
            units = {self._units_by_node[number] for number in numbers}
            seen.units_by_pid[pid] = units
            if not units:
                continue
            # The process is described at once. If it has exited by now, any child that has
            # inherited its descriptors is still to come in `pids`.
            for process in self._describer.describe({pid: Evidence.OPEN}):
                for unit in units:
                    seen.openers.setdefault(unit, []).append(process)
        return seen

    def _enabled_and_candidates(
        self, unopened: Collection[IsolationUnit], seen: _OpenNodes
    ) -> tuple[set[IsolationUnit], dict[int, Evidence]]:
        """Evidence 3: the enabled units among `unopened`, and the candidates for holding them.

        Neither counts without the other. So the cheaper is read first, and if there is none of it,
        the other is not read at all.
        """
        are_processes_cheaper = len(seen.units_by_pid) * _UNITS_PER_PROCESS < len(unopened)
        if are_processes_cheaper:
            candidates = self._candidates(seen)
            enabled = self._enabled(unopened) if candidates else set()
        else:
            enabled = self._enabled(unopened)
            candidates = self._candidates(seen) if enabled else {}
        if enabled and candidates:
            return enabled, candidates
        return set(), {}

    def _enabled(self, among: Iterable[IsolationUnit]) -> set[IsolationUnit]:
        """The units with a member that is enabled, or of which that cannot be read."""

        def enable_count(address: str) -> int | None:
            return integer(attribute(self._machine.host(f"{PCI_DEVICES}/{address}/enable")))

        host = self._inventory
        unit_by_member = {
            member.id: unit
            for unit in among
            for member in host.present(unit.members)
            # The vendor's driver keeps a vGPU's VF enabled, in use or not.
            if member.vfio and not member.vgpu_type
        }
        cards = {address: host.card_of(address) for address in unit_by_member}
        counts = deadlines.KERNEL.each(enable_count, cards)
        return {
            unit
            for address, unit in unit_by_member.items()
            if address not in counts or counts[address]
        }

    def _candidates(self, seen: _OpenNodes) -> dict[int, Evidence]:
        """The PIDs that may hold a unit without showing its node, each with the evidence."""
        readable_pids = seen.units_by_pid.keys()
        candidates = {pid: Evidence.DEVICE for pid in readable_pids if procfs.has_device(pid)}
        unreadable = chain(seen.forbidden_pids, filter(procfs.is_dying, readable_pids))
        return candidates | dict.fromkeys(self._machine.own_pids(unreadable), Evidence.UNREADABLE)


def _with_dying(opening: Sequence[Process], before: Iterable[Process]) -> list[Process]:
    """Evidence 2: a unit's openers, and its holders from `before` that are dying, in PID order."""
    dying = [
        process
        for process in before
        if process not in opening and procfs.is_dying(process.pid, process.started)
    ]
    return sorted([*opening, *dying], key=lambda process: process.pid)


def _not_explained(
    candidates: Mapping[int, Evidence], seen: _OpenNodes, before: Sequence[Process]
) -> dict[int, Evidence]:
    """The candidates for one unit, whose holders at the last scan were `before`.

    A process that has another unit open is taken to have its device descriptor from that one,
    unless we have seen it hold this one.
    """
    return {
        pid: evidence
        for pid, evidence in candidates.items()
        if not seen.units_by_pid.get(pid) or any(process.pid == pid for process in before)
    }


class _ProcessDescriber:
    """Finds the command, the pod and the start time of processes, for one scan."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    @cached_property
    def _listed_pods(self) -> Mapping[int, str]:
        return self._machine.pods_by_pid()

    def describe(self, evidence: Mapping[int, Evidence]) -> list[Process]:
        """The process behind each PID in `evidence`, lowest first, unless it has ended."""
        if not evidence:
            return []
        import psutil

        own_pod = cgroups.pod_in(attribute("/proc/self/cgroup") or "")
        described = []
        for pid in sorted(evidence):
            # A process whose main thread has ended is in its cgroup through the others.
            pod = cgroups.pod_in(attribute(f"{procfs.live_task(pid)}/cgroup") or "")
            if pod == own_pod:
                pod = None  # a shell in our own pod was granted nothing, so it is the host's
            try:
                # The kernel cuts a name at 15 bytes, also inside a character.
                command = valid_unicode(psutil.Process(pid).name())
            except psutil.Error:
                continue
            started = procfs.started(pid)
            if started is not None:
                pod = self._listed_pods.get(pid) or pod
                described.append(Process(pid, started, command, pod, evidence[pid]))
        return described
