"""The remedies for a `retain` or a `release` that is refused."""

import json
import subprocess

from deviceplugin.core.retention.retentionreasons import why_not_erasable
from deviceplugin.look import facts
from deviceplugin.look.settings import Settings
from deviceplugin.sim.rig import COMMAND
from tests.nvme import plug
from tests.remedies import storage
from tests.remedies.storage import run_quoted, served, succeeds
from tests.remedies.table import Trouble, command, commands_in_remedy, output_of, row
from tests.remedies.vfiokernel import VfioKernel
from tests.support import config, machine_of, report, resource, store_of
from tests.tenants import DRIVES, A, B

_WORDS = "core.retention.retentionreasons"
_ERASE = "release", A, "--erase"


@row(
    f"{_WORDS}.why_not_erasable",
    problem=f"{A} is not on VFIO",
    remedy=f"run `vfio-device-plugin bind {A}`",
)
def erase_of_a_drive_on_its_host_driver(rig, drives, stepped):
    drive = storage.nvme(rig, drives, driver="nvme")

    def follow(remedy):
        commands_in_remedy(rig)(remedy)
        succeeds(rig, *_ERASE)
        assert not drive.has_secret

    return Trouble(output_of(rig, *_ERASE), follow)


@row(
    f"{_WORDS}.why_not_erasable",
    problem=f"{A} has VFs",
    remedy=f'put `"{A}": 0` under `prepare.vfs`, '
    "and run `vfio-device-plugin prepare` to remove them",
)
def erase_of_a_drive_with_vfs(rig, drives, stepped):
    drive = storage.nvme(rig, drives, driver="nvme")
    for name, value in {"sriov_totalvfs": 4, "sriov_drivers_autoprobe": 1}.items():
        rig.host.set(A, name, value)

    def declare_vfs(count):
        rig.configure(config(resource(DRIVES, {"parent": A}, prepare={"vfs": {A: count}})))

    declare_vfs(2)
    succeeds(rig, "prepare")
    succeeds(rig, "retain", stepped.vfs(A)[0], "--for=team-a")

    def follow(remedy):
        declare_vfs(0)
        commands_in_remedy(rig)(remedy)
        commands_in_remedy(rig)(output_of(rig, *_ERASE)())  # its next remedy is `bind`
        succeeds(rig, *_ERASE)
        assert not drive.has_secret

    return Trouble(output_of(rig, *_ERASE), follow)


@row(
    f"{_WORDS}.why_not_erasable",
    problem=f"{A} has shown no serial",
    remedy=f"run `vfio-device-plugin selftest {A}`",
)
def erase_of_a_drive_whose_serial_is_unread(rig, drives, monkeypatch):
    """Asks `why_not_erasable` itself, about the drive as the node reads it.

    `release` reads the serial first, and `kubectl vfio` checks the report first. So only a request
    or an erase that is overtaken by a reboot meets this reason.
    """
    drive = storage.nvme(rig, drives)
    VfioKernel(rig.host, monkeypatch)
    settings = Settings(machine_of(rig.host.root), store_of(rig), None, rig.node_name)

    def look():
        return str(why_not_erasable(facts.devices(settings).devices[A]))

    def follow(remedy):
        commands_in_remedy(rig)(remedy)
        assert look() == "None" and drive.has_secret

    return Trouble(look, follow)


@row(
    f"{_WORDS}.remedy_without_our_erase",
    problem=f"{A} is no NVMe drive",
    remedy=f"run `vfio-device-plugin retain {A} --for NAMESPACE` for a namespace that may read its "
    "data, erase it from a VM there, stop that VM, and then "
    f"run `vfio-device-plugin release {A} --keep-data`",
)
def erase_of_a_storage_controller(rig):
    storage.hba(rig)
    tenants = served(rig)

    def look():
        is_free = report(rig, "status")[A]["dataState"] == "free"
        return "it is free" if is_free else output_of(rig, *_ERASE)()

    def follow(remedy):
        run_quoted(rig, remedy, "retain", "operators")
        tenants.visit("operators")
        run_quoted(rig, remedy, "--keep-data")

    return Trouble(look, follow)


@row(
    f"{_WORDS}.used_by_the_host",
    problem=f"the host uses {A}, so it would not stay free",
    remedy="end that use on the host, and run this again",
)
def release_of_a_mounted_drive(rig, drives, stepped):
    storage.nvme(rig, drives, driver="nvme")
    rig.host.set(A, "nvme/nvme0/nvme0n1/dev", "259:0")
    rig.host.set(A, "nvme/nvme0/nvme0n1/size", 100)
    rig.host.write("proc/1/mountinfo", "30 1 259:0 / /mnt rw - ext4 /dev/nvme0n1 rw")

    def follow(_):
        rig.host.write("proc/1/mountinfo", "")
        succeeds(rig, "release", A, "--keep-data")

    return Trouble(output_of(rig, "release", A, "--keep-data"), follow)


def _retain_and_pull(rig, drives, *addresses):
    """Plugs in drives that all have the serial S1, retains them, and takes them out again."""
    for group, address in enumerate(addresses, 1):
        plug(rig.host, address, drives("S1"), group=group, driver="nvme")
    for address in addresses:
        succeeds(rig, "retain", address, "--for=team-a")
    for address in addresses:
        rig.host.remove(address)


def _absent_records(rig):
    return json.loads(command(rig, "status", "-o", "json").stdout)["records"]


def _forgetting(rig, typed, corrected):
    """The trouble of `release --forget` with `typed`. `corrected` finds the remedy's name."""
    before = len(_absent_records(rig))

    def look():
        is_dropped = len(_absent_records(rig)) == before - 1
        return "it is dropped" if is_dropped else output_of(rig, "release", typed, "--forget")()

    return Trouble(look, lambda remedy: succeeds(rig, "release", corrected(remedy), "--forget"))


@row(
    f"{_WORDS}.not_absent",
    problem="no absent device has the serial or the record S7",
    remedy="`status` lists the absent ones; for a device that is there, use `retain` or `release`",
)
def mistyped_serial_of_an_absent_drive(rig, drives):
    _retain_and_pull(rig, drives, A)
    return _forgetting(rig, "S7", lambda _: _absent_records(rig)[0]["serial"])


@row(
    f"{_WORDS}.several_absent",
    problem="several absent devices have the serial S1",
    remedy="name one of their records: ...,",
)
def serial_of_two_absent_drives(rig, drives):
    _retain_and_pull(rig, drives, A, B)
    return _forgetting(rig, "S1", lambda remedy: remedy.split()[-1].removesuffix(","))


@row(
    "core.reasons.changed_since",
    problem=f"{A} has changed since this was asked for",
    remedy="look at it again, and ask anew",
)
def order_that_another_has_overtaken(rig):
    storage.hba(rig)
    order = "retain", A, "--for=team-a"
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*COMMAND, *order], env=rig.environment, text=True, **pipes) as asking:
        assert "goes to team-a" in asking.stdout.readline()
        succeeds(rig, "retain", A, "--for=team-b")
        _, said = asking.communicate("y\n")

    def follow(_):
        nonlocal said
        said = output_of(rig, *order)()
        assert "retained for team-b" in said and report(rig)[A]["retainedFor"] == "team-a"

    return Trouble(lambda: said, follow)
