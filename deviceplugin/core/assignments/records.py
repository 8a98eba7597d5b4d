"""What is stored about a card that has been assigned, or tried."""

from enum import StrEnum

from msgspec import Struct

from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.selection.resources import EMPTY, HOST, UNASSIGNED


class _RecordPart(Struct, frozen=True, rename="camel", omit_defaults=True):
    """The base of every part of a record. A node's report has some of them as they are."""


class AssignedBy(StrEnum):
    """Who has chosen a card's resource. The values are stored, and are shown in JSON."""

    PERSON = "person"
    CONTROLLER = "controller"
    NOBODY = "nobody"
    """The card was found in that use, or a person has cleared the choice."""


class CardChoice(_RecordPart, frozen=True):
    """Which resource a card is to serve, and who has said so."""

    resource: str = UNASSIGNED
    """A resource's name, `HOST` or `UNASSIGNED`."""
    assigned_by: AssignedBy = AssignedBy.NOBODY
    by: str = ""
    since: float = 0
    pod: str = ""
    """The UID of the pod for which the controller has chosen."""
    request: str = ""
    """The ID of the request, which is the same for all the cards that one pod got together."""


class RecentChoice(_RecordPart, frozen=True):
    """What is remembered of one of the controller's choices. `CardChoice` explains the fields."""

    since: float
    pod: str
    request: str


class Stage(StrEnum):
    """How far a card has come. `progress.py` has the ways between these. They are stored."""

    DONE = "done"
    DEFERRED = "deferred"
    """The card holds retained data, so it goes on serving its earlier resource."""
    CHANGING = "changing"
    """`prepare` is changing the card, or waits for its last holder."""
    TRYING = "trying"
    RETURNING = "returning"
    """The card is on its way back, after a trial or a change that has failed."""
    STUCK = "stuck"
    """The way back has failed too, so the card is withheld."""


class ChangeFailure(_RecordPart, frozen=True):
    """The last change of a card that has failed."""

    at: float
    resource: str
    """What the card was to become."""
    problem: str
    remedy: str
    by_reboot: bool = False
    """The node went down in the middle of the change, which may have crashed it."""
    is_dismissed: bool = False
    """The card has been assigned or tried since, so the node no longer reports a fault."""


class Tried(_RecordPart, frozen=True):
    """The result of a trial for one model and one use."""

    model: str
    use: str
    at: float = 0
    devices: int = 0
    seconds_in: float = 0
    seconds_out: float = 0
    problem: str = ""
    """Empty if the card has gone into the use, and out of it again."""
    remedy: str = ""
    skipped: bool = False
    """This card was known not to reach the use, which says nothing of its model."""


class TrialUse(_RecordPart, frozen=True):
    """A use that a trial has yet to finish."""

    resource: str
    result: Tried
    """As much of the result as is known."""


class Trial(_RecordPart, frozen=True):
    """A trial under way. The card is emptied before its first use, and after each."""

    to_do: tuple[TrialUse, ...]
    since: float
    """When the card set out for its present goal."""
    is_entering: bool = False
    """Whether that goal is the first use of `to_do`. Otherwise the card is being emptied."""
    leaving: Tried | None = None
    """The result so far of the use that the card is leaving."""


class CardAssignment(_RecordPart, frozen=True):
    """All that is stored about one card."""

    card: str
    """The card's ID when it was last seen."""
    identity: Identity
    choice: CardChoice = CardChoice()
    earlier: CardChoice = CardChoice()
    """What the card served before `choice`. It counts until the card has reached that."""
    stage: Stage = Stage.DONE
    version: int = 0
    """Grows with each new goal or choice, so that nobody acts on an outdated one."""
    writing_in: str = ""
    """The boot in which `prepare` has begun to write, until that round has ended."""
    failure: ChangeFailure | None = None
    trial: Trial | None = None
    tried: tuple[Tried, ...] = ()
    recent: tuple[RecentChoice, ...] = ()
    """The controller's latest choices, oldest first. It has no other memory."""

    @property
    def goal(self) -> str:
        """What the card is to be just now: a resource's name, `HOST`, `EMPTY` or `UNASSIGNED`."""
        if self.trial:
            return self.trial.to_do[0].resource if self.trial.is_entering else EMPTY
        if self.stage is Stage.DEFERRED:
            return self.earlier.resource
        if self.stage in (Stage.RETURNING, Stage.STUCK) and self.choice.resource == UNASSIGNED:
            return HOST  # which undoes what `prepare` has done to it
        return self.choice.resource

    @property
    def is_on_its_way(self) -> bool:
        """Whether the card has yet to reach its goal for the first time."""
        return self.stage not in (Stage.DONE, Stage.DEFERRED)

    @property
    def is_stuck(self) -> bool:
        return self.stage is Stage.STUCK

    @property
    def open_failure(self) -> ChangeFailure | None:
        return self.failure if self.failure and not self.failure.is_dismissed else None


def is_resource(goal: str) -> bool:
    """Whether a goal is the name of a resource."""
    return goal not in (UNASSIGNED, HOST, EMPTY)
