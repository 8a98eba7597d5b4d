"""One conversation with Fabric Manager, as a program of its own, since the library may crash.

    child.py SECONDS LIBRARY SOCKET [activate|deactivate PARTITION]

It connects, makes the change if one is named, lists the partitions, and prints the outcome as JSON.
It imports nothing of ours, so that it starts quickly. The structures are those of nv_fm_types.h.
"""

import ctypes
import json
import os
import signal
import sys
from ctypes import byref, c_char, c_uint, c_void_p

_MAX_GPUS = 16
_MAX_PARTITIONS = 64
_ADDRESS_TYPE_UNIX = 2
_CONNECT_MILLISECONDS = 2000
_VERSION_MISMATCH = -6
_CHANGES = {"activate": "fmActivateFabricPartition", "deactivate": "fmDeactivateFabricPartition"}


class _ConnectParamsV1(ctypes.Structure):
    _fields_ = (
        ("version", c_uint),
        ("addressInfo", c_char * 256),
        ("timeoutMs", c_uint),
        ("addressIsUnixSocket", c_uint),
    )


class _ConnectParamsV2(ctypes.Structure):
    _fields_ = (*_ConnectParamsV1._fields_, ("addressType", c_uint))


class _GpuInfo(ctypes.Structure):
    _fields_ = (
        ("physicalId", c_uint),
        ("uuid", c_char * 80),
        ("pciBusId", c_char * 32),
        ("numNvLinksAvailable", c_uint),
        ("maxNumNvLinks", c_uint),
        ("nvlinkLineRateMBps", c_uint),
    )


class _PartitionInfo(ctypes.Structure):
    _fields_ = (
        ("partitionId", c_uint),
        ("isActive", c_uint),
        ("numGpus", c_uint),
        ("gpuInfo", _GpuInfo * _MAX_GPUS),
    )


class _PartitionList(ctypes.Structure):
    _fields_ = (
        ("version", c_uint),
        ("numPartitions", c_uint),
        ("maxNumPartitions", c_uint),
        ("partitionInfo", _PartitionInfo * _MAX_PARTITIONS),
    )


def _version(structure: type[ctypes.Structure], number: int) -> int:
    """A structure's `version` field: its size, with the version's number in the top byte."""
    return ctypes.sizeof(structure) | number << 24


def _connect(library: ctypes.CDLL, socket: str, handle: c_void_p) -> int:
    """Connects with the newer structure, or with the first one if the library is older."""
    common = os.fsencode(socket), _CONNECT_MILLISECONDS, True
    newer = _ConnectParamsV2(_version(_ConnectParamsV2, 2), *common, _ADDRESS_TYPE_UNIX)
    result: int = library.fmConnect(byref(newer), byref(handle))
    if result == _VERSION_MISMATCH:
        first = _ConnectParamsV1(_version(_ConnectParamsV1, 1), *common)
        result = library.fmConnect(byref(first), byref(handle))
    return result


def _described(partition: _PartitionInfo) -> dict[str, object]:
    gpus = partition.gpuInfo[: partition.numGpus]
    return {
        "id": partition.partitionId,
        "isActive": bool(partition.isActive),
        "modules": [gpu.physicalId for gpu in gpus],
        "addresses": [gpu.pciBusId.decode(errors="replace") for gpu in gpus],
    }


def _converse(library: ctypes.CDLL, socket: str, change: list[str]) -> dict[str, object]:
    """The outcome, with the fields of `client._Outcome`."""
    handle = c_void_p()
    if result := library.fmLibInit() or _connect(library, socket, handle):
        return {"result": result}
    outcome: dict[str, object] = {}
    if change:
        verb, partition = change
        outcome["changeResult"] = getattr(library, _CHANGES[verb])(handle, c_uint(int(partition)))
    listing = _PartitionList(_version(_PartitionList, 1))
    outcome["result"] = library.fmGetSupportedFabricPartitions(handle, byref(listing))
    listed = listing.partitionInfo[: listing.numPartitions]
    outcome["partitions"] = [_described(partition) for partition in listed]
    library.fmDisconnect(handle)
    library.fmLibShutdown()
    return outcome


def main(seconds: str, library_path: str, socket: str, *change: str) -> None:
    signal.alarm(int(seconds))  # this ends us even inside a call, and even if our parent has died
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as answer:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the library prints lines of its own
        try:
            outcome = _converse(ctypes.CDLL(library_path), socket, list(change))
        except (OSError, AttributeError) as error:  # the second is for a function that it lacks
            outcome = {"loadError": str(error).removeprefix(f"{library_path}: ")}
        json.dump(outcome, answer)


if __name__ == "__main__":
    main(*sys.argv[1:])
