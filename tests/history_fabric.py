"""Random histories of a board's pods, Fabric Manager and `serve`, on one API or the other.

The stand-in for Fabric Manager checks each change as it is made, against the pods that live.
"""

import itertools

from deviceplugin.sim.rig import until
from tests.fabric import manager
from tests.fabric.server import GpuServer
from tests.history import SECONDS, event
from tests.sim.rig import Rig
from tests.support import Holders, background


class FabricHistory:
    def __init__(self, stack, generator, command):
        self.random, self.told = generator, []
        self.rig = stack.enter_context(Rig())
        self.holders = stack.enter_context(Holders())
        self.server = stack.enter_context(GpuServer(self.rig, command))
        self.manager = self.server.manager
        self.manager.before_change = self.check_change
        self.numbers = itertools.count(1)
        self.pods = {}
        """The partition of each pod that has passed the gate, and has yet to end."""
        self.processes = {}
        self.unlinked = set()
        """The pods whose partitions a restart of Fabric Manager has taken."""
        self.is_sick = False
        self.violations = []
        self.server.start(generator.choice(["device-plugin", "dra"]))

    def pick(self, choices):
        self.told.append(choice := self.random.choice(sorted(choices)) if choices else None)
        return choice

    def gpus(self, partition):
        return set(self.server.gpus(partition))

    def pods_on(self, partition):
        gpus = self.gpus(partition)
        return [pod for pod, own in self.pods.copy().items() if self.gpus(own) & gpus]

    def is_open(self, partition):
        return not self.gpus(partition).isdisjoint(self.processes.copy())

    def check_change(self, verb, partition):
        """Runs in the stand-in's thread, so it only notes what it finds."""
        if self.pods_on(partition) or (verb == "deactivate" and self.is_open(partition)):
            self.violations.append(f"a partition was changed under a live pod: {verb} {partition}")

    def settle(self):
        assert not self.violations, self.violations[0]
        for partition in self.manager.active.copy():
            assert len(self.pods_on(partition)) <= 1, "a partition links two pods"
        for pod, partition in self.pods.items():
            assert partition in self.manager.active or pod in self.unlinked, "a pod has no NVLink"
        if not self.is_sick:
            until(lambda: all(map(self.is_in_use, self.manager.active.copy())), SECONDS)

    def is_in_use(self, partition):
        return bool(self.pods_on(partition)) or self.is_open(partition)

    @event(30)
    def a_pod_comes(self):
        """Whoever has its GPUs is deleted by force first. Some of those end while it waits."""
        partition = self.pick(self.manager.partitions)
        gpus, pod = self.server.gpus(partition), f"pod-{next(self.numbers)}"
        in_the_way = [each for each in self.manager.active if self.gpus(each) & set(gpus)]
        if not set(gpus) <= self.server.offered or any(map(self.is_open, [partition, *in_the_way])):
            return
        earlier = self.pods_on(partition)
        for each in earlier:
            self.server.force_delete(each)
        self.server.admit(pod, gpus)

        if self.is_sick or (earlier and self.random.random() < 0.3):
            assert self.server.refusal(pod, gpus, 1), "a pod has passed without its partition"
            self.server.end(pod)
            return
        made = len(self.manager.changes)
        passing = background(self.server.passes, pod, gpus)
        for each in earlier:
            self.end(each)
        passing.result()
        assert ("activate", partition) in self.manager.changes[made:], "an old partition was reused"
        self.pods[pod] = partition

    def end(self, pod):
        del self.pods[pod]
        self.server.end(pod)

    @event(15)
    def a_pod_ends(self):
        if pod := self.pick(self.pods):
            self.end(pod)

    @event(8)
    def a_process_opens_a_pods_gpu_or_closes_it(self):
        """It outlives the pod, as a QEMU does that has left the pod's cgroup."""
        if self.processes:
            self.holders.release(self.processes.pop(self.pick(self.processes)))
        elif pod := self.pick(self.pods):
            gpu = self.pick(self.gpus(self.pods[pod]))
            host = self.rig.host
            self.processes[gpu] = self.holders.hold(host.node(host.group(gpu)))

    @event(6)
    def fabric_manager_falls_sick_or_recovers(self):
        if self.is_sick:
            self.manager.answers.clear()
        else:
            answer = self.pick([manager.CRASH, manager.LINK_FAILED, manager.IN_USE])
            self.manager.answers = dict.fromkeys(["activate", "deactivate"], answer)
        self.is_sick = not self.is_sick

    @event(3)
    def fabric_manager_restarts(self):
        self.unlinked.update(self.pods)
        self.manager.start()

    @event(3)
    def the_plugin_is_killed(self):
        self.server.serve()
        until(lambda: self.server.offered, SECONDS)
