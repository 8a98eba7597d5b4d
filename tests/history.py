"""Random histories against the real `serve`, over both APIs, beside a model of who has what."""

import inspect
import itertools
import random
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import grpc

from deviceplugin.api import deviceplugin_pb2, dra_pb2, rpc
from deviceplugin.sim.rig import COMMAND, until
from tests.apiserver import ApiServer
from tests.drakubelet import SERVICE, Driver
from tests.sim.rig import Rig
from tests.support import GPUS, Holders, config, nodes, resource

VM = {"resource": "virtualmachines", "name": "vm", "uid": "vm"}
PLUGIN = deviceplugin_pb2.DESCRIPTOR.services_by_name["DevicePlugin"]
SECONDS = 120
"""No verdict rests on this. It only ends a test that hangs."""


def event(weight):
    def mark(method):
        method.weight = weight
        return method

    return mark


def explore(kind, seed, steps, command=COMMAND):
    events = [each for _, each in inspect.getmembers(kind) if hasattr(each, "weight")]
    with ExitStack() as stack:
        history = kind(stack, random.Random(seed), command)
        try:
            for step in history.random.choices(events, [e.weight for e in events], k=steps):
                history.settle()
                history.told.append(step.__name__)
                step(history)
            history.settle()
        except BaseException as error:
            error.add_note(f"seed {seed}: {history.told[-40:]}\n{history.rig.log[-4000:]}")
            raise
        assert "Traceback" not in history.rig.log, history.rig.log


@dataclass
class Pod:
    device: str
    resource: str | None
    """None under DRA."""
    group: int
    container: str = "in the making"
    deleted: bool = False


class History:
    def __init__(self, stack, generator, command):
        self.random, self.command, self.told = generator, command, []
        self.rig = stack.enter_context(Rig())
        self.holders = stack.enter_context(Holders())
        self.api, self.host = ApiServer(self.rig.directory), self.rig.host
        stack.callback(self.api.close)
        self.numbers, self.name, self.dra = itertools.count(1), GPUS, self.chance(0.4)
        self.has_sandboxes = self.chance(0.5)
        self.unit, self.excluded, self.allocated = "function", set(), set()
        self.disk_is_full = self.checkpoint_is_unreadable = False
        self.plugged, self.pods, self.processes, self.vms = set(), {}, {}, {}
        self.to_unprepare = {}
        """The device of each claim whose end could not be stored, and which so still has it."""
        self.number_buses(1)
        self.configure()
        self.rig.state_dir.mkdir()
        self.rig.kubelet.start()
        self.the_plugin_is_killed()

    def number_buses(self, first):
        places = (0, 0), (0, 1), (1, 0), (2, 0), (2, 1)
        addresses = [f"0000:0{first + port}:00.{function}" for port, function in places]
        self.ports = {
            a: f"00:0{port + 1}.0" for a, (port, _) in zip(addresses, places, strict=True)
        }
        self.gpu, audio, self.solo, self.pf, self.vf = addresses
        self.groups = {a: {a} for a in addresses} | {a: {self.gpu, audio} for a in addresses[:2]}
        for device in self.gpu, self.solo, self.pf:
            self.plug(device)

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, choices):
        choice = self.random.choice(sorted(choices)) if choices else None
        self.told.append(choice)
        return choice

    @property
    def usable(self):
        on_host = {i for i in self.plugged if self.host.driver(i) != "vfio-pci"}
        bound = {i for i in self.plugged if on_host.isdisjoint(self.groups[i])}
        return bound - ({self.pf} if self.vf in self.plugged else set())

    @property
    def on_offer(self):
        """Under `unit: group`, the model does not follow which function stands for the card."""
        return (
            self.usable - self.excluded - (self.groups[self.gpu] if self.unit == "group" else set())
        )

    def is_held(self, device, besides=None):
        owned = {pod.device for uid, pod in self.pods.items() if uid != besides}
        owned.update(self.vms.values())
        through_pf = device == self.vf and self.pf in owned
        return through_pf or not self.groups[device].isdisjoint({*owned, *self.processes})

    def settle(self):
        """All that is free and usable comes on offer, and nothing that is not usable."""

        def settled():
            health = self.rig.kubelet.health(self.name)
            published = self.api.devices.values()
            if any(each["resource"]["string"] != self.name for each in published):
                return False
            if self.dra:
                offered = {each["address"]["string"] for each in published}
            elif health is None or not self.on_offer <= health.keys():
                return False
            else:
                offered = {i for i, ok in health.items() if ok}
            free = {i for i in self.on_offer if not (self.is_held(i) or self.disk_is_full)}
            return free <= offered <= self.usable - self.excluded

        until(lambda: f"{self.edit} has 0" in self.rig.log.rpartition("is starting")[2], SECONDS)
        until(settled, SECONDS)

    def force_delete(self, uid):
        if uid not in self.api.claims:
            self.rig.kubelet.delete(uid)
        elif uid not in self.vms:
            del self.api.claims[uid]
        if pod := self.pods.get(uid):
            pod.deleted = True
            if pod.resource and pod.container == "exited":
                self.host.end_pod(uid)
                del self.pods[uid]

    @event(30)
    def a_pod_comes(self, device=None):
        """As soon as Kubernetes would allow it: whoever had the device is force-deleted first."""
        if (device := device or self.pick(self.on_offer)) not in self.on_offer:
            return
        for earlier in [uid for uid, pod in self.pods.items() if pod.device == device]:
            self.force_delete(earlier)
        uid, held = f"pod-{next(self.numbers)}", self.is_held(device) or self.disk_is_full
        grant = (self.prepare if self.dra else self.allocate_and_start)(uid, device, held)
        if grant is None:
            self.force_delete(uid)
            self.host.end_pod(uid)
            return
        group = self.host.group(device)
        assert grant == ({device}, ["/dev/vfio/vfio", f"/dev/vfio/{group}"]), "a wrong grant"
        self.pods[uid] = Pod(device, None if self.dra else self.name, group)

    def passes(self, stub, request, held):
        """A pod that should not pass is watched until the gate has judged it."""
        waits = self.rig.log.count(" waits: ")
        call = stub.future(request)
        if held:
            until(lambda: call.done() or self.rig.log.count(" waits: ") > waits, SECONDS)
            call.cancel()
        try:
            error = "".join(each.error for each in getattr(call.result(), "claims", {}).values())
        except (grpc.RpcError, grpc.FutureCancelledError) as failure:
            error = repr(failure)
        assert error or not held, "two owners"
        assert held or not error, f"a free device was refused: {error}"
        return None if error else call.result()

    def pre_start(self, name, device, held):
        stub = rpc.stub(self.rig.plugin(name).channel, PLUGIN, "PreStartContainer")
        request = deviceplugin_pb2.PreStartContainerRequest(devices_ids=[device])
        return self.passes(stub, request, held) is not None

    def allocate_and_start(self, uid, device, held):
        batch = [[i] for i in sorted(self.on_offer - {device}) if not self.is_held(i)]
        batch = [*batch * self.chance(0.5), [device]]
        grant, name = self.rig.plugin(self.name).allocate(*batch)[-1], self.name
        self.allocated.update(*batch)
        self.rig.kubelet.record(uid, uid, name, [device], grant)
        self.host.start_pod(uid) if self.has_sandboxes else self.host.empty_pod(uid)
        self.while_the_image_is_pulled(device)
        if not self.checkpoint_is_unreadable and self.chance(0.05):
            self.rig.kubelet.delete(uid)  # and its call comes all the same
            self.rig.kubelet.forget_deleted()
            held = True
        if passed := self.pre_start(name, device, held):
            self.allocated.discard(device)
        return (set(grant.envs.values()), nodes(grant)) if passed else None

    def while_the_image_is_pulled(self, device):
        pass

    def prepare(self, uid, device, held):
        driver = Driver(self.rig)
        self.api.allocate(uid, [device], uid)
        self.host.empty_pod(uid)
        claim = {"namespace": "default", "name": uid, "uid": f"uid-{uid}"}
        with driver.channel() as channel:
            request = dra_pb2.NodePrepareResourcesRequest(claims=[claim])
            answer = self.passes(rpc.stub(channel, SERVICE, "NodePrepareResources"), request, held)
        if answer is None:
            return None
        (edits,) = driver.edits(answer.claims[claim["uid"]])
        values = {line.partition("=")[2] for line in edits["env"]}
        return values, [node["path"] for node in edits["deviceNodes"]]

    @event(30)
    def a_container_runs_or_exits_or_restarts(self):
        if not (pod := self.pods.get(uid := self.pick(self.pods))):
            return
        if pod.container == "in the making":
            self.host.start_pod(uid)
            pod.container = "running"
        elif pod.container == "running":
            if not (self.has_sandboxes and pod.resource):  # under DRA, a sandbox is made again
                self.host.empty_pod(uid)
            pod.container = "exited"
            if pod.deleted:
                self.force_delete(uid)
        elif not pod.resource:
            pod.container = "in the making"
        elif self.can_restart(uid, pod):
            try:
                self.pre_start(pod.resource, pod.device, held=False)
            except (AssertionError, TimeoutError) as error:
                raise AssertionError("a stranded restart") from error
            pod.container = "in the making"

    def can_restart(self, uid, pod):
        """It has its device, as it was granted, to itself, and the gate can tell that it asks."""
        unchanged = pod.device in self.usable and self.host.group(pod.device) == pod.group
        return unchanged and not (self.is_held(pod.device, uid) or self.checkpoint_is_unreadable)

    @event(20)
    def a_pod_ends(self):
        if uid := self.pick(self.pods):
            pod = self.pods.pop(uid)
            if uid in self.api.claims and self.chance(0.2):
                self.api.claims[uid]["status"]["reservedFor"] = [VM]
                self.vms[uid] = pod.device
            if uid in self.api.claims:
                self.host.empty_pod(uid)
                if Driver(self.rig).unprepare(uid):
                    assert self.disk_is_full
                    self.to_unprepare[uid] = pod.device
            self.host.end_pod(uid)
            self.force_delete(uid)

    @event(3)
    def the_checkpoint_forgets_deleted_pods(self):
        self.rig.kubelet.forget_deleted()

    @event(4)
    def the_checkpoint_breaks_or_is_mended(self):
        self.checkpoint_is_unreadable = not self.checkpoint_is_unreadable and self.chance(0.4)
        kubelet = self.rig.kubelet
        kubelet.stop_checkpointing(
            "{"
        ) if self.checkpoint_is_unreadable else kubelet.resume_checkpointing()

    @event(5)
    def the_disk_fills_or_is_cleared(self):
        """Each write begins with a temporary file, which cannot be made where a directory is."""
        obstacle = self.rig.state_dir / ".state.json.copy.tmp"

        def fill():
            with suppress(FileExistsError):
                obstacle.mkdir()
            return obstacle.is_dir()

        if self.disk_is_full:
            obstacle.rmdir()
            self.disk_is_full = False
            while self.to_unprepare:  # as kubelet tries again
                assert Driver(self.rig).unprepare(self.to_unprepare.popitem()[0]) == ""
        elif self.chance(0.25):
            # It waits for any write that is under way, so that a seed always gives one history.
            until(fill, SECONDS)
            self.disk_is_full = True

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
        for member in sorted(self.groups[device]):
            if member == self.vf:
                self.host.add_vf(self.pf, 0, self.vf, group=group)
            else:
                self.host.add(member, group=group, under=[self.ports[member]])
        self.plugged |= self.groups[device]

    @event(8)
    def the_hardware_changes(self):
        if self.processes:
            return  # the kernel would wait for them
        if (device := self.pick([self.gpu, self.solo, self.vf])) not in self.plugged:
            self.plug(device)
        elif self.chance(0.5):
            self.host.renumber(self.host.group(device), next(self.numbers))
        else:
            for member in self.groups[device]:
                self.host.remove(member)
            self.plugged -= self.groups[device]

    @event(5)
    def the_configuration_is_edited(self):
        match self.pick(["api", "name", "unit", "exclude"]):
            case "api":
                self.dra = not self.dra
            case "name":
                self.name = f"example.com/gpu-{next(self.numbers)}"
            case "unit":
                self.unit = "group" if self.unit == "function" else "function"
            case "exclude":
                self.excluded = set() if self.excluded else {self.pick(self.groups)}
        self.configure()

    def configure(self):
        """A second resource, which selects nothing, shows when the edit has been applied."""
        self.edit = f"example.com/edit-{next(self.numbers)}"
        settings = {"api": "dra" if self.dra else "device-plugin", "unit": self.unit}
        settings |= {"exclude": [{"address": each} for each in self.excluded], "prepare": True}
        main = resource(self.name, {"vendor": "10de"}, **settings)
        self.rig.configure(config(main, resource(self.edit, {"vendor": "ffff"})))

    @event(1)
    def the_plugin_is_killed(self):
        self.rig.kill()
        if self.chance(0.3) and (file := self.rig.state_dir / "state.json").exists():
            file.write_text("{")
        self.api.wipe()
        starts = self.rig.log.count("is starting")
        self.rig.serve(f"--kubeconfig={self.api.kubeconfig}", command=self.command)
        until(lambda: self.rig.log.count("is starting") > starts, SECONDS)

    @event(1)
    def kubelet_is_killed(self):
        self.rig.kubelet.stop()
        self.api.wipe()
        self.rig.kubelet.start()
