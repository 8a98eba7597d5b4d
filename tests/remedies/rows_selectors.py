"""The remedies for a selector or an `exclude` that does not find what it seems to mean."""

from tests import usb
from tests.remedies import pci
from tests.remedies.pci import CARD, GPU, OTHER, declare, gpus
from tests.remedies.table import Trouble, doctor, row
from tests.support import findings, resource

CHECKS = "doctor.declaration"
SLOT = "00:02.0"
"""The root port of the card that is meant, whatever address that card has."""


def _edited(rig, edit, *, offers):
    """A finding of `doctor`. After `edit(remedy)`, just these devices are offered."""

    def follow(remedy):
        declare(rig, edit(remedy))
        assert pci.offered(rig) == offers
        assert not findings(rig, "exclude")

    return Trouble(doctor(rig), follow)


def _path_of(rig, device_id):
    return pci.listed(rig)[device_id]["path"]


@row(
    f"{CHECKS}._missed_selector",
    problem="but 0000:01:00.0 is a 8086:1533",
    remedy="addresses shift when cards are added: run `vfio-device-plugin list --all -o json`, "
    "and select by `path`",
)
def another_model_at_the_address(rig):
    rig.host.add(GPU, "8086:1533", group=1, under=["00:01.0"])
    rig.host.add(OTHER, group=2, under=[SLOT])
    declare(rig, resource("a.io/gpu", {"id": "10de:2236", "address": GPU}))

    def by_path(_):
        return resource("a.io/gpu", {"id": "10de:2236", "path": _path_of(rig, OTHER)})

    return _edited(rig, by_path, offers=[OTHER])


CORRECT_IT = (
    "run `vfio-device-plugin list --all` and correct it, or keep the resource to other `nodes`"
)


@row(f"{CHECKS}._missed_selector", problem="matches nothing on this node", remedy=CORRECT_IT)
def mistyped_usb_id(rig):
    usb.plug(rig.host, "1-2", 8)
    declare(rig, resource("a.io/usb", {"usbId": "0529:0010"}))

    def as_listed(_):
        return resource("a.io/usb", {"usbId": pci.listed(rig)["1-2"]["usbId"]})

    return _edited(rig, as_listed, offers=["1-2"])


@row(f"{CHECKS}._missed_selector", problem="matches nothing on this node", remedy=CORRECT_IT)
def resource_of_other_nodes(rig):
    rig.host.add(GPU, "8086:1533", group=1)
    declare(rig, gpus())
    return _edited(rig, lambda _: gpus(nodes=["gpu-*"]), offers=[])


STALE = f"{CHECKS}._stale_exclusion"
PATH_OR_OUT = (
    "if its device has moved, it is no longer excluded: run `vfio-device-plugin list --all -o "
    "json`, and write the device's `path` there; if it is gone, take that entry out"
)


def _dongles(**settings):
    return resource("a.io/usb", {"usbId": usb.DONGLE}, **settings)


@row(STALE, problem="an `exclude` of a.io/gpu matches nothing", remedy=PATH_OR_OUT)
def excluded_card_that_moved_unseen(rig):
    rig.host.add(OTHER, group=2, under=[SLOT])
    rig.host.add(CARD, group=3)
    declare(rig, gpus(exclude=[{"address": GPU}]))
    return _edited(rig, lambda _: gpus(exclude=[{"path": _path_of(rig, OTHER)}]), offers=[CARD])


@row(STALE, problem="an `exclude` of a.io/gpu matches nothing", remedy=PATH_OR_OUT)
def excluded_card_that_is_gone(rig):
    rig.host.add(CARD, group=3)
    declare(rig, gpus(exclude=[{"address": GPU}]))
    return _edited(rig, lambda _: gpus(), offers=[CARD])


@row(STALE, problem="an `exclude` of a.io/usb matches nothing", remedy=PATH_OR_OUT)
def excluded_usb_device_that_moved_unseen(rig):
    usb.plug(rig.host, "1-3", 8)
    usb.plug(rig.host, "1-4", 9)
    declare(rig, _dongles(exclude=[{"usbPort": "1-2"}]))
    return _edited(
        rig, lambda _: _dongles(exclude=[{"path": _path_of(rig, "1-3")}]), offers=["1-4"]
    )


MOVED = f"{CHECKS}._moved_exclusions"


def _note_what_is_excluded(rig):
    """`prepare` writes down which device each name in an `exclude` means, as `serve` does."""
    pci.succeed(rig, "prepare")


@row(
    MOVED,
    problem="the device that it meant is now 0000:02:00.0",
    remedy="both stay excluded until you write `path: ...` in its place",
)
def excluded_card_with_a_new_address(rig, stepped):
    rig.host.add(GPU, group=1, under=[SLOT])
    declare(rig, gpus(exclude=[{"address": GPU}]))
    _note_what_is_excluded(rig)
    rig.host.remove(GPU)
    rig.host.reboot()
    rig.host.add(GPU, group=1, under=["00:01.0"])
    rig.host.add(OTHER, group=2, under=[SLOT])
    return _edited(rig, lambda remedy: gpus(exclude=[pci.pasted(remedy, "path")]), offers=[GPU])


@row(
    MOVED,
    problem="`exclude` names eth0, but the device that it meant is now 0000:03:00.0",
    remedy='both stay excluded until you write `parent: "0000:03:00.0"` in its place',
)
def excluded_pf_with_a_new_name(rig, stepped):
    nic = {"net/eth0/flags": "0x1003"}
    rig.host.add(CARD, group=3, driver="ice", pci_class="020000", attributes=nic)
    rig.host.add_vf(CARD, 0, "03:01.0", group=4)
    declare(rig, gpus(exclude=[{"parent": "eth0"}]))
    _note_what_is_excluded(rig)
    interfaces = rig.host.directory(CARD) / "net"
    (interfaces / "eth0").rename(interfaces / "eth0np0")
    return _edited(rig, lambda remedy: gpus(exclude=[pci.pasted(remedy, "parent")]), offers=[])


def _excluded_usb_device_gets_another_bus(rig, key, controller):
    for port, number in ("1-2", 8), ("1-3", 9):
        usb.plug(rig.host, port, number, bus_of=controller)
    declare(rig, _dongles(exclude=[{"usbPort": "1-2"}]))
    _note_what_is_excluded(rig)
    for port in "1-2", "1-3":
        usb.unplug(rig.host, port)
    (rig.host.directory(controller) / "usb1").rmdir()
    rig.host.reboot()
    for port, number in ("3-2", 8), ("3-3", 9):
        usb.plug(rig.host, port, number, bus_of=controller)
    return _edited(rig, lambda remedy: _dongles(exclude=[pci.pasted(remedy, key)]), offers=["3-3"])


@row(
    MOVED,
    problem="the device that it meant is now 3-2",
    remedy="both stay excluded until you write `path: ...` in its place",
)
def excluded_usb_device_on_a_renumbered_bus(rig, stepped):
    return _excluded_usb_device_gets_another_bus(rig, "path", usb.CONTROLLER)


@row(
    MOVED,
    problem="the device that it meant is now 3-2",
    remedy="both stay excluded until you write `usbPort: 3-2` in its place",
)
def excluded_usb_device_whose_controller_is_not_pci(rig, stepped):
    """Such a device's place, as on many ARM boards, cannot be written as a `path`."""
    controller = rig.host.root / "sys/devices/platform/xhci-hcd.0"
    controller.mkdir(parents=True)
    # `usb.plug` finds a controller through `Host.directory`, which takes a whole path too.
    return _excluded_usb_device_gets_another_bus(rig, "usbPort", str(controller))
