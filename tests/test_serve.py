"""`serve` follows the host, the configuration and kubelet, and never needs a restart."""

import json
import shutil
import subprocess
import sys

import pytest

from deviceplugin.sim.rig import until
from tests.support import GPUS, config, health_becomes, logged, resource, start

A, B = "0000:01:00.0", "0000:02:00.0"
NO_TIMER = "--rescan-interval=3600"


def our_sockets(rig):
    return list(rig.kubelet.checkpoint.parent.glob("vfio-*.sock"))


def test_the_first_list_is_complete_with_numa_only_where_known(rig, host):
    host.add(A, group=1, numa=0)
    host.add(B, group=2)
    host.add("02:00.1", group=2, driver="snd_hda_intel")
    plugin = start(rig)
    listed = [
        (d.ID, d.health, d.HasField("topology"), [n.ID for n in d.topology.nodes])
        for d in plugin.lists[0].devices
    ]
    assert listed == [(A, "Healthy", True, [0]), (B, "Unhealthy", False, [])]
    assert plugin.options.pre_start_required and plugin.options.get_preferred_allocation_available


def test_lists_and_log_lines_come_only_on_change(rig, host):
    host.add(A, group=1)
    host.add(B, "8086:1521", group=2)
    gpus, nics = start(rig, GPUS, "--rescan-interval=0.05"), rig.plugin("vfio.local/8086_1521")
    logged(rig, "is registered", 2)
    before = rig.log
    for healthy in False, True, False:
        host.node(2).touch() if healthy else host.node(2).unlink()
        health_becomes(rig, "vfio.local/8086_1521", {B: healthy})
    assert (len(gpus.lists), len(nics.lists)) == (1, 4)
    until(lambda: len(rig.log.removeprefix(before).splitlines()) >= 3)  # kubelet is told first
    assert len(rig.log.removeprefix(before).splitlines()) == 3


def test_a_device_that_leaves_stays_listed_and_recovers(rig, host):
    host.add(A, group=1)
    start(rig, GPUS, NO_TIMER)
    host.remove(A)
    health_becomes(rig, GPUS, {A: False})
    host.add(A, group=9, driver=None)
    logged(rig, "has no driver")
    host.bind(A, "vfio-pci")
    health_becomes(rig, GPUS, {A: True})
    assert rig.kubelet.registrations == [GPUS]


def test_allocate_looks_again_at_a_device_that_it_has_as_unhealthy(rig, host):
    host.add(A, group=1)
    plugin, vf = start(rig, GPUS, NO_TIMER), host.directory(A) / "virtfn0"
    vf.symlink_to("../0000:01:00.1")
    host.add(B, group=2)  # for the event
    health_becomes(rig, GPUS, {A: False, B: True})
    vf.unlink()  # with none
    assert A in plugin.allocate([A])[0].envs.values()


def test_vfs_made_after_the_start_are_advertised(rig, host):
    host.add(A, group=1, driver="mlx5_core")
    rig.kubelet.start()
    rig.serve(NO_TIMER)
    logged(rig, "is starting")
    vfs = [host.add_vf(A, n, f"01:00.{n + 1}", group=10 + n) for n in range(3)]
    health_becomes(rig, GPUS, dict.fromkeys(vfs, True))


def test_dev_vfio_may_appear_later(rig, host):
    host.add(A, group=1, driver=None)
    shutil.rmtree(host.root / "dev")
    rig.configure(config(resource(GPUS, {"address": A})))
    assert start(rig, GPUS, NO_TIMER).health == {}
    host.write("dev/vfio/vfio", "")
    host.bind(A, "vfio-pci")
    health_becomes(rig, GPUS, {A: True})


def test_it_may_start_before_kubelet(rig, host):
    host.add(A, group=1)
    rig.serve()
    logged(rig, "is waiting for kubelet")
    rig.kubelet.start()
    health_becomes(rig, GPUS, {A: True})


@pytest.mark.parametrize("event", ["restart", "replaced", "wiped", "stream ended"])
def test_it_registers_again_under_a_new_name(rig, host, event):
    host.add(A, group=1)
    first = start(rig)
    if event == "restart":
        rig.kubelet.stop()
        rig.kubelet.start()
    elif event == "replaced":  # with the old stream still open
        rig.kubelet.start(wipe=False)
    elif event == "wiped":
        first.socket.unlink()
    else:
        first.channel.close()
    until(lambda: rig.kubelet.plugins.get(GPUS, first) is not first)
    second = rig.plugin(GPUS)
    until(lambda: not first.connected)
    assert (second.health, our_sockets(rig)) == ({A: True}, [second.socket])
    assert second.socket != first.socket


def test_it_registers_again_when_no_stream_comes(rig, host):
    host.add(A, group=1)
    rig.kubelet.watches = False
    rig.kubelet.start()
    rig.serve()
    until(lambda: rig.kubelet.registrations)
    rig.kubelet.watches = True
    health_becomes(rig, GPUS, {A: True})


def test_the_longest_resource_names_get_sockets_of_their_own(rig, host):
    names = [".".join(["a" * 48] * 5) + "/" + "b" * 62 + last for last in "12"]
    rig.configure(
        config(
            *(resource(n, {"address": host.add(f"0{n[-1]}:00.0", group=int(n[-1]))}) for n in names)
        )
    )
    assert (start(rig, names[0]).health, rig.plugin(names[1]).health) == ({A: True}, {B: True})


def test_an_edit_starts_and_stops_resources_and_leaves_the_others(rig, host):
    kept, dropped, added = (
        resource(f"a.io/{n}", {"address": a}) for n, a in [("kept", A), ("old", B), ("new", B)]
    )
    host.add(A, group=1)
    host.add(B, group=2)
    rig.configure(config(kept, dropped))
    plugin, old = start(rig, "a.io/kept", NO_TIMER), rig.plugin("a.io/old")

    rig.configure("resources: [{nam: x}]")
    logged(rig, "keeping the last good configuration")
    assert old.prefer(1, [B]) == [B]
    rig.configure(config(kept, added))
    assert rig.plugin("a.io/new").lists[0].devices[0].health == "Healthy"
    until(lambda: not old.connected and not old.socket.exists())
    assert rig.plugin("a.io/kept") is plugin and len(plugin.lists) == 1


def test_a_config_maps_symlink_swap_is_an_edit(rig, host):
    def publish(version, address):
        (rig.directory / version).mkdir()
        (rig.directory / version / "config.yaml").write_text(
            config(resource(GPUS, {"address": address}))
        )
        (rig.directory / "..next").symlink_to(version)
        (rig.directory / "..next").rename(rig.directory / "..data")

    host.add(A, group=1)
    host.add(B, group=2)
    publish("..1", A)
    rig.config_file.symlink_to("..data/config.yaml")
    start(rig, GPUS, NO_TIMER)
    for version, address in ("..2", B), ("..3", A):
        publish(version, address)
        health_becomes(rig, GPUS, {address: True})


def test_sigterm_exits_with_0_and_takes_the_sockets_along(rig, host):
    host.add(A, group=1)
    start(rig, GPUS, "--log-format=json")
    rig.process.terminate()
    assert (rig.process.wait(20), our_sockets(rig)) == (0, [])
    lines = [json.loads(line) for line in rig.log.splitlines()]
    assert {"resource": GPUS, "level": "info"}.items() <= lines[1].items()


def test_the_sockets_of_a_killed_instance_are_cleared(rig, host):
    host.add(A, group=1)
    start(rig)
    rig.kill()
    rig.serve()
    assert [rig.plugin(GPUS).socket] == our_sockets(rig)


def test_a_second_instance_leaves_the_first_alone(rig, host):
    host.add(A, group=1)
    plugin = start(rig)
    second = rig.run("serve")
    assert second.returncode == 1 and "another instance is already running" in second.stderr
    assert plugin.allocate([A]) and rig.kubelet.registrations == [GPUS]


def test_serve_loads_nothing_that_it_does_not_need(rig, host):
    host.add(A, group=1)
    rig.kubelet.start()
    rig.serve(command=[sys.executable, "-v", "-m", "deviceplugin"])
    rig.plugin(GPUS)
    assert "import 'grpc'" in rig.log
    for module in "deviceplugin.provision", "lightkube", "prometheus_client", "tabulate":
        assert f"import '{module}'" not in rig.log


def test_the_demo_tells_its_story():
    demo = subprocess.run(
        [sys.executable, "-m", "deviceplugin", "demo"], capture_output=True, text=True
    )
    assert (demo.returncode, demo.stderr) == (0, "")
    for expected in "simulated", "snd_hda_intel", "=0000:af:00.0\n", "/dev/vfio/27", "Unhealthy":
        assert expected in demo.stdout
