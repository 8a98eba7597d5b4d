"""Answers writes to a simulated sysfs as the PCI core would."""

import ast
import os
import shutil
import signal
import socketserver
import sys
import threading
from pathlib import Path

DD = f"""#!{sys.executable} -S
import _socket, posix, sys  # these load in a third of the time of `socket` and `os`
kernel = _socket.socket(_socket.AF_UNIX)
kernel.connect(sys.argv[0].removesuffix("dd") + "socket")
kernel.sendall(repr([posix.getppid(), sys.argv[1][3:], sys.stdin.read()]).encode() + b"\\n")
sys.exit(kernel.recv(99).decode() or None)
"""
PORTS = {"mtty-1": 1, "mtty-2": 2}
PROFILES = {1150: ("NVIDIA L40S-24Q", 2), 1151: ("NVIDIA L40S-12Q", 4)}


class SteppedKernel:
    """Takes each write before it returns, as the real one does, by standing in for `dd`.

    It also has VFs, mdevs and vGPU profiles, and can end the writer at a chosen write.
    """

    def __init__(self, rig, defaults):
        self.defaults = defaults
        """For each address, the driver that takes it if it has no `driver_override`."""
        self.refuses = set()
        """Addresses whose probe by a VFIO driver fails."""
        self.writes = []
        self.end_at = None
        """How many writes from now, whether that one still takes effect, and by which signal."""
        self.writer = None
        """The PID of the command whose write this is."""
        self.on_write = lambda: None
        """Is called while the writer waits for each write to be taken."""
        self.before_write = lambda file, text: None
        """Is called with each write that is about to take effect."""
        self.vf_answers = {}
        """For a count of VFs, the error with which it is refused, or how many are made instead."""
        self.errors = {}
        """For the name of a file, the error with which each write to it is refused."""
        self.mdev_parents = set()
        """The cards that list types of mdev whenever they are on their own driver."""
        self.has_vgpu_vfs = False
        """Whether a VF that goes to its host driver gets a file for a vGPU profile."""
        self.crashes = []
        """The writes that would crash a real host: a card lost something that was made of it."""
        self.path = rig.directory / "kernel"
        self.path.mkdir()
        (self.path / "dd").write_text(DD)
        (self.path / "dd").chmod(0o755)
        self._host = rig.host
        self._groups = iter(range(100, 10_000))
        self._server = socketserver.UnixStreamServer(str(self.path / "socket"), None)
        self._server.finish_request = self._answer
        threading.Thread(target=self._server.serve_forever, args=(0.02,)).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, connection, _):
        self.writer, path, text = ast.literal_eval(connection.makefile().readline())
        self.on_write()
        count, takes_effect, number = self.end_at or (None, True, signal.SIGKILL)
        self.end_at = (count - 1, takes_effect, number) if count else None
        if count != 0 or takes_effect:
            self.writes.append((Path(path).name, text.strip()))
            connection.sendall((self._write(Path(path), text.strip()) or "").encode())
        if count == 0:
            os.kill(self.writer, number)

    def _write(self, file, text):
        host, device = self._host, file.parent.name
        self.before_write(file, text)
        if error := self.errors.get(file.name):
            return error
        if self._would_crash(file, text):
            self.crashes.append((file.name, device, text))
        if file.name in ("unbind", "drivers_probe"):
            if host.driver(text) == "vmd":
                self._remove_all_behind(text)
            host.bind(text, self._match(text) if file.name == "drivers_probe" else None)
            if text in self.mdev_parents:
                self._update_mdev_types(text)
            elif self.has_vgpu_vfs and host.driver(text) == "host_vf":
                self.set_profile(text, 0)
        elif file.name == "sriov_numvfs" and host.driver(device) == "nvidia":
            self.set_vgpu_vfs(device, int(text))  # only NVIDIA's script writes that file
        elif file.name == "sriov_numvfs":
            answer = self.vf_answers.get(int(text), int(text))
            return answer if isinstance(answer, str) else self.set_vfs(device, answer)
        elif file.name == "create":
            parent = file.parents[2].name
            host.add_mdev(text, parent, device, device.upper(), group=next(self._groups))
            self.count_ports(parent)
        elif file.name == "remove":
            parent = host.directory(device).parent.name
            host.remove(device)
            self.count_ports(parent)
        elif file.name == "current_vgpu_type":
            self.set_profile(file.parents[1].name, int(text))
        elif file.name == "unbindLock" and "client" in file.with_name("information").read_text():
            host.write(file, 0)
        else:
            host.write(file, text)
        return None

    def _would_crash(self, file, text):
        if file.name == "unbind":
            return self.vfs(text) or any(self._host.directory(text).glob("*/mdev_type"))
        profiles = file.parent.glob("virtfn*/nvidia/current_vgpu_type")
        return file.name == "sriov_numvfs" and any(int(each.read_text()) for each in profiles)

    def _update_mdev_types(self, card):
        if self._host.driver(card) == self.defaults[card]:
            self.count_ports(card)
        else:
            shutil.rmtree(self._host.directory(card) / "mdev_supported_types", ignore_errors=True)

    def _match(self, address):
        override = (self._host.directory(address) / "driver_override").read_text().strip()
        driver = self.defaults.get(address) if override in ("", "(null)") else override
        return None if address in self.refuses and "vfio" in (driver or "") else driver

    def _remove_all_behind(self, controller):
        functions = [file.parent for file in self._host.directory(controller).glob("*/**/vendor")]
        for function in sorted(functions, reverse=True):  # the deepest first
            self._host.remove(function.name)

    def set_vgpu_vfs(self, pf, count):
        """Gives a card on NVIDIA's driver that many VFs, none of which has a profile."""
        self.set_vfs(pf, count, "nvidia")
        for vf in self.vfs(pf):
            self.set_profile(vf, 0)

    def vfs(self, pf):
        return [link.resolve().name for link in sorted(self._host.directory(pf).glob("virtfn*"))]

    def set_vfs(self, pf, count, driver="host_vf"):
        if count and self.vfs(pf):
            return "Device or resource busy"
        for vf in self.vfs(pf):
            self._host.remove(vf)
        probes = (self._host.directory(pf) / "sriov_drivers_autoprobe").read_text() == "1\n"
        for n in range(count):
            vf = f"{pf[:8]}01.{n}"
            self.defaults[vf] = driver
            self._host.add_vf(
                pf, n, vf, group=next(self._groups), driver=driver if probes else None
            )
        return None

    def count_ports(self, parent):
        """Its types draw on one pool of four."""
        home = self._host.directory(parent)
        free = 4 - sum(PORTS[link.resolve().name] for link in home.glob("*/mdev_type"))
        for kind, ports in PORTS.items():
            self._host.set(parent, f"mdev_supported_types/{kind}/name", kind.upper())
            self._host.set(
                parent, f"mdev_supported_types/{kind}/available_instances", free // ports
            )

    def set_profile(self, vf, number):
        host = self._host
        host.set(vf, "nvidia/current_vgpu_type", number)
        host.node(host.group(vf)).touch() if number else host.node(host.group(vf)).unlink(True)
        vfs = self.vfs((host.directory(vf) / "physfn").resolve().name)
        files = (host.directory(each) / "nvidia/current_vgpu_type" for each in vfs)
        taken = [int(f.read_text()) for f in files if f.exists() and int(f.read_text())]
        fitting = (n for n, (_, most) in PROFILES.items() if {*taken} <= {n} and len(taken) < most)
        listed = "ID    : vGPU Name\n" + "\n".join(f"{n}  : {PROFILES[n][0]}" for n in fitting)
        for each in vfs:
            host.set(each, "nvidia/creatable_vgpu_types", listed)
