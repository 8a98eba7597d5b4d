"""`doctor`'s checks of the configuration against the host. `prepare`'s own planner is asked."""

from collections.abc import Iterator

from deviceplugin.core.reasons import run
from deviceplugin.core.selection import overlaps
from deviceplugin.core.selection.resources import Resource
from deviceplugin.core.selection.selectors import Selector, matches, picks
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.doctor.findings import Finding, Severity
from deviceplugin.plans import phases
from deviceplugin.plans.steps import Identification, Step

FAULT, WARNING = Severity.FAULT, Severity.WARNING


def steps(host: HostFacts) -> list[Step]:
    """What `prepare` would have to do."""
    if not any(resource.prepare for resource in host.state.config.resources):
        return []
    return [s for s in phases.outlook(host, False) if not isinstance(s.change, Identification)]


def differences(host: HostFacts, planned: list[Step]) -> Iterator[Finding]:
    reported = {each.subject for each in host.state.usage.pending}
    for step in (step for step in planned if step.subject not in reported):
        if step.obstacles:
            why, severity = step.obstacles[0], FAULT if step.failed and not step.takes else WARNING
            problem = f"`prepare` cannot make the host as declared: {why.problem}"
            yield Finding(severity, "prepare", problem, why.remedy, step.subject)
        else:
            what = str(step.change).replace("\n", "; ")
            problem = f"the host differs from the declaration ({what})"
            yield Finding(FAULT, "prepare", problem, run("prepare"), step.subject)


def selectors(host: HostFacts, planned: list[Step]) -> Iterator[Finding]:
    config = host.state.config
    for resource in config.resources:
        is_to_be_made = resource.prepare and (resource.prepare.vfs or resource.prepare.create)
        for selector in () if planned and is_to_be_made else resource.selectors:
            yield from _misses(resource, selector, host)
        for selector in resource.exclude:
            yield from _stale_exclusion(resource, selector, host)
    for name, address in config.moved.items():
        problem = f"`exclude` names {name}, but the device that it meant is now {address}"
        path = host.state.inventory.devices[address].path
        remedy = f"both stay excluded until you write `path: {path}` in its place"
        yield Finding(WARNING, "exclude", problem, remedy, address)
    for problem, remedy in overlaps.find(config.resources):
        yield Finding(WARNING, "shadowed", problem, remedy)


def _misses(resource: Resource, selector: Selector, host: HostFacts) -> Iterator[Finding]:
    devices, wanted = host.state.inventory.devices, overlaps.text(selector)
    model = {key: selector[key] for key in ("id", "vendor", "device") if key in selector}
    addressed = map(devices.get, sorted(selector.get("address", ())))
    impostors = [d for d in addressed if d and not d.mdev and not picks(model, d)]
    for device in impostors:
        problem = f"{resource.name} expects {wanted}, but {device.id} is a {device.pci_id}"
        remedy = f"addresses shift when cards are added: {run('list --all')}, and select by `path`"
        yield Finding(FAULT, "other-model", problem, remedy, device.id)
    if impostors or "serial" in selector:  # which only one node of a fleet has
        return
    if all(picks(selector, device) is False for device in devices.values()):
        problem = f"a selector of {resource.name} matches nothing on this node ({wanted})"
        remedy = f"{run('list --all')} and correct it, or keep the resource to other `nodes`"
        yield Finding(WARNING, "no-match", problem, remedy)


def _stale_exclusion(resource: Resource, selector: Selector, host: HostFacts) -> Iterator[Finding]:
    """One that names a place, and finds nothing there, may have lost its device."""
    devices = host.state.inventory.devices.values()
    if selector.keys().isdisjoint(["address", "path"]) or host.state.config.undecided:
        return
    if all(matches(selector, d) is False for d in devices) and any(map(resource.selects, devices)):
        problem = f"an `exclude` of {resource.name} matches nothing ({overlaps.text(selector)})"
        remedy = f"if its device has moved, it is no longer excluded: {run('list --all')}"
        yield Finding(WARNING, "exclude", problem, remedy)
