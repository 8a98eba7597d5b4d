"""What is known of a device stays with it, and "cannot tell" is neither yes nor no."""

import json
import struct

import pytest

from deviceplugin.host.devices import serials
from deviceplugin.sim.rig import until
from tests import nvme
from tests.support import (
    GPUS,
    config,
    findings,
    flat,
    health_becomes,
    logged,
    report,
    resource,
    start,
)

A, B, C = (f"0000:0{n}:00.0" for n in (1, 2, 3))
PORTS = "00:01.0", "00:02.0", "00:03.0"
MINE = resource("a.io/mine", {"serial": "S1"}, prepare=True)
POOL = resource("a.io/pool", {"id": "144d:a808"}, prepare=True)
SERIAL, OTHER_SERIAL = "00-11-22-33-44-55-66-77", "00-11-22-33-44-55-66-78"


def reboot(rig, *cards):
    """Each card is its address, its port and any further attributes."""
    for link in list(rig.host.root.glob("sys/bus/pci/devices/*")):
        rig.host.remove(link.name)
    rig.host.reboot()
    for group, (address, port, *more) in enumerate(cards):
        rig.host.add(address, group=group, under=[port], **dict(*more))


def with_serial(serial):
    return {"attributes": {"serial_number": serial}}


def quarantined(rig):
    return [i for i, each in report(rig).items() if each["cause"] == "quarantined"]


@pytest.mark.parametrize("damage", ["lost", "corrupt"])
def test_a_drive_whose_serial_is_lost_joins_no_later_pool(rig, host, stepped, drives, damage):
    nvme.plug(host, A, drives("S1"), group=1, driver="nvme")
    rig.configure(config(MINE, POOL))
    assert rig.run("prepare").returncode == 0 and report(rig)[A]["resource"] == "a.io/mine"
    for file in rig.state_dir.glob("*.json*"):
        is_hit = damage == "lost" or file.name.startswith("devices")
        file.unlink() if is_hit else file.write_text("{")
    listed = report(rig)[A]
    assert (listed["resource"], listed["cause"]) == (None, "unidentified")
    assert start(rig, "a.io/pool").health == {}
    (rig.state_dir / "bindings.json").unlink(missing_ok=True)  # as its remedy says
    assert "reading its serial" in rig.run("prepare").stdout
    until(lambda: rig.kubelet.health("a.io/mine"))
    assert report(rig)[A]["serial"] == "S1"


def test_a_drive_is_left_alone_until_it_shows_whether_it_is_excluded(
    rig, host, stepped, drives, watch
):
    rig.configure(config({**POOL, "exclude": [{"serial": "X"}]}))
    watch()
    for group, (address, serial) in enumerate([(A, "X"), (B, "Y")]):
        nvme.plug(host, address, drives(serial), group=group, driver="nvme", shows_serial=False)
        logged(rig, f"cannot tell whether a.io/pool means {address}")
        host.set(address, "nvme/nvme0/serial", serial)
    until(lambda: host.driver(B) == "vfio-pci")
    assert host.driver(A) == "nvme"


def test_a_drives_serial_puts_no_card_in_doubt_and_pcies_is_not_a_drives(rig, host, drives):
    host.add(A, group=1)
    host.add(C, group=3, **with_serial(SERIAL.upper()))
    nvme.plug(host, B, drives("S1"), group=2)
    host.set(B, "serial_number", OTHER_SERIAL)
    rig.configure(config(MINE, resource(GPUS, {"id": "10de:2236"})))
    listed = report(rig)
    assert [(d["resource"], d["serial"]) for d in listed.values()] == [
        (GPUS, None),
        (None, None),
        (GPUS, SERIAL),
    ]


def test_a_drive_in_doubt_withholds_the_card_that_shares_its_group(rig, host, drives):
    host.add(A, group=1)
    nvme.plug(host, B, drives("S1"), group=1)
    rig.configure(config(MINE, resource(GPUS, {"id": "10de:2236"})))
    assert report(rig)[A]["cause"] == "unidentified"


@pytest.mark.parametrize(("state", "serial"), [("D0", SERIAL), ("D3hot", None)])
def test_a_cards_serial_is_noted_while_it_is_awake(rig, host, stepped, state, serial):
    host.add(A, group=1, driver="nouveau", attributes={"power_state": state})
    capabilities = struct.pack("<I12xIQ", 1 | 0x110 << 20, 3, 0x0011223344556677)
    (host.directory(A) / "config").write_bytes((bytes(256) + capabilities).ljust(4096, b"\0"))
    rig.run("bind", "--yes", A)
    host.set(A, "power_state", "D3cold")
    assert report(rig)[A]["serial"] == serial


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (bytes(64), None),
        (b"\xff" * 4096, None),
        (bytes(256), ""),
        (bytes(256) + struct.pack("<I", 1 | 0x100 << 20) + bytes(99), ""),
        (bytes(256) + struct.pack("<IQ", 3, 0) + bytes(99), ""),
    ],
    ids=["unprivileged", "gone", "conventional", "a loop", "zero"],
)
def test_a_config_space_without_a_serial(content, expected):
    assert serials.in_config(content) == expected


def test_a_path_selects_a_place_and_a_vf_by_its_index(rig, host):
    host.add(A, group=1, under=["00:01.1"], driver="ice")
    vf = host.add_vf(A, 3, "01:01.3", group=2)
    rig.configure(config(resource("a.io/vf", {"path": " PCI0000:00/01.1/00.0/virtfn3/"})))
    assert [report(rig)[vf][key] for key in ("resource", "path")] == [
        "a.io/vf",
        "pci0000:00/01.1/00.0/virtfn3",
    ]


@pytest.mark.parametrize("stored_by", ["this release", "0.2.0"])
def test_a_quarantine_follows_its_card_to_another_bus(rig, stored_by):
    reboot(rig, (A, PORTS[1]), (B, PORTS[2]))
    rig.run("quarantine", A, "--reason=fan")
    file = rig.state_dir / "quarantine.json"
    if stored_by == "0.2.0":
        file.write_text(json.dumps({"version": 1, "devices": {A: "fan"}}))
        start(rig)
        rig.kill()
    reboot(rig, (A, PORTS[0]), (B, PORTS[1]), (C, PORTS[2]))
    assert quarantined(rig) == [B]
    rig.kubelet.stop()
    assert start(rig).health == {A: True, B: False, C: True}
    assert json.loads(file.read_text())["devices"] == {B: "fan"}  # which is all that 0.2.0 reads
    assert rig.run("quarantine", B, "--clear").returncode == 0 and quarantined(rig) == []


def test_a_quarantine_is_kept_for_a_card_that_is_away(rig):
    reboot(rig, (A, PORTS[0]), (B, PORTS[1]))
    rig.run("quarantine", A, "--reason=fan")
    reboot(rig, (A, PORTS[1]))
    assert start(rig).health == {A: True}
    rig.kill()
    reboot(rig, (B, PORTS[0]), (C, PORTS[1]))
    assert quarantined(rig) == [B]


def test_a_quarantine_follows_a_serial_and_covers_a_successor_until_that_is_cleared(rig):
    bad, good = with_serial(SERIAL), with_serial(OTHER_SERIAL)
    reboot(rig, (A, PORTS[0], bad), (B, PORTS[1], good))
    rig.run("quarantine", A, "--reason=fan")
    reboot(rig, (A, PORTS[0], good), (B, PORTS[1], bad))
    assert quarantined(rig) == [B]
    reboot(rig, (A, PORTS[0], good))
    assert quarantined(rig) == [A]
    rig.run("quarantine", A, "--clear")
    reboot(rig, (A, PORTS[0], good), (C, PORTS[2], bad))
    assert quarantined(rig) == [C]


def test_a_serial_that_two_cards_show_identifies_neither(rig):
    same = with_serial(SERIAL)
    reboot(rig, (A, PORTS[0], same), (B, PORTS[1], same))
    rig.run("quarantine", B, "--reason=fan")
    reboot(rig, (A, PORTS[0], same))
    assert quarantined(rig) == []


@pytest.mark.parametrize("address", [A, "0000:01:*"])
def test_an_exclude_keeps_meaning_the_card_that_it_meant(rig, host, stepped, address):
    on_host = {"driver": "nouveau"}
    kept = {"id": "10de:2236", "address": address}
    rig.configure(config(resource(GPUS, {"id": "10de:2236"}, exclude=[kept], prepare=True)))
    reboot(rig, (A, PORTS[1], on_host), (B, PORTS[2], on_host))
    assert rig.run("prepare").returncode == 0
    reboot(rig, (B, PORTS[1], on_host), (C, PORTS[2], on_host))
    assert rig.run("prepare").returncode == 0
    assert (host.driver(B), host.driver(C)) == ("nouveau", "vfio-pci")
    rig.run("snapshot", snapshot := str(rig.directory / "node.tar.gz"))
    for options in [], [f"--host-root={snapshot}"]:
        (finding,) = findings(rig, "exclude", *options)
        assert f"is now {B}" in finding and "path: pci0000:00/02.0/00.0" in finding


@pytest.mark.parametrize(("meanwhile", "excluded"), [(GPUS, {A}), ("example.com/other", {A, B})])
def test_an_exclude_means_another_card_only_once_it_was_taken_out(
    rig, stepped, meanwhile, excluded
):
    def prepare(name, **settings):
        rig.configure(config(resource(name, {"id": "10de:2236"}, **settings)))
        assert rig.run("prepare").returncode == 0

    reboot(rig, (A, PORTS[1], {}))
    prepare(GPUS, exclude=[{"address": A}])
    prepare(meanwhile)
    reboot(rig, (A, PORTS[0], {}), (B, PORTS[1], {}))
    prepare(GPUS, exclude=[{"address": A}])
    assert {i for i, each in report(rig).items() if not each["resource"]} == excluded


def test_serve_does_not_take_an_exclude_that_was_taken_out_for_a_loss(rig, host):
    reboot(rig, (A, PORTS[1], {}))
    rig.configure(config(resource(GPUS, {"id": "10de:2236"}, exclude=[{"address": A}])))
    start(rig)
    for exclude in [], [{"address": B}]:
        rig.configure(config(resource(GPUS, {"id": "10de:2236"}, exclude=exclude)))
        logged(rig, "applying the edited configuration", 1 + len(exclude))
    host.add(C, group=9)
    health_becomes(rig, GPUS, {A: True, C: True})
    assert "was missing or behind" not in rig.log


def test_an_exclude_by_interface_outlasts_a_rename(rig, host):
    host.add(A, group=1, driver="ice", pci_class="020000", attributes={"net/eth0/flags": "0x1"})
    vf = host.add_vf(A, 0, "01:01.0", group=2)
    rig.configure(config(resource(GPUS, {"class": "02"}, exclude=[{"parent": "eth0"}])))
    assert start(rig).health == {}
    (host.directory(A) / "net/eth0").rename(host.directory(A) / "net/eth0np0")
    assert report(rig)[vf]["resource"] is None


def test_an_exclude_that_has_never_matched_is_a_finding(rig, host):
    host.add(B, group=1)
    rig.configure(config(resource(GPUS, {"id": "10de:2236"}, exclude=[{"address": A}])))
    assert "matches nothing" in findings(rig, "exclude")[0]


def test_a_renamed_interface_is_pointed_out_and_its_path_works(rig, host, stepped):
    sriov = {"sriov_totalvfs": 8, "sriov_drivers_autoprobe": 1, "net/ens7f0np0/flags": "0x1002"}
    host.add(A, group=1, driver="ice", under=PORTS[:1], attributes=sriov)
    rig.configure(config(resource(GPUS, {"id": "10de:2236"}, prepare={"vfs": {"ens7f0": 4}})))
    said = flat(rig.run("prepare").stderr)
    assert "if it is now ens7f0np0" in said and host.driver(A) == "ice"
    rig.configure(rig.config_file.read_text().replace("ens7f0", path := "pci0000:00/01.0/00.0"))
    assert path in said and rig.run("prepare").returncode == 0 and len(stepped.vfs(A)) == 4
