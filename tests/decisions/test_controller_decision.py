"""The controller's decision, from Kubernetes' own JSON."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deviceplugin.controller import objects
from deviceplugin.controller.decision import MAX_CHANGING_NODES, decide
from deviceplugin.controller.objects import ClusterView
from deviceplugin.core.names import device_class, timestamp
from deviceplugin.dra.describe import device_name

NOW = 1_800_000_000
LONG_AGO = NOW - 7200
SMALL, LARGE, WHOLE, DRIVE = "a.io/small", "a.io/large", "a.io/whole", "a.io/drive"
GIVES = {SMALL: 4, LARGE: 2, WHOLE: 1}
MODEL = "10de:26b9"


def tried(use, at=LONG_AGO, **more):
    return {"model": MODEL, "use": use, "at": at, "devices": GIVES[use], **more}


def card(resource=None, **fields):
    return {
        "model": MODEL,
        "state": "ready" if resource else "unassigned",
        "resource": resource,
        "use": resource,
        "devices": GIVES.get(resource, 0),
        "idle": True,
        "idleSince": LONG_AGO,
        "uses": [{"resource": name, "use": name} for name in GIVES],
        **fields,
    }


def busy(resource, **fields):
    return card(resource, idle=False, idleSince=None, **fields)


def assigned_for(pod, seconds_ago, resource=SMALL, **fields):
    since = NOW - seconds_ago
    recent = [{"since": since, "pod": pod, "request": f"{pod}-{seconds_ago}"}]
    usual = {"assignedBy": "controller", "podUid": pod, "since": since, "recent": recent}
    return card(resource, **usual | fields)


def failed(at=NOW - 60, **more):
    return card(failure={"at": at, "resource": SMALL, "problem": "it broke", "remedy": "", **more})


class World:
    """A cluster's objects. A card's ID is its node's name and its index, as in `a0`."""

    def __init__(self, api="device-plugin"):
        self.api, self.trials = api, [tried(name) for name in GIVES]
        self.pods, self.claims, self.nodes, self.reports = {}, {}, {}, {}

    def node(self, name, *cards, ready=True, labels=None, room=None, assign=None, **spec):
        self.nodes[name] = {
            "metadata": {"name": name, "labels": labels},
            "spec": spec,
            "status": {
                "allocatable": {"pods": "110", "cpu": "8", "memory": "16Gi", **(room or {})},
                "conditions": [{"type": "Ready", "status": str(ready)}],
            },
        }
        status = {"phase": "Running", "containerStatuses": [{"ready": True}]}
        self.pod(f"plugin-{name}", {}, status=status, nodeName=name)
        self.pods[f"ns/plugin-{name}"]["metadata"]["labels"] = {"vfio.local/reports": "true"}
        resources = [{"name": each, "onDemand": True, "api": self.api} for each in GIVES]
        self.reports[name] = {
            "metadata": {"name": name, "uid": name, "resourceVersion": "1", "generation": 1},
            "spec": {"assign": assign},
            "status": {
                "pod": f"ns/plugin-{name}",
                "resources": resources,
                "cards": [{"id": f"{name}{index}", **each} for index, each in enumerate(cards)],
                "trials": self.trials,
            },
        }
        return self

    def pod(self, name, requests, age=10, status=None, **spec):
        refused = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
        texts = {key: str(amount) for key, amount in requests.items()}
        metadata = {"namespace": "ns", "name": name, "uid": name}
        self.pods[f"ns/{name}"] = {
            "metadata": metadata | {"creationTimestamp": timestamp(NOW - age)},
            "spec": {"containers": [{"resources": {"requests": texts}}], **spec},
            "status": {"conditions": [refused]} if status is None else status,
        }
        return self

    def running(self, name, requests, node):
        return self.pod(name, requests, status={"phase": "Running"}, nodeName=node)

    def claim(self, name, resource, count=1, allocated=None):
        request = {"exactly": {"deviceClassName": device_class(resource), "count": count}}
        body = {"spec": {"devices": {"requests": [request]}}}
        if allocated:
            node, device = allocated
            result = {"driver": "vfio.local", "pool": node, "device": device_name(device)}
            body["status"] = {"allocation": {"devices": {"results": [result]}}}
        self.claims[f"ns/{name}"] = body
        return self

    def decide(self, now=NOW):
        def summaries(bodies, summarize):
            found = {key: summarize(msgspec.to_builtins(body)) for key, body in bodies.items()}
            return {key: summary for key, summary in found.items() if summary}

        view = ClusterView(
            summaries(self.pods, objects.pod),
            summaries(self.claims, objects.claim),
            summaries(self.nodes, objects.node),
            summaries(self.reports, objects.vfio_node),
        )
        return decide(view, now)

    def changes(self, now=NOW):
        """Each assigned card's new resource and pod."""
        assignments = self.decide(now).assignments
        return {c.id: (name, each.pod.name) for each in assignments for c, name in each.cards}

    def states(self):
        return {pod.name: verdict.state for pod, verdict in self.decide().waiting}


def test_cards_fill_one_at_a_time():
    world = World().node("a", card(), card(), card())
    for number in range(5):
        world.pod(f"vm{number}", {SMALL: 1})
    assert world.changes() == {"a0": (SMALL, "vm0"), "a1": (SMALL, "vm4")}
    assert set(world.states().values()) == {"preparing"}


@pytest.mark.parametrize(
    "serving",
    [card(SMALL), busy(SMALL), card(SMALL, state="changing", devices=0)],
    ids=["idle", "partly in use", "a change under way"],
)
def test_nothing_changes_for_a_pod_that_can_be_served_as_things_stand(serving):
    assert World().node("a", card()).node("b", serving).pod("vm", {SMALL: 1}).changes() == {}


def test_a_change_that_nothing_carries_out_is_not_waited_for():
    stalled = card(SMALL, state="changing", devices=0, reason="`prepare --watch` is not running")
    assert list(World().node("a", stalled).node("b", card()).pod("vm", {SMALL: 1}).changes()) == [
        "b0"
    ]


def test_a_request_counts_as_a_change_under_way_until_it_is_refused_or_expires():
    request = {"id": "1", "resource": SMALL, "pod": "vm", "at": NOW, "expires": NOW + 120}
    world = World().node("a", card(), assign={"a0": request}).pod("vm", {SMALL: 1})
    assert (world.changes(), world.states()) == ({}, {"vm": "preparing"})
    assert list(world.changes(NOW + 121)) == ["a0"]
    world.reports["a"]["status"]["assign"] = {"a0": {"id": "1", "error": "no"}}
    assert (world.changes(), world.decide().holds_until) == ({}, NOW + 30)
    assert list(world.changes(NOW + 30)) == ["a0"]


def test_devices_that_bound_pods_have_are_not_free():
    world = World().node("a", busy(LARGE), card()).pod("vm", {LARGE: 1})
    assert world.running("one", {LARGE: 1}, "a").changes() == {}
    assert world.running("two", {LARGE: 1}, "a").changes() == {"a1": (LARGE, "vm")}


@pytest.mark.parametrize(
    "kept",
    [
        busy(SMALL),
        card(SMALL, assignedBy="person"),
        card(SMALL, reason="it is quarantined"),
        card(state="host"),
        *(
            card(SMALL, state=state)
            for state in ("waiting", "trying", "failed", "of a later release")
        ),
        card(SMALL, idleSince=NOW - 1),
        card(uses=[{"resource": WHOLE, "use": WHOLE, "obstacle": "the host uses it"}]),
        card(SMALL, recent=[{"since": NOW - 3599, "pod": "x", "request": "x"}] * 12),
    ],
)
def test_only_a_card_that_is_idle_sound_rested_and_nobodys_choice_is_taken(kept):
    world = World().node("a", kept).pod("vm", {WHOLE: 1})
    assert (world.changes(), world.states()) == ({}, {"vm": "in-use"})
    assert World().node("a", card(SMALL)).pod("vm", {WHOLE: 1}).changes()


def test_a_card_is_safe_for_two_minutes_or_until_its_pod_is_gone():
    world = World().node("a", assigned_for("first", 100)).pod("vm", {WHOLE: 1}, priority=9)
    assert world.changes() == {"a0": (WHOLE, "vm")}
    world.pod("first", {SMALL: 1})
    assert (world.changes(), world.decide().holds_until) == ({}, NOW + 20)
    assert world.changes(NOW + 20) == {"a0": (WHOLE, "vm")}


@pytest.mark.parametrize(
    "other",
    [{"status": {"phase": "Pending"}, "nodeName": "a"}, {"status": {}}, {}],
    ids=["bound, and not admitted", "not yet tried by the scheduler", "about to be tried again"],
)
def test_a_card_is_not_withdrawn_from_a_pod_that_may_yet_need_it(other):
    world = World().node("a", card(SMALL)).pod("other", {SMALL: 1}, age=20, **other)
    assert world.pod("vm", {WHOLE: 1}).changes() == {}
    assert list(world.node("a", card(SMALL), card(SMALL)).changes()) == ["a0"]


def test_a_newer_pod_that_the_scheduler_is_just_placing_keeps_its_devices_too():
    world = World().node("a", card(SMALL)).pod("vm", {WHOLE: 1}, age=20)
    assert world.pod("other", {SMALL: 1}, age=0, status={}).changes() == {}


def test_a_pod_that_the_scheduler_has_long_passed_over_blocks_nobody_and_gets_nothing():
    world = World().node("a", card(SMALL)).node("b", card()).pod("stuck", {SMALL: 1}, age=600)
    assert world.changes() == {}
    assert world.pod("vm", {WHOLE: 1}).changes() == {"a0": (WHOLE, "vm")}


def test_a_pod_is_tried_on_another_node_and_passed_over_after_three():
    world = World().node("a", assigned_for("vm", 500)).node("d", card()).pod("vm", {SMALL: 1}, 600)
    assert world.changes() == {"d0": (SMALL, "vm")}
    world.node("b", assigned_for("vm", 300)).node("c", assigned_for("vm", 100))
    assert (world.changes(), world.states()) == ({}, {})
    world.node("c", assigned_for("vm", 130))
    assert (world.changes(), world.states()) == ({}, {"vm": "passed-over"})


def test_pods_are_served_by_priority_and_then_by_age():
    world = World().node("a", card()).pod("young", {SMALL: 1}, 5).pod("old", {WHOLE: 1}, 50)
    assert world.changes() == {"a0": (WHOLE, "old")}
    assert world.pod("urgent", {LARGE: 1}, 1, priority=1).changes() == {"a0": (LARGE, "urgent")}


def test_a_pod_gets_all_on_one_node_or_nothing():
    world = World().node("a", card(), busy(SMALL)).node("b", card()).pod("vm", {WHOLE: 1, LARGE: 1})
    assert world.changes() == {}
    world.node("c", card(LARGE), card(SMALL))
    assert world.changes() == {"c1": (WHOLE, "vm")}
    assert world.pod("vm", {WHOLE: 1, LARGE: 1, DRIVE: 1}).states() == {"vm": "no-room"}


def test_a_card_that_alone_can_serve_one_resource_is_not_spent_on_another():
    only_whole = card(uses=[{"resource": WHOLE, "use": WHOLE}])
    world = World().node("a", card(), only_whole).pod("vm", {WHOLE: 1, SMALL: 1})
    assert world.changes() == {"a0": (SMALL, "vm"), "a1": (WHOLE, "vm")}


def test_a_busy_node_comes_first_and_there_an_unassigned_card_and_then_the_longest_idle():
    cards = card(SMALL, idleSince=NOW - 50), card(SMALL, idleSince=NOW - 90), card(idleSince=NOW)
    world = World().node("a", *[card()] * 4).node("b", *cards, busy(SMALL))
    for number in range(4):
        world.pod(f"vm{number}", {WHOLE: 1})
    assert list(world.changes()) == ["b2", "b1", "b0", "a0"]


def term(key, operator, *values, kind="matchExpressions"):
    return {kind: [{"key": key, "operator": operator, "values": values}]}


def affinity(*terms):
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    return {"affinity": {"nodeAffinity": required}}


@pytest.mark.parametrize(
    ("spec", "nodes"),
    [
        ({}, "abc"),
        ({"nodeSelector": {"rack": "1"}}, "a"),
        ({"nodeSelector": {"rack": "1", "zone": "x"}}, ""),
        (affinity(term("rack", "In", "1", "7")), "ab"),
        (affinity(term("rack", "NotIn", "1")), "bc"),
        (affinity(term("rack", "Exists")), "ab"),
        (affinity(term("rack", "DoesNotExist")), "c"),
        (affinity(term("rack", "Gt", "1")), "b"),
        (
            affinity(term("rack", "Lt", "7"), term("metadata.name", "In", "c", kind="matchFields")),
            "ac",
        ),
        (affinity(term("rack", "Gt", "x"), {}), ""),
        ({"tolerations": [{"key": "gpu", "value": "yes"}]}, "abcd"),
        ({"tolerations": [{"key": "gpu", "value": "no"}]}, "abc"),
        ({"tolerations": [{"key": "gpu", "operator": "Exists", "effect": "NoExecute"}]}, "abc"),
        ({"tolerations": [{"operator": "Exists"}]}, "abcd"),
    ],
)
def test_selectors_affinity_and_tolerations_are_honoured(spec, nodes):
    world = World().node("a", card(), labels={"rack": "1"}).node("b", card(), labels={"rack": "7"})
    world.node("c", card(), taints=[{"key": "slow", "effect": "PreferNoSchedule"}])
    world.node("d", card(), taints=[{"key": "gpu", "value": "yes", "effect": "NoSchedule"}])
    world.node("e", card(), unschedulable=True)
    for number in range(5):
        world.pod(f"vm{number}", {WHOLE: 1}, **spec)
    assert "".join(sorted(card_id[0] for card_id in world.changes())) == nodes


def asks(**requests):
    return {"resources": {"requests": requests}}


@pytest.mark.parametrize(
    ("requests", "spec", "fits"),
    [
        ({"cpu": "5500m", "memory": "16Gi"}, {}, True),
        ({"cpu": "5501m"}, {}, False),
        ({"memory": "17179869185"}, {}, False),
        ({"hugepages-1Gi": "1Gi"}, {}, False),
        ({"cpu": "5"}, {"overhead": {"cpu": "600m"}}, False),
        ({"cpu": "5"}, {"initContainers": [asks(cpu="5")]}, True),
        ({"cpu": "5"}, {"initContainers": [asks(cpu="1") | {"restartPolicy": "Always"}]}, False),
        ({"cpu": "1"}, asks(cpu="6"), False),
    ],
)
def test_a_card_changes_only_on_a_node_with_room_for_the_pod(requests, spec, fits):
    world = World().node("a", card()).running("other", {"cpu": "2.5"}, "a")
    world.pod("vm", {WHOLE: 1, **requests}, **spec)
    assert world.states() == {"vm": "preparing" if fits else "no-room"}


def test_pods_that_are_placed_take_room_from_the_next():
    world = World().node("a", card(), card())
    world.pod("one", {WHOLE: 1, "cpu": 5}, 20).pod("two", {WHOLE: 1, "cpu": 5})
    assert world.states() == {"one": "preparing", "two": "no-room"}


@pytest.mark.parametrize(
    "pod",
    [
        {"status": {}},
        {"schedulingGates": [{"name": "quota"}]},
        {"resourceClaims": [{"name": "x", "resourceClaimTemplateName": "unmade"}]},
    ],
)
def test_nothing_changes_for_a_pod_that_the_scheduler_has_not_refused(pod):
    assert World().node("a", card()).pod("vm", {WHOLE: 1}, **pod).changes() == {}


def test_a_stale_report_is_not_acted_on():
    world = World().node("a", card(), ready=False).node("b", card()).pod("vm", {WHOLE: 1})
    del world.pods["ns/plugin-b"]
    assert world.states() == {"vm": "no-node"}


def test_a_claim_counts_by_its_class_and_an_allocated_one_keeps_its_very_card():
    vfs = ["0000:01:00.4", "0000:02:00.4"]
    world = World("dra").node("a", *(card(LARGE, draDevices=[vf]) for vf in vfs))
    world.claim("own", SMALL, 3).pod(
        "vm", {}, resourceClaims=[{"name": "x", "resourceClaimName": "own"}]
    )
    assert world.changes() == {"a0": (SMALL, "vm")}
    assert world.claim("other", LARGE, allocated=("a", vfs[0])).changes() == {"a1": (SMALL, "vm")}
    assert world.claim("own", SMALL, 5).changes() == {}
    assert (
        world.pod("vm", {SMALL: 1}).changes() == {}
    )  # by a limit, it would need `extendedResource`


@pytest.mark.parametrize(
    "trials",
    [
        [],
        [tried(SMALL)],
        [tried(WHOLE)],
        [tried(SMALL), tried(WHOLE, model="10de:2236")],
        [tried(SMALL), tried(WHOLE), tried(WHOLE, NOW - 5, problem="it broke")],
    ],
    ids=["none", "only the way out", "only the way in", "another model", "failed since"],
)
def test_only_a_change_that_has_passed_a_trial_is_made(trials):
    world = World()
    world.trials = trials
    assert world.node("a", card(SMALL)).pod("vm", {WHOLE: 1}).states() == {"vm": "not-tried"}
    world.trials = [
        tried(SMALL, NOW),
        tried(WHOLE, NOW),
        tried(WHOLE, NOW + 1, problem="x", skipped=True),
    ]
    assert list(world.node("b").changes()) == ["a0"]  # any node's trial will do


REQUEST = {"id": "1", "resource": SMALL, "pod": "x", "at": NOW - 60, "expires": NOW + 60}


@pytest.mark.parametrize(
    ("troubled", "taken"),
    [
        ({"cards": [failed()]}, ["b0"]),
        ({"cards": [failed(), failed()]}, []),
        ({"cards": [failed(), failed(LONG_AGO - 1)]}, ["a1"]),
        ({"cards": [failed(byReboot=True)]}, []),
        ({"cards": [assigned_for("x", 60, state="changing")], "ready": False}, []),
        ({"cards": [card()], "assign": {"a0": REQUEST}, "ready": False}, []),
        ({"cards": [assigned_for("x", 60)], "ready": False}, ["b0"]),
    ],
)
def test_a_model_stops_after_two_failures_or_one_silent_node_until_a_new_trial(troubled, taken):
    world = World().node(
        "a", *troubled["cards"], **{k: v for k, v in troubled.items() if k != "cards"}
    )
    world.node("b", card()).pod("vm", {WHOLE: 1})
    assert (list(world.changes()), MODEL in world.decide().stopped) == (taken, not taken)
    world.trials.append(tried(SMALL, NOW))
    assert world.changes() and not world.decide().stopped


def test_only_a_few_nodes_change_at_a_time_and_the_others_keep_their_turn():
    world = World().node("a", assigned_for("x", 1, state="changing"))
    for name in "bcdefg":
        world.node(name, card()).pod(f"vm-{name}", {WHOLE: 1})
    assert len(world.changes()) == MAX_CHANGING_NODES - 1
    assert list(world.states().values()) == ["preparing"] * 3 + ["queued"] * 3


CARDS = st.sampled_from([card(), *map(card, GIVES), *map(busy, GIVES), failed()])
NEEDS = st.dictionaries(st.sampled_from(list(GIVES)), st.integers(1, 3), min_size=1, max_size=2)


@given(st.lists(st.lists(CARDS, max_size=4), max_size=3), st.lists(NEEDS, max_size=5))
def test_a_decision_takes_only_idle_cards_and_leaves_nothing_for_a_second_one(nodes, pods):
    world = World()
    for name, cards in zip("abc", nodes, strict=False):
        world.node(name, *cards)
    for number, needs in enumerate(pods):
        world.pod(f"vm{number}", needs)
    assignments = world.decide().assignments
    taken = [each.id for assignment in assignments for each, _ in assignment.cards]
    assert len(set(taken)) == len(taken)
    for number, assignment in enumerate(assignments):
        for each, resource in assignment.cards:
            assert each.idle and not each.failure and each.resource != resource
            request = {
                "id": str(number),
                "resource": resource,
                "pod": assignment.pod.uid,
                "at": NOW,
            }
            spec = world.reports[assignment.node]["spec"]
            spec["assign"] = {**(spec["assign"] or {}), each.id: request}
    assert world.changes() == {}
