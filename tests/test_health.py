"""Hardware faults: what begins one, and what ends it."""

import pytest

from deviceplugin.core.devices import faults
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.faults import ErrorCounts, FaultKind
from deviceplugin.core.devices.inventory import Inventory
from tests.support import GPUS, health_becomes, report, start

A, B, PORT = "0000:01:00.0", "0000:02:00.0", "0000:00:01.0"
OFTEN = "--rescan-interval=0.1"


@pytest.mark.parametrize("counted_on", [A, PORT])
def test_a_new_fatal_error_outlasts_a_restart_until_it_is_cleared(rig, host, counted_on):
    host.add(PORT, group=0, driver="pcieport", pci_class="060400")
    host.add(A, group=1, under=[PORT])
    host.add(B, group=2, attributes={"aer_dev_fatal": "Data Link Protocol 3\nTOTAL_ERR_FATAL 3"})
    assert start(rig, GPUS, OFTEN).health == {A: True, B: True}
    host.set(B, "aer_dev_correctable", "TOTAL_ERR_COR 900")
    host.set(counted_on, "aer_dev_fatal", "TOTAL_ERR_FATAL 1")
    health_becomes(rig, GPUS, {A: False, B: True})
    rig.kill()
    rig.serve()
    assert rig.plugin(GPUS).health == {A: False, B: True}
    assert "fatal PCIe error" in report(rig)[A]["reason"]
    rig.run("quarantine", "--clear", A)
    health_becomes(rig, GPUS, {A: True, B: True})


def test_a_device_off_the_bus_is_told_from_a_vf(rig, host):
    host.add(A, group=1, attributes={"power_state": "D0"})
    host.add(B, group=2, driver="ice")
    vf = host.add_vf(B, 0, "02:00.1", group=3)
    host.set(vf, "power_state", "D0")
    (host.directory(vf) / "config").write_bytes(b"\xff" * 4 + bytes(60))
    start(rig, GPUS, OFTEN)
    (host.directory(A) / "config").write_bytes(b"\xff" * 64)
    health_becomes(rig, GPUS, {A: False, vf: True})
    host.set(A, "power_state", "D3cold")
    assert "fallen off the bus" in report(rig)[A]["reason"]
    (host.directory(A) / "config").write_bytes(bytes(64))
    host.set(A, "power_state", "D0")
    health_becomes(rig, GPUS, {A: True, vf: True})


@pytest.mark.parametrize(
    ("looks", "kind"),
    [
        # Each look: whether it answers, its fatal errors so far, and how a recovery has ended.
        ([(False, 1, None), (True, 1, True)], FaultKind.FATAL_ERROR),
        ([(False, 0, None), (False, 1, None), (True, 1, None)], FaultKind.FATAL_ERROR),
        ([(True, 1, False), (True, 1, True)], FaultKind.FATAL_ERROR),
        ([(True, 1, None), (False, 1, False), (True, 1, True)], FaultKind.FATAL_ERROR),
        ([(False, 0, False), (True, 0, None)], FaultKind.FAILED_RECOVERY),
        ([(False, 0, None), (False, 0, False), (True, 0, None)], FaultKind.FAILED_RECOVERY),
    ],
)
def test_a_fault_that_passes_takes_no_lasting_one_along(looks, kind):
    """As when the kernel resets the link after an error, and the device is silent meanwhile."""
    known, before = {}, Inventory({A: Device(A, vfio=True, responds=True)}, {})
    counted = ErrorCounts("boot")
    for responds, errors, recovered in looks:
        now = Inventory({A: Device(A, vfio=True, responds=responds, fatal_errors=errors)}, {})
        recoveries = {} if recovered is None else {A: recovered}
        seen = faults.HardwareChange(before, now, recoveries, {}, "boot", 1.0, counted)
        known, counted, before = faults.revise(known, seen), faults.counts(seen), now
    assert {i: fault.kind for i, fault in known.items()} == {A: kind}


def test_a_failed_recovery_ends_with_a_good_one_a_removal_or_a_reboot():
    host = Inventory({A: Device(A, vfio=True)}, {})

    def revise(known, recoveries, now=host, boot="first"):
        return faults.revise(known, faults.HardwareChange(host, now, recoveries, {}, boot, 1.0))

    failed = revise({}, {A: False})
    assert failed[A].kind is FaultKind.FAILED_RECOVERY
    assert revise(failed, {}) == failed
    assert revise(failed, {A: True}) == revise(failed, {}, Inventory({}, {})) == {}
    assert revise(failed, {}, boot="second") == {}


@pytest.mark.parametrize("trouble", ["quarantine", "fatal error", "off the bus"])
def test_what_withholds_a_card_withholds_its_vfs_and_mdevs(rig, host, trouble):
    host.add(A, group=1, driver="nvidia", attributes={"power_state": "D0"})
    vf = host.add_vf(A, 0, "01:00.4", group=2)
    parent = host.add_vf(A, 1, "01:00.5", group=3, driver="nvidia")
    mdev = host.add_mdev("f715f63c-0d00-4007-9c5a-b07b0c6c05de", parent, "t", "T", group=4)
    start(rig, GPUS, OFTEN)
    if trouble == "quarantine":
        rig.run("quarantine", A, "--reason=fan")
    elif trouble == "fatal error":
        host.set(A, "aer_dev_fatal", "TOTAL_ERR_FATAL 1")
    else:
        (host.directory(A) / "config").write_bytes(b"\xff" * 64)
    health_becomes(rig, GPUS, {vf: False})
    health_becomes(rig, "vfio.local/T", {mdev: False})
    assert [report(rig)[i]["reason"].startswith(A) for i in (vf, mdev)] == [True, True]
    (host.directory(A) / "config").write_bytes(bytes(64))
    rig.run("quarantine", A, "--clear")
    health_becomes(rig, GPUS, {vf: True})
    health_becomes(rig, "vfio.local/T", {mdev: True})


@pytest.mark.parametrize(("runtime_status", "healthy"), [("active", False), ("suspended", True)])
def test_a_lost_card_in_d3cold_is_told_from_one_that_sleeps(rig, host, runtime_status, healthy):
    host.add(
        A, group=1, attributes={"power_state": "D3cold", "power/runtime_status": runtime_status}
    )
    (host.directory(A) / "config").write_bytes(b"\xff" * 64)
    assert report(rig)[A]["healthy"] == healthy


def test_a_clock_that_is_set_back_hides_no_fault_and_undoes_no_clearing():
    host = Inventory({A: Device(A, vfio=True)}, {})

    def revise(known, recoveries, cleared, now):
        change = faults.HardwareChange(host, host, recoveries, {A: cleared}, "boot", now)
        return faults.revise(known, change)

    failed = revise({}, {A: False}, cleared=900, now=500)
    assert failed and revise(failed, {}, cleared=900, now=501) == failed
    assert revise(failed, {}, cleared=100, now=101) == {}


def test_a_good_recovery_counts_even_if_that_look_cannot_read_the_device():
    host = Inventory({A: Device(A, vfio=True)}, {})
    unread = Inventory({A: Device(A, vfio=True, problem="vendor: Input/output error")}, {})

    def revise(known, recoveries, now):
        return faults.revise(known, faults.HardwareChange(host, now, recoveries, {}, "boot", 1.0))

    failed = revise({}, {A: False}, host)
    assert failed and revise(failed, {}, unread) == failed
    assert revise(failed, {A: True}, unread) == {}
