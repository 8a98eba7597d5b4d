"""A signal stops a command wherever it arrives, even in a finalizer, which drops exceptions."""

import signal
import subprocess
import sys

import pytest

from deviceplugin.provision.writes import INTERRUPTS

WAITS_AFTER_FINALIZER = """
import signal, sys, threading

class Finalized:
    def __del__(self):
        {in_finalizer}

def wait(*_):
    Finalized()
    threading.Event().wait({seconds})
"""
CHANGES_THE_HOST = """
from deviceplugin.provision.writes import interruptible
interruptible()
try:
    wait()
except KeyboardInterrupt:
    print("rolled back")
"""
IS_KUBECTL_VFIO = """
from deviceplugin.cli import kubectl
kubectl.commands.command("wait")(wait)
sys.argv[1:] = ["wait"]
kubectl.main()
"""


def run(program, in_finalizer, seconds=20, disposition="default"):
    code = WAITS_AFTER_FINALIZER.format(in_finalizer=in_finalizer, seconds=seconds) + program
    command = ["env", f"--{disposition}-signal=INT,TERM,HUP", sys.executable, "-c", code]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    return ended.returncode, ended.stdout, ended.stderr


@pytest.mark.parametrize("number", sorted(INTERRUPTS))
def test_a_change_of_the_host_is_rolled_back(number):
    assert run(CHANGES_THE_HOST, f"signal.raise_signal({number:d})") == (0, "rolled back\n", "")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_kubectl_vfio_ends(number):
    assert run(IS_KUBECTL_VFIO, f"signal.raise_signal({number:d})") == (128 + number, "", "")


def test_kubectl_vfio_goes_on_under_nohup():
    hang_up = "signal.raise_signal(signal.SIGHUP)"
    assert run(IS_KUBECTL_VFIO, hang_up, seconds=0.2, disposition="ignore") == (0, "", "")


def test_another_error_in_a_finalizer_is_still_reported_and_stops_nothing():
    then_fails = """
class Fails:
    def __del__(self):
        raise ValueError("from a finalizer")

Fails()
threading.Event().wait(0.2)
"""
    interrupt = "signal.raise_signal(signal.SIGINT)"
    status, said, complaint = run(CHANGES_THE_HOST + then_fails, interrupt)
    assert (status, said) == (0, "rolled back\n") and "from a finalizer" in complaint
