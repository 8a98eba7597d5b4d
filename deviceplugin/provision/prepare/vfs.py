"""Makes and removes VFs. What the PF had before is noted first.

A PF's count of VFs can only change by way of 0, which destroys all that it has. The kernel then
offers each new VF to the host's drivers at once, unless the PF's `sriov_drivers_autoprobe` is off.
So `set_count` turns that off. A later phase of the round binds the VFs that are meant for pods, and
then `probe` turns it on again, and offers the other VFs to the host's drivers.
"""

import os

from msgspec.structs import replace

from deviceplugin.core.devices.notes import VfCount
from deviceplugin.core.names import address_order
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.host.devices import sysfs
from deviceplugin.host.io.files import entries, link_name
from deviceplugin.host.io.paths import PCI_DEVICES
from deviceplugin.host.machine import Machine
from deviceplugin.look.settings import Settings
from deviceplugin.plans.cardreasons import SRIOV_MANAGE
from deviceplugin.plans.steps import VfChange
from deviceplugin.plans.vfs import own_note
from deviceplugin.provision import retention
from deviceplugin.provision.prepare import drivers
from deviceplugin.provision.writes import Hung, assign, expect, read_attribute, run, write
from deviceplugin.store import notes

_VF_SECONDS = 120
_DRIVER_ROOTS = ("", "/run/nvidia/driver")
"""Where the script may be: on the host, or in the driver's container of NVIDIA's operator."""
_NO_VFS = 0
"""What `_first_vf_inode` gives for a PF without VFs."""


def set_count(settings: Settings, change: VfChange, now: HostFacts) -> None:
    """Gives a PF the planned number of VFs, and keeps its note true before and afterwards."""
    machine, pf = settings.machine, change.parent
    autoprobe = _autoprobe_file(machine, pf)
    pauses_autoprobe = not change.by_script and read_attribute(pf, autoprobe) == "1"
    note = _unfinished_note(machine, change, now, pauses_autoprobe=pauses_autoprobe)
    inode_before = _first_vf_inode(machine, pf)
    notes.note_vf_count(settings.store, pf, note)

    if pauses_autoprobe:
        assign(pf, autoprobe, "0")
    failure = _try_to_set_count(machine, change)

    inode = _first_vf_inode(machine, pf)
    has_new_vfs = inode not in (_NO_VFS, inode_before)
    unreachable = None
    if failure and has_new_vfs and not change.giving_back:
        # Another try would only destroy these VFs again, and they are still wanted.
        unreachable = (change.after, failure.problem, failure.remedy)
    note = replace(note, made=inode, unreachable=unreachable, unfinished=False)
    notes.note_vf_count(settings.store, pf, note)
    if failure:
        raise Refused(failure)
    if change.giving_back:
        probe(settings, pf, note)
        notes.note_vf_count(settings.store, pf, None)


def _unfinished_note(
    machine: Machine, change: VfChange, now: HostFacts, *, pauses_autoprobe: bool
) -> VfCount:
    """The note to store before the change. It carries on whatever an earlier note still means."""
    pf = now.state.inventory.devices[change.parent]
    count_before = change.before
    unprobed = pauses_autoprobe
    kept_off = {*change.kept_off, *retention.retained_vfs(now, pf)}
    if earlier := now.notes(pf.id).vf_count:
        # The way back is the count before our first change, unless others have made VFs since.
        if own_note(pf, now) or earlier.made is None:
            count_before = earlier.before
        unprobed = unprobed or earlier.unprobed
        kept_off.update(earlier.kept_off)
    return VfCount(
        instance=sysfs.own_instance(machine, pf.id),
        before=count_before,
        unprobed=unprobed,
        kept_off=tuple(sorted(kept_off)),
        unfinished=True,
    )


def _try_to_set_count(machine: Machine, change: VfChange) -> Reason | None:
    """Changes the count, and returns the reason if the PF does not have the planned one then.

    If a failed write has left the PF without VFs, it gets back as many as it had.
    """
    pf = change.parent
    numvfs = machine.host(f"{PCI_DEVICES}/{pf}/sriov_numvfs")
    try:
        if change.by_script:
            _run_nvidias_script(machine, change)
            return None
        if change.before:
            write(numvfs, "0", _VF_SECONDS)
        if change.after:
            write(numvfs, str(change.after), _VF_SECONDS)
    except Hung:
        raise
    except Refused as refusal:
        if change.before and not change.by_script and not _vfs(machine, pf):
            write(numvfs, str(change.before), _VF_SECONDS)
        return refusal.reasons[0]
    count = len(_vfs(machine, pf))
    if count == change.after:
        return None
    problem = f"asked for {change.after} VFs, the driver of {pf} makes {count}"
    remedy = f"declare {count}, and choose among them by `vfIndex`"
    return Reason(Cause.UNSUPPORTED, problem, remedy)


def probe(settings: Settings, pf: str, note: VfCount | None) -> None:
    """Offers the driverless VFs to the host's drivers, if we had turned autoprobe off.

    It also marks a change that was interrupted as finished.
    """
    machine = settings.machine
    if not (note and (note.unprobed or note.unfinished)):
        return
    if note.unprobed:
        assign(pf, _autoprobe_file(machine, pf), "1")
        for index, vf in enumerate(_vfs(machine, pf)):
            if index not in note.kept_off and not drivers.current_driver(machine, vf):
                drivers.probe(machine, vf)
    made = _first_vf_inode(machine, pf) if note.unfinished else note.made
    finished = replace(note, made=made, unprobed=False, unfinished=False)
    notes.note_vf_count(settings.store, pf, finished)


def _autoprobe_file(machine: Machine, pf: str) -> str:
    return machine.host(f"{PCI_DEVICES}/{pf}/sriov_drivers_autoprobe")


def _first_vf_inode(machine: Machine, pf: str) -> int:
    """The inode of the PF's first VF. It differs whenever the VFs have been made anew."""
    vfs = _vfs(machine, pf)
    return os.stat(machine.host(f"{PCI_DEVICES}/{vfs[0]}")).st_ino if vfs else _NO_VFS


def _vfs(machine: Machine, pf: str) -> list[str]:
    """The addresses of the VFs that the PF has just now, in the order of their indexes."""
    directory = machine.host(f"{PCI_DEVICES}/{pf}")
    links = [name for name in entries(directory) if name.startswith("virtfn")]
    targets = (link_name(f"{directory}/{link}") for link in sorted(links, key=address_order))
    return [vf for vf in targets if vf]


def _run_nvidias_script(machine: Machine, change: VfChange) -> None:
    """Has `sriov-manage` give a PF on NVIDIA's driver all of its VFs, or none.

    The script is licensed with the driver, so our image has none, and the host's copy is run.
    """
    pf = change.parent
    wants_vfs = change.after > 0
    arguments = ["-e" if wants_vfs else "-d", pf]
    script = _find_nvidias_script(machine)
    if not script:
        problem = f"{pf} gets its VFs from NVIDIA's script, which is not at {SRIOV_MANAGE}"
        by_hand = " ".join([SRIOV_MANAGE, *arguments])
        remedy = f"install the vGPU host driver, or run `{by_hand}` where that is"
        raise Refused(Reason(Cause.UNSUPPORTED, problem, remedy))
    run([*script, *arguments], f"running {SRIOV_MANAGE}", _VF_SECONDS)
    # The script can exit with 0 and have made none.
    problem = f"{SRIOV_MANAGE} did not change the VFs of {pf}"
    expect(lambda: bool(_vfs(machine, pf)) == wants_vfs, problem)


def _find_nvidias_script(machine: Machine) -> list[str] | None:
    """The command that runs the script, if the host has it."""
    for root in _DRIVER_ROOTS:
        if command := machine.program(root, SRIOV_MANAGE):
            return command
    return None
