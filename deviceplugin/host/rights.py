"""Checks that this process may see what the hand-off guard needs.

A missing right makes no read fail. We would only see too few cgroups or processes, and take a
device that is in use for a free one. So the rights are checked apart from those reads.
"""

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
"""The fixed inode of the first PID namespace: the kernel's PROC_PID_INIT_INO."""
_CAPABILITY_BITS = {"SYS_PTRACE": 19, "DAC_READ_SEARCH": 2}
"""The capabilities that it takes to look into other users' processes, each with its bit."""
_UCRED = struct.Struct("3i")
"""`struct ucred`, which SO_PEERCRED fills in: pid, uid and gid."""


def missing(paths: Paths, guards: Collection[Guard]) -> list[Reason]:
    """A reason for each right that these guards need, and that this process lacks."""
    found = []
    is_guarded = any(guard is not Guard.OFF for guard in guards)
    if is_guarded and (reason := _why_cgroups_are_hidden(paths)):
        found.append(reason)
    if Guard.FULL in guards:
        found += _why_processes_are_hidden(paths)
    return found


def listener(path: str) -> int | None:
    """The PID behind a socket: 0 if it is outside our namespace, None if nobody listens."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(path)
        except OSError:
            return None
        peer = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
    pid, _uid, _gid = _UCRED.unpack(peer)
    return int(pid)


def sees_host_processes(paths: Paths) -> bool:
    """Whether our PID namespace has the node's processes.

    A node that is itself a container does not have the first namespace. There it is enough that we
    see kubelet.
    """
    in_first_namespace = os.stat("/proc/self/ns/pid").st_ino == _HOST_PID_NAMESPACE
    return in_first_namespace or bool(listener(paths.kubelet_socket))


def _why_cgroups_are_hidden(paths: Paths) -> Reason | None:
    if not cgroups.shows_node(paths):
        return Reason(
            Cause.UNREADABLE,
            f"the hand-off guard cannot see the node's cgroups in {paths.host(cgroups.ROOT)}",
            "mount the node's /sys/fs/cgroup there, read-only",
        )
    if not (cgroups.counts_foreign_processes(paths) or sees_host_processes(paths)):
        return Reason(
            Cause.UNREADABLE,
            "the hand-off guard cannot see into other pods: cgroup v1 has no `pids` controller",
            "enable it, or set `hostPID: true` on the pod, as `handoffGuard: true` does",
        )
    return None


def _why_processes_are_hidden(paths: Paths) -> list[Reason]:
    found = []
    if not sees_host_processes(paths):
        problem = "it has a PID namespace of its own"
        found.append(_hidden_processes(problem, "set `hostPID: true` on the pod"))
    # A missing capability would fail the check of the profile too, and put the blame on that.
    if reason := _check_capabilities() or _check_security_profile(paths):
        found.append(reason)
    return found


def _check_capabilities() -> Reason | None:
    cap_eff = re.search(r"CapEff:\s*(\w+)", attribute("/proc/self/status") or "")
    effective = int(cap_eff[1], 16) if cap_eff else 0
    lacking = [name for name, bit in _CAPABILITY_BITS.items() if not effective & (1 << bit)]
    if not lacking:
        return None
    named = " and ".join(lacking)
    remedy = f"put {named} in `capabilities.add`"
    if os.geteuid() != 0:
        remedy = f"run as root, and in a pod {remedy}"
    return _hidden_processes(f"it lacks {named}", remedy)


def _check_security_profile(paths: Paths) -> Reason | None:
    """Tries to look into kubelet, or else into PID 1, which AppArmor or SELinux may forbid."""
    try:
        pid = listener(paths.kubelet_socket) or 1
        os.readlink(f"/proc/{pid}/root")
    except PermissionError:
        profile = (attribute("/proc/self/attr/current") or "unknown").rstrip("\0")
        return _hidden_processes(
            f"its security profile ({profile}) forbids it",
            "set `appArmorProfile.type: Unconfined`, or on SELinux `seLinuxOptions.type: spc_t`",
        )
    except FileNotFoundError:
        pass  # kubelet has just ended, which says nothing about our rights
    return None


def _hidden_processes(problem: str, remedy: str) -> Reason:
    return Reason(
        Cause.UNREADABLE,
        f"the hand-off guard cannot see all of the node's processes: {problem}",
        f"{remedy}, or do without by `handoffGuard: pods`",
    )
