"""The same histories, with `bind`, `unbind`, `prepare` and reboots among their events."""

import shutil
import subprocess

from deviceplugin.sim.rig import until
from deviceplugin.store.documents import Served
from tests.history import SECONDS, History, event
from tests.kernel import SteppedKernel
from tests.support import store_of


class HistoryWithChanges(History):
    def __init__(self, stack, generator, command):
        super().__init__(stack, generator, command)
        for table in "1/mountinfo", "1/net/route", "swaps":
            self.host.write(f"proc/{table}", "")
        drivers = {f"0000:0{bus}:00.{n}": "nouveau" for bus in range(1, 6) for n in (0, 1)}
        self.kernel = SteppedKernel(self.rig, drivers)
        stack.callback(self.kernel.stop)

    def run(self, *arguments, granted=()):
        environment = self.rig.environment
        environment["PATH"] = f"{self.kernel.path}:{environment['PATH']}"
        on_vfio = {i for i in self.plugged if self.host.driver(i) == "vfio-pci"}
        taken = {i for i in on_vfio if self.is_held(i)}.union(*map(self.groups.get, granted))
        self.kernel.writes.clear()
        result = subprocess.run(
            [*self.command, *arguments], env=environment, capture_output=True, text=True
        )
        self.told.append((*arguments, result.stderr))
        assert "Traceback" not in result.stderr, result.stderr
        unbound = {address for file, address in self.kernel.writes if file == "unbind"}
        assert unbound.isdisjoint(taken), "a write to a granted device"
        # Kubelet would allocate nothing that is still listed as Unhealthy for this command.
        until(lambda: not store_of(self.rig).load_or_empty(Served).confirmed, SECONDS)
        return result.returncode == 0

    def can_be_changed(self, device):
        """An Allocate that no pod has followed counts for a minute. A full disk keeps owners."""
        maybe_taken = self.allocated.union(self.to_unprepare.values())
        is_blind = self.checkpoint_is_unreadable or self.disk_is_full
        doubtful = is_blind or not maybe_taken.isdisjoint(self.groups[device])
        return device in self.plugged and not (self.is_held(device) or doubtful)

    def comes_to(self, driver, devices, *command):
        def is_done():
            self.run(*command)
            if "to mend it" in self.told[-1][-1]:
                shutil.copy(
                    self.rig.state_dir / "state.json.copy", self.rig.state_dir / "state.json"
                )
            return all(self.host.driver(i) == driver for i in devices if self.can_be_changed(i))

        try:
            until(is_done, SECONDS / 4, 0.2)
        except TimeoutError as error:
            raise AssertionError("a change that waits for ever") from error

    @event(3)
    def a_person_binds_or_unbinds(self):
        if (device := self.pick([self.gpu, self.solo])) not in self.plugged:
            return
        if self.host.driver(device) == "vfio-pci":
            self.comes_to("nouveau", [device], "unbind", "--yes", device)
        elif self.excluded.isdisjoint(self.groups[device]):
            self.comes_to("vfio-pci", [device], "bind", "--yes", device)

    @event(4)
    def prepare_runs(self):
        wanted = [i for i in (self.gpu, self.solo) if self.excluded.isdisjoint(self.groups[i])]
        self.comes_to("vfio-pci", wanted, "prepare", "--restore")

    def while_the_image_is_pulled(self, device):
        if not self.chance(0.1):
            return
        if self.chance(0.5):
            self.run("unbind", "--yes", device, granted=[device])
        else:
            self.excluded = {device}
            self.configure()
            until(lambda: f"{self.edit} has 0" in self.rig.log, SECONDS)
            self.run("prepare", "--restore", granted=[device])

    @event(1)
    def the_node_reboots_with_new_addresses(self):
        self.rig.kill()
        self.rig.kubelet.stop()
        for uid in self.pods:
            self.host.end_pod(uid)
            self.rig.kubelet.delete(uid)
        for process in self.processes.values():
            self.holders.release(process)
        for device in sorted(self.plugged, reverse=True):
            self.host.remove(device)
        self.api.claims.clear()
        self.plugged, self.pods, self.processes, self.vms = set(), {}, {}, {}
        self.excluded, self.allocated = set(), set()
        self.to_unprepare = {}
        self.host.reboot()
        self.number_buses(self.pick([1, 2, 3]))
        self.configure()
        self.rig.kubelet.start()
        self.the_plugin_is_killed()
