"""Random histories against the real `serve`, over both APIs, beside a model of who has what."""

import itertools
import shutil
from contextlib import ExitStack

import grpc
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from deviceplugin.sim.rig import COMMAND, Rig, until
from tests.apiserver import ApiServer
from tests.drakubelet import Driver
from tests.support import GPUS, TOP, Holders, config, nodes, resource

CARDS = ["0000:01:00.0", "0000:02:00.0"]
cards = st.sampled_from(CARDS)
often = st.sampled_from([True, True, False])
VM = {"resource": "virtualmachines", "name": "vm", "uid": "vm"}


class History(RuleBasedStateMachine):
    def __init__(self, command):
        super().__init__()
        self.stack = ExitStack()
        self.rig = self.stack.enter_context(Rig())
        self.holders = self.stack.enter_context(Holders())
        self.api = ApiServer(self.rig.directory)
        self.stack.callback(self.api.close)
        self.command, self.host = command, self.rig.host
        self.numbers, self.name = itertools.count(1), GPUS
        self.plugged, self.pods, self.processes, self.vms = set(CARDS), {}, {}, {}

    @initialize(dra=st.booleans())
    def boot(self, dra):
        for card in CARDS:
            self.host.add(card, group=next(self.numbers))
        self.dra = not dra
        self.move_to_the_other_api()
        self.rig.kubelet.start()
        self.kill_the_plugin()

    def teardown(self):
        log = self.rig.log
        self.stack.close()
        assert "Traceback" not in log, log

    def holder_of(self, card):
        return self.pods.get(card) or self.processes.get(card) or self.vms.get(card)

    def force_delete(self, pod):
        if pod in self.api.claims:
            if VM not in self.api.claims[pod]["status"]["reservedFor"]:
                del self.api.claims[pod]
        else:
            self.rig.kubelet.delete(pod)

    @rule(card=cards, batched=often, with_a_pod_behind=often)
    def pods_come(self, card, batched, with_a_pod_behind):
        self.a_pod_comes(card, batched)
        if with_a_pod_behind:
            self.a_pod_comes(card)

    def a_pod_comes(self, card, batched=False):
        """As soon as Kubernetes would allow it: whoever had the card is force-deleted first."""
        if card not in self.plugged:
            return
        if card in self.pods:
            self.force_delete(self.pods[card])
        pod, holder = f"pod-{next(self.numbers)}", self.holder_of(card)
        self.host.start_pod(pod)
        enter = self.prepare if self.dra else self.allocate_and_start
        grant = enter(pod, card, batched, 0.5 if holder else 30)
        if grant is None:
            assert holder, "a free card was refused"
            self.force_delete(pod)
            self.host.end_pod(pod)
        else:
            assert not holder, "two owners"
            assert grant == ({card}, ["/dev/vfio/vfio", f"/dev/vfio/{self.host.group(card)}"]), (
                "a wrong grant"
            )
            self.pods[card] = pod

    def allocate_and_start(self, pod, card, batched, patience):
        plugin = self.rig.plugin(self.name)
        before = [
            [other]
            for other in sorted(self.plugged - {card})
            if batched and not self.holder_of(other)
        ]
        grant = plugin.allocate(*before, [card])[-1]
        self.rig.kubelet.record(pod, pod, self.name, [card], grant)
        try:
            plugin.pre_start([card], patience)
        except grpc.RpcError:
            return None
        return set(grant.envs.values()), nodes(grant)

    def prepare(self, pod, card, batched, patience):
        driver = Driver(self.rig)
        self.api.allocate(pod, [card], pod)
        try:
            prepared = driver.prepare(pod, patience)
        except grpc.RpcError:
            return None
        if prepared.error:
            return None
        (edits,) = driver.edits(prepared)
        return {line.partition("=")[2] for line in edits["env"]}, [
            n["path"] for n in edits["deviceNodes"]
        ]

    @precondition(lambda self: self.pods)
    @rule(card=cards, vm_stays=st.booleans())
    def a_pod_ends(self, card, vm_stays):
        if pod := self.pods.pop(card, None):
            if vm_stays and pod in self.api.claims:
                self.api.claims[pod]["status"]["reservedFor"] = [VM]
                self.vms[card] = pod
            self.host.end_pod(pod)
            if pod in self.api.claims:
                assert Driver(self.rig).unprepare(pod) == ""
            self.force_delete(pod)

    @precondition(lambda self: self.vms)
    @rule()
    def the_vms_go(self):
        while self.vms:
            del self.api.claims[self.vms.popitem()[1]]

    @rule(card=cards, with_a_pod_behind=often)
    def a_host_process_comes_or_goes(self, card, with_a_pod_behind):
        if card in self.processes:
            self.holders.release(self.processes.pop(card))
        elif card in self.plugged:
            self.processes[card] = self.holders.hold(self.host.node(self.host.group(card)))
        if with_a_pod_behind:
            self.a_pod_comes(card)

    @rule(card=cards, renumber=st.booleans())
    def the_hardware_changes(self, card, renumber):
        if card in self.processes:
            return  # the kernel would wait for it
        if card not in self.plugged:
            self.host.add(card, group=next(self.numbers))
            self.plugged.add(card)
        elif renumber:
            self.host.renumber(self.host.group(card), next(self.numbers))
        else:
            self.host.remove(card)
            self.plugged.remove(card)

    @rule()
    def move_to_the_other_api(self):
        self.dra = not self.dra
        self.configure()

    @rule()
    def rename_the_resource(self):
        self.name = f"example.com/gpu-{next(self.numbers)}"
        self.configure()

    def configure(self):
        api = "dra" if self.dra else "device-plugin"
        self.rig.configure(config(resource(self.name, {"vendor": "10de"}, api=api)))

    @rule(cut_the_state_short=st.booleans())
    def kill_the_plugin(self, cut_the_state_short=False):
        self.rig.kill()
        if cut_the_state_short and (file := self.rig.state_dir / "state.json").exists():
            file.write_text("{")
        self.rig.serve(f"--kubeconfig={self.api.kubeconfig}", command=self.command)

    @rule()
    def kill_kubelet(self):
        self.rig.kubelet.stop()
        self.api.wipe()
        self.rig.kubelet.start()

    @invariant()
    def all_that_is_free_and_usable_comes_on_offer(self):
        def settled():
            health = self.rig.kubelet.health(self.name)
            if (health is None) != self.dra:
                return False
            if health is not None and not self.plugged <= health.keys():
                return False
            in_slices = {device["address"]["string"] for device in self.api.devices.values()}
            offered = in_slices if self.dra else {card for card, ok in health.items() if ok}
            return {c for c in self.plugged if not self.holder_of(c)} <= offered <= self.plugged

        until(settled)


def explore(command, examples):
    limits = settings(
        max_examples=examples,
        stateful_step_count=20,
        phases=[Phase.generate],
        report_multiple_bugs=False,
    )
    run_state_machine_as_test(lambda: History(command), settings=limits)


def test_no_history_gives_a_group_two_owners(request):
    explore(COMMAND, 100 if request.config.option.slow else 8)


@pytest.mark.parametrize(
    ("file", "right", "wrong", "caught"),
    [
        (
            "plugin/servicer.py",
            "return api.AllocateResponse(",
            "[r.envs.update(responses[0].envs) for r in responses]; return api.AllocateResponse(",
            "a wrong grant",
        ),
        ("core/handoff.py", "owner.pod != asker.pod and", "False and", "two owners"),
        (
            "core/handoff.py",
            "if pod is None or p.pod != pod",
            "if p.pod and p.pod != pod",
            "two owners",
        ),
    ],
    ids=["a leaked variable", "a skipped guard", "a forgotten host process"],
)
def test_it_catches_a_fault_that_is_put_in_on_purpose(tmp_path, file, right, wrong, caught):
    source = shutil.copytree(TOP / "deviceplugin", tmp_path / "deviceplugin") / file
    assert right in source.read_text()
    source.write_text(source.read_text().replace(right, wrong))
    with pytest.raises(AssertionError, match=caught):
        explore(["env", "-C", tmp_path, *COMMAND], 200)
