"""What `kubectl vfio why` and `doctor` say of the cards that are on demand."""

from collections.abc import Iterator, Sequence

from deviceplugin.core.reasons import Reason
from deviceplugin.doctor.cardstatus import CardStatus
from deviceplugin.doctor.findings import FAULT, WARNING, Finding
from deviceplugin.fleet import trials
from deviceplugin.fleet.explanation import Workload
from deviceplugin.fleet.reported import Fleet, Reported
from deviceplugin.fleet.sparecards import is_spare
from deviceplugin.fleet.trials import Hindrance, Trials


def findings(nodes: Sequence[Reported]) -> Iterator[Finding]:
    """A finding for each model that the controller has stopped on, and each use not tried."""
    tried = Trials(nodes)
    for reason in tried.stopped.values():
        yield Finding(FAULT, "changes-stopped", reason.problem, reason.remedy)
    # The remedy names a card, which had best be one that can be tried now.
    cards = [(node, card) for node in nodes if not node.stale for card in node.cards]
    cards.sort(key=lambda each: not each[1].idle)
    told = set()
    for node, card in cards:
        untried = [use.use for use in card.uses if not tried.devices(card.model, use.use)]
        for use in dict.fromkeys(untried):
            failed = tried.latest(card.model, use)
            # One trial covers all of a model's uses, so one finding does too.
            about = card.model, use if failed else None
            if about not in told:
                told.add(about)
                reason = trials.not_tried(node.node, card, use, failed)
                yield Finding(FAULT if failed else WARNING, "trial", reason.problem, reason.remedy)


def explain(name: str, workload: Workload, usable: Sequence[Reported], fleet: Fleet) -> str | None:
    """What the cards on demand have to do with a lack of devices. None if none could serve it."""
    able = []
    for node in usable:
        if resource := node.resource_serving(name):
            able += [
                (node, card, resource.name) for card in node.cards if card.use_for(resource.name)
            ]
    if not able:
        return None
    for node, card, resource_name in able:
        if card.resource == resource_name and card.is_about_to_serve:
            return f"{card.id} on {node.node} is being prepared for {resource_name}"

    spare = [(node, card, r) for node, card, r in able if is_spare(card) and card.resource != r]
    if not spare:
        return f"every card that could serve {name} is in use, or is not the controller's to change"
    tried = Trials(fleet.nodes)
    reasons = [_why_not_changed(node, card, r, tried) for node, card, r in spare]
    if all(reasons):
        return f"an idle card could serve {name}, but {reasons[0]}"
    if workload.controller_says:
        return workload.controller_says
    node, card, resource_name = spare[reasons.index(None)]
    return (
        f"an idle card could serve {name}, and the controller has not said why it has assigned "
        "none; see that its pod runs, or run "
        f"`kubectl vfio assign {node.node} {card.id} {resource_name}`"
    )


def _why_not_changed(
    node: Reported, card: CardStatus, resource: str, tried: Trials
) -> Reason | str | None:
    """Why the controller does not give this spare card to the resource, if the reports tell."""
    wanted = card.use_for(resource)
    assert wanted
    match tried.hindrance(card, wanted):
        case Hindrance.OBSTACLE:
            return wanted.obstacle
        case Hindrance.MODEL_STOPPED:
            return tried.stopped[card.model]
        case Hindrance.CARD_FAILED:
            assert card.failure
            return f"the last change of {card.id} on {node.node} has failed: {card.failure.problem}"
        case Hindrance.NOT_TRIED:
            use = tried.untried(card, wanted)
            assert use
            return trials.not_tried(node.node, card, use, tried.latest(card.model, use))
        case None:
            return None
