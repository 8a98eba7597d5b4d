"""Opens a device through VFIO, as QEMU would: to test it, read its serial or erase it.

- `opening` opens the device, and is the place to begin. `uapi` has the kernel's ioctls for that.
- `nvme` drives an open NVMe controller. `nvmespec` has the specification's numbers and layouts.
- `namespaces` finds a drive's volumes, and `inspection` what else an erase has to know of it.
- `selftest` and `serials` are two uses of an open device. The third is `provision/erase/`.
"""
