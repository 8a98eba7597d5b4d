"""The snapshot format: a gzipped tar that has two parts.

- The *tree* is a copy of the host's files that we read, such as those in sysfs. Once it is
  unpacked, the ordinary readers run on it.
- The *manifest*, `snapshot.json`, has the `UsageScan`: what no copied file can tell, such as which
  pod has which device.

A snapshot comes with somebody else's bug report, so unpacking does not trust it. Its size is
limited, and no path or link in it may lead outside the directory that it is unpacked into.
"""

import gzip
import io
import os
import posixpath
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from deviceplugin.core.devices.faults import Fault
from deviceplugin.core.holds import BY_PREPARE, Hold, HoldKind
from deviceplugin.core.retention import older
from deviceplugin.core.retention.export import ExportedRecord
from deviceplugin.core.state.devicenotes import with_holds
from deviceplugin.core.state.hostfacts import UsageScan
from deviceplugin.store.directory import UNREADABLE, Header, decode
from deviceplugin.store.documents import VERSION

_MANIFEST = "snapshot.json"
_MIB = 1 << 20
_MAX_PACKED = 16 * _MIB
_MAX_UNPACKED = 128 * _MIB
_END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)


class SnapshotError(Exception):
    """A file cannot be used as a snapshot."""


class FileTree(Struct):
    """A tree of files in memory. All paths are relative to its root, the links' targets too."""

    files: dict[str, bytes]
    links: dict[str, str]
    directories: set[str]


class _Manifest(Header):
    scan: UsageScan = field(name="survey")


class _EarlierRecord(Struct):
    """A device's notes in a snapshot of 0.3.0, which called its retention a tenancy."""

    tenancy: ExportedRecord | None = None


class _EarlierUsage(Struct):
    """The parts of a manifest's `usage` that only earlier releases wrote, each by device ID."""

    records: dict[str, _EarlierRecord] = {}
    # Up to 0.2.0, each kind of hold had a field of its own.
    quarantined: dict[str, str] = {}
    faults: dict[str, Fault] = {}
    draining: dict[str, str] = {}

    def holds(self) -> Iterator[Hold]:
        for device_id, reason in self.quarantined.items():
            yield Hold(HoldKind.QUARANTINE, device_id, reason)
        for device_id, fault in self.faults.items():
            yield fault.hold(device_id)
        for device_id, reason in self.draining.items():
            yield Hold(HoldKind.CHANGE, device_id, reason, by=BY_PREPARE)


def pack(tree: FileTree, scan: UsageScan) -> bytes:
    """The content of a snapshot's file."""
    files = {_MANIFEST: msgspec.json.encode(_Manifest(VERSION, scan)), **tree.files}
    # A directory that has a file or a link needs no member of its own.
    implied = {name.rpartition("/")[0] for name in (*files, *tree.links)}
    blocks: list[bytes] = []
    # A TarFile would take three times as long over so many small members.
    for name in (*files, *sorted(tree.directories - implied), *tree.links):
        data = files.get(name, b"")
        padding = bytes(-len(data) % tarfile.BLOCKSIZE)
        blocks += [_tar_header(name, len(data), tree), data, padding]
    blocks.append(_END_OF_ARCHIVE)
    return gzip.compress(b"".join(blocks), compresslevel=3)


def _tar_header(name: str, size: int, tree: FileTree) -> bytes:
    member = tarfile.TarInfo(name)
    if name in tree.links:
        up_to_root = "../" * name.count("/")
        member.type = tarfile.SYMTYPE
        member.linkname = up_to_root + tree.links[name]
    elif name in tree.directories:
        member.type = tarfile.DIRTYPE
        member.mode = 0o755
    else:
        member.size = size
    return member.tobuf(tarfile.GNU_FORMAT)


def unpack(path: str, root: str) -> UsageScan:
    """Writes a snapshot's tree under `root`, and returns its scan. Raises SnapshotError."""
    try:
        tree = _read(path)
        if _MANIFEST not in tree.files:
            raise ValueError(f"it has no {_MANIFEST}")
        scan = _decode_manifest(tree.files[_MANIFEST])
        _write(tree, Path(root))
        return replace(scan, serials={**scan.serials, **_serials_in_files(tree)})
    except (*UNREADABLE, EOFError, zlib.error, tarfile.TarError) as error:
        raise SnapshotError(f"{path}: not a usable snapshot: {error}") from error


def _serials_in_files(tree: FileTree) -> dict[str, str]:
    """The serials by device ID. Up to 0.2.0 each was in a `serial_number` file, a drive's too."""
    serials = {}
    for name, data in tree.files.items():
        if name.endswith("/serial_number"):
            device_id = posixpath.basename(posixpath.dirname(name))
            serials[device_id] = data.decode(errors="replace").strip()
    return serials


def _decode_manifest(manifest: bytes) -> UsageScan:
    """The manifest's scan, with what earlier releases stored otherwise moved into the notes."""
    scan = decode(manifest, _Manifest).scan
    earlier = msgspec.convert(msgspec.json.decode(manifest)["survey"]["usage"], _EarlierUsage)
    notes = with_holds(scan.usage.notes, earlier.holds())
    for device_id, stored in earlier.records.items():
        if stored.tenancy:
            standing = older.as_shown_by_snapshot(stored.tenancy)
            notes[device_id] = replace(notes[device_id], standing=standing)
    return replace(scan, usage=replace(scan.usage, notes=notes))


def _read(path: str) -> FileTree:
    """Reads an archive into memory. Raises ValueError for a size or a member that is unsafe."""
    if os.path.getsize(path) > _MAX_PACKED:
        raise ValueError(f"it is larger than the limit of {_MAX_PACKED // _MIB} MiB")
    with gzip.open(path) as packed:
        data = packed.read(_MAX_UNPACKED + 1)
    if len(data) > _MAX_UNPACKED:
        raise ValueError(f"it unpacks to more than the limit of {_MAX_UNPACKED // _MIB} MiB")
    tree = FileTree(files={}, links={}, directories=set())
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as tar:
        for member in tar:
            name = _inside(member.name)
            if member.issym():
                target = posixpath.join(posixpath.dirname(name), member.linkname)
                tree.links[name] = _inside(target)
            elif member.isdir():
                tree.directories.add(name)
            elif member.isfile() and not member.issparse() and member.size >= 0:
                tree.files[name] = data[member.offset_data : member.offset_data + member.size]
            else:
                raise ValueError(f"{name!r} is not a file, a directory or a symbolic link")
    return tree


def _inside(path: str) -> str:
    """The path in its normal form. Raises ValueError if it leads outside the archive."""
    normal = posixpath.normpath(path)
    if normal.startswith("/") or normal.split("/")[0] == "..":
        raise ValueError(f"{path!r} leads outside the archive")
    return normal


def _write(tree: FileTree, root: Path) -> None:
    """Writes the tree under `root`.

    The links are made last and in real directories, so nothing is written through a link. Their
    targets are spelled anew, so no link can climb further than its own text says.
    """
    parents = map(posixpath.dirname, (*tree.files, *tree.links))
    for directory in {*tree.directories, *parents}:
        (root / directory).mkdir(parents=True, exist_ok=True)
    for name, data in tree.files.items():
        (root / name).write_bytes(data)
    for name, target in tree.links.items():
        (root / name).symlink_to(os.path.relpath(root / target, (root / name).parent))
