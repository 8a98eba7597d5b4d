"""A device and its provider, which is a VMD controller or a PF, are never bound together."""

import pytest

from tests.remedies import pci
from tests.remedies.pci import CARD, VMD, VMD_DRIVE, declare
from tests.remedies.table import doctor, output_of
from tests.support import flat, resource


def said(rig, *arguments):
    return flat(output_of(rig, *arguments)())


@pytest.mark.parametrize("force", [[], ["--force"]])
@pytest.mark.parametrize("named", [[VMD_DRIVE], [VMD_DRIVE, VMD], [VMD, VMD_DRIVE]])
def test_a_drive_behind_vmd_is_refused_and_vmd_is_named(rig, host, stepped, named, force):
    pci.add_vmd(host)
    refusal = said(rig, "bind", *force, *named)
    assert f"{VMD_DRIVE} is behind Intel VMD" in refusal and "unrelated" not in refusal
    assert not stepped.writes


@pytest.mark.parametrize("driver", ["nvme", "vfio-pci"])
@pytest.mark.parametrize("prepare", [False, True])
def test_no_report_advises_to_bind_the_vmd_controller(rig, host, stepped, driver, prepare):
    pci.add_vmd(host, drive_on=driver)
    declare(rig, resource("a.io/disk", {"id": "144d:a808"}, prepare=prepare))
    for report in said(rig, "list"), doctor(rig)():
        assert "turn VMD off" in report
        assert "unrelated" not in report and "vfio-device-plugin bind" not in report


def test_prepare_leaves_both_alone_if_one_selector_matches_both(rig, host, stepped):
    pci.add_vmd(host)
    declare(rig, resource("a.io/disk", {"class": "01"}, prepare=True))
    assert "is behind Intel VMD" in said(rig, "prepare") and not stepped.writes


def test_a_vmd_controller_is_bound_by_itself(rig, host, stepped):
    pci.add_vmd(host)
    assert VMD_DRIVE not in pci.succeed(rig, "bind", VMD).stdout
    assert {i: device["driver"] for i, device in pci.listed(rig).items()} == {VMD: "vfio-pci"}


def test_a_vmd_controller_stays_while_the_host_uses_a_drive_behind_it(rig, host, stepped):
    pci.add_vmd(host, attributes=pci.DISK)
    host.write("proc/1/mountinfo", pci.MOUNTED)
    assert "is mounted at /data" in said(rig, "bind", VMD) and not stepped.writes


def test_a_vmd_controller_stays_while_a_drive_behind_it_is_excluded(rig, host, stepped):
    pci.add_vmd(host, drive_on=None)
    declare(
        rig, resource("a.io/disk", {"class": "01"}, exclude=[{"id": "144d:a808"}], prepare=True)
    )
    assert "which a.io/disk excludes" in said(rig, "prepare") and not stepped.writes


@pytest.mark.parametrize("vf", ["0000:03:00.1", "0000:03:10.0"], ids=["same slot", "other slot"])
@pytest.mark.parametrize("with_pf", [[], [CARD]])
def test_a_vf_in_the_group_of_its_pf_is_refused_even_by_force(rig, host, stepped, vf, with_pf):
    host.add(CARD, group=3, driver="ice", attributes=pci.SRIOV)
    host.add_vf(CARD, 0, vf, group=3, driver="iavf")
    assert f"with its PF {CARD}" in said(rig, "bind", "--force", vf, *with_pf)
    assert not stepped.writes
