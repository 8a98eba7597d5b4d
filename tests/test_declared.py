"""`prepare --watch`, `--restore` and `create`: the host follows the configuration."""

import json
import os
from contextlib import suppress

import pytest

from deviceplugin.core.offers import kinds
from deviceplugin.sim.rig import until
from deviceplugin.store import locks
from tests.support import (
    GPUS,
    admit,
    background,
    config,
    flat,
    free_address,
    get,
    health_becomes,
    logged,
    machine_of,
    read_host,
    refusal,
    report,
    resource,
    run_pod,
    start,
    store_of,
)

GPU, OTHER, CARD = "0000:01:00.0", "0000:02:00.0", "0000:03:00.0"
NOTHING = "Nothing to do.\n"
DECLARED = resource(GPUS, {"id": "10de:2236"}, prepare=True)


def pending(rig):
    return json.loads(rig.run("status", "-o", "json").stdout)["pending"]


def findings(rig):
    found = json.loads(rig.run("doctor", "-o", "json").stdout)["findings"]
    return [(each["severity"], each["problem"]) for each in found if each["check"] == "prepare"]


def test_a_device_is_bound_and_goes_back_once_its_pod_has_ended(rig, host, stepped, watch):
    host.add(GPU, group=1, driver="nouveau")
    rig.configure(config(DECLARED))
    start(rig, GPUS, f"--metrics-address={(metrics := free_address())}")
    watcher = watch("--restore")
    health_becomes(rig, GPUS, {GPU: True})
    host.add(OTHER, group=2, driver="nouveau")
    health_becomes(rig, GPUS, {GPU: True, OTHER: True})
    run_pod(rig, "vm", {GPUS: [GPU]})

    rig.configure(config())
    until(lambda: host.driver(OTHER) == "nouveau" and pending(rig))
    ((severity, problem),) = findings(rig)
    assert severity == "warning" and "name-of-vm" in problem and host.driver(GPU) == "vfio-pci"
    until(lambda: 'prepare_pending{state="waiting"} 1' in get(metrics, "/metrics")[1])
    rig.plugin(GPUS).pre_start([GPU])

    host.end_pod("vm")
    rig.kubelet.delete("vm")
    until(lambda: host.driver(GPU) == "nouveau" and not pending(rig))
    watcher.terminate()
    assert watcher.wait() == 0


def test_nothing_advises_to_keep_a_card_that_is_to_go_back(rig, host, stepped, watch):
    host.add(GPU, group=1, driver="nouveau", attributes={"boot_vga": 1})
    rig.configure(config({**DECLARED, "prepare": {"allowBootDisplay": [GPU]}}))
    start(rig, GPUS)
    watch("--restore")
    health_becomes(rig, GPUS, {GPU: True})
    run_pod(rig, "vm", {GPUS: [GPU]})

    rig.configure(config())
    until(lambda: pending(rig))
    said = flat(rig.run("doctor").stdout)
    assert "vfio-pci -> nouveau" in said
    assert "add a selector" not in said and "allowBootDisplay" not in said
    assert report(rig, "status")[GPU]["cause"] == "draining"


def test_it_ends_cleanly_while_events_arrive(rig, host, watch):
    host.add(GPU, group=1)
    rig.configure(config(DECLARED))
    for _ in range(3):
        (watcher := watch()).terminate()
        while watcher.poll() is None:
            host.node(9).touch()
            host.node(9).unlink()
        assert watcher.returncode == 0 and "Exception" not in rig.log


def test_restore_leaves_alone_what_is_not_its_own_and_every_drive(rig, host, stepped):
    host.add(GPU, group=1, driver="nouveau")
    host.add(OTHER, group=2)
    host.add(CARD, "144d:a808", group=3, driver="nvme", pci_class="010802")
    rig.run("bind", "--yes", GPU)
    rig.configure(config(resource(GPUS, {"address": "0000:*"}, prepare=True)))
    rig.run("prepare")
    rig.configure(config())
    result = rig.run("prepare", "--restore")
    assert result.returncode == 0 and f"`vfio-device-plugin unbind {CARD}`" in result.stderr
    assert set(map(host.driver, [GPU, OTHER, CARD])) == {"vfio-pci"}


def test_nothing_goes_back_without_restore_or_while_it_is_selected_by_its_old_driver(
    rig, host, stepped
):
    host.add(GPU, group=1, driver="nouveau")
    rig.configure(config(resource(GPUS, {"driver": "nouveau"}, prepare=True)))
    rig.run("prepare", "--restore")
    assert rig.run("prepare", "--restore").stdout == "Nothing to do.\n"
    rig.configure(config())
    assert (rig.run("prepare").stdout, host.driver(GPU)) == ("Nothing to do.\n", "vfio-pci")


def test_vfs_that_it_made_are_removed_again(rig, host, stepped):
    host.add(
        CARD, group=3, driver="ice", attributes={"sriov_totalvfs": 4, "sriov_drivers_autoprobe": 1}
    )
    rig.configure(config(resource("a.io/vf", {"parent": CARD}, prepare={"vfs": {CARD: 2}})))
    assert rig.run("prepare").returncode == 0 and len(stepped.vfs(CARD)) == 2
    rig.configure(config())
    assert rig.run("prepare", "--restore").returncode == 0 and stepped.vfs(CARD) == []
    assert rig.run("prepare", "--restore").stdout == "Nothing to do.\n"


@pytest.mark.parametrize("damage", ["resources: [", None], ids=["broken", "missing"])
def test_a_bad_configuration_changes_nothing(rig, host, stepped, watch, damage):
    host.add(GPU, group=1, driver="nouveau")
    rig.configure(config(DECLARED))
    watch("--restore")
    until(lambda: host.driver(GPU) == "vfio-pci")
    rig.configure(damage) if damage else rig.config_file.unlink()
    logged(rig, "nothing is changed")
    rig.configure(config(DECLARED))
    logged(rig, "the host is as declared")
    assert stepped.writes.count(("unbind", GPU)) == 1


def test_a_failure_is_shown_and_is_not_repeated_at_each_event(rig, host, stepped, watch):
    host.add(GPU, group=1, driver="nouveau")
    stepped.refuses.add(GPU)
    rig.configure(config(DECLARED))
    watch("--rescan-interval=0.1")
    logged(rig, "trying again in 20 s", seconds=60)
    assert stepped.writes.count(("unbind", GPU)) == 2 and host.driver(GPU) == "nouveau"
    ((severity, problem),) = until(lambda: findings(rig))
    assert severity == "fault" and "did not take" in problem
    assert "another `prepare` is running" in flat(rig.run("prepare").stderr)


def mdevs(kind, count="max", **more):
    create = {"cards": [{"address": CARD}], "perCard": count}
    return resource("a.io/mdev", {"mdevType": kind}, prepare={"create": create}, **more)


@pytest.fixture
def card(host, stepped):
    host.add(CARD, group=3, driver="vendor")
    stepped.count_ports(CARD)


def made(host):
    """The type of each mdev. One may go as we look."""
    bus, found = host.root / "sys/bus/mdev/devices", {}
    for mdev in sorted(bus.glob("*"), key=lambda each: each.name[-4:]):
        with suppress(FileNotFoundError):
            found[mdev.name] = (mdev / "mdev_type").readlink().name
    return found


def test_mdevs_are_made_with_the_same_uuids_after_a_reboot(rig, host, stepped, card):
    rig.configure(config(mdevs("MTTY-1", 3)))
    assert rig.run("prepare").returncode == 0
    first = made(host)
    assert list(first.values()) == ["mtty-1"] * 3 and host.driver(CARD) == "vendor"
    assert rig.run("prepare").stdout == "Nothing to do.\n"
    for uuid in first:
        host.remove(uuid)
    stepped.count_ports(CARD)
    rig.run("prepare")
    assert made(host) == first
    rig.configure(config(mdevs("mtty-1", 1)))
    rig.run("prepare")
    assert list(made(host)) == list(first)[:1]
    rig.configure(config(mdevs("mtty-1", 5)))
    rig.run("prepare")
    assert "has room for only 4" in flat(rig.run("prepare").stderr)


def test_a_card_is_drained_before_its_type_changes(rig, host, card, watch):
    keep = resource("a.io/old", {"mdevType": "mtty-1"})
    rig.configure(config({**mdevs("mtty-1"), "name": "a.io/old"}))
    plugin = start(rig, "a.io/old")
    watch("--restore")
    old = list(until(lambda: len(made(host)) == 4 and made(host)))
    health_becomes(rig, "a.io/old", dict.fromkeys(old, True))
    admit(rig, "vm", {"a.io/old": old[:1]})

    rig.configure(config(keep, mdevs("mtty-2")))
    health_becomes(rig, "a.io/old", dict.fromkeys(old, False))
    assert "is kept from new pods" in refusal(plugin.allocate, old[1:2])
    plugin.pre_start(old[:1])  # it was granted before
    assert report(rig)[old[1]]["cause"] == "draining" and list(made(host)) == old

    host.end_pod("vm")
    rig.kubelet.delete("vm")
    until(lambda: list(made(host).values()) == ["mtty-2"] * 2)
    health_becomes(rig, "a.io/mdev", dict.fromkeys(made(host), True))
    health_becomes(rig, "a.io/old", {})
    rig.configure(config())
    until(lambda: not made(host))


def test_a_watcher_that_is_killed_withholds_nothing(rig, host, card, watch, holders):
    rig.configure(config(mdevs("mtty-2")))
    rig.run("prepare")
    first, second = made(host)
    holders.hold(host.node(host.group(first)))
    rig.configure(config(resource("a.io/old", {"mdevType": "mtty-2"}), mdevs("mtty-1")))
    watcher = watch()
    until(lambda: report(rig)[second]["cause"] == "draining")
    watcher.kill()
    watcher.wait()
    assert report(rig)[second]["healthy"]


@pytest.mark.parametrize(
    ("resources", "foreign", "said"),
    [
        ([mdevs("mtty-3")], False, "choose one of MTTY-1"),
        ([mdevs("mtty-2"), {**mdevs("mtty-1"), "name": "a.io/b"}], False, "both make devices"),
        ([mdevs("mtty-2")], True, "something else makes devices"),
    ],
)
def test_a_misspelt_type_or_a_second_maker_changes_nothing(
    rig, host, card, resources, foreign, said
):
    rig.configure(config(mdevs("mtty-1", 1)))
    rig.run("prepare")
    if foreign:
        host.add_mdev("f715f63c-0d00-4007-9c5a-b07b0c6c05de", CARD, "mtty-1", "MTTY-1", group=9)
    before = made(host)
    rig.configure(config(*resources))
    result = rig.run("prepare", "--restore")
    assert (result.returncode, made(host)) == (1, before) and said in flat(result.stderr)


def vgpus(profile):
    create = {"cards": [{"id": "10de:26b9"}], "perCard": "max"}
    return resource("a.io/vgpu", {"vgpuType": profile}, prepare={"create": create})


@pytest.fixture
def l40s(host, stepped):
    host.add(
        CARD,
        "10de:26b9",
        group=3,
        driver="nvidia",
        attributes={"sriov_totalvfs": 6, "sriov_drivers_autoprobe": 1},
    )

    def enable():
        stepped.set_vfs(CARD, 6, "nvidia")
        for vf in stepped.vfs(CARD):
            stepped.set_profile(vf, 0)
        return stepped.vfs(CARD)

    return enable


@pytest.mark.parametrize("what", ["mdevs", "vGPUs", "VFs"])
def test_a_card_is_locked_while_something_is_made_on_it(rig, host, stepped, request, what):
    if what == "mdevs":
        request.getfixturevalue("card")
        declared = mdevs("mtty-1", 1)
    elif what == "vGPUs":
        request.getfixturevalue("l40s")()
        declared = vgpus("NVIDIA L40S-24Q")
    else:
        request.getfixturevalue("l40s")
        host.bind(CARD, "vendor")
        declared = resource("a.io/vf", {"parent": CARD}, prepare={"vfs": {CARD: 2}, "bind": False})
    rig.configure(config(declared))
    (card_lock,) = locks.of_units([kinds.unit_of(CARD, read_host(machine_of(host.root)))])
    was_locked = []
    stepped.on_write = lambda: was_locked.append(locks.is_taken(store_of(rig), card_lock))
    assert rig.run("prepare").returncode == 0
    assert set(was_locked) == {True}


def test_profiles_by_name_or_number_also_when_the_card_is_full(rig, host, stepped, l40s):
    def offered():
        return {i: d["vgpuType"] for i, d in report(rig).items() if d["resource"]}

    vfs = l40s()
    rig.configure(config(vgpus("NVIDIA L40S-24Q")))
    for count in range(3):  # killed at each write, and then left to finish
        stepped.end_at = count, True, 9
        rig.run("prepare")
    stepped.end_at = None
    assert offered() == dict.fromkeys(vfs[:2], 1150)
    assert rig.run("prepare").stdout == "Nothing to do.\n"
    rig.configure(config(vgpus(1151)))
    assert rig.run("prepare").returncode == 0 and offered() == dict.fromkeys(vfs[:4], 1151)
    rig.configure(config())
    assert rig.run("prepare", "--restore").returncode == 0
    assert {d["vgpuType"] for i, d in report(rig, "list", "--all").items() if i in vfs} == {0}
    assert set(map(host.driver, vfs)) == {"nvidia"}


def test_vfs_come_from_the_hosts_copy_of_nvidias_script(rig, host, stepped, l40s):
    rig.configure(config(vgpus(1150)))
    assert f"sriov-manage -e {CARD}`" in flat(rig.run("prepare").stderr)
    script, called = (
        host.root / "run/nvidia/driver/usr/lib/nvidia/sriov-manage",
        rig.directory / "called",
    )
    host.write(
        script, f'#!/bin/sh\necho "$@" > {called}; while [ -e {called} ]; do sleep 0.01; done'
    )
    script.chmod(0o755)
    running = background(rig.run, "prepare")
    until(lambda: called.exists() and called.read_text() == f"-e {CARD}\n")
    l40s()
    called.unlink()
    assert running.result().returncode == 0
    assert sum(d["vgpuType"] == 1150 for d in report(rig).values()) == 2
    assert not [name for name, _ in stepped.writes if name == "sriov_numvfs"]


def test_a_note_ends_when_its_device_is_swapped(rig, host, stepped):
    host.add(GPU, group=1, driver="nouveau")
    rig.configure(config(DECLARED))
    rig.run("prepare")
    kept = os.open(host.directory(GPU), os.O_PATH)  # sysfs does not reuse an inode's number
    host.remove(GPU)
    host.add(GPU, group=1)
    os.close(kept)
    rig.configure(config())
    assert (rig.run("prepare", "--restore").stdout, host.driver(GPU)) == (NOTHING, "vfio-pci")


def test_a_drives_earlier_vfs_are_not_made_again_for_the_host(rig, host, stepped):
    sriov = {"sriov_totalvfs": 4, "sriov_drivers_autoprobe": 1}
    host.add(CARD, group=3, driver="nvme", pci_class="010802", attributes=sriov)
    stepped.set_vfs(CARD, 1, None)
    rig.configure(config(resource("a.io/vf", {"parent": CARD}, prepare={"vfs": {CARD: 2}})))
    assert rig.run("prepare").returncode == 0
    rig.configure(config())
    assert rig.run("prepare", "--restore").returncode == 0
    assert list(map(host.driver, stepped.vfs(CARD))) == ["vfio-pci"] * 2
