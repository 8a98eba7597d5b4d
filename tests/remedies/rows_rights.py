"""The remedies for a container that lacks a right of the hand-off guard.

A simulated host needs no rights, so no command shows these. The rows ask a real `Machine` over the
rig's files instead, while `Container` gives the kernel's answers about this process.
"""

import errno
import os
import re
import shutil
from types import SimpleNamespace

from deviceplugin.config import schema
from deviceplugin.host.machine import Machine
from tests.remedies import pci
from tests.remedies.pci import declare, gpus
from tests.remedies.table import Trouble, row

_HOST_PID_NAMESPACE = 4026531836
_CAPABILITY_BITS = {"DAC_READ_SEARCH": 2, "SYS_PTRACE": 19}
HIDDEN = "host.rights._hidden_processes"
DO_WITHOUT = ", or do without by `handoffGuard: pods`"


class Container:
    """The chart's container with all its rights, of which a row takes some away."""

    def __init__(self, rig, monkeypatch):
        self._rig = rig
        self.user = 0
        self.capabilities = set(_CAPABILITY_BITS)
        self.host_pid = True
        self.profile = "Unconfined"
        declare(rig, gpus())
        self._real = SimpleNamespace(open=os.open, stat=os.stat, readlink=os.readlink)
        monkeypatch.setattr(os, "open", self._open)
        monkeypatch.setattr(os, "stat", self._stat)
        monkeypatch.setattr(os, "readlink", self._readlink)
        monkeypatch.setattr(os, "geteuid", lambda: self.user)

    def _open(self, path, *arguments, **options):
        # Kubernetes gives added capabilities only to root.
        effective = self.capabilities if self.user == 0 else ()
        mask = sum(1 << _CAPABILITY_BITS[name] for name in effective)
        about_us = {
            "/proc/self/status": f"CapEff:\t{mask:016x}",
            "/proc/self/attr/current": self.profile,
        }
        if path in about_us:
            stand_in = self._rig.directory / "about-us"
            stand_in.write_text(about_us[path])
            path = stand_in
        return self._real.open(path, *arguments, **options)

    def _stat(self, path, **options):
        if path == "/proc/self/ns/pid":
            return SimpleNamespace(st_ino=_HOST_PID_NAMESPACE if self.host_pid else 1)
        return self._real.stat(path, **options)

    def _readlink(self, path, **options):
        if not re.fullmatch(r"/proc/\d+/root", str(path)):
            return self._real.readlink(path, **options)
        if self.profile != "Unconfined":
            raise OSError(errno.EACCES, os.strerror(errno.EACCES), path)
        return "/"

    def missing_rights(self):
        rig = self._rig
        config = schema.parse(rig.config_file.read_bytes(), "config.yaml")
        machine = Machine(str(rig.host.root), str(rig.kubelet.directory))
        return "\n".join(map(str, machine.missing_rights(config.guards)))

    def mended_by(self, step):
        """A trouble after whose remedy no right at all is missing."""

        def follow(remedy):
            step(remedy)
            assert not self.missing_rights()

        return Trouble(self.missing_rights, follow)


def _set_host_pid(container):
    def step(remedy):
        container.host_pid = pci.pasted(remedy, "hostPID")["hostPID"]

    return container.mended_by(step)


@row(
    "host.rights._why_processes_are_hidden",
    problem="it has a PID namespace of its own",
    remedy="set `hostPID: true` on the pod",
)
def pod_without_host_pid(rig, monkeypatch):
    container = Container(rig, monkeypatch)
    container.host_pid = False
    return _set_host_pid(container)


@row(HIDDEN, problem="cannot see all of the node's processes", remedy=DO_WITHOUT)
def pod_with_no_right_at_all(rig, monkeypatch):
    container = Container(rig, monkeypatch)
    container.host_pid = False
    container.capabilities = set()
    container.profile = "RuntimeDefault"
    return container.mended_by(
        lambda remedy: declare(rig, gpus() | pci.pasted(remedy, "handoffGuard"))
    )


@row(
    "host.rights._check_capabilities",
    problem="it lacks SYS_PTRACE and DAC_READ_SEARCH",
    remedy="run as root, and in a pod put ... in `capabilities.add`",
)
def pod_that_is_not_root(rig, monkeypatch):
    container = Container(rig, monkeypatch)
    container.user = 1000
    container.capabilities = set()

    def step(remedy):
        container.user = 0
        container.capabilities.update(re.findall(r"[A-Z]+_[A-Z_]+", remedy))

    return container.mended_by(step)


@row(
    "host.rights._check_security_profile",
    problem="its security profile (cri-containerd.apparmor.d (enforce)) forbids it",
    remedy="set `appArmorProfile.type: Unconfined`, or on SELinux `seLinuxOptions.type: spc_t`",
)
def pod_under_apparmor(rig, monkeypatch):
    container = Container(rig, monkeypatch)
    container.profile = "cri-containerd.apparmor.d (enforce)"

    def step(remedy):
        (container.profile,) = pci.pasted(remedy, "appArmorProfile.type").values()

    return container.mended_by(step)


@row(
    "host.rights._why_cgroups_are_hidden",
    problem="cannot see the node's cgroups",
    remedy="mount the node's /sys/fs/cgroup there, read-only",
)
def pod_with_its_private_cgroups(rig, monkeypatch):
    container = Container(rig, monkeypatch)
    mount_point = rig.host.root / "sys/fs/cgroup"
    of_the_node = mount_point.rename(rig.directory / "cgroups-of-the-node")
    rig.host.write(mount_point / "cgroup.controllers", "cpu memory")
    rig.host.write(mount_point / "cgroup.type", "domain")

    def mount(_):
        shutil.rmtree(mount_point)
        of_the_node.rename(mount_point)

    return container.mended_by(mount)


@row(
    "host.rights._why_cgroups_are_hidden",
    problem="cgroup v1 has no `pids` controller",
    remedy="enable it, or set `hostPID: true` on the pod, as `handoffGuard: true` does",
)
def cgroup_v1_without_pids(rig, monkeypatch):
    container = Container(rig, monkeypatch)
    container.host_pid = False
    declare(rig, gpus(handoffGuard="pods"))
    (rig.host.root / "sys/fs/cgroup/cgroup.controllers").unlink()
    rig.host.write("sys/fs/cgroup/memory/release_agent", "")
    return _set_host_pid(container)
