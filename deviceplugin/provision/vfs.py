"""Makes and removes VFs. What the PF had before is noted first."""

from msgspec.structs import replace

from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.records import VfCount
from deviceplugin.host import sysfs
from deviceplugin.host.files import attribute, entries, link_name
from deviceplugin.host.machine import Machine
from deviceplugin.host.paths import PCI_DEVICES
from deviceplugin.node.settings import Settings
from deviceplugin.plans.steps import VfChange
from deviceplugin.provision import drivers
from deviceplugin.provision.writes import expect, run, write
from deviceplugin.store import records

_VF_SECONDS = 120
_SCRIPT = "/usr/lib/nvidia/sriov-manage"
_DRIVER_ROOTS = ("", "/run/nvidia/driver")
"""NVIDIA's operator keeps the driver in a container, whose root shows at the second."""


def set_count(settings: Settings, change: VfChange, known: VfCount | None) -> None:
    machine, pf = settings.machine, change.parent
    autoprobe = machine.host(f"{PCI_DEVICES}/{pf}/sriov_drivers_autoprobe")
    note = known or VfCount(sysfs.instance(machine, pf), change.before)
    # Off for the while, or a host driver would claim the new VFs before we do.
    pauses = not change.by_script and attribute(autoprobe) == "1"
    records.note_vf_count(
        settings.store, pf, note := replace(note, unprobed=note.unprobed or pauses)
    )
    if pauses:
        write(autoprobe, "0")
    if change.by_script:
        _run_nvidias_script(machine, change)
    else:
        for count in [0] * bool(change.before) + [change.after] * bool(change.after):
            write(machine.host(f"{PCI_DEVICES}/{pf}/sriov_numvfs"), str(count), _VF_SECONDS)
    if change.giving_back:
        probe(settings, pf, note)
        records.note_vf_count(settings.store, pf, None)


def probe(settings: Settings, pf: str, note: VfCount | None) -> None:
    """Gives the host's drivers the turn that we owe them."""
    if note and note.unprobed:
        write(settings.machine.host(f"{PCI_DEVICES}/{pf}/sriov_drivers_autoprobe"), "1")
        for vf in _vfs(settings.machine, pf):
            if not drivers.driver(settings.machine, vf):
                drivers.probe(settings.machine, vf)
        records.note_vf_count(settings.store, pf, replace(note, unprobed=False))


def _vfs(machine: Machine, pf: str) -> list[str]:
    directory = machine.host(f"{PCI_DEVICES}/{pf}")
    links = (name for name in sorted(entries(directory)) if name.startswith("virtfn"))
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
    run([*script, *arguments], "", f"running {_SCRIPT}", _VF_SECONDS)
    # It can exit with 0 and have made none.
    done = bool(change.after)
    expect(
        lambda: bool(_vfs(machine, change.parent)) == done,
        f"{_SCRIPT} did not change the VFs of {change.parent}",
    )
