"""The eraser's part in retention: which drives are due, and what its work does to their records."""

from collections.abc import Callable

from msgspec import Struct

from deviceplugin.core.retention import states
from deviceplugin.core.retention.records import (
    DataState,
    NodeRecords,
    Retention,
    Standing,
    Whereabouts,
)
from deviceplugin.core.retention.states import Happening, Trigger
from deviceplugin.core.selection.resources import Policy


class Consent(Struct, frozen=True):
    """Names one erase of one drive. Any event since, such as that the drive has left, ends it."""

    record: str
    """The ID of the drive's record."""
    changes: int
    """The record's count of changes when the erase was due."""


def consent(standing: Standing | None, policy: Policy | None) -> Consent | None:
    """The consent under which the eraser may work on a drive. None if it may not.

    `policy` is the `reclaimPolicy` that the configuration declares for the drive now.
    """
    if not standing or standing.retention.state is not DataState.ERASING:
        return None
    # The eraser may hear of an edit before `serve` does, so it asks the table itself.
    would_lapse = states.next_state(standing.retention, Trigger.POLICY_IS_NOT_ERASE)
    if would_lapse and policy is not Policy.ERASE:
        return None
    return Consent(standing.record, standing.retention.changes)


def with_progress(node: NodeRecords, given: Consent, progress: str) -> NodeRecords | None:
    """The records with the erase noted as begun. None if the consent no longer stands."""
    return _changed(node, given, lambda erasing: states.with_progress(erasing, progress))


def with_success(node: NodeRecords, given: Consent, now: float) -> NodeRecords | None:
    """The records with the drive free. None if the consent no longer stands."""
    succeeded = Happening(Trigger.ERASE_SUCCEEDED, now)
    return _changed(node, given, lambda erasing: states.after(erasing, succeeded))


def with_failure(
    node: NodeRecords, given: Consent, why: str, now: float, remedy: str | None = None
) -> NodeRecords | None:
    """The records with the erase noted as failed. None if the consent no longer stands."""
    failed = Happening(Trigger.ERASE_FAILED, now, detail=why, remedy=remedy)
    return _changed(node, given, lambda erasing: states.after(erasing, failed))


def _changed(
    node: NodeRecords, given: Consent, change: Callable[[Retention], Retention]
) -> NodeRecords | None:
    """Applies `change` to the one record that the consent names, if that consent still stands."""
    for record in node.records:
        retention = record.retention
        is_same_erase = Consent(record.id, retention.changes) == given
        is_present = record.whereabouts is Whereabouts.PRESENT
        if is_same_erase and is_present and retention.state is DataState.ERASING:
            return node.with_records([record.with_part(None, change(retention))])
    return None
