"""Random histories of drives and tenants, with lost files, late serials and passing states."""

import itertools
import shutil
import subprocess

import grpc

from deviceplugin.sim.rig import until
from tests.history import SECONDS, event
from tests.kernel import SteppedKernel
from tests.nvme import Drive, plug
from tests.sim.rig import Rig
from tests.support import config, resource
from tests.tenants import DRIVES, Tenants

NAMESPACES, BLOCK = ("team-a", "team-b"), 9
HOSTS_DRIVE, UPLINK = "0000:08:00.0", "0000:09:00.0"


class DriveHistory:
    def __init__(self, stack, generator, command):
        self.random, self.command, self.told = generator, command, []
        self.rig = rig = stack.enter_context(Rig())
        self.host, self.tenants, self.edits = rig.host, Tenants(rig), itertools.count()
        self.drives = [Drive("S1"), Drive("S2")]
        for drive in self.drives:
            stack.callback(drive.close)
            drive.namespaces[1] = {BLOCK: b"somebody"}
            drive.written, drive.given_to, drive.may_be_erased = b"somebody", set(), False
        for table in "1/mountinfo", "1/net/route", "swaps":
            self.host.write(f"proc/{table}", "")
        self.kernel = SteppedKernel(rig, {HOSTS_DRIVE: "nvme", UPLINK: "ice"})
        stack.callback(self.kernel.stop)
        self.host.add(
            HOSTS_DRIVE, "144d:a808", group=8, driver="nvme", pci_class="010802", under=["00:08.0"]
        )
        up = {"net/eth0/operstate": "up"}
        self.host.add(
            UPLINK,
            "8086:1593",
            group=9,
            driver="ice",
            pci_class="020000",
            under=["00:09.0"],
            attributes=up,
        )
        self.watcher, self.pods = None, {}
        stack.callback(self.stop_watcher)
        self.plug_all(1)
        self.configure("retain")
        rig.kubelet.start()
        self.run("prepare")
        self.serve_is_killed()
        self.prepare_is_killed()

    @property
    def environment(self):
        environment = self.rig.environment
        return {**environment, "PATH": f"{self.kernel.path}:{environment['PATH']}"}

    def run(self, *arguments):
        result = subprocess.run(
            [*self.command, *arguments], env=self.environment, capture_output=True, text=True
        )
        self.told.append((*arguments, result.returncode))
        assert "Traceback" not in result.stderr, result.stderr
        return result.returncode == 0

    def plug_all(self, first_bus):
        for place, drive in enumerate(self.drives):
            drive.address = f"0000:0{first_bus + place}:00.0"
            plug(
                self.host, drive.address, drive, group=first_bus + place, port=f"00:0{place + 1}.0"
            )

    def text(self):
        self.edit = f"example.com/edit-{next(self.edits)}"
        drives = resource(DRIVES, {"id": "144d:a808"}, prepare=True, reclaimPolicy=self.policy)
        nics = resource(self.edit, {"id": "8086:1593"}, prepare=True)
        return config({**drives, "exclude": [{"serial": "HOST"}]}, nics)

    def configure(self, policy):
        self.policy = policy
        self.rig.configure(self.text())

    def settle(self):
        until(lambda: f"{self.edit} has 0" in self.rig.log.rpartition("is starting")[2], SECONDS)
        assert not self.kernel.writes, "a write that the configuration did not call for"
        for drive in self.drives:
            if drive.written and drive.namespaces[1].get(BLOCK) != drive.written:
                assert drive.may_be_erased, "erased without consent"
                drive.written = None

    @event(20)
    def a_pod_comes(self):
        drive, namespace = self.random.choice(self.drives), self.random.choice(NAMESPACES)
        self.told.append((drive.serial, namespace))
        self.end_pod(drive)
        plugin = self.rig.plugin(DRIVES)
        try:
            self.pods[drive] = self.tenants.admit(namespace, drive.address)
            plugin.pre_start([drive.address], 1.2)
        except grpc.RpcError:
            self.end_pod(drive)
            return
        self.settle()
        is_its_own = drive.written in (None, namespace.encode())
        assert is_its_own or namespace in drive.given_to, "a start on another's data"
        was_free = not drive.written or len(drive.given_to) > 1
        drive.may_be_erased = self.policy == "erase" and was_free
        drive.written = drive.namespaces[1][BLOCK] = namespace.encode()
        drive.given_to = set()

    def end_pod(self, drive):
        if uid := self.pods.pop(drive, None):
            self.tenants.end(uid)

    @event(8)
    def a_pod_ends(self):
        self.end_pod(self.random.choice(self.drives))

    @event(8)
    def a_person_gives_an_order(self):
        drive, namespace = self.random.choice(self.drives), self.random.choice(NAMESPACES)
        self.end_pod(drive)
        match self.random.choice(["retain", "keep", "keep", "erase"]):
            case "erase":
                drive.may_be_erased = True
                self.run("release", drive.address, "--erase", "-y")
            case how:
                order = (
                    ["release", "--keep-data"] if how == "keep" else ["retain", "--for", namespace]
                )
                if self.run(*order, drive.address, "-y"):
                    self.settle()
                    drive.given_to = set(NAMESPACES) if how == "keep" else {namespace}
                    drive.may_be_erased = False

    @event(4)
    def the_policy_is_edited(self):
        self.configure("erase" if self.policy == "retain" else "retain")

    @event(2)
    def half_a_file_is_seen(self):
        """It is valid, and lacks the `exclude`."""
        # The writer keeps it open, so it does not count as whole however long `status` takes.
        with open(self.rig.config_file, "w") as half:
            half.write(self.text().replace('"HOST"', '"HO"'))
            half.flush()
            self.run("status")
            self.rig.configure(self.text())

    @event(3)
    def the_hosts_serial_and_link_come_and_go(self):
        if (shown := self.host.directory(HOSTS_DRIVE) / "nvme").exists():
            shutil.rmtree(shown)
        else:
            self.host.set(HOSTS_DRIVE, "nvme/nvme0/serial", "HOST")
        self.host.set(UPLINK, "net/eth0/operstate", "down")
        self.prepare_is_killed()
        self.run("prepare")
        self.host.set(UPLINK, "net/eth0/operstate", "up")

    @event(3)
    def a_file_is_lost(self):
        name = self.random.choice(
            ["retention.json", "retained-data.json", "state.json", "history.jsonl"]
        )
        self.told.append(name)
        if is_down := self.random.random() < 0.5:
            self.rig.kill()
        (self.rig.state_dir / name).unlink(missing_ok=True)
        if is_down:
            self.serve_is_killed()

    @event(2)
    def serve_is_killed(self):
        self.rig.kill()
        starts = self.rig.log.count("is starting")
        self.rig.serve(command=self.command)
        until(lambda: self.rig.log.count("is starting") > starts, SECONDS)

    def stop_watcher(self):
        if self.watcher:
            self.watcher.kill()
            self.watcher.wait()

    @event(2)
    def prepare_is_killed(self):
        self.stop_watcher()
        with open(self.rig.directory / "serve.log", "ab") as log:
            command = [*self.command, "prepare", "--watch", "--restore"]
            self.watcher = subprocess.Popen(command, env=self.environment, stderr=log)

    @event(2)
    def the_node_reboots_and_the_drives_may_be_swapped(self):
        self.rig.kill()
        self.stop_watcher()
        for drive in self.drives:
            self.end_pod(drive)
            self.host.remove(drive.address)
        self.host.reboot()
        self.random.shuffle(self.drives)
        self.plug_all(self.random.choice([1, 2]))
        self.serve_is_killed()
        self.prepare_is_killed()
