"""`kubectl vfio` with USB devices, which it treats as it does PCI devices."""

import pytest

from deviceplugin.sim.rig import until
from tests import usb
from tests.fleet import PODS, pod_manifest
from tests.kubectl import as_json, quoted, said, succeeds
from tests.support import config, health_becomes, resource, run_pod
from tests.usb import DONGLE, STICK
from tests.virtcontroller import VirtController

NAME = "example.com/usb"
EVENTS = "/api/v1/namespaces/default/events"


def node_with(fleet, model, **settings):
    rig = fleet.node("one", 0, [resource(NAME, {"usbId": model})])
    usb.plug(rig.host, "1-2", 8, model, **settings)
    fleet.shows("one", devices=1)
    return rig


def run_vm(fleet, rig, kubevirt):
    health_becomes(rig, NAME, {"1-2": True})
    uid = kubevirt.start(NAME, nodeName="one")
    run_pod(rig, uid, {NAME: ["1-2"]})
    fleet.plane.merge(f"{PODS}/launcher/status", {"status": {"phase": "Running"}})
    until(lambda: fleet.shows("one", owned=1)["devices"][0].get("pod", {}).get("uid") == uid)
    return uid


@pytest.mark.parametrize("comes_back_as", [DONGLE, "18d1:9302", None])
def test_why_tells_of_a_lost_device_after_the_event_has_expired(fleet, comes_back_as):
    rig = node_with(fleet, DONGLE)
    kubevirt = VirtController(fleet)
    kubevirt.permit(NAME)
    uid = run_vm(fleet, rig, kubevirt)
    assert "Devices are not the cause" in said(fleet, "why", "vm/it")

    usb.unplug(rig.host, "1-2")
    if comes_back_as:
        usb.plug(rig.host, "1-2", 9, comes_back_as)
    until(lambda: "DeviceFault" in str(fleet.events()) and "lost" in str(fleet.status("one")))
    fleet.plane.api("DELETE", EVENTS)
    answer = said(fleet, "why", "vm/it")
    assert "Cause: the VM has lost 1-2" in answer
    assert quoted(answer, "virtctl") == [["restart", "it", "-n", "default"]]

    if comes_back_as == DONGLE:
        rig.kubelet.delete(uid)
        rig.host.end_pod(uid)
        run_vm(fleet, rig, kubevirt)
        assert "Devices are not the cause" in said(fleet, "why", "vm/it")


def test_a_quarantine_is_shown_by_why_and_can_be_cleared_with_the_device_away(fleet):
    rig = node_with(fleet, DONGLE)
    fleet.plane.apply(pod_manifest("a", limits={NAME: 1}))
    succeeds(fleet, "quarantine", "one", "1-2", "--reason=loose")
    health_becomes(rig, NAME, {"1-2": False})
    assert "1-2 on one is withheld: 1-2 is quarantined: loose" in said(fleet, "why", "a")

    usb.unplug(rig.host, "1-2")
    until(lambda: fleet.status("one")["devices"][0]["cause"] == "gone")
    cleared = succeeds(fleet, "quarantine", "one", "1-2", "--clear")
    assert "no longer quarantined, but stays out of service: 1-2 is gone" in cleared
    usb.plug(rig.host, "1-2", 9)
    health_becomes(rig, NAME, {"1-2": True})

    succeeds(fleet, "quarantine", "one", "--all", "--reason=move")
    health_becomes(rig, NAME, {"1-2": False})
    assert "stays out" not in succeeds(fleet, "quarantine", "one", "--all", "--clear")
    health_becomes(rig, NAME, {"1-2": True})


def test_a_stick_is_retained_released_and_forgotten(fleet):
    rig = node_with(fleet, STICK, serial="S", kind=8)
    succeeds(fleet, "retain", "one", "1-2", "--for=default")
    assert as_json(fleet, "list")["devices"][0]["retainedFor"] == "default"
    succeeds(fleet, "release", "--retained-for=default", "--keep-data")
    assert as_json(fleet, "list")["devices"][0]["dataState"] == "free"

    succeeds(fleet, "retain", "one", "1-2", "--for=default")
    usb.unplug(rig.host, "1-2")
    until(lambda: "absent S retained default" in said(fleet, "list"), pause=0.1)
    succeeds(fleet, "release", "S", "--forget")
    assert not as_json(fleet, "list")["records"]


def test_diff_foretells_what_is_offered_and_withdrawn(fleet, tmp_path):
    rig = node_with(fleet, DONGLE)
    usb.plug(rig.host, "1-3", 9, "1a86:55d4", serial="Z")
    (file := tmp_path / "new.yaml").write_text(config(resource("a.io/zigbee", {"usbPort": "1-3"})))
    expected = [f"withdraw 1-2 from {NAME}", "offer 1-3 as a.io/zigbee"]
    assert as_json(fleet, "diff", file)["changes"] == {"one": expected}


def test_diff_sees_usb_devices_on_a_node_that_serves_none_yet(fleet, tmp_path):
    rig = fleet.node("one", 0)
    usb.plug(rig.host, "1-2", 8, serial="Z")
    fleet.shows("one")
    by_serial = resource(NAME, {"usbId": DONGLE, "serial": "Z"})
    (file := tmp_path / "new.yaml").write_text(config(by_serial))
    assert as_json(fleet, "diff", file)["changes"] == {"one": [f"offer 1-2 as {NAME}"]}
