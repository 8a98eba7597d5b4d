"""`kubectl vfio` in the test's own process, which saves a second on each of the many looks."""

import json
import os
import re
import shlex
import signal
import subprocess

import psutil
from click.testing import CliRunner

from deviceplugin.cli.kubectl import commands
from deviceplugin.config.errors import ConfigError
from deviceplugin.core.reasons import Refused
from deviceplugin.sim.rig import until
from tests.fleet import KUBECTL_VFIO
from tests.support import flat


def invoke(fleet, *arguments):
    """Runs a command as the cluster's administrator, and says yes to its question."""
    # A `--kubeconfig` among the arguments comes later, and so wins.
    command, *rest = map(str, arguments)
    login = f"--kubeconfig={fleet.plane.kubeconfig}"
    result = CliRunner().invoke(commands, [command, login, *rest], input="y\n")
    if not isinstance(result.exception, Refused | ConfigError | SystemExit | None):
        raise result.exception
    return result


def said(fleet, *arguments):
    """All that a command prints or refuses with, on one line."""
    result = invoke(fleet, *arguments)
    refusal = result.exception if isinstance(result.exception, Refused | ConfigError) else ""
    return flat(f"{result.output} {refusal}")


def succeeds(fleet, *arguments):
    result = invoke(fleet, *arguments)
    assert result.exit_code == 0, (arguments, result.output, result.exception)
    return flat(result.output)


def status_after_ctrl_c(fleet, *arguments):
    """Runs a command as a process, and presses Ctrl-C once at its question."""
    command = [*KUBECTL_VFIO, *arguments, f"--kubeconfig={fleet.plane.kubeconfig}"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, **pipes) as process:
        shown = b""
        while b"[y/N]" not in shown:
            chunk = os.read(process.stderr.fileno(), 4096)
            assert chunk, shown
            shown += chunk
        # Python misses a signal that comes between its prompt and its read.
        until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING)
        process.send_signal(signal.SIGINT)
        return process.wait(10)


def as_json(fleet, *arguments):
    return json.loads(invoke(fleet, *arguments, "-o", "json").stdout)


def quoted(text, program):
    """The arguments of each command in backquotes that begins with these words."""
    found = [shlex.split(each) for each in re.findall(rf"`{program} ([^`]*)`", text)]
    assert found, f"no command of {program} in: {text}"
    return found


def allow(fleet, user, *rules):
    """Lets a user get and list these resources, which are given as (API group, resource)."""
    name = f"test-{user}"
    header = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": name}}
    listed = [{"apiGroups": [g], "resources": [r], "verbs": ["get", "list"]} for g, r in rules]
    fleet.plane.apply({**header, "kind": "ClusterRole", "rules": listed})
    binding = {
        "roleRef": {"kind": "ClusterRole", "name": name},
        "subjects": [{"kind": "User", "name": user}],
    }
    fleet.plane.apply({**header, "kind": "ClusterRoleBinding", **binding})
