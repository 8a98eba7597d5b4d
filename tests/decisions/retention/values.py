"""Drives, hosts and records, as values."""

from msgspec.structs import replace

from deviceplugin.core.devices.device import Device, Usb
from deviceplugin.core.offers import pools
from deviceplugin.core.retention import matching, policies, updates
from deviceplugin.core.retention.records import DataState, Doubt, Loan, NodeRecords, Retention
from deviceplugin.core.retention.standing import StandingReader
from deviceplugin.core.selection.resources import Config, CountedAs, Resource
from tests.decisions import hosts

NOW, MODEL = 7, "144d:a808"
LOAN = Loan("a/vm", "one")

NEW = Retention()
FREE = Retention(DataState.FREE, changes=1)
OF_A = Retention(DataState.RETAINED, "a", changes=1)
OF_B = Retention(DataState.RETAINED, "b", changes=1)
LENT = Retention(DataState.LENT, "a", pod="vm", accounted=("vm",), loan=LOAN, changes=1)
DUE = Retention(DataState.ERASING, "a", changes=1)
ORDERED = replace(DUE, by="ada")
FAILED = Retention(DataState.FAILED, "a", detail="why", changes=1)


def unknown(doubt, *mixed, **fields):
    return Retention(DataState.UNKNOWN, mixed=mixed, doubt=doubt, **fields)


HAS_LEFT = unknown(Doubt.LEFT, since=NOW, changes=2)
"""A free drive afterwards."""


def at(bay):
    return f"0000:0{bay}:00.0"


def drive(bay, serial=None, **fields):
    usual = {"pci_id": MODEL, "pci_class": "010802", "inode": bay, "serial": serial}
    usual["upstream"] = "pci0000:00", f"0000:00:0{bay}.0"
    return hosts.device(at(bay), fields.pop("group", bay), **usual | fields)


def card(bay, serial=None, **fields):
    return drive(bay, serial, **{"pci_id": "10de:2236", "pci_class": "030200", **fields})


def hba(bay, serial=None, **fields):
    return drive(bay, serial, **{"pci_id": "1000:0097", "pci_class": "010700", **fields})


def vf(pf, index, **fields):
    own = {"id": f"{pf.id[:-1]}{index + 1}", "group": 20 + index, "inode": 20 + index}
    own |= {"parent": pf.id, "vf_index": index, "has_vfs": False, "pci_id": "144d:00ff"}
    return replace(pf, **own | {"driver": "vfio-pci", "vfio": True} | fields)


def xhci(bay, **fields):
    return card(bay, **{"pci_id": "8086:a36d", "pci_class": "0c0330", **fields})


def stick(controller, port, serial="", **fields):
    place, node = f"{controller.path}/usb0-{port}", (f"/dev/bus/usb/001/00{port}", port)
    usb = Usb("0781:5567", 1, port, place, "", controller.id, has_storage=True, numbers=(node,))
    return Device(
        f"1-{port}", **{"serial": serial, "inode": 30 + port, **fields}, kind="usb", usb=usb
    )


def host(*devices, boot="one"):
    return replace(hosts.inventory(*devices), boot_id=boot)


def known(*pairs):
    """The records of a node that has seen these devices, each with its retention."""
    there = host(*(device for device, _ in pairs))
    node = matching.match(NodeRecords(), there, 0)
    for device, retention in pairs:
        if retention != NEW:
            node = updates.with_retention(node, device, there, retention)
    return node


def look(node, *devices, boot="one"):
    return matching.match(node, host(*devices, boot=boot), NOW)


def rebooted(node, *devices):
    return look(node, *devices, boot="two")


def summary(node):
    """Each record's address, whereabouts, serial, state and namespaces, in a steady order."""
    rows = (
        (
            int(r.address[6]) if ":" in r.address else r.address,
            r.whereabouts.value,
            r.identity.serial,
            " ".join((r.retention.state, *r.retention.namespaces)),
        )
        for r in node.records
    )
    return sorted(rows, key=repr)


def selecting(*devices, name="a.io/x", **settings):
    selectors = tuple({"usbPort" if d.usb else "address": frozenset([d.id])} for d in devices)
    return Resource(name, selectors, **{"unit": CountedAs.FUNCTION, **settings})


def rules_of(there, *resources):
    config = Config(resources)
    return policies.rules(there, config, pools.assign(there, config, {}, frozenset()))


def standings(node, there, *resources, to_be_read=frozenset()):
    return StandingReader(node, there, rules_of(there, *resources), to_be_read).all()
