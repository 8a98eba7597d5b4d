"""The demo's rig, with the tests' host and kubelet, a configuration file and a readable log."""

import os
from typing import cast

from deviceplugin.sim.rig import DemoRig, until
from tests.sim.host import Host
from tests.sim.kubelet import Kubelet, Plugin


class Rig(DemoRig):
    """One simulated node, on which `serve` can be configured, killed and started again."""

    _host_class = Host
    _kubelet_class = Kubelet
    host: Host
    kubelet: Kubelet

    def __init__(self, node_name: str = "node-1") -> None:
        super().__init__(node_name)
        self.config_file = self.directory / "config.yaml"
        """Commands are pointed at this file only if it exists when they start."""
        self._log_file.touch()

    @property
    def log(self) -> str:
        """All that each `serve` of this rig has logged so far."""
        return self._log_file.read_text()

    @property
    def environment(self) -> dict[str, str]:
        environment = super().environment
        if self.config_file.exists():
            environment["VFIO_DP_CONFIG"] = str(self.config_file)
        return environment

    def configure(self, text: str) -> None:
        """Replaces the configuration file. It is backdated, so `serve` need not let it rest."""
        replacement = self.config_file.with_suffix(".new")
        replacement.write_text(text)
        os.utime(replacement, (0, 0))
        replacement.rename(self.config_file)

    def kill(self) -> None:
        """Ends `serve` and waits for kubelet to notice, so `plugin` gives no dead connection."""
        if self.process:
            super().kill()
            until(lambda: all(self.kubelet.health(name) is None for name in self.kubelet.plugins))

    def plugin(self, resource: str) -> Plugin:
        return cast(Plugin, super().plugin(resource))
