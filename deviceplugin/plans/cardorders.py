"""What an order about a card does to its record, or why it is refused.

An order comes from `assign`, or through the cluster from `kubectl vfio assign` or the controller.
"""

from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import reasons
from deviceplugin.core.assignments import assignmentreasons, goals, progress
from deviceplugin.core.assignments.records import (
    AssignedBy,
    CardAssignment,
    CardChoice,
    TrialUse,
    Tried,
    is_resource,
)
from deviceplugin.core.assignments.uses import use_of
from deviceplugin.core.devices import identity
from deviceplugin.core.devices.device import Device
from deviceplugin.core.holds import EFFECTS, AtGate, HoldKind
from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.core.selection.resources import HOST, UNASSIGNED, CardGoal, Resource
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.plans import assignedcards, clearing
from deviceplugin.plans.drivers import refuse_if_any
from deviceplugin.plans.steps import Step


class CardAction(Enum):
    """What can be ordered for a card."""

    ASSIGN = auto()
    CLEAR = auto()
    TRY = auto()


class CardOrder(Struct, frozen=True):
    """One order about one card."""

    action: CardAction
    by: str
    resource: str = UNASSIGNED
    """What the card is to be assigned to: a resource's name, or `HOST`."""
    pod: str = ""
    """The UID of the pod for which the controller asks. Empty in a person's order."""
    request: str = ""
    version: int | None = None
    """The record's version that the controller saw."""


def card_meant(device_id: str, now: HostFacts) -> Device:
    """The card that has this ID, or this function. Raises Refused if there is none."""
    host = now.state.inventory
    if not (device := assignedcards.card_named(device_id, now)):
        raise Refused(now.why_missing(device_id))
    if device.parent:
        raise Refused(assignmentreasons.made_of_card(device_id, host.card_of(device_id)))
    if device.usb or device.is_bridge:
        raise Refused(assignmentreasons.not_a_card(device_id))
    goal = now.state.config.card_goal(device)
    card = assignedcards.card_named(goal.id, now) if goal else None
    return card or goals.functions_of(device, host)[0]


def model_of(card: Device) -> str:
    """What a trial of this card holds for. A card that is no PCI device goes by its name."""
    return card.model or card.id


def record_of(card: Device, now: HostFacts) -> CardAssignment:
    """The card's record, with the use in which it was found if that has yet to be stored."""
    record = now.notes(card.id).assignment
    record = record or CardAssignment(card.id, identity.of(card, now.state.inventory))
    goal = now.state.config.cards.get(card.id)
    if goal and is_resource(goal.goal) and goal.goal != record.goal:
        return replace(record, choice=CardChoice(goal.goal))
    return record


def carried_out(order: CardOrder, card: Device, now: HostFacts, moment: float) -> CardAssignment:
    """The card's record after the order. Raises Refused."""
    record = record_of(card, now)
    if order.action is CardAction.CLEAR:
        return progress.cleared(record)
    if order.action is CardAction.TRY:
        return progress.with_trial(record, _uses_to_try(card, now), moment)

    if order.pod:
        _check_is_controllers_to_change(order, card, record, now)
    if order.resource != HOST:
        obstacles = clearing.why_unreachable(card, _resource(order.resource, card, now), now)
        # A person's choice can wait for a program to let go. The controller has other cards.
        refuse_if_any(obstacles if order.pod else _lasting(obstacles))
    assigned_by = AssignedBy.CONTROLLER if order.pod else AssignedBy.PERSON
    choice = CardChoice(order.resource, assigned_by, order.by, moment, order.pod, order.request)
    return progress.assigned(record, choice, assignedcards.has_retained_data(card, now))


def _lasting(obstacles: list[Reason]) -> list[Reason]:
    return [reason for reason in obstacles if not Step("", obstacles=(reason,)).only_waits]


def _on_demand(card: Device, now: HostFacts) -> CardGoal:
    goal = now.state.config.cards.get(card.id)
    if not (goal and goal.resources):
        raise Refused(assignmentreasons.not_on_demand(card.id))
    return goal


def _resource(name: str, card: Device, now: HostFacts) -> Resource:
    goal = _on_demand(card, now)
    resource = now.state.config.named(name)
    if not resource or name not in goal.resources:
        raise Refused(assignmentreasons.not_its_resource(card.id, name, goal.resources))
    return resource


def why_not_idle(card: Device, now: HostFacts) -> list[Reason]:
    """Each pod or process that has the card, or one of its devices."""
    goal = now.state.config.cards[card.id].goal
    return assignedcards.why_busy(card, now, is_hosts=not is_resource(goal))


def why_left_alone(card: Device, now: HostFacts) -> list[Reason]:
    """Why the controller must not change the card even while it is idle, whoever assigned it."""
    found = assignedcards.why_data_stays(card, now)
    for part in goals.parts_of(card, now.state.inventory):
        for hold in now.notes(part.id).holds:
            is_about_data = EFFECTS[hold.kind].gate is AtGate.RETENTION_DECIDES
            if hold.kind is not HoldKind.CHANGE and not is_about_data:
                found.append(reasons.on_hold(hold))
    if not now.scan.preparing:
        found.append(assignmentreasons.NOT_PREPARING)
    return found


def _check_is_controllers_to_change(
    order: CardOrder, card: Device, record: CardAssignment, now: HostFacts
) -> None:
    """Raises Refused unless the card is still as the controller may take it."""
    _on_demand(card, now)
    if order.version != record.version or not is_resource(order.resource):
        raise Refused(reasons.changed_since(card.id))
    if record.choice.assigned_by is AssignedBy.PERSON:
        raise Refused(assignmentreasons.chosen_by_person(card.id, record.choice.by))
    if record.is_on_its_way:
        raise Refused(assignmentreasons.unsettled(card.id))
    refuse_if_any([*why_not_idle(card, now), *why_left_alone(card, now)])


def _uses_to_try(card: Device, now: HostFacts) -> list[TrialUse]:
    """Each use of the card, once. Raises Refused unless the card is idle, and can reach some."""
    goal = _on_demand(card, now)
    if record_of(card, now).is_on_its_way:
        raise Refused(assignmentreasons.unsettled(card.id))
    refuse_if_any([*why_not_idle(card, now), *assignedcards.why_data_stays(card, now)])
    refuse_if_any(clearing.why_unreachable(card, None, now))

    by_use: dict[str, TrialUse] = {}
    obstacles: list[Reason] = []
    for name in goal.resources:
        resource = _resource(name, card, now)
        result = Tried(model_of(card), str(use_of(resource, card)))
        if found := clearing.why_unreachable(card, resource, now):
            result = replace(result, problem=found[0].problem, remedy=found[0].remedy, skipped=True)
            obstacles += found
        by_use.setdefault(result.use, TrialUse(name, result))
    if all(use.result.skipped for use in by_use.values()):
        refuse_if_any(obstacles)
    return list(by_use.values())
