"""What the controller tells a pod that waits for a card. Tenants read it, so it names no other."""

from enum import StrEnum

from msgspec import Struct

from deviceplugin.core.reasons import ASK_THE_OPERATOR


class WaitState(StrEnum):
    """Why a pod has no device yet. The values are metric labels."""

    PREPARING = "preparing"
    QUEUED = "queued"
    IN_USE = "in-use"
    NO_ROOM = "no-room"
    NO_NODE = "no-node"
    NOT_TRIED = "not-tried"
    STOPPED = "stopped"
    PASSED_OVER = "passed-over"

    @property
    def is_good_news(self) -> bool:
        return self in (WaitState.PREPARING, WaitState.QUEUED)


class CardVerdict(Struct, frozen=True):
    """One pod's state, and the message of its Event."""

    state: WaitState
    message: str


def preparing(node: str) -> CardVerdict:
    return CardVerdict(WaitState.PREPARING, f"a card on {node} is being prepared for it")


QUEUED = CardVerdict(
    WaitState.QUEUED, "a card will be prepared for it once other cards of that model have changed"
)
IN_USE = CardVerdict(
    WaitState.IN_USE,
    "every card that could serve it is in use, or cannot be changed just now; "
    "it gets one when enough of them are idle on one node",
)
NO_ROOM = CardVerdict(
    WaitState.NO_ROOM,
    "the nodes whose cards could serve it have no room for the rest of what it asks for",
)
NO_NODE = CardVerdict(WaitState.NO_NODE, "no ready node that it may run on has a card for it")
NOT_TRIED = CardVerdict(
    WaitState.NOT_TRIED,
    "an idle card could serve it, but that change has not passed a trial on its model; "
    f"{ASK_THE_OPERATOR} to run `kubectl vfio assign NODE CARD --try`",
)
STOPPED = CardVerdict(
    WaitState.STOPPED,
    "an idle card could serve it, but is no longer changed since a change has failed; "
    f"{ASK_THE_OPERATOR}",
)
PASSED_OVER = CardVerdict(
    WaitState.PASSED_OVER,
    "cards were prepared for it three times within an hour, and it was not scheduled; it gets no "
    "more until that hour is over, so see what else the scheduler objects to",
)
