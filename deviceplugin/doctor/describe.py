"""A device as JSON, for `list`, `status` and the cluster's view."""

from collections.abc import Collection, Mapping
from typing import Any

from msgspec.structs import asdict

from deviceplugin.core import names
from deviceplugin.core.devices import identity
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.retention.records import Retention, Standing
from deviceplugin.core.state.history import Entry
from deviceplugin.core.state.nodestate import DeviceStatus, NodeState


def device(status: DeviceStatus, models: Mapping[str, str | None]) -> dict[str, Any]:
    device, reason = status.device, status.reason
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
        "path": device.path,
        "serial": device.serial or None,
        "slot": device.slot,
        "parent": device.parent,
        "vfIndex": device.vf_index,
        "mdevType": device.mdev and device.mdev.directory,
        "vgpuType": device.vgpu_type,
        "resource": status.resource and status.resource.name,
        "api": status.resource and status.resource.api,
        "claim": claim
        and {
            "uid": claim.uid,
            "name": f"{claim.namespace}/{claim.name}",
            "consumers": claim.consumers,
        },
        "retainedFor": status.retained_for,
        "healthy": reason is None,
        "reason": reason and str(reason),
        "cause": reason and reason.cause,
    }


def holders(status: DeviceStatus) -> dict[str, Any]:
    owner = status.owner
    return {
        "state": status.state,
        "holds": [
            {**asdict(hold), "since": hold.since and names.timestamp(hold.since)}
            for hold in status.holds
        ],
        **data(status.standing),
        "grantedTo": status.granted_to,
        "pod": owner and {"uid": owner.pod, "name": owner.name},
        "processes": [
            {"pid": p.pid, "command": p.command, "podUid": p.pod} for p in status.processes
        ],
    }


def data(standing: Standing | None) -> dict[str, Any]:
    """The JSON fields about a device's retained data. They are empty if it keeps none."""
    return {
        "dataState": standing and standing.retention.state,
        "dataOf": standing and standing.data_of,
        "mayHoldDataOf": standing.retention.mixed if standing else (),
        "dataVersion": standing.version if standing and standing.record else None,
        "leftoverRecords": standing.leftovers or None if standing else None,
    }


def records(state: NodeState, listed: Collection[str]) -> list[dict[str, Any]]:
    """The records of retention that the listed devices leave out: those of absent devices, and of
    drives that no resource selects. The ones with somebody's data come first."""
    found = [record(None, each.identity, each.standing) for each in state.usage.absent]
    for i, known in state.usage.notes.items():
        drive, standing = state.inventory.devices.get(i), known.standing
        if not (drive and standing) or i in listed:
            continue
        if drive.is_storage or standing.retention.holds_data:
            found.append(record(drive, identity.as_shown(drive), standing))
    return sorted(found, key=lambda each: not (each["dataOf"] or each["mayHoldDataOf"]))


def record(present: Device | None, known: Identity, standing: Standing) -> dict[str, Any]:
    return {
        "record": standing.record,
        "id": present and present.id,
        "driver": present and present.driver,
        "model": known.model,
        "path": known.place,
        "serial": known.serial or None,
        **data(standing),
    }


def subject(described: Mapping[str, Any]) -> str:
    """What a message calls a device: its address, or for an absent one, its record."""
    return str(described["id"] or f"the record {described['record']}")


def whose(described: Mapping[str, Any]) -> str | None:
    """The namespaces whose data a device holds, or may hold."""
    perhaps = described.get("mayHoldDataOf")
    return f"perhaps {', '.join(perhaps)}" if perhaps else described.get("dataOf")


def entry(past: Entry) -> dict[str, Any]:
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
    }


_NOTHING = DeviceStatus(Device(""), None, None, None, ())
EMPTY = device(_NOTHING, {}) | holders(_NOTHING)
"""Each field, as it is where a node's report leaves it out."""
EMPTY_RECORD = record(None, Identity(""), Standing(Retention(), "")) | data(None)


def who(described: Mapping[str, Any]) -> str | None:
    """Its holder in a few words, from both of the above."""
    pod, claim = described.get("pod"), described.get("claim")
    through = f", claim {claim['name'].partition('/')[2]}" if claim else ""
    if claim and claim.get("consumers"):
        return ", ".join(claim["consumers"]) + through
    if pod:
        return f"pod {pod.get('name') or pod['uid']}{through}"
    if not described.get("processes"):
        keys = {
            "grantedTo": "granted to pod {}, which has yet to start",
            "retainedFor": "retained for {}",
        }
        return (
            "; ".join(text.format(described[k]) for k, text in keys.items() if described.get(k))
            or None
        )
    return (
        ", ".join(
            (f"PID {p['pid']} ({p['command']})" if p["pid"] else p["command"])
            + (f" of pod {p['podUid']}" if p.get("podUid") else "")
            for p in described.get("processes") or ()
        )
        or None
    )
