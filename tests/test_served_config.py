"""Commands that are given no configuration go by the one that `serve` runs with."""

import json
import subprocess

import pytest

from deviceplugin.sim.rig import COMMAND, until
from tests import usb
from tests.support import GPUS, config, flat, logged, report, resource, start

CARD, OTHER = "0000:01:00.0", "0000:02:00.0"
GPU = resource("a.io/gpu", {"address": CARD})
DONGLES = resource("a.io/dongle", {"usbId": usb.DONGLE})


def serve_in_a_pod(rig, *resources, options=()):
    """Starts `serve` with a file that the commands are not told of, and returns that file."""
    file = rig.directory / "in-the-pod.yaml"
    file.write_text(config(*resources))
    start(rig, resources[0]["name"], f"--config={file}", *options)
    return file


def resources(rig, *options):
    return {key: each["resource"] for key, each in report(rig, "status", *options).items()}


def test_status_shows_what_serve_serves_though_the_file_is_not_on_the_host(rig, host, two_gpus):
    usb.plug(host, "1-2", 5)
    file = serve_in_a_pod(rig, GPU, DONGLES)
    served = {CARD: "a.io/gpu", OTHER: None, "1-2": "a.io/dongle"}
    assert resources(rig) == served
    assert f"that `serve` runs with, {file}." in flat(rig.run("list").stderr)
    assert "a.io/dongle" in rig.run("kubevirt").stdout

    rig.kill()
    file.write_text(config(resource("a.io/of-the-host", {"address": OTHER})))
    assert resources(rig) == served
    assert "that `serve` last ran with" in flat(rig.run("list").stderr)
    assert resources(rig, f"--config={file}") == {CARD: None, OTHER: "a.io/of-the-host"}
    assert rig.run("list", f"--config={file}").stderr == ""


def test_serve_with_no_configuration_takes_none_over_and_leaves_none_behind(rig, two_gpus):
    serve_in_a_pod(rig, GPU, options=["--handoff-guard=false"])
    rig.kill()
    rig.serve()
    rig.plugin(GPUS)
    assert resources(rig) == {CARD: GPUS, OTHER: GPUS}
    assert rig.run("list").stderr == ""
    assert json.loads((rig.state_dir / "last-config.json").read_text())["handoffGuard"] == "true"


def test_the_guard_of_serve_applies_unless_another_is_given(rig, host, two_gpus, holders):
    start(rig, GPUS, "--handoff-guard=false")
    holders.hold(host.node(1))
    assert report(rig)[CARD]["healthy"]
    assert not report(rig, "list", "--handoff-guard=true")[CARD]["healthy"]
    refused = rig.run("unbind", CARD, "--yes")
    assert refused.returncode == 1 and "PID" in refused.stderr


def test_the_node_has_the_name_and_labels_that_serve_was_given(rig, two_gpus):
    here = {**GPU, "nodes": ["ip-10-*"], "nodeSelector": {"rack": "a"}}
    serve_in_a_pod(rig, here, options=["--node-name=ip-10-0-0-1", "--node-label=rack=a"])
    on_the_host = {key: value for key, value in rig.environment.items() if "NODE_NAME" not in key}
    assert "a.io/gpu" in subprocess.check_output([*COMMAND, "list"], env=on_the_host, text=True)
    assert resources(rig, "--node-name=another")[CARD] is None


@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_broken_file_gives_way_to_the_last_good_one_and_is_told(rig, two_gpus, is_restarted):
    file = serve_in_a_pod(rig, GPU)
    if is_restarted:
        rig.kill()
    file.write_text("resources: [{nam: x}]")
    if is_restarted:
        start(rig, "a.io/gpu", f"--config={file}")
    logged(rig, "keeping the last good")
    until(lambda: "unknown key 'nam'" in flat(rig.run("doctor").stdout))

    for given in [], [f"--config={file}"]:
        assert resources(rig, *given)[CARD] == "a.io/gpu"
        saved = rig.run("snapshot", "--force", str(rig.directory / "node.tar.gz"), *given)
        assert saved.returncode == 0 and "keeping the last good" in flat(saved.stderr)
    assert "keeping the last good" in rig.run("prepare").stderr

    file.write_text(config(GPU))
    until(lambda: "last good" not in flat(rig.run("doctor").stdout))


def test_a_snapshot_is_not_read_by_the_configuration_of_the_host_that_reads_it(rig, two_gpus):
    serve_in_a_pod(rig, GPU)
    saved = rig.run("snapshot", file := str(rig.directory / "node.tar.gz"))
    assert "the configuration is not in it" in saved.stderr
    assert resources(rig, f"--host-root={file}") == {CARD: GPUS, OTHER: GPUS}


def test_only_a_person_can_prepare_by_the_configuration_of_a_running_serve(rig, host, stepped):
    host.add(CARD, group=1, driver="nouveau")
    serve_in_a_pod(rig, {**GPU, "prepare": True})
    for unattended in "--watch", "--exit-zero":
        refused = rig.run("prepare", unattended)
        assert refused.returncode == 2 and "give --config" in refused.stderr
    rig.kill()
    refused = rig.run("prepare")
    assert refused.returncode == 2 and "`serve` is not running" in refused.stderr
    assert CARD in rig.run("prepare", "--dry-run").stdout
    assert host.driver(CARD) == "nouveau"

    serve_in_a_pod(rig, {**GPU, "prepare": True})
    assert rig.run("prepare").returncode == 0
    assert host.driver(CARD) == "vfio-pci"
