"""The two files of retention: our records, and their export for a rollback to 0.3.0.

The export carries a mark, which 0.3.0 drops when it writes that file. So a marked export adds
nothing to our records, and an unmarked one has news that `core.retention.older` imports.
"""

from collections.abc import Callable

from msgspec import Struct

from deviceplugin.core.retention import export
from deviceplugin.core.retention.export import ExportedRecord
from deviceplugin.core.retention.records import NodeRecords
from deviceplugin.store.directory import Reading, Store
from deviceplugin.store.documents import RetentionExport, RetentionRecords

DOCUMENTS = RetentionRecords, RetentionExport


class StoredRetention(Struct, frozen=True):
    """The content of both files."""

    ours: NodeRecords
    export: RetentionExport

    @property
    def to_import(self) -> tuple[ExportedRecord, ...] | None:
        """The exported records if 0.3.0 has written them or our file is lost, and else None."""
        is_ours_lost = self.ours.boot_id is None
        return self.export.records if is_ours_lost or not self.export.is_export else None

    @property
    def has_usb(self) -> bool:
        """Whether either file has a record of a USB device."""
        if any(record.identity.is_usb for record in self.ours.records):
            return True
        return any(record.identity.is_usb for record in self.export.records or ())

    def has(self, node: NodeRecords) -> bool:
        """Whether both files say just what these records do, so that nothing is left to store."""
        if not (node.records or self.ours.records or self.export.records):
            return True  # a node with no storage needs no files
        return node == self.ours and self.export == _export_of(node)


def follow(store: Store) -> Reading[StoredRetention]:
    """Reads both files, as `Store.follow` reads one."""
    # The export is written last, so reading it first never finds it ahead of our records.
    exported = store.follow(RetentionExport)
    ours = store.follow(RetentionRecords)
    stored = None
    if ours.document and exported.document:
        stored = StoredRetention(ours.document.node, exported.document)
    return Reading(
        stored,
        problem=ours.problem or exported.problem,
        outdated=ours.outdated or exported.outdated,
    )


def edit(
    store: Store, change: Callable[[StoredRetention], NodeRecords], *, by_serve: bool = False
) -> None:
    """Stores what `change` returns, under the lock that 0.3.0 takes too. Raises Refused.

    The edit of our records runs inside the edit of the export. So `change` sees both files, and the
    export is written last.
    """

    def with_both_changed(exported: RetentionExport) -> RetentionExport:
        changed = NodeRecords()

        def with_ours_changed(ours: RetentionRecords) -> RetentionRecords:
            nonlocal changed
            changed = change(StoredRetention(ours.node, exported))
            return RetentionRecords(changed)

        store.edit(RetentionRecords, with_ours_changed, by_serve=by_serve)
        return _export_of(changed)

    store.edit(RetentionExport, with_both_changed, by_serve=by_serve)


def _export_of(node: NodeRecords) -> RetentionExport:
    return RetentionExport(export.exported(node), is_export=True)
