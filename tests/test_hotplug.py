"""A read of the host, disturbed before each of its system calls in turn."""

import errno
import os
from contextlib import suppress
from itertools import count

import pytest

from deviceplugin.host.devices import hostuse
from deviceplugin.host.devices.clients import Clients
from deviceplugin.host.io import driverreads
from deviceplugin.host.io.failures import Shortage, check_shortage
from deviceplugin.host.machine import Machine
from deviceplugin.look import facts
from deviceplugin.look.settings import Settings
from deviceplugin.snapshot import capture
from tests import usb
from tests.support import machine_of, read_host, store_of

CARD, BYSTANDER = "0000:01:00.0", "0000:02:00.0"
AT_CARD, AT_PORT = f"sys/bus/pci/devices/{CARD}", "sys/bus/usb/devices/1-1"
OPENING = ("open", "listdir", "scandir")
LOOKING = (*OPENING, "stat", "lstat", "readlink", "access")


def keyboard(host):
    usb.plug(host, "1-1", 8, files={"1-1:1.0/hid/input/input5/capabilities/key": "fffffffe"})


def stick(host):
    files = {"1-1:1.0/host0/block/sda/dev": "8:0", "1-1:1.0/host0/block/sda/size": 8}
    usb.plug(host, "1-1", 8, files=files)


def gpu(host):
    host.add(CARD, group=1, driver="nouveau", attributes={"drm/card0/dev": "226:0"})


def drive(host):
    files = {"nvme/nvme0/state": "resetting", "nvme/nvme0/nvme0c0n1/size": 8}
    host.add(CARD, group=1, driver="nvme", pci_class="010802", attributes=files)
    host.write("sys/class/block/nvme0n1/nvme0n1p1/dev", "259:1")


def nic(host):
    host.add(CARD, group=1, driver="igb", pci_class="020000", attributes={"net/eth0/flags": "0x1"})


@pytest.fixture
def machine(host):
    host.add(BYSTANDER, group=2)
    host.write("proc/1/mountinfo", "1 0 8:0 / /a rw - ext4 - rw\n2 0 259:1 / /b rw - ext4 - rw")
    for table in "1/net/route", "swaps":
        host.write(f"proc/{table}", "")
    return machine_of(host.root)


def look(machine):
    devices, clients = read_host(machine).devices, Clients(machine)
    return {
        i: (each, each.usb or (hostuse.uses(machine, each), clients.of(each)))
        for i, each in devices.items()
    }


class Disturbed(pytest.MonkeyPatch):
    """Within it, `event` happens just before the call of that number."""

    def __init__(self, calls, number, event):
        super().__init__()
        self._calls, self._left, self._event = calls, number, event
        self.has_happened = False

    def __enter__(self):
        for name in self._calls:
            self.setattr(os, name, self._counted(getattr(os, name)))
        return self

    def __exit__(self, *_):
        self.undo()

    def _counted(self, call):
        def counted(*arguments, **keywords):
            self._left -= 1
            if self._left == 0:
                self.has_happened = True
                self._event()
            return call(*arguments, **keywords)

        return counted


def while_it_goes(rig, path, read):
    """What `read` returns, for each moment at which `path` can go."""
    away, results = rig.directory / "away", []
    for number in count(1):
        with Disturbed(LOOKING, number, lambda: path.rename(away)) as world:
            results.append(read())
        if not world.has_happened:
            break
        away.rename(path)
    assert results[0] != results[-1]
    return results


@pytest.mark.parametrize(
    ("add", "going"),
    [
        (keyboard, AT_PORT),
        (keyboard, f"{AT_PORT}/1-1:1.0/hid"),
        (stick, f"{AT_PORT}/1-1:1.0/host0"),
        (gpu, AT_CARD),
        (drive, f"{AT_CARD}/nvme"),
        (drive, "sys/class/block/nvme0n1"),
        (nic, f"{AT_CARD}/net"),
    ],
)
def test_a_device_or_its_driver_may_go_at_any_moment(rig, host, machine, add, going):
    add(host)
    *disturbed, usual = while_it_goes(rig, (host.root / going).resolve(), lambda: look(machine))
    assert all(seen[BYSTANDER] == usual[BYSTANDER] for seen in disturbed)


def test_and_during_a_snapshot(rig, host, machine):
    gpu(host)
    seen = facts.look(Settings(machine, store_of(rig), None, "node"))
    trees = while_it_goes(
        rig, host.root / AT_CARD, lambda: capture.tree(machine, seen, identifiers=False)
    )
    assert all(f"sys/devices/pci0000:02/{BYSTANDER}/vendor" in tree.files for tree in trees)


def run_out():
    raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))


@pytest.mark.parametrize("add", [keyboard, stick, drive, nic])
def test_no_use_by_the_host_is_overlooked_for_want_of_a_descriptor(host, machine, add):
    add(host)
    usual = look(machine)
    for number in count(1):
        with Disturbed(OPENING, number, run_out) as world, suppress(Shortage):
            try:
                assert look(machine) == usual
            except OSError as error:
                check_shortage(error)  # as `serve` does, which then tries again
                raise
        if not world.has_happened:
            break
    assert number > 1


def test_nor_is_a_disk_called_unclaimed(host):
    host.write("dev/sda", "")
    driverreads.end_idle_children()
    with Disturbed(["pipe"], 1, run_out), pytest.raises(Shortage):
        Machine(str(host.root), str(host.root)).is_claimed("/dev/sda")
