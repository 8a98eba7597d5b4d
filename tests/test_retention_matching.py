"""A record of retention applies only on proof, through swaps, reboots and the loss of files."""

import json

import pytest

from deviceplugin.look import facts, retention
from deviceplugin.look.settings import Settings
from deviceplugin.sim.rig import until
from deviceplugin.store import locks
from tests import usb
from tests.nvme import plug
from tests.support import (
    config,
    flat,
    health_becomes,
    logged,
    machine_of,
    report,
    resource,
    start,
    store_of,
)
from tests.tenants import DRIVES, A, B, Tenants, declare

PORTS = {A: "00:01.0", B: "00:02.0"}
STICKS = resource(DRIVES, {"usbId": usb.STICK})


def insert(rig, address, drive, **settings):
    plug(rig.host, address, drive, group=int(address[6]), port=PORTS[address], **settings)


def reboot(rig, bays):
    """`bays` has the drive at each address afterwards. None of them shows its serial."""
    rig.kill()
    for address in (each for each in PORTS if rig.host.directory(each).exists()):
        rig.host.remove(address)
    rig.host.reboot()
    for address, drive in bays.items():
        insert(rig, address, drive)


def status(rig, *fields):
    found = report(rig, "status")
    return [tuple(each.get(field) for field in fields) for each in found.values()]


def records(rig):
    return json.loads(rig.run("status", "-o", "json").stdout)["records"]


@pytest.fixture
def two_tenants(rig, drives):
    """Their drives, whose serials have not been read."""
    bays = {A: drives("S1"), B: drives("S2")}
    declare(rig)
    for (address, drive), namespace in zip(bays.items(), ("team-a", "team-b"), strict=True):
        insert(rig, address, drive)
        rig.run("retain", address, f"--for={namespace}", "-y")
    return bays[A], bays[B]


def read_serials(rig, *addresses):
    for address in addresses:
        assert "read the serial" in rig.run("selftest", address).stdout


def test_a_serial_that_is_read_for_the_first_time_settles_no_swap(rig, two_tenants):
    reboot(rig, {A: two_tenants[1], B: two_tenants[0]})
    read_serials(rig, A, B)
    assert start(rig, DRIVES).health == {A: False, B: False}
    for address, namespace in (A, "team-b"), (B, "team-a"):
        rig.run("retain", address, f"--for={namespace}", "-y")
    health_becomes(rig, DRIVES, {A: True, B: True})
    assert records(rig) == []


def test_a_drive_in_the_bay_of_an_absent_one_waits_for_its_serial(rig, two_tenants):
    read_serials(rig, A, B)
    reboot(rig, {A: two_tenants[1]})
    assert start(rig, DRIVES).health == {A: False}
    assert status(rig, "cause") == [("unidentified",)]
    read_serials(rig, A)
    health_becomes(rig, DRIVES, {A: True})
    assert status(rig, "retainedFor") == [("team-b",)]
    assert [(each["id"], each["serial"], each["dataOf"]) for each in records(rig)] == [
        (None, "S1", "team-a")
    ]


def test_one_tenants_drives_lose_nothing_by_a_reboot(rig, two_tenants):
    rig.run("retain", B, "--for=team-a", "-y")
    for _ in range(2):
        reboot(rig, {A: two_tenants[1], B: two_tenants[0]})
        rig.kubelet.stop()
        assert start(rig, DRIVES).health == {A: True, B: True}
        Tenants(rig).visit("team-a")


def test_while_prepare_watches_a_guessed_drive_waits_for_its_serial(rig, drives):
    insert(rig, A, drives("S1"))
    declare(rig)
    read_serials(rig, A)
    rig.run("retain", A, "--for=team-a", "-y")
    reboot(rig, {A: drives("S9")})
    with locks.Lock(store_of(rig), [locks.PREPARE]) as lock:  # as a `prepare --watch` that starts
        assert lock.attempt()
        assert start(rig, DRIVES).health == {A: False}
    read_serials(rig, A)
    assert status(rig, "dataState") == [("new",)]


def test_an_order_drops_the_leftover_of_a_replug_and_says_so(rig, drives):
    insert(rig, A, drive := drives("S1"))
    declare(rig)
    rig.run("retain", A, "--for=team-a", "-y")
    rig.host.remove(A)
    insert(rig, A, drive)
    asked = rig.run("retain", A, "--for=team-a", "-y")
    assert "(team-a) is dropped too" in flat(asked.stdout)
    reboot(rig, {A: drive})
    assert status(rig, "retainedFor") == [("team-a",)]


def test_a_look_that_is_out_of_date_is_not_stored(rig, drives):
    """It would take the drive that another process has just seen for one that has left."""
    declare(rig)
    settings = Settings(machine_of(rig.host.root), store_of(rig), None, "node")
    earlier = facts.look(settings)
    insert(rig, A, drives("S1"))
    rig.run("release", A, "--keep-data", "-y")
    with pytest.raises(retention.OutdatedLook):
        retention.edit(settings, earlier.situation, lambda node: node)
    assert status(rig, "dataState") == [("free",)]


class TestAFreeDrive:
    @pytest.fixture
    def drive(self, rig, drives, stepped):
        insert(rig, A, drive := drives("S1"), driver="nvme")
        stepped.defaults[A] = "nvme"
        rig.host.set(A, "nvme/nvme0/nvme0n1/dev", "259:0")
        rig.host.set(A, "nvme/nvme0/nvme0n1/size", 100)
        self.write(rig, sectors=8)
        declare(rig)
        assert rig.run("release", A, "--keep-data", "-y").returncode == 0
        return drive

    def write(self, rig, sectors, disk="nvme0n1"):
        rig.host.set(A, f"nvme/nvme0/{disk}/stat", f"1 0 8 0 1 0 {sectors} 0 0 0 0")

    def mount(self, rig, row="30 1 259:0 / /mnt rw - ext4 /dev/nvme0n1 rw"):
        rig.host.write("proc/1/mountinfo", row)

    def is_healthy_once_bound(self, rig, *options):
        assert rig.run("bind", "-y", *options, A).returncode == 0
        return report(rig)[A]["healthy"]

    def test_stays_free_on_a_host_driver_that_does_not_use_it(self, rig, drive):
        assert self.is_healthy_once_bound(rig)

    def test_is_unknown_once_it_has_been_away(self, rig, drive):
        rig.host.remove(A)
        insert(rig, A, drive, driver="nvme")
        assert not self.is_healthy_once_bound(rig)

    def test_is_unknown_once_serve_has_seen_the_host_mount_it(self, rig, drive):
        start(rig, DRIVES)
        self.mount(rig)
        until(lambda: "is mounted at /mnt" in flat(rig.run("history").stdout), 5)
        self.mount(rig, "")
        assert not self.is_healthy_once_bound(rig)

    def test_is_unknown_if_it_is_taken_from_under_a_mount(self, rig, drive):
        self.mount(rig)
        assert "would not stay free" in flat(rig.run("release", A, "--keep-data", "-y").stderr)
        assert not self.is_healthy_once_bound(rig, "--force")

    @pytest.mark.parametrize("disk", ["nvme0n1", "nvme0c0n2"], ids=["plain", "multipath"])
    def test_is_unknown_after_a_write_that_nobody_has_watched(self, rig, drive, disk):
        self.write(rig, 16, disk)
        assert not self.is_healthy_once_bound(rig)

    def test_is_unknown_once_it_has_been_given_back(self, rig, drive):
        assert self.is_healthy_once_bound(rig)
        assert rig.run("unbind", "-y", A).returncode == 0
        assert not self.is_healthy_once_bound(rig)

    def test_is_unknown_once_a_process_of_the_host_has_had_it_through_vfio(
        self, rig, drive, holders
    ):
        assert self.is_healthy_once_bound(rig)
        start(rig, DRIVES)
        holder = holders.hold(rig.host.node(1))
        health_becomes(rig, DRIVES, {A: False})
        holders.release(holder)
        assert status(rig, "cause") == [("unknown-data",)]

    def test_is_not_free_after_a_time_under_reuse(self, rig, drive):
        assert self.is_healthy_once_bound(rig)
        declare(rig, reclaimPolicy="reuse", handoffGuard=False)
        start(rig, DRIVES)
        declare(rig)
        health_becomes(rig, DRIVES, {A: False})


def test_a_serial_that_two_drives_show_names_neither(rig, drives):
    zeroes = "0" * 16
    insert(rig, A, drives(zeroes))
    declare(rig, {"serial": zeroes}, retainFor="team-a")
    read_serials(rig, A)
    start(rig, DRIVES)
    Tenants(rig).visit("team-a")
    insert(rig, B, drives(zeroes))
    read_serials(rig, B)
    until(lambda: B in rig.kubelet.health(DRIVES))
    assert rig.kubelet.health(DRIVES) == {A: True, B: False}
    rig.host.remove(A)  # which makes the serial no better
    assert report(rig)[B]["cause"] == "unknown-data"


def test_usb_disks_of_two_tenants_with_no_serials_are_withheld_after_a_reboot(rig, host):
    rig.configure(config(STICKS))
    for number, namespace in (1, "team-a"), (2, "team-b"):
        usb.plug(host, f"1-{number}", number + 1, usb.STICK, kind=8)
        rig.run("retain", f"1-{number}", f"--for={namespace}", "-y")
    assert status(rig, "retainedFor") == [("team-a",), ("team-b",)]
    host.reboot()
    assert start(rig, DRIVES).health == {"1-1": False, "1-2": False}


def test_a_usb_disk_does_not_inherit_the_serial_of_the_last_one_in_its_port(rig, host):
    rig.configure(config(STICKS))
    usb.plug(host, "1-1", 2, usb.STICK, kind=8, serial="ONE")
    rig.run("retain", "1-1", "--for=team-a", "-y")
    assert start(rig, DRIVES).health == {"1-1": True}
    usb.unplug(host, "1-1")
    health_becomes(rig, DRIVES, {"1-1": False})
    usb.plug(host, "1-1", 3, usb.STICK, kind=8, serial="TWO")
    logged(rig, "there is no record of whose it is")


def test_a_usb_controller_is_retained_for_the_namespace_of_its_disk(rig, host):
    rig.configure(config(STICKS))
    usb.plug(host, "1-1", 2, usb.STICK, kind=8, serial="ONE")
    rig.run("retain", "1-1", "--for=team-a", "-y")
    declare(rig, {"address": usb.CONTROLLER})
    usb.unplug(host, "1-1")
    host.bind(usb.CONTROLLER, "vfio-pci")
    start(rig, DRIVES)
    tenants = Tenants(rig, device=usb.CONTROLLER)
    assert "another namespace's data" in tenants.is_barred("team-b")
    tenants.visit("team-a")
    assert rig.run("release", usb.CONTROLLER, "--keep-data", "-y").returncode == 0
    tenants.visit("team-b")
    assert [each["dataState"] for each in records(rig)] == ["unknown"]


def test_a_stranger_who_has_the_drive_open_while_it_waits_leaves_a_trace(rig, two_tenants, holders):
    start(rig, DRIVES)
    pod = Tenants(rig).admit("team-b")
    holder = holders.hold(rig.host.node(1), "input(); os.open(sys.argv[1], os.O_RDWR); input()")
    rig.host.start_pod(pod, holder.pid)
    holder.stdin.write(b"\n")
    holder.stdin.flush()
    until(lambda: "team-b, has had it" in flat(rig.run("history", A).stdout))
    holders.release(holder)
    Tenants(rig).end(pod)
    assert status(rig, "cause", "mayHoldDataOf")[0] == ("unknown-data", ["team-a", "team-b"])


@pytest.mark.parametrize(
    "lost", ["retention.json", "retained-data.json", "retention.json*", "retained-data.json*"]
)
def test_a_file_that_is_lost_while_serve_is_down_loses_no_order(rig, two_tenants, lost):
    start(rig, DRIVES)
    Tenants(rig).visit("team-a")
    rig.run("retain", A, "--for=team-b", "-y")
    rig.kill()
    for file in rig.state_dir.glob(lost):
        file.unlink()
    rig.serve()
    assert "another namespace's data" in Tenants(rig).is_barred("team-a")
    assert status(rig, "retainedFor") == [("team-b",), ("team-b",)]


def test_the_copy_stands_in_for_a_lost_file_of_quarantines_too(rig, two_tenants):
    rig.run("quarantine", A, "--reason=worn")
    (rig.state_dir / "quarantine.json").unlink()
    assert start(rig, DRIVES).health == {A: False, B: True}


@pytest.mark.parametrize("by", ["serial", "record"])
def test_the_record_of_an_absent_drive_can_be_forgotten(rig, two_tenants, by):
    read_serials(rig, A)
    assert "no absent device" in rig.run("release", "S1", "--forget", "-y").stderr
    rig.host.remove(A)
    assert "absent S1 retained team-a" in flat(rig.run("status").stdout)
    name = f" {records(rig)[0][by].lower()} "
    assert rig.run("release", name, "--forget", typed="n\n").returncode == 1 and records(rig)
    assert rig.run("release", name, "--forget", "-y").returncode == 0 and not records(rig)
    assert "forget" in rig.run("history", "S1").stdout
