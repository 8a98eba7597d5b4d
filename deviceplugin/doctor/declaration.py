"""`doctor`'s checks of the configuration against the host.

`differences` reports what `prepare` has yet to do. It asks `prepare`'s own planner, so that the two
cannot disagree. `selector_findings` reports the selectors that do not find what they seem to mean,
and the partitions that can never be granted.
"""

from collections.abc import Iterator, Sequence

from deviceplugin.core.devices.device import Device
from deviceplugin.core.names import address_order
from deviceplugin.core.offers import usb
from deviceplugin.core.reasons import run
from deviceplugin.core.selection import overlaps
from deviceplugin.core.selection.resources import Config, CountedAs, Resource
from deviceplugin.core.selection.selectors import Selector, matches, picks
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.core.state.partitions import partitions_of
from deviceplugin.doctor.findings import FAULT, WARNING, Finding
from deviceplugin.plans import assignedcards, phases
from deviceplugin.plans.steps import Identification, Step

_MODEL_KEYS = "id", "vendor", "device"
_PLACE_KEYS = "address", "path", "usbPort"
_LIST_PATHS = run("list --all -o json")
"""The command that shows each device's `path`, for which the tables have no room."""


def planned_steps(host: HostFacts) -> list[Step]:
    """What `prepare` would have to change. To read a drive's serial is no such change."""
    config = host.state.config
    if not (config.cards or any(resource.prepare for resource in config.resources)):
        return []
    steps = phases.outlook(host, restore=False)
    return [step for step in steps if not isinstance(step.change, Identification)]


def differences(host: HostFacts, planned: Sequence[Step]) -> Iterator[Finding]:
    """A finding for each planned step. Most are faults.

    A step with obstacles is only a warning if it is left to a person on purpose (not `failed`), or
    if its obstacles may end by themselves (`only_waits`). `prepare --watch` judges it likewise.
    """
    # `prepare --watch` tells of these itself, and `hostchecks` passes that on.
    already_reported = {change.subject for change in host.state.usage.pending}
    for step in planned:
        if step.subject in already_reported:
            continue
        if step.obstacles:
            obstacle = step.obstacles[0]
            severity = FAULT if step.failed and not step.only_waits else WARNING
            problem = f"`prepare` cannot make the host as declared: {obstacle.problem}"
            yield Finding(severity, "prepare", problem, obstacle.remedy, step.subject)
        elif not _is_routine(step, host):
            change = str(step.change).replace("\n", "; ")
            problem = f"the host differs from the declaration ({change})"
            yield Finding(FAULT, "prepare", problem, run("prepare"), step.subject)


def _is_routine(step: Step, host: HostFacts) -> bool:
    """Whether `prepare --watch` is about to make this step for a card's new assignment."""
    card = assignedcards.card_of_step(step, host)
    record = host.notes(card.id).assignment if card else None
    return bool(record and record.is_on_its_way and host.scan.preparing)


def selector_findings(host: HostFacts, planned: Sequence[Step]) -> Iterator[Finding]:
    """What is wrong with the `selectors`, `partitions` and `exclude` of this node's resources."""
    config = host.state.config
    for resource in config.resources:
        makes_devices = resource.prepare and (resource.prepare.vfs or resource.prepare.create)
        if resource.is_on_demand:
            yield from _no_card(resource, host)
        # A selector cannot match the VFs or vGPUs that `prepare` has yet to make.
        elif not (makes_devices and planned):
            for selector in resource.selectors:
                yield from _missed_selector(resource, selector, host)
            yield from _stray_partition_members(resource, host)
        for selector in resource.exclude:
            yield from _stale_exclusion(resource, selector, host)
    for device_id, reason in host.state.missed_usb_devices().items():
        yield Finding(FAULT, "usb-selector", reason.problem, reason.remedy, device_id)
    yield from _hidden_functions(host)
    yield from _moved_exclusions(host)
    for problem, remedy in overlaps.find(config.resources):
        yield Finding(WARNING, "shadowed", problem, remedy)


def _no_card(resource: Resource, host: HostFacts) -> Iterator[Finding]:
    """A resource with `onDemand` could use no card of this node."""
    if not any(resource.name in card.resources for card in host.state.config.card_goals):
        problem = (
            f"{resource.name} has `onDemand`, and names no card on this node that it could use"
        )
        remedy = (
            f"{run('list --all')} and correct its cards, put it before any resource without "
            "`onDemand` that names them, or keep it to other `nodes`"
        )
        yield Finding(WARNING, "no-match", problem, remedy)


def _missed_selector(resource: Resource, selector: Selector, host: HostFacts) -> Iterator[Finding]:
    """A selector finds another model at its address, or finds nothing at all."""
    wanted = overlaps.text(selector)
    other_models = _other_models(selector, host)
    for device in other_models:
        problem = f"{resource.name} expects {wanted}, but {device.id} is a {device.pci_id}"
        remedy = f"addresses shift when cards are added: {_LIST_PATHS}, and select by `path`"
        yield Finding(FAULT, "other-model", problem, remedy, device.id)
    if other_models:
        return
    if "serial" in selector:
        return  # only one node of a cluster has that device, so the others are bound to miss it
    # `picks` gives None where it cannot tell, and that is no miss.
    devices = host.state.inventory.devices.values()
    if "path" in selector and any(device.usb and matches(selector, device) for device in devices):
        return  # it selects that USB device, or else `missed_usb_devices` says why not
    if "usbId" in selector and any(resource.selects(device) for device in devices):
        return  # a device that changes its ID with its firmware needs a selector for each ID
    if all(picks(selector, device) is False for device in devices):
        problem = f"a selector of {resource.name} matches nothing on this node ({wanted})"
        remedy = f"{run('list --all')} and correct it, or keep the resource to other `nodes`"
        yield Finding(WARNING, "no-match", problem, remedy)


def _hidden_functions(host: HostFacts) -> Iterator[Finding]:
    """A resource selects a device whose IOMMU group another resource offers as one device."""
    state = host.state
    for pool in state.pools.values():
        for offer in pool.offers.values():
            for member in state.inventory.members(offer.device):
                other = state.config.resource_for(member)
                if state.config.serve_all or not other or other.name == pool.resource.name:
                    continue
                is_split = pool.resource.unit is other.unit is CountedAs.FUNCTION
                if member.vfio and not is_split:
                    problem = (
                        f"{other.name} does not offer {member.id}, since its IOMMU group goes "
                        f"with {offer.device.id} of {pool.resource.name}"
                    )
                    remedy = "give both resources `unit: function`, and have the VM ask for both"
                    yield Finding(WARNING, "shadowed", problem, remedy, member.id)


def _other_models(selector: Selector, host: HostFacts) -> list[Device]:
    """The devices at the selector's addresses that are not of the model that it names."""
    model = {key: selector[key] for key in _MODEL_KEYS if key in selector}
    found = []
    for address in sorted(selector.get("address", ())):
        device = host.state.inventory.devices.get(address)
        if device and not device.mdev and not picks(model, device):
            found.append(device)
    return found


def _stray_partition_members(resource: Resource, host: HostFacts) -> Iterator[Finding]:
    """A partition names a device that its resource will never offer, so it is never granted."""
    state = host.state
    members = {i for partition in partitions_of(state, resource.name) for i in partition}
    offers = state.pools[resource.name].offers if resource.name in state.pools else {}
    devices = state.inventory.devices
    if not members or not any(resource.selects(device) for device in devices.values()):
        return  # on a node with none of the resource's devices, the selectors' finding says it all
    for device_id in sorted(members - offers.keys(), key=address_order):
        device = devices.get(device_id)
        offered_for_it = [i for i in state.inventory.member_ids(device_id) if i in offers]
        if device is None:
            what = "which this host lacks"
        elif offered_for_it:
            what = f"which only comes along with {offered_for_it[0]}"
        elif state.config.resource_for(device) == resource or state.config.doubt_about(device):
            continue  # it is meant, and the device's own finding says why it is not offered yet
        else:
            what = "which is no device of that resource"
        problem = f"a partition of {resource.name} names {device_id}, {what}"
        remedy = f"{run('list')}, and name only that resource's devices in `partitions`"
        yield Finding(WARNING, "partition", problem, remedy, device_id)


def _stale_exclusion(resource: Resource, selector: Selector, host: HostFacts) -> Iterator[Finding]:
    """An `exclude` that names a place, and finds nothing there, may have lost its device."""
    if selector.keys().isdisjoint(_PLACE_KEYS):
        return
    if host.state.config.undecided:
        return  # those resources' selectors are in `exclude` too, though nobody put them there
    devices = host.state.inventory.devices.values()
    matches_nothing = all(matches(selector, device) is False for device in devices)
    if matches_nothing and any(resource.selects(device) for device in devices):
        problem = f"an `exclude` of {resource.name} matches nothing ({overlaps.text(selector)})"
        remedy = (
            f"if its device has moved, it is no longer excluded: {_LIST_PATHS}, and write the "
            "device's `path` there; if it is gone, take that entry out"
        )
        yield Finding(WARNING, "exclude", problem, remedy)


def _moved_exclusions(host: HostFacts) -> Iterator[Finding]:
    """An excluded device is known to have another address or name than `exclude` gives it."""
    for name, address in host.state.config.moved.items():
        problem = f"`exclude` names {name}, but the device that it meant is now {address}"
        device = host.state.inventory.devices[address]
        if _is_excluded_as_parent(name, host.state.config):
            key_and_value = f'parent: "{address}"'  # the PF's path would match none of its VFs
        elif device.usb:
            ((key, value),) = usb.place_selector(device).items()
            key_and_value = f"{key}: {value}"
        else:
            key_and_value = f"path: {device.path}"
        remedy = f"both stay excluded until you write `{key_and_value}` in its place"
        yield Finding(WARNING, "exclude", problem, remedy, address)


def _is_excluded_as_parent(name: str, config: Config) -> bool:
    selectors = (selector for resource in config.resources for selector in resource.exclude)
    return any(name in selector.get("parent", ()) for selector in selectors)
