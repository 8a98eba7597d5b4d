"""Moves devices between drivers. The way back is noted first, so a kill loses nothing."""

import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace

from deviceplugin.core.plans import Move
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.records import Binding, Notes
from deviceplugin.host import bindings, modules, nvidia, state, sysfs
from deviceplugin.host.files import attribute, link_name
from deviceplugin.host.paths import DRIVERS, PCI_DEVICES, Paths
from deviceplugin.provision.writes import INTERRUPTS, WRITE_SECONDS, Hung, expect, run, write

_MODPROBE_DIRECTORIES = ("/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib")


class Interrupted(Refused):
    def __init__(self, *reasons: Reason) -> None:
        plain = Reason(Cause.IN_USE, "interrupted", "run it again when you are ready")
        super().__init__(*(reasons or [plain]))


def apply(paths: Paths, moves: Sequence[Move], *, by_prepare: bool = False) -> None:
    """All of them, or after a failure or an interrupt, none."""
    loaded = {each: load_driver(paths, each) for each in {m.driver for m in moves} if each}
    moves = [_with_driver(move, loaded) for move in moves]
    with state.editing(paths, state.Bindings) as before:
        earlier = bindings.notes(paths)
        ours = {move.device.id: _note(paths, move, earlier, by_prepare) for move in moves}
        state.save(paths, state.Bindings({**earlier.bindings, **ours}))
        begun = []
        try:
            for move in moves:
                begun.append(move)
                _move(paths, move)
        except (Refused, KeyboardInterrupt) as error:
            cause = error if isinstance(error, Refused) else Interrupted()
            if not (problems := _roll_back(paths, begun, ours, cause)):
                state.save(paths, before)
            raise type(cause)(*_outcome(cause, problems)) from None
        returned = {move.device.id for move in moves if move.giving_back}
        done = {**earlier.bindings, **{i: replace(n, unfinished=False) for i, n in ours.items()}}
        state.save(paths, state.Bindings({i: n for i, n in done.items() if i not in returned}))


def load_driver(paths: Paths, name: str) -> str:
    """Returns the driver, which need not have the name of its module."""
    if os.path.isdir(paths.host(f"{DRIVERS}/{name}")):
        return name
    if not paths.simulated:
        # In a pod, only the host's PID 1 leads to the host's options for the module.
        root = "/proc/1/root" if paths.host_root == "/" else paths.host_root
        directories = (f"{root}{each}/modprobe.d" for each in _MODPROBE_DIRECTORIES)
        options = [f"--config={each}" for each in directories if os.path.isdir(each)]
        command = ["modprobe", "-d", paths.host_root, *options, "--", name]
        run(command, "", f"loading {name}", WRITE_SECONDS)
    return modules.driver_of(paths, name)


def driver(paths: Paths, address: str) -> str | None:
    return link_name(paths.host(f"{PCI_DEVICES}/{address}/driver"))


def probe(paths: Paths, address: str) -> None:
    write(paths.host("/sys/bus/pci/drivers_probe"), address)


def _with_driver(move: Move, loaded: Mapping[str, str]) -> Move:
    if not move.driver or move.giving_back:
        return move
    return replace(move, driver=loaded[move.driver], override=loaded[move.driver])


def _move(paths: Paths, move: Move) -> None:
    address = move.device.id
    override = paths.host(f"{PCI_DEVICES}/{address}/driver_override")
    if move.kernel_chooses or driver(paths, address) != move.driver:
        # Also on the way back: another driver, or vfio-pci by its `ids`, could match first.
        write(override, move.driver or "")
        _unbind(paths, address)
        if move.driver or move.kernel_chooses:
            probe(paths, address)
    if not move.kernel_chooses:
        expect(
            lambda: driver(paths, address) == move.driver, f"{move.driver} did not take {address}"
        )
    elif left := move.device.driver:
        taken_back = f"{left} took {address} again, perhaps by its `ids` option"
        expect(lambda: driver(paths, address) != left, taken_back)
    write(override, move.override or "")


def _unbind(paths: Paths, address: str) -> None:
    if not (current := driver(paths, address)):
        return
    lock = nvidia.gpu_file(paths, address, "unbindLock")
    locking = current == nvidia.DRIVER and os.path.exists(lock)
    try:
        if locking:
            write(lock, "1")
            if attribute(lock) != "1":
                problem = f"NVIDIA's driver will not let go of {address}, which a program is using"
                remedy = (
                    "stop whatever uses the GPU, such as nvidia-persistenced or a display server"
                )
                raise Refused(Reason(Cause.IN_USE, problem, remedy))
        write(paths.host(f"{PCI_DEVICES}/{address}/driver/unbind"), address)
        expect(lambda: not driver(paths, address), f"{address} did not leave its driver")
    except (Refused, KeyboardInterrupt):
        if locking:
            with suppress(Refused):
                write(lock, "0")  # or the driver would turn every new client away
        raise


def _roll_back(
    paths: Paths, begun: Sequence[Move], notes: Mapping[str, Binding], cause: Refused
) -> list[Reason]:
    problems: list[Reason] = []
    signal.pthread_sigmask(signal.SIG_BLOCK, INTERRUPTS)
    try:
        for move in reversed(begun):
            device, note = move.device, notes[move.device.id]
            try:
                if isinstance(cause, Hung) and move is begun[-1]:
                    # The kernel holds that device's lock, so another write would hang too.
                    problem = f"{device.id} is left half way"
                    remedy = "once the write has ended, run `bind` or `unbind` for it again"
                    raise Refused(Reason(Cause.IN_USE, problem, remedy))
                if move.giving_back or device.vfio:
                    _move(
                        paths, Move(device, device.driver, device.driver if device.vfio else None)
                    )
                else:
                    _move(paths, Move(device, note.driver, note.override))
            except Refused as refusal:
                problems += refusal.reasons
    finally:
        while signal.sigtimedwait(INTERRUPTS, 0):
            pass  # an impatient second Ctrl-C must not cut the report short
        signal.pthread_sigmask(signal.SIG_UNBLOCK, INTERRUPTS)
    return problems


def _outcome(error: Refused, problems: Sequence[Reason]) -> list[Reason]:
    if problems:
        return [
            *error.reasons,
            *(replace(p, problem=f"not rolled back: {p.problem}") for p in problems),
        ]
    return [replace(r, problem=f"{r.problem}, so all was rolled back") for r in error.reasons]


def _note(paths: Paths, move: Move, earlier: Notes, by_prepare: bool) -> Binding:
    device, known = move.device, earlier.bindings.get(move.device.id)
    if known and (device.vfio or not device.driver):  # it no longer shows where it came from
        return replace(known, by_prepare=known.by_prepare and by_prepare, unfinished=True)
    stale = "vfio" in (device.override or "")  # left by a bind that failed
    pf = earlier.vf_counts.get(device.parent or "")
    return Binding(
        bindings.instance(paths, device.id),
        None if device.vfio else device.driver,
        None if stale else device.override,
        sysfs.serial_of(paths.host(f"{PCI_DEVICES}/{device.id}")),
        kernel_chooses=device.vfio or bool(pf and pf.unprobed and not device.driver),
        by_prepare=by_prepare,
        unfinished=True,
    )
