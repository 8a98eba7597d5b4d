"""USB devices on a real xHCI controller, in pods that run QEMU as KubeVirt does."""

import re

import pytest

from tests.lab.conftest import XHCI
from tests.lab.guest import eventually
from tests.support import resource

READER, BY_SERIAL, BY_PORT, STICK = (
    "08e6:4433",
    "example.com/one",
    "example.com/port",
    "example.com/stick",
)
VALUES = {
    "cluster": {"enabled": True},
    "resources": [
        resource(BY_SERIAL, {"usbId": READER, "serial": "ONE"}),
        resource(BY_PORT, {"usbPort": "1-1"}),
        resource(STICK, {"usbId": ["46f4:0001", "0627:0001"]}, reclaimPolicy="reuse"),
    ],
}
ATTACH = """echo usb: /dev/bus/usb/*/* uid $(id -u); (sleep 15; printf 'info usb\\nquit\\n') | \
/usr/bin/qemu-system-x86_64 -accel tcg -m 32 -S -nodefaults -display none -monitor stdio \
-device qemu-xhci -device usb-host,hostdevice=$(echo /dev/bus/usb/*/*) | grep Port"""


def plug(cluster, model, port, serial):
    cluster.sh(f"lab-qemu plug {model} {port} {serial}")
    return number(cluster, port)


def number(cluster, port):
    return int(eventually(lambda: cluster.read(f"/sys/bus/usb/devices/1-{port}/devnum")))


def given(pod):
    (item,) = set(re.findall(r"USB_RESOURCE_\w+=1:(\d+)", pod.started().output))
    assert f"usb: /dev/bus/usb/001/{int(item):03} uid" in pod.output
    return int(item)


@pytest.fixture
def cluster(bare_cluster):
    bare_cluster.install(VALUES)
    return bare_cluster


def test_two_of_one_model_reach_their_qemus_and_a_successor_waits(cluster):
    one, two = plug(cluster, "usb-ccid", 2, "ONE"), plug(cluster, "usb-ccid", 1, "TWO")
    by_serial = cluster.pod("serial", {BY_SERIAL: 1}, user=107, opens=False, then=ATTACH)
    by_port = cluster.pod("port", {BY_PORT: 1}, opens=False, then=ATTACH.partition(";")[0])
    assert (given(by_serial), given(by_port)) == (one, two)
    assert "uid 107" in by_serial.output and "QEMU USB CCID" in by_serial.output
    assert cluster.sh(f"stat -c %u:%g /dev/bus/usb/001/{one:03}") == "0:0\n"
    by_port.force_while_terminating()
    successor = cluster.pod("next", {BY_PORT: 1}, opens=False).waits()
    by_port.end()
    successor.started()


@pytest.mark.slow
def test_after_a_replug_no_pod_gets_the_device_on_the_old_number(cluster):
    def enumerate_afresh():
        """As after 127 plugs: the numbers begin again, in the order of the ports."""
        cluster.sh(f"lab-bind xhci_hcd {XHCI}")

    enumerate_afresh()
    old_number, show = plug(cluster, "usb-ccid", 2, "ONE"), ATTACH.partition(";")[0]
    old = cluster.pod("old", {BY_SERIAL: 1}, opens=False, then=show, restart="Always")
    assert given(old) == old_number
    plug(cluster, "usb-ccid", 1, "TWO")
    enumerate_afresh()
    assert number(cluster, 1) == old_number != number(cluster, 2)
    eventually(lambda: "the VM needs a restart" in old.events)
    eventually(lambda: "1-1 is Unhealthy: the USB device 1-1 belongs to pod" in cluster.log)
    cluster.allocatable(BY_PORT, 0)
    old.end()
    eventually(lambda: f"refused pod default/{old.name}" in cluster.log)
    assert old.output.count("started") == 1
    old.delete()
    assert given(cluster.pod("new", {BY_SERIAL: 1}, opens=False, then=show)) == number(cluster, 2)
    cluster.allocatable(BY_PORT, 1)


@pytest.mark.slow
def test_a_mounted_stick_and_a_keyboard_are_withheld(cluster):
    plug(cluster, "usb-storage", 3, "STICK")
    plug(cluster, "usb-kbd", 4, "KEYS")
    eventually(lambda: "1-4: it is a keyboard" in cluster.log)
    cluster.allocatable(STICK, 1)
    eventually(lambda: cluster.run("mount /dev/sda /mnt")[0] == 0)
    cluster.allocatable(STICK, 0)
    assert "/dev/sda is mounted at /mnt" in cluster.log
    cluster.sh("umount /mnt")
    cluster.allocatable(STICK, 1)
