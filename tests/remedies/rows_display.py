"""The remedies for the card that has the host's console. Each edit is pasted from the remedy."""

from tests.remedies import pci
from tests.remedies.pci import GPU, OTHER, declare, gpus, mended_by, pasted
from tests.remedies.table import doctor, output_of, row

BOOT_DISPLAY = "0000:01:00.0 is the boot display"
WORDED_IN = "core.state.bootdisplay.why_kept", "core.state.bootdisplay._remedy_that_allows"
KEY = 'allowBootDisplay: ["0000:01:00.0"]'


def _only_gpu(rig, driver="nouveau"):
    rig.host.add(GPU, group=1, driver=driver, attributes={"boot_vga": 1})
    rig.host.add(pci.AUDIO, "10de:1aef", group=1, driver=None, pci_class="040300")


def _paste_into_the_resource(rig, look):
    def paste(remedy):
        declare(rig, gpus() | pasted(remedy, "prepare"))

    return mended_by(rig, look, paste, offers=1, prepares=True)


@row(
    *WORDED_IN,
    problem=BOOT_DISPLAY,
    remedy=f"if the host can do without a console, write `prepare: {{{KEY}}}` in the resource "
    "a.io/gpu, with `prepare.watch: true` in the chart",
)
def only_gpu_of_a_resource(rig, stepped):
    _only_gpu(rig)
    declare(rig, gpus())
    return _paste_into_the_resource(rig, output_of(rig, "list"))


@row(
    *WORDED_IN, problem=BOOT_DISPLAY, remedy=f"write `prepare: {{{KEY}}}` in the resource a.io/gpu"
)
def only_gpu_that_prepare_refuses(rig, stepped):
    _only_gpu(rig)
    declare(rig, gpus(prepare=True))
    return _paste_into_the_resource(rig, doctor(rig))


@row(
    *WORDED_IN, problem=BOOT_DISPLAY, remedy=f"write `prepare: {{{KEY}}}` in the resource a.io/gpu"
)
def only_gpu_that_is_bound_from_boot(rig, stepped):
    _only_gpu(rig, "vfio-pci")
    declare(rig, gpus())
    return _paste_into_the_resource(rig, doctor(rig))


@row(
    *WORDED_IN,
    problem=BOOT_DISPLAY,
    remedy='write `allowBootDisplay: ["0000:01:00.0", "0000:02:00.0"]` under `prepare` in the '
    "resource a.io/gpu",
)
def only_gpu_while_another_nodes_is_allowed(rig, stepped):
    _only_gpu(rig)
    declare(rig, gpus(prepare={"allowBootDisplay": [OTHER]}))
    return pci.refusal_of_prepare(
        rig, lambda remedy: declare(rig, gpus(prepare=pasted(remedy, "allowBootDisplay"))), offers=1
    )


@row(
    *WORDED_IN,
    problem=BOOT_DISPLAY,
    remedy="if the host can do without a "
    'console, add `{name: vfio.local/10de_2236, selectors: [{address: "0000:01:00.0", '
    f'id: "10de:2236"}}], prepare: {{{KEY}}}}}` to `resources`, with `prepare.watch: true` in the '
    "chart",
)
def only_gpu_and_no_resource(rig, stepped):
    _only_gpu(rig)
    declare(rig)
    return mended_by(
        rig,
        output_of(rig, "list", "--all"),
        lambda remedy: declare(rig, pasted(remedy, "name")),
        offers=1,
        prepares=True,
    )


@row(
    *WORDED_IN,
    "doctor.remedies._remedy_for_first_device",
    problem="no device is bound to vfio-pci",
    remedy="of its GPUs, NICs and NVMe drives, the host could spare only its display: ... "
    "run `vfio-device-plugin bind --force 0000:01:00.0`",
)
def only_gpu_and_no_configuration(rig, stepped):
    _only_gpu(rig)
    return pci.mended_by_command(rig, doctor(rig), offers=1)


@row(
    *WORDED_IN,
    problem=BOOT_DISPLAY,
    remedy="to have a console, make another card primary in the firmware",
)
def bound_display_and_no_configuration(rig):
    _only_gpu(rig, "vfio-pci")
    return mended_by(rig, doctor(rig), lambda _: rig.host.set(GPU, "boot_vga", 0), offers=1)


@row(
    "core.devices.devicereasons.framebuffer",
    problem="the firmware's framebuffer (efifb)",
    remedy="add `video=efifb:off` to the kernel command line, and reboot",
)
def framebuffer_in_the_cards_memory(rig):
    rig.host.add(GPU, group=1)
    memory = f"c0000000-cfffffff : {GPU}"
    rig.host.write("proc/iomem", f"{memory}\n  c0000000-c02fffff : efifb")
    return mended_by(rig, doctor(rig), lambda _: rig.host.write("proc/iomem", memory), offers=1)
