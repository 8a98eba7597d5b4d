"""What sysfs shows of the devices, and of what the host itself does with them.

Begin with `inventory`, which puts the whole host together. Nothing here writes to sysfs.
"""
