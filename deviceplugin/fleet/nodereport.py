"""The status of a VFIONode: what one node says of itself to the cluster."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from deviceplugin import __version__
from deviceplugin.core.holds import Hold
from deviceplugin.core.names import DOMAIN, printable
from deviceplugin.core.pods.owners import GateWait
from deviceplugin.core.selection import overlaps
from deviceplugin.core.selection.resources import Api, Resource
from deviceplugin.core.selection.selectors import picks
from deviceplugin.core.state.history import Entry
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.core.state.nodestate import DeviceStatus, State
from deviceplugin.doctor import describe, diagnosis, remedies
from deviceplugin.doctor.findings import Finding, Severity
from deviceplugin.fleet.requests import EVERY_DEVICE, holds_version, lifted_by_clear

API_VERSION = f"{DOMAIN}/v1alpha1"
PATH = f"/apis/{API_VERSION}/vfionodes"
POD_LABEL = f"{DOMAIN}/reports"
WAITING, BROKEN = "WaitingForDevice", "DeviceFault"
"""The reasons of our Events on a pod."""
HISTORY_BYTES = 48 << 10
_MAX_BYTES = 200 << 10
"""Without the history."""
_MAX_ITEMS, _MAX_TEXT = 32, 800
_MAX_RECORDS = 256
NOTHING = Raw(b"[]")


class _Part(Struct, frozen=True, rename="camel"):
    pass


class Counts(_Part, frozen=True):
    devices: int = 0
    free: int = 0
    owned: int = 0
    withheld: int = 0
    """Or held by something that is not a pod."""
    retained: int = 0
    """Those of the free ones that only one namespace can have."""


class ResourceReport(Counts, frozen=True, kw_only=True):
    name: str
    api: str = Api.DEVICE_PLUGIN
    expected: int = 0
    extended: bool = False
    mdev_types: tuple[str, ...] = ()
    serials: Mapping[str, bool | None] = {}
    """For each selector by serial, whether this node has such a device."""


class Acknowledgement(_Part, frozen=True, omit_defaults=True):
    id: str
    error: str = ""
    open: bool = False
    """It is still being tried."""
    seen: float = 0


class Progress(_Part, frozen=True):
    quarantine: Mapping[str, Acknowledgement] = {}
    retention: Mapping[str, Acknowledgement] = {}
    erase: Mapping[str, Acknowledgement] = {}


class AsOf(_Part, frozen=True):
    """The quarantines and faults, as a request to clear them has to name them."""

    holds: float = 0
    """The time of the latest."""
    versions: Mapping[str, str] | None = None
    """The version of each device's holds, and of `all`. None if there are too many."""


class Preview(_Part, frozen=True, omit_defaults=True):
    changes: tuple[str, ...] = ()
    error: str = ""


class NodeReport(Progress, frozen=True):
    version: str = ""
    pod: str = ""
    """`namespace/name` of the plugin's pod, whose readiness says whether this is current."""
    config: str = ""
    """A digest of the file that is in force."""
    config_map: str = ""
    as_of: AsOf | None = None
    totals: Counts = Counts()
    faults: int = 0
    resources: tuple[ResourceReport, ...] = ()
    devices: Raw = NOTHING
    """As `status -o json` has them, less what is empty. Decoded, a fleet's would take a GiB."""
    omitted: str = ""
    records: Raw = NOTHING
    """The records of absent drives and of those that no resource selects, likewise."""
    more_records: int | None = None
    """None in a report of a release before 0.4.0, which knows no versions of records either."""
    findings: tuple[Finding, ...] = ()
    more_findings: int = 0
    waits: tuple[GateWait, ...] = ()
    more_waits: tuple[str, ...] = ()
    """The UIDs of the other pods that wait."""
    history: Raw = NOTHING
    history_is_whole: bool = False
    diff: Mapping[str, Preview] = {}


def make(host: HostFacts, about: NodeReport, past: Sequence[Entry], is_whole: bool) -> NodeReport:
    """`about` has what does not follow from the facts."""
    state, findings = host.state, diagnosis.examine(host)
    offered: dict[str, list[DeviceStatus]] = {name: [] for name in state.pools}
    for each in state.offered():
        offered[each.resource.name if each.resource else ""].append(each)
    gone = (
        s for statuses in offered.values() for s in statuses if s.device.id in host.scan.vanished
    )
    statuses = [*remedies.statuses(host), *gone]
    records = describe.records(state, {each.device.id for each in statuses})
    report = replace(
        about,
        records=_raw(list(map(_without_empty, records[:_MAX_RECORDS]))),
        more_records=len(records[_MAX_RECORDS:]),
        version=__version__,
        as_of=_as_of(state.usage.holds),
        totals=Counts(*_counts(statuses)),
        faults=sum(finding.severity is Severity.FAULT for finding in findings),
        resources=tuple(_resource(p.resource, offered[n], host) for n, p in state.pools.items()),
        findings=tuple(map(_shortened, findings[:_MAX_ITEMS])),
        more_findings=len(findings[_MAX_ITEMS:]),
        waits=state.usage.waits[:_MAX_ITEMS],
        more_waits=tuple(wait.pod for wait in state.usage.waits[_MAX_ITEMS:]),
    )
    described = (describe.device(each, host.models) | describe.holders(each) for each in statuses)
    devices = list(map(_without_empty, described))
    return _with_history(_with_devices(report, devices), past, is_whole)


def _as_of(holds: Mapping[str, Sequence[Hold]]) -> AsOf:
    lasting = {i: found for i, each in holds.items() if (found := lifted_by_clear(each))}
    lasting[EVERY_DEVICE] = [hold for each in lasting.values() for hold in each]
    latest = max((hold.since or 0 for hold in lasting[EVERY_DEVICE]), default=0)
    if len(lasting) > _MAX_RECORDS:
        return AsOf(latest)
    return AsOf(latest, {i: holds_version(each) for i, each in lasting.items()})


def _without_empty(described: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in described.items() if value not in (None, [], ())}


def _counts(statuses: Sequence[DeviceStatus]) -> tuple[int, int, int, int, int]:
    states = Counter(each.state for each in statuses)
    retained = sum(bool(each.retained_for) for each in statuses if each.state is State.FREE)
    withheld = states[State.WITHHELD] + states[State.HELD]
    return len(statuses), states[State.FREE], states[State.OWNED], withheld, retained


def _resource(
    resource: Resource, offered: Sequence[DeviceStatus], host: HostFacts
) -> ResourceReport:
    serials = {}
    for selector in (each for each in resource.selectors if "serial" in each):
        answers = {picks(selector, device) for device in host.state.inventory.devices.values()}
        serials[overlaps.text(selector)] = True in answers or (None if None in answers else False)
    return ResourceReport(
        *_counts(offered),
        name=resource.name,
        api=resource.api,
        expected=resource.expect or 0,
        extended=resource.extended,
        mdev_types=resource.mdev_types,
        serials=serials,
    )


def _shortened(finding: Finding) -> Finding:
    remedy = finding.remedy if len(finding.remedy) <= _MAX_TEXT else "run `doctor` on that node"
    return replace(
        finding,
        problem=printable(finding.problem[:_MAX_TEXT]),
        remedy=printable(remedy),
        devices=finding.devices[:_MAX_ITEMS],
    )


def _with_devices(report: NodeReport, devices: Sequence[Mapping[str, Any]]) -> NodeReport:
    room = _MAX_BYTES - _size(report)
    if _size(devices) <= room:
        return replace(report, devices=_raw(devices))
    telling = [each for each in devices if each["state"] != State.FREE or "holds" in each]
    kept = set()
    for each in sorted(telling, key=lambda each: each["state"] == State.OWNED and each["healthy"]):
        if (room := room - _size(each) - 1) > 0:
            kept.add(each["id"])
    others = len(telling) - len(kept)
    # A request about a free drive has to name its version, so those get what room is left.
    for each in devices if not others else ():
        if "dataVersion" in each and each["id"] not in kept:
            if (room := room - _size(each) - 1) <= 0:
                break
            kept.add(each["id"])
    omitted = f"{len(devices) - len(kept) - others} sound free devices"
    if others:
        omitted += f" and {others} others"
    return replace(
        report,
        devices=_raw([each for each in devices if each["id"] in kept]),
        omitted=f"{omitted} are only counted, to keep the node's report small",
    )


def _with_history(report: NodeReport, past: Sequence[Entry], is_whole: bool) -> NodeReport:
    room, kept = HISTORY_BYTES, []
    for entry in sorted(past, key=lambda entry: entry.until or entry.since, reverse=True):
        if (room := room - _size(entry) - 1) < 0:
            break
        kept.append(entry)
    return replace(report, history=_raw(kept[::-1]), history_is_whole=is_whole and room >= 0)


def _raw(value: object) -> Raw:
    return Raw(msgspec.json.encode(value))


def _size(value: object) -> int:
    """As the API server writes it, which spends six bytes on each of three characters."""
    text = msgspec.json.encode(value)
    return len(text) + 5 * sum(map(text.count, (b"<", b">", b"&")))
