"""The remedies for a node as a whole: its firmware, its kernel, its runtime and its kubelet.

A row changes the simulated host as the reboot after a change of firmware or kernel would.
"""

import shutil
import socket

import yaml

from deviceplugin.sim.rig import until
from tests.remedies import pci
from tests.remedies.pci import GPU, OTHER, declare, gpus, mended_by, replug
from tests.remedies.table import Trouble, commands_in_remedy, doctor, row
from tests.support import start

IOMMU_OFF = "core.devices.devicereasons.iommu_off"
FOR_INTEL = "add `intel_iommu=on iommu=pt` to the kernel command line, and reboot"


def _without_iommu(rig, cpuinfo):
    rig.host.add(GPU, group=None, driver=None)
    rig.host.write("proc/cpuinfo", cpuinfo)
    return mended_by(rig, doctor(rig), lambda _: replug(rig.host, GPU, group=1), offers=1)


@row(IOMMU_OFF, problem="the IOMMU is off", remedy=f"enable VT-d in the firmware, {FOR_INTEL}")
def iommu_off_on_intel(rig):
    return _without_iommu(rig, "vendor_id : GenuineIntel")


@row(
    IOMMU_OFF,
    problem="the IOMMU is off",
    remedy="enable AMD-Vi (IOMMU) in the firmware, add `iommu=pt` to the kernel command line "
    "(and take `amd_iommu=off` out of it), and reboot",
)
def iommu_off_on_amd(rig):
    return _without_iommu(rig, "vendor_id : AuthenticAMD")


@row(
    IOMMU_OFF,
    problem="the IOMMU is off",
    remedy=f"enable it in the firmware (VT-d, AMD-Vi or the SMMU), on Intel {FOR_INTEL}",
)
def iommu_off_on_another_processor(rig):
    return _without_iommu(rig, "CPU implementer : 0x41")


@row(
    IOMMU_OFF,
    problem="is itself a virtual machine",
    remedy="have its hypervisor give it a virtual IOMMU (with QEMU, `-device intel-iommu`), add "
    "`intel_iommu=on` to its kernel command line, and reboot; few clouds offer that",
)
def iommu_off_in_a_vm(rig):
    return _without_iommu(rig, "vendor_id : GenuineIntel\nflags : fpu hypervisor")


@row(
    "core.devices.devicereasons.no_group",
    problem="0000:01:00.0 has no IOMMU group",
    remedy="turn on the IOMMU for its slot in the firmware, take any option that exempts it (such "
    "as `intel_iommu=igfx_off`) out of the kernel command line, and reboot",
)
def card_that_the_iommu_leaves_out(rig):
    rig.host.add(GPU, group=None, driver=None)
    rig.host.add(OTHER, group=2)
    declare(rig, gpus())
    return mended_by(rig, doctor(rig), lambda _: replug(rig.host, GPU, group=1), offers=2)


@row(
    "core.devices.devicereasons.no_interrupt_remapping",
    problem="does not remap interrupts",
    remedy="take `intremap=off` out of the kernel command line, turn on interrupt remapping or "
    "x2APIC in the firmware (in a VM, `intremap=on` on its virtual IOMMU), and reboot",
)
def no_interrupt_remapping(rig):
    rig.host.add(GPU, group=1)
    rig.host.write("proc/cmdline", "quiet intremap=off")
    return mended_by(rig, doctor(rig), lambda _: rig.host.write("proc/cmdline", "quiet"), offers=1)


def _in_no_iommu_mode(rig, **settings):
    rig.host.add(GPU, group=1)
    rig.host.node(1).rename(rig.host.node("noiommu-1"))
    declare(rig, gpus(**settings))


@row(
    "core.devices.devicereasons.unprotected",
    problem="is in no-IOMMU mode, where a pod could",
    remedy="turn the IOMMU on, or accept that with `allowNoIommu: true` on its resource",
)
def no_iommu_mode(rig):
    _in_no_iommu_mode(rig)

    def accept(remedy):
        declare(rig, gpus() | pci.pasted(remedy, "allowNoIommu"))

    return mended_by(rig, doctor(rig), accept, offers=1)


@row(
    "doctor.devicechecks._no_iommu_mode",
    problem="no-IOMMU mode",
    remedy="turn the IOMMU on, and take `allowNoIommu` out",
)
def accepted_no_iommu_mode(rig):
    _in_no_iommu_mode(rig, allowNoIommu=True)

    def turn_it_on(_):
        rig.host.node("noiommu-1").rename(rig.host.node(1))
        declare(rig, gpus())

    return mended_by(rig, doctor(rig), turn_it_on, offers=1)


@row(
    "core.devices.devicereasons.reserved_memory",
    problem="(RMRR)",
    remedy="turn off the firmware's monitoring of that slot, or update the firmware, and reboot",
)
def memory_that_the_firmware_reserves(rig):
    rig.host.add(GPU, group=1)
    regions = "sys/kernel/iommu_groups/1/reserved_regions"
    rig.host.write(regions, "0x1000 0x1fff direct")
    return mended_by(rig, doctor(rig), lambda _: rig.host.write(regions, ""), offers=1)


@row(
    "doctor.hostchecks._no_vfio_driver",
    problem="the driver vfio-pci is not loaded",
    remedy="give a resource `prepare: true`, with `prepare.watch: true` in the chart, which loads "
    "it; or run `modprobe vfio-pci`, and for later boots "
    "`echo vfio-pci > /etc/modules-load.d/vfio-pci.conf`",
)
def vfio_pci_not_loaded(rig, stepped):
    rig.host.add(GPU, group=1, driver="nouveau")
    shutil.rmtree(rig.host.root / "sys/bus/pci/drivers/vfio-pci")
    declare(rig, gpus())
    return mended_by(
        rig, doctor(rig), lambda _: declare(rig, gpus(prepare=True)), offers=1, prepares=True
    )


@row(
    "doctor.hostchecks._no_iommu_backend",
    problem="neither vfio_iommu_type1 nor iommufd is loaded",
    remedy="run `modprobe vfio_iommu_type1`, and load it at boot as you do vfio-pci",
)
def no_iommu_backend(rig):
    def modprobe(module):
        rig.host.write(f"sys/module/{module}/refcnt", 0)

    rig.host.add(GPU, group=1)
    modprobe("vfio")
    return mended_by(rig, doctor(rig), lambda _: modprobe("vfio_iommu_type1"), offers=1)


@row(
    "doctor.remedies.why_no_groups",
    problem="sysfs shows no PCI device",
    remedy="check that --host-root is where the host's sys/ is",
)
def wrong_host_root(rig):
    rig.host.add(GPU, group=1)
    wrong = ["list", "--host-root", str(rig.host.root / "sys")]
    return pci.wrong_command(rig, wrong, lambda _: None, offers=1)


@row(
    "doctor.hostchecks._cdi_off",
    problem="containerd has CDI off",
    remedy="set `enable_cdi = true` in containerd's config.toml, and restart it",
)
def containerd_without_cdi(rig):
    def set_in_containerd(line):
        plugin = '[plugins."io.containerd.grpc.v1.cri"]'
        rig.host.write("etc/containerd/config.toml", f"version = 2\n{plugin}\n{line}")

    rig.host.add(GPU, group=1)
    declare(rig, gpus(cdi=True))
    set_in_containerd("enable_cdi = false")
    return mended_by(
        rig, doctor(rig), lambda remedy: set_in_containerd(remedy.split("`")[1]), offers=1
    )


@row(
    "doctor.hostchecks._kubelet_unreachable",
    problem="kubelet.sock is missing",
    remedy="start kubelet, or say where it is with --kubelet-dir (`devicePluginDir` in the chart)",
)
def kubelet_not_running(rig):
    rig.host.add(GPU, group=1)
    return mended_by(rig, doctor(rig), lambda _: rig.kubelet.start(), offers=1)


def _serve(rig):
    def follow(_):
        rig.serve()
        assert rig.plugin("a.io/gpu").health == {GPU: True}

    return follow


@row(
    "doctor.hostchecks._serve_not_running",
    problem="`serve` has not run on this node",
    remedy="install the chart; or, if `serve` has another --state-dir, give that here too",
)
def serve_never_started(rig):
    rig.host.add(GPU, group=1)
    declare(rig, gpus())
    rig.kubelet.start()
    return Trouble(doctor(rig), _serve(rig))


@row(
    "doctor.hostchecks._serve_not_running",
    problem="`serve` is not running",
    remedy="mend what `kubectl logs --previous` shows for this node's pod of the plugin",
)
def serve_that_fails_to_start(rig):
    rig.host.add(GPU, group=1)
    declare(rig, gpus())
    start(rig, "a.io/gpu")
    until((rig.state_dir / "served.json").exists)
    rig.kill()
    rig.serve("--rescan-interval=often")
    rig.process.wait()

    def follow(remedy):
        assert "--rescan-interval" in rig.log
        _serve(rig)(remedy)

    return Trouble(doctor(rig), follow)


@row(
    "doctor.hostchecks._fewer_than_expected",
    problem="has only 1 of the 3 devices expected",
    remedy="run `vfio-device-plugin list --all`, and mend what it says of each; put back a card "
    "that it does not list, or lower `expect`",
)
def fewer_cards_than_expected(rig, stepped):
    rig.host.add(GPU, group=1)
    rig.host.add(OTHER, group=2, driver="nouveau")
    declare(rig, gpus(expect=3))

    def mend_and_put_back(_):
        commands_in_remedy(rig)(pci.listed(rig)[OTHER]["reason"])
        rig.host.add(pci.CARD, group=3)

    return mended_by(rig, doctor(rig), mend_and_put_back, offers=3)


@row(
    "doctor.hostchecks._labels_unknown",
    problem="this node's labels are not known",
    remedy="set `cluster.enabled: true` in the chart, or give --node-label",
)
def labels_unknown(rig):
    rig.host.add(GPU, group=1)
    declare(rig, gpus(nodeSelector={"pool": "gpu"}))
    options = []

    def give_the_label(_):
        options.append("--node-label=pool=gpu")
        assert "a.io/gpu" in pci.succeed(rig, "list", *options).stdout

    return Trouble(lambda: doctor(rig, *options)(), give_the_label)


@row(
    "doctor.hostchecks._same_name_as_kubevirt",
    problem="KubeVirt's own plugin, or NVIDIA's, serves a.io/gpu too",
    remedy="apply the patch of the command `kubevirt`, which stops KubeVirt's; "
    "`init --nvidia-names` prints the steps for NVIDIA's",
)
def kubevirts_plugin_under_our_name(rig):
    rig.host.add(GPU, group=1)
    declare(rig, gpus())
    rig.kubelet.start()
    plugin = socket.socket(socket.AF_UNIX)
    plugin.bind(f"{rig.kubelet.checkpoint.parent}/kubevirt-a.io-gpu.sock")
    plugin.listen()

    def apply_the_patch(_):
        patch = yaml.safe_load(pci.succeed(rig, "kubevirt").stdout)
        (entry,) = patch["spec"]["configuration"]["permittedHostDevices"]["pciHostDevices"]
        if entry["resourceName"] == "a.io/gpu" and entry["externalResourceProvider"]:
            plugin.close()  # as virt-handler does

    return mended_by(rig, doctor(rig), apply_the_patch, offers=1)
