"""The table of states: all that can happen to the data on a device, and who may start on it.

A device is in one of seven states. Only an event that `TABLE` lists for that state changes it, and
any other event leaves it as it is. Every writer of a record goes through `after`: the gate,
`serve`, the eraser and the commands alike.

Two promises rest on this table.

1. No namespace starts on another's data. A pod starts only where `admits` says so, and a device
   becomes free only by an erase that has succeeded, or by a person's order.
2. Nothing is erased without consent. The only ways into "erasing" are a person's order, and the
   end of a pod that took the drive as "lent". `after` builds each state afresh, so consent that
   has lapsed is deleted and not hidden, and no later event can bring it back.

The namespace is the owner of the data, because a VM gets a new pod at each start, and a pod's name
can be copied.
"""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core.retention.records import DataState, Doubt, Loan, Retention
from deviceplugin.core.selection.resources import EraseMethod

NEW, UNKNOWN, FREE = DataState.NEW, DataState.UNKNOWN, DataState.FREE
RETAINED, LENT = DataState.RETAINED, DataState.LENT
ERASING, FAILED = DataState.ERASING, DataState.FAILED

_MAX_ACCOUNTED = 8
"""The ledger keeps only a device's last owner or two, so older pods cannot come up again."""


class Trigger(Enum):
    """The kinds of event that can change the state of a device's data."""

    POD_TOOK = auto()
    """A pod has got the device, and no other namespace's data was on it."""
    POD_BORROWED = auto()
    """A pod has got a drive under `erase`, and so consents to its erase."""
    BORROWER_ENDED = auto()
    STRANGER_SEEN = auto()
    """A pod that `admits` would have kept out is seen to have had the device."""
    DOUBTED = auto()
    """The record turns out to rest on less than it seemed to."""
    NAMESPACE_DELETED = auto()
    LEFT = auto()
    """The device has been off the bus."""
    HOST_USED = auto()
    GIVEN_BACK = auto()
    """A command has given the device back to the host's driver."""
    POLICY_IS_REUSE = auto()
    POLICY_IS_NOT_ERASE = auto()
    ERASE_SUCCEEDED = auto()
    ERASE_FAILED = auto()
    ORDERED_RETAINED = auto()
    ORDERED_FREE = auto()
    ORDERED_ERASED = auto()


_FROM_ANY_STATE = {
    Trigger.STRANGER_SEEN: UNKNOWN,
    Trigger.DOUBTED: UNKNOWN,
    Trigger.ORDERED_RETAINED: RETAINED,
    Trigger.ORDERED_FREE: FREE,
    Trigger.ORDERED_ERASED: ERASING,
}
TABLE: Mapping[DataState, Mapping[Trigger, DataState]] = {
    NEW: {**_FROM_ANY_STATE, Trigger.POD_TOOK: RETAINED},
    UNKNOWN: _FROM_ANY_STATE,
    FREE: {
        **_FROM_ANY_STATE,
        Trigger.POD_TOOK: RETAINED,
        Trigger.POD_BORROWED: LENT,
        Trigger.LEFT: UNKNOWN,
        Trigger.HOST_USED: UNKNOWN,
        Trigger.GIVEN_BACK: UNKNOWN,
        Trigger.POLICY_IS_REUSE: NEW,
    },
    RETAINED: {**_FROM_ANY_STATE, Trigger.POD_TOOK: RETAINED, Trigger.NAMESPACE_DELETED: UNKNOWN},
    LENT: {
        **_FROM_ANY_STATE,
        Trigger.POD_BORROWED: LENT,  # the next pod of the same claim
        Trigger.POD_TOOK: RETAINED,  # another pod of that namespace, which has agreed to nothing
        Trigger.BORROWER_ENDED: ERASING,
        Trigger.POLICY_IS_NOT_ERASE: RETAINED,
        Trigger.LEFT: RETAINED,
        Trigger.HOST_USED: RETAINED,
    },
    ERASING: {
        **_FROM_ANY_STATE,
        Trigger.ERASE_SUCCEEDED: FREE,
        Trigger.ERASE_FAILED: FAILED,
        Trigger.LEFT: UNKNOWN,
        Trigger.HOST_USED: UNKNOWN,
    },
    FAILED: _FROM_ANY_STATE,
}
"""The events that change each state, with the state that each of them leads to."""

_BEFORE_THE_ERASE_BEGINS = {Trigger.POLICY_IS_NOT_ERASE: RETAINED, Trigger.POD_TOOK: RETAINED}
"""More ways out of "erasing", while the data is whole and no person has ordered the erase."""

_DOUBTS = {
    Trigger.NAMESPACE_DELETED: Doubt.NAMESPACE_DELETED,
    Trigger.LEFT: Doubt.LEFT,
    Trigger.HOST_USED: Doubt.HOST_USED,
    Trigger.GIVEN_BACK: Doubt.GIVEN_BACK,
}
"""The doubt that is stored when one of these events makes a device unknown."""


class Happening(Struct, frozen=True):
    """An event that may change a device's retention, such as a pod's start or a person's order.

    `trigger` says which kind of event it is. Each kind uses only some of the other fields.
    """

    trigger: Trigger
    now: float = 0
    namespace: str | None = None
    """The pod's namespace, or the namespace that a person names."""
    namespace_uid: str | None = None
    pod: str | None = None
    """The pod that has the device from now on."""
    accounts_for: Sequence[str | None] = ()
    """Pods that have had the device, and that are not to be taken for strangers later."""
    loan: Loan | None = None
    until_reboot: bool = False
    by: str | None = None
    doubt: Doubt | None = None
    detail: str | None = None
    remedy: str | None = None
    method: EraseMethod | None = None
    request: str | None = None
    host_writes: int = 0


class Tenant(Struct, frozen=True):
    """Who asks at the gate, as far as that is certain."""

    pod: str | None = None
    name: str | None = None
    """The pod's `namespace/name`."""
    namespace_uid: str | None = None
    """None where we cannot ask the API server. Empty if it should have told us, and has not."""
    claim: str | None = None
    """Under DRA, the UID of the pod's claim."""
    is_unnamed_restart: bool = False
    """Nothing names the pod, but it can only be the one that last passed the gate."""

    @property
    def namespace(self) -> str | None:
        return self.name.partition("/")[0] if self.name else None


def may_restart(tenant: Tenant, retention: Retention) -> bool:
    """Whether this very pod has the device by right already, and so may restart in any state."""
    return retention.pod is not None and (tenant.is_unnamed_restart or tenant.pod == retention.pod)


def admits(retention: Retention, tenant: Tenant, kept_for: str | None) -> bool:
    """Whether a pod that has not had the device yet may start on it.

    `kept_for` is the namespace to which a `retainFor` gives this drive while it is new.
    """
    match retention.state:
        case DataState.FREE:
            return True
        case DataState.NEW:
            return kept_for is not None and tenant.namespace == kept_for
        case DataState.RETAINED:
            return tenant.namespace == retention.namespace
        case DataState.LENT:
            loan = retention.loan
            return loan is not None and loan.claim is not None and tenant.claim == loan.claim
    return False


def next_state(before: Retention, trigger: Trigger) -> DataState | None:
    """The state that an event leads to. None if it does not change a device in this state."""
    is_erase_of_a_loan = before.state is ERASING and before.by is None
    if is_erase_of_a_loan and not before.has_begun and trigger in _BEFORE_THE_ERASE_BEGINS:
        return _BEFORE_THE_ERASE_BEGINS[trigger]
    return TABLE[before.state].get(trigger)


def after(before: Retention, event: Happening) -> Retention:
    """The retention after an event. `TABLE` gives the state, and this fills in the rest."""
    state = next_state(before, event.trigger)
    if state is None:
        # Should the unnamed pod turn out to be no stranger, this event must not have been missed.
        pending = before.unless_named and after(before.unless_named, event)
        return replace(before, unless_named=pending)

    blank = _blank(state, before, event)
    if state in (NEW, FREE):
        return blank
    same_data = replace(
        blank, namespace=before.namespace, namespace_uid=before.namespace_uid, mixed=before.mixed
    )
    match event.trigger:
        case Trigger.POD_TOOK | Trigger.POD_BORROWED:
            return _with_pod(before, blank, event)
        case Trigger.ORDERED_RETAINED:
            return replace(blank, namespace=event.namespace)
        case Trigger.STRANGER_SEEN:
            return _with_stranger(before, blank, event)
        case Trigger.DOUBTED:
            mixed = _sorted_names([*before.namespaces, event.namespace])
            return replace(blank, mixed=mixed, doubt=event.doubt, pod=event.pod)
        case Trigger.ERASE_FAILED:
            return replace(same_data, detail=event.detail, remedy=event.remedy, by=before.by)
    if state is RETAINED:  # only the consent has lapsed, and a pod that still runs may restart
        return replace(same_data, pod=before.pod)
    if state is ERASING:
        return replace(same_data, method=event.method, request=event.request)
    if before.state is ERASING:  # anybody may have written to it since
        return replace(blank, doubt=Doubt.CUT_SHORT, mixed=before.namespaces)
    return replace(same_data, doubt=_DOUBTS[event.trigger], detail=event.detail)


def _blank(state: DataState, before: Retention, event: Happening) -> Retention:
    """A retention in the new state, which keeps only `accounted` and `changes` from `before`."""
    pods = [pod for pod in (*before.accounted, *event.accounts_for) if pod]
    accounted = tuple(dict.fromkeys(pods))
    return Retention(
        state,
        accounted=accounted[-_MAX_ACCOUNTED:],
        by=event.by,
        since=event.now,
        changes=before.changes + 1,
        host_writes=event.host_writes,
    )


def _with_pod(before: Retention, blank: Retention, event: Happening) -> Retention:
    """The retention once a pod has taken or borrowed the device."""
    taken = replace(blank, namespace=event.namespace, pod=event.pod, loan=event.loan)
    if before.namespace is None:
        return replace(taken, namespace_uid=event.namespace_uid, until_reboot=event.until_reboot)
    # A later pod of the same namespace changes nothing of how the data came to be there.
    return replace(
        taken,
        namespace_uid=before.namespace_uid or event.namespace_uid,
        until_reboot=before.until_reboot,
        by=before.by,
        since=before.since,
    )


def _with_stranger(before: Retention, blank: Retention, event: Happening) -> Retention:
    """The retention once a stranger has had the device.

    A pod whose namespace is not known may turn out to be no stranger. `unless_named` then has the
    retention to go back to.
    """
    mixed = _sorted_names([*before.namespaces, event.namespace])
    doubt = Doubt.STRANGER if event.namespace else Doubt.UNNAMED_POD
    may_be_undone = not event.namespace and before.state is not UNKNOWN
    return replace(
        blank,
        mixed=mixed,
        doubt=doubt,
        detail=event.detail,
        pod=event.pod,
        until_reboot=before.until_reboot if before.holds_data else event.until_reboot,
        unless_named=before if may_be_undone else None,
    )


def with_progress(erasing: Retention, progress: str) -> Retention:
    """The retention of an erase that has begun. It must be on disk before the first write."""
    return replace(erasing, has_begun=True, detail=progress)


def merged(candidates: Sequence[Retention], doubt: Doubt) -> Retention:
    """The retention of a device that might have any of these. It is never consent to an erase.

    Free ones beside those of one namespace give "retained". Any other difference gives "unknown",
    with `doubt` as the reason.
    """
    plain = [without_consent(candidate) for candidate in candidates]
    not_free = [retention for retention in plain if retention.state is not FREE]
    first = not_free[0] if not_free else plain[0]
    must_agree = not_free if first.state is RETAINED else plain
    uids = {retention.namespace_uid for retention in plain} - {None}
    if len(uids) <= 1 and all(gist(retention) == gist(first) for retention in must_agree):
        return replace(first, namespace_uid=next(iter(uids), None))
    names = _sorted_names(name for retention in plain for name in retention.namespaces)
    return Retention(UNKNOWN, mixed=names, doubt=doubt)


def without_consent(retention: Retention) -> Retention:
    """The retention without consent to an erase, and without a pod's right to restart.

    Both belong to one device alone, so they must not pass to another by a guess or as a parent.
    """
    state, doubt, detail = retention.state, retention.doubt, retention.detail
    if state is LENT:
        state = RETAINED
    elif state in (ERASING, FAILED):
        state, doubt, detail = UNKNOWN, Doubt.CUT_SHORT, None
    return Retention(
        state,
        namespace=retention.namespace,
        namespace_uid=retention.namespace_uid,
        mixed=retention.mixed,
        doubt=doubt,
        detail=detail,
        by=retention.by,
        since=retention.since,
    )


def gist(retention: Retention) -> object:
    """What two retentions must share in order to agree."""
    return retention.state, retention.namespace, retention.mixed, retention.holds_data


def _sorted_names(namespaces: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(sorted({name for name in namespaces if name}))
