"""Changes the hardware. Only this package writes to sysfs, and `serve` never imports it.

- `change` is the one way in: it keeps pods off the devices while a command works on them.
  Begin there.
- `prepare/` binds devices to drivers, and makes VFs, mediated devices and vGPUs.
- `erase/` erases NVMe drives.
- `vfio/` opens a device as QEMU would, to test it or to read its serial.
- `writes` makes each write to sysfs, and `errnos` says what the failure of one means.
- `retention` keeps the drives' records true when the hardware changes.
"""
