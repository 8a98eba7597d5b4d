"""A running pod can always restart with the device that it owns."""

import pytest

from deviceplugin.sim.rig import until
from tests.support import (
    cdi_specs,
    config,
    health_becomes,
    logged,
    refusal,
    resource,
    run_pod,
    start,
)

GPUS = "a.io/gpu"
GPU, AUDIO = "0000:01:00.0", "0000:01:00.1"
ANY = {"vendor": "10de"}


@pytest.mark.parametrize(
    "edited",
    [
        [resource(GPUS, ANY, unit="function", exclude=[{"address": AUDIO}])],
        [resource(GPUS, ANY, unit="group")],
        [resource(GPUS, ANY, unit="function", interface="cdev")],
        [resource("a.io/renamed", ANY, unit="function")],
        [],
    ],
    ids=["exclude", "unit", "interface", "rename", "removal"],
)
def test_after_an_edit_and_after_our_own_restart(rig, host, edited):
    def specs():
        return "".join(map(str, cdi_specs(host)))

    host.add(GPU, group=1)
    host.add(AUDIO, group=1)
    rig.configure(config(resource(GPUS, ANY, unit="function", cdi=True)))
    plugin = start(rig, GPUS)
    run_pod(rig, "pod", {GPUS: [GPU, AUDIO]})
    rig.configure(config(*edited))
    until(lambda: len(plugin.lists) > 1)
    plugin.pre_start([GPU, AUDIO])
    assert GPU in specs() and AUDIO in specs()
    rig.kill()
    rig.serve()
    rig.plugin(GPUS).pre_start([GPU, AUDIO])
    assert GPU in specs() and AUDIO in specs()
    host.end_pod("pod")
    until(lambda: not specs())


def test_a_removed_resource_offers_nothing_and_leaves_with_its_last_owner(rig, host):
    host.add(GPU, group=1)
    spare = host.add("02:00.0", group=2)
    rig.configure(config(resource(GPUS, ANY)))
    plugin = start(rig, GPUS)
    run_pod(rig, "pod", {GPUS: [GPU]})
    rig.configure(config())
    logged(rig, "is no longer served")
    health_becomes(rig, GPUS, {})
    assert "is not a device of" in refusal(plugin.allocate, [spare])
    host.end_pod("pod")
    health_becomes(rig, GPUS, None)
