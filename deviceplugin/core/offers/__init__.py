"""Which resource offers which device, which devices a container should get, and its grant.

All of it follows from the hardware and the configuration. Who holds a device is for `handoff/`.
"""
