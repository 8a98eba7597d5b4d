"""Opens a device through VFIO, as QEMU would: to test it, read its serial or erase it."""
