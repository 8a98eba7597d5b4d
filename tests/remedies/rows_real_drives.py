"""The remedies for a drive that could not be erased as it is declared, or that udev has opened."""

import re

from tests import usb
from tests.nvme import plug
from tests.remedies import pci, storage
from tests.remedies.storage import reasons, succeeds
from tests.remedies.table import Trouble, commands_in_remedy, doctor, output_of, row
from tests.support import health_becomes, report, start
from tests.tenants import DRIVES, A, declare

_METHODS = "core.retention.erasemethods"
_CHECKS = "doctor.retentionchecks"
_VOLUMES = "core.devices.volumereasons"
_ERASE = "release", A, "--erase"
_SINGLE_PORT = "if no other machine is wired to the drive, write `singlePort: true` in its resource"


def _as_written(remedy):
    """The setting that the remedy says to write."""
    key, value = re.search(r"write `(\w+): (\w+)`", remedy).groups()
    return {key: True if value == "true" else value}


def _foreseen(rig, drives, habits, **settings):
    """A drive under `erase` of which `doctor` warns, and which is erased once it is followed."""
    drive = storage.nvme(rig, drives, reclaimPolicy="erase", **settings)
    vars(drive).update(habits)
    storage.read_serial(rig)

    def follow(remedy):
        declare(rig, reclaimPolicy="erase", **_as_written(remedy))
        assert "could not be erased" not in doctor(rig)()
        succeeds(rig, *_ERASE)
        assert not drive.has_secret

    return Trouble(doctor(rig), follow)


@row(
    f"{_METHODS}._why_shared",
    problem="could not be erased after a tenant: it may share its storage",
    remedy=_SINGLE_PORT,
)
def dual_port_drive_in_an_erase_pool(rig, drives):
    return _foreseen(rig, drives, {"at_other_port": {1}})


@row(
    f"{_METHODS}._remedy_by_method",
    problem="it does not have the method sanitize",
    remedy="write `eraseMethod: format` in its resource",
)
def method_that_the_drive_lacks(rig, drives):
    return _foreseen(rig, drives, {"methods": ["format 1"]}, eraseMethod="sanitize")


@row(
    f"{_METHODS}._remedy_by_method",
    problem="it has room outside its namespaces",
    remedy="to risk that its sanitize hangs, write `eraseMethod: sanitize` in its resource",
)
def model_that_may_hang_and_needs_a_sanitize(rig, drives):
    return _foreseen(rig, drives, {"model": "INTEL SSDPEKNW512G8", "unallocated": 4096})


@row(
    f"{_CHECKS}._erase_would_fail",
    problem="could not be erased after a tenant: it has neither",
    remedy="give it a resource that has no `reclaimPolicy: erase`",
)
def erase_policy_for_a_drive_with_no_method(rig, drives):
    storage.nvme(rig, drives, reclaimPolicy="erase").methods = []
    storage.read_serial(rig)
    return Trouble(doctor(rig), lambda _: declare(rig))


@row(
    f"{_METHODS}.EraseObstacle.as_reason",
    problem=f"{A} could not be erased: it may share its storage",
    remedy=f"{_SINGLE_PORT}; then run `vfio-device-plugin release {A} --erase`",
)
def stored_failure_of_a_dual_port_drive(rig, drives):
    drive = storage.nvme(rig, drives)
    drive.at_other_port = {1}
    output_of(rig, *_ERASE)()

    def follow(remedy):
        declare(rig, **_as_written(remedy))
        commands_in_remedy(rig)(remedy)
        assert not drive.has_secret

    return Trouble(reasons(rig), follow)


@row(
    "provision.erase.wipe._finish_earlier_sanitize",
    problem="an earlier sanitize has failed",
    remedy=f"run `vfio-device-plugin release {A} --erase --method sanitize`",
)
def format_after_a_failed_sanitize(rig, drives):
    storage.nvme(rig, drives, eraseMethod="format").sanitize_status = 3
    output_of(rig, *_ERASE)()
    return Trouble(reasons(rig), commands_in_remedy(rig))


@row(
    f"{_CHECKS}._failed_erases",
    problem="the drive S1 has left with its data",
    remedy="put it back and erase it; or once it has been destroyed, "
    "run `vfio-device-plugin release ... --forget`",
)
def drive_that_is_pulled_after_a_failed_erase(rig, drives):
    storage.nvme(rig, drives).behaviour = "fails"
    output_of(rig, *_ERASE)()
    rig.host.remove(A)
    return Trouble(doctor(rig), commands_in_remedy(rig))


def _with_volumes(disk):
    """The files of a disk that has a RAID array, with an LVM volume on that."""
    return {f"{disk}/holders/md127/holders/dm-3/uevent": ""}


def _deactivate(directory, remedy):
    """Does to the disk's `holders` what the remedy's commands would. A busy volume would stay."""
    for node in re.findall(r"(?:dmsetup remove|mdadm --stop) /dev/([\w-]+)", remedy):
        (volume,) = directory.glob(f"**/holders/{node}")
        for left in sorted(volume.glob("*")):
            left.rmdir() if left.is_dir() else left.unlink()
        volume.rmdir()


_DEACTIVATE = (
    "if the host has only activated a VM's volumes, "
    "run `dmsetup remove /dev/dm-3 && mdadm --stop /dev/md127` on the node"
)
_KEEP_UDEV_OFF = (
    "to keep that from happening again, add the line "
    '`SUBSYSTEM=="block", {}, ENV{{ID_FS_TYPE}}=""` to /etc/udev/rules.d/61-vfio-disks.rules'
)


@row(
    f"{_VOLUMES}.remedy_for_volumes",
    f"{_VOLUMES}.remedy_against_volumes",
    problem="/dev/sda is part of md127",
    remedy=f"{_DEACTIVATE}; " + _KEEP_UDEV_OFF.format(f'KERNELS=="{storage.PORT}"'),
)
def usb_disk_whose_volumes_udev_has_activated(rig, stepped):
    port = storage.PORT
    files = usb.disk_files(port) | _with_volumes(f"{port}:1.0/host0/block/sda")
    serial = '", RUN+="/bin/evil'
    directory = usb.plug(rig.host, port, 5, usb.STICK, serial=serial, kind=8, files=files)
    declare(rig, {"usbPort": port}, retainFor="team-a")
    start(rig, DRIVES, "--rescan-interval=0.2")

    def follow(remedy):
        _deactivate(directory, remedy)
        health_becomes(rig, DRIVES, {port: True})

    return Trouble(doctor(rig), follow)


@row(
    "core.state.hostfacts.HostFacts.why_host_needs",
    problem="/dev/nvme0n1 is part of md127",
    remedy=f"{_DEACTIVATE}, then run `vfio-device-plugin bind {A}`; "
    + _KEEP_UDEV_OFF.format('ATTRS{serial}=="S1"'),
)
def nvme_drive_whose_volumes_udev_has_activated_at_boot(rig, drives, stepped):
    drive = storage.nvme(rig, drives, prepare=True)
    storage.read_serial(rig)
    succeeds(rig, "retain", A, "--for=team-a")
    rig.host.remove(A)
    rig.host.reboot()
    plug(rig.host, A, drive, group=1, port="00:01.0", driver="nvme")
    for name, text in (pci.DISK | _with_volumes("nvme/nvme0/nvme0n1")).items():
        rig.host.write(rig.host.directory(A) / name, text)

    def follow(remedy):
        _deactivate(rig.host.directory(A), remedy)
        commands_in_remedy(rig)(remedy)
        assert report(rig)[A]["retainedFor"] == "team-a"

    return Trouble(doctor(rig), follow)
