"""Random histories against the real `serve`, over both APIs, beside a model of who has what."""

import itertools
import random
from contextlib import ExitStack

import grpc

from deviceplugin.api import deviceplugin_pb2, dra_pb2, rpc
from deviceplugin.sim.rig import COMMAND, Rig, until
from tests.apiserver import ApiServer
from tests.drakubelet import SERVICE, Driver
from tests.support import GPUS, Holders, config, nodes, resource

GPU, AUDIO, SOLO, PF, VF = (
    f"0000:{a}" for a in ("01:00.0", "01:00.1", "02:00.0", "03:00.0", "03:00.1")
)
GROUPS = {GPU: {GPU, AUDIO}, AUDIO: {GPU, AUDIO}, SOLO: {SOLO}, PF: {PF}, VF: {VF}}
VM = {"resource": "virtualmachines", "name": "vm", "uid": "vm"}
PLUGIN = deviceplugin_pb2.DESCRIPTOR.services_by_name["DevicePlugin"]
SECONDS = 120
"""No verdict rests on this. It only ends a test that hangs."""
EVENTS = {}


def event(weight):
    def register(method):
        EVENTS[method] = weight
        return method

    return register


def explore(seed, steps, command=COMMAND):
    with ExitStack() as stack:
        history = History(stack, random.Random(seed), command)
        try:
            for step in history.random.choices(list(EVENTS), EVENTS.values(), k=steps):
                history.settle()
                history.told.append(step.__name__)
                step(history)
            history.settle()
        except BaseException as error:
            error.add_note(f"seed {seed}: {history.told[-40:]}\n{history.rig.log[-4000:]}")
            raise
        assert "Traceback" not in history.rig.log, history.rig.log


class History:
    def __init__(self, stack, generator, command):
        self.random, self.command, self.told = generator, command, []
        self.rig = stack.enter_context(Rig())
        self.holders = stack.enter_context(Holders())
        self.api, self.host = ApiServer(self.rig.directory), self.rig.host
        stack.callback(self.api.close)
        self.numbers, self.name, self.dra = itertools.count(1), GPUS, self.chance(0.5)
        self.plugged, self.pods, self.processes, self.vms = set(), {}, {}, {}
        for device in GPU, SOLO, PF:
            self.plug(device)
        self.configure()
        self.rig.kubelet.start()
        self.the_plugin_is_killed()

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, choices):
        choice = self.random.choice(sorted(choices)) if choices else None
        self.told.append(choice)
        return choice

    @property
    def usable(self):
        return self.plugged - ({PF} if VF in self.plugged else set())

    def is_held(self, device):
        owned = {*self.pods.values(), *self.vms.values()}
        through_pf = device == VF and PF in owned
        return through_pf or not GROUPS[device].isdisjoint({*owned, *self.processes})

    def settle(self):
        """All that is free and usable comes on offer, and nothing that is not usable."""

        def settled():
            health = self.rig.kubelet.health(self.name)
            if (health is None) != self.dra or not (self.dra or self.usable <= health.keys()):
                return False
            published = self.api.devices.values()
            if any(each["resource"]["string"] != self.name for each in published):
                return False
            in_slices = {each["address"]["string"] for each in published}
            offered = in_slices if self.dra else {i for i, ok in health.items() if ok}
            return {i for i in self.usable if not self.is_held(i)} <= offered <= self.usable

        until(settled, SECONDS)

    def force_delete(self, pod):
        if pod not in self.api.claims:
            self.rig.kubelet.delete(pod)
        elif pod not in self.vms:
            del self.api.claims[pod]

    @event(30)
    def a_pod_comes(self, device=None):
        """As soon as Kubernetes would allow it: whoever had the device is force-deleted first."""
        if (device := device or self.pick(self.usable)) not in self.usable:
            return
        for earlier in (pod for pod, its in self.pods.items() if its == device):
            self.force_delete(earlier)
        pod, held = f"pod-{next(self.numbers)}", self.is_held(device)
        grant = (self.prepare if self.dra else self.allocate_and_start)(pod, device, held)
        if grant is None:
            self.force_delete(pod)
            self.host.end_pod(pod)
        else:
            own = ["/dev/vfio/vfio", f"/dev/vfio/{self.host.group(device)}"]
            assert grant == ({device}, own), "a wrong grant"
            self.pods[pod] = device

    def passes(self, pod, call, held):
        """A pod that should not pass is watched until the gate has judged it."""
        if held:
            until(lambda: call.done() or f"{pod} waits" in self.rig.log, SECONDS)
            call.cancel()
        try:
            error = "".join(each.error for each in getattr(call.result(), "claims", {}).values())
        except (grpc.RpcError, grpc.FutureCancelledError) as failure:
            error = repr(failure)
        assert error or not held, "two owners"
        assert held or not error, f"a free device was refused: {error}"
        return not error

    def allocate_and_start(self, pod, device, held):
        plugin = self.rig.plugin(self.name)
        batch = [[i] for i in sorted(self.usable - {device}) if not self.is_held(i)]
        grant = plugin.allocate(*batch * self.chance(0.5), [device])[-1]
        self.rig.kubelet.record(pod, pod, self.name, [device], grant)
        self.host.start_pod(pod)
        request = deviceplugin_pb2.PreStartContainerRequest(devices_ids=[device])
        call = rpc.stub(plugin.channel, PLUGIN, "PreStartContainer").future(request)
        return (set(grant.envs.values()), nodes(grant)) if self.passes(pod, call, held) else None

    def prepare(self, pod, device, held):
        driver = Driver(self.rig)
        self.api.allocate(pod, [device], pod)
        self.host.start_pod(pod)
        claim = {"namespace": "default", "name": pod, "uid": f"uid-{pod}"}
        with driver.channel() as channel:
            request = dra_pb2.NodePrepareResourcesRequest(claims=[claim])
            call = rpc.stub(channel, SERVICE, "NodePrepareResources").future(request)
            if not self.passes(pod, call, held):
                return None
        (edits,) = driver.edits(call.result().claims[claim["uid"]])
        values = {line.partition("=")[2] for line in edits["env"]}
        return values, [node["path"] for node in edits["deviceNodes"]]

    @event(25)
    def a_pod_ends(self):
        if pod := self.pick(self.pods):
            device = self.pods.pop(pod)
            if pod in self.api.claims and self.chance(0.2):
                self.api.claims[pod]["status"]["reservedFor"] = [VM]
                self.vms[pod] = device
            self.host.end_pod(pod)
            if pod in self.api.claims:
                assert Driver(self.rig).unprepare(pod) == ""
            self.force_delete(pod)

    @event(4)
    def the_vms_go(self):
        while self.vms:
            del self.api.claims[self.vms.popitem()[0]]

    @event(8)
    def a_host_process_comes_or_goes(self):
        if self.processes:
            self.holders.release(self.processes.pop(device := self.pick(self.processes)))
        elif device := self.pick(self.usable):
            self.processes[device] = self.holders.hold(self.host.node(self.host.group(device)))
        self.a_pod_comes(device)

    def plug(self, device):
        group = next(self.numbers)
        for member in sorted(GROUPS[device]):
            if member == VF:
                self.host.add_vf(PF, 0, VF, group=group)
            else:
                self.host.add(member, group=group)
        self.plugged |= GROUPS[device]

    @event(8)
    def the_hardware_changes(self):
        if self.processes:
            return  # the kernel would wait for them
        if (device := self.pick([GPU, SOLO, VF])) not in self.plugged:
            self.plug(device)
        elif self.chance(0.5):
            self.host.renumber(self.host.group(device), next(self.numbers))
        else:
            for member in GROUPS[device]:
                self.host.remove(member)
            self.plugged -= GROUPS[device]

    @event(2)
    def the_resource_moves_to_the_other_api(self):
        self.dra = not self.dra
        self.the_resource_is_renamed() if self.chance(0.5) else self.configure()

    @event(2)
    def the_resource_is_renamed(self):
        self.name = f"example.com/gpu-{next(self.numbers)}"
        self.configure()

    def configure(self):
        api = "dra" if self.dra else "device-plugin"
        self.rig.configure(
            config(resource(self.name, {"vendor": "10de"}, api=api, unit="function"))
        )

    @event(1)
    def the_plugin_is_killed(self):
        self.rig.kill()
        if self.chance(0.3) and (file := self.rig.state_dir / "state.json").exists():
            file.write_text("{")
        self.api.wipe()
        self.rig.serve(f"--kubeconfig={self.api.kubeconfig}", command=self.command)

    @event(1)
    def kubelet_is_killed(self):
        self.rig.kubelet.stop()
        self.api.wipe()
        self.rig.kubelet.start()
