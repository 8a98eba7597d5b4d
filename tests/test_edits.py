"""An edit of the configuration is in force by the time that `serve` logs it."""

from deviceplugin.sim.rig import until
from tests.injection.site.steps import ANY, HANG, Step
from tests.support import config, logged, refusal, resource, start

A, B = "0000:01:00.0", "0000:02:00.0"
NAME = "a.io/gpu"
APPLYING = "applying the edited configuration"


def test_an_edit_is_not_logged_before_it_is_in_force(sick_rig):
    rig = sick_rig
    rig.host.add(A, group=1)
    rig.host.add(B, group=2)
    rig.configure(config(resource(NAME, {"id": "10de:2236"})))
    plugin = start(rig, NAME)

    # `serve` stores the edit after it has accepted it, and before it looks at the devices.
    rig.injector.arm(Step(ANY, ANY, "write", "state/last-config.json.copy"), HANG)
    rig.configure(config(resource(NAME, {"address": A})))
    until(lambda: rig.injector.hung)
    refusal(plugin.allocate, ["no-such-device"])
    logged(rig, "no-such-device")  # the log is in order, so any earlier line is there by now
    assert APPLYING not in rig.log

    rig.injector.lift()
    logged(rig, APPLYING)
    assert B in refusal(plugin.allocate, [B])
    assert rig.log.count(APPLYING) == 1
