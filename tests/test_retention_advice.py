"""`list`, `doctor` and the log advise only the orders that a device with unknown data takes."""

import pytest

from tests.remedies import storage
from tests.remedies.storage import reasons, served
from tests.remedies.table import doctor, output_of
from tests.support import flat, logged


def all_advice(rig):
    """What each of them says of the device."""
    logged(rig, "may hold anybody's data")
    return [
        flat(text) for text in (reasons(rig)(), output_of(rig, "status")(), doctor(rig)(), rig.log)
    ]


@pytest.mark.parametrize("plug", [storage.hba, storage.usb_disk])
def test_no_erase_is_advised_for_what_we_cannot_erase(rig, plug):
    plug(rig)
    served(rig)
    for advice in all_advice(rig):
        assert "--keep-data" in advice and "--erase" not in advice


def test_an_erase_is_advised_for_an_nvme_drive(rig, drives):
    storage.nvme(rig, drives)
    served(rig)
    for advice in all_advice(rig):
        assert "--erase" in advice


def test_a_retain_for_that_misses_a_controller_is_named(rig):
    storage.hba(rig, retainFor="team-a")
    served(rig)
    for advice in all_advice(rig):
        assert "--for team-a" in advice and "NAMESPACE" not in advice
