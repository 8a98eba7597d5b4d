"""The real `serve`, as a process, between a simulated host and a stand-in kubelet."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self, TypeVar

from deviceplugin.sim.host import DemoHost
from deviceplugin.sim.kubelet import DemoKubelet, DemoPlugin

_T = TypeVar("_T")
COMMAND = (sys.executable, "-m", "deviceplugin")
"""Runs `vfio-device-plugin` with this process's own Python."""


def until(condition: Callable[[], _T | None], seconds: float = 20, pause: float = 0.005) -> _T:
    """Calls the condition until its result is true, and returns that. Raises TimeoutError."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the condition did not come true within {seconds} s")
        time.sleep(pause)
    return result


class DemoRig:
    """One simulated node, in a temporary directory that lasts until the end of its `with` block."""

    _host_class = DemoHost
    _kubelet_class = DemoKubelet

    def __init__(self, node_name: str = "node-1") -> None:
        self.node_name = node_name
        # Not $TMPDIR: a socket's whole path has to fit 107 bytes.
        self._temporary = tempfile.TemporaryDirectory(prefix="vfio-", dir="/tmp")
        self.directory = Path(self._temporary.name).resolve()
        self.host = self._host_class(self.directory / "host")
        self.kubelet = self._kubelet_class(self.directory / "kubelet")
        self.state_dir = self.directory / "state"
        self.process: subprocess.Popen[bytes] | None = None
        """The process of `serve`, from its start until `kill`."""
        self._log_file = self.directory / "serve.log"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self.kubelet.stop()
        self._temporary.cleanup()

    @property
    def environment(self) -> dict[str, str]:
        """The variables that point a command at this rig, with none of the shell's own settings."""
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith("VFIO_DP_")
        }
        return inherited | {
            "VFIO_DP_HOST_ROOT": str(self.host.root),
            "VFIO_DP_KUBELET_DIR": str(self.kubelet.directory),
            "VFIO_DP_STATE_DIR": str(self.state_dir),
            "VFIO_DP_NODE_NAME": self.node_name,
        }

    def serve(self, *options: str, command: Sequence[str] = COMMAND) -> None:
        """Starts `serve` in the background, and does not wait for it to register."""
        with self._log_file.open("ab") as log:
            self.process = subprocess.Popen(
                [*command, "serve", *options], env=self.environment, stdout=log, stderr=log
            )

    def kill(self) -> None:
        """Ends `serve` with SIGKILL, if it was started."""
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def run(self, *arguments: str, typed: str = "") -> subprocess.CompletedProcess[str]:
        """Runs a command, such as `list`, on this node. `typed` is its standard input."""
        return subprocess.run(
            [*COMMAND, *arguments],
            env=self.environment,
            input=typed,
            capture_output=True,
            text=True,
            timeout=120,
        )

    def plugin(self, resource: str) -> DemoPlugin:
        """Kubelet's connection for the resource. Waits until the first list of devices has come."""
        until(lambda: self.kubelet.health(resource) is not None)
        return self.kubelet.plugins[resource]
