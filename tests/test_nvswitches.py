"""`bind` on a board whose four NVSwitches share an IOMMU group."""

import pytest

from tests.remedies.table import command, doctor, output_of
from tests.support import config, resource

SWITCHES = [f"0000:{bus:02x}:00.0" for bus in range(7, 11)]
DRIVER = "nvidia-nvswitch"


@pytest.fixture(autouse=True)
def board(host, stepped):
    host.write("proc/devices", f"Character devices:\n195 nvidia\n507 {DRIVER}")
    for number, address in enumerate(SWITCHES):
        host.add(address, "10de:22a3", group=5, driver=DRIVER, pci_class="068000")
        host.write(f"dev/nvidia-nvswitch{number}", "")


def test_the_switches_stay_while_fabric_manager_has_one_open(rig, host, holders):
    manager = holders.hold(host.root / "dev/nvidia-nvswitch2")
    said = output_of(rig, "bind", "--yes", "--force", *SWITCHES)()
    assert f"PID {manager.pid} (python" in said and "/dev/nvidia-nvswitch2" in said
    assert {host.driver(address) for address in SWITCHES} == {DRIVER}


def test_a_bridge_stays_while_a_subnet_manager_has_it_open(rig, host, holders):
    files = {"infiniband_mad/umad0/dev": "231:0"}
    bridge = host.add("20:00.0", "15b3:1021", group=6, driver="mlx5_core", attributes=files)
    host.write("dev/infiniband/umad0", "")
    manager = holders.hold(host.root / "dev/infiniband/umad0")
    assert f"PID {manager.pid} (python" in output_of(rig, "bind", "--yes", "--force", bridge)()


def test_one_command_moves_all_four_and_one_gives_them_back(rig, host):
    rig.configure(config(resource("a.io/nvswitch", {"id": "10de:22a3"})))
    assert "unrelated" not in doctor(rig)()
    assert command(rig, "bind", "--yes", SWITCHES[0]).exit_code == 0
    assert {host.driver(address) for address in SWITCHES} == {"vfio-pci"}
    assert SWITCHES[1] not in doctor(rig)()
    assert command(rig, "unbind", "--yes", SWITCHES[3]).exit_code == 0
    assert {host.driver(address) for address in SWITCHES} == {DRIVER}


def test_another_device_in_their_group_is_advised_with_all_of_them(rig, host):
    other = host.add("0b:00.0", "1234:1111", group=5, driver="other", pci_class="ff0000")
    said = output_of(rig, "bind", "--yes", SWITCHES[0])()
    assert "give up all" in said and f"bind {' '.join(SWITCHES)} {other}`" in said
