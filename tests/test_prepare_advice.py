"""What the commands advise agrees with what `prepare` is set to do, and with what it has done."""

import re

import pytest

from deviceplugin.sim.rig import until
from tests.lab.releases import BEFORE_RETENTION
from tests.remedies import pci
from tests.remedies.pci import CARD, GPU, declare, gpus, made_on_card
from tests.remedies.table import doctor, output_of
from tests.support import flat, run

LARGE, SMALL = {"vgpuType": "NVIDIA L40S-24Q"}, {"vgpuType": "NVIDIA L40S-12Q"}


def said(rig, *arguments):
    return flat(output_of(rig, *arguments)())


def profiles(rig):
    return [device["vgpuType"] for device in pci.listed(rig).values() if device["vgpuType"]]


@pytest.mark.parametrize("prepare", [False, True])
def test_every_command_has_the_same_remedy_for_the_only_gpu(rig, host, stepped, prepare):
    host.add(GPU, group=1, driver="nouveau", attributes={"boot_vga": 1})
    declare(rig, gpus(prepare=prepare))
    commands = [["list"], ["status"], ["doctor"], ["bind", GPU], *[["prepare"]] * prepare]
    for arguments in commands:
        text = said(rig, *arguments)
        assert f'write `prepare: {{allowBootDisplay: ["{GPU}"]}}` in the resource a.io/gpu' in text
        assert "--force" not in text and "cannot be mended" not in text


def test_an_allowed_display_is_no_finding_and_no_obstacle_to_bind(rig, host, stepped):
    host.add(GPU, group=1, driver="nouveau", attributes={"boot_vga": 1})
    declare(rig, gpus(prepare={"allowBootDisplay": [GPU]}))
    assert "boot display" not in doctor(rig)()
    pci.succeed(rig, "bind", GPU)
    assert "boot display" not in doctor(rig)() and pci.offered(rig) == [GPU]


def test_list_repeats_why_prepare_has_failed_and_advises_no_bind(rig, host, stepped, watch):
    host.add(GPU, group=1, driver="nouveau")
    stepped.errors["unbind"] = "Input/output error"
    declare(rig, gpus(prepare=True))
    watch()
    remedy = until(lambda: re.match(".*Input/output error.*", pci.listed(rig)[GPU]["reason"]))[0]
    assert "vfio-device-plugin bind" not in remedy and "prepare: true" not in remedy


def test_list_does_not_advise_force_for_a_mounted_disk(rig, host, stepped):
    pci.add_drive(host, GPU, group=1, attributes=pci.DISK)
    host.write("proc/1/mountinfo", pci.MOUNTED)
    remedy = pci.listed(rig)[GPU]["reason"]
    assert "is mounted at /data" in remedy and "bind" not in remedy


def test_prepare_does_not_advise_itself_when_it_cannot_make_vfs(rig, host, stepped):
    pci.add_l40s(host)
    declare(rig, made_on_card(LARGE))
    refusal = said(rig, "prepare")
    assert "NVIDIA's script" in refusal and "vfio-device-plugin prepare" not in refusal


def test_unbind_leaves_a_card_on_the_stub_unless_it_is_to_make_vgpus_and_is_free(
    rig, host, stepped, holders
):
    pci.add_l40s(host, "pci-pf-stub")
    stepped.set_vfs(CARD, 1, "vfio-pci")
    assert "Nothing to do" in said(rig, "unbind", CARD)
    declare(rig, made_on_card(LARGE))
    pid = holders.hold(host.node(host.group(stepped.vfs(CARD)[0]))).pid
    assert f"PID {pid}" in said(rig, "unbind", CARD) and not stepped.writes


@pytest.fixture
def filled_by_0_2_0(rig, host, stepped, release):
    """Fills the card by a release that stored only the name of the profile that it had chosen."""
    pci.add_l40s(host)
    stepped.set_vgpu_vfs(CARD, 4)

    def fill(count):
        declare(rig, made_on_card(LARGE, count))
        run(rig, release(BEFORE_RETENTION), "prepare")
        assert set(profiles(rig)) == {1150}

    return fill


@pytest.mark.parametrize("count", ["max", 1])
@pytest.mark.parametrize("new_type", [SMALL, {"vgpuType": 1151}], ids=["name", "number"])
def test_a_card_that_0_2_0_has_filled_changes_its_type(rig, filled_by_0_2_0, count, new_type):
    filled_by_0_2_0(count)
    declare(rig, made_on_card(new_type))
    pci.succeed(rig, "prepare")
    assert profiles(rig) == [1151] * 4


def test_such_a_card_keeps_its_vgpus_while_one_is_in_use(rig, host, filled_by_0_2_0, holders):
    filled_by_0_2_0("max")
    pid = holders.hold(host.node(host.group(pci.offered(rig)[0]))).pid
    declare(rig, made_on_card(SMALL))
    assert f"PID {pid}" in said(rig, "prepare") and profiles(rig) == [1150] * 2


def test_a_misspelt_type_does_not_empty_a_card_whose_types_are_known(rig, host, stepped):
    pci.add_l40s(host)
    stepped.set_vgpu_vfs(CARD, 4)
    declare(rig, made_on_card(LARGE))
    pci.succeed(rig, "prepare")
    declare(rig, made_on_card({"vgpuType": "NVIDIA L40S-13Q"}))
    assert "choose one of" in said(rig, "prepare") and profiles(rig) == [1150] * 2
