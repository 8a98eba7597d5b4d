import pytest
from msgspec.structs import replace

from deviceplugin.core.devices.notes import Binding
from deviceplugin.core.reasons import Refused
from deviceplugin.core.selection.resources import Config, Preparation
from deviceplugin.core.state.devicenotes import DeviceNotes
from deviceplugin.core.state.hostfacts import DeviceDetails, HostFacts, UsageScan
from deviceplugin.core.state.usage import Usage
from deviceplugin.look.facts import state_with
from deviceplugin.plans import drivers, preview, vfs
from deviceplugin.plans.steps import VfChange
from tests.decisions.hosts import (
    AUDIO,
    GPU,
    HOST,
    NAME,
    PF,
    SOLO,
    VF,
    changed,
    device,
    inventory,
    owner,
    process,
    resource,
)

BRIDGE = "0000:00:1e.0"
CARD = device(GPU, 1, "nouveau"), device(AUDIO, 1, "snd")
UNBOUND, CROWDED = inventory(*CARD), inventory(*CARD, device(SOLO, 1, "nvme"))
BRIDGED = inventory(device(BRIDGE, 1, "shpchp", pci_class="060400"), *CARD)
SRIOV = changed(PF, driver="ice")
BOTH = {GPU: "vfio-pci", AUDIO: "vfio-pci"}


def facts(host, usage=None, granted=(), **details):
    usage = usage or Usage()
    scan = UsageScan(
        usage, "kubelet.sock", True, granted=None if granted is None else dict(granted)
    )
    return HostFacts(
        state_with(host, Config(), usage),
        scan,
        lambda _: DeviceDetails(**details),
    )


def outcome(plan, *arguments, **keywords):
    """Each device's next driver, or the causes of the refusal."""
    try:
        return {move.device.id: move.driver for move in plan(*arguments, **keywords)}
    except Refused as refusal:
        return {reason.cause for reason in refusal.reasons}


@pytest.mark.parametrize(
    ("addresses", "now", "plain", "forced"),
    [
        ([GPU], facts(UNBOUND), BOTH, BOTH),
        ([GPU], facts(HOST), {}, {}),
        ([GPU], facts(BRIDGED), {BRIDGE: None, **BOTH}, {BRIDGE: None, **BOTH}),
        ([BRIDGE], facts(BRIDGED), {"unsupported"}, {"unsupported"}),
        ([SOLO], facts(UNBOUND), {"gone"}, {"gone"}),
        ([GPU], facts(CROWDED), {"in-use"}, BOTH),
        ([GPU, SOLO], facts(CROWDED), {**BOTH, SOLO: "vfio-pci"}, {**BOTH, SOLO: "vfio-pci"}),
        ([GPU], facts(UNBOUND, boot_display=True), {"in-use"}, BOTH),
        ([GPU], facts(UNBOUND, host_uses=("mounted",)), {"in-use"}, BOTH),
        ([PF], facts(SRIOV), {"unsupported"}, {PF: "vfio-pci"}),
        ([PF], facts(SRIOV, Usage((owner("pod", VF),))), {"owned", "unsupported"}, {"owned"}),
    ],
)
def test_bind(addresses, now, plain, forced):
    assert outcome(drivers.plan_bind, addresses, now) == plain
    assert outcome(drivers.plan_bind, addresses, now, force=True) == forced


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        (facts(HOST), {GPU: None, AUDIO: None}),
        (
            facts(
                HOST,
                Usage(
                    notes=dict.fromkeys(BOTH, DeviceNotes(binding=Binding("", "old", None, None)))
                ),
            ),
            {GPU: "old", AUDIO: "old"},
        ),
        (facts(UNBOUND), {}),
        (facts(HOST, Usage((owner("pod", AUDIO),))), {"owned"}),
        (facts(HOST, Usage(processes={AUDIO: (process(),)})), {"held"}),
        (facts(HOST, granted={AUDIO: "ns/pod"}), {"owned"}),
        (facts(HOST, granted=None), {"held"}),
    ],
)
def test_unbind(now, expected):
    assert outcome(drivers.plan_unbind, [GPU], now) == expected


def test_the_vf_count_changes_only_while_the_vfs_are_free():
    def plan(count, usage=None):
        return vfs.plan_vfs(SRIOV.devices[PF], count, facts(SRIOV, usage, total_vfs=4))

    assert plan(1) is None
    assert (plan(4).change, plan(4).obstacles, plan(4).takes) == (VfChange(PF, 1, 4), (), (VF,))
    assert plan(4, Usage((owner("pod", VF),))).obstacles[0].cause == "owned"
    assert not plan(5).only_waits


def test_a_move_between_vfio_drivers_that_has_to_wait_is_not_shown_as_giving_back():
    declared = resource(NAME, SOLO, prepare=Preparation(driver="mlx5_vfio_pci"))
    now = facts(HOST, Usage((owner("vm", SOLO),)))
    after = replace(now, state=state_with(HOST, Config((declared,)), now.state.usage))
    lines = list(preview.differences(after.state, after, prepares=True, restores=False))
    assert [line.partition(", once it may")[0] for line in lines] == [
        f"change the driver of {SOLO}"
    ]
