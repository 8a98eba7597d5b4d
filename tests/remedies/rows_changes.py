"""The remedies for a change of the hardware that fails, hangs, or is kept from starting."""

import errno
import os
import signal
import subprocess
import threading

from deviceplugin.provision import change
from deviceplugin.sim.rig import COMMAND, until
from tests.injection.site.steps import ANY, HANG, Step
from tests.remedies import pci
from tests.remedies.pci import CARD, GPU, declare, gpus, mended_by, refusal_of_prepare
from tests.remedies.table import doctor, output_of, row
from tests.support import start

MEND_AND_TRY = "mend what the driver says in `dmesg`, and try again"


def _gpu_to_bind(rig, driver="nouveau"):
    rig.host.add(GPU, group=1, driver=driver)
    declare(rig, gpus(prepare=True))


def _in_a_process(rig, *arguments):
    """A `look` for a command that is to get a signal, or to leave a thread hanging."""
    return lambda: rig.run(*arguments).stderr


def _refused_write(rig, stepped, number):
    """The unbind fails with this errno until the remedy is followed. Then `prepare` succeeds."""
    _gpu_to_bind(rig)
    stepped.errors["unbind"] = os.strerror(number)
    return refusal_of_prepare(rig, lambda _: stepped.errors.clear(), offers=1)


@row(
    "provision.errnos",
    problem="sysfs is mounted read-only here",
    remedy="run this in the pod's container `prepare`, which `prepare.watch: true` in the chart "
    "adds, or mount the node's /sys writable",
)
def read_only_sysfs(rig, stepped):
    return _refused_write(rig, stepped, errno.EROFS)


@row("provision.errnos", problem="we may not", remedy="run as root")
def write_by_a_user(rig, stepped, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    return _refused_write(rig, stepped, errno.EACCES)


@row(
    "provision.errnos",
    problem="even root may not",
    remedy="run this in the pod's privileged container `prepare`; if it is refused there too, "
    "allow it in the policy that the node's audit log names",
)
def write_that_a_policy_denies(rig, stepped, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    return _refused_write(rig, stepped, errno.EPERM)


@row(
    "provision.errnos",
    problem="the device has gone",
    remedy="try again once the device is back; `dmesg` says what has happened to it",
)
def write_to_a_device_that_has_left(rig, stepped):
    return _refused_write(rig, stepped, errno.ENODEV)


@row("provision.errnos", problem="its driver has refused", remedy=MEND_AND_TRY)
def write_that_the_driver_refuses(rig, stepped):
    return _refused_write(rig, stepped, errno.EIO)


@row("provision.writes.expect", problem="vfio-pci did not take", remedy=MEND_AND_TRY)
def probe_that_fails(rig, stepped):
    _gpu_to_bind(rig)
    stepped.refuses.add(GPU)
    return refusal_of_prepare(rig, lambda _: stepped.refuses.clear(), offers=1)


@row("provision.writes._run_child", problem="No such file or directory", remedy="install dd")
def host_without_dd(rig, stepped, monkeypatch):
    _gpu_to_bind(rig)
    programs = rig.directory / "bin"
    programs.mkdir()
    monkeypatch.setenv("PATH", str(programs))
    return refusal_of_prepare(
        rig, lambda _: monkeypatch.setenv("PATH", str(stepped.path)), offers=1
    )


@row(
    "provision.writes._run_child",
    "provision.prepare.drivers._roll_back",
    problem="has hung in the kernel",
    remedy="end whatever uses the device; also, not rolled back: 0000:01:00.0 is left half way; "
    "once the write has ended, run `bind` or `unbind` for it again",
)
def unbind_that_hangs(rig, stepped, request):
    rig.host.add(GPU, group=1, driver="nouveau")
    is_free = threading.Event()
    request.addfinalizer(is_free.set)
    stepped.on_write = lambda: stepped.writes and is_free.wait()

    def end_the_user(_):
        is_free.set()
        until(lambda: not rig.host.driver(GPU))
        pci.succeed(rig, "bind", GPU)

    return mended_by(rig, output_of(rig, "bind", GPU), end_the_user, offers=1)


@row(
    "provision.writes.ask_card",
    problem="0000:03:00.0 gives",
    remedy="try again once it answers; if `dmesg` shows a hung driver, reboot",
)
def card_that_hangs_during_a_change(sick_rig):
    rig = sick_rig
    rig.host.add(CARD, "8086:1592", group=3, driver="ice", attributes=pci.SRIOV)
    declare(rig, pci.vfs(2))
    rig.injector.arm(Step(ANY, ANY, "read", f"{CARD}/sriov_drivers_autoprobe"), HANG)

    def try_again(_):
        rig.injector.lift()
        assert rig.run("prepare").returncode == 0

    return mended_by(rig, _in_a_process(rig, "prepare"), try_again, offers=2)


@row(
    "provision.prepare.drivers._take_unbind_lock",
    problem="NVIDIA's driver will not let go",
    remedy="stop whatever uses the GPU, such as nvidia-persistenced or a display server",
)
def gpu_with_a_client(rig, stepped):
    _gpu_to_bind(rig, "nvidia")
    information = f"proc/driver/nvidia/gpus/{GPU}/information"
    rig.host.write(information, "client")
    rig.host.write(f"proc/driver/nvidia/gpus/{GPU}/unbindLock", 0)
    return refusal_of_prepare(rig, lambda _: rig.host.write(information, ""), offers=1)


@row(
    "provision.prepare.drivers.Interrupted.__init__",
    problem="interrupted",
    remedy="run it again when you are ready",
)
def interrupted_bind(rig, stepped):
    rig.host.add(GPU, group=1, driver="nouveau")
    stepped.end_at = 1, True, signal.SIGTERM
    look = _in_a_process(rig, "bind", "--yes", GPU)
    return mended_by(rig, look, lambda _: pci.succeed(rig, "bind", GPU), offers=1)


@row("provision.change", problem="the host has changed meanwhile", remedy="run it again")
def host_that_changes_under_the_question(rig, stepped):
    rig.host.add(GPU, group=1, driver="nouveau")

    def bind_while_the_card_changes_its_driver():
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        bind = subprocess.Popen([*COMMAND, "bind", GPU], env=rig.environment, text=True, **pipes)
        if bind.stdout.readline() == "Plan:\n":
            rig.host.bind(GPU, "nvidia")
        return bind.communicate("y\n")[1]

    return mended_by(
        rig,
        bind_while_the_card_changes_its_driver,
        lambda _: pci.succeed(rig, "bind", GPU),
        offers=1,
    )


@row(
    "provision.change",
    problem="has not confirmed that it keeps new pods off",
    remedy="see its log, check that it is of this release, and run this again",
)
def serve_that_is_stalled(rig, stepped, monkeypatch):
    _gpu_to_bind(rig)
    start(rig, "a.io/gpu")
    rig.process.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(change, "_CONFIRM_SECONDS", 0.2)

    def let_it_go_on(_):
        monkeypatch.setattr(change, "_CONFIRM_SECONDS", 20)
        rig.process.send_signal(signal.SIGCONT)

    return refusal_of_prepare(rig, let_it_go_on, offers=1)


@row(
    "provision.prepare.rounds",
    problem="another `prepare` is running",
    remedy="leave the work to that one, which follows edits if it has --watch",
)
def second_prepare(rig, stepped, watch):
    _gpu_to_bind(rig)
    may_write = threading.Event()
    stepped.on_write = lambda: may_write.wait(14)
    watch()
    return mended_by(rig, output_of(rig, "prepare"), lambda _: may_write.set(), offers=1)


@row(
    "provision.prepare.rounds",
    problem="the configuration is being written",
    remedy="run it again once that is done",
)
def edit_during_a_round(rig, stepped):
    _gpu_to_bind(rig)
    rig.host.add(pci.OTHER, "10de:20b0", group=2, driver="nouveau")
    both = gpus(prepare=True) | {"selectors": [{"vendor": "10de"}]}
    stepped.on_write = lambda: declare(rig, both)
    return refusal_of_prepare(rig, lambda _: None, offers=2)


@row(
    "provision.prepare.watch._one_round",
    problem="nothing is changed",
    remedy="correct that, which needs no restart",
)
def broken_configuration_under_watch(rig, watch):
    _gpu_to_bind(rig)
    start(rig, "a.io/gpu")
    rig.configure("resources: [")
    watch()
    return mended_by(rig, doctor(rig), lambda _: declare(rig, gpus(prepare=True)), offers=1)


@row(
    "provision.prepare.watch.SpacedAttempts.why_not_yet",
    problem="something undoes what `prepare` does",
    remedy="stop the other tool that manages it",
)
def tool_that_undoes_a_bind(rig, watch):
    _gpu_to_bind(rig)
    watch()
    is_stopped = threading.Event()

    def look_after_the_tool_has_run():
        if not is_stopped.is_set() and pci.offered(rig):
            pci.succeed(rig, "unbind", GPU)
        return doctor(rig)()

    return mended_by(rig, look_after_the_tool_has_run, lambda _: is_stopped.set(), offers=1)
