"""The status of a VFIONode: what one node says of itself to the cluster."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from deviceplugin import __version__
from deviceplugin.core.hostfacts import HostFacts
from deviceplugin.core.names import DOMAIN
from deviceplugin.core.nodestate import State
from deviceplugin.core.resources import Api
from deviceplugin.core.usage import GateWait
from deviceplugin.doctor import describe, diagnosis, remedies
from deviceplugin.doctor.findings import Finding, Severity

API_VERSION = f"{DOMAIN}/v1alpha1"
PATH = f"/apis/{API_VERSION}/vfionodes"
POD_LABEL = f"{DOMAIN}/reports"
_MAX_BYTES = 200 << 10
"""Which leaves room for the metadata and the spec under 256 KiB."""
_MAX_ITEMS, _MAX_TEXT = 32, 800


class _Part(Struct, frozen=True, rename="camel"):
    pass


class Counts(_Part, frozen=True):
    devices: int = 0
    free: int = 0
    owned: int = 0
    withheld: int = 0
    """Or held by something that is not a pod."""


class ResourceReport(Counts, frozen=True, kw_only=True):
    name: str
    api: str = Api.DEVICE_PLUGIN
    expected: int = 0
    extended: bool = False
    mdev_types: tuple[str, ...] = ()


class Acknowledgement(_Part, frozen=True, omit_defaults=True):
    id: str
    error: str = ""


class NodeReport(_Part, frozen=True):
    version: str = ""
    pod: str = ""
    """`namespace/name` of the plugin's pod, whose readiness says whether this is current."""
    totals: Counts = Counts()
    faults: int = 0
    resources: tuple[ResourceReport, ...] = ()
    devices: tuple[Mapping[str, Any], ...] = ()
    """As `status -o json` has them, less what is empty."""
    omitted: str = ""
    findings: tuple[Finding, ...] = ()
    waits: tuple[GateWait, ...] = ()
    quarantine: Mapping[str, Acknowledgement] = {}


class Reported(Struct, frozen=True):
    """A report as a reader has it."""

    node: str
    report: NodeReport
    stale: str | None = None
    """Why it may be out of date. It counts all the same."""
    cordoned: bool = False


def make(host: HostFacts, pod: str, acknowledged: Mapping[str, Acknowledgement]) -> NodeReport:
    state, findings = host.state, diagnosis.examine(host)
    offered = list(state.offered())
    states = Counter((each.resource.name, each.state) for each in offered if each.resource)
    resources = tuple(
        ResourceReport(
            len(pool.offers),
            states[name, State.FREE],
            states[name, State.OWNED],
            states[name, State.WITHHELD] + states[name, State.HELD],
            name=name,
            api=pool.resource.api,
            expected=pool.resource.expect or 0,
            extended=pool.resource.extended,
            mdev_types=pool.resource.mdev_types,
        )
        for name, pool in state.pools.items()
    )
    statuses = [
        *remedies.statuses(host),
        *(s for s in offered if s.device.id in host.scan.vanished),
    ]
    described = (describe.device(each, host.models) | describe.holders(each) for each in statuses)
    report = NodeReport(
        __version__,
        pod,
        Counts(*(sum(getattr(r, field) for r in resources) for field in Counts.__struct_fields__)),
        sum(finding.severity is Severity.FAULT for finding in findings),
        resources,
        findings=tuple(map(_shortened, findings[:_MAX_ITEMS])),
        waits=state.usage.waits[:_MAX_ITEMS],
        quarantine=acknowledged,
    )
    return _with_devices(
        report, [{k: v for k, v in d.items() if v not in (None, [], ())} for d in described]
    )


def _shortened(finding: Finding) -> Finding:
    remedy = finding.remedy if len(finding.remedy) <= _MAX_TEXT else "run `doctor` on that node"
    return replace(
        finding,
        problem=finding.problem[:_MAX_TEXT],
        remedy=remedy,
        devices=finding.devices[:_MAX_ITEMS],
    )


def _with_devices(report: NodeReport, devices: Sequence[Mapping[str, Any]]) -> NodeReport:
    room = _MAX_BYTES - _size(report)
    if _size(devices) <= room:
        return replace(report, devices=tuple(devices))
    telling = [each for each in devices if each["state"] != State.FREE]
    kept = set()
    for each in sorted(telling, key=lambda each: each["state"] == State.OWNED):
        if (room := room - _size(each) - 1) > 0:
            kept.add(each["id"])
    omitted = f"{len(devices) - len(telling)} sound free devices"
    if len(kept) < len(telling):
        omitted += f" and {len(telling) - len(kept)} others"
    listed = tuple(each for each in telling if each["id"] in kept)
    return replace(
        report,
        devices=listed,
        omitted=f"{omitted} are only counted, to keep the node's report small",
    )


def _size(value: object) -> int:
    """As the API server writes it, which spends six bytes on each of three characters."""
    text = msgspec.json.encode(value)
    return len(text) + 5 * sum(map(text.count, (b"<", b">", b"&")))
