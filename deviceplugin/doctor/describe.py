"""The JSON form of devices, of records of retention and of the history's entries.

`list`, `status` and `history` print these fields, and a node publishes them for `kubectl vfio`.
That command has nothing else to go by. So the functions that put a device into words (`subject`,
`whose` and `who`) take the fields, as `described`, and work for both command lines.
"""

from collections.abc import Collection, Mapping
from typing import Any

from msgspec.structs import asdict

from deviceplugin.core import names
from deviceplugin.core.devices import identity
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.pods.owners import Claim
from deviceplugin.core.retention.records import Retention, Standing
from deviceplugin.core.selection.resources import Policy
from deviceplugin.core.state.history import ERASE, Entry
from deviceplugin.core.state.nodestate import DeviceStatus, NodeState


def device(status: DeviceStatus, models: Mapping[str, str | None]) -> dict[str, Any]:
    """The fields that `list` shows. `models` has each device's model name, by its ID."""
    device = status.device
    reason = status.reason
    claim = status.owner.claim if status.owner else None
    return {
        "id": device.id,
        "pciId": device.pci_id,
        "usbId": device.usb_id,
        "name": models.get(device.id),
        "class": device.pci_class or None,
        "subsystem": device.subsystem,
        "driver": device.driver,
        "iommuGroup": device.group,
        "numaNode": device.numa_node,
        "upstream": device.upstream,
        "path": device.path or status.last_path,
        "serial": device.serial or None,
        "slot": device.slot,
        "parent": device.parent,
        "vfIndex": device.vf_index,
        "mdevType": device.mdev and device.mdev.directory,
        "vgpuType": device.vgpu_type,
        "resource": status.resource and status.resource.name,
        "api": status.resource and status.resource.api,
        "claim": _claim(claim) if claim else None,
        "retainedFor": status.retained_for,
        "healthy": reason is None,
        "reason": reason and str(reason),
        "cause": reason and reason.cause,
        "otherReasons": [str(other) for other in status.other_reasons],
    }


def _claim(claim: Claim) -> dict[str, Any]:
    return {
        "uid": claim.uid,
        "name": f"{claim.namespace}/{claim.name}",
        "consumers": claim.non_pods,
    }


def holders(status: DeviceStatus) -> dict[str, Any]:
    """The fields that `status` adds to those of `device`: holders, holds and retained data."""
    owner, selected_by = status.owner, status.selected_by
    return {
        "state": status.state,
        "holds": [
            {**asdict(hold), "since": hold.since and names.timestamp(hold.since)}
            for hold in status.holds
        ],
        **data(status.standing),
        "selectedBy": selected_by and selected_by.name,
        "reclaimPolicy": selected_by and (selected_by.reclaim_policy or Policy.RETAIN),
        "lost": status.lost and str(status.lost),
        "grantedTo": status.granted_to,
        "pod": owner and {"uid": owner.pod, "name": owner.name},
        "processes": [
            {"pid": process.pid, "command": process.command, "podUid": process.pod}
            for process in status.processes
        ],
    }


def data(standing: Standing | None) -> dict[str, Any]:
    """The JSON fields about a device's retained data. They are empty if it keeps none."""
    return {
        "dataState": standing and standing.retention.state,
        "dataOf": standing and standing.data_of,
        "mayHoldDataOf": standing.retention.mixed if standing else (),
        "dataVersion": standing.version if standing and standing.record else None,
        "leftoverRecords": standing.leftovers if standing and standing.leftovers else None,
    }


def records(state: NodeState, listed: Collection[str]) -> list[dict[str, Any]]:
    """The records of retention that the `listed` devices leave out.

    They are those of absent devices, and of present ones that no resource selects. The records
    with somebody's data come first.
    """
    found = [record(None, absent.identity, absent.standing) for absent in state.usage.absent]
    for device_id, notes in state.usage.notes.items():
        present = state.inventory.devices.get(device_id)
        if not present or not notes.standing or device_id in listed:
            continue
        if present.is_storage or notes.standing.retention.holds_data:
            found.append(record(present, identity.as_shown(present), notes.standing))
    return sorted(found, key=lambda described: not whose(described))


def record(present: Device | None, known: Identity, standing: Standing) -> dict[str, Any]:
    """The fields of one record of retention. `present` is None if its device is absent."""
    return {
        "record": standing.record,
        "id": present and present.id,
        "driver": present and present.driver,
        "model": known.model,
        "path": known.place,
        "serial": known.serial or None,
        **data(standing),
    }


def entry(past: Entry) -> dict[str, Any]:
    """The fields of one entry of the history."""
    return {
        "since": names.timestamp(past.since),
        "until": past.until and names.timestamp(past.until),
        "event": past.event,
        "device": past.device,
        "path": past.identity.place,
        "serial": past.identity.serial,
        "pod": past.pod or None,
        "podUid": past.uid or None,
        "namespace": past.namespace or None,
        "by": past.by or None,
        "detail": past.detail,
        "receipt": receipt(past) if past.receipt else None,
    }


def receipt(erase: Entry) -> dict[str, Any]:
    """The receipt in the history's entry of an erase. It can be read without that entry."""
    kept = erase.receipt
    assert kept
    is_erased = erase.event == ERASE
    return {
        "device": erase.device,
        "serial": erase.identity.serial,
        "model": kept.model or None,
        "pciId": erase.identity.model,
        "dataOf": list(kept.data_of),
        "askedBy": erase.by,
        "method": kept.method or None,
        "asked": names.timestamp(kept.asked),
        "began": names.timestamp(kept.began),
        "ended": names.timestamp(erase.since),
        "result": "erased" if is_erased else "failed",
        "marks": kept.marks,
        "problem": None if is_erased else erase.detail,
    }


def result_in_words(described: Mapping[str, Any]) -> str:
    """How an erase has ended, going by the fields of its `receipt`."""
    if described["problem"]:
        return f"FAILED, so the data may still be on the drive: {described['problem']}"
    if not described["marks"]:
        return "erased, by the drive's own word: it had no namespace that could take our marks"
    return f"erased, and checked: none of {described['marks']} random marks is left"


_BLANK_STATUS = DeviceStatus(Device(""), resource=None, reason=None, owner=None, processes=())
EMPTY = device(_BLANK_STATUS, {}) | holders(_BLANK_STATUS)
"""Each field of a device, with the value that it has where a node's report leaves it out."""
EMPTY_RECORD = record(None, Identity(""), Standing(Retention(), record="")) | data(None)
"""As `EMPTY`, for a record of retention."""


def subject(described: Mapping[str, Any]) -> str:
    """What a message calls a device: its address, or for an absent one, its record."""
    return str(described["id"] or f"the record {described['record']}")


def whose(described: Mapping[str, Any]) -> str | None:
    """The namespaces whose data a device holds, or may hold."""
    perhaps = described.get("mayHoldDataOf")
    return f"perhaps {', '.join(perhaps)}" if perhaps else described.get("dataOf")


def who(described: Mapping[str, Any]) -> str | None:
    """A device's holder in a few words, or else whom it is granted to or retained for.

    It goes by the fields of `device` and of `holders`, and does without those that are missing.
    """
    claim = described.get("claim")
    through_claim = ""
    if claim:
        _namespace, _, claim_name = claim["name"].partition("/")
        through_claim = f", claim {claim_name}"
        if consumers := claim.get("consumers"):
            return ", ".join(consumers) + through_claim
    if pod := described.get("pod"):
        loss = ", which has lost it" if described.get("lost") else ""
        return f"pod {pod.get('name') or pod['uid']}{through_claim}{loss}"
    if processes := described.get("processes"):
        return ", ".join(_process_in_words(process) for process in processes) or None

    promises = []
    if granted_to := described.get("grantedTo"):
        promises.append(f"granted to pod {granted_to}, which has yet to start")
    if retained_for := described.get("retainedFor"):
        promises.append(f"retained for {retained_for}")
    return "; ".join(promises) or None


def _process_in_words(process: Mapping[str, Any]) -> str:
    text: str = process["command"]
    if process["pid"]:
        text = f"PID {process['pid']} ({text})"
    if pod_uid := process.get("podUid"):
        text += f" of pod {pod_uid}"
    return text


def partitions(state: NodeState) -> list[dict[str, Any]]:
    """The NVLink partitions of Fabric Manager's last list, each with the pods on its GPUs."""
    described = []
    owners = state.usage.holders.owners_by_device
    for each in state.board.partitions if state.board else ():
        gpus = sorted(each.gpus)
        pods = {owner.name or owner.pod for gpu in gpus for owner in owners.get(gpu, ())}
        described.append(
            {
                "id": each.id,
                "size": each.size,
                "gpus": gpus,
                "active": each.is_active,
                "served": each.is_ours,
                "pods": sorted(pods) if each.is_active else [],
            }
        )
    return described
