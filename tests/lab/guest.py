"""A running guest, driven through its agent."""

import compileall
import itertools
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tests.support import TOP

INSIDE = Path(__file__).parent / "inside"
PYTHON = f"env PYTHONPATH={TOP} {sys.executable}"
"""Runs this checkout, with its dependencies, in the guest."""


def eventually(condition, seconds=240):
    """Generous, since the CPU is emulated; and slow to poll, since each look costs the guest."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(1)
    return result


class GuestFailure(Exception):
    """The emulated machine has failed, which says nothing about the test."""


class Guest:
    def __init__(self, *options):
        # The guest cannot write to the checkout, and would compile it again for each command.
        compileall.compile_dir(TOP / "deviceplugin", quiet=1)
        self._directory = tempfile.TemporaryDirectory(prefix="vfio-lab-test-")
        self.shared = self._directory.name
        """The guest has it under the same path."""
        self._spawned = []
        port = f"{self._directory.name}/port"
        shares = {TOP} if Path(sys.prefix).is_relative_to(TOP) else {TOP, sys.prefix}
        self._machine = subprocess.Popen(
            [
                *(sys.executable, "-m", "lab", "run", "--timeout=10800", f"--port={port}"),
                *(f"--share={path}" for path in shares),
                *options,
                TOP / "lab/agent.py",
            ],
            cwd=self._directory.name,
            env={**os.environ, "PYTHONPATH": str(TOP)},
        )
        try:
            self._connect(port)
            launcher = f'#!/bin/sh\nexec {PYTHON} -m deviceplugin "$@"\n'
            self.write("/usr/local/bin/vfio-device-plugin", launcher)
            self.write(
                "/usr/local/bin/kubectl-vfio", launcher.replace("plugin ", "plugin.cli.kubectl ")
            )
            self.sh("chmod +x /usr/local/bin/{vfio-device-plugin,kubectl-vfio}")
        except BaseException:
            self.close()
            raise

    def _connect(self, port):
        eventually(lambda: Path(port).exists() or self._machine.poll() is not None)
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(1200)
        connection.connect(port)
        self._stream = connection.makefile("rw")
        self._serials = itertools.count(time.time_ns())
        self._reply("booted")

    @property
    def alive(self):
        return self._machine.poll() is None

    def close(self):
        self._machine.terminate()
        self._machine.wait()
        self._directory.cleanup()

    def reboot(self):
        self._spawned.clear()
        self.sh("systemd-run --quiet --on-active=1 --timer-property=AccuracySec=1 systemctl reboot")
        self._reply("booted")

    def ask(self, *request):
        serial = next(self._serials)
        with suppress(ConnectionError):
            print(json.dumps([serial, *request]), file=self._stream, flush=True)
        return self._reply(serial)

    def _reply(self, serial):
        """It skips the answers to requests that an earlier test gave up on."""
        with suppress(ConnectionError):
            while line := self._stream.readline():
                if (reply := json.loads(line))[0] == serial:
                    return reply[1:]
        self._machine.wait()
        raise GuestFailure("the guest has failed, not the test; its console is in the output")

    def run(self, script, seconds=240):
        """The exit status, and both outputs together."""
        return self.ask("shell", f"cd /root; {script}", seconds)

    def sh(self, script, seconds=240):
        status, output = self.run(script, seconds)
        assert status == 0, f"{script}\nended with {status}, which is 124 on a timeout:\n{output}"
        return output

    def typed(self, page, beginning, **filled):
        """Run the manual's one command that begins so, with its blanks filled in."""
        text = (TOP / page).read_text().replace("\\\n", "")
        (command,) = re.findall(f"^{beginning}.*", text, re.MULTILINE)
        for blank, value in filled.items():
            command = command.replace(blank, value)
        return self.sh(command)

    def read(self, pattern):
        return self.ask("read", pattern)[1]

    def write(self, path, text):
        self.sh(f"printf %s {shlex.quote(text)} > {path}")

    def spawn(self, command, log):
        """Start it in the background, and return its PID."""
        self._spawned.append(int(self.sh(f"setsid {command} &> {log} & echo $!")))
        return self._spawned[-1]

    def reset(self):
        """So that no test depends on the one before it."""
        while self._spawned:
            self.end(self._spawned.pop())
        self.sh("lab-reset")

    def hold(self, how, target):
        """A host process that holds a device in one of inside/holder.py's ways."""
        log = f"/run/holder-{next(self._serials)}"
        pid = self.spawn(f"python3 {INSIDE}/holder.py {how} {target}", log)
        assert eventually(lambda: self.read(log).strip()) == "holding"
        return pid

    def end(self, pid):
        self.sh(f"kill -9 {pid} || true; while [ -e /proc/{pid} ]; do sleep 0.1; done")

    def group(self, address):
        return int(self.sh(f"basename $(readlink /sys/bus/pci/devices/{address}/iommu_group)"))

    def driver(self, address):
        return self.run(f"readlink /sys/bus/pci/devices/{address}/driver")[1].strip().split("/")[-1]

    def report(self, arguments="list"):
        output = self.sh(f"vfio-device-plugin {arguments} -o json 2> /dev/null")
        return {device["id"]: device for device in json.loads(output)["devices"]}
