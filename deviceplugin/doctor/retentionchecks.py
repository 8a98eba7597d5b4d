"""`doctor`'s checks of what is retained, and of what is to be erased.

Each is a function in `CHECKS`, at the end of this file. `resource_name_for_drive` and
`lasting_selector` word the advice to give each drive a resource of its own, which `init` follows
too.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator

from deviceplugin.core import names
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.holds import HoldKind
from deviceplugin.core.reasons import Cause, run
from deviceplugin.core.retention import erasemethods, retentionreasons
from deviceplugin.core.retention.erasemethods import EraseObstacle
from deviceplugin.core.retention.records import DataState
from deviceplugin.core.selection.resources import Api, Policy
from deviceplugin.core.state import withholding
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.doctor.findings import FAULT, WARNING, Finding, quote, short_list

_DRIVE_PREFIX = "drive-"
_MAX_NAME_LENGTH = 63
"""Kubernetes' limit for the part of a resource's name that follows the "/"."""


def examine(host: HostFacts) -> Iterator[Finding]:
    """The findings of every check in this module."""
    for check in CHECKS:
        yield from check(host)


def resource_name_for_drive(resource: str, drive: Device, host: Inventory) -> str:
    """A resource name for this one drive, in that resource's domain."""
    place = (drive.path or drive.id).removeprefix("pci")
    label = _as_label(_own_serial(drive, host) or "") or _as_label(place)
    domain, _, _ = resource.partition("/")
    return f"{domain}/{_DRIVE_PREFIX}{label}"


def _as_label(text: str) -> str:
    """The end of the text, as it can stand in a drive's resource name. That may leave nothing."""
    room = _MAX_NAME_LENGTH - len(_DRIVE_PREFIX)
    return re.sub("[^A-Za-z0-9]+", "-", text)[-room:].strip("-")


def lasting_selector(device: Device, host: Inventory) -> dict[str, str]:
    """A selector for this very device, which still finds it once the buses have other numbers.

    The selector names the device singly, so a `retainFor` beside it covers a new drive.
    """
    # Any other card hides its serial while it sleeps, and a controller's disks stay in their place.
    if (device.usb or device.is_nvme) and (serial := _own_serial(device, host)):
        return _model_selector(device) | {"serial": serial}
    return _model_selector(device) | _place_selector(device)


def _model_selector(device: Device) -> dict[str, str]:
    return {"usbId": device.usb.model} if device.usb else {"id": device.pci_id or ""}


def _place_selector(device: Device) -> dict[str, str]:
    """A selector for whatever is in the device's place."""
    if device.path and names.PATH.fullmatch(device.path):
        return {"path": device.path}
    # The USB controller of a system on a chip is no PCI device, so no `path` can name its ports.
    return {"usbPort" if device.usb else "address": device.id}


def _own_serial(device: Device, host: Inventory) -> str | None:
    """The device's serial, unless it names no single device.

    A VF shows its PF's serial, and cheap USB enclosures of several makes show one and the same.
    """
    showing_it = [card.id for card in host.with_serial(device.serial)]
    return device.serial if showing_it == [device.id] else None


def _pooled_drives(host: HostFacts) -> Iterator[Finding]:
    """Several retained drives share a resource, of which kubelet picks any."""
    inventory = host.state.inventory
    for name, pool in host.state.pools.items():
        if pool.resource.api is not Api.DEVICE_PLUGIN:
            continue
        drives = _retained_drives(pool.offers, host)
        if len(drives) < 2:
            continue
        resources = [
            {
                "name": resource_name_for_drive(name, drive, inventory),
                "selectors": [lasting_selector(drive, inventory)],
            }
            for drive in drives
        ]
        problem = (
            f"{name} has {len(drives)} retained drives, and kubelet may give a VM any of them, "
            "so not the one with its data"
        )
        remedy = (
            f"give each a name of its own, and have its VM ask for that: `{json.dumps(resources)}`"
            f"; put these before {name}, and copy its other settings into each"
        )
        yield Finding(WARNING, "drive-pool", problem, remedy)


def _retained_drives(device_ids: Iterable[str], host: HostFacts) -> list[Device]:
    """The present drives among these devices whose policy is `retain`."""
    drives = []
    for device_id in device_ids:
        device = host.state.inventory.devices.get(device_id)
        rule = host.state.rules.get(device_id)
        if device and device.is_storage and rule and rule.policy is Policy.RETAIN:
            drives.append(device)
    return drives


def _like_drives(host: HostFacts) -> Iterator[Finding]:
    """Drives of one model hold different namespaces' data, and nothing will read their serials."""
    if host.scan.preparing:
        return
    # For each model, its drives, each with the namespace whose data it holds.
    by_model: dict[str | None, dict[str, str | None]] = {}
    for device_id, rule in host.state.rules.items():
        drive = host.state.inventory.devices[device_id]
        standing = host.notes(device_id).standing
        # A serial that is empty or shared would settle nothing, however soon it were read.
        may_be_told_apart = drive.serial is None or _own_serial(drive, host.state.inventory)
        is_left_unread = drive.is_nvme and not drive.parent and not rule.resource.prepare
        if standing and is_left_unread and may_be_told_apart:
            by_model.setdefault(drive.pci_id, {})[device_id] = standing.data_of
    for namespace_by_drive in by_model.values():
        if len(set(namespace_by_drive.values())) > 1:
            drives = short_list(list(namespace_by_drive))
            problem = (
                f"the like drives {drives} hold different parties' data, "
                "so after a reboot they will wait until their serials have been read"
            )
            remedy = "declare `prepare: true` on their resources, which does that"
            yield Finding(WARNING, "like-drives", problem, remedy)


def _never_erasable(host: HostFacts) -> Iterator[Finding]:
    """The policy `erase` covers a device of a kind that we cannot erase."""
    for device_id, rule in host.state.rules.items():
        if rule.policy is not Policy.ERASE:
            continue
        device = host.state.inventory.devices[device_id]
        if not retentionreasons.can_never_be_erased(device):
            continue  # whatever else keeps a drive from being erased can pass
        if reason := retentionreasons.why_not_erasable(device):
            problem = f"{rule.resource.name} is to be erased, but {reason.problem}; it is retained"
            yield Finding(FAULT, "erase", problem, "take `reclaimPolicy: erase` out", device_id)


def _erase_would_fail(host: HostFacts) -> Iterator[Finding]:
    """What a drive has said of itself shows that we would refuse to erase it."""
    state = host.state
    for device_id, rule in state.rules.items():
        notes, drive = host.notes(device_id), state.inventory.devices[device_id]
        has_failed = notes.standing and notes.standing.retention.state is DataState.FAILED
        if not notes.traits or has_failed or rule.policy is Policy.REUSE:
            continue
        terms = erasemethods.terms_for(drive, state.inventory, state.config, ordered=None)
        obstacle = erasemethods.choose(notes.traits, terms)
        if not isinstance(obstacle, EraseObstacle):
            continue
        if rule.policy is Policy.ERASE:
            problem = f"{device_id} could not be erased after a tenant: {obstacle.problem}"
            remedy = obstacle.remedy or "give it a resource that has no `reclaimPolicy: erase`"
            yield Finding(FAULT, "erase", problem, remedy, device_id)
        elif obstacle.remedy:  # a drive that lasts may well never have to be erased
            problem = f"`release --erase` would refuse {device_id}: {obstacle.problem}"
            yield Finding(WARNING, "erase", problem, obstacle.remedy, device_id)


def _failed_erases(host: HostFacts) -> Iterator[Finding]:
    """Each failed erase, also of a drive that no resource selects any more, or that has left."""
    usage = host.state.usage
    for device_id, holds in usage.holds.items():
        failed = (hold for hold in holds if hold.kind is HoldKind.FAILED_ERASE)
        for reason in withholding.reasons_of_holds(failed, usage):
            yield quote(FAULT, reason, device_id)
    for absent in usage.absent:
        retention, record = absent.standing.retention, absent.standing.record
        if retention.state is DataState.FAILED:
            problem = (
                f"the drive {absent.identity.serial} has left with its data, "
                f"since it could not be erased: {retention.detail}"
            )
            forget = run(f"release {record} --forget")
            remedy = f"put it back and erase it; or once it has been destroyed, {forget}"
            yield Finding(FAULT, Cause.FAILED_ERASE, problem, remedy, record)


def _no_eraser(host: HostFacts) -> Iterator[Finding]:
    """A policy or an order asks for an erase, and `prepare --watch` is not there to do it."""
    if host.scan.preparing is not False:
        return  # None means that there is no telling
    has_erase_policy = any(rule.policy is Policy.ERASE for rule in host.state.rules.values())
    all_notes = host.state.usage.notes.values()
    retentions = [notes.standing.retention for notes in all_notes if notes.standing]
    has_waiting_erase = any(
        retention.state is DataState.ERASING and not retention.has_begun for retention in retentions
    )
    if has_erase_policy or has_waiting_erase:
        problem = "drives are to be erased, but `prepare --watch` is not running"
        yield Finding(FAULT, "erase", problem, "set `prepare.watch: true` in the chart")


def _erase_cut_short(host: HostFacts) -> Iterator[Finding]:
    """An erase has begun, and the command that did it has ended, as by Ctrl-C."""
    usage = host.state.usage
    if host.scan.preparing is not False or usage.changes:
        return  # `prepare --watch` would begin again, and any command at work has announced itself
    for device_id, notes in usage.notes.items():
        retention = notes.standing.retention if notes.standing else None
        if retention and retention.state is DataState.ERASING and retention.has_begun:
            problem = f"the erase of {device_id} was cut short, and nothing goes on with it"
            yield Finding(FAULT, "erase", problem, run(f"release {device_id} --erase"), device_id)


def _missed_by_retain_for(host: HostFacts) -> Iterator[Finding]:
    """A resource has `retainFor`, but selects a new drive only as one of its kind."""
    inventory = host.state.inventory
    for device_id, rule in host.state.rules.items():
        standing = host.notes(device_id).standing
        if not (standing and retentionreasons.is_missed_by_retain_for(standing)):
            continue
        # Not by its serial, which may be the very one that another drive has shown too.
        device = inventory.devices[device_id]
        selector = json.dumps(_model_selector(device) | _place_selector(device))
        name = rule.resource.name
        problem = f"`retainFor` of {name} does not cover {device_id}: no selector names it singly"
        remedy = (
            f"if {standing.retain_for} may read what is on it, "
            f"add `{selector}` to that resource's `selectors`"
        )
        yield Finding(WARNING, "retain-for", problem, remedy, device_id)


def _kept_for_another(host: HostFacts) -> Iterator[Finding]:
    """A resource's `retainFor` names one namespace, and its device is retained for another."""
    for device_id, rule in host.state.rules.items():
        wanted = rule.resource.retain_for
        standing = host.notes(device_id).standing
        if not (wanted and standing and standing.retention.state is DataState.RETAINED):
            continue
        actual = standing.retention.namespace
        if actual != wanted:
            problem = (
                f"{rule.resource.name} is kept for {wanted}, but {device_id} for {actual}, "
                "so no pod can have it"
            )
            remedy = (
                f"to leave it with {actual}, write `retainFor: {actual}`; or, to give it away "
                f"with that data, {retentionreasons.remedy_by_order(device_id, standing)}"
            )
            yield Finding(FAULT, "retain-for", problem, remedy, device_id)


CHECKS: tuple[Callable[[HostFacts], Iterator[Finding]], ...] = (
    _pooled_drives,
    _like_drives,
    _never_erasable,
    _erase_would_fail,
    _failed_erases,
    _no_eraser,
    _erase_cut_short,
    _missed_by_retain_for,
    _kept_for_another,
)
"""The checks, in the order of their findings."""
