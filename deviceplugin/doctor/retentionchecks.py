"""`doctor`'s checks of what is retained, and of what is to be erased."""

import json
import re
from collections.abc import Iterator

from deviceplugin.core.devices import identity
from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.reasons import run
from deviceplugin.core.retention import retentionreasons
from deviceplugin.core.retention.records import DataState
from deviceplugin.core.selection.resources import Api, Policy
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.doctor.findings import Finding, Severity, some

FAULT, WARNING = Severity.FAULT, Severity.WARNING


def examine(host: HostFacts) -> Iterator[Finding]:
    for check in _pools, _like_drives, _erasing, _kept_for_another:
        yield from check(host)


def own_name(resource: str, drive: Device, host: Inventory) -> str:
    """A name for this one drive, in that resource's domain."""
    known = identity.of(drive, host)
    label = known.serial if known.serial and not drive.parent else known.place.removeprefix("pci")
    spelled = re.sub("[^A-Za-z0-9]+", "-", label)[-57:].strip("-")
    return f"{resource.partition('/')[0]}/drive-{spelled}"


def lasting_selector(device: Device, host: Inventory) -> dict[str, str]:
    """For this very device, also once the buses have other numbers."""
    known = identity.of(device, host)
    if device.usb:
        by = {"serial": known.serial} if known.serial else {"usbPort": device.id}
        return {"usbId": device.usb.model, **by}
    if device.is_nvme and known.serial and not device.parent:
        return {"id": device.pci_id or "", "serial": known.serial}
    return {"id": device.pci_id or "", "path" if device.path else "address": known.place}


def _pools(host: HostFacts) -> Iterator[Finding]:
    state = host.state
    for name, pool in state.pools.items():
        rules = ((state.inventory.devices.get(i), state.rules.get(i)) for i in pool.offers)
        drives = [d for d, r in rules if d and d.is_storage and r and r.policy is Policy.RETAIN]
        if len(drives) > 1 and pool.resource.api is Api.DEVICE_PLUGIN:
            entries = [
                {
                    "name": own_name(name, d, state.inventory),
                    "selectors": [lasting_selector(d, state.inventory)],
                }
                for d in drives
            ]
            yield Finding(
                WARNING,
                "drive-pool",
                f"{name} has {len(drives)} retained drives, and kubelet may give a VM any of them, "
                "so not the one with its data",
                f"give each a name of its own: `{json.dumps(entries)}`",
            )


def _like_drives(host: HostFacts) -> Iterator[Finding]:
    by_model: dict[str | None, dict[str, str | None]] = {}
    for i, rule in host.state.rules.items():
        drive, standing = host.state.inventory.devices[i], host.notes(i).standing
        if drive.is_nvme and not (drive.parent or rule.resource.prepare) and standing:
            by_model.setdefault(drive.pci_id, {})[i] = standing.data_of
    for parties in by_model.values():
        if len(set(parties.values())) > 1 and not host.scan.preparing:
            yield Finding(
                WARNING,
                "like-drives",
                f"the like drives {some(list(parties))} hold different parties' data, so after a "
                "reboot they will wait until their serials have been read",
                "declare `prepare: true` on their resources, which does that",
            )


def _erasing(host: HostFacts) -> Iterator[Finding]:
    erased = {i: rule for i, rule in host.state.rules.items() if rule.policy is Policy.ERASE}
    for i, rule in erased.items():
        device = host.state.inventory.devices[i]
        if (not device.is_nvme or device.parent) and (
            why := retentionreasons.why_not_erasable(device)
        ):
            problem = f"{rule.resource.name} is to be erased, but {why.problem}; it is retained"
            yield Finding(FAULT, "erase", problem, "take `reclaimPolicy: erase` out", i)
    standings = filter(None, (record.standing for record in host.state.usage.notes.values()))
    is_asked = any(
        each.retention.state is DataState.ERASING and not each.retention.has_begun
        for each in standings
    )
    if (erased or is_asked) and host.scan.preparing is False:
        problem = "drives are to be erased, but `prepare --watch` is not running"
        yield Finding(FAULT, "erase", problem, "set `prepare.watch: true` in the chart")


def _kept_for_another(host: HostFacts) -> Iterator[Finding]:
    for i, rule in host.state.rules.items():
        standing, wanted = host.notes(i).standing, rule.resource.retain_for
        if not (wanted and standing and standing.retention.state is DataState.RETAINED):
            continue
        if (whose := standing.retention.namespace) != wanted:
            problem = f"{rule.resource.name} is kept for {wanted}, but {i} for {whose}"
            remedy = f"no pod can have it until you {run(f'release {i} --erase')}, or `retain`"
            yield Finding(FAULT, "retain-for", problem, remedy, i)
