"""Moves devices between drivers. The way back is noted first, so a kill loses nothing.

To move one device, we name the new driver in its `driver_override`, unbind it from the old one,
and have the kernel probe it. Before the first move, each device gets a note of where it came from,
marked as unfinished. If a move fails or is interrupted, all that were begun are undone. If the
process is killed instead, the next run finds the unfinished notes, and goes on or goes back.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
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
    read_attribute,
    run,
    uninterrupted,
    write,
)
from deviceplugin.store import history, notes, sightings


class Interrupted(Refused):
    """A signal has stopped the command. Unlike other refusals, this ends the whole round."""

    def __init__(self, *reasons: Reason) -> None:
        if not reasons:
            reasons = (Reason(Cause.IN_USE, "interrupted", "run it again when you are ready"),)
        super().__init__(*reasons)


def carry_out(
    settings: Settings,
    command: str,
    plan: Callable[[HostFacts], Sequence[Move]],
    agreed: Callable[[Sequence[Move]], bool],
) -> bool:
    """Carries out `bind` or `unbind`. Returns False if the plan was not agreed to.

    The plan is made again under the locks, and only the very moves that were agreed to are made.
    """
    before = facts.look(settings)
    moves = plan(before)
    if not agreed(moves):
        return False
    interruptible()

    inventory = before.state.inventory
    moved = [move.device.id for move in moves]
    touched = kinds.units_of(moved, inventory)
    takes = {move.device.id: str(move) for move in moves if move.takes}
    for move in moves:
        # A USB controller that changes its driver takes the devices behind it along.
        behind = [device.id for device in inventory.behind_controller(move.device.id)]
        touched |= kinds.units_of(behind, inventory)
        takes |= dict.fromkeys(behind, str(move))

    with change(settings, touched, command, takes) as now:
        if _essentials(plan(now)) != _essentials(moves):
            raise Refused(CHANGED)
        apply(settings, now, moves)
        sightings.forget_host_uses(settings.store, now.state.inventory, moved)
    return True


def _essentials(moves: Sequence[Move]) -> list[object]:
    """What has to be equal for two plans to be the same.

    Whole devices cannot be compared: what a card shows depends on whether it is awake.
    """
    return [(str(move), move.device.inode, move.override) for move in moves]


def apply(
    settings: Settings, now: HostFacts, moves: Sequence[Move], *, by_prepare: bool = False
) -> None:
    """Makes all of the moves, or after a failure or an interrupt, none."""
    machine, store = settings.machine, settings.store
    moves = _with_drivers_loaded(machine, moves)
    devices = [move.device for move in moves]
    given_back = [move.device for move in moves if move.giving_back]
    ways_back = {
        device.id: _unfinished_note(machine, device, now, by_prepare) for device in devices
    }
    retention.before_rebinding(settings, now, devices, given_back)
    notes.note_bindings(store, ways_back)

    _move_all_or_none(settings, now, moves, ways_back)

    finished: dict[str, Binding | None] = {
        address: replace(note, unfinished=False, link=sysfs.driver_link(machine, address))
        for address, note in ways_back.items()
    }
    for device in given_back:
        finished[device.id] = None  # it needs no way back any more
    notes.note_bindings(store, finished)
    by = BY_PREPARE if by_prepare else settings.user
    for move in moves:
        history.note(store, now.state.inventory, "change", [move.device.id], by, str(move))


def _move_all_or_none(
    settings: Settings, now: HostFacts, moves: Sequence[Move], ways_back: Mapping[str, Binding]
) -> None:
    """Makes the moves. After a failure it rolls back, and raises Refused with how that went."""
    machine = settings.machine
    begun = []
    try:
        for move in moves:
            begun.append(move)
            _move(machine, move)
    except (Refused, KeyboardInterrupt) as error:
        cause = error if isinstance(error, Refused) else Interrupted()
        with uninterrupted() as signals:
            problems = _roll_back(machine, begun, ways_back, cause)
            if not problems:
                _restore_notes(settings, now, ways_back.keys())
        refusal_class = Interrupted if signals else type(cause)
        raise refusal_class(*_reasons_after_roll_back(cause, problems)) from None


def load_driver(machine: Machine, name: str) -> str:
    """Loads a driver or module, and returns the driver's name, which need not be the module's."""
    if os.path.isdir(machine.host(f"{DRIVERS}/{name}")):
        return name
    if command := machine.modprobe(name):
        run(command, f"loading {name}", WRITE_SECONDS)
    return modules.driver_of(machine, name)


def current_driver(machine: Machine, address: str) -> str | None:
    return link_name(machine.host(f"{PCI_DEVICES}/{address}/driver"))


def probe(machine: Machine, address: str) -> None:
    """Has the kernel look for a driver for the device. It heeds `driver_override`."""
    write(machine.host("/sys/bus/pci/drivers_probe"), address)


def _with_drivers_loaded(machine: Machine, moves: Sequence[Move]) -> list[Move]:
    """Loads the drivers that the moves need. A move that names a module gets its driver's name."""
    needed = {move.driver for move in moves if move.driver}
    loaded = {name: load_driver(machine, name) for name in needed}

    def renamed(move: Move) -> Move:
        if not move.driver or move.giving_back:
            return move
        return replace(move, driver=loaded[move.driver], override=loaded[move.driver])

    return [renamed(move) for move in moves]


def _move(machine: Machine, move: Move) -> None:
    """Makes one move, and checks that the device has ended up where it should."""
    address = move.device.id
    card = move.device.parent or address
    override = machine.host(f"{PCI_DEVICES}/{address}/driver_override")
    if move.kernel_chooses or current_driver(machine, address) != move.driver:
        # Also on the way back: another driver, or vfio-pci by its `ids`, could match first.
        assign(card, override, move.driver or "")
        _unbind(machine, address)
        if move.driver or move.kernel_chooses:
            probe(machine, address)
    if not move.kernel_chooses:
        problem = f"{move.driver} did not take {address}"
        expect(lambda: current_driver(machine, address) == move.driver, problem)
    elif old_driver := move.device.driver:
        problem = f"{old_driver} took {address} again, perhaps by its `ids` option"
        expect(lambda: current_driver(machine, address) != old_driver, problem)
    assign(card, override, move.override or "")


def _unbind(machine: Machine, address: str) -> None:
    """Takes the device off its driver, if it has one. NVIDIA's driver is asked for leave first."""
    if not (driver := current_driver(machine, address)):
        return
    unbind_lock = nvidia.gpu_file(machine, address, "unbindLock")
    needs_lock = driver == nvidia.DRIVER and os.path.exists(unbind_lock)
    try:
        if needs_lock:
            _take_unbind_lock(address, unbind_lock)
        write(machine.host(f"{PCI_DEVICES}/{address}/driver/unbind"), address)
        expect(lambda: not current_driver(machine, address), f"{address} did not leave its driver")
    except (Refused, KeyboardInterrupt):
        if needs_lock:
            with suppress(Refused):
                write(unbind_lock, "0")  # or the driver would turn every new client away
        raise


def _take_unbind_lock(address: str, unbind_lock: str) -> None:
    """NVIDIA's driver grants this lock only while no program uses the GPU."""
    write(unbind_lock, "1")
    if read_attribute(address, unbind_lock) != "1":
        problem = f"NVIDIA's driver will not let go of {address}, which a program is using"
        remedy = "stop whatever uses the GPU, such as nvidia-persistenced or a display server"
        raise Refused(Reason(Cause.IN_USE, problem, remedy))


def _roll_back(
    machine: Machine, begun: Sequence[Move], ways_back: Mapping[str, Binding], cause: Refused
) -> list[Reason]:
    """Undoes the moves that were begun, the last one first. Returns what could not be undone."""
    problems: list[Reason] = []
    for move in reversed(begun):
        if isinstance(cause, Hung) and move is begun[-1]:
            # The kernel holds that device's lock, so another write would hang too.
            problem = f"{move.device.id} is left half way"
            remedy = "once the write has ended, run `bind` or `unbind` for it again"
            problems.append(Reason(Cause.IN_USE, problem, remedy))
            continue
        try:
            _move(machine, _reverse_of(move, ways_back[move.device.id]))
        except Refused as refusal:
            problems += refusal.reasons
    return problems


def _reverse_of(move: Move, note: Binding) -> Move:
    """The move that undoes this one. `move.device` is the device as it was before."""
    device = move.device
    if device.vfio:
        return Move(device, device.driver, override=device.driver)
    if move.giving_back:
        return Move(device, device.driver)
    return Move(device, note.driver, override=note.override)


def _restore_notes(settings: Settings, now: HostFacts, addresses: Iterable[str]) -> None:
    """Puts the notes back as they were before the moves that have been rolled back."""
    with suppress(Refused):  # the notes then stay unfinished, for the next run
        restored = {}
        for address in addresses:
            note = now.notes(address).binding
            if note:
                # The roll-back has made a new link, which must not pass for somebody else's bind.
                note = replace(note, link=sysfs.driver_link(settings.machine, address))
            restored[address] = note
        notes.note_bindings(settings.store, restored)


def _reasons_after_roll_back(cause: Refused, problems: Sequence[Reason]) -> list[Reason]:
    """The reasons for the failure, with whether the roll-back has worked."""
    if problems:
        left = [replace(why, problem=f"not rolled back: {why.problem}") for why in problems]
        return [*cause.reasons, *left]
    return [replace(why, problem=f"{why.problem}, so all was rolled back") for why in cause.reasons]


def _unfinished_note(machine: Machine, device: Device, now: HostFacts, by_prepare: bool) -> Binding:
    """The note to store before a device is moved: where it came from."""
    earlier = now.notes(device.id).binding
    if earlier and (device.vfio or not device.driver):  # it no longer shows where it came from
        return replace(earlier, by_prepare=earlier.by_prepare and by_prepare, unfinished=True)
    has_stale_override = "vfio" in (device.override or "")  # left by a bind that failed
    pf_note = now.notes(device.parent).vf_count
    is_unprobed_vf = bool(pf_note and pf_note.unprobed and not device.driver)
    return Binding(
        instance=sysfs.own_instance(machine, device.id),
        driver=None if device.vfio else device.driver,
        override=None if has_stale_override else device.override,
        serial=device.serial or None,
        kernel_chooses=device.vfio or is_unprobed_vf,
        by_prepare=by_prepare,
        unfinished=True,
    )
