"""`doctor`. A check is one small function in a table, so a new one is a function and a test."""

from collections.abc import Iterable

from deviceplugin.core.reasons import Cause
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.core.state.nodestate import DeviceStatus
from deviceplugin.doctor import (
    declaration,
    devicechecks,
    findings,
    hostchecks,
    remedies,
    retentionchecks,
)
from deviceplugin.doctor.findings import Finding, Severity


def examine(host: HostFacts, others: Iterable[Finding] = ()) -> list[Finding]:
    found = [finding for check in hostchecks.CHECKS for finding in check(host)]
    resources = host.state.config.resources
    if is_usb_only := resources and all(resource.is_usb for resource in resources):
        found = [finding for finding in found if finding.check not in hostchecks.FOR_VFIO]
    planned = declaration.steps(host) if host.state.inventory.groups else []
    found += declaration.differences(host, planned)
    if host.state.inventory.groups or any(resource.is_usb for resource in resources):
        # What the planner says of a device is better than the advice to `bind` it.
        explained = {i for step in planned for i in (step.subject, *step.touches)}
        statuses = [
            status
            for status in remedies.statuses(host)
            if status.device.id not in explained or not _lacks_binding(status)
        ]
        if not (statuses or planned or host.scan.vanished or is_usb_only):
            found.append(findings.quote(Severity.WARNING, remedies.why_empty(host)))
        for status in statuses:
            if not devicechecks.is_bystander(status.device, host):
                checks = devicechecks.USB_CHECKS if status.device.usb else devicechecks.CHECKS
                found += (each for check in checks for each in check(status, host))
    found += retentionchecks.examine(host)
    found += declaration.selectors(host, planned)  # last: a trouble above may explain it
    return findings.merged([*found, *others])


def _lacks_binding(status: DeviceStatus) -> bool:
    causes = Cause.NOT_BOUND, Cause.BLOCKED, Cause.UNIDENTIFIED
    return bool(
        status.reason and status.reason.cause in causes and not status.reason.is_about_retention
    )
