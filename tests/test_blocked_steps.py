"""`doctor` weighs a step that `prepare` cannot take alike, with and without `prepare --watch`."""

from deviceplugin.sim.rig import until
from tests.support import GPUS, config, findings, resource

CARD = "0000:01:00.0"


def severities(rig, words):
    return [each.partition(":")[0] for each in findings(rig, "prepare") if words in each]


def test_a_step_that_waits_for_a_process_is_a_warning(rig, host, holders, watch):
    host.add(CARD, group=1, driver="nouveau", attributes={"drm/card0/dev": "226:0"})
    host.write("dev/dri/card0", "")
    holders.hold(host.root / "dev/dri/card0")
    rig.configure(config(resource(GPUS, {"address": CARD}, prepare=True)))
    alone = severities(rig, "cannot make the host as declared")
    watch()
    assert alone == until(lambda: severities(rig, "`prepare` waits")) == ["warning"]


def test_a_change_of_vfio_driver_that_only_a_person_can_clear_is_a_fault(rig, host, watch):
    host.add(CARD, group=1)
    host.add("02:00.0", "8086:1533", group=1, driver="igb", pci_class="020000")
    rig.configure(config(resource(GPUS, {"address": CARD}, prepare={"driver": "x_vfio_pci"})))
    alone = severities(rig, "cannot make the host as declared")
    watch()
    assert alone == until(lambda: severities(rig, "`prepare` cannot go on")) == ["fault"]
