"""What a device is, which one it is after a reboot, and what has gone wrong with it.

Begin with `device.py`, and then `inventory.py`, which has all the devices of a host. `identity.py`
recognises a device whose address has changed, `faults.py` follows hardware faults, and `notes.py`
has what we store about a device. `devicereasons.py` words each "no" that is about the hardware.

A look is one reading of the host's devices. Nothing here decides about resources or pods.
"""
