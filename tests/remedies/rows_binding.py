"""The remedies for a PCI device that is not yet on VFIO, or whose IOMMU group is not."""

import threading

from tests import homelab, usb
from tests.remedies import pci
from tests.remedies.pci import AUDIO, GPU, OTHER, declare, gpus, mended_by, mended_by_command
from tests.remedies.table import doctor, output_of, row
from tests.support import resource

WRITE_PREPARE = (
    "write `prepare: true` in the resource a.io/gpu, with `prepare.watch: true` in the chart; or "
    "run `vfio-device-plugin bind ...`"
)


@row(
    "core.devices.devicereasons.not_bound",
    problem="0000:01:00.0 is on driver nouveau",
    remedy="run `vfio-device-plugin bind 0000:01:00.0`",
)
def card_on_its_host_driver(rig, stepped):
    rig.host.add(GPU, group=1, driver="nouveau")
    declare(rig, gpus())
    return mended_by_command(rig, doctor(rig), offers=1)


def _declare_prepare(rig, watch):
    def step(_):
        declare(rig, gpus(prepare=True))
        watch()

    return step


@row("doctor.remedies._remedy_for_binding", problem="is on driver nouveau", remedy=WRITE_PREPARE)
def card_on_its_host_driver_and_no_shell(rig, watch):
    rig.host.add(GPU, group=1, driver="nouveau")
    declare(rig, gpus())
    return mended_by(rig, doctor(rig), _declare_prepare(rig, watch), offers=1)


@row("doctor.remedies._remedy_for_blocked_group", problem="is not viable", remedy=WRITE_PREPARE)
def audio_on_its_host_driver_and_no_shell(rig, watch):
    rig.host.add(GPU, group=1)
    rig.host.add(AUDIO, "10de:1aef", group=1, driver="snd_hda_intel", pci_class="040300")
    declare(rig, gpus())
    return mended_by(rig, doctor(rig), _declare_prepare(rig, watch), offers=1)


@row(
    "doctor.remedies._remedy_for_step",
    problem="is on driver nouveau",
    remedy="run `vfio-device-plugin prepare`, or set `prepare.watch: true` in the chart",
)
def prepare_has_not_run(rig, stepped):
    rig.host.add(GPU, group=1, driver="nouveau")
    declare(rig, gpus(prepare=True))
    return mended_by_command(rig, output_of(rig, "list"), offers=1)


@row(
    "doctor.remedies._remedy_for_step",
    problem="is on driver nouveau",
    remedy="wait for `prepare`, which is at work",
)
def prepare_is_at_work(rig, stepped, watch):
    rig.host.add(GPU, group=1, driver="nouveau")
    declare(rig, gpus(prepare=True))
    may_write = threading.Event()
    stepped.on_write = lambda: may_write.wait(10)
    watch()
    return mended_by(rig, output_of(rig, "list"), lambda _: may_write.set(), offers=1)


@row(
    "core.devices.devicereasons.not_bound",
    problem="but the bind failed",
    remedy="mend what `dmesg` says of it, then run `vfio-device-plugin bind 0000:01:00.0`",
)
def failed_bind(rig, stepped):
    rig.host.add(GPU, group=1, driver=None, attributes={"driver_override": "vfio-pci"})
    return mended_by_command(rig, doctor(rig), offers=1)


@row(
    "core.devices.devicereasons.blocked",
    problem="0000:00:1e.0 is on driver shpchp",
    remedy="run `vfio-device-plugin bind 0000:01:00.0`",
)
def bridge_on_a_driver_that_blocks(rig, stepped):
    rig.host.add("00:1e.0", group=1, driver="shpchp", pci_class="060400")
    rig.host.add(GPU, group=1)
    return mended_by_command(rig, doctor(rig), offers=1)


@row(
    "core.devices.devicereasons.blocked",
    problem="is not viable",
    remedy="unbind ACPI0001:00 from i2c_designware, or keep that driver from loading at boot",
)
def member_that_is_not_pci(rig):
    rig.host.add(GPU, group=1)
    driver = rig.host.root / "sys/kernel/iommu_groups/1/devices/ACPI0001:00/driver"
    driver.parent.mkdir()
    driver.symlink_to("../drivers/i2c_designware")
    return mended_by(rig, doctor(rig), lambda _: driver.unlink(), offers=1)


def _three_cards_in_one_group(rig):
    rig.host.add(GPU, group=1, driver="nouveau")
    for address in OTHER, pci.CARD:
        rig.host.add(address, "1102:0012", group=1, driver="snd_hda_intel", pci_class="040300")


GIVE_UP_ALL = (
    "move one to another slot, or give up all: select them in a resource that has "
    "`prepare: true`, or run `vfio-device-plugin bind 0000:01:00.0 0000:02:00.0 0000:03:00.0`"
)


@row("core.devices.devicereasons.shared", problem="the unrelated device", remedy=GIVE_UP_ALL)
def cards_in_one_group(rig, stepped):
    _three_cards_in_one_group(rig)
    return mended_by_command(rig, output_of(rig, "bind", GPU), offers=1)


@row("core.devices.devicereasons.shared", problem="the unrelated device", remedy=GIVE_UP_ALL)
def cards_in_one_group_and_no_shell(rig, stepped):
    _three_cards_in_one_group(rig)
    declare(rig, gpus(prepare=True))
    whole_group = resource("a.io/gpu", {"address": [GPU, OTHER, pci.CARD]}, prepare=True)
    return pci.refusal_of_prepare(rig, lambda _: declare(rig, whole_group), offers=1)


def _move_the_gpu(rig):
    return lambda _: pci.replug(rig.host, GPU, group=7, driver="nouveau")


@row(
    "core.devices.devicereasons.shared",
    problem="the unrelated device 0000:02:00.0",
    remedy="move one of the two to another slot",
)
def card_in_the_group_of_a_mounted_disk(rig, stepped):
    rig.host.add(GPU, group=1, driver="nouveau")
    pci.add_drive(rig.host, OTHER, group=1, attributes=pci.DISK)
    rig.host.write("proc/1/mountinfo", pci.MOUNTED)
    declare(rig, gpus(prepare=True))
    return pci.refusal_of_prepare(rig, _move_the_gpu(rig), offers=1)


@row(
    "doctor.remedies._why_chipset_stays",
    problem="0000:00:1f.4 is part of the chipset",
    remedy="leave it to the host, and move any card that shares its IOMMU group to another slot",
)
def selector_that_matches_the_chipset(rig, stepped):
    smbus = rig.host.add("00:1f.4", "8086:a323", group=1, driver="i801_smbus", pci_class="0c0500")
    rig.host.add(GPU, "8086:56a0", group=2)
    intel = resource("a.io/intel", {"vendor": "8086"})
    declare(rig, intel)
    without_smbus = intel | {"exclude": [{"address": smbus}]}
    return mended_by(rig, output_of(rig, "list"), lambda _: declare(rig, without_smbus), offers=1)


@row(
    "doctor.remedies._remedy_for_obstacle",
    problem="/dev/nvme0n1 is mounted at /data",
    remedy="; end that first, or do without 0000:02:00.0",
)
def drive_that_the_host_uses(rig, stepped):
    pci.add_drive(rig.host, OTHER, group=2, attributes=pci.DISK)
    rig.host.write("proc/1/mountinfo", pci.MOUNTED)
    declare(rig, resource("a.io/disk", {"address": OTHER}, reclaimPolicy="reuse"))

    def unmount_and_bind(_):
        rig.host.write("proc/1/mountinfo", "")
        pci.succeed(rig, "bind", OTHER)

    return mended_by(rig, output_of(rig, "list"), unmount_and_bind, offers=1)


@row(
    "core.devices.devicereasons.excluded",
    problem="can only be bound together with 0000:01:00.1",
    remedy="take 0000:01:00.1 out of `exclude`, or exclude both",
)
def excluded_audio(rig, stepped):
    rig.host.add(GPU, group=1, driver="nouveau")
    rig.host.add(AUDIO, "10de:1aef", group=1, driver="snd_hda_intel", pci_class="040300")
    declare(rig, gpus(prepare=True, exclude=[{"address": AUDIO}]))
    return pci.refusal_of_prepare(rig, lambda _: declare(rig, gpus(prepare=True)), offers=1)


@row(
    "core.devices.devicereasons.bridge",
    problem="is a bridge, which VFIO cannot pass",
    remedy="pass the devices behind it",
)
def bind_of_a_bridge(rig, stepped):
    port = rig.host.add("00:01.0", group=1, driver="pcieport", pci_class="060400")
    rig.host.add(GPU, group=1, driver="nouveau", under=[port])
    return pci.wrong_command(rig, ["bind", port], lambda _: pci.succeed(rig, "bind", GPU), offers=1)


@row(
    "core.devices.devicereasons.no_such_device",
    problem="this host has no device 0000:02:00.0",
    remedy="run `vfio-device-plugin list --all`, and name one that it shows",
)
def bind_of_a_wrong_address(rig, stepped):
    rig.host.add(GPU, group=1, driver="nouveau")
    return pci.wrong_command(
        rig, ["bind", OTHER], lambda _: pci.succeed(rig, "bind", *pci.listed(rig)), offers=1
    )


@row(
    "plans.drivers._bindable_devices",
    problem="is a mediated device",
    remedy="it needs no binding: select it by its `mdevType`",
)
def bind_of_a_mediated_device(rig):
    rig.host.add(GPU, group=1, driver="vendor")
    rig.host.add_mdev(pci.MDEV, GPU, "mtty-1", "MTTY-1", group=9)
    declare(rig, gpus())
    selected = resource("a.io/mdev", {"mdevType": "mtty-1"})
    return pci.wrong_command(rig, ["bind", pci.MDEV], lambda _: declare(rig, selected), offers=1)


@row(
    "plans.drivers._bindable_devices",
    problem="is a USB device",
    remedy="it needs no binding: select it by its `usbId` or `usbPort`",
)
def bind_of_a_usb_device(rig, stepped):
    usb.plug(rig.host, "1-2", 5)
    selected = resource("a.io/dongle", {"usbId": usb.DONGLE})
    return pci.wrong_command(rig, ["bind", "1-2"], lambda _: declare(rig, selected), offers=1)


@row(
    "plans.driverphases._why_drive_stays_bound",
    problem="is a storage controller",
    remedy="it stays on VFIO until you run `vfio-device-plugin unbind 0000:02:00.0`",
)
def drive_that_is_no_longer_selected(rig, stepped):
    rig.host.add(OTHER, group=2, driver="ahci", pci_class="010601")
    declare(rig, gpus(prepare=True))
    pci.succeed(rig, "prepare")
    declare(rig)
    return mended_by_command(rig, output_of(rig, "prepare", "--restore"), offers=0)


@row(
    "doctor.findings._joint_remedy",
    problem="the same holds for 0000:02:00.0",
    remedy="write `prepare: true` in the resource a.io/gpu1...; then likewise for the others",
)
def cards_of_two_resources(rig, stepped):
    cards = {"a.io/gpu1": GPU, "a.io/gpu2": OTHER}
    for group, address in enumerate(cards.values()):
        rig.host.add(address, group=group, driver="nouveau")

    def both(**settings):
        declare(rig, *(resource(name, {"address": at}, **settings) for name, at in cards.items()))

    both()
    return mended_by(rig, doctor(rig), lambda _: both(prepare=True), offers=2, prepares=True)


@row(
    "doctor.remedies._remedy_for_first_device",
    problem="no device is bound to vfio-pci",
    remedy="run `vfio-device-plugin list --all --tree` to choose one, then "
    "run `vfio-device-plugin bind 0000:01:00.0`",
)
def bare_host(rig, stepped):
    rig.host.add(GPU, group=1, driver="nouveau")
    return mended_by_command(rig, doctor(rig), offers=1)


@row(
    "doctor.remedies._remedy_for_first_device",
    problem="no resource on this node selects one",
    remedy="run `vfio-device-plugin init`, uncomment the devices that you want, "
    "and apply that file",
)
def bare_host_and_no_shell(rig, stepped):
    homelab.build(rig.host)
    declare(rig)

    def choose_all(_):
        rig.configure(homelab.uncommented(pci.succeed(rig, "init").stdout))

    return mended_by(rig, doctor(rig), choose_all, offers=3, prepares=True)


@row(
    "doctor.remedies._remedy_for_first_device",
    problem="no device is bound to vfio-pci",
    remedy="the host needs each of its GPUs, NICs and drives: "
    "run `vfio-device-plugin list --all`, and free one",
)
def host_that_needs_everything(rig, stepped):
    nic = {"net/eth0/flags": "0x1003"}
    rig.host.add(OTHER, "8086:1533", group=2, driver="igb", pci_class="020000", attributes=nic)

    def free_the_nic(_):
        assert "eth0 is up" in pci.listed(rig)[OTHER]["reason"]
        rig.host.set(OTHER, "net/eth0/flags", "0x1002")
        pci.succeed(rig, "bind", OTHER)

    return mended_by(rig, doctor(rig), free_the_nic, offers=1)
