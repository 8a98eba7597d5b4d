"""The real `serve`, as a process, between a simulated host and a stand-in kubelet."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self, TypeVar

from deviceplugin.sim.host import Host
from deviceplugin.sim.kubelet import Kubelet, Plugin

_T = TypeVar("_T")
COMMAND = (sys.executable, "-m", "deviceplugin")


def until(condition: Callable[[], _T | None], seconds: float = 20, pause: float = 0.005) -> _T:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the condition did not come true within {seconds} s")
        time.sleep(pause)
    return result


class Rig:
    def __init__(self, node_name: str = "node-1") -> None:
        self.node_name = node_name
        # Not $TMPDIR: a socket's whole path has to fit 107 bytes.
        self._temporary = tempfile.TemporaryDirectory(prefix="vfio-", dir="/tmp")
        self.directory = Path(self._temporary.name).resolve()
        self.host = Host(self.directory / "host")
        self.kubelet = Kubelet(self.directory / "kubelet")
        self.state_dir = self.directory / "state"
        self.config_file = self.directory / "config.yaml"
        self.process: subprocess.Popen[bytes] | None = None
        self._log = self.directory / "serve.log"
        self._log.touch()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self.kubelet.stop()
        self._temporary.cleanup()

    @property
    def log(self) -> str:
        return self._log.read_text()

    @property
    def environment(self) -> dict[str, str]:
        """Points any command at this rig, and at nothing that the caller's shell has set."""
        ours = {
            "HOST_ROOT": self.host.root,
            "KUBELET_DIR": self.kubelet.directory,
            "STATE_DIR": self.state_dir,
            "NODE_NAME": self.node_name,
            **({"CONFIG": self.config_file} if self.config_file.exists() else {}),
        }
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("VFIO_DP_")}
        return inherited | {f"VFIO_DP_{name}": str(value) for name, value in ours.items()}

    def configure(self, text: str) -> None:
        """As a file that has rested long enough to count as whole."""
        (new := self.config_file.with_suffix(".new")).write_text(text)
        os.utime(new, (0, 0))
        new.rename(self.config_file)

    def serve(self, *options: str, command: Sequence[str] = COMMAND) -> None:
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                [*command, "serve", *options], env=self.environment, stdout=log, stderr=log
            )

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None
            until(lambda: all(self.kubelet.health(r) is None for r in list(self.kubelet.plugins)))

    def run(self, *arguments: str, typed: str = "") -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [*COMMAND, *arguments],
            env=self.environment,
            input=typed,
            capture_output=True,
            text=True,
            timeout=120,
        )

    def plugin(self, resource: str) -> Plugin:
        """Waits for its first list."""
        until(lambda: self.kubelet.health(resource) is not None)
        return self.kubelet.plugins[resource]
