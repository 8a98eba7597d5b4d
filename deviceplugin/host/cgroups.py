"""Whether a pod still has a process, by its cgroup: either version, either driver."""

import os
import re
from collections.abc import Collection, Iterator

from deviceplugin.host.files import read_bytes
from deviceplugin.host.paths import Paths

ROOT = "/sys/fs/cgroup"
_MAX_DEPTH = 3  # as in <controller>/kubelet.slice/kubelet-kubepods.slice
_POD_IN_PATH = re.compile(r"[/-]pod([0-9a-f]{32}|[0-9a-f_-]{36})(?:\.slice)?(?:/|$)", re.MULTILINE)


def pod_in(proc_cgroup: str) -> str | None:
    """The UID in /proc/PID/cgroup. Seen from a pod the path is relative, with no `kubepods`."""
    found = _POD_IN_PATH.search(proc_cgroup)
    return found[1].replace("_", "-") if found else None


def gone(paths: Paths, pods: Collection[str]) -> frozenset[str]:
    """Those of these UIDs that are seen to have no process. What cannot be read is not gone."""
    remaining = set(pods)
    try:
        for uid, directory in _pod_directories(paths) if remaining else ():
            if uid in remaining and _populated(directory):
                remaining.remove(uid)
                if not remaining:
                    break
    except OSError:
        return frozenset()
    return frozenset(remaining)


def members(paths: Paths) -> dict[int, str]:
    """The pod of each PID that the tree lists."""
    return {pid: uid for uid, directory in _pod_directories(paths) for pid in _pids(directory)}


def shows_node(paths: Paths) -> bool:
    """Whether these are the node's cgroups, and not the private view that a container gets."""
    root = paths.host(ROOT)
    try:
        if any(_pod_directories(paths)):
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


def _pod_directories(paths: Paths) -> Iterator[tuple[str, str]]:
    """Shallowest first, so that a search for live pods ends before it gets to system.slice."""
    level = [paths.host(ROOT)]
    for _ in range(_MAX_DEPTH):
        found = [entry for path in level for entry in _directories(path)]
        for entry in found:
            if "kubepods" in entry.name:
                yield from _pods_below(entry.path)
        level = [entry.path for entry in found if "kubepods" not in entry.name]


def _pods_below(path: str) -> Iterator[tuple[str, str]]:
    for entry in _directories(path):
        if entry.name.startswith("pod"):
            yield entry.name.removeprefix("pod"), entry.path
        elif in_slice := re.search(r"-pod(\w+)\.slice$", entry.name):
            yield in_slice[1].replace("_", "-"), entry.path
        elif "burstable" in entry.name or "besteffort" in entry.name:
            yield from _pods_below(entry.path)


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
