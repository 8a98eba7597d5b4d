"""Moves devices between drivers. The way back is noted first, so a kill loses nothing."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace

from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.notes import Binding
from deviceplugin.core.holds import BY_PREPARE
from deviceplugin.core.offers import kinds
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.host.devices import modules, nvidia, sysfs
from deviceplugin.host.io.files import link_name
from deviceplugin.host.io.paths import DRIVERS, PCI_DEVICES
from deviceplugin.host.machine import Machine
from deviceplugin.look import facts
from deviceplugin.look.settings import Settings
from deviceplugin.plans.steps import Move
from deviceplugin.provision import retention
from deviceplugin.provision.change import CHANGED, change
from deviceplugin.provision.writes import (
    WRITE_SECONDS,
    Hung,
    assign,
    expect,
    interruptible,
    run,
    shown,
    uninterrupted,
    write,
)
from deviceplugin.store import history, notes, sightings


class Interrupted(Refused):
    def __init__(self, *reasons: Reason) -> None:
        plain = Reason(Cause.IN_USE, "interrupted", "run it again when you are ready")
        super().__init__(*(reasons or [plain]))


def carry_out(
    settings: Settings,
    command: str,
    plan: Callable[[HostFacts], Sequence[Move]],
    agreed: Callable[[Sequence[Move]], bool],
) -> bool:
    """`bind` and `unbind`. Only the very moves that were agreed to are made."""
    if not agreed(moves := plan(before := facts.look(settings))):
        return False
    interruptible()
    touched = kinds.units_of((move.device.id for move in moves), before.state.inventory)
    takes = {m.device.id: str(m) for m in moves if m.takes}
    for move in moves:
        behind = [each.id for each in before.state.inventory.behind_controller(move.device.id)]
        touched |= kinds.units_of(behind, before.state.inventory)
        takes |= dict.fromkeys(behind, str(move))
    with change(settings, touched, command, takes) as now:
        if list(map(_gist, plan(now))) != list(map(_gist, moves)):
            raise Refused(CHANGED)
        apply(settings, now, moves)
        sightings.forget_host_uses(
            settings.store, now.state.inventory, [m.device.id for m in moves]
        )
    return True


def _gist(move: Move) -> object:
    """Whether a card is awake, and so what it shows, can differ from look to look."""
    return str(move), move.device.inode, move.override


def apply(
    settings: Settings, now: HostFacts, moves: Sequence[Move], *, by_prepare: bool = False
) -> None:
    """All of them, or after a failure or an interrupt, none."""
    machine, store = settings.machine, settings.store
    loaded = {each: load_driver(machine, each) for each in {m.driver for m in moves} if each}
    moves = [_with_driver(move, loaded) for move in moves]
    ours = {move.device.id: _note(machine, move.device, now, by_prepare) for move in moves}
    given_back = [move.device for move in moves if move.giving_back]
    retention.before_rebinding(settings, now, [move.device for move in moves], given_back)
    notes.note_bindings(store, ours)
    begun = []
    try:
        for move in moves:
            begun.append(move)
            _move(machine, move)
    except (Refused, KeyboardInterrupt) as error:
        cause = error if isinstance(error, Refused) else Interrupted()
        with uninterrupted() as signals:
            if not (problems := _roll_back(machine, begun, ours, cause)):
                with suppress(Refused):  # the notes then stay unfinished, for the next run
                    notes.note_bindings(store, {i: _as_before(machine, i, now) for i in ours})
        raise (Interrupted if signals else type(cause))(*_outcome(cause, problems)) from None
    done = {
        i: replace(note, unfinished=False, link=sysfs.driver_link(machine, i))
        for i, note in ours.items()
    }
    notes.note_bindings(store, done | {m.device.id: None for m in moves if m.giving_back})
    by = BY_PREPARE if by_prepare else settings.user
    for move in moves:
        history.note(store, now.state.inventory, "change", [move.device.id], by, str(move))


def load_driver(machine: Machine, name: str) -> str:
    """Returns the driver, which need not have the name of its module."""
    if os.path.isdir(machine.host(f"{DRIVERS}/{name}")):
        return name
    if command := machine.modprobe(name):
        run(command, f"loading {name}", WRITE_SECONDS)
    return modules.driver_of(machine, name)


def driver(machine: Machine, address: str) -> str | None:
    return link_name(machine.host(f"{PCI_DEVICES}/{address}/driver"))


def probe(machine: Machine, address: str) -> None:
    write(machine.host("/sys/bus/pci/drivers_probe"), address)


def _with_driver(move: Move, loaded: Mapping[str, str]) -> Move:
    if not move.driver or move.giving_back:
        return move
    return replace(move, driver=loaded[move.driver], override=loaded[move.driver])


def _move(machine: Machine, move: Move) -> None:
    address, card = move.device.id, move.device.parent or move.device.id
    override = machine.host(f"{PCI_DEVICES}/{address}/driver_override")
    if move.kernel_chooses or driver(machine, address) != move.driver:
        # Also on the way back: another driver, or vfio-pci by its `ids`, could match first.
        assign(card, override, move.driver or "")
        _unbind(machine, address)
        if move.driver or move.kernel_chooses:
            probe(machine, address)
    if not move.kernel_chooses:
        expect(
            lambda: driver(machine, address) == move.driver, f"{move.driver} did not take {address}"
        )
    elif left := move.device.driver:
        taken_back = f"{left} took {address} again, perhaps by its `ids` option"
        expect(lambda: driver(machine, address) != left, taken_back)
    assign(card, override, move.override or "")


def _unbind(machine: Machine, address: str) -> None:
    if not (current := driver(machine, address)):
        return
    lock = nvidia.gpu_file(machine, address, "unbindLock")
    locking = current == nvidia.DRIVER and os.path.exists(lock)
    try:
        if locking:
            write(lock, "1")
            if shown(address, lock) != "1":
                problem = f"NVIDIA's driver will not let go of {address}, which a program is using"
                remedy = (
                    "stop whatever uses the GPU, such as nvidia-persistenced or a display server"
                )
                raise Refused(Reason(Cause.IN_USE, problem, remedy))
        write(machine.host(f"{PCI_DEVICES}/{address}/driver/unbind"), address)
        expect(lambda: not driver(machine, address), f"{address} did not leave its driver")
    except (Refused, KeyboardInterrupt):
        if locking:
            with suppress(Refused):
                write(lock, "0")  # or the driver would turn every new client away
        raise


def _roll_back(
    machine: Machine, begun: Sequence[Move], notes: Mapping[str, Binding], cause: Refused
) -> list[Reason]:
    problems: list[Reason] = []
    for move in reversed(begun):
        device, note = move.device, notes[move.device.id]
        try:
            if isinstance(cause, Hung) and move is begun[-1]:
                # The kernel holds that device's lock, so another write would hang too.
                problem = f"{device.id} is left half way"
                remedy = "once the write has ended, run `bind` or `unbind` for it again"
                raise Refused(Reason(Cause.IN_USE, problem, remedy))
            if move.giving_back or device.vfio:
                _move(machine, Move(device, device.driver, device.driver if device.vfio else None))
            else:
                _move(machine, Move(device, note.driver, note.override))
        except Refused as refusal:
            problems += refusal.reasons
    return problems


def _as_before(machine: Machine, address: str, now: HostFacts) -> Binding | None:
    """The note from before a roll-back, whose bind must not pass for somebody else's."""
    note = now.notes(address).binding
    return note and replace(note, link=sysfs.driver_link(machine, address))


def _outcome(error: Refused, problems: Sequence[Reason]) -> list[Reason]:
    if problems:
        return [
            *error.reasons,
            *(replace(p, problem=f"not rolled back: {p.problem}") for p in problems),
        ]
    return [replace(r, problem=f"{r.problem}, so all was rolled back") for r in error.reasons]


def _note(machine: Machine, device: Device, now: HostFacts, by_prepare: bool) -> Binding:
    known = now.notes(device.id).binding
    if known and (device.vfio or not device.driver):  # it no longer shows where it came from
        return replace(known, by_prepare=known.by_prepare and by_prepare, unfinished=True)
    stale = "vfio" in (device.override or "")  # left by a bind that failed
    pf = now.notes(device.parent).vf_count
    return Binding(
        sysfs.instance(machine, device.id),
        None if device.vfio else device.driver,
        None if stale else device.override,
        device.serial or None,
        kernel_chooses=device.vfio or bool(pf and pf.unprobed and not device.driver),
        by_prepare=by_prepare,
        unfinished=True,
    )
