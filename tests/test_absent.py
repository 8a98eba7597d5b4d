"""A device that has vanished can still be named, and the commands show that it is gone."""

import json

import pytest

from deviceplugin.core.devices import lastseen
from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.sim.rig import until
from tests import usb
from tests.fleet import address
from tests.remedies.table import command, output_of
from tests.support import GPUS, config, flat, health_becomes, report, resource, run_pod, start

A, B, MOVED = "0000:01:00.0", "0000:02:00.0", "0000:05:00.0"
PORT = "00:01.0"
PATH = "pci0000:00/01.0/00.0"


def history(rig, *arguments):
    return json.loads(command(rig, "history", "-o", "json", *arguments).stdout)["history"]


def events(rig, device):
    """Each of the device's events, with whether it has ended."""
    return [(entry["event"], bool(entry["until"])) for entry in history(rig, device)]


@pytest.fixture
def vanished(rig, host):
    """The GPU A has vanished under its VM."""
    host.add(A, group=1, under=[PORT])
    host.add(B, group=2, under=["00:02.0"])
    start(rig)
    run_pod(rig, "vm", {GPUS: [A]})
    until(lambda: events(rig, A) and (rig.state_dir / "seen.json").exists())
    host.remove(A)
    health_becomes(rig, GPUS, {A: False, B: True})
    until(lambda: len(events(rig, A)) == 3)


def reboot(rig):
    rig.kill()
    rig.kubelet.delete("vm")
    rig.host.end_pod("vm")
    rig.host.reboot()


@pytest.mark.usefixtures("vanished")
def test_status_list_and_history_show_the_loss(rig):
    until(lambda: report(rig, "status")[A]["resource"] == GPUS)
    shown = report(rig, "status")[A]
    assert (shown["cause"], shown["pciId"], shown["path"]) == ("gone", "10de:2236", PATH)
    assert shown["pod"]["uid"] == "vm" and shown["lost"]
    for arguments in ["status"], ["list"], ["list", "--tree"]:
        assert f"{A} is gone from the host" in flat(command(rig, *arguments).stdout)
    assert events(rig, A) == [("owner", False), ("gone", False), ("lost", False)]
    assert history(rig, PATH) == history(rig, A)
    assert history(rig, "--pod=vm")[-1]["event"] == "lost"


@pytest.mark.usefixtures("vanished")
@pytest.mark.parametrize("returns_at", [A, MOVED])
def test_a_quarantine_of_an_absent_gpu_applies_when_it_returns(rig, host, returns_at):
    assert "when it returns" in flat(command(rig, "quarantine", A, "--reason=Xid 79").stdout)
    assert "is gone from the host, and is quarantined: Xid 79" in report(rig)[A]["reason"]
    reboot(rig)
    host.add(returns_at, group=1, under=[PORT])
    rig.serve()
    assert rig.plugin(GPUS).health == {returns_at: False, B: True}
    ended = [("owner", True), ("gone", True), ("lost", True), ("quarantine", False)]
    until(lambda: events(rig, returns_at) == ended)


@pytest.mark.usefixtures("vanished")
@pytest.mark.parametrize("named", [A, "--all"])
def test_a_gpu_that_a_reboot_has_not_brought_back_is_still_known(rig, host, named):
    reboot(rig)
    rig.serve()
    until(lambda: events(rig, A) == [("owner", True), ("gone", False), ("lost", True)])
    assert A not in report(rig, "status")
    for arguments in ["bind"], ["unbind"], ["selftest"], ["retain", "--for=a"]:
        assert f"{A} is gone from the host" in output_of(rig, *arguments, A)()
    assert command(rig, "quarantine", named, "--reason=dead").exit_code == 0
    assert report(rig, "status")[A]["holds"][0]["reason"] == "dead"
    host.add(A, group=1, under=[PORT])
    health_becomes(rig, GPUS, {A: False, B: named == A})


@pytest.mark.usefixtures("vanished")
def test_the_history_will_do_for_a_device_that_only_an_earlier_release_has_seen(rig, host):
    reboot(rig)
    for file in rig.state_dir.glob("seen.json*"):
        file.unlink()
    assert command(rig, "quarantine", A, "--reason=dead").exit_code == 0
    host.add(MOVED, group=1, under=[PORT])
    assert report(rig)[MOVED]["cause"] == "quarantined"


def test_a_replug_under_a_vm_is_in_the_history_until_the_vm_ends(rig, host):
    usb.plug(host, "1-2", 5)
    rig.configure(config(resource("a.io/usb", {"usbId": usb.DONGLE})))
    start(rig, "a.io/usb")
    run_pod(rig, "vm", {"a.io/usb": ["1-2"]})
    until(lambda: events(rig, "1-2"))
    rig.kill()  # so that it never sees the port empty
    usb.unplug(host, "1-2")
    usb.plug(host, "1-2", 6)
    rig.serve()
    until(lambda: events(rig, "1-2") == [("owner", False), ("lost", False)])
    rig.kubelet.delete("vm")
    host.end_pod("vm")
    until(lambda: events(rig, "1-2") == [("owner", True), ("lost", True)])

    usb.unplug(host, "1-2")
    until(lambda: report(rig).get("1-2", {}).get("usbId") == usb.DONGLE)
    assert "USB ID" in command(rig, "list").stdout
    assert command(rig, "quarantine", "1-2", "--reason=loose").exit_code == 0
    usb.plug(host, "1-2", 7)
    assert report(rig)["1-2"]["cause"] == "quarantined"


def test_kubectl_names_an_absent_gpu(fleet):
    rig, gpu = fleet.node("one"), address(1)
    fleet.shows("one", free=2)
    until((rig.state_dir / "seen.json").exists)
    rig.host.remove(gpu)
    fleet.shows("one", free=1)
    assert "when it returns" in flat(fleet.kubectl("quarantine", "one", gpu, "--reason=x").stdout)
    rig.kill()
    fleet.serve(rig)
    until(lambda: "resource" not in fleet.status("one")["devices"][-1])
    assert "is gone from the host, and is quarantined: x" in flat(fleet.kubectl("list").stdout)
    past = json.loads(fleet.kubectl("history", "one", gpu, "-o", "json").stdout)["history"]
    assert [entry["event"] for entry in past] == ["gone", "quarantine"]
    assert "is no longer quarantined" in fleet.kubectl("quarantine", "one", gpu, "--clear").stdout
    assert fleet.kubectl("quarantine", "one", gpu, "--reason=again").returncode == 0


def test_only_the_latest_absent_devices_are_remembered():
    seen = {f"mdev-{number}": Identity(f"mdev-{number}") for number in range(2000)}
    kept = lastseen.updated(seen, Inventory({}, {}), ())
    assert len(kept) == 1024 and "mdev-1999" in kept
