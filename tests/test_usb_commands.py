"""How the commands on a node show USB devices, and answer when they are given one."""

import pytest

from tests import usb
from tests.remedies.table import command, output_of
from tests.support import config, flat, resource

HUB_CLASS = 9


@pytest.fixture(autouse=True)
def dongle_behind_a_hub(rig, host):
    usb.plug(host, "1-3", 6, "05e3:0610", kind=HUB_CLASS)
    usb.plug(host, "1-3.1", 7)
    usb.plug(host, "1-4", 8)
    rig.configure(config(resource("a.io/dongle", {"usbId": usb.DONGLE})))


def test_the_tree_has_a_device_under_its_hub(rig):
    assert command(rig, "list", "--tree").stdout.splitlines()[3:] == [
        "      |- 1-3  USB  hub",
        "      |  `- 1-3.1  USB  free  Thing",
        "      `- 1-4  USB  free  Thing",
    ]


def test_status_has_no_column_for_an_iommu_group(rig):
    shown = flat(command(rig, "status").stdout)
    assert shown == "a.io/dongle DEVICE STATE BY 1-4 free - 1-3.1 free -"


def test_a_model_in_place_of_a_port_is_told_what_a_port_looks_like(rig):
    assert "a USB port such as 1-2.3" in output_of(rig, "quarantine", usb.DONGLE, "--clear")()


def test_selftest_warns_of_no_reset_that_it_will_not_make(rig):
    said = output_of(rig, "selftest", "1-4")()
    assert "1-4 is a USB device" in said and "resets" not in said
