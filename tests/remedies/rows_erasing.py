"""The remedies for an erase that does not begin, does not end, or fails."""

import subprocess

from deviceplugin.sim.rig import COMMAND, until
from tests.nvme import BAR0
from tests.remedies import storage
from tests.remedies.storage import gate, reasons, run_quoted, served, succeeds
from tests.remedies.table import Trouble, commands_in_remedy, doctor, output_of, row
from tests.support import report
from tests.tenants import A, declare

_WORDS = "core.retention.retentionreasons"
_CHECKS = "doctor.retentionchecks"
_ERASE = "release", A, "--erase"
_RUN_ERASE = f"run `vfio-device-plugin release {A} --erase`"


def _lent(rig, drives):
    """A drive under `erase` that a pod has. Returns the drive, the tenants and that pod."""
    drive = storage.nvme(rig, drives, reclaimPolicy="erase", prepare=True)
    storage.read_serial(rig)
    succeeds(rig, "release", A, "--keep-data")
    tenants = served(rig)
    return drive, tenants, tenants.run("team-a")


def _due(rig, drives):
    """A drive whose borrower has ended, while no eraser runs. Returns it and the tenants."""
    drive, tenants, pod = _lent(rig, drives)
    tenants.end(pod)
    until(lambda: "is being erased" in reasons(rig)())
    return drive, tenants


def _then_blank(follow, drive, tenants):
    """A `follow` after which the next tenant has to get the drive, and find nothing on it."""

    def follow_and_check(remedy):
        follow(remedy)
        tenants.visit("team-b")
        assert not drive.has_secret

    return follow_and_check


@row(
    f"{_CHECKS}._no_eraser",
    problem="`prepare --watch` is not running",
    remedy="set `prepare.watch: true` in the chart",
)
def erase_policy_with_no_eraser(rig, drives, watch):
    drive, tenants = _due(rig, drives)
    return Trouble(doctor(rig), _then_blank(lambda _: watch(), drive, tenants))


@row(
    f"{_WORDS}._being_erased",
    problem=f"{A} is being erased",
    remedy=f"it is free when that has ended; if nothing works on it, {_RUN_ERASE}",
)
def erase_that_nothing_begins(rig, drives):
    drive, _ = _due(rig, drives)

    def follow(remedy):
        commands_in_remedy(rig)(remedy)
        assert not drive.has_secret

    return Trouble(reasons(rig), follow)


@row(
    f"{_WORDS}.to_be_erased",
    problem=f"{A} is being erased",
    remedy="it is free when that has ended",
)
def pod_that_waits_for_a_lent_drive(rig, drives, watch):
    drive, tenants, borrower = _lent(rig, drives)
    watch()
    rig.kubelet.delete(borrower)
    tenants.admit("team-b")

    def follow(_):
        rig.host.end_pod(borrower)
        rig.plugin(storage.DRIVES).pre_start([A])
        assert not drive.has_secret

    return Trouble(gate(rig), follow)


@row(
    "provision.erase.eraser._as_reasons",
    f"{_WORDS}._being_erased",
    problem=f"{A} cannot be erased yet: the erase cannot begin",
    remedy="correct that, and it is tried again by itself",
)
def drive_that_the_eraser_cannot_open(rig, drives, watch):
    drive, tenants = _due(rig, drives)
    registers = rig.host.directory(A) / "registers"
    registers.rename(aside := rig.directory / "registers")
    registers.mkdir()
    watch("--rescan-interval=0.5")

    def mend(_):
        registers.rmdir()
        aside.rename(registers)

    return Trouble(reasons(rig), _then_blank(mend, drive, tenants))


@row(f"{_CHECKS}._erase_cut_short", problem=f"the erase of {A} was cut short", remedy=_RUN_ERASE)
def erase_whose_command_was_killed(rig, drives):
    drive = storage.nvme(rig, drives)
    drive.may_finish.clear()
    with subprocess.Popen([*COMMAND, *_ERASE, "-y"], env=rig.environment) as erasing:
        try:
            until(lambda: drive.erases)
            assert "cut short" not in doctor(rig)()
        finally:
            erasing.kill()
    drive.may_finish.set()

    def follow(remedy):
        commands_in_remedy(rig)(remedy)
        assert report(rig)[A]["healthy"]

    return Trouble(doctor(rig), follow)


@row(
    f"{_WORDS}.remedy_to_erase_again",
    problem=f"{A} could not be erased",
    remedy=f"to try again, {_RUN_ERASE}; if that fails too, switch the node off and on first, "
    "or else replace the drive, which may still have its data",
)
def erase_that_has_failed_once(rig, drives):
    drive = storage.nvme(rig, drives)
    tenants = served(rig)
    drive.behaviour = "fails"
    output_of(rig, *_ERASE)()
    drive.behaviour = None
    return Trouble(reasons(rig), _then_blank(commands_in_remedy(rig), drive, tenants))


@row(
    f"{_WORDS}.on_hold",
    problem=f"{A} could not be erased: it has neither",
    remedy="; run ... erase it from a VM there, ... --keep-data`",
)
def drive_that_has_no_method_of_erasing(rig, drives):
    drive = storage.nvme(rig, drives)
    drive.methods = []
    tenants = served(rig)
    assert "erase it from a VM there" in output_of(rig, *_ERASE)()

    def erase_from_a_vm(remedy):
        run_quoted(rig, remedy, "retain", "operators")
        vm = tenants.run("operators")
        drive.namespaces[1].clear()
        tenants.end(vm)
        run_quoted(rig, remedy, "--keep-data")

    return Trouble(reasons(rig), _then_blank(erase_from_a_vm, drive, tenants))


@row(
    "provision.vfio.nvme._misbehaves",
    problem="the drive does not answer",
    remedy="try again; if that fails too, switch the node off and on, or else replace the drive",
)
def drive_that_is_mute_until_it_loses_power(rig, drives):
    drive = storage.nvme(rig, drives)
    drive.memory[BAR0 : BAR0 + 8] = b"\xff" * 8

    def follow(_):
        assert "does not answer" in output_of(rig, *_ERASE)()
        rig.host.reboot()
        drive.attach(rig.host.directory(A))
        succeeds(rig, *_ERASE)
        assert not drive.has_secret

    return Trouble(output_of(rig, *_ERASE), follow)


@row(
    "provision.erase.attempt.EraseAttempt._check_serial",
    problem="it is another drive than the one that was to be erased",
    remedy=f"run `vfio-device-plugin selftest {A}`, which shows its serial, "
    "and ask anew only if you mean that drive",
)
def drive_that_is_not_the_one_that_was_shown(rig, drives):
    drive = storage.nvme(rig, drives)
    storage.read_serial(rig)
    drive.serial = "S2"

    def follow(_):
        assert "(S2)" in output_of(rig, "selftest", A)() and drive.has_secret
        assert "(S2" in output_of(rig, *_ERASE)() and not drive.has_secret

    return Trouble(output_of(rig, *_ERASE), follow)


@row(
    f"{_CHECKS}._never_erasable",
    problem=f"is to be erased, but {A} has no serial",
    remedy="take `reclaimPolicy: erase` out",
)
def erase_policy_for_a_drive_with_no_serial(rig, drives):
    storage.nvme(rig, drives, serial="", reclaimPolicy="erase")
    storage.read_serial(rig)
    return Trouble(doctor(rig), lambda _: declare(rig))


@row(
    "config.retention.warnings",
    problem="selects no NVMe drive, and we can erase nothing else",
    remedy="take `reclaimPolicy: erase` out, or give that selector its own resource",
)
def erase_policy_for_sata_controllers(rig):
    declare(rig, {"class": "0106"}, reclaimPolicy="erase")
    return Trouble(output_of(rig, "validate"), lambda _: declare(rig, {"class": "0106"}))
