"""The remedies for a device that is out of service: quarantined, faulty, or about to be changed."""

from tests.remedies import pci
from tests.remedies.pci import GPU, declare, gpus
from tests.remedies.storage import reasons
from tests.remedies.table import Trouble, commands_in_remedy, row
from tests.support import health_becomes, run_pod, start

NAME = "a.io/gpu"
ON_HOLD = "core.reasons.on_hold"
CLEAR = f"run `vfio-device-plugin quarantine --clear {GPU}`"


def _served(rig):
    rig.host.add(GPU, group=1)
    declare(rig, gpus())
    start(rig, NAME, "--rescan-interval=0.2")


def _ended_by_clear(rig):
    health_becomes(rig, NAME, {GPU: False})

    def follow(remedy):
        commands_in_remedy(rig)(remedy)
        health_becomes(rig, NAME, {GPU: True})

    return Trouble(reasons(rig), follow)


@row(ON_HOLD, problem="is quarantined: fan", remedy=CLEAR)
def quarantined_card(rig):
    _served(rig)
    pci.succeed(rig, "quarantine", GPU, "--reason=fan")
    return _ended_by_clear(rig)


@row(
    ON_HOLD,
    problem="had a fatal PCIe error",
    remedy=f"see `dmesg`; once it is repaired, {CLEAR}",
)
def card_with_a_fatal_error(rig):
    _served(rig)
    rig.host.set(GPU, "aer_dev_fatal", "TOTAL_ERR_FATAL 1")
    return _ended_by_clear(rig)


@row(
    ON_HOLD,
    problem="is kept from new pods, since `prepare`",
    remedy="that waits until it and the devices that change with it are free, so stop the pods and "
    "processes that `status` shows on them",
)
def free_vf_whose_card_waits_for_a_new_count(rig, stepped, watch, holders):
    """No pod has the third VF, but a pod has the first and a process on the host the second."""
    rig.host.add(pci.CARD, "8086:1592", group=3, driver="ice", attributes=pci.SRIOV)
    declare(rig, pci.vfs(3))
    pci.succeed(rig, "prepare")
    first, second, _third = stepped.vfs(pci.CARD)
    start(rig, "a.io/vf")
    run_pod(rig, "vm", {"a.io/vf": [first]})
    process = holders.hold(rig.host.node(rig.host.group(second)))
    watch()
    declare(rig, pci.vfs(4))

    def stop_them(_):
        shown = pci.succeed(rig, "status").stdout
        assert "name-of-vm" in shown and str(process.pid) in shown
        rig.kubelet.delete("vm")
        rig.host.end_pod("vm")
        holders.release(process)

    return pci.mended_by(rig, reasons(rig), stop_them, offers=4)
