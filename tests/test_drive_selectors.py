"""The selector that we propose for a drive works with `retainFor`, also after a reboot."""

import pytest

from deviceplugin.core.selection.resources import Config, Resource
from deviceplugin.doctor.retentionchecks import lasting_selector, resource_name_for_drive
from deviceplugin.host.devices import inventory
from tests import usb
from tests.support import config, machine_of, report, resource, start
from tests.tenants import Tenants

_WITH_USB = Config((Resource("a.io/usb", ({"usbId": frozenset([usb.STICK])},)),))


def card(pci_class, driver, serial=None):
    """A kind of PCI storage. It is plugged into one slot, whose bus gets the number `bus`."""

    def plug(host, bus):
        shown = {"nvme/nvme0/serial": serial} if serial else {}
        settings = {"pci_class": pci_class, "under": ["00:01.0"], "attributes": shown}
        return host.add(f"0{bus}:00.0", "144d:a808", group=bus, driver=driver, **settings)

    return plug


def usb_disk(serial=None, *, twin=None):
    """A kind of USB disk. `twin` is the model of a second one, which shows the same serial."""

    def plug(host, bus):
        usb.plug(host, f"{bus}-2", 5, usb.STICK, serial=serial, kind=8)
        if twin:
            usb.plug(host, f"{bus}-3", 6, twin, serial=serial, kind=8)
        return f"{bus}-2"

    return plug


KINDS = {
    "NVMe": card("010802", "nvme", "S1"),
    "NVMe on VFIO, with its serial unread": card("010802", "vfio-pci"),
    "SATA": card("010601", "ahci"),
    "SAS on VFIO": card("010700", "vfio-pci"),
    "USB": usb_disk("U1"),
    "USB with no serial": usb_disk(),
    "USB with a serial of no letter or digit": usb_disk("???"),
    "USB with the serial of another make": usb_disk("0123456789ABCDEF", twin="152d:0578"),
}


def proposal(host, device_id):
    seen = inventory.read(machine_of(host.root), _WITH_USB, {}, {})
    device = seen.devices[device_id]
    return resource_name_for_drive("a.io", device, seen), lasting_selector(device, seen)


def pass_through(rig, device_id):
    """Does for a PCI device what `prepare` would: notes its serial, and binds it."""
    if ":" in device_id and rig.host.driver(device_id) != "vfio-pci":
        assert rig.run("bind", device_id, "-y").returncode == 0


@pytest.mark.parametrize("plug", KINDS.values(), ids=KINDS)
def test_the_namespace_gets_its_drive_and_finds_it_on_another_bus(rig, host, stepped, plug):
    before = plug(host, 1)
    name, selector = proposal(host, before)
    rig.configure(config(resource(name, selector, retainFor="team-a")))
    pass_through(rig, before)
    start(rig, name)
    Tenants(rig, name, before).visit("team-a")

    rig.kill()
    for port in (host.root / "sys/bus/usb/devices").glob("*"):
        usb.unplug(host, port.name)
    host.remove(before if ":" in before else usb.CONTROLLER)
    host.reboot()
    after = plug(host, 2)
    assert proposal(host, after) == (name, selector)
    pass_through(rig, after)
    rig.serve()

    assert report(rig, "status")[after]["dataOf"] == "team-a"
    Tenants(rig, name, after).visit("team-a")


def test_disks_that_share_a_serial_get_names_of_their_own(host):
    usb_disk("0123456789ABCDEF", twin="152d:0578")(host, 1)
    assert [proposal(host, port)[0] for port in ("1-2", "1-3")] == [
        "a.io/drive-0000-00-14-0-usb0-2",
        "a.io/drive-0000-00-14-0-usb0-3",
    ]
