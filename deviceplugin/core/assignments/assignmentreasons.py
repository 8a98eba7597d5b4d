"""The words for why a card is not assigned, not changed, or not offered."""

import shlex
from collections.abc import Sequence

from deviceplugin.core.assignments.records import CardAssignment, ChangeFailure, is_resource
from deviceplugin.core.devices.device import Device
from deviceplugin.core.holds import PendingChange
from deviceplugin.core.reasons import Cause, Reason, run
from deviceplugin.core.selection.resources import HOST, UNASSIGNED, CardGoal

NOT_PREPARING = Reason(
    Cause.UNREADABLE,
    "`prepare --watch`, which changes cards, is not running",
    f"set `prepare.watch: true` in the chart, or {run('prepare')}",
)


def assign(card: str, *arguments: str) -> str:
    """The words of a remedy that is the command `assign`."""
    return run(shlex.join(["assign", card, *arguments]))


def in_words(goal: str) -> str:
    """What a goal is called after "to", as in "assigned to the host"."""
    if is_resource(goal):
        return goal
    return "the host" if goal == HOST else "no resource"


def not_offered(device_id: str, card: CardGoal) -> Reason:
    """Why a device is not offered, although some resource could use its card."""
    subject = card.id if device_id == card.id else f"{device_id} is part of {card.id}, which"
    if card.goal == HOST:
        problem = f"{subject} is assigned to the host"
        return Reason(Cause.NOT_SELECTED, problem, f"to end that, {assign(card.id, '--clear')}")
    if card.goal == UNASSIGNED:
        remedy = f"leave it to the controller, or {assign(card.id, card.resources[0])}"
        return Reason(Cause.NOT_SELECTED, f"{subject} is assigned to no resource", remedy)
    problem = f"{subject} is assigned to {in_words(card.goal)}"
    return Reason(Cause.NOT_SELECTED, problem, "use the devices that it makes for that")


def not_a_card(device_id: str) -> Reason:
    problem = f"{device_id} is a bridge or a USB device, and only a card can be assigned"
    return Reason(Cause.BAD_REQUEST, problem, f"{run('list --all')}, and name a card")


def made_of_card(device_id: str, card: str) -> Reason:
    problem = f"{device_id} is no card, but is made of {card}"
    return Reason(Cause.BAD_REQUEST, problem, f"name {card}")


def not_on_demand(card: str) -> Reason:
    problem = f"no resource with `onDemand` names {card}, or one without it names the card first"
    remedy = "write `onDemand: true` under `prepare` in each resource that is to use the card"
    return Reason(Cause.NOT_SELECTED, problem, remedy)


def not_its_resource(card: str, resource: str, possible: Sequence[str]) -> Reason:
    problem = f"{resource} is no resource with `onDemand` that names {card}"
    return Reason(Cause.BAD_REQUEST, problem, f"choose one of {', '.join(possible)}")


def has_retained_data(card: str, device: Device) -> Reason:
    problem = f"{card} keeps its use, since {device.id} holds data that is not released"
    if device.is_nvme and not device.parent:
        remedy = f"once its owner is done with it, {run(f'release {device.id} --erase')}"
    else:
        remedy = f"once its owner has wiped it, {run(f'release {device.id} --keep-data')}"
    return Reason(Cause.RETAINED, problem, remedy)


def drive_stays_bound(device_id: str) -> Reason:
    problem = (
        f"{device_id} is a storage controller, which never leaves VFIO by itself, since the host "
        "might mount or activate what a VM has left on it"
    )
    return Reason(Cause.UNSUPPORTED, problem, f"first {run(f'unbind {device_id}')}")


def being_erased(card: str, device_id: str) -> Reason:
    problem = f"{card} keeps its use until {device_id} has been erased"
    return Reason(Cause.HELD, problem, "wait for that erase")


def unsettled(card: str) -> Reason:
    problem = f"{card} is being changed or tried just now"
    return Reason(Cause.HELD, problem, "wait until `status` shows it as ready")


def chosen_by_person(card: str, by: str) -> Reason:
    problem = f"{card} was assigned by {by}"
    return Reason(
        Cause.IN_USE, problem, f"to leave it to the controller, {assign(card, '--clear')}"
    )


def gives_no_device(card: str, resource: str) -> Reason:
    problem = f"the selectors of {resource} pick nothing that {card} makes for it"
    return Reason(Cause.UNSUPPORTED, problem, "correct those selectors")


def not_made_again(pending: PendingChange) -> Reason:
    """Why a card that had reached its use has lost it, in the words of `prepare --watch`."""
    return Reason(Cause.FAILED_CHANGE, pending.problem, pending.remedy)


def interrupted(card: str) -> Reason:
    problem = f"the node went down while {card} was being changed"
    remedy = "see in the last boot's log whether the change crashed it"
    return Reason(Cause.FAULT, problem, remedy)


def failed_change(record: CardAssignment, failure: ChangeFailure) -> Reason:
    """The fault of a card whose last change has failed, until a person has seen to it."""
    what = f"changed to {failure.resource}" if is_resource(failure.resource) else "emptied"
    problem = f"{record.card} could not be {what}: {failure.problem}"
    remedy = f"{failure.remedy}; then {assign(record.card, '--try')}"
    return Reason(Cause.FAILED_CHANGE, problem, remedy)
