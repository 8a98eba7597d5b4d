"""What holds for every command, and for the package as a whole."""

import os
import re
import shutil
import subprocess
import sys

import click
import pytest

from deviceplugin.cli import commands
from deviceplugin.sim.rig import COMMAND
from tests.support import TOP

CONTEXT = click.Context(commands)
CONSENTS = "force", "yes", "erase", "method", "keep_data", "forget", "tenant"
ORDERS = {"quarantine": ["everything"], "assign": ["to_host", "clear", "trial"]}
NAMES = commands.list_commands(CONTEXT)


@pytest.mark.parametrize("name", NAMES)
def test_each_command_has_an_example_and_a_variable_for_each_option(name):
    command = commands.get_command(CONTEXT, name)
    assert "Example:" in command.help and f"vfio-device-plugin {name}" in command.help
    for option in (each for each in command.params if isinstance(each, click.Option)):
        variable = "VFIO_DP_" + option.opts[-1][2:].upper().replace("-", "_")
        consents = option.name in (*CONSENTS, *ORDERS.get(name, ()))
        assert option.envvar == (None if consents else variable)


@pytest.mark.parametrize(
    ("typed", "offered"), [("qu", "quarantine"), ("bind --host-root {} 0000:0", "0000:01:00.0")]
)
def test_shell_completion(rig, host, typed, offered):
    host.add("01:00.0", group=1)
    words = f"vfio-device-plugin {typed.format(host.root)}"
    asking = {
        "_VFIO_DEVICE_PLUGIN_COMPLETE": "bash_complete",
        "COMP_WORDS": words,
        "COMP_CWORD": str(words.count(" ")),
    }
    assert (
        subprocess.check_output(COMMAND, env=rig.environment | asking, text=True)
        == f"plain,{offered}\n"
    )


@pytest.mark.parametrize(
    "arguments",
    [
        ["list", "--host-root=/nowhere"],
        ["list", "--config=/nowhere"],
        ["serve", "--rescan-interval=nan"],
        ["serve", "--metrics-address=9400"],
        ["bind", "3b:00"],
        ["prepare"],
    ],
)
def test_bad_usage_exits_with_2(rig, arguments):
    result = rig.run(*arguments)
    assert (result.returncode, result.stdout) == (2, "") and "Traceback" not in result.stderr


def test_list_needs_no_root(rig, host):
    host.add("01:00.0", group=1)
    rig.kubelet.start()
    rig.kubelet.checkpoint.parent.chmod(0)
    # Without its capabilities, root is kept out of that directory too.
    drop = ["setpriv", "--bounding-set=-all"] if os.geteuid() == 0 else []
    listed = subprocess.check_output([*drop, *COMMAND, "list"], env=rig.environment, text=True)
    rig.kubelet.checkpoint.parent.chmod(0o755)
    assert re.search("0000:01:00.0 .* yes", listed)


def test_a_wheel_works_outside_the_checkout(tmp_path):
    source, target = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(TOP / "deviceplugin", source / "deviceplugin")
    for name in "setup.cfg", "pyproject.toml", "README.md":
        shutil.copy(TOP / name, source)
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", target, source],
        check=True,
        capture_output=True,
    )
    environment = {**os.environ, "PYTHONPATH": str(target)}
    found = subprocess.check_output(
        [sys.executable, "-c", "import deviceplugin; print(deviceplugin.__file__)"],
        env=environment,
        cwd="/",
        text=True,
    )
    assert found.startswith(str(target))
    assert "plugged in" in subprocess.check_output(
        [target / "bin/vfio-device-plugin", "demo"], env=environment, cwd="/", text=True
    )
