"""Makes and removes VFs. What the PF had before is noted first."""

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
from deviceplugin.plans.steps import VfChange
from deviceplugin.plans.vfs import own_note
from deviceplugin.provision import retention
from deviceplugin.provision.prepare import drivers
from deviceplugin.provision.writes import Hung, assign, expect, run, shown, write
from deviceplugin.store import notes

_VF_SECONDS = 120
_SCRIPT = "/usr/lib/nvidia/sriov-manage"
_DRIVER_ROOTS = ("", "/run/nvidia/driver")
"""NVIDIA's operator keeps the driver in a container, whose root shows at the second."""


def set_count(settings: Settings, change: VfChange, now: HostFacts) -> None:
    machine, pf = settings.machine, change.parent
    autoprobe = machine.host(f"{PCI_DEVICES}/{pf}/sriov_drivers_autoprobe")
    known, own = now.notes(pf).vf_count, own_note(now.state.inventory.devices[pf], now)
    retained = retention.retained_vfs(now, now.state.inventory.devices[pf])
    # Off for the while, or a host driver would claim the new VFs before we do.
    pauses = not change.by_script and shown(pf, autoprobe) == "1"
    note = VfCount(
        sysfs.instance(machine, pf),
        known.before if known and (own or known.made is None) else change.before,
        unprobed=pauses or bool(known and known.unprobed),
        kept_off=tuple(sorted({*change.kept_off, *retained, *(known.kept_off if known else ())})),
        unfinished=True,
    )
    first_before = _first_inode(machine, pf)
    notes.note_vf_count(settings.store, pf, note)
    if pauses:
        assign(pf, autoprobe, "0")
    failure = _reach(machine, change)
    first = _first_inode(machine, pf)
    # Another try would only destroy the VFs again, if this one has, and they are still wanted.
    is_costly = first not in (0, first_before) and not change.giving_back
    futile = (change.after, failure.problem, failure.remedy) if failure and is_costly else None
    note = replace(note, made=first, unreachable=futile, unfinished=False)
    notes.note_vf_count(settings.store, pf, note)
    if failure:
        raise Refused(failure)
    if change.giving_back:
        probe(settings, pf, note)
        notes.note_vf_count(settings.store, pf, None)


def _reach(machine: Machine, change: VfChange) -> Reason | None:
    """Why the PF does not have that count now. If a write fails, it gets back what it had."""
    pf, file = change.parent, machine.host(f"{PCI_DEVICES}/{change.parent}/sriov_numvfs")
    try:
        if change.by_script:
            _run_nvidias_script(machine, change)
            return None
        for count in [0] * bool(change.before) + [change.after] * bool(change.after):
            write(file, str(count), _VF_SECONDS)
    except Hung:
        raise
    except Refused as refusal:
        if change.before and not (change.by_script or _vfs(machine, pf)):
            write(file, str(change.before), _VF_SECONDS)
        return refusal.reasons[0]
    if (count := len(_vfs(machine, pf))) == change.after:
        return None
    problem = f"asked for {change.after} VFs, the driver of {pf} makes {count}"
    return Reason(
        Cause.UNSUPPORTED, problem, f"declare {count}, and choose among them by `vfIndex`"
    )


def probe(settings: Settings, pf: str, note: VfCount | None) -> None:
    """Gives the host's drivers the turn that we owe them, and ends an interrupted change."""
    machine = settings.machine
    if not (note and (note.unprobed or note.unfinished)):
        return
    if note.unprobed:
        assign(pf, machine.host(f"{PCI_DEVICES}/{pf}/sriov_drivers_autoprobe"), "1")
        for index, vf in enumerate(_vfs(machine, pf)):
            if index not in note.kept_off and not drivers.driver(machine, vf):
                drivers.probe(machine, vf)
    made = _first_inode(machine, pf) if note.unfinished else note.made
    notes.note_vf_count(
        settings.store, pf, replace(note, made=made, unprobed=False, unfinished=False)
    )


def _first_inode(machine: Machine, pf: str) -> int:
    """The inode of the PF's first VF, or 0 if it has none."""
    vfs = _vfs(machine, pf)
    return os.stat(machine.host(f"{PCI_DEVICES}/{vfs[0]}")).st_ino if vfs else 0


def _vfs(machine: Machine, pf: str) -> list[str]:
    directory = machine.host(f"{PCI_DEVICES}/{pf}")
    links = sorted((n for n in entries(directory) if n.startswith("virtfn")), key=address_order)
    return [vf for link in links if (vf := link_name(f"{directory}/{link}"))]


def _run_nvidias_script(machine: Machine, change: VfChange) -> None:
    """It is licensed with the driver, so it cannot be in our image."""
    arguments = ["-e" if change.after else "-d", change.parent]
    if not (
        script := next(filter(None, (machine.program(r, _SCRIPT) for r in _DRIVER_ROOTS)), None)
    ):
        problem = f"{change.parent} gets its VFs from NVIDIA's script, which is not at {_SCRIPT}"
        remedy = (
            f"install the vGPU host driver, or run `{_SCRIPT} {' '.join(arguments)}` where that is"
        )
        raise Refused(Reason(Cause.UNSUPPORTED, problem, remedy))
    run([*script, *arguments], f"running {_SCRIPT}", _VF_SECONDS)
    # It can exit with 0 and have made none.
    done = bool(change.after)
    expect(
        lambda: bool(_vfs(machine, change.parent)) == done,
        f"{_SCRIPT} did not change the VFs of {change.parent}",
    )
