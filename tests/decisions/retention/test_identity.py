"""The one comparison of identities, and what quarantines and exclusions ask of it."""

import pytest
from msgspec.structs import replace

from deviceplugin.core.devices import identity
from deviceplugin.core.devices.device import Device, MdevType
from deviceplugin.core.devices.identity import Identity, Likeness
from tests.decisions.retention.values import card, hba, host, stick, vf, xhci

HERE, THERE = "pci0000:00/01.0/00.0", "pci0000:00/02.0/00.0"
GPU = "10de:2236"
KNOWN = Identity(HERE, GPU, "S1")


@pytest.mark.parametrize(
    ("known", "now", "likeness"),
    [
        (KNOWN, Identity(THERE, GPU, "S1"), Likeness.SAME_SERIAL),
        (KNOWN, Identity(THERE[:-1] + "1", GPU, "S1"), Likeness.SAME_MODEL),
        (KNOWN, Identity(HERE, GPU, "S2"), Likeness.DIFFERENT),
        (KNOWN, Identity(HERE, GPU, ""), Likeness.DIFFERENT),
        (KNOWN, Identity(HERE, "10de:2237", "S1"), Likeness.DIFFERENT),
        (KNOWN, Identity(HERE, GPU), Likeness.SAME_PLACE),
        (KNOWN, Identity(HERE), Likeness.SAME_PLACE),
        (KNOWN, Identity(THERE, GPU), Likeness.SAME_MODEL),
        (Identity(HERE, GPU), KNOWN, Likeness.SAME_PLACE),
        (Identity(HERE, GPU, ""), Identity(THERE, GPU, ""), Likeness.SAME_MODEL),
        (Identity("x/usb0-1.2", GPU, "S"), Identity("x/usb0-1.3", GPU, "S"), Likeness.SAME_SERIAL),
    ],
)
def test_likeness(known, now, likeness):
    assert identity.compare(known, now) is likeness
    assert identity.passes_for(known, now) == (likeness.name in ("SAME_SERIAL", "SAME_PLACE"))


def test_a_serial_counts_only_while_no_like_card_shows_it():
    one, audio = card(1, "S1"), replace(card(1, "S1"), id="0000:01:00.1")
    assert identity.of(one, host(one, audio, hba(2, "S1"))) == KNOWN
    assert identity.of(one, host(one, card(2, "S1"))) == Identity(HERE, GPU)
    assert identity.of(card(1, ""), host(card(1, ""))) == Identity(HERE, GPU)
    assert identity.as_shown(card(1, "")) == Identity(HERE, GPU, "")


def test_a_vf_has_the_serial_of_its_pf_and_an_mdev_has_none():
    pf = card(1, "S1")
    made, mdev = vf(pf, 3, serial=None), Device("uuid", GPU, parent=pf.id, mdev=MdevType("t"))
    there = host(pf, made, mdev)
    assert identity.of(made, there) == Identity(f"{HERE}/virtfn3", "144d:00ff", "S1")
    assert identity.of(mdev, there) == Identity("uuid", GPU)
    assert identity.of(made, host(made)) == Identity(f"{HERE}/virtfn3", "144d:00ff")


def test_a_device_is_found_by_its_serial_and_else_by_its_place():
    successor, moved = card(1, "S2"), card(2, "S1")
    assert identity.find(KNOWN, host(successor, moved)) == moved
    assert identity.find_itself(KNOWN, host(successor, moved)) == moved
    assert identity.find(KNOWN, host(successor, hba(2, "S1"))) == successor
    assert identity.find_itself(KNOWN, host(successor)) is None
    assert identity.find_itself(KNOWN, host(card(1))) == card(1)
    assert identity.find_itself(KNOWN, host()) is None


def test_so_are_a_vf_and_a_usb_device():
    pf = card(2, "S1")
    there = host(pf, vf(pf, 0), vf(pf, 1), disk := stick(xhci(3), 2, "U"))
    assert identity.find(Identity(f"{HERE}/virtfn1", "144d:00ff", "S1"), there) == vf(pf, 1)
    assert identity.find(identity.as_shown(stick(xhci(3), 1, "U")), there) == disk


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        (card(2, "S1"), Identity(THERE, GPU, "S1")),
        (card(2), Identity(THERE, GPU, "S1")),
        (card(2, "S2"), KNOWN),
        (card(2, problem="gone"), KNOWN),
    ],
)
def test_an_identity_follows_its_device_and_no_other(device, expected):
    assert identity.renewed(KNOWN, device, host(device)) == expected


def test_an_identity_learns_a_serial():
    assert identity.renewed(Identity(HERE, GPU), card(1, "S1"), host(card(1, "S1"))) == KNOWN
