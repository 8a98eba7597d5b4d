"""Random histories of cards on demand, in which no step waits for the last one's effects.

Pods come and go, a person gives orders, the hardware fails, and every process is killed. The
simulated kernel checks each write against what kubelet has granted.
"""

import inspect
import itertools
import random
import time
from functools import partial

from deviceplugin.controller.nodes import REST_SECONDS
from deviceplugin.core.assignments.progress import MAX_RECENT
from tests import ondemand
from tests.history import SECONDS, event
from tests.kubectl import invoke
from tests.ondemand import DEVICES, GPU, L40S, LARGE, NIC, OTHER_NIC, Q12, Q24, VF, WHOLE

USES = {NIC: [WHOLE, VF, LARGE], OTHER_NIC: [WHOLE, VF, LARGE], L40S: [GPU, Q12, Q24]}
_TAKING_AWAY = "unbind", "sriov_numvfs", "remove", "current_vgpu_type"


class DemandHistory:
    def __init__(self, cluster, seed):
        self.cluster, self.random, self.told = cluster, random.Random(seed), []
        self.numbers, self.pods, self.harm = itertools.count(), {}, []
        declared = {name for names in USES.values() for name in names}
        resources = [*ondemand.nic_resources(), *ondemand.gpu_resources()]
        resources = [each for each in resources if each["name"] in declared]
        self.node = cluster.node("node-1", *USES, resources=resources)
        self.node.kernel.before_write = self._check_write
        for card in NIC, L40S:
            cluster.try_card(self.node, card)
        self.controllers = [cluster.controller()]

    def _check_write(self, file, text):
        """Notes a write that takes something from a device that kubelet has granted."""
        if file.name not in _TAKING_AWAY:
            return
        host = self.node.rig.host
        subject = {"unbind": text, "current_vgpu_type": file.parents[1].name}.get(file.name)
        subject = subject or file.parent.name
        for devices in list(self.node.granted.values()):
            for granted in itertools.chain(*devices.values()):
                directory = host.directory(granted)
                made_of = directory.parent.name, (directory / "physfn").resolve().name
                if subject in (granted, *made_of):
                    self.harm.append((file.name, subject, granted))

    def play(self, steps):
        events = [each for _, each in inspect.getmembers(self) if hasattr(each, "weight")]
        try:
            for step in self.random.choices(events, [each.weight for each in events], k=steps):
                self.told.append(step.__name__)
                step()
                self.cluster.sync()
                assert not self.harm, f"a write to a granted device: {self.harm}"
            self._check_the_end()
            self._check_that_each_card_still_changes()
        except BaseException as error:
            error.add_note(f"{self.told}\n{self.pods}\n{self.node.cards()}")
            raise

    def _check_the_end(self):
        """Once all is mended and left alone, the cards serve whom they can, and come to rest."""
        self.node.kernel.vf_answers.clear()
        for card in USES:
            self._order(card, "--clear")
        # A card may still be due to change for a waiting pod, but not again and again.
        for _ in range(len(USES) + 2):
            self.cluster.until(self._serves_whom_it_can, 2 * SECONDS)
            if self._stays_as_it_is():
                break
        else:
            raise AssertionError("a card that changes for ever")
        assert not self.harm, f"a write to a granted device: {self.harm}"

    def _check_that_each_card_still_changes(self):
        """Each card goes from one resource to another and stops there, which chance may not try."""
        while self.pods:
            self.a_pod_ends()
        for card, names in USES.items():
            for name in names[:2]:
                self._order(card, name)
                self.cluster.until(partial(self._is_ready_for, card, name), SECONDS)

    def _is_ready_for(self, card, name):
        reported = self.node.cards()[card]
        return (reported["state"], reported["resource"]) == ("ready", name)

    def _stays_as_it_is(self):
        """Nothing shows that nothing will happen, so this outlasts a card's rest and a retry."""
        writes, watched_until = len(self.node.kernel.writes), time.monotonic() + REST_SECONDS + 2
        self.cluster.until(lambda: time.monotonic() > watched_until)
        return len(self.node.kernel.writes) == writes

    def _serves_whom_it_can(self):
        cards = self.node.cards().values()
        waiting = [pod for pod in self.cluster.pods() if pod["status"]["phase"] == "Pending"]
        if any(pod["spec"].get("nodeName") for pod in waiting):
            return False
        if any(card["state"] in ("changing", "trying", "failed") for card in cards):
            return False
        return not any(self._could_serve(card, pod) for card in cards for pod in waiting)

    def _could_serve(self, card, pod):
        """Whether the card is idle and could serve the pod, and no limit may forbid that."""
        cards = self.node.cards().values()
        choices = [each for other in cards for each in other["recent"]]
        is_passed_over = sum(each["pod"] == pod["metadata"]["uid"] for each in choices) >= 3
        has_failed = any(other["failure"] and other["model"] == card["model"] for other in cards)
        is_barred = is_passed_over or has_failed or len(card["recent"]) >= MAX_RECENT
        return (
            card["idle"]
            and self.pods[pod["metadata"]["name"]] in USES[card["id"]]
            and not is_barred
        )

    def _order(self, card, order):
        self.told.append((card, order))
        invoke(self.cluster.fleet, "assign", self.node.name, card, order)

    @event(30)
    def a_pod_comes(self):
        name = f"pod-{next(self.numbers)}"
        self.pods[name] = self.random.choice(USES[self.random.choice(list(USES))])
        self.cluster.add_pod(name, self.pods[name])

    @event(25)
    def a_pod_ends(self):
        if self.pods:
            self.cluster.delete_pod(name := self.random.choice(sorted(self.pods)))
            del self.pods[name]

    @event(25)
    def the_changes_under_way_end(self):
        def is_calm():
            return all(
                card["state"] not in ("changing", "trying") for card in self.node.cards().values()
            )

        self.cluster.until(is_calm, SECONDS)

    @event(10)
    def a_person_gives_an_order(self):
        card = self.random.choice(list(USES))
        self._order(card, self.random.choice([*USES[card], "--host", "--clear", "--clear"]))

    @event(5)
    def the_controller_is_killed_or_runs_twice(self):
        if len(self.controllers) > 1 or self.random.random() < 0.7:
            self.controllers.pop(0).kill()
        self.controllers.append(self.cluster.controller())

    @event(4)
    def prepare_is_killed(self):
        self.node.kill_preparer()
        self.node.start_preparer()

    @event(2)
    def the_plugin_is_killed(self):
        rig = self.node.rig
        rig.kill()
        self.cluster.fleet.serve(rig)
        for name in itertools.chain(*USES.values()):
            rig.plugin(name)

    @event(2)
    def the_making_of_vfs_breaks_or_is_mended(self):
        answers = self.node.kernel.vf_answers
        answers.clear() if answers else answers.update({DEVICES[VF]: "Cannot allocate memory"})
