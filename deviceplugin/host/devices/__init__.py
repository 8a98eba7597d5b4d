"""What sysfs shows of the devices, and of what the host itself does with them.

Begin with `inventory`, which puts the whole host together. Nothing here writes to sysfs.

- `cards` reads PCI functions and mediated devices, through `sysfs` and `driveranswers`. `usb` reads
  USB devices. `serials`, `mdevs` and `nvidia` each know one part of sysfs.
- `details` adds what only reports and changes need, from `overrides`, `modules`, `pciids` and
  `platform`.
- `hostuse`, `clients` and `diskuse` tell whether the host uses a device through its own driver.
- `enabled` tells whether a device is open, and `uevents` when to look again.
"""
