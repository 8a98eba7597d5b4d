"""One small host, as values."""

from msgspec.structs import replace

from deviceplugin.core.devices.device import Device, Group
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.pods.owners import Claim, Owner
from deviceplugin.core.pods.processes import Process
from deviceplugin.core.selection.resources import Config, CountedAs, Resource

GPU, AUDIO, SOLO, PF, VF = (
    f"0000:{a}" for a in ("01:00.0", "01:00.1", "02:00.0", "03:00.0", "03:00.1")
)
NAME = "a.io/x"


def device(address, group, driver="vfio-pci", **fields):
    fields = {"pci_id": "10de:2236", "pci_class": "030200", **fields}
    return Device(address, group=group, driver=driver, vfio=driver == "vfio-pci", **fields)


def inventory(*devices):
    groups = {}
    by_group = {}
    for each in (each for each in devices if each.group is not None):
        by_group.setdefault(each.group, []).append(each)
    for number, members in by_group.items():
        node = f"/dev/vfio/{number}" if any(each.vfio for each in members) else None
        groups[number] = Group(number, tuple(each.id for each in members), node)
    return Inventory({each.id: each for each in devices}, groups, has_control_node=True)


HOST = inventory(
    device(GPU, 1),
    device(AUDIO, 1),
    device(SOLO, 2),
    device(PF, 3, has_vfs=True),
    device(VF, 4, parent=PF),
)


def changed(address, host=HOST, **fields):
    if "driver" in fields:
        fields["vfio"] = fields["driver"] == "vfio-pci"
    return inventory(
        *(replace(d, **fields) if i == address else d for i, d in host.devices.items())
    )


def without(address, host=HOST):
    return inventory(*(each for each in host.devices.values() if each.id != address))


def resource(name=NAME, *addresses, **settings):
    selector = {"address": frozenset(addresses)} if addresses else {"vendor": frozenset(["10de"])}
    return Resource(name, (selector,), **{"unit": CountedAs.FUNCTION, **settings})


def config(**settings):
    return Config((resource(**settings),))


def owner(pod, *given, under=NAME, **fields):
    members = sorted({member for each in given for member in HOST.member_ids(each)})
    return Owner(pod, dict.fromkeys(given, under), tuple(members), **fields)


def claim(uid, *devices, **fields):
    return Claim(uid, "default", uid, dict.fromkeys(devices, "card"), **fields)


def process(pod=None, **fields):
    return Process(7, 1, "qemu", pod, **fields)
