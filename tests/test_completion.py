"""Completion of both commands, through a real bash and a real kubectl."""

import configparser
import os
import pty
import select
import shlex
import subprocess
import sys

import pytest

from tests import usb
from tests.fleet import address, pod_manifest
from tests.support import GPUS, TOP

MDEV = "f715f63c-0d00-4007-9c5a-b07b0c6c05de"
NO_FILES, FILES = ":4", ":0"


@pytest.fixture
def installed(tmp_path):
    """An environment whose PATH has the scripts that pip makes of our entry points."""
    setup = configparser.ConfigParser()
    setup.read(TOP / "setup.cfg")
    for entry in setup["options.entry_points"]["console_scripts"].strip().splitlines():
        name, _, target = entry.partition(" = ")
        module, _, function = target.partition(":")
        script = tmp_path / name
        script.write_text(f"#!{sys.executable}\nfrom {module} import {function}\n{function}()\n")
        script.chmod(0o755)
    (tmp_path / "no-cluster").write_text("{}")
    return {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "PYTHONPATH": str(TOP),
        "KUBECONFIG": str(tmp_path / "no-cluster"),
    }


def after_tab(environment, lines):
    """What each line has become in an interactive bash, once Tab was pressed at its end."""
    keyboard, terminal = pty.openpty()
    shell = subprocess.Popen(
        ["bash", "--norc", "--noprofile", "-i"],
        env={**environment, "TERM": "dumb", "INPUTRC": os.devnull, "HISTFILE": ""},
        stdin=terminal,
        stdout=subprocess.PIPE,
        stderr=terminal,
        start_new_session=True,
        text=True,
    )
    keys = 'eval "$(_VFIO_DEVICE_PLUGIN_COMPLETE=bash_source vfio-device-plugin)"\n'
    # Ctrl-A goes to the start of the line, where `echo` makes it show itself.
    keys += "".join(f"vfio-device-plugin {line}\t\x01echo \n" for line in lines)
    try:
        os.write(keyboard, f"{keys}exit\n".encode())
        assert select.select([shell.stdout], [], [], 60)[0]
        shown, _ = shell.communicate(timeout=60)
    finally:
        shell.kill()
        os.close(keyboard)
        os.close(terminal)
    return [line.removeprefix("vfio-device-plugin ") for line in shown.splitlines()]


def test_bash_completes_commands_flags_choices_and_every_kind_of_device(rig, host, installed):
    host.add_mdev(MDEV, host.add("3b:00.0", group=1), "nvidia-1", "NVIDIA A2-4C", group=9)
    usb.plug(host, "1-2.3", 5)
    (host.root / "sys/bus/usb/devices/1-2.3:1.0").touch()
    expected = {
        "quar": "quarantine",
        "list --tr": "list --tree",
        "list --output=j": "list --output=json",
        "bind 0000:3": "bind 0000:3b:00.0",
        "bind 0000:3b:": "bind 0000:3b:00.0",
        "bind 0000:3b:00.0 0000:00": f"bind 0000:3b:00.0 {usb.CONTROLLER}",
        "bind 1-": "bind 1-",
        "quarantine --reason 'a fan' 1-": "quarantine --reason a fan 1-2.3",
        "history f7": f"history {MDEV}",
        f"validate {TOP}/setup.c": f"validate {TOP}/setup.cfg",
    }
    assert after_tab(rig.environment | installed, expected) == list(expected.values())


def offered(environment, line):
    """The choices that kubectl gives a shell for the line's last word, and then its directive."""
    command = ["kubectl", "__complete", "vfio", *shlex.split(line)]
    shown = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert "Traceback" not in shown.stderr, shown.stderr
    return [choice.partition("\t")[0] for choice in shown.stdout.splitlines()]


@pytest.mark.parametrize(
    ("line", "choices"),
    [
        ("re", ["release", "retain", NO_FILES]),
        ("-n list --context x li", ["list", NO_FILES]),
        ("release --keep", ["--keep-data", NO_FILES]),
        ("list --by ''", ["resource", "node", "namespace", NO_FILES]),
        ("list --output=w", ["wide", NO_FILES]),
        ("diff ''", [FILES]),
        ("list ''", [NO_FILES]),
        ("--context gone quarantine ''", [NO_FILES]),
    ],
)
def test_kubectl_completes_with_no_cluster(installed, line, choices):
    assert offered(installed, line) == choices


def test_kubectl_completes_the_names_in_a_cluster(fleet, installed):
    fleet.node("one", 2)
    fleet.node("two", 1)
    fleet.shows("one", free=2)
    fleet.shows("two", free=1)
    fleet.plane.apply(pod_manifest("waiting"))
    expected = {
        "quarantine ''": ["one", "two"],
        "quarantine two ''": [address(1)],
        f"release --erase one {address(1)} 0000:02": [address(2)],
        "list --node t": ["two"],
        "list --resource ''": [GPUS],
        "list -n def": ["default"],
        "retain --for def": ["default"],
        "why ''": ["pod/waiting"],
        "why -n kube-system pod/plugin-o": ["pod/plugin-one"],
        "list --context ''": ["test"],
    }
    cluster = f"--kubeconfig={fleet.plane.kubeconfig}"
    assert {line: offered(installed, f"{cluster} {line}")[:-1] for line in expected} == expected
