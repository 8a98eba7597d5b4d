"""Runs all of `doctor`'s checks on one node, and leaves out the findings that would mislead."""

from collections.abc import Iterable, Iterator, Sequence

from deviceplugin.core.reasons import Cause
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.core.state.nodestate import DeviceStatus
from deviceplugin.doctor import (
    declaration,
    devicechecks,
    fabricchecks,
    findings,
    hostchecks,
    losses,
    remedies,
    retentionchecks,
    tenantchecks,
)
from deviceplugin.doctor.findings import FAULT, WARNING, Finding
from deviceplugin.plans.steps import Step

_MENDED_BY_PREPARE = Cause.NOT_BOUND, Cause.BLOCKED, Cause.UNIDENTIFIED


def examine(host: HostFacts, others: Iterable[Finding] = ()) -> list[Finding]:
    """All that is wrong on the node, merged with `others`, such as the findings about KubeVirt."""
    return findings.merged([*_all_findings(host, quick=False), *others])


def device_faults(host: HostFacts) -> list[Finding]:
    """The faults that are about a device, one for each device. The metrics are made of these."""
    found = _all_findings(host, quick=True)
    return [finding for finding in found if finding.severity is FAULT and finding.device]


def _all_findings(host: HostFacts, *, quick: bool) -> list[Finding]:
    has_iommu = bool(host.state.inventory.groups)
    serves_usb = any(resource.is_usb for resource in host.state.config.resources)

    found = list(_host_findings(host))
    found += losses.examine(host)
    planned = declaration.planned_steps(host) if has_iommu else []
    found += declaration.differences(host, planned)
    if has_iommu or serves_usb:  # otherwise each device would only repeat that there is no IOMMU
        found += _device_findings(host, planned, quick)
    said = {finding.problem for finding in found}  # a withheld GPU may quote Fabric Manager's fault
    found += [finding for finding in fabricchecks.examine(host) if finding.problem not in said]
    found += retentionchecks.examine(host)
    found += tenantchecks.examine(host)
    found += declaration.selector_findings(host, planned)  # last: one above may explain them
    return found


def _host_findings(host: HostFacts) -> Iterator[Finding]:
    needs_vfio = not _serves_only_usb(host)
    for finding in hostchecks.examine(host):
        if needs_vfio or finding.check not in hostchecks.ONLY_FOR_VFIO:
            yield finding


def _device_findings(host: HostFacts, planned: Sequence[Step], quick: bool) -> Iterator[Finding]:
    # What the planner says of a device is better than the advice to `bind` it.
    in_plan = {device_id for step in planned for device_id in step.touches}
    statuses = [
        status
        for status in remedies.statuses(host)
        if not (status.device.id in in_plan and _awaits_prepare(status))
    ]
    has_or_expects_devices = statuses or planned or host.scan.vanished or host.state.config.cards
    is_about_usb = _serves_only_usb(host) or host.state.missed_usb_devices()
    if not has_or_expects_devices and not is_about_usb:
        yield findings.quote(WARNING, remedies.why_empty(host))
    for status in statuses:
        yield from devicechecks.examine(status, host, quick=quick)


def _serves_only_usb(host: HostFacts) -> bool:
    resources = host.state.config.resources
    return bool(resources) and all(resource.is_usb for resource in resources)


def _awaits_prepare(status: DeviceStatus) -> bool:
    """Whether the device is unusable for a reason that a step of `prepare` could end."""
    reason = status.reason
    if not reason or reason.is_about_retention:
        return False
    return reason.cause in _MENDED_BY_PREPARE
