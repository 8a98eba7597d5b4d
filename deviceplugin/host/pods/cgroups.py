"""Finds a pod's cgroups, and tells whether there is a process in them.

Where a pod's cgroup is depends on the version of cgroups, on kubelet's cgroup driver and on the
runtime. So no path is assumed: the tree is searched for names that have a pod's UID. The cgroupfs
driver names a cgroup `pod<UID>`. The systemd driver names it `<parent>-pod<UID>.slice`, with
underscores for the UID's dashes. A pod can have several such cgroups, and is populated if any is.
"""

import errno
import os
import re
from collections import deque
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress

from deviceplugin.core.pods.scans import Cgroup, Presence
from deviceplugin.host.io.deadlines import FILES
from deviceplugin.host.io.failures import check_shortage
from deviceplugin.host.io.files import read_bytes
from deviceplugin.host.io.paths import Paths

ROOT = "/sys/fs/cgroup"
# containerd without SystemdCgroup calls a container's cgroup <pod's slice>:cri-containerd:<ID>.
_POD_IN_PATH = re.compile(r"[/-]pod([0-9a-f]{32}|[0-9a-f_-]{36})(?:\.slice)?(?:[/:]|$)", re.M)
_POD_IN_NAME = re.compile(r".*-pod(?P<systemd>\w+)\.slice(?::.*)?|pod(?P<cgroupfs>.+)")
_LEAF_LINKS = 2
"""The link count of a directory that has no subdirectory."""
_MAX_PROCS_BYTES = 1 << 16


def pod_in(proc_cgroup: str) -> str | None:
    """The UID of the pod that the text of a /proc/PID/cgroup names, if any.

    Seen from inside a pod, the path in that text is relative, and need not have `kubepods`.
    """
    found = _POD_IN_PATH.search(proc_cgroup)
    return found[1].replace("_", "-") if found else None


def look(
    paths: Paths, pods: Mapping[str, str | None], known: Container[str] = ()
) -> dict[str, Cgroup]:
    """What the cgroups show of each of these pods, by UID.

    `pods` gives each pod's cgroup as last found, or None. Only a process in that cgroup spares the
    search. `known` has pods of this node, inside whose cgroups no other pod is looked for.
    """
    if not pods:
        return {}
    try:
        return FILES.one("the pods' cgroups", lambda: _look(paths, pods, known))
    except TimeoutError:
        return dict.fromkeys(pods, Cgroup(Presence.UNREADABLE))


def _look(paths: Paths, pods: Mapping[str, str | None], known: Container[str]) -> dict[str, Cgroup]:
    root = paths.host(ROOT)
    found = dict.fromkeys(pods, Cgroup(Presence.MISSING))
    for uid, path in pods.items():
        if path and _presence(root + path) is Presence.POPULATED:
            found[uid] = Cgroup(Presence.POPULATED, path)
    sought = {uid for uid, cgroup in found.items() if cgroup.presence is Presence.MISSING}
    if not sought:
        return found
    try:
        for uid, directory in _pod_directories(paths, known):
            if uid not in sought:
                continue
            cgroup = Cgroup(_presence(directory), directory.removeprefix(root))
            if cgroup.presence is Presence.POPULATED:
                found[uid] = cgroup
                sought.remove(uid)
                if not sought:
                    break
            elif found[uid].presence is not Presence.UNREADABLE:
                # An empty cgroup does not make up for an unreadable one, which may have a process.
                found[uid] = cgroup
    except OSError as error:
        check_shortage(error)
        found |= dict.fromkeys(sought, Cgroup(Presence.UNREADABLE))
    return found


def pods(paths: Paths, known: Container[str] = ()) -> frozenset[str] | None:
    """The UID of every pod that has a cgroup, or None if the cgroups cannot be listed."""

    def listed() -> frozenset[str]:
        return frozenset(uid for uid, path in _pod_directories(paths, known) if "kubepods" in path)

    try:
        return FILES.one("the list of cgroups", listed)
    except OSError as error:
        check_shortage(error)
        return None


def members(paths: Paths) -> dict[int, str]:
    """The pod's UID for each PID that is listed in a pod's cgroups."""
    with suppress(FileNotFoundError):
        return {pid: uid for uid, path in _pod_directories(paths) for pid in _pids(path)}
    return {}


def shows_node(paths: Paths) -> bool:
    """Whether these are the node's cgroups, and not the private view that a container gets."""
    root = paths.host(ROOT)
    try:
        if pods(paths):
            return True
        if _is_version_2(root):
            return not os.path.exists(f"{root}/cgroup.type")  # which only the true root lacks
        # In version 1, only the true root of a hierarchy has this file.
        hierarchies = _directories(root)
        return any(os.path.exists(f"{entry.path}/release_agent") for entry in hierarchies)
    except OSError:
        return False


def counts_foreign_processes(paths: Paths) -> bool:
    """Whether the cgroups show processes that are outside our PID namespace.

    Version 1 leaves them out of its lists, and only its `pids` controller counts them.
    """
    root = paths.host(ROOT)
    return _is_version_2(root) or os.path.exists(f"{root}/pids")


def _is_version_2(root: str) -> bool:
    return os.path.exists(f"{root}/cgroup.controllers")


def _directories(path: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(path) as listing:
            return [entry for entry in listing if entry.is_dir(follow_symlinks=False)]
    except FileNotFoundError:
        return []


def _pod_directories(paths: Paths, known: Container[str] = ()) -> Iterator[tuple[str, str]]:
    """The UID and the directory of each cgroup that is named after a pod.

    The shallowest come first, so that the search for a live pod ends early. The search goes on
    inside a pod's cgroup, since this whole node may run in a pod. It cannot run in one of its own
    pods, so the cgroups of those, the `known` ones, are not entered.
    """
    root = paths.host(ROOT)
    os.stat(root)  # raises if the root is missing, since every pod would then seem gone
    if not _is_version_2(root) and os.path.isdir(f"{root}/pids"):
        # Of version 1's hierarchies, this one counts the processes of every PID namespace.
        root = f"{root}/pids"
    queue = deque([root])
    while queue:
        to_enter = []
        for entry in _directories(queue.popleft()):
            if named := _POD_IN_NAME.fullmatch(entry.name):
                uid = named["cgroupfs"] or named["systemd"].replace("_", "-")
                yield uid, entry.path
                if uid in known:
                    continue
            to_enter.append(entry)
        for entry in to_enter:
            with suppress(FileNotFoundError):
                # A leaf has many files and no cgroup below it, so it is not worth listing.
                if entry.stat().st_nlink != _LEAF_LINKS:
                    queue.append(entry.path)


def _presence(directory: str) -> Presence:
    try:
        return Presence.POPULATED if _populated(directory) else Presence.EMPTY
    except OSError as error:
        check_shortage(error)
        removed_just_now = error.errno == errno.ENODEV
        return Presence.EMPTY if removed_just_now else Presence.UNREADABLE


def _populated(directory: str) -> bool:
    """Whether there is a process in the cgroup, or in any cgroup below it."""
    try:
        return b"populated 0" not in read_bytes(f"{directory}/cgroup.events")
    except FileNotFoundError:
        pass  # version 1, or removed just now
    try:
        return read_bytes(f"{directory}/pids.current").strip() != b"0"
    except FileNotFoundError:
        return any(True for _ in _pids(directory))


def _pids(directory: str) -> Iterator[int]:
    """The PIDs that the cgroup lists, and those of the cgroups below it."""
    try:
        listed = read_bytes(f"{directory}/cgroup.procs", _MAX_PROCS_BYTES).split()
    except FileNotFoundError:
        listed = []
    yield from (int(word) for word in listed if word.isdigit())
    for child in _directories(directory):
        yield from _pids(child.path)
