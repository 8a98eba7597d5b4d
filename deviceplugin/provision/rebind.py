"""Every write to sysfs is in this module."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence

from deviceplugin.core.plans import Move
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.host import bindings, state, sysfs
from deviceplugin.host.files import attribute, entries, integer, link_name
from deviceplugin.host.paths import DRIVERS, PCI_DEVICES, Paths
from deviceplugin.provision.preparation import VfChange

_WRITE_SECONDS = 15
_VF_SECONDS = 120
_PROBE_SECONDS = 3
_INTERRUPTS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


class _Hung(Refused):
    pass


def interruptible() -> None:
    """So that any polite way of stopping us rolls back, as Ctrl-C does."""
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) != signal.SIG_IGN:  # under `nohup` we are meant to go on
            signal.signal(number, signal.default_int_handler)


def apply(paths: Paths, moves: Sequence[Move]) -> None:
    """All of them, or after a failure or an interrupt, none."""
    for driver in {move.driver for move in moves if move.driver}:
        load_driver(paths, driver)
    with state.editing(paths, state.Bindings) as before:
        notes = bindings.current(paths)
        # Noted first, so that `unbind` knows the way back even if we are killed.
        notes |= {move.device.id: _note(paths, move) for move in moves if not move.giving_back}
        state.save(paths, state.Bindings(notes))
        begun = []
        try:
            for move in moves:
                begun.append(move)
                _move(paths, move)
        except (Refused, KeyboardInterrupt) as error:
            problems = _roll_back(paths, begun, error)
            if not problems:
                state.save(paths, before)
            raise Refused(*_outcome(error, problems)) from None
        returned = {move.device.id for move in moves if move.giving_back}
        state.save(
            paths, state.Bindings({i: note for i, note in notes.items() if i not in returned})
        )


def load_driver(paths: Paths, driver: str) -> None:
    if not (paths.simulated or os.path.isdir(paths.host(f"{DRIVERS}/{driver}"))):
        _run(
            ["modprobe", "-d", paths.host_root, "--", driver],
            "",
            f"loading {driver}",
            _WRITE_SECONDS,
        )


def set_vfs(paths: Paths, change: VfChange) -> list[str]:
    """Returns the new VFs that the host's drivers would have been offered, and were not yet."""
    directory = _directory(paths, change.parent)
    total = integer(attribute(f"{directory}/sriov_totalvfs")) or 0
    if change.after > total:
        problem = f"{change.parent} can have at most {total} VFs, not {change.after}"
        raise Refused(
            Reason(Cause.UNSUPPORTED, problem, "lower the count, or enable SR-IOV in the firmware")
        )
    autoprobe = f"{directory}/sriov_drivers_autoprobe"
    probes = attribute(autoprobe) == "1"
    try:
        if probes:
            _write(autoprobe, "0")  # or a host driver would claim them before we do
        for count in [0] * bool(change.before) + [change.after] * bool(change.after):
            _write(f"{directory}/sriov_numvfs", str(count), _VF_SECONDS)
    finally:
        if probes:
            _write(autoprobe, "1")
    links = (name for name in entries(directory) if probes and name.startswith("virtfn"))
    return [vf for link in links if (vf := link_name(f"{directory}/{link}"))]


def probe_unbound(paths: Paths, addresses: Iterable[str]) -> None:
    for address in addresses:
        if not _driver(paths, address):
            _write(paths.host("/sys/bus/pci/drivers_probe"), address)


def _move(paths: Paths, move: Move) -> None:
    address, directory = move.device.id, _directory(paths, move.device.id)
    override = f"{directory}/driver_override"
    if move.kernel_chooses or _driver(paths, address) != move.driver:
        # Also on the way back: another driver, or vfio-pci by its `ids`, could match first.
        _write(override, move.driver or "")
        if _driver(paths, address):
            _write(f"{directory}/driver/unbind", address)
            _await(lambda: not _driver(paths, address), f"{address} did not leave its driver")
        if move.driver or move.kernel_chooses:
            _write(paths.host("/sys/bus/pci/drivers_probe"), address)
    if move.kernel_chooses:
        taken_back = f"{move.device.driver} took {address} again, perhaps by its `ids` option"
        _await(lambda: _driver(paths, address) != move.device.driver, taken_back)
    else:
        _await(
            lambda: _driver(paths, address) == move.driver, f"{move.driver} did not take {address}"
        )
    _write(override, move.override or "")


def _roll_back(paths: Paths, begun: Sequence[Move], cause: BaseException) -> list[Reason]:
    problems: list[Reason] = []
    signal.pthread_sigmask(signal.SIG_BLOCK, _INTERRUPTS)
    try:
        for move in reversed(begun):
            try:
                if isinstance(cause, _Hung) and move is begun[-1]:
                    # The kernel holds that device's lock, so another write would hang too.
                    problem = f"{move.device.id} is left half way"
                    remedy = "once the write has ended, run `bind` or `unbind` for it again"
                    raise Refused(Reason(Cause.IN_USE, problem, remedy))
                _move(paths, Move(move.device, move.device.driver, move.device.override))
            except Refused as refusal:
                problems += refusal.reasons
    finally:
        while signal.sigtimedwait(_INTERRUPTS, 0):
            pass  # an impatient second Ctrl-C must not cut the report short
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _INTERRUPTS)
    return problems


def _outcome(error: BaseException, problems: Sequence[Reason]) -> list[Reason]:
    if isinstance(error, KeyboardInterrupt):
        error = Refused(Reason(Cause.IN_USE, "interrupted", "run it again when you are ready"))
    assert isinstance(error, Refused)
    if problems:
        return [
            *error.reasons,
            *(Reason(p.cause, f"not rolled back: {p.problem}", p.remedy) for p in problems),
        ]
    return [
        Reason(r.cause, f"{r.problem}, so all was rolled back", r.remedy) for r in error.reasons
    ]


def _note(paths: Paths, move: Move) -> state.Binding:
    device = move.device
    stale = "vfio" in (device.override or "")  # left by a bind that failed
    serial = sysfs.serial_of(_directory(paths, device.id))
    return state.Binding(
        bindings.instance(paths, device.id),
        device.driver,
        None if stale else device.override,
        serial,
    )


def _directory(paths: Paths, address: str) -> str:
    return paths.host(f"{PCI_DEVICES}/{address}")


def _driver(paths: Paths, address: str) -> str | None:
    return link_name(f"{_directory(paths, address)}/driver")


def _await(condition: Callable[[], bool], problem: str) -> None:
    """A write that succeeds does not mean that the probe did."""
    deadline = time.monotonic() + _PROBE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise Refused(Reason(Cause.NOT_BOUND, problem, "see `dmesg`"))
        time.sleep(0.02)


def _write(path: str, text: str, seconds: float = _WRITE_SECONDS) -> None:
    _run(
        ["dd", f"of={path}", "conv=nocreat", "status=none"], text + "\n", f"writing {path}", seconds
    )


def _run(command: Sequence[str], text: str, what: str, seconds: float) -> None:
    """In a child: a write that hangs in the kernel cannot be killed, only left behind."""
    try:
        child = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except OSError as error:
        raise Refused(
            Reason(Cause.UNWRITABLE, f"{what} failed ({error})", f"install {command[0]}")
        ) from error
    try:
        try:
            said = child.communicate(text.encode(), seconds)[1]
        except KeyboardInterrupt:
            child.wait(seconds)  # the roll-back must start from what the kernel has really done
            raise
    except subprocess.TimeoutExpired:
        child.kill()
        problem = f"{what} has hung in the kernel for {seconds:.0f} s (PID {child.pid})"
        raise _Hung(Reason(Cause.IN_USE, problem, "end whatever uses the device")) from None
    if child.returncode:
        cause = said.decode(errors="replace").strip().rpartition(": ")[2]
        raise Refused(
            Reason(Cause.UNWRITABLE, f"{what} failed ({cause})", "run as root, and see `dmesg`")
        )
