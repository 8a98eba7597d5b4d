"""What a pod's cgroups show: either version, either driver, and wherever the runtime puts them."""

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
_POD_IN_NAME = re.compile(r".*-pod(\w+)\.slice(?::.*)?|pod(.+)")


def pod_in(proc_cgroup: str) -> str | None:
    """The UID in /proc/PID/cgroup. Seen from a pod the path is relative, with no `kubepods`."""
    found = _POD_IN_PATH.search(proc_cgroup)
    return found[1].replace("_", "-") if found else None


def look(
    paths: Paths, pods: Mapping[str, str | None], known: Container[str] = ()
) -> dict[str, Cgroup]:
    """`pods` has, for each UID, the cgroup to try first. Only a process there spares the search."""
    if not pods:
        return {}
    try:
        return FILES.one("the pods' cgroups", lambda: _look(paths, pods, known))
    except TimeoutError:
        return dict.fromkeys(pods, Cgroup(Presence.UNREADABLE))


def _look(paths: Paths, pods: Mapping[str, str | None], known: Container[str]) -> dict[str, Cgroup]:
    root, found = paths.host(ROOT), dict.fromkeys(pods, Cgroup(Presence.MISSING))
    for uid, path in pods.items():
        if path and _presence(root + path) is Presence.POPULATED:
            found[uid] = Cgroup(Presence.POPULATED, path)
    sought = {uid for uid, cgroup in found.items() if cgroup.presence is Presence.MISSING}
    try:
        for uid, directory in _pod_directories(paths, known) if sought else ():
            if uid in sought:
                presence = _presence(directory)
                if presence is Presence.POPULATED or found[uid].presence is not Presence.UNREADABLE:
                    found[uid] = Cgroup(presence, directory.removeprefix(root))
                if presence is Presence.POPULATED:
                    sought.remove(uid)
                    if not sought:
                        break
    except OSError as error:
        check_shortage(error)
        found |= dict.fromkeys(sought, Cgroup(Presence.UNREADABLE))
    return found


def pods(paths: Paths, known: Container[str] = ()) -> frozenset[str] | None:
    """Every pod that has a cgroup; None if they cannot be listed."""

    def listed() -> frozenset[str]:
        return frozenset(uid for uid, path in _pod_directories(paths, known) if "kubepods" in path)

    try:
        return FILES.one("the list of cgroups", listed)
    except OSError as error:
        check_shortage(error)
        return None


def members(paths: Paths) -> dict[int, str]:
    """The pod of each PID that the tree lists."""
    with suppress(FileNotFoundError):
        return {pid: uid for uid, path in _pod_directories(paths) for pid in _pids(path)}
    return {}


def shows_node(paths: Paths) -> bool:
    """Whether these are the node's cgroups, and not the private view that a container gets."""
    root = paths.host(ROOT)
    try:
        if pods(paths):
            return True
        if os.path.exists(f"{root}/cgroup.controllers"):
            return not os.path.exists(f"{root}/cgroup.type")  # which only the true root lacks
        return any(os.path.exists(f"{each.path}/release_agent") for each in _directories(root))
    except OSError:
        return False


def counts_foreign_processes(paths: Paths) -> bool:
    """Whether processes outside our PID namespace show. Version 1 leaves them out of its lists,
    and only its `pids` controller counts them."""
    return any(os.path.exists(paths.host(f"{ROOT}/{n}")) for n in ("cgroup.controllers", "pids"))


def _directories(path: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(path) as listing:
            return [entry for entry in listing if entry.is_dir(follow_symlinks=False)]
    except FileNotFoundError:
        return []


def _pod_directories(paths: Paths, known: Container[str] = ()) -> Iterator[tuple[str, str]]:
    """Shallowest first, so that the search for a live pod ends early.

    A whole node may run inside a pod, but not inside one of its own. Those `known` to be its own
    are therefore not searched.
    """
    root = paths.host(ROOT)
    os.stat(root)  # without it, every pod would seem gone
    # Of version 1's hierarchies, this one counts the processes of every PID namespace.
    counting = not os.path.exists(f"{root}/cgroup.controllers") and os.path.isdir(f"{root}/pids")
    queue = deque([f"{root}/pids" if counting else root])
    while queue:
        below = []
        for entry in _directories(queue.popleft()):
            if named := _POD_IN_NAME.fullmatch(entry.name):
                yield (uid := named[2] or named[1].replace("_", "-")), entry.path
            if not (named and uid in known):
                below.append(entry)
        for entry in below:
            with suppress(FileNotFoundError):
                if entry.stat().st_nlink != 2:  # a leaf has many files, and is not worth listing
                    queue.append(entry.path)


def _presence(directory: str) -> Presence:
    try:
        return Presence.POPULATED if _populated(directory) else Presence.EMPTY
    except OSError as error:
        check_shortage(error)
        removed_just_now = error.errno == errno.ENODEV
        return Presence.EMPTY if removed_just_now else Presence.UNREADABLE


def _populated(directory: str) -> bool:
    try:
        return b"populated 0" not in read_bytes(f"{directory}/cgroup.events")
    except FileNotFoundError:
        pass  # version 1, or removed just now
    try:
        return read_bytes(f"{directory}/pids.current").strip() != b"0"
    except FileNotFoundError:
        return any(True for _ in _pids(directory))


def _pids(directory: str) -> Iterator[int]:
    try:
        listed = read_bytes(f"{directory}/cgroup.procs", 1 << 16).split()
    except FileNotFoundError:
        listed = []
    yield from map(int, filter(bytes.isdigit, listed))
    for child in _directories(directory):
        yield from _pids(child.path)
