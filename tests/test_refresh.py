"""An event about one group has only that group read, which must give what a full read would."""

import pytest

from deviceplugin.core.pods.scans import Presence
from deviceplugin.host.devices import inventory
from deviceplugin.host.pods import cgroups
from tests.support import machine_of, read_host

GPU, AUDIO, OTHER = "0000:01:00.0", "0000:01:00.1", "0000:02:00.0"
AER = f"sys/bus/pci/devices/{GPU}/aer_dev_fatal"

CHANGES = {
    "nothing": (lambda host: None, True),
    "its node goes": (lambda host: host.node(1).unlink(), True),
    "its companion changes driver": (lambda host: host.bind(AUDIO, "snd_hda_intel"), True),
    "an error is counted": (lambda host: host.write(AER, "TOTAL_ERR_FATAL 1"), True),
    "it is removed": (lambda host: host.remove(GPU), False),
}


@pytest.fixture
def paths(rig, host):
    for address, group in (GPU, 1), (AUDIO, 1), (OTHER, 2):
        host.add(address, group=group)
    return machine_of(host.root)


@pytest.mark.parametrize("case", CHANGES)
def test_a_refresh_agrees_with_a_full_read(host, paths, case):
    change, is_whole = CHANGES[case]
    before = read_host(paths)
    change(host)
    expected = read_host(paths)
    host.bind(OTHER, None)  # which it has no reason to read
    assert inventory.refresh(paths, before, {GPU, AUDIO}, True) == (expected, is_whole)


def test_a_new_member_of_the_group_asks_for_a_full_read(host, paths):
    before = read_host(paths)
    host.add("01:00.2", group=1)
    assert inventory.refresh(paths, before, {GPU, AUDIO}, True) == (before, False)


def test_a_node_that_runs_inside_a_pod_still_finds_its_own(host, paths):
    inner = "sys/fs/cgroup/kubepods/podouter/container/kubepods"
    for pod in "one", "two":
        host.write(f"{inner}/pod{pod}/cgroup.events", "populated 1")
    assert cgroups.look(paths, {"two": None}, {"one", "two"})["two"].presence is Presence.POPULATED
    assert cgroups.pods(paths, {"one"}) >= {"one", "two"}
