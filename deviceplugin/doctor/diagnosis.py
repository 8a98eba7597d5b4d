"""`doctor`. A check is one small function in a table, so a new one is a function and a test."""

from collections.abc import Iterable

from deviceplugin.core.hostfacts import HostFacts
from deviceplugin.doctor import devicechecks, findings, hostchecks, remedies
from deviceplugin.doctor.findings import Finding, Severity


def examine(host: HostFacts, others: Iterable[Finding] = ()) -> list[Finding]:
    found = [finding for check in hostchecks.CHECKS for finding in check(host)]
    if host.state.inventory.groups:
        statuses = remedies.statuses(host)
        if not (statuses or host.scan.vanished):
            found.append(findings.quote(Severity.WARNING, remedies.why_empty(host)))
        for status in statuses:
            if not devicechecks.is_bystander(status.device, host):
                found += (each for check in devicechecks.CHECKS for each in check(status, host))
    found += hostchecks.selectors(host)
    return findings.merged([*found, *others])
