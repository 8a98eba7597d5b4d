"""The decision about NVLink partitions, on every state of a board of four GPUs."""

import itertools

import pytest

from deviceplugin.core.fabric import changes, fabricreasons
from deviceplugin.core.fabric.board import ListedPartition, Partition, resolve
from deviceplugin.core.fabric.changes import Changes
from deviceplugin.core.reasons import Cause, Reason
from deviceplugin.core.selection.resources import Fabric
from tests.fabric.manager import fixed_partitions

GPUS = "a", "b", "c", "d"
FABRIC = Fabric(modules=tuple(zip(GPUS, (1, 2, 3, 4), strict=True)))
MODULES = fixed_partitions(4)


def subsets(items):
    sizes = range(len(items) + 1)
    return [frozenset(each) for size in sizes for each in itertools.combinations(items, size)]


def gpus_of(partition):
    return frozenset(GPUS[module - 1] for module in MODULES[partition])


def listed(active=(), addresses=None):
    return [
        ListedPartition(i, i in active, modules, tuple(map((addresses or {}).get, modules)))
        for i, modules in MODULES.items()
    ]


def are_disjoint(sets):
    return sum(map(len, sets)) == len(frozenset().union(*sets))


def holder(gpu):
    return Reason(Cause.OWNED, f"{gpu} is taken", "wait")


def every_board():
    for active in subsets(MODULES):
        if are_disjoint([gpus_of(each) for each in active]):
            for ours in subsets(GPUS):
                yield active, ours, resolve(listed(active), FABRIC, ours)


def test_a_list_whose_addresses_do_not_pair_up_with_its_modules_is_not_guessed_at():
    with pytest.raises(ValueError, match="zip"):
        resolve([ListedPartition(0, False, (1, 2), ("a",))], FABRIC, set(GPUS))


def test_just_the_active_partitions_of_ours_with_no_holder_are_idle():
    for active, ours, board in every_board():
        for held in subsets(GPUS):
            decided = changes.when_idle(board, held)
            idle = {i for i in active if gpus_of(i) <= ours - held}
            assert ({each.id for each in decided.deactivate}, decided.activate) == (idle, ())


def test_a_start_changes_nothing_under_another_and_waits_only_if_it_has_to():
    one_set = [(gpus,) for gpus in subsets(GPUS) if gpus]
    two_sets = list(itertools.combinations(map(gpus_of, MODULES), 2))
    for (active, ours, board), sets in itertools.product(every_board(), one_set + two_sets):
        own = frozenset().union(*sets)
        in_the_way = {i for i in active if gpus_of(i) & own}
        are_partitions = set(sets) <= set(map(gpus_of, MODULES)) and are_disjoint(sets)
        for held in subsets(sorted(set(GPUS) - own)):
            decided = changes.for_start(board, sets, {gpu: holder(gpu) for gpu in held})
            touched = own.union(*map(gpus_of, in_the_way))
            if not (are_partitions and touched <= ours - held):
                assert isinstance(decided, Reason)
                continue
            assert {each.id for each in decided.deactivate} == in_the_way
            assert tuple(each.gpus for each in decided.activate) == sets


def test_each_wait_has_its_own_reason():
    board = resolve(listed(active=[0]), FABRIC, set(GPUS))
    whole, pair = board.partitions[0], (gpus_of(1),)
    held = {"d": holder("d"), "c": holder("c")}
    assert changes.for_start(board, pair, held) == fabricreasons.in_use(whole, holder("c"))
    assert changes.for_start(board, pair, {}) == Changes((whole,), (board.partitions[1],))
    crossed = frozenset("bc")
    assert changes.for_start(board, [crossed], {}) == fabricreasons.no_partition_at_gate(crossed)
    board = resolve(listed(active=[0]), FABRIC, set("abc"))
    assert changes.for_start(board, pair, {}) == fabricreasons.active_with_others(
        board.partitions[0]
    )


def test_a_tenant_is_not_told_who_keeps_a_partition_active():
    theirs = Reason(Cause.OWNED, "pod b/secret has it", "wait", ("a pod has it", "wait"), "b")
    reason = fabricreasons.in_use(Partition(1, True, 2, frozenset("ab"), True), theirs)
    assert "secret" in str(reason.told_to("b")) and "secret" not in str(reason.told_to("a"))


def test_only_the_sets_that_lie_in_no_other_are_linked():
    sets = [frozenset(each) for each in ("d", "a", "ab", "", "ab", "c")]
    assert changes.outermost(sets) == (frozenset("ab"), frozenset("c"), frozenset("d"))


@pytest.mark.parametrize(
    ("configured", "from_list", "expected"),
    [
        ({"a": 1, "b": 2}, {}, {"a": 1, "b": 2}),
        ({}, {1: "a", 2: "b"}, {"a": 1, "b": 2}),
        ({"a": 1}, {1: "a", 2: "b"}, {"a": 1, "b": 2}),
        ({"a": 3}, {1: "a", 2: "b"}, {"b": 2}),
        ({"c": 1}, {1: "a", 2: "b"}, {"b": 2}),
    ],
    ids=["configured", "listed", "both agree", "two IDs for a GPU", "two GPUs for an ID"],
)
def test_a_gpu_has_a_module_id_only_if_nothing_contradicts_it(configured, from_list, expected):
    fabric = Fabric(modules=tuple(configured.items()))
    board = resolve(listed(active=[1], addresses=from_list), fabric, set(GPUS))
    assert board.modules == expected
    assert board.partitions[1] == Partition(1, True, 2, frozenset(expected), len(expected) == 2)
    assert [each.id for each in board.with_gpu("b")] == [0, 1, 4]


def test_a_partition_with_no_gpus_is_nobodys():
    board = resolve([ListedPartition(9, True, (), ())], FABRIC, set(GPUS))
    assert changes.when_idle(board, ()) == Changes()
