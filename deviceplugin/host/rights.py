"""Whether we can see what the guard needs. If not, nothing fails: we just see too little."""

import os
import re
import socket
import struct
from collections.abc import Collection

from deviceplugin.core.reasons import Cause, Reason
from deviceplugin.core.selection.resources import Guard
from deviceplugin.host.io.files import attribute
from deviceplugin.host.io.paths import Paths
from deviceplugin.host.pods import cgroups

_HOST_PID_NAMESPACE = 4026531836
_CAPABILITIES = {"SYS_PTRACE": 19, "DAC_READ_SEARCH": 2}


def missing(paths: Paths, guards: Collection[Guard]) -> list[Reason]:
    found = []
    if set(guards) - {Guard.OFF} and (blind := _cgroup_problem(paths)):
        found.append(Reason(Cause.UNREADABLE, *blind))
    if Guard.FULL in guards:
        found += [
            Reason(
                Cause.UNREADABLE,
                f"the hand-off guard cannot see all of the node's processes: {problem}",
                f"{remedy}, or do without by `handoffGuard: pods`",
            )
            for problem, remedy in _process_problems(paths)
        ]
    return found


def listener(path: str) -> int | None:
    """The PID behind a socket: 0 if it is outside our namespace, None if nobody listens."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(path)
        except OSError:
            return None
        return int(
            struct.unpack("3i", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        )


def sees_host_processes(paths: Paths) -> bool:
    """Or at least kubelet's, where the node is itself a container."""
    in_first_namespace = os.stat("/proc/self/ns/pid").st_ino == _HOST_PID_NAMESPACE
    return in_first_namespace or bool(listener(paths.kubelet_socket))


def _cgroup_problem(paths: Paths) -> tuple[str, str] | None:
    if not cgroups.shows_node(paths):
        return (
            f"the hand-off guard cannot see the node's cgroups in {paths.host(cgroups.ROOT)}",
            "mount the node's /sys/fs/cgroup there, read-only",
        )
    if not (cgroups.counts_foreign_processes(paths) or sees_host_processes(paths)):
        return (
            "the hand-off guard cannot see into other pods: cgroup v1 has no `pids` controller",
            "enable it, or set `hostPID: true` on the pod, as `handoffGuard: true` does",
        )
    return None


def _process_problems(paths: Paths) -> list[tuple[str, str]]:
    problems = []
    if not sees_host_processes(paths):
        problems.append(("it has a PID namespace of its own", "set `hostPID: true` on the pod"))

    status = re.search(r"CapEff:\s*(\w+)", attribute("/proc/self/status") or "")
    effective = int(status[1], 16) if status else 0
    if lacking := [name for name, bit in _CAPABILITIES.items() if not effective >> bit & 1]:
        remedy = f"put {' and '.join(lacking)} in `capabilities.add`"
        remedy = f"run as root, and in a pod {remedy}" if os.geteuid() else remedy
        problems.append((f"it lacks {' and '.join(lacking)}", remedy))
        return problems  # which would make the next check fail too
    try:
        os.readlink(f"/proc/{listener(paths.kubelet_socket) or 1}/root")
    except PermissionError:
        profile = (attribute("/proc/self/attr/current") or "unknown").rstrip("\0")
        remedy = (
            "set `appArmorProfile.type: Unconfined`, or on SELinux `seLinuxOptions.type: spc_t`"
        )
        problems.append((f"its security profile ({profile}) forbids it", remedy))
    except FileNotFoundError:
        pass  # kubelet has just ended, which says nothing about our rights
    return problems
