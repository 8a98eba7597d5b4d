"""What a change of the hardware has to tell the records of retention, or to ask them."""

import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from deviceplugin.core.devices import devicereasons
from deviceplugin.core.devices.device import Device
from deviceplugin.core.reasons import Refused
from deviceplugin.core.retention import orders, updates
from deviceplugin.core.retention.evidence import DiskUse
from deviceplugin.core.retention.records import NodeRecords
from deviceplugin.core.retention.states import Happening, Trigger
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.host.devices import diskuse
from deviceplugin.look import retention
from deviceplugin.look.settings import Settings
from deviceplugin.store import retention as files


def before_rebinding(
    settings: Settings, now: HostFacts, moved: Sequence[Device], given_back: Sequence[Device]
) -> None:
    """Stores in the records what a change of driver would hide or bring about.

    Once a drive is on VFIO, nothing shows that the host has used it. And the host may write to a
    drive that it gets back.
    """
    on_host = [device for device in moved if device.is_storage and not device.vfio]
    uses = diskuse.of(settings.machine, on_host)
    silent = [device for device in on_host if device not in uses]
    unread = (replace(device, problem="its disks do not answer") for device in silent)
    if reason := devicereasons.why_unread(unread):
        raise Refused(reason)

    is_used = any(use != DiskUse() for use in uses.values())
    drives = [device for device in given_back if device.is_storage]
    if not (is_used or drives):
        return
    standings = (now.notes(device.id).standing for device in (*uses, *drives))
    if not any(standing and orders.may_change_with_host(standing) for standing in standings):
        return

    def with_drives_given_back(node: NodeRecords) -> NodeRecords:
        for drive in drives:
            node = updates.with_event(node, drive, Happening(Trigger.GIVEN_BACK, time.time()))
        return node

    retention.edit(settings, now.situation, with_drives_given_back)  # which notes the uses too


def retained_vfs(now: HostFacts, pf: Device) -> list[int]:
    """The indexes of the PF's VFs that hold a tenant's data, whether or not they exist just now."""
    standing = now.notes(pf.id).standing
    return list(standing.vfs_with_data) if standing and pf.is_storage else []


def note_serial(settings: Settings, now: HostFacts, device: Device, serial: str) -> None:
    """Adds a serial that has just been read to the drive's record, in case `serve` does not run.

    It leaves the first write of a boot to others, since `prepare` can run before all disks show.
    """
    host = now.state.inventory
    stored = files.follow(settings.store).document
    if not (device.is_storage and stored and stored.ours.boot_id == host.boot_id):
        return
    host = replace(host, devices={**host.devices, device.id: replace(device, serial=serial)})
    # An edit first matches the records to the host, and that alone stores the serial.
    with suppress(Refused):  # `serve` will find it among the sightings
        retention.edit(settings, replace(now.situation, host=host), lambda node: node)
