"""Which changes of cards are known to work, going by all the nodes' reports.

Changing a card's use has crashed hosts. So the controller makes a change only if a person has tried
it on some card of that model, and only until there is a sign that it no longer works:

- One card's change has failed. That card is left alone.
- Two cards' changes have failed, or a node has gone down during one. The model is left alone.

A trial of the model that succeeds afterwards lets it go on.
"""

import shlex
from collections.abc import Iterable, Iterator
from enum import Enum, auto

from deviceplugin.core.assignments.records import Tried
from deviceplugin.core.reasons import Cause, Reason
from deviceplugin.doctor.cardstatus import CardState, CardStatus, PossibleUse
from deviceplugin.fleet.advice import Staleness
from deviceplugin.fleet.reported import Reported

_FAILURES_TO_STOP = 2


class Hindrance(Enum):
    """What keeps the controller from changing a card to some use."""

    OBSTACLE = auto()
    """The card is known not to reach that use."""
    MODEL_STOPPED = auto()
    CARD_FAILED = auto()
    NOT_TRIED = auto()


class Trials:
    """The fleet's trials, and the failures since."""

    def __init__(self, nodes: Iterable[Reported]) -> None:
        nodes = list(nodes)
        results = (each for node in nodes for each in node.report.trials if not each.skipped)
        self._latest: dict[tuple[str, str], Tried] = {}
        self._last_success: dict[str, float] = {}
        for result in sorted(results, key=lambda result: result.at):
            self._latest[result.model, result.use] = result
            if not result.problem:
                self._last_success[result.model] = result.at
        self.stopped: dict[str, Reason] = dict(self._stopped_models(nodes))
        """Why each model is left alone that is."""

    def latest(self, model: str, use: str) -> Tried | None:
        return self._latest.get((model, use))

    def devices(self, model: str, use: str) -> int:
        """How many devices a card gave in the latest trial of this use. 0 unless that worked."""
        result = self._latest.get((model, use))
        return result.devices if result and not result.problem else 0

    def hindrance(self, card: CardStatus, wanted: PossibleUse) -> Hindrance | None:
        """Why the controller may not change the card to this use. None if it may."""
        if wanted.obstacle:
            return Hindrance.OBSTACLE
        if card.model in self.stopped:
            return Hindrance.MODEL_STOPPED
        if self._has_failed(card):
            return Hindrance.CARD_FAILED
        if self.untried(card, wanted):
            return Hindrance.NOT_TRIED
        return None

    def untried(self, card: CardStatus, wanted: PossibleUse) -> str | None:
        """A use that has not passed a trial: the wanted one, or the one that is to be left."""
        uses = filter(None, (wanted.use, card.use))
        return next((use for use in uses if not self.devices(card.model, use)), None)

    def _has_failed(self, card: CardStatus) -> bool:
        """Whether a change of this card has failed since its model last passed a trial."""
        return card.failure is not None and self._is_since_trial(card.model, card.failure.at)

    def _is_since_trial(self, model: str, moment: float) -> bool:
        return moment > self._last_success.get(model, 0)

    def _stopped_models(self, nodes: list[Reported]) -> Iterator[tuple[str, Reason]]:
        failed: dict[str, list[str]] = {}
        for node in nodes:
            for card in node.cards:
                if self._went_down_in_change(node, card):
                    cause = f"{node.node} went silent while it changed {card.id}"
                    yield card.model, _stopped(card, cause)
                elif self._has_failed(card):
                    failed.setdefault(card.model, []).append(f"{card.id} on {node.node}")
                    if len(failed[card.model]) == _FAILURES_TO_STOP:
                        cause = f"changes of {' and '.join(failed[card.model])} have failed"
                        yield card.model, _stopped(card, cause)

    def _went_down_in_change(self, node: Reported, card: CardStatus) -> bool:
        """Whether the node is down in the middle of a change, or says that it has been."""
        if card.failure and card.failure.by_reboot and self._has_failed(card):
            return True
        if node.stale is not Staleness.NODE_NOT_READY:
            return False
        # It may have gone down before it could report that it had begun.
        request = node.unanswered_assignments().get(card.id)
        if request and request.pod:
            return self._is_since_trial(card.model, request.at or 0)
        return card.state == CardState.CHANGING and self._is_since_trial(
            card.model, card.since or 0
        )


def try_command(node: str, card: str) -> str:
    """The command that tries a card, in backquotes."""
    return f"`kubectl vfio assign {shlex.join([node, card])} --try`"


def _stopped(card: CardStatus, cause: str) -> Reason:
    problem = f"the controller changes no more cards of the model {card.model}, since {cause}"
    remedy = f"find the cause, and then run {try_command('NODE', 'CARD')} on one of them"
    return Reason(Cause.FAILED_CHANGE, problem, remedy)


def not_tried(node: str, card: CardStatus, use: str, failed: Tried | None) -> Reason:
    """Why the controller will not take a card into a use, or out of it. `failed` is its trial."""
    command = f"run {try_command(node, card.id)}"
    if failed:
        problem = f"the last trial of {use} on a {card.model} has failed: {failed.problem}"
        return Reason(Cause.FAILED_CHANGE, problem, f"mend that, and {command}")
    problem = f"nobody has tried {use} on a {card.model}, so the controller does not use that"
    return Reason(Cause.UNSUPPORTED, problem, f"while that card is idle, {command}")
