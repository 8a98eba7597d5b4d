"""The two promises of retention, in every state of some small worlds. See `tests/worlds`."""

import pytest

from tests.worlds import bays, search
from tests.worlds.bays import Setting
from tests.worlds.parents import Family
from tests.worlds.rollback import OldRelease

UNIQUE, SHARED, HIDDEN = ("S1", "S2"), ("0", "0"), (None, None)
POOL = "read 0", "read 1", "edit to erase", "release 0", "release 1"
TENANTS = "read 0", "read 1", "retain 0 for a", "retain 1 for b"
LENT = *POOL, "a starts on 0"


def node(serials, *story, bay_count=2, **setting):
    """A node after the events of that story."""
    return bays.after(bays.new_node(Setting(serials, **setting), bay_count), *story)


# Each world has the depth of its search in CI, and with --slow.
WORLDS = {
    "two drives, unique serials": (node(UNIQUE, has_late_requests=True), 4, 7),
    "two drives, one serial": (node(SHARED), 3, 7),
    "two drives, hidden serials": (node(HIDDEN), 4, 7),
    "an erase pool": (node(UNIQUE, *POOL, watches=True), 3, 4),
    "an erase pool, one serial": (node(SHARED, *LENT, has_late_requests=True), 3, 4),
    "two tenants": (node(UNIQUE, *TENANTS, has_late_requests=True), 3, 4),
    "one drive has no serial": (node(("S1", ""), *TENANTS, watches=True), 3, 4),
    "pods that skip the gate": (node(UNIQUE, *LENT, "reboot", has_intruders=True), 2, 4),
    "retainFor": (node(UNIQUE, "read 0", kept_for="a"), 3, 4),
    "DRA": (node(UNIQUE, *LENT, by_claim=True), 3, 4),
    "three drives, unique serials": (node(("S1", "S2", "S3"), bay_count=3), 2, 4),
    "three drives, two share a serial": (node(("0", "0", "S3"), bay_count=3), 2, 4),
    "three drives, hidden serials": (node((None,) * 3, bay_count=3), 2, 4),
    "three drives, one is a stranger": (node(("S1", "S2", "S3"), *TENANTS, watches=True), 3, 4),
    "USB disks": (node(UNIQUE, kind="usb"), 3, 5),
    "USB disks, no serials": (node(("", ""), kind="usb"), 3, 5),
    "controllers": (node(HIDDEN, kind="hba"), 4, 7),
    "VFs": (Family(is_usb=False, serial="S1"), 5, 7),
    "VFs, hidden serial": (Family(is_usb=False, serial=None), 4, 7),
    "a USB parent": (Family(is_usb=True, serial="S"), 5, 7),
    "a USB parent, no serials": (Family(is_usb=True, serial=""), 4, 7),
}
ROLLBACKS = {
    "unique serials": (UNIQUE, LENT, {"watches": True}),
    "one serial": (SHARED, (), {"kept_for": "a"}),
    "hidden serials": (HIDDEN, ("retain 0 for a", "release 1"), {}),
    "USB disks": (("", ""), (), {"kind": "usb"}),
    "controllers": (HIDDEN, (), {"kind": "hba"}),
}


@pytest.mark.parametrize("name", WORLDS)
def test_both_promises_hold_in_every_state(name, pytestconfig):
    world, quick, whole = WORLDS[name]
    states = search.exhaust(world, whole if pytestconfig.option.slow else quick)
    print(f"{name}: {states} states")
    assert states > 100


@pytest.mark.parametrize("name", WORLDS)
def test_both_promises_hold_on_long_walks(name, pytestconfig):
    for seed in range(300 if pytestconfig.option.slow else 20):
        search.walk(WORLDS[name][0], seed, steps=60)


@pytest.fixture(scope="module")
def old_release(tmp_path_factory):
    return OldRelease(tmp_path_factory.mktemp("old"))


@pytest.mark.parametrize("name", ROLLBACKS)
def test_in_every_state_0_3_0_withholds_what_we_do_and_erases_nothing(
    name, old_release, pytestconfig
):
    serials, story, setting = ROLLBACKS[name]
    world = node(serials, *story, old_release=old_release, **setting)
    print(f"{name}: {search.exhaust(world, 4 if pytestconfig.option.slow else 3)} states")
    for seed in range(200 if pytestconfig.option.slow else 10):
        search.walk(world, seed, steps=60)
