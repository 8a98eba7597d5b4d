"""Why a card does not make the vGPUs or mediated devices that `prepare.create` declares.

MIG, by which NVIDIA's larger cards are split in hardware, shows nowhere in sysfs. A card in that
mode looks like one whose driver is not ready, until it has a GPU instance. So both are named.
"""

from collections.abc import Mapping, Sequence

from deviceplugin.core.devices.device import Device
from deviceplugin.core.reasons import Cause, Reason, run
from deviceplugin.core.selection.resources import Resource
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.plans import pfs

SRIOV_MANAGE = "/usr/lib/nvidia/sriov-manage"
_AS_UNDER_MIG = "as when the card is in MIG mode and has no GPU instance"


def lists_other_types(
    card: Device, resource: Resource, key: str, listed: Mapping[str, Sequence[str]]
) -> Reason:
    """The card has types, but not the one under the resource's `key`. `listed` has them by key."""
    if listed[key]:
        remedy = f"choose one of {', '.join(listed[key])}"
    else:
        other_key = next(other for other in listed if listed[other])
        remedy = f"this card has {', '.join(listed[other_key])} as `{other_key}`, so write that key"
    return Reason(Cause.UNSUPPORTED, _cannot_make(card, resource), remedy)


def lists_no_types(
    card: Device, resource: Resource, vfs: Sequence[Device], now: HostFacts
) -> Reason:
    """The likeliest reason why neither the card nor its VFs list any type."""
    if card.vfio:
        cause = f"it is on {card.driver}"
        remedy = f"give it back to its vGPU driver: {run(f'unbind {card.id}')}"
    elif pfs.is_parked(card, now.state.config):
        cause = f"it is on the stub driver {card.driver}, which only keeps other drivers off"
        remedy = f"give it back to its vGPU driver: {run(f'unbind {card.id}')}"
    elif not card.driver:
        cause = "it has no driver"
        remedy = "load its vGPU driver"
    elif not (vfs or now.details(card).total_vfs):
        cause = f"it shows no SR-IOV, and {card.driver} offers no types on it"
        remedy = "enable SR-IOV in the firmware; or if the card needs none, load its vGPU driver"
    elif not vfs:
        cause = f"it has no VFs, and {card.driver} offers no types on it"
        remedy = (
            f"load its vGPU driver in place of {card.driver}; or if that is the one, "
            f'write `vfs: {{"{card.id}": {now.details(card).total_vfs}}}` under `prepare`'
        )
    elif card.driver != pfs.NVIDIA:
        cause = f"{card.driver} lists no types on its VFs"
        remedy = f"load its vGPU driver in place of {card.driver}"
    elif vfs[0].driver != pfs.NVIDIA:
        cause = f"its VFs are not on {card.driver}"
        remedy = f"run `{SRIOV_MANAGE} -d {card.id}` on the node, so that `prepare` makes them anew"
    else:
        cause = f"{card.driver} lists no types on its VFs, {_AS_UNDER_MIG}"
        remedy = _remedy_for_mig(card)
    return Reason(Cause.UNSUPPORTED, f"{_cannot_make(card, resource)}, since {cause}", remedy)


def no_room(card: str, kind: str, made: int, *, more: bool = False) -> Reason:
    """The card is full too soon. With `more`, `made` counts only the new devices."""
    amount = f"{made} more" if more else str(made)
    problem = f"{card} has room for only {amount} of {kind}"
    return Reason(Cause.UNSUPPORTED, problem, "lower `perCard`, or set it to `max`")


def no_room_while_empty(card: Device, kind: str) -> Reason:
    """The card's model has the type, and nothing is made on the card, yet not even one fits."""
    problem = f"{card.id} has no room for {kind}, though nothing is made on it"
    if card.driver == pfs.NVIDIA:
        return Reason(Cause.UNSUPPORTED, f"{problem}, {_AS_UNDER_MIG}", _remedy_for_mig(card))
    return Reason(Cause.UNSUPPORTED, problem, "choose a type that takes less of the card")


def _cannot_make(card: Device, resource: Resource) -> str:
    return f"{card.id} cannot make the type {min(resource.types)} for {resource.name}"


def _remedy_for_mig(card: Device) -> str:
    return (
        f"if `nvidia-smi -i {card.id}` shows MIG as enabled, make an instance with "
        f"`nvidia-smi mig -i {card.id} -cgi PROFILE`, or leave that mode with "
        f"`nvidia-smi -i {card.id} -mig 0`; otherwise start the vGPU driver's services, "
        "nvidia-vgpud and nvidia-vgpu-mgr"
    )
