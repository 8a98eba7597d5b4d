"""The story, and the promises that are checked as it is played.

The node starts. A pod gets a GPU and is deleted by force, and a second one gets the same GPU. One
GPU has a fault, and another is quarantined. An edit drops a GPU and a VF, and `prepare` gives them
back. Then the injected fault is lifted.
"""

import json
import re
import subprocess
import time
from contextlib import suppress
from functools import partial

import grpc

from deviceplugin.sim.rig import COMMAND, until
from tests.injection.forked import Forked
from tests.injection.site.steps import HANG, LASTING
from tests.injection.world import SickRig
from tests.support import GPUS, config, resource

SHARED, FAULTY, BYSTANDER, GIVEN_BACK, PF = (f"0000:0{n}:00.0" for n in range(1, 6))
VF = "0000:05:01.0"
_KEPT = {"address": [SHARED, FAULTY, BYSTANDER]}
_BEFORE = config(
    resource(GPUS, _KEPT, {"address": GIVEN_BACK}, prepare=True),
    resource("a.io/vf", {"parent": PF}, prepare={"vfs": {PF: 1}}),
)
_AFTER = config(resource(GPUS, _KEPT, prepare=True))

AT_THE_END = {
    "healthy": {SHARED: False, FAULTY: False, BYSTANDER: True},
    "owners": ["second", "third"],
    "driver": "nouveau",
    "override": "",
    "vfs": [],
    "autoprobe": "1",
}
_PATIENCE_SECONDS = 60
"""No verdict rests on this. It only ends a story that hangs."""
_ATTEMPT_SECONDS = 1.2

# From docs/sick-node.md: what stops more than the card concerned.
_NEW_PODS_WAIT = re.compile(
    r"state(/(state|quarantine|devices)\.json.*)?|var/run/vfio-device-plugin/state.json"
    r"|List|GetAllocatableResources|kubelet/.*|dev/vfio|sys/bus/\w+/devices"
)
_RESTARTS_WAIT = re.compile(r".*/kubelet_internal_checkpoint")
_NOTHING_IS_OFFERED = re.compile(
    r"Register|config.yaml|dev/vfio|sys/bus/\w+/devices|state/(quarantine|devices)\.json.*"
)


class Broken(AssertionError):
    """A promise has not held."""


class Story:
    def __init__(self, command, fault=None):
        self._command, self._fault = command, fault
        self._restarts = fault.restarts if fault else 0
        self._admitted, self._running = set(), set()
        self._unfinished = {}
        """The commands that have failed or are still running, by their arguments."""
        self._out_of_service = {}
        """Since when each device has been faulty or quarantined."""
        self._is_lifted = False

    def play(self):
        """Returns the steps that were taken, or with a fault, whether it has struck."""
        with SickRig() as self._rig:
            self._injector = self._rig.injector
            try:
                self._build_host()
                for stage in self._STAGES:
                    self._injector.begin(stage.__name__.strip("_"))
                    stage(self)
                if not self._fault:
                    return self._injector.steps
                self._check_the_others_are_served()
                self._lift()
                self._check_the_end()
            except Broken as broken:
                broken.add_note(self._rig.log[-3000:])
                raise
            finally:
                for process in self._unfinished.values():
                    process.kill()
                    process.wait()
            return self._injector.has_struck

    def _build_host(self):
        host = self._rig.host
        host.add(SHARED, group=1, attributes={"power_state": "D0"})
        host.add(FAULTY, group=2)
        host.add(BYSTANDER, group=3)
        host.add(GIVEN_BACK, group=4, driver="nouveau")
        sriov = {"sriov_totalvfs": 2, "sriov_numvfs": 0, "sriov_drivers_autoprobe": 1}
        host.add(PF, "8086:0b25", group=5, driver="idxd", pci_class="088000", attributes=sriov)
        self._rig.configure(_BEFORE)
        self._rig.kubelet.start()
        if self._fault:
            self._injector.arm(self._fault.step, self._fault.mode)

    def _start(self):
        self._run("prepare", "--restore")
        self._await_list()

    def _first_pod(self):
        self._try_pod("first", SHARED)
        self._perhaps_restart()
        self._try_pod("first", SHARED)

    def _forced_delete(self):
        self._rig.kubelet.delete("first")
        self._admit("second", SHARED)
        self._perhaps_restart()
        if "first" in self._running:
            self._attempt("second", SHARED)

    def _second_pod(self):
        if "first" in self._admitted:
            self._running.discard("first")
            self._rig.host.end_pod("first")
        self._try_pod("second", SHARED)

    def _device_fault(self):
        if self._health:  # or `serve` may never have run, and would take the error for history
            self._break_the_gpu()
        if "second" in self._running:
            self._quarantine()
        self._await("the fault to be seen", lambda: not self._health.get(FAULTY), _NEW_PODS_WAIT)
        self._perhaps_restart()

    def _edit(self):
        self._rig.configure(_AFTER)
        self._await("the edit", lambda: GIVEN_BACK not in self._health, _NOTHING_IS_OFFERED)

    def _give_back(self):
        self._run("prepare", "--restore")
        self._perhaps_restart()
        self._perhaps_restart()

    _STAGES = _start, _first_pod, _forced_delete, _second_pod, _device_fault, _edit, _give_back

    def _check_the_others_are_served(self):
        self._try_pod("third", BYSTANDER)
        if "second" in self._running:
            self._await(
                "the owner's restart",
                lambda: self._pre_start(SHARED),
                _RESTARTS_WAIT if self._fault and self._fault.restarts else None,
                re.compile("Register|dev/vfio|sys/bus/\\w+/devices|config.yaml"),
            )

    def _lift(self):
        """What comes next needs no person, except to repeat a command that has said it failed."""
        self._injector.lift()
        self._is_lifted = True
        self._try_pod("second", SHARED)  # before the quarantine, which would keep it from starting
        for arguments in list(self._unfinished):
            self._await(f"`{arguments[0]}` to succeed", partial(self._run, *arguments))
        self._try_pod("third", BYSTANDER)
        if SHARED not in self._out_of_service:
            self._quarantine()
        if FAULTY not in self._out_of_service:
            self._break_the_gpu()

    def _check_the_end(self):
        try:
            self._await("the end", lambda: self._state() == AT_THE_END)
        except Broken:
            wrong = {key: now for key, now in self._state().items() if now != AT_THE_END[key]}
            raise Broken(f"it ends with {wrong}") from None
        for device, since in self._out_of_service.items():
            lists = (
                {each.ID: each.health for each in listed.devices}
                for plugin in self._rig.kubelet.connections
                for at, listed in zip(plugin.listed_at, plugin.lists, strict=False)
                if at > since
            )
            healths = " ".join(each[device] for each in lists if device in each)
            if "Unhealthy Healthy" in healths:
                raise Broken(f"{device} was offered after it was known to be out of service")
        if "Traceback" in self._rig.log:
            raise Broken("there was a traceback")
        if paths := self._injector.on_the_loop:
            raise Broken(f"the event loop has touched {paths[0]}")

    def _state(self):
        host, owners = self._rig.host, None
        with suppress(FileNotFoundError):
            owners = json.loads((self._rig.state_dir / "state.json").read_text())["owners"]
        return {
            "healthy": self._health,
            "owners": owners and sorted(owner["pod"] for owner in owners),
            "driver": host.driver(GIVEN_BACK),
            "override": _text(host, GIVEN_BACK, "driver_override").replace("(null)", ""),
            "vfs": self._rig.kernel.vfs(PF),
            "autoprobe": _text(host, PF, "sriov_drivers_autoprobe"),
        }

    @property
    def _health(self):
        return self._rig.kubelet.health(GPUS) or {}

    def _is_excused(self, *patterns):
        """Whether the fault is on, and its file or call matches one of these."""
        if self._is_lifted or not (self._fault and self._fault.mode in (LASTING, HANG)):
            return False
        path = self._fault.step.path
        return self._injector.has_struck and any(p and p.fullmatch(path) for p in patterns)

    def _await(self, what, condition, *excuses):
        """Tries the condition at least once, and until it holds or the fault excuses it."""

        def is_over():
            self._keep_serving()
            return condition() or self._is_excused(*excuses)

        try:
            until(is_over, _PATIENCE_SECONDS, pause=0.05)
        except TimeoutError:
            raise Broken(f"it has waited in vain for {what}") from None

    def _keep_serving(self):
        """As kubelet restarts a container. Only a kill or an unreadable config may end `serve`."""
        process = self._rig.process
        if process and process.poll() is None:
            return
        if process and process.returncode != -9 and self._fault.step.path != "config.yaml":
            raise Broken(f"`serve` has exited with {process.returncode}")
        self._rig.kill()
        self._rig.process = self._spawn("serve", "--rescan-interval=1.5")

    def _spawn(self, *arguments):
        environment, path = self._rig.environment, self._rig.directory / "serve.log"
        if self._command == COMMAND:
            return Forked(arguments, environment, path)
        with open(path, "ab") as log:
            command = [*self._command, *arguments]
            return subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    def _await_list(self):
        self._await("a list of devices", lambda: self._health, _NOTHING_IS_OFFERED)

    def _perhaps_restart(self):
        if self._restarts and self._injector.has_struck:
            self._restarts -= 1
            self._rig.kill()
            self._await_list()

    def _run(self, *arguments):
        """Waits for the command, unless it hangs on something other than a read of a card."""
        if (earlier := self._unfinished.get(arguments)) and earlier.poll() is None:
            return False
        process = self._unfinished[arguments] = self._spawn(*arguments)
        may_hang = re.compile(r".* < .*|config.yaml")
        while process.poll() is None:
            if self._fault and self._fault.mode == HANG and self._is_excused(may_hang):
                return False
            self._await_briefly(process)
        if process.returncode == 0:
            del self._unfinished[arguments]
        return process.returncode == 0

    def _await_briefly(self, process):
        if self._rig.process:
            self._keep_serving()
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.2)

    def _break_the_gpu(self):
        self._rig.host.set(FAULTY, "aer_dev_fatal", "TOTAL_ERR_FATAL 1")
        self._out_of_service[FAULTY] = time.monotonic()

    def _quarantine(self):
        if self._run("quarantine", SHARED, "--reason=fan"):
            self._out_of_service[SHARED] = time.monotonic()

    def _try_pod(self, pod, device):
        """The pod has to start, unless the fault is in its own card, or stops all new pods."""
        group = self._rig.host.group(device)
        its_own = f"{device}/.*|sys/kernel/iommu_groups/{group}/.*"
        owners_cgroup = "|sys/fs/cgroup/.*" if device == SHARED else ""
        self._await(
            f"the {pod} pod",
            lambda: pod in self._running or self._attempt(pod, device),
            re.compile(its_own + owners_cgroup),
            _NEW_PODS_WAIT,
            _NOTHING_IS_OFFERED,
        )

    def _admit(self, pod, device):
        """Kubelet gives a pod only a Healthy device. After a refusal, a like pod comes."""
        if pod not in self._admitted and self._health.get(device):
            with suppress(grpc.RpcError, ValueError):
                self._rig.kubelet.admit(pod, pod, {GPUS: [device]})
                self._rig.host.start_pod(pod)
                self._admitted.add(pod)
        return pod in self._admitted

    def _attempt(self, pod, device):
        if not (self._admit(pod, device) and self._pre_start(device)):
            return False
        self._running.add(pod)
        if {"first", "second"} <= self._running:
            raise Broken(f"{SHARED} has two owners")
        return True

    def _pre_start(self, device):
        """A quick refusal is repeated at once, and a slow gate gets longer at each attempt."""
        with suppress(grpc.RpcError, ValueError, KeyError):
            self._rig.kubelet.plugins[GPUS].pre_start([device], self._attempt_seconds())
            return True
        return False

    def _attempt_seconds(self):
        is_refusal_expected = "first" in self._running and "second" in self._admitted
        is_excused = self._is_excused(_NEW_PODS_WAIT) and "second" not in self._running
        return _ATTEMPT_SECONDS if is_refusal_expected or is_excused else 10


def _text(host, device, name):
    return (host.directory(device) / name).read_text().strip()
