"""What `prepare` does differently for a card that is on demand, or is assigned to the host.

The configuration already has such a card as declared for its goal alone. This module adds the
phases that clear it, keeps the other phases off until then, and says when it must keep its use.
"""

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from deviceplugin.core.assignments import assignmentreasons, goals
from deviceplugin.core.assignments.progress import CardProgress
from deviceplugin.core.assignments.records import CardAssignment, Stage, is_resource
from deviceplugin.core.devices.device import Device
from deviceplugin.core.offers.pools import Offer
from deviceplugin.core.reasons import Cause, Reason
from deviceplugin.core.retention.records import DataState
from deviceplugin.core.selection.resources import HOST
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.plans import clearing
from deviceplugin.plans.steps import Removal, Step

_Phase = Callable[[HostFacts, bool], Iterator[Step]]


def present_cards(now: HostFacts) -> list[Device]:
    """The cards that have a goal, less any that have gone."""
    found = (card_named(card.id, now) for card in now.state.config.card_goals)
    return [card for card in found if card]


def card_named(card_id: str, now: HostFacts) -> Device | None:
    """The device with this ID, or a stand-in for a parent of mdevs that is no PCI device."""
    if device := now.state.inventory.devices.get(card_id):
        return device
    return Device(card_id) if card_id in now.mdev_room else None


def card_of_step(step: Step, now: HostFacts) -> Device | None:
    """The card that the step is about, if that has a goal."""
    subject = card_named(step.subject, now)
    goal = now.state.config.card_goal(subject) if subject else None
    return card_named(goal.id, now) if goal else None


def removals(now: HostFacts, restore: bool) -> Iterator[Step]:
    """The first phase of clearing, which removes mediated devices and vGPUs."""
    return (step for step in _clearing_steps(now) if isinstance(step.change, Removal))


def returns(now: HostFacts, restore: bool) -> Iterator[Step]:
    """The second phase of clearing, which removes VFs and takes cards off VFIO."""
    return (step for step in _clearing_steps(now) if not isinstance(step.change, Removal))


def _clearing_steps(now: HostFacts) -> Iterator[Step]:
    for card in present_cards(now):
        if step := clearing.next_step(card, now):
            yield _guarded(step, card, now, destroys=True)


def once_cleared(phase: _Phase) -> _Phase:
    """The same phase, but a card has no step in it while it is still being cleared."""

    def steps(now: HostFacts, restore: bool) -> Iterator[Step]:
        for step in phase(now, restore):
            card = card_of_step(step, now)
            if not card:
                yield step
            elif not clearing.next_step(card, now):
                yield _guarded(step, card, now, destroys=bool(step.takes))

    return steps


def _guarded(step: Step, card: Device, now: HostFacts, *, destroys: bool) -> Step:
    """The step, with whatever else makes its card keep its use."""
    config = now.state.config
    goal, record = config.cards[card.id].goal, now.notes(card.id).assignment
    obstacles: list[Reason] = []
    if destroys and goal != HOST:
        obstacles += clearing.why_unreachable(card, config.named(goal), now)
    obstacles += step.obstacles
    if destroys:
        obstacles += why_data_stays(card, now)
    if record and record.stage is Stage.CHANGING and not is_resource(record.earlier.resource):
        obstacles += why_busy(card, now, is_hosts=True)
    return replace(step, obstacles=tuple(dict.fromkeys(obstacles)))


def why_busy(card: Device, now: HostFacts, *, is_hosts: bool) -> list[Reason]:
    """Each holder of the card's devices.

    While a card serves a resource, its driver's own services may have it open. So those who use it
    through that driver count only while it `is_hosts`, where they may be containers.
    """
    parts = goals.parts_of(card, now.state.inventory)
    watched = [part for part in parts if part.vfio or (is_hosts and not part.parent)]
    return list(dict.fromkeys(reason for part in watched for reason in now.why_held(part)))


def why_data_stays(card: Device, now: HostFacts) -> list[Reason]:
    """A reason for each device of the card with data on it, other than a running pod's."""
    found = []
    for part in goals.parts_of(card, now.state.inventory):
        standing = now.notes(part.id).standing
        if not (standing and standing.retention.holds_data):
            continue
        if standing.retention.state in (DataState.LENT, DataState.ERASING):
            found.append(assignmentreasons.being_erased(card.id, part.id))
        else:
            found.append(assignmentreasons.has_retained_data(card.id, part))
    return found


def has_retained_data(card: Device, now: HostFacts) -> bool:
    """Whether the card has data that stays until a person releases it."""
    return any(reason.cause is Cause.RETAINED for reason in why_data_stays(card, now))


def unfinished(now: HostFacts, restore: bool) -> Iterator[Step]:
    """The phase that only reports: each card whose change has failed, or is put off."""
    for card in present_cards(now):
        if not (record := now.notes(card.id).assignment):
            continue
        if failure := record.open_failure:
            yield Step(card.id, obstacles=(assignmentreasons.failed_change(record, failure),))
        elif record.stage is Stage.DEFERRED and (reasons := why_data_stays(card, now)):
            yield Step(card.id, obstacles=tuple(reasons))


def steps_of(card: Device, planned: Sequence[Step], now: HostFacts) -> list[Step]:
    """The planned steps that are about this card, less those that are left to a person for good."""
    return [
        step
        for step in planned
        if card_of_step(step, now) == card
        and not (step.obstacles and all(why.cause is Cause.NOT_SELECTED for why in step.obstacles))
    ]


def lasting_obstacle(steps: Sequence[Step]) -> Reason | None:
    """The first obstacle of these steps that will not end by itself, nor by a release of data."""
    for step in steps:
        for reason in step.obstacles:
            alone = Step(step.subject, obstacles=(reason,))
            if alone.failed and not alone.only_waits and reason.cause is not Cause.UNREADABLE:
                return reason
    return None


def offers_of(card: Device, resource: str, now: HostFacts) -> list[Offer]:
    """What the resource offers of this card: the card itself, or the devices made of it."""
    pool = now.state.pools.get(resource)
    if not pool:
        return []
    parts = goals.parts_of(card, now.state.inventory)
    return [pool.offers[part.id] for part in parts if part.id in pool.offers]


def progress_of(record: CardAssignment, planned: Sequence[Step], now: HostFacts) -> CardProgress:
    """How far the record's card has come. `planned` has the changes that are still to be made."""
    card, goal = card_named(record.card, now), now.state.config.cards.get(record.card)
    if not card:
        return CardProgress(failure=now.why_missing(record.card) if record.writing_in else None)
    if not goal or goal.goal != record.goal:
        return CardProgress(is_undeclared=True)
    if now.why_unread(card):
        return CardProgress()

    steps = steps_of(card, planned, now)
    failure = lasting_obstacle(steps)
    offers = offers_of(card, goal.goal, now)
    devices = sum(offer.reason is None for offer in offers)
    if goal.goal in now.state.pools and not (steps or devices):
        failure = offers[0].reason if offers else None
        failure = failure or assignmentreasons.gives_no_device(card.id, goal.goal)
    return CardProgress(
        is_reached=not (steps or failure),
        devices=devices,
        failure=failure,
        is_held=any(step.obstacles and step.only_waits for step in steps),
        has_retained_data=has_retained_data(card, now),
    )
