"""A device as JSON, for `list`, `status` and the cluster's view."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import asdict

from deviceplugin.core import names
from deviceplugin.core.devices import Device
from deviceplugin.core.history import Entry
from deviceplugin.core.nodestate import DeviceStatus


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
        "dataOf": status.data_of,
        "grantedTo": status.granted_to,
        "pod": owner and {"uid": owner.pod, "name": owner.name},
        "processes": [
            {"pid": p.pid, "command": p.command, "podUid": p.pod} for p in status.processes
        ],
    }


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
