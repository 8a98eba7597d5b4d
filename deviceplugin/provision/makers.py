"""Makes and removes VFs, mediated devices and vGPU profiles. What is ours is noted first."""

import itertools
import os
from collections.abc import Iterator

from msgspec.structs import replace

from deviceplugin.config.scalars import MAX_VFS
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.records import Note, VfCount
from deviceplugin.host import bindings, mdevs, nvidia, state
from deviceplugin.host.files import attribute, entries, link_name
from deviceplugin.host.paths import MDEV_DEVICES, PCI_DEVICES, Paths
from deviceplugin.provision import rebind
from deviceplugin.provision.creation import mdev_uuid
from deviceplugin.provision.steps import Making, Removal, VfChange
from deviceplugin.provision.writes import expect, run, write

_VF_SECONDS = 120
_SCRIPT = "/usr/lib/nvidia/sriov-manage"
_DRIVER_ROOTS = ("", "/run/nvidia/driver")
"""NVIDIA's operator keeps the driver in a container, whose root shows at the second."""


def record(paths: Paths, **changes: object) -> None:
    """Writes only on a change."""
    if (wanted := replace(stored := state.load(paths, state.Prepared), **changes)) != stored:
        state.save(paths, wanted)


def set_vfs(paths: Paths, change: VfChange) -> None:
    pf, noted = change.parent, bindings.notes(paths).vf_counts
    autoprobe = paths.host(f"{PCI_DEVICES}/{pf}/sriov_drivers_autoprobe")
    note = noted.get(pf) or VfCount(bindings.instance(paths, pf), change.before)
    # Off for the while, or a host driver would claim the new VFs before we do.
    pauses = not change.by_script and attribute(autoprobe) == "1"
    record(paths, vf_counts={**noted, pf: replace(note, unprobed=note.unprobed or pauses)})
    if change.by_script:
        _run_nvidias_script(paths, change)
        return
    if pauses:
        write(autoprobe, "0")
    for count in [0] * bool(change.before) + [change.after] * bool(change.after):
        write(paths.host(f"{PCI_DEVICES}/{pf}/sriov_numvfs"), str(count), _VF_SECONDS)


def probe_vfs(paths: Paths, pf: str) -> None:
    write(paths.host(f"{PCI_DEVICES}/{pf}/sriov_drivers_autoprobe"), "1")
    for vf in _vfs(paths, pf):
        if not rebind.driver(paths, vf):
            rebind.probe(paths, vf)
    noted = bindings.notes(paths).vf_counts
    record(
        paths, vf_counts={i: replace(n, unprobed=n.unprobed and i != pf) for i, n in noted.items()}
    )


def forget_vfs(paths: Paths, pf: str) -> None:
    noted = bindings.notes(paths).vf_counts
    if noted[pf].unprobed:
        probe_vfs(paths, pf)
    record(paths, vf_counts={i: note for i, note in noted.items() if i != pf})


def _vfs(paths: Paths, pf: str) -> list[str]:
    directory = paths.host(f"{PCI_DEVICES}/{pf}")
    links = (name for name in sorted(entries(directory)) if name.startswith("virtfn"))
    return [vf for link in links if (vf := link_name(f"{directory}/{link}"))]


def _run_nvidias_script(paths: Paths, change: VfChange) -> None:
    """It is licensed with the driver, so it cannot be in our image."""
    arguments = [_SCRIPT, "-e" if change.after else "-d", change.parent]
    top = paths.host("") if paths.simulated else "/proc/1/root"
    roots = [root for root in _DRIVER_ROOTS if os.access(top + root + _SCRIPT, os.X_OK)]
    if not roots:
        problem = f"{change.parent} gets its VFs from NVIDIA's script, which is not at {_SCRIPT}"
        remedy = f"install the vGPU host driver, or run `{' '.join(arguments)}` where that is"
        raise Refused(Reason(Cause.UNSUPPORTED, problem, remedy))
    if paths.simulated:
        command = [top + roots[0] + _SCRIPT, *arguments[1:]]
    else:
        command = ["nsenter", "--target=1", "--mount", "chroot", roots[0] or "/", *arguments]
    run(command, "", f"running {_SCRIPT}", _VF_SECONDS)
    # It can exit with 0 and have made none.
    done = bool(change.after)
    expect(
        lambda: bool(_vfs(paths, change.parent)) == done,
        f"{_SCRIPT} did not change the VFs of {change.parent}",
    )


def remove(paths: Paths, removal: Removal) -> None:
    for device in removal.devices:
        if device.mdev:
            directory = paths.host(f"{MDEV_DEVICES}/{device.id}")
            write(f"{directory}/remove", "1")
            _expect_mdev(paths, device.id, exists=False)
        else:
            _set_profile(paths, device.id, 0)
            noted = bindings.notes(paths).profiles
            record(paths, profiles={i: note for i, note in noted.items() if i != device.id})


def make(paths: Paths, making: Making) -> None:
    """The room is read again after each one, since a card's types draw on one pool."""
    made = _profiles(paths, making) if making.profile else _mdevs(paths, making)
    for _ in itertools.islice(made, making.count):
        pass


def _mdevs(paths: Paths, making: Making) -> Iterator[None]:
    kind = making.mdev_type or ""
    for parent in making.parents:
        for index in range(MAX_VFS):
            if not mdevs.available(paths, parent, kind):
                break
            uuid = mdev_uuid(parent, kind, index)
            if not os.path.lexists(paths.host(f"{MDEV_DEVICES}/{uuid}")):
                write(f"{mdevs.types_directory(paths, parent)}/{kind}/create", uuid)
                _expect_mdev(paths, uuid, exists=True)
                yield


def _profiles(paths: Paths, making: Making) -> Iterator[None]:
    assert making.profile
    number, name = making.profile
    for vf in making.parents:
        if number in nvidia.creatable(paths, vf):
            record(
                paths,
                profiles={**bindings.notes(paths).profiles, vf: Note(bindings.instance(paths, vf))},
                vgpu_names={**bindings.prepared(paths).vgpu_names, number: name},
            )
            _set_profile(paths, vf, number)
            yield


def _expect_mdev(paths: Paths, uuid: str, *, exists: bool) -> None:
    link = paths.host(f"{MDEV_DEVICES}/{uuid}")
    expect(
        lambda: os.path.lexists(link) == exists, f"{uuid} did not {'appear' if exists else 'go'}"
    )


def _set_profile(paths: Paths, vf: str, number: int) -> None:
    file = paths.host(f"{PCI_DEVICES}/{vf}/nvidia/current_vgpu_type")
    write(file, str(number))
    expect(lambda: attribute(file) == str(number), f"{vf} did not take the vGPU type {number}")
