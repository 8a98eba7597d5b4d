"""The remedies for one device that is not offered, is Unhealthy, or will disappoint."""

import grpc

from tests import usb
from tests.injection.site.steps import ANY, HANG, Step
from tests.remedies import pci
from tests.remedies.pci import AUDIO, CARD, GPU, OTHER, VMD, VMD_DRIVE, declare, gpus, mended_by
from tests.remedies.table import Trouble, doctor, output_of, row
from tests.support import health_becomes, resource, run_pod, start

REASONS = "core.devices.devicereasons"


@row(
    f"{REASONS}.not_selected",
    problem="no resource on this node selects 0000:01:00.0",
    remedy="add a selector for it to the configuration",
)
def card_that_nothing_selects(rig):
    rig.host.add(GPU, group=1)
    declare(rig)
    return mended_by(rig, doctor(rig), lambda _: declare(rig, gpus()), offers=1)


@row(
    "doctor.remedies._remedy_for_unselected",
    problem="no resource on this node selects 0000:01:00.0",
    remedy="; or to give it back to the host, run `vfio-device-plugin unbind 0000:01:00.0`",
)
def card_that_is_left_over(rig, stepped):
    rig.host.add(GPU, group=1)
    stepped.defaults[GPU] = "nouveau"
    declare(rig)
    return pci.mended_by_command(rig, doctor(rig), offers=0)


@row(
    "doctor.remedies._remedy_for_unselected",
    problem="no resource on this node selects 0000:01:00.0",
    remedy="if it is to be offered, take it out of `exclude` in a.io/gpu",
)
def card_that_is_excluded(rig):
    rig.host.add(GPU, group=1)
    declare(rig, gpus(exclude=[{"address": GPU}]))
    return mended_by(rig, doctor(rig), lambda _: declare(rig, gpus()), offers=1)


@row(
    f"{REASONS}.companion",
    problem="and goes wherever that goes",
    remedy="to ask for each by itself, set `unit: function` and the same `api` on their resources",
)
def audio_that_goes_with_its_gpu(rig):
    rig.host.add(GPU, group=1)
    rig.host.add(AUDIO, "10de:1aef", group=1)

    def both(**settings):
        declare(rig, gpus(**settings), resource("a.io/audio", {"id": "10de:1aef"}, **settings))

    both()
    look = output_of(rig, "list")
    return mended_by(rig, look, lambda remedy: both(**pci.pasted(remedy, "unit")), offers=2)


@row(
    f"{REASONS}.not_pci",
    problem="is a vfio-ccw device",
    remedy="leave it out of every resource, and use a plugin made for that kind of device",
)
def mediated_device_of_another_bus(rig):
    rig.host.add(GPU, group=1)
    rig.host.add(CARD, "1014:0001", group=3, driver="vendor")
    rig.host.add_mdev(pci.MDEV, CARD, "io", "IO", group=9)
    rig.host.set(CARD, "mdev_supported_types/io/device_api", "vfio-ccw")
    declare(rig, gpus(), resource("a.io/mdev", {"mdevType": "io"}))
    return mended_by(rig, doctor(rig), lambda _: declare(rig, gpus()), offers=1)


@row(
    "doctor.devicechecks._no_reset",
    problem="has no reset method",
    remedy="it stays with its first namespace until a reboot; name that under `retainFor` in its "
    "resource, or let any namespace follow with `reclaimPolicy: reuse`",
)
def card_without_a_reset(rig):
    rig.host.add(GPU, group=1, attributes={"reset_method": ""})
    declare(rig, gpus())

    def accept(remedy):
        declare(rig, gpus() | pci.pasted(remedy, "reclaimPolicy"))

    return mended_by(rig, doctor(rig), accept, offers=1)


def _drives(*addresses):
    return resource("a.io/disk", {"address": addresses}, prepare=True, reclaimPolicy="reuse")


@row(
    f"{REASONS}.tied_to_provider",
    problem="is behind Intel VMD",
    remedy="turn VMD off in the firmware; or, to give one VM all the drives behind it, select only "
    "0000:00:0e.0",
)
def drive_behind_vmd(rig, stepped):
    pci.add_vmd(rig.host)
    declare(rig, _drives(VMD, VMD_DRIVE))
    return pci.refusal_of_prepare(rig, lambda _: declare(rig, _drives(VMD)), offers=1)


@row(
    "doctor.devicechecks._behind_vmd",
    problem="is behind Intel VMD",
    remedy="turn VMD off in the firmware, which gives the device an ordinary address",
)
def address_that_kubevirt_cannot_take(rig):
    pci.add_vmd(rig.host, drive_on="vfio-pci")
    declare(rig, resource("a.io/disk", {"id": "144d:a808"}, reclaimPolicy="reuse"))

    def turn_vmd_off(_):
        for address in VMD_DRIVE, pci.VMD_PORT, VMD:
            rig.host.remove(address)
        pci.add_drive(rig.host, OTHER, group=2, driver="vfio-pci")

    return mended_by(rig, doctor(rig), turn_vmd_off, offers=1)


def _missing_node(rig, node, **settings):
    rig.host.add(GPU, group=1)
    declare(rig, gpus(**settings))
    (rig.host.root / node).unlink()


def _set_interface(rig):
    return lambda remedy: declare(rig, gpus() | pci.pasted(remedy, "interface"))


@row(
    f"{REASONS}.no_node",
    problem="needs /dev/vfio/1, which does not exist",
    remedy="mount the node's /dev/vfio here; if the node itself lacks that file, reboot it",
)
def group_without_its_node(rig):
    _missing_node(rig, "dev/vfio/1")
    return mended_by(rig, doctor(rig), lambda _: rig.host.node(1).touch(), offers=1)


@row(
    f"{REASONS}.no_node",
    problem="needs /dev/iommu, which does not exist",
    remedy="load the module iommufd and mount its node here, or set `interface: auto`",
)
def cdev_without_iommufd(rig):
    rig.host.cdevs = True
    _missing_node(rig, "dev/iommu", interface="cdev")
    return mended_by(rig, doctor(rig), _set_interface(rig), offers=1)


@row(
    f"{REASONS}.no_cdev",
    problem="has no node in /dev/vfio/devices",
    remedy="use a kernel with CONFIG_VFIO_DEVICE_CDEV, or set `interface: auto`",
)
def kernel_without_cdevs(rig):
    rig.host.add(GPU, group=1)
    declare(rig, gpus(interface="cdev"))
    return mended_by(rig, doctor(rig), _set_interface(rig), offers=1)


@row(
    f"{REASONS}.unreadable",
    problem="0000:01:00.0 cannot be read",
    remedy="it is offered again once that can be read; if that lasts, reseat the device",
)
def card_that_cannot_be_read(rig):
    rig.host.add(GPU, group=1, attributes={"vendor": "garbage"})
    return mended_by(rig, doctor(rig), lambda _: pci.replug(rig.host, GPU, group=1), offers=1)


@row(
    f"{REASONS}.unreadable",
    problem="0000:01:00.0 does not answer",
    remedy="it is offered again once it answers; if `dmesg` shows a hung driver, reboot",
)
def card_that_hangs(sick_rig):
    rig = sick_rig
    rig.host.add(GPU, group=1)
    declare(rig, gpus())
    start(rig, "a.io/gpu", "--rescan-interval=0.2")
    rig.injector.arm(Step(ANY, ANY, "read", f"{GPU}/power_state"), HANG)
    health_becomes(rig, "a.io/gpu", {GPU: False})

    def answer(_):
        rig.injector.lift()
        health_becomes(rig, "a.io/gpu", {GPU: True})

    return Trouble(doctor(rig), answer)


def _lost(rig, name, device_id, remove, put_back):
    """A served device that leaves the host, and is Healthy again once it is put back."""
    start(rig, name)
    health_becomes(rig, name, {device_id: True})
    remove()

    def follow(_):
        put_back()
        health_becomes(rig, name, {device_id: True})

    return Trouble(doctor(rig), follow)


@row(
    f"{REASONS}.gone",
    problem="0000:01:00.0 is gone from the host",
    remedy="plug it in again, or run `echo 1 > /sys/bus/pci/rescan` on the node or in the "
    "container `prepare`",
)
def card_that_is_gone(rig):
    def plug():
        rig.host.add(GPU, group=1)

    plug()
    declare(rig, gpus())
    return _lost(rig, "a.io/gpu", GPU, lambda: rig.host.remove(GPU), plug)


@row(
    f"{REASONS}.gone",
    problem="1-2 is gone from the host",
    remedy="plug it in again; a VM that had it then needs a restart",
)
def usb_device_that_is_gone(rig, stepped):
    usb.plug(rig.host, "1-2", 5)
    declare(rig, resource("a.io/dongle", {"usbId": usb.DONGLE}))
    return _lost(
        rig,
        "a.io/dongle",
        "1-2",
        lambda: usb.unplug(rig.host, "1-2"),
        lambda: usb.plug(rig.host, "1-2", 6),
    )


@row(
    f"{REASONS}.gone",
    problem=f"{pci.MDEV} is gone from the host",
    remedy="make it again with the tool that made it, or declare it under `prepare.create`",
)
def mediated_device_that_is_gone(rig):
    def make():
        rig.host.add_mdev(pci.MDEV, CARD, "mtty-1", "MTTY-1", group=9)

    def remove():  # only one that a pod has stays listed
        run_pod(rig, "vm", {"a.io/mdev": [pci.MDEV]})
        rig.host.remove(pci.MDEV)

    rig.host.add(CARD, group=3, driver="vendor")
    make()
    declare(rig, resource("a.io/mdev", {"mdevType": "mtty-1"}))
    return _lost(rig, "a.io/mdev", pci.MDEV, remove, make)


@row(
    f"{REASONS}.replaced",
    problem="0000:01:00.0 is now a 10de:20b0",
    remedy="put the device back, or change the configuration",
)
def card_of_another_model(rig):
    rig.host.add(GPU, group=1)
    declare(rig, gpus())
    start(rig, "a.io/gpu")
    pci.replug(rig.host, GPU, "10de:20b0", group=1)
    health_becomes(rig, "a.io/gpu", {GPU: False})

    def ask_for_it():
        try:
            return str(rig.plugin("a.io/gpu").allocate([GPU]))
        except grpc.RpcError as error:
            return error.details()

    def change_the_configuration(_):
        declare(rig, resource("a.io/gpu", {"id": "10de:20b0"}))
        health_becomes(rig, "a.io/gpu", {GPU: True})

    return Trouble(ask_for_it, change_the_configuration)


@row(
    f"{REASONS}.replugged",
    problem="has been replugged",
    remedy="the VM needs a restart, which gives it a new pod",
)
def usb_device_that_is_replugged_under_a_vm(rig, stepped):
    wanted = {"a.io/dongle": ["1-2"]}
    usb.plug(rig.host, "1-2", 5)
    declare(rig, resource("a.io/dongle", {"usbId": usb.DONGLE}))
    plugin = start(rig, "a.io/dongle")
    run_pod(rig, "old", wanted)
    usb.unplug(rig.host, "1-2")
    health_becomes(rig, "a.io/dongle", {"1-2": False})
    usb.plug(rig.host, "1-2", 6)

    def start_the_container():
        try:
            return str(plugin.pre_start(["1-2"]))
        except grpc.RpcError as error:
            return error.details()

    def restart_the_vm(_):
        rig.host.end_pod("old")
        rig.kubelet.delete("old")
        health_becomes(rig, "a.io/dongle", {"1-2": True})
        run_pod(rig, "new", wanted)

    return Trouble(start_the_container, restart_the_vm)
