"""The status of a VFIONode: what one node says of itself to the cluster, and how it is made.

`docs/fleet.md` lists the fields. A report is read by older and newer releases than its writer's, so
each field that was added later has a default.

A report stays under 256 KiB, however many devices the node has. Each list is therefore cut to a
limit, and a field beside it says what is missing, so that no reader takes a part for the whole.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import asdict, replace

from deviceplugin import __version__
from deviceplugin.core.assignments.records import Tried
from deviceplugin.core.holds import Hold
from deviceplugin.core.names import DOMAIN, printable
from deviceplugin.core.pods.owners import GateWait
from deviceplugin.core.reasons import run
from deviceplugin.core.selection import overlaps
from deviceplugin.core.selection.resources import Api, Resource
from deviceplugin.core.selection.selectors import picks
from deviceplugin.core.state.history import Entry, Horizons, Past
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.core.state.nodestate import DeviceStatus, State
from deviceplugin.doctor import cardstatus, describe, diagnosis, remedies
from deviceplugin.doctor.cardstatus import CardStatus
from deviceplugin.doctor.findings import Finding, Severity
from deviceplugin.fleet.historypages import HistoryPage
from deviceplugin.fleet.requests import EVERY_DEVICE, holds_version, lifted_by_clear
from deviceplugin.suggestions.entries import NodeSuggestions

API_VERSION = f"{DOMAIN}/v1alpha1"
PATH = f"/apis/{API_VERSION}/vfionodes"
POD_LABEL = f"{DOMAIN}/reports"
"""The label of the plugin's pods that are meant to report."""
WAIT_EVENT = "WaitingForDevice"
"""The reason of our Event on a pod that has waited long at the gate."""
FAULT_EVENT = "DeviceFault"
"""The reason of our Event on a pod whose device has gone wrong."""
CARD_EVENT = "WaitingForCard"
"""The reason of the controller's Event on a pod that needs a card to be changed."""
EMPTY_LIST = Raw(b"[]")

HISTORY_BYTES = 48 * 1024
_BYTES_WITHOUT_HISTORY = 200 * 1024
_CARD_BYTES = 96 * 1024
_MAX_ITEMS = 32
"""The limit for findings, for the devices of one finding, for waits and for namespaces."""
_MAX_TEXT = 800
_MAX_RECORDS = 256
_MAX_HOLD_VERSIONS = 256
_OTHERS = " others"
"""The mark in `omitted` that more than sound free devices are left out. Readers search for it."""


class _Part(Struct, frozen=True, rename="camel"):
    """The base of every part of a report, which spells its fields as Kubernetes does."""


class Counts(_Part, frozen=True):
    """How many devices there are, in all and in each state."""

    devices: int = 0
    free: int = 0
    owned: int = 0
    withheld: int = 0
    """The devices that are `withheld` or `held`."""
    retained: int = 0
    """How many of the free devices only one namespace can have."""


class ResourceReport(Counts, frozen=True, kw_only=True):
    """A resource of the node, with the counts of the devices that it offers."""

    name: str
    api: str = Api.DEVICE_PLUGIN
    expected: int = 0
    """The resource's `expect`, or 0 if it has none."""
    extended: bool = False
    """The resource's `extendedResource`: under DRA, a limit can ask for it too."""
    mdev_types: tuple[str, ...] = ()
    retain_for: str | None = None
    """The resource's `retainFor`: the one namespace that may have its devices."""
    serials: Mapping[str, bool | None] = {}
    """Whether this node has the device of each selector by serial. None if it cannot tell."""
    on_demand: bool = False


class Acknowledgement(_Part, frozen=True, omit_defaults=True):
    """The node's answer to one request. With no error, and not open, the request is done."""

    id: str
    """The ID of the request."""
    error: str = ""
    open: bool = False
    """The request is still being tried."""
    seen: float = 0
    """The `seen` that an open request is tried with. It is kept for a request that gave none."""


class Progress(_Part, frozen=True):
    """The answers to the requests of each kind, by the device that they name."""

    quarantine: Mapping[str, Acknowledgement] = {}
    retention: Mapping[str, Acknowledgement] = {}
    erase: Mapping[str, Acknowledgement] = {}
    assign: Mapping[str, Acknowledgement] = {}


class AsOf(_Part, frozen=True):
    """The quarantines and faults, as a request to clear them has to name them."""

    holds: float = 0
    """The time at which the latest of these holds began."""
    versions: Mapping[str, str] | None = None
    """The version of each device's holds, and of `all`. None if there are too many."""


class Preview(_Part, frozen=True, omit_defaults=True):
    """The answer to a `Proposal`: what the node would do under it, or why it cannot say."""

    changes: tuple[str, ...] = ()
    error: str = ""


class NodeReport(Progress, frozen=True):
    """The whole status of a VFIONode.

    The long lists stay `Raw` JSON until they are needed, since a fleet's would take a GiB decoded.
    """

    version: str = ""
    """The plugin's release. Empty if the node has never reported."""
    pod: str = ""
    """`namespace/name` of the plugin's pod, whose readiness says whether the report is current."""
    config: str = ""
    """A digest of the configuration file that is in force."""
    config_map: str = ""
    """The name of the ConfigMap from which that file comes, in the namespace of `pod`."""
    as_of: AsOf | None = None
    """None in the report of an older release."""
    totals: Counts = Counts()
    faults: int = 0
    """How many findings are faults, counting any that are left out."""
    resources: tuple[ResourceReport, ...] = ()
    devices: Raw = EMPTY_LIST
    """The devices as `status -o json` has them, less their empty fields."""
    omitted: str = ""
    """A sentence about the devices that are left out, if any are."""
    records: Raw = EMPTY_LIST
    """The records of absent drives and of those that no resource selects, less empty fields."""
    more_records: int | None = None
    """How many records are left out. None before 0.4.0, when records had no versions either."""
    more_records_of: tuple[str, ...] | None = None
    """The namespaces whose data those records have, or may have. None if there are too many."""
    findings: tuple[Finding, ...] = ()
    more_findings: int = 0
    """How many findings are left out."""
    waits: tuple[GateWait, ...] = ()
    more_waits: tuple[str, ...] = ()
    """The UIDs of the waiting pods that `waits` leaves out."""
    partitions: tuple[Mapping[str, Any], ...] = ()
    """The NVLink partitions, as `status -o json` has them."""
    cards: tuple[CardStatus, ...] | None = None
    """The cards that are on demand or are the host's. None before 0.4.0."""
    more_cards: int = 0
    """How many cards are left out. The controller cannot change those."""
    trials: tuple[Tried, ...] = ()
    history: Raw = EMPTY_LIST
    """The latest entries of the node's history."""
    history_is_whole: bool = False
    history_horizons: Horizons | None = None
    """How far back `history` is whole. None before 0.4.0, and if the node cannot read its own."""
    history_pages: Mapping[str, HistoryPage] | None = None
    """The answer to each question about the history, by its key. None before 0.4.0."""
    diff: Mapping[str, Preview] = {}
    """The answer to each proposal, under the key that it has in the spec."""
    init: Mapping[str, NodeSuggestions] | None = None
    """The answer to each inquiry, likewise. None before 0.4.0, which answers none."""

    @property
    def omits_taken_devices(self) -> bool:
        """Whether `devices` lacks more than the sound free ones, which are the first to go."""
        return _OTHERS in self.omitted


def make(host: HostFacts, about: NodeReport, past: Past | None) -> NodeReport:
    """The node's report, cut to size.

    `about` has the fields that do not follow from the facts, such as the answers to requests, and
    the cards with the times since when they are idle.
    `past` is the end of the history, or None if that cannot be read.
    """
    state = host.state
    findings = diagnosis.examine(host)
    offered: dict[str, list[DeviceStatus]] = {name: [] for name in state.pools}
    for status in state.offered():
        offered[status.resource.name if status.resource else ""].append(status)
    statuses = remedies.with_absent(host)
    records = describe.records(state, {status.device.id for status in statuses})
    resources = [
        _resource_report(pool.resource, offered[name], host) for name, pool in state.pools.items()
    ]
    cards = _cards_that_fit(about.cards or ())
    report = replace(
        about,
        cards=cards,
        more_cards=len(about.cards or ()) - len(cards),
        trials=tuple(cardstatus.trials(host)[-_MAX_ITEMS:]),
        records=_raw([_without_empty(record) for record in records[:_MAX_RECORDS]]),
        more_records=len(records[_MAX_RECORDS:]),
        more_records_of=_namespaces_with_data(records[_MAX_RECORDS:]),
        version=__version__,
        as_of=_as_of(state.usage.holds),
        totals=_counts(statuses),
        faults=sum(finding.severity is Severity.FAULT for finding in findings),
        resources=tuple(resources),
        findings=tuple(_shortened(finding) for finding in findings[:_MAX_ITEMS]),
        more_findings=len(findings[_MAX_ITEMS:]),
        waits=state.usage.waits[:_MAX_ITEMS],
        more_waits=tuple(wait.pod for wait in state.usage.waits[_MAX_ITEMS:]),
        partitions=tuple(describe.partitions(state)),
    )
    devices = [
        _without_empty(describe.device(status, host.models) | describe.holders(status))
        for status in statuses
    ]
    for device in devices:
        if device.get("selectedBy") == device.get("resource"):
            device.pop("selectedBy", None)  # to save room; the reader puts it back
    return _with_history(_with_devices(report, devices), past)


def _cards_that_fit(cards: Sequence[CardStatus]) -> tuple[CardStatus, ...]:
    sizes_so_far = itertools.accumulate(map(_size_in_list, cards))
    return tuple(
        card for card, size in zip(cards, sizes_so_far, strict=True) if size <= _CARD_BYTES
    )


def _namespaces_with_data(records: Sequence[Mapping[str, Any]]) -> tuple[str, ...] | None:
    """The namespaces whose data these records have, or may have. None if there are too many."""
    namespaces = {record["dataOf"] for record in records if record["dataOf"]}
    namespaces.update(*(record["mayHoldDataOf"] for record in records))
    return tuple(sorted(namespaces)) if len(namespaces) <= _MAX_ITEMS else None


def _as_of(holds: Mapping[str, Sequence[Hold]]) -> AsOf:
    clearable = {}
    for device_id, on_device in holds.items():
        if lifted := lifted_by_clear(on_device):
            clearable[device_id] = lifted
    clearable[EVERY_DEVICE] = [hold for lifted in clearable.values() for hold in lifted]
    latest = max((hold.since or 0 for hold in clearable[EVERY_DEVICE]), default=0)
    if len(clearable) > _MAX_HOLD_VERSIONS:
        return AsOf(latest)
    return AsOf(latest, {device: holds_version(lifted) for device, lifted in clearable.items()})


def _without_empty(described: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in described.items() if value not in (None, [], ())}


def _counts(statuses: Sequence[DeviceStatus]) -> Counts:
    states = Counter(status.state for status in statuses)
    return Counts(
        devices=len(statuses),
        free=states[State.FREE],
        owned=states[State.OWNED],
        withheld=states[State.WITHHELD] + states[State.HELD],
        retained=sum(1 for s in statuses if s.state is State.FREE and s.retained_for),
    )


def _resource_report(
    resource: Resource, offered: Sequence[DeviceStatus], host: HostFacts
) -> ResourceReport:
    serials: dict[str, bool | None] = {}
    for selector in resource.selectors:
        if "serial" in selector:
            devices = host.state.inventory.devices.values()
            serials[overlaps.text(selector)] = _any_true(picks(selector, d) for d in devices)
    return ResourceReport(
        **asdict(_counts(offered)),
        name=resource.name,
        api=resource.api,
        expected=resource.expect or 0,
        extended=resource.extended,
        mdev_types=resource.mdev_types,
        retain_for=resource.retain_for,
        serials=serials,
        on_demand=resource.is_on_demand,
    )


def _any_true(answers: Iterable[bool | None]) -> bool | None:
    """Like `any`, for answers in which None means "cannot tell"."""
    distinct = set(answers)
    if True in distinct:
        return True
    return None if None in distinct else False


def _shortened(finding: Finding) -> Finding:
    remedy = finding.remedy
    if len(remedy) > _MAX_TEXT:  # it is replaced and not cut, since it may have a command in it
        remedy = f"the remedy is too long for a report, so {run('doctor')} there to see it"
    return replace(
        finding,
        problem=printable(finding.problem[:_MAX_TEXT]),
        remedy=printable(remedy),
        devices=finding.devices[:_MAX_ITEMS],
    )


def _with_devices(report: NodeReport, devices: Sequence[Mapping[str, Any]]) -> NodeReport:
    """The report with its devices. If not all fit, the sound free ones are the first to go."""
    room = _BYTES_WITHOUT_HISTORY - _size(report)
    if _size(devices) <= room:
        return replace(report, devices=_raw(devices))

    # First in line are the devices that are in trouble or on hold, and then the sound owned ones.
    taken = [device for device in devices if device["state"] != State.FREE or "holds" in device]
    taken.sort(key=lambda device: device["state"] == State.OWNED and device["healthy"])
    taken_ids = {device["id"] for device in taken}
    # A request about a free drive has to name its version, so those get what room is left.
    free_drives = [d for d in devices if "dataVersion" in d and d["id"] not in taken_ids]
    kept = set()
    for device in *taken, *free_drives:
        room -= _size_in_list(device)
        if room <= 0:
            break
        kept.add(device["id"])

    taken_left_out = len(taken) - len(kept & taken_ids)
    omitted = f"{len(devices) - len(kept) - taken_left_out} sound free devices"
    if taken_left_out:
        omitted += f" and {taken_left_out}{_OTHERS}"
    return replace(
        report,
        devices=_raw([device for device in devices if device["id"] in kept]),
        omitted=f"{omitted} are only counted, to keep the node's report small",
    )


def _with_history(report: NodeReport, past: Past | None) -> NodeReport:
    """Adds as many of the latest entries as fit, oldest first.

    The drives have half of the room to themselves, so that busy GPUs cannot push an erase out.
    """
    if past is None:
        return report
    of_drives = [entry for entry in past.entries if entry.is_drive]
    of_others = [entry for entry in past.entries if not entry.is_drive]
    room = max(HISTORY_BYTES // 2, HISTORY_BYTES - _size(of_others))
    of_drives, drives_cut = _latest_that_fit(of_drives, room)
    of_others, others_cut = _latest_that_fit(of_others, HISTORY_BYTES - _size(of_drives))
    kept = Past(
        sorted([*of_drives, *of_others], key=_last_written),
        Horizons(max(drives_cut, past.horizons.drives), max(others_cut, past.horizons.others)),
    )
    return replace(
        report,
        history=_raw(kept.entries),
        history_is_whole=kept.is_whole,
        history_horizons=kept.horizons,
    )


def _latest_that_fit(entries: Sequence[Entry], room: int) -> tuple[list[Entry], float]:
    """The latest entries, and the time of the first that has found no room. That is 0 if all do."""
    kept: list[Entry] = []
    for entry in sorted(entries, key=_last_written, reverse=True):
        room -= _size_in_list(entry)
        if room < 0:
            return kept[::-1], _last_written(entry)
        kept.append(entry)
    return kept[::-1], 0


def _last_written(entry: Entry) -> float:
    return entry.until or entry.since


def _raw(value: object) -> Raw:
    return Raw(msgspec.json.encode(value))


def _size(value: object) -> int:
    """The length of the value's JSON as the API server writes it, which escapes <, > and &."""
    text = msgspec.json.encode(value)
    escaped = text.count(b"<") + text.count(b">") + text.count(b"&")
    return len(text) + escaped * (len(r"\u003c") - len("<"))


def _size_in_list(value: object) -> int:
    return _size(value) + len(",")
