"""Which device it is, and what `prepare` does to a real NIC, through real reboots."""

import json

import pytest

from tests.lab.conftest import DISK, DRIVE, IGB
from tests.lab.guest import Guest, eventually
from tests.support import config, flat, resource

slow = pytest.mark.slow
NICS = resource("example.com/nic", {"id": "8086:10c9"}, prepare=True)
VFS = resource("example.com/vf", {"parent": "eth1", "vfIndex": "1-2"}, prepare={"vfs": {"eth1": 3}})


def configure(guest, *resources):
    guest.write("config.yaml", config(*resources))
    guest.sh("touch -d yesterday config.yaml")


@slow
def test_a_quarantine_and_an_exclude_outlast_a_reboot_that_renumbers_the_buses(guests):
    guest = guests.get(Guest, "--append=renumbered")  # one of its own, since no reset mends this
    configure(guest, {**NICS, "exclude": [{"address": "0000:03:00.0"}]})
    guest.sh(
        "vfio-device-plugin prepare --config config.yaml; "
        f"vfio-device-plugin quarantine {IGB} --reason fan"
    )
    # The kernel is not to see it before the reboot: it would hang in its shutdown.
    guest.sh("cd /sys/bus/pci_express/drivers/pciehp; echo 0000:00:02.0:* > unbind")
    guest.sh("lab-qemu plug pcie-pci-bridge")
    guest.reboot()
    guest.sh("vfio-device-plugin prepare --config config.yaml; lab-bind vfio-pci 0000:03:00.0")
    assert guest.driver("0000:04:00.0") == ""
    seen = guest.report("list --config config.yaml")
    assert "0000:04:00.0" not in seen and "is quarantined: fan" in str(
        guest.report("list")["0000:03:00.0"]
    )


@slow
def test_a_drive_that_was_never_the_hosts_is_selected_by_its_serial(guests):
    guest = guests.get(Guest, "--append=vfio-pci.ids=8086:5845 modprobe.blacklist=nvme")
    assert guest.driver(DRIVE) == "vfio-pci"
    configure(
        guest, resource("example.com/db", {"serial": "tenant"}, retainFor="team-a", prepare=True)
    )
    assert guest.report("list --config config.yaml")[DRIVE]["cause"] == "unidentified"
    guest.sh("vfio-device-plugin prepare --config config.yaml")
    seen = guest.report("list --config config.yaml")[DRIVE]
    assert (seen["serial"], seen["resource"], seen["healthy"]) == ("tenant", "example.com/db", True)


def test_a_drive_that_a_process_has_open_raw_is_refused(guest):
    disk = guest.sh(f"ls /sys/bus/pci/devices/{DISK}/nvme").strip()
    pid = guest.hold("node", f"/dev/{disk}n1")
    status, output = guest.run(f"vfio-device-plugin bind --yes --force {DISK}")
    assert status == 1 and f"PID {pid}" in flat(output) and guest.driver(DISK) == "nvme"


def test_a_nics_vfs_by_interface_and_index_and_a_pf_that_is_down(guest):
    guest.sh("modprobe igb")
    configure(guest, VFS)
    guest.sh("vfio-device-plugin prepare --config config.yaml")
    seen = guest.report("list --config config.yaml")
    assert {i: each["vfIndex"] for i, each in seen.items() if each["healthy"]} == {
        "0000:02:10.2": 1,
        "0000:02:10.4": 2,
    }
    assert guest.driver("0000:02:10.0") != "vfio-pci"

    def checks():
        found = guest.run("vfio-device-plugin doctor --config config.yaml -o json")[1]
        return [each["check"] for each in json.loads(found)["findings"]]

    assert "pf-down" in checks()
    guest.sh("ip link set eth1 up")
    assert "pf-down" not in checks()


@slow
def test_a_nics_vfs_come_back_after_a_reboot_with_their_quarantine(guest):
    configure(guest, VFS)
    prepare = "modprobe igb; vfio-device-plugin prepare --config config.yaml"
    guest.sh(f"{prepare}; vfio-device-plugin quarantine 0000:02:10.2 --reason flaps")
    guest.reboot()
    guest.sh(prepare)
    seen = guest.report("list --config config.yaml")
    assert [each["cause"] for each in seen.values()] == ["quarantined", None]
    guest.sh("vfio-device-plugin quarantine --all --clear")


def test_without_seeing_processes_an_open_device_shows_and_a_stale_count_does_not(guest):
    spare, edu = "0000:81:00.0", "0000:41:00.0"
    guest.sh(f"echo 1 > /sys/bus/pci/devices/{spare}/enable; lab-bind vfio-pci {edu} {spare}")
    guest.hold("device", edu)
    unseeing = "unshare --pid --fork --mount-proc"
    command = f"{unseeing} vfio-device-plugin status --handoff-guard pods -o json 2> /dev/null"
    eventually(
        lambda: (
            [each["state"] for each in json.loads(guest.sh(command))["devices"]] == ["held", "free"]
        ),
        60,
    )


@pytest.mark.parametrize("is_written", [False, True], ids=["untouched", "written"])
def test_a_free_drive_is_unknown_once_the_host_has_written_to_it(guest, is_written):
    """No plugin runs meanwhile, so only the kernel's count of written sectors tells."""
    disk = f"/dev/$(ls /sys/bus/pci/devices/{DISK}/nvme)n1"
    eventually(lambda: guest.run(f"udevadm settle; test -e {disk}")[0] == 0)
    guest.sh(f"vfio-device-plugin release {DISK} --keep-data -y")
    if is_written:
        guest.sh(f"mount {disk} /mnt; touch /mnt/written; rm /mnt/written; umount /mnt")
    guest.sh(f"vfio-device-plugin bind -y {DISK}")
    assert guest.report("status")[DISK]["dataState"] == ("unknown" if is_written else "free")
