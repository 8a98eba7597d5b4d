"""The choice of how to erase, searched over every drive that the traits can describe."""

import itertools

import pytest
from msgspec.structs import replace

from deviceplugin.core.devices.drivetraits import DriveTraits
from deviceplugin.core.reasons import Cause, Reason
from deviceplugin.core.retention.erasemethods import (
    EraseObstacle,
    EraseTerms,
    Technique,
    choose,
    terms_for,
)
from deviceplugin.core.retention.retentionreasons import remedy_without_our_erase
from deviceplugin.core.selection.resources import Config, EraseMethod
from tests.decisions import hosts

BOTH = False, True
HANGING = "INTEL SSDPEKNW512G8"
COMMANDS = [
    (Technique.CRYPTO_SANITIZE, "sanitize", lambda drive: drive.has_crypto_sanitize),
    (Technique.BLOCK_SANITIZE, "sanitize", lambda drive: drive.has_block_sanitize),
    (Technique.CRYPTO_FORMAT, "format", lambda drive: drive.has_format and drive.has_crypto_format),
    (Technique.USER_DATA_FORMAT, "format", lambda drive: drive.has_format),
    (Technique.WRITE_ZEROES, "zeroes", lambda drive: drive.has_write_zeroes),
]


def every(kind, **values):
    return [
        kind(**dict(zip(values, each, strict=True))) for each in itertools.product(*values.values())
    ]


DRIVES = every(
    DriveTraits,
    model=("Other", HANGING),
    has_crypto_sanitize=BOTH,
    has_block_sanitize=BOTH,
    has_crypto_format=BOTH,
    has_format=BOTH,
    has_write_zeroes=BOTH,
    is_vf=BOTH,
    serves_other_controllers=(False, True, None),
    has_room_outside_namespaces=BOTH,
    has_namespace=BOTH,
    unwritable_namespaces=((), (2,)),
)
TERMS = every(EraseTerms, method=list(EraseMethod), is_single_port=BOTH, has_twin=BOTH)


def allowed(drive, terms):
    """The techniques that keep every promise on these terms, strongest first."""
    is_alone = drive.serves_other_controllers is False
    if drive.is_vf or not (is_alone or (terms.is_single_port and not terms.has_twin)):
        return []
    is_all_in_reach = drive.has_namespace and not (
        drive.has_room_outside_namespaces or drive.unwritable_namespaces
    )
    found = []
    for technique, method, has in COMMANDS:
        is_avoided = method == "sanitize" and drive.model == HANGING
        is_wanted = terms.method == method or (terms.method == "auto" and not is_avoided)
        if has(drive) and is_wanted and (method == "sanitize" or is_all_in_reach):
            found.append(technique)
    return found


def followed(remedy, terms):
    if remedy.endswith("wired to the drive, write `singlePort: true` in its resource"):
        return replace(terms, is_single_port=True)
    (method,) = (each for each in EraseMethod if f"`eraseMethod: {each}`" in remedy)
    return replace(terms, method=method)


def test_it_takes_the_strongest_technique_that_keeps_every_promise_and_no_other():
    for drive, terms in itertools.product(DRIVES, TERMS):
        chosen, right = choose(drive, terms), allowed(drive, terms)
        assert chosen is right[0] if right else isinstance(chosen, EraseObstacle), (drive, terms)


def test_the_remedies_lead_to_an_erase_wherever_an_edit_can():
    for drive, terms in itertools.product(DRIVES, TERMS):
        chosen, edited = choose(drive, terms), terms
        for _ in "singlePort", "eraseMethod":
            if isinstance(chosen, EraseObstacle) and chosen.remedy:
                edited = followed(chosen.remedy, edited)
                chosen = choose(drive, edited)
        edits = (replace(terms, method=method, is_single_port=True) for method in EraseMethod)
        can_be_erased = any(allowed(drive, edit) for edit in edits)
        assert isinstance(chosen, Technique) if can_be_erased else not chosen.remedy, (drive, terms)


@pytest.mark.parametrize(
    ("has_format", "remedy"),
    [(True, "write `eraseMethod: format`"), (False, "to risk that its sanitize hangs")],
)
def test_a_sanitize_that_may_hang_is_the_last_remedy(has_format, remedy):
    drive = DriveTraits(HANGING, has_block_sanitize=True, has_format=has_format)
    assert choose(drive, EraseTerms(EraseMethod.ZEROES)).remedy.startswith(remedy)


def test_a_drive_that_could_not_be_inspected_is_refused():
    assert choose(DriveTraits(has_format=True, problem="no"), EraseTerms()) == EraseObstacle("no")


def test_the_terms_are_the_orders_and_then_the_resources():
    drive, twin = (hosts.device(f"0000:0{n}:00.0", n, serial="S1") for n in (1, 2))
    declared = hosts.config(erase_method=EraseMethod.FORMAT, single_port=True)
    alone, with_twin = hosts.inventory(drive), hosts.inventory(drive, twin)
    assert terms_for(drive, alone, Config(), None) == EraseTerms()
    assert terms_for(drive, alone, declared, None) == EraseTerms(EraseMethod.FORMAT, True)
    ordered = terms_for(drive, with_twin, declared, EraseMethod.AUTO)
    assert ordered == EraseTerms(EraseMethod.AUTO, True, has_twin=True)


ABLE = DriveTraits(has_format=True)


@pytest.mark.parametrize(
    ("drive", "terms", "problem"),
    [
        (replace(ABLE, is_vf=True), {}, "it is a VF, which may share its storage with others"),
        (
            replace(ABLE, serves_other_controllers=True),
            {},
            "it may share its storage with another controller, as through a second port",
        ),
        (
            replace(ABLE, serves_other_controllers=True),
            {"has_twin": True},
            "it may share its storage with another device of this node",
        ),
        (DriveTraits(), {}, "it has neither sanitize, Format nor Write Zeroes"),
        (ABLE, {"method": EraseMethod.ZEROES}, "it does not have the method zeroes"),
        (
            DriveTraits(HANGING, has_block_sanitize=True),
            {},
            "it has only sanitize, which is known to hang on its model",
        ),
        (
            replace(ABLE, has_room_outside_namespaces=True),
            {},
            "it has room outside its namespaces, which only a sanitize would reach",
        ),
        (
            replace(ABLE, has_namespace=False),
            {},
            "it has no namespace to erase through, and only a sanitize needs none",
        ),
        (
            replace(ABLE, unwritable_namespaces=(7,)),
            {},
            "its namespace 7 is zoned or of another kind that only a sanitize would erase",
        ),
    ],
)
def test_each_obstacle_names_its_cause(drive, terms, problem):
    assert choose(drive, EraseTerms(**terms)).problem == problem


def test_a_failure_says_to_order_the_erase_again_only_if_an_edit_would_help():
    assert EraseObstacle("no", "edit").as_reason("A") == Reason(
        Cause.UNSUPPORTED, "no", "edit; then run `vfio-device-plugin release A --erase`"
    )
    assert EraseObstacle("no").as_reason("A").remedy == remedy_without_our_erase("A")
