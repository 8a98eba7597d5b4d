"""The remedies for a VM's disk on which the host has activated LVM volumes or RAID arrays.

udev does that unasked whenever the host's driver has the disk: a USB disk after its VM has stopped,
and an NVMe drive after a boot. The disk then counts as used by the host, and even its owner waits.
"""

import re
from collections.abc import Sequence

from deviceplugin.core.devices.device import Device

_RULES_FILE = "/etc/udev/rules.d/61-vfio-disks.rules"
"""udev probes a disk in its rules number 60, and mdadm and LVM act on that in 64 and 69."""
_PLAIN_SERIAL = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")
"""A device chooses its serial, so only one that udev cannot take for more than text is used."""


def remedy_for_volumes(volumes: Sequence[str]) -> str:
    """How to deactivate volumes, which loses no data. They go by the kernel's names, not a VM's."""
    commands = " && ".join(
        f"mdadm --stop /dev/{name}" if name.startswith("md") else f"dmsetup remove /dev/{name}"
        for name in volumes
    )
    return f"if the host has only activated a VM's volumes, run `{commands}` on the node"


def remedy_against_volumes(drive: Device) -> str:
    """How to keep udev from looking into this one drive, and no other of its model."""
    if drive.serial and _PLAIN_SERIAL.fullmatch(drive.serial):
        this_drive = f'ATTRS{{serial}}=="{drive.serial}"'
    else:
        this_drive = f'KERNELS=="{drive.id}"'
    rule = f'SUBSYSTEM=="block", {this_drive}, ENV{{ID_FS_TYPE}}=""'
    return f"to keep that from happening again, add the line `{rule}` to {_RULES_FILE}"
