"""`kubectl vfio` takes a kubeconfig and a command line as kubectl does."""

import json
import socket
import subprocess
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from deviceplugin.cli.kubectl import commands, flags
from tests import kubectl
from tests.fleet import KUBECTL_VFIO, address
from tests.gateway import Gateway
from tests.support import GPUS, resource, run_pod

A, B = address(1), address(2)


@pytest.fixture
def typed(fleet):
    """Runs a line as it is typed, in a cluster that is only reached by `--context test`."""
    one = fleet.node("one")
    one.plugin(GPUS)
    run_pod(one, "vm", {GPUS: [A]})
    fleet.shows("one", owned=1, free=1)
    kubeconfig = json.loads(Path(fleet.plane.kubeconfig).read_text())
    file = one.directory / "kubeconfig"
    file.write_text(json.dumps({**kubeconfig, "current-context": "gone"}))

    def run(line):
        result = CliRunner().invoke(commands, line, env={"KUBECONFIG": str(file)})
        assert result.exit_code == 0, (line, result.output, result.exception)
        return result

    return run


def test_flags_go_anywhere_and_are_spelled_as_for_kubectl(typed):
    expected = {
        "--context test list -o json": [A, B],
        "--context=test -n default -o json list": [A],
        "-n list --context test list -ojson": [],
        "list --context test -n=default -o=json": [A],
        "--context test list -A -o json": [A, B],
        "--context test -n default list -Ao json": [A, B],
        "--context test --all-namespaces=true list -n default -o yaml": [A, B],
        "--context test list -A=false -n default -o yaml": [A],
        "--context test -v=0 --request-timeout 1m30s list --node node/one -o json": [A, B],
        "--context test --insecure-skip-tls-verify=false --disable-compression list -ojson": [A, B],
    }
    listed = {line: yaml.safe_load(typed(line).stdout)["devices"] for line in expected}
    assert {line: [each["id"] for each in found] for line, found in listed.items()} == expected
    assert typed("--context test list -o yaml").stdout.startswith("devices:\n")

    done = typed(f"--context test -n default quarantine one {B} --reason -o=json --timeout=1m")
    assert "is quarantined" in done.stdout and "-n has no effect" in done.stderr
    assert "-o=json" in typed("--context test history -A node/one").stdout


@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        ("help list", 0, "Show every node's devices"),
        ("help", 0, "Commands:"),
        ("--context x --help", 0, "Commands:"),
        ("version", 0, "kubectl-vfio, version"),
        ("--context x", 2, "Commands:"),
        ("list --context", 2, "'--context' requires an argument"),
        ("--colour list", 2, "--colour"),
        ("release one 01:00.0 --erase=maybe", 2, "does not take a value"),
        ("diff x --timeout=2h", 2, "up to an hour"),
        ("diff x --timeout=1mm", 2, "such as 30, 90s or 2m"),
    ],
)
def test_lines_that_need_no_cluster(line, status, said):
    result = CliRunner().invoke(commands, line)
    assert result.exit_code == status and said in result.output


def test_durations():
    typed = "0", "30", "90s", "1m30s", "1h", "1.5m", "200ms"
    assert [flags.parse_seconds(text) for text in typed] == [0, 30, 90, 90, 3600, 90, 1]


def test_request_timeout_ends_the_wait_for_a_silent_server(tmp_path):
    (kubeconfig := tmp_path / "config").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        server = f"--server=http://127.0.0.1:{silent.getsockname()[1]}"
        line = [f"--kubeconfig={kubeconfig}", server, "--request-timeout=1s", "list"]
        result = subprocess.run([*KUBECTL_VFIO, *line], capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and "ReadTimeout" in result.stderr


@pytest.mark.parametrize("ending", ["", "/"])
def test_a_server_with_a_path(fleet, rig, ending):
    rig.host.add(A, group=1)
    rig.kubelet.start()
    with Gateway(fleet.plane) as gateway:
        server = gateway.url + ending
        rig.kubeconfig = fleet.plane.kubeconfig_for(fleet.register(rig.node_name), server)
        rig.config_map = ""
        fleet.serve(rig)
        fleet.shows(rig.node_name, free=1)

        kubeconfig = fleet.plane.kubeconfig_for("admin", server)
        done = fleet.kubectl("quarantine", rig.node_name, A, "--reason=x", kubeconfig=kubeconfig)
        assert (done.stdout, done.stderr) == (f"{A} on {rig.node_name} is quarantined\n", "")
        rig.kill()


def test_one_ctrl_c_ends_the_question_about_a_drive(fleet):
    rig = fleet.node("one", 0, [resource("a.io/drive", {"class": "0108"})])
    drive = rig.host.add("01:00.0", "144d:a808", group=1, pci_class="010802")
    fleet.shows("one", withheld=1)
    assert kubectl.status_after_ctrl_c(fleet, "retain", "one", drive, "--for=default") == 1
