"""What `status` and a node's report say of each card that is on demand, or is the host's.

The controller has nothing else to go by, so this has all that it needs to know of a card.
"""

from collections.abc import Sequence
from enum import StrEnum

from msgspec import Struct

from deviceplugin.core.assignments import assignmentreasons
from deviceplugin.core.assignments.records import (
    AssignedBy,
    CardAssignment,
    CardChoice,
    ChangeFailure,
    RecentChoice,
    Stage,
    Tried,
    is_resource,
)
from deviceplugin.core.assignments.uses import use_of
from deviceplugin.core.devices.device import Device
from deviceplugin.core.reasons import Reason
from deviceplugin.core.selection.resources import HOST, UNASSIGNED, Api
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.plans import assignedcards, cardorders, clearing, phases
from deviceplugin.plans.steps import Step


class CardState(StrEnum):
    """A card's state. The values are shown in JSON and in the metrics."""

    UNASSIGNED = "unassigned"
    HOST = "host"
    READY = "ready"
    WAITING = "waiting"
    """The card is to change, once its holders have let go or its data has been released."""
    CHANGING = "changing"
    TRYING = "trying"
    FAILED = "failed"
    """The card is not as it should be, and `prepare` cannot make it so."""


class PossibleUse(Struct, frozen=True, rename="camel"):
    """What one resource would make of a card."""

    resource: str
    use: str
    devices: int | None = None
    """How many devices the configuration promises. None where only a trial can tell."""
    obstacle: str | None = None
    """What is known to keep the card from this use."""


class CardStatus(Struct, frozen=True, rename="camel"):
    """A card's assignment and state, as reported. docs/on-demand.md explains the fields."""

    id: str
    model: str
    state: str
    """A `CardState`. It is plain text, so that a later release can add more."""
    path: str | None = None
    resource: str | None = None
    """The resource that the card serves, or is on its way to."""
    use: str | None = None
    devices: int = 0
    """How many of its devices are Healthy under that resource, whether or not a pod has them."""
    dra_devices: tuple[str, ...] = ()
    """The IDs of those devices if they are under DRA, where a claim is tied to the very ones."""
    idle: bool = False
    """Whether no pod or process has any of the card."""
    idle_since: float | None = None
    """Set only in a node's report, since only a running `serve` can tell."""
    reason: str | None = None
    """Why the card is not ready, or else why the controller leaves it alone even when idle."""
    assigned_by: str = AssignedBy.NOBODY
    by: str | None = None
    since: float | None = None
    pod_uid: str | None = None
    version: int = 0
    uses: tuple[PossibleUse, ...] = ()
    failure: ChangeFailure | None = None
    recent: tuple[RecentChoice, ...] = ()

    @property
    def is_about_to_serve(self) -> bool:
        """Whether `prepare` is at work on the card, and nothing will keep its devices from pods."""
        return self.state == CardState.CHANGING and not self.reason

    def use_for(self, resource: str | None) -> PossibleUse | None:
        return next((use for use in self.uses if use.resource == resource), None)


def of_all(host: HostFacts) -> list[CardStatus]:
    """The status of each card that has a goal."""
    cards = assignedcards.present_cards(host)
    planned = phases.changes_to_cards(host) if cards else []
    return [_status(card, assignedcards.steps_of(card, planned, host), host) for card in cards]


def trials(host: HostFacts) -> list[Tried]:
    """The latest result for each model and use that was tried on this node, and the latest skip."""
    records = (notes.assignment for notes in host.state.usage.notes.values())
    results = [result for record in records if record for result in record.tried]
    results.sort(key=lambda result: result.at)
    latest = {(result.model, result.use, result.skipped): result for result in results}
    return list(latest.values())


def _status(card: Device, steps: Sequence[Step], host: HostFacts) -> CardStatus:
    state = host.state
    goal, record = state.config.cards[card.id], cardorders.record_of(card, host)
    card_state, why_not_ready = _state(card, record, steps, host)
    reason = why_not_ready or next(iter(cardorders.why_left_alone(card, host)), None)

    # In a trial the goal changes by the second, and the card's own resource says more.
    name = record.choice.resource if record.trial else goal.goal
    uses = tuple(_possible_use(card, each, host) for each in goal.resources)
    pool = state.pools.get(name)
    offers = assignedcards.offers_of(card, name, host)
    healthy = tuple(offer.device.id for offer in offers if not state.reason(offer))
    choice = record.choice if goal.goal != UNASSIGNED else CardChoice()
    return CardStatus(
        id=card.id,
        model=cardorders.model_of(card),
        state=card_state,
        path=card.path,
        resource=name if is_resource(name) else None,
        use=next((use.use for use in uses if use.resource == name), None),
        devices=len(healthy),
        dra_devices=healthy if pool and pool.resource.api is Api.DRA else (),
        idle=not cardorders.why_not_idle(card, host),
        reason=str(reason) if reason and (goal.resources or why_not_ready) else None,
        assigned_by=choice.assigned_by,
        by=choice.by or None,
        since=choice.since or None,
        pod_uid=choice.pod or None,
        version=record.version,
        uses=uses,
        failure=record.failure,
        recent=record.recent,
    )


def _state(
    card: Device, record: CardAssignment, steps: Sequence[Step], host: HostFacts
) -> tuple[CardState, Reason | None]:
    """The card's state, with whatever keeps it from its goal."""
    goal = host.state.config.cards[card.id].goal
    if record.trial:
        return CardState.TRYING, None
    if goal == UNASSIGNED:
        return CardState.UNASSIGNED, None
    if reason := host.why_unread(card) or assignedcards.lasting_obstacle(steps):
        return CardState.FAILED, reason
    if record.stage is Stage.STUCK and record.failure:
        return CardState.FAILED, assignmentreasons.failed_change(record, record.failure)
    if record.stage is Stage.DEFERRED:
        return CardState.WAITING, next(iter(assignedcards.why_data_stays(card, host)), None)
    if waiting := [step for step in steps if step.obstacles]:
        return CardState.WAITING, waiting[0].obstacles[0]
    if steps:
        subjects = {step.subject for step in steps}
        for pending in host.state.usage.pending:
            if pending.failed and pending.subject in subjects and not record.is_on_its_way:
                return CardState.FAILED, assignmentreasons.not_made_again(pending)
        return CardState.CHANGING, None if host.scan.preparing else assignmentreasons.NOT_PREPARING
    if record.is_on_its_way and host.scan.preparing:
        return CardState.CHANGING, None  # it has yet to see that the card gives any device
    return CardState.HOST if goal == HOST else CardState.READY, None


def _possible_use(card: Device, name: str, host: HostFacts) -> PossibleUse:
    resource = host.state.config.named(name)
    use = use_of(resource, card) if resource else None
    assert use
    obstacles = clearing.why_unreachable(card, resource, host)
    obstacle = obstacles[0].problem if obstacles else None
    return PossibleUse(name, str(use), use.declared_devices, obstacle)
