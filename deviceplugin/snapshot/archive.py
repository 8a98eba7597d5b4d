"""The snapshot format: a gzipped tar of a host's tree, with a manifest for all the rest."""

import gzip
import io
import os
import posixpath
import tarfile
import zlib
from pathlib import Path

import msgspec
from msgspec import Struct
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
_MAX_PACKED = 16 << 20
_MAX_UNPACKED = 128 << 20


class SnapshotError(Exception):
    pass


class FileTree(Struct):
    """All paths, those that links lead to included, are relative to the root."""

    files: dict[str, bytes]
    links: dict[str, str]
    directories: set[str]


class _Manifest(Header):
    survey: UsageScan


class _EarlierRecord(Struct):
    tenancy: ExportedRecord | None = None


class _EarlierUsage(Struct):
    records: dict[str, _EarlierRecord] = {}
    quarantined: dict[str, str] = {}
    faults: dict[str, Fault] = {}
    draining: dict[str, str] = {}


def pack(tree: FileTree, survey: UsageScan) -> bytes:
    files = {_MANIFEST: msgspec.json.encode(_Manifest(VERSION, survey)), **tree.files}
    blocks: list[bytes] = []
    implied = {name.rpartition("/")[0] for name in (*files, *tree.links)}
    for name in (*files, *sorted(tree.directories - implied), *tree.links):
        member, data = tarfile.TarInfo(name), files.get(name, b"")
        if name in tree.links:
            member.type, member.linkname = (
                tarfile.SYMTYPE,
                "../" * name.count("/") + tree.links[name],
            )
        elif name in tree.directories:
            member.type, member.mode = tarfile.DIRTYPE, 0o755
        else:
            member.size = len(data)
        # Not through a TarFile, which takes three times as long over so many small members.
        blocks += member.tobuf(tarfile.GNU_FORMAT), data, bytes(-len(data) % tarfile.BLOCKSIZE)
    return gzip.compress(b"".join([*blocks, bytes(2 * tarfile.BLOCKSIZE)]), compresslevel=3)


def unpack(path: str, root: str) -> UsageScan:
    try:
        tree = _read(path)
        if _MANIFEST not in tree.files:
            raise ValueError(f"it has no {_MANIFEST}")
        survey = _survey(tree.files[_MANIFEST])
        _write(tree, Path(root))
        # Up to 0.2.0, each serial was in such a file, a drive's too.
        for name in (name for name in tree.files if name.endswith("/serial_number")):
            serial = {name.split("/")[-2]: tree.files[name].decode(errors="replace").strip()}
            survey = replace(survey, serials={**survey.serials, **serial})
    except (*UNREADABLE, EOFError, zlib.error, tarfile.TarError) as error:
        raise SnapshotError(f"{path}: not a usable snapshot: {error}") from error
    return survey


def _survey(manifest: bytes) -> UsageScan:
    """Up to 0.2.0, each kind of hold had a field of its own. 0.3.0 had tenancies."""
    survey = decode(manifest, _Manifest).survey
    old = msgspec.convert(msgspec.json.decode(manifest)["survey"]["usage"], _EarlierUsage)
    holds = [Hold(HoldKind.QUARANTINE, i, why) for i, why in old.quarantined.items()]
    holds += (fault.hold(i) for i, fault in old.faults.items())
    holds += (Hold(HoldKind.CHANGE, i, why, BY_PREPARE) for i, why in old.draining.items())
    records = with_holds(survey.usage.notes, holds)
    for i, record in old.records.items():
        if record.tenancy:
            records[i] = replace(records[i], standing=older.as_shown_by_snapshot(record.tenancy))
    return replace(survey, usage=replace(survey.usage, notes=records))


def _read(path: str) -> FileTree:
    if os.path.getsize(path) > _MAX_PACKED:
        raise ValueError(f"it is larger than the limit of {_MAX_PACKED >> 20} MiB")
    with gzip.open(path) as packed:
        data = packed.read(_MAX_UNPACKED + 1)
    if len(data) > _MAX_UNPACKED:
        raise ValueError(f"it unpacks to more than the limit of {_MAX_UNPACKED >> 20} MiB")
    tree = FileTree({}, {}, set())
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as tar:
        for member in tar:
            name = _inside(member.name)
            if member.issym():
                tree.links[name] = _inside(posixpath.join(posixpath.dirname(name), member.linkname))
            elif member.isdir():
                tree.directories.add(name)
            elif member.isfile() and not member.issparse() and member.size >= 0:
                tree.files[name] = data[member.offset_data : member.offset_data + member.size]
            else:
                raise ValueError(f"{name!r} is not a file, a directory or a symbolic link")
    return tree


def _inside(path: str) -> str:
    normal = posixpath.normpath(path)
    if normal.startswith("/") or normal.split("/")[0] == "..":
        raise ValueError(f"{path!r} leads outside the archive")
    return normal


def _write(tree: FileTree, root: Path) -> None:
    """Links come last, in real directories, and with their targets spelled anew.

    So nothing is written through one, and none can climb further than its own text says.
    """
    parents = map(posixpath.dirname, (*tree.files, *tree.links))
    for directory in {*tree.directories, *parents}:
        (root / directory).mkdir(parents=True, exist_ok=True)
    for name, data in tree.files.items():
        (root / name).write_bytes(data)
    for name, target in tree.links.items():
        (root / name).symlink_to(os.path.relpath(root / target, (root / name).parent))
